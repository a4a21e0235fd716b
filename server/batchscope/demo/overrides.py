"""The settings that the demo's page may override, and the allowed values of each."""

from collections.abc import Mapping

from msgspec.structs import replace

from batchscope.api.http.errors import ApiError
from batchscope.cost_model.hardware import GPU_CEILINGS
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.parsing import BUILT_IN_CONFIGS
from batchscope.settings import DEFAULT_SIMULATED_MODEL, Settings

# Maps the name of a `Settings` field to its value as a string, with "" for None.
OverrideValues = dict[str, str]
# The order matters: the choices of a setting depend on the values of the settings before it.
OVERRIDABLE_SETTINGS = ("simulate", "model", "tp", "weights", "kv_format", "draft")
# Together, these settings identify a deployment: one model on one machine.
DEPLOYMENT_SETTINGS = ("simulate", "model", "tp")
# The user's values for these settings apply to the initial deployment only.
DEPLOYMENT_SPECIFIC_DEFAULTS = {
    "revision": None,
    "lora": None,
    "dtype": "auto",
    "usd_per_hour": None,
    "max_context": None,
    "max_step_tokens": None,
    "kv_cache_tokens": None,
}
WEIGHT_FORMAT_LABELS = {"auto": "As saved", "int8": "8 bits (int8)", "int4": "4 bits (int4)"}
KV_FORMAT_LABELS = {"auto": "Automatic", "int8": "8 bits (int8)"}
SIMULATED_FORMAT_LABELS = {"fp8": "8 bits (fp8)", "bfloat16": "16 bits (bfloat16)"}
MAX_DRAFT_PARAMETER_FRACTION = 0.2  # a draft model's parameter count over its target model's


class SettingOverrides:
    """Validates override values, and converts between them and `Settings`."""

    def __init__(self, initial_settings: Settings) -> None:
        self.initial_settings = initial_settings
        self.initial_values = self.extract_values(initial_settings)
        self.draft_models_by_target = _find_built_in_draft_models()

    @staticmethod
    def extract_values(settings: Settings) -> OverrideValues:
        values = {name: str(getattr(settings, name) or "") for name in OVERRIDABLE_SETTINGS}
        values["draft"] = settings.draft_model or values["draft"].lower()
        if settings.simulate:
            values["model"] = settings.model or DEFAULT_SIMULATED_MODEL
        else:
            # The page cannot choose a real model, and a real model runs on one device.
            values["model"] = ""
            values["tp"] = ""
        return values

    def get_choices(self, setting_name: str, current_values: OverrideValues) -> dict[str, str]:
        """Maps each allowed value of `setting_name` to its label, with the default first.

        The page hides a setting that has only one choice.
        """
        is_simulated = bool(current_values["simulate"])
        if setting_name == "simulate":
            return {"": "This one, measured"} | {gpu: f"{gpu}, simulated" for gpu in GPU_CEILINGS}
        if setting_name in ("weights", "kv_format"):
            labels = WEIGHT_FORMAT_LABELS if setting_name == "weights" else KV_FORMAT_LABELS
            return labels | (SIMULATED_FORMAT_LABELS if is_simulated else {})
        if setting_name == "draft":
            return self._get_draft_choices(current_values["model"], is_simulated)

        # The remaining settings, "tp" and "model", have choices only on a simulated GPU.
        if not is_simulated:
            return {"": ""}
        if setting_name == "tp":
            gpu_counts = sorted({1, 2, 4, 8, int(self.initial_values["tp"] or 1)})
            return {"": "Fewest that fit"} | {str(count): str(count) for count in gpu_counts}
        default_model = self.initial_values["model"] or DEFAULT_SIMULATED_MODEL
        return {name: name for name in (default_model, *BUILT_IN_CONFIGS)}

    def apply_changes(
        self, current_values: OverrideValues, changes: Mapping[str, str]
    ) -> OverrideValues:
        """Returns a copy of `current_values` with `changes` applied.

        Any other setting whose value is no longer allowed, or is stale, is reset to its default.
        Raises ApiError if `changes` has an unknown setting or a value that is not allowed.
        """
        unknown_names = changes.keys() - set(OVERRIDABLE_SETTINGS)
        if unknown_names:
            known_names = ", ".join(OVERRIDABLE_SETTINGS)
            raise ApiError(f"{min(unknown_names)!r} is not one of {known_names}.", param="levers")
        new_values = current_values | dict(changes)

        # A GPU count that was chosen for another model or GPU is stale.
        if "tp" not in changes and ("simulate" in changes or "model" in changes):
            is_initial_model_and_gpu = all(
                new_values[name] == self.initial_values[name] for name in ("simulate", "model")
            )
            new_values["tp"] = self.initial_values["tp"] if is_initial_model_and_gpu else ""

        for name in OVERRIDABLE_SETTINGS:
            choices = self.get_choices(name, new_values)
            if new_values[name] in choices:
                continue
            if name in changes:
                allowed_values = ", ".join(map(repr, choices))
                raise ApiError(f"here it is one of {allowed_values}.", param=f"levers.{name}")
            new_values[name] = next(iter(choices))
        return new_values

    def build_settings(self, override_values: OverrideValues) -> Settings:
        """Returns the initial settings with `override_values` applied."""
        settings = self.initial_settings
        if any(override_values[name] != self.initial_values[name] for name in DEPLOYMENT_SETTINGS):
            settings = replace(
                settings, model=override_values["model"] or None, **DEPLOYMENT_SPECIFIC_DEFAULTS
            )
        return replace(
            settings,
            simulate=override_values["simulate"] or None,
            tp=int(override_values["tp"]) if override_values["tp"] else None,
            weights=override_values["weights"],
            kv_format=override_values["kv_format"],
            draft=override_values["draft"] or None,
        )

    def _get_draft_choices(self, target_model: str, is_simulated: bool) -> dict[str, str]:
        has_linear_attention = (
            target_model in BUILT_IN_CONFIGS and target_model not in self.draft_models_by_target
        )
        if is_simulated and has_linear_attention:
            return {"": "None"}
        initial_draft = self.initial_values["draft"]
        if target_model == self.initial_values["model"] and initial_draft not in ("", "lookup"):
            draft_models = [initial_draft]
        else:
            draft_models = self.draft_models_by_target.get(target_model, [])
        return {"": "None", "lookup": "Lookup"} | {name: name for name in draft_models}


def _find_built_in_draft_models() -> dict[str, list[str]]:
    """Maps each built-in target model to the built-in models that can be its draft model.

    Models with linear attention do not support speculative decoding, and are left out.
    """
    all_configs = {name: find_model_config(name) for name in BUILT_IN_CONFIGS}
    model_configs = {
        name: model_config
        for name, model_config in all_configs.items()
        if not model_config.delta_net_layers
    }
    parameter_counts = {
        name: model_config.parameter_count for name, model_config in model_configs.items()
    }
    draft_models_by_target = {}
    for target_name, target_config in model_configs.items():
        max_parameter_count = MAX_DRAFT_PARAMETER_FRACTION * parameter_counts[target_name]
        draft_models_by_target[target_name] = [
            draft_name
            for draft_name, draft_config in model_configs.items()
            if draft_config.vocab_size == target_config.vocab_size
            and parameter_counts[draft_name] <= max_parameter_count
        ]
    return draft_models_by_target
