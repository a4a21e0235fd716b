"""The demo's scenarios, which its page calls experiments."""

from collections.abc import Mapping
from typing import NamedTuple, Self, TypedDict

from msgspec.structs import replace

from batchscope.demo.overrides import OverrideValues, SettingOverrides
from batchscope.protocol import EngineInfo, SetLimitsRequest
from batchscope_loadtest.load_generator import LoadCommand

# A simulated comparison always runs on this deployment. On another model or GPU, the result could
# contradict the scenario's description.
SINGLE_H100_OVERRIDES = {
    "simulate": "h100-sxm",
    "model": "llama-3.1-8b",
    "tp": "1",
    "weights": "auto",
    "kv_format": "auto",
    "draft": "",
}
# A placeholder for the "draft" override: a draft model if one is available, and otherwise lookup.
BEST_AVAILABLE_DRAFT = "best"
COMPARISON_USER_COUNTS = (1, 64)
NO_THROTTLE = SetLimitsRequest()


class ScenarioStage(NamedTuple):
    """One load, and the settings and scheduler limits under which the load runs."""

    load_command: LoadCommand
    chart_label: str = ""  # if empty, the chart labels the stage's point with its user count
    throttle: SetLimitsRequest = NO_THROTTLE
    # The delay before the next stage. A stage of a comparison also waits for its steady state.
    duration_seconds: float = 0.0
    overrides: Mapping[str, str] = {}
    # The stage's column in the comparison table, or "" outside a comparison. The baseline of a
    # stage is the first stage with the same user count.
    comparison_label: str = ""

    def resolve_overrides(
        self, setting_overrides: SettingOverrides, current_values: OverrideValues
    ) -> OverrideValues:
        """Returns `current_values` with the changes that this stage requires."""
        if self.comparison_label and current_values["simulate"]:
            current_values = setting_overrides.apply_changes(current_values, SINGLE_H100_OVERRIDES)
        changes = dict(self.overrides)
        if changes.get("draft") == BEST_AVAILABLE_DRAFT:
            draft_choices = list(setting_overrides.get_choices("draft", current_values))
            changes["draft"] = draft_choices[-1]
        return setting_overrides.apply_changes(current_values, changes)

    def clamp_to_engine_limits(self, engine_info: EngineInfo) -> Self:
        """Returns a copy in which a prompt plus its output fits the context and the KV cache."""
        max_tokens = min(engine_info.max_model_len, engine_info.kv_tokens) // 2
        load_command = replace(
            self.load_command,
            prompt_tokens=min(self.load_command.prompt_tokens, max_tokens),
            output_tokens=min(self.load_command.output_tokens, max_tokens),
            burst_tokens=min(self.load_command.burst_tokens, max_tokens),
        )
        return self._replace(load_command=load_command)


class ScenarioSummary(TypedDict):
    """A scenario, as the page receives it."""

    title: str
    watch: str  # the description
    compares: bool


class DemoScenario(NamedTuple):
    """A sequence of stages. The last stage runs until the next control request."""

    stages: list[ScenarioStage]
    title: str = ""
    description_template: str = ""  # formatted with the last stage's `load_command` and `kv_tokens`

    @property
    def is_comparison(self) -> bool:
        return bool(self.stages[0].comparison_label)

    def get_summary(self, engine_info: EngineInfo) -> ScenarioSummary:
        last_stage = self.stages[-1].clamp_to_engine_limits(engine_info)
        kv_tokens = engine_info.kv_tokens
        if last_stage.throttle.kv_tokens:
            kv_tokens = min(kv_tokens, last_stage.throttle.kv_tokens)
        description = self.description_template.format(
            load_command=last_stage.load_command, kv_tokens=kv_tokens
        )
        return ScenarioSummary(title=self.title, watch=description, compares=self.is_comparison)


def _make_single_stage_scenario(
    load_command: LoadCommand,
    title: str,
    description_template: str,
    throttle: SetLimitsRequest = NO_THROTTLE,
) -> DemoScenario:
    stage = ScenarioStage(load_command, chart_label=title, throttle=throttle)
    return DemoScenario(stages=[stage], title=title, description_template=description_template)


def _make_comparison_stages(
    load_command: LoadCommand, overrides_by_label: dict[str, dict[str, str]], chart_label: str = ""
) -> list[ScenarioStage]:
    """Returns a stage for each set of overrides at each of COMPARISON_USER_COUNTS."""
    return [
        ScenarioStage(
            replace(load_command, user_count=user_count),
            chart_label=chart_label,
            overrides=overrides,
            comparison_label=comparison_label,
        )
        for comparison_label, overrides in overrides_by_label.items()
        for user_count in COMPARISON_USER_COUNTS
    ]


LONG_PROMPT_LOAD = LoadCommand(user_count=16, prompt_tokens=1000, output_tokens=32)

SCENARIOS = {
    "one-vs-64": DemoScenario(
        stages=[
            ScenarioStage(LoadCommand(user_count=1), duration_seconds=5),
            ScenarioStage(LoadCommand(user_count=64)),
        ],
        title="1 versus 64",
        description_template=(
            "One user runs alone for five seconds, and then there are 64. The weights are still "
            "read once a step, so watch total tokens/s rise while each user's speed falls."
        ),
    ),
    "long-context": _make_single_stage_scenario(
        LoadCommand(user_count=8, prompt_tokens=2000, output_tokens=2000),
        title="Long context",
        description_template=(
            "Eight users each bring a prompt of {load_command.prompt_tokens:,} tokens, which must "
            "first be read in. Then watch attention's part of the step: a batch shares the "
            "weights, but not the KV reads."
        ),
    ),
    "burst": _make_single_stage_scenario(
        LoadCommand(user_count=8, output_tokens=512, burst_tokens=1000),
        title="Burst of long prompts",
        description_template=(
            "Every few seconds, four prompts of {load_command.burst_tokens:,} tokens land among "
            "eight streaming users. They are read in chunks, so the streams slow down but do not "
            "stop, and the matrices move right on the roofline."
        ),
    ),
    "kv-exhaustion": _make_single_stage_scenario(
        LoadCommand(user_count=32, output_tokens=256),
        title="KV exhaustion",
        description_template=(
            "Thirty-two users share a KV cache of {kv_tokens:,} tokens. Watch the timeline as it "
            "fills: requests are preempted, wait, and then recompute whatever was evicted."
        ),
        throttle=SetLimitsRequest(kv_tokens=3000),
    ),
    "batching-off": _make_single_stage_scenario(
        LoadCommand(user_count=16, output_tokens=64),
        title="Batching off",
        description_template=(
            "Sixteen users, but only one request is allowed in a step. Total tokens/s and cost "
            "fall back to about those of one user, and the time to first token shows the wait for "
            "a turn."
        ),
        throttle=SetLimitsRequest(max_batch_size=1),
    ),
    "fewer-bits": DemoScenario(
        stages=_make_comparison_stages(
            LoadCommand(),
            overrides_by_label={
                "As saved": {"weights": "auto", "draft": ""},
                "4 bits": {"weights": "int4", "draft": ""},
            },
        ),
        title="Fewer bits",
        description_template=(
            "One user and then 64 run on the weights as saved, and again in 4 bits, which costs "
            "some quality. Watch the one gain more than the 64: fewer bits shorten the read of the "
            "weights, and not the work that each user adds."
        ),
    ),
    "draft": DemoScenario(
        stages=_make_comparison_stages(
            LoadCommand(use_real_prompts=True, output_tokens=256),
            chart_label="Real prompts",
            overrides_by_label={
                "No draft": {"draft": ""},
                "A draft": {"draft": BEST_AVAILABLE_DRAFT},
            },
        ),
        title="A draft",
        description_template=(
            "One user and then 64 ask for edits of real texts, and again with a draft, which "
            "proposes tokens for the model to verify in one step. Watch the one gain more than the "
            "64: a few draft tokens barely lengthen a step, but those of 64 users cost about what "
            "they save."
        ),
    ),
    "experts": DemoScenario(
        stages=_make_comparison_stages(
            LoadCommand(),
            overrides_by_label={
                "Dense": SINGLE_H100_OVERRIDES | {"model": "qwen3-32b"},
                "Experts": SINGLE_H100_OVERRIDES | {"model": "qwen3-30b-a3b"},
            },
        ),
        title="Dense against experts",
        description_template=(
            "On a simulated H100, a dense model of 32 billion weights meets one of 30 billion that "
            "uses 8 of its 128 experts for each token. Watch the experts' lead for 1 user fade "
            "with 64, who between them need nearly every expert read."
        ),
    ),
    "shared-prefix": DemoScenario(
        stages=[
            ScenarioStage(
                replace(LONG_PROMPT_LOAD, prefix_fraction=prefix_fraction),
                chart_label=label,
                overrides={"draft": ""},
                comparison_label=label,
            )
            for label, prefix_fraction in (("Own prompts", 0.0), ("Shared prefix", 0.96))
        ],
        title="A shared prefix",
        description_template=(
            "Sixteen users send prompts of {load_command.prompt_tokens:,} tokens: first all "
            "different, then with 96% in common, like a long system prompt. Watch the time to "
            "first token fall, since the common part is found in the KV cache and not computed "
            "again."
        ),
    ),
}
