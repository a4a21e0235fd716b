"""The demo's control API: it sets the load, overrides settings and plays scenarios.

In the JSON of these routes, a scenario is an `experiment` and the setting overrides are `levers`.
"""

import asyncio
import itertools
from typing import Literal, TypedDict

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic import ConfigDict, Field

from batchscope.api.http.body import JsonRoute
from batchscope.api.http.errors import ApiError
from batchscope.api.openai.request_schemas import RequestModel
from batchscope.demo.load_generator import LoadGeneratorClient
from batchscope.demo.overrides import OVERRIDABLE_SETTINGS
from batchscope.demo.scenarios import SCENARIOS, DemoScenario, ScenarioStage, ScenarioSummary
from batchscope.demo.service_switcher import ServiceSwitcher
from batchscope.telemetry.steady_state import LoadLevel, ThroughputPoint
from batchscope_loadtest.load_generator import BURST_PROMPT_COUNT, LoadCommand, LoadStatus
from batchscope_loadtest.sweep.results import format_csv

MAX_USERS = 256
POLL_INTERVAL_SECONDS = 0.1
# A throughput point is refined while its load runs, so it is read this long after it first appears.
STABILIZATION_SECONDS = 2
IDLE_STAGE = ScenarioStage(LoadCommand())
STARTUP_NOTICE = "The demo is first comparing 1 user with 64. The controls work once that is done."
SYNTHETIC_PROMPTS_NOTICE = "Synthetic prompts inflate the draft's acceptance rate."


class DemoControlRequest(RequestModel):
    """A request with neither `users` nor `experiment` keeps the current load."""

    model_config = ConfigDict(extra="forbid")
    users: int | None = Field(None, ge=0, le=MAX_USERS)
    experiment: Literal[tuple(SCENARIOS)] | None = None  # type: ignore[valid-type]
    levers: dict[str, str] = Field(default_factory=dict)


class ComparisonCell(TypedDict):
    """The result of one stage of a comparison."""

    side: str  # the stage's `comparison_label`
    users: int
    tokens_per_s: float | None  # None until the stage has been measured


class OverrideState(TypedDict):
    """One overridable setting, as the page's select element shows it."""

    value: str
    choices: list[tuple[str, str]]  # (value, label)


class DemoState(TypedDict):
    """The response to a control request, and the `demo` key of /live."""

    users: int
    experiment: str | None
    experiments: dict[str, ScenarioSummary]
    comparison: list[ComparisonCell]
    levers: dict[str, OverrideState]
    steerable: bool  # whether the controls are enabled
    notice: str


class DemoController:
    """Drives the load generator and the service switcher from the page's control requests."""

    def __init__(self, app: FastAPI, url: str) -> None:
        self.service_switcher = ServiceSwitcher(app)
        self.load_generator = LoadGeneratorClient(url, api_key=app.state.service.settings.api_key)
        self.scenario_name: str | None = None
        self.stage = IDLE_STAGE
        # Total tokens/s of each finished stage of the current comparison
        self.stage_throughputs: list[float] = []
        self.task_group = asyncio.TaskGroup()
        self.scenario_task: asyncio.Task[None] | None = None
        self.are_controls_enabled = False
        self.notice = STARTUP_NOTICE  # cleared by the next accepted control request

    async def run(self) -> None:
        """Runs the load generator, the service switcher and the scenarios until cancelled."""
        async with self.task_group:
            self.task_group.create_task(self.load_generator.run())
            await self.service_switcher.run()

    async def measure_load(self, user_count: int, duration_seconds: float) -> LoadStatus:
        """Measures `user_count` users for `duration_seconds`, and then stops the load."""
        load_command = LoadCommand(user_count=user_count, measure_seconds=duration_seconds)
        self._start_stage(ScenarioStage(load_command))
        try:
            return await self.load_generator.wait_for_measurement()
        finally:
            self._start_stage(IDLE_STAGE)

    def enable_controls(self, notice: str) -> None:
        self.are_controls_enabled = True
        self.notice = notice

    def apply_control_request(self, control_request: DemoControlRequest) -> None:
        """Replaces the running scenario, and clears the notices.

        Raises ApiError, with nothing changed, if the controls are not enabled yet or a setting
        override is invalid.
        """
        if not self.are_controls_enabled:
            raise ApiError(STARTUP_NOTICE, status_code=409)
        switcher = self.service_switcher
        override_values = switcher.setting_overrides.apply_changes(
            switcher.requested_values, control_request.levers
        )

        scenario_name = control_request.experiment
        user_count = control_request.users
        if scenario_name is None and user_count is None:
            user_count = self.stage.load_command.user_count
            # A comparison sets the overrides itself, so a manual override ends the comparison.
            if self.scenario_name and not SCENARIOS[self.scenario_name].is_comparison:
                scenario_name = self.scenario_name

        if self.scenario_task:
            self.scenario_task.cancel()
        self.scenario_name = scenario_name
        self.stage_throughputs = []
        self.notice = ""
        self.load_generator.process_error = ""
        switcher.failure_message = ""

        if scenario_name:
            scenario = SCENARIOS[scenario_name]
        else:
            scenario = DemoScenario(stages=[ScenarioStage(LoadCommand(user_count=user_count or 0))])
        self.stage = scenario.stages[0]
        switcher.request_switch(
            self.stage.resolve_overrides(switcher.setting_overrides, override_values)
        )
        self.scenario_task = self.task_group.create_task(self._play_scenario(scenario))

    def get_state(self) -> DemoState:
        switcher = self.service_switcher
        engine_info = switcher.service.engine_info
        override_values = switcher.requested_values
        override_states: dict[str, OverrideState] = {}
        for setting_name in OVERRIDABLE_SETTINGS:
            choices = switcher.setting_overrides.get_choices(setting_name, override_values)
            override_states[setting_name] = OverrideState(
                value=override_values[setting_name], choices=list(choices.items())
            )
        return DemoState(
            users=self.stage.load_command.user_count,
            experiment=self.scenario_name,
            experiments={
                name: scenario.get_summary(engine_info) for name, scenario in SCENARIOS.items()
            },
            comparison=self._build_comparison_cells(),
            levers=override_states,
            steerable=self.are_controls_enabled,
            notice=self._select_notice(),
        )

    def _select_notice(self) -> str:
        """Returns the notice of highest priority, or "" if there is none."""
        switcher = self.service_switcher
        for notice in (switcher.failure_message, self.load_generator.status_message, self.notice):
            if notice:
                return notice
        override_values = switcher.requested_values
        load_command = self.stage.load_command
        has_real_draft = override_values["draft"] and not override_values["simulate"]
        if has_real_draft and load_command.user_count and not load_command.use_real_prompts:
            return SYNTHETIC_PROMPTS_NOTICE
        return ""

    async def _play_scenario(self, scenario: DemoScenario) -> None:
        """Runs the stages in order. The load of the last stage keeps running afterwards."""
        switcher = self.service_switcher
        for stage in scenario.stages:
            self.stage = stage
            switcher.request_switch(
                stage.resolve_overrides(switcher.setting_overrides, switcher.requested_values)
            )
            if switcher.is_switching:
                self.load_generator.send_command(LoadCommand())
                await switcher.idle_event.wait()
            if not switcher.loaded_values or (switcher.failure_message and scenario.is_comparison):
                self.scenario_name = None
                self.stage_throughputs = []
                self._start_stage(IDLE_STAGE)
                return
            self._start_stage(stage)
            await asyncio.sleep(stage.duration_seconds)
            if stage.comparison_label:
                point = await self._wait_for_steady_state()
                self.stage_throughputs.append(point["tokens_per_s"])

    def _start_stage(self, stage: ScenarioStage) -> None:
        service = self.service_switcher.service
        self.stage = stage
        load_command = stage.clamp_to_engine_limits(service.engine_info).load_command
        max_open_requests = load_command.user_count
        if load_command.burst_tokens:
            max_open_requests += BURST_PROMPT_COUNT
        service.telemetry.live_feed.load_tracker.set_expected_load(
            LoadLevel(scenario=stage.chart_label, user_count=max_open_requests)
        )
        if load_command.user_count:
            # Otherwise the live metrics would average the new load with the previous one.
            service.telemetry.aggregator.restart_window()
        service.supervisor.set_limits(stage.throttle)
        self.load_generator.send_command(load_command)

    async def _wait_for_steady_state(self) -> ThroughputPoint:
        """Returns the steady-state throughput of the current stage's load."""
        load_tracker = self.service_switcher.service.telemetry.live_feed.load_tracker
        while not load_tracker.expected_load_point:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        await asyncio.sleep(STABILIZATION_SECONDS)
        return load_tracker.expected_load_point

    def _build_comparison_cells(self) -> list[ComparisonCell]:
        """Returns a cell for each stage of the current scenario, if that is a comparison."""
        stages = SCENARIOS[self.scenario_name].stages if self.scenario_name else []
        return [
            ComparisonCell(
                side=stage.comparison_label,
                users=stage.load_command.user_count,
                tokens_per_s=tokens_per_s,
            )
            for stage, tokens_per_s in itertools.zip_longest(stages, self.stage_throughputs)
            if stage.comparison_label
        ]


router = APIRouter(prefix="/demo", route_class=JsonRoute, include_in_schema=False)


@router.post("", response_model=None)
async def control_demo(body: DemoControlRequest, request: Request) -> DemoState:
    controller: DemoController = request.app.state.demo
    controller.apply_control_request(body)
    return controller.get_state()


@router.post("/clear", response_model=None)
async def clear_curves(request: Request) -> DemoState:
    controller: DemoController = request.app.state.demo
    request.app.state.service.curves.clear()
    return controller.get_state()


@router.get("/curves.csv")
async def get_curves_csv(request: Request) -> Response:
    rows = request.app.state.service.curves.to_rows()
    return Response(format_csv(rows), media_type="text/csv")
