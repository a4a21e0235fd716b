"""Measures a list of loads or a trace, and searches for the most users that meet the targets."""

import statistics
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime

from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_loadtest.sweep.capacity import (
    compute_capacity,
    compute_trace_capacity,
    find_capacity_bounds,
)
from batchscope_loadtest.sweep.measurement import measure_steady_state
from batchscope_loadtest.sweep.replay import TraceReplayer
from batchscope_loadtest.sweep.results import SweepRun, TraceReplayResult
from batchscope_loadtest.sweep.server_metrics import (
    collect_simulation_lag_notes,
    get_server_identity,
    resolve_hourly_price,
    scrape_metrics,
)
from batchscope_loadtest.sweep.stats import SweepRow, format_load, summarize_window
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.liveness import ServerUnavailableError
from batchscope_loadtest.workloads.traces import RequestTrace, format_timestamp
from batchscope_loadtest.workloads.traffic import detect_prompt_format
from batchscope_loadtest.workloads.workload import RequestWorkload

DEFAULT_USER_COUNTS = (1, 4, 16, 64)
DEFAULT_WINDOW_SECONDS = 10
DEFAULT_MAX_USERS = 1024
# As a fraction of the user count. Runs vary by more than this, so a finer search would fit noise.
SEARCH_RESOLUTION = 0.05
SPECULATION_BIAS_CAUSE = (
    "the server uses speculative decoding, and synthetic prompts inflate its acceptance rate, "
    "because their responses repeat themselves"
)
SPECULATION_BIAS_NOTE = f"{SPECULATION_BIAS_CAUSE}; give real ones with --prompts"


@dataclass
class SweepRunner:
    """Runs one sweep. If a method raises or is cancelled, `sweep_run` has the partial results."""

    client: CompletionClient
    workload: RequestWorkload
    window_seconds: float
    targets: LatencyTargets
    usd_per_hour: float | None = None
    label: str | None = None
    on_progress: Callable[[str], object] = lambda stage: None
    on_message: Callable[[str], object] = lambda message: None
    on_row: Callable[[SweepRow], object] = lambda row: None
    rejection_hint: str = ""  # appended to the error message if the server rejects the workload
    sweep_run: SweepRun | None = None
    has_speculation_bias: bool = False  # synthetic prompts inflate the draft acceptance rate
    server_identity: str | None = None  # from `get_server_identity`, at the start of the sweep

    async def measure_loads(
        self,
        user_counts: Sequence[int] | None,
        request_rates: Sequence[float] | None,
        max_users: int = DEFAULT_MAX_USERS,
    ) -> SweepRun:
        """Measure `request_rates`, or else `user_counts`. Raises `ClientError` if the server fails.

        With latency targets, a closed-loop sweep then searches for capacity up to `max_users`.
        """
        async with self._open_run() as run:
            if request_rates:
                for request_rate in sorted(set(request_rates)):
                    await self._measure_load(run, request_rate=request_rate)
            else:
                await self._measure_user_counts(run, user_counts, max_users)
                if self.targets.has_thresholds:
                    await self._search_capacity(run, max_users)
        if self.targets.has_thresholds:
            run.capacity = compute_capacity(run.rows, self.targets)
        return run

    async def replay_trace(self, trace: RequestTrace) -> SweepRun:
        """Replay `trace`, as a run with one row. Raises `ClientError` if the server fails."""
        async with self._open_run() as run:
            run.workload = (
                f"{trace}{self.workload.prompt_format_note}{self.workload.extra_body_note}"
            )
            replayer = TraceReplayer(self.client, self.workload, trace)
            for message in replayer.build_start_messages():
                self.on_message(message)
            try:
                await replayer.replay_trace(self.on_progress)
            except ServerUnavailableError as error:
                elapsed_text = format_timestamp(replayer.end_time - replayer.start_time)
                raise _make_server_lost_error(elapsed_text, error) from None
            finally:
                if replayer.responses:
                    row, intervals = replayer.compute_results(self.targets, run.usd_per_hour)
                    if self.has_speculation_bias:  # no remedy: --prompts is invalid with a trace
                        row.notes.append(SPECULATION_BIAS_CAUSE)
                    row.notes.extend(collect_simulation_lag_notes(replayer.server_counter_deltas))
                    run.rows = [row]
                    run.replay = TraceReplayResult(
                        start=trace.start_offset_seconds,
                        time_scale=trace.time_scale,
                        intervals=intervals,
                    )
            await self._validate_server_identity(replayer.server_counter_deltas)
        if self.targets.has_thresholds:
            run.capacity = compute_trace_capacity(row, intervals, self.targets)
        return run

    @asynccontextmanager
    async def _open_run(self) -> AsyncIterator[SweepRun]:
        """Connect and yield a new run. On exit, set either its `complete` or its `failure`."""
        async with self.client:
            await detect_prompt_format(self.client, self.workload, self.rejection_hint)
            run = await self._create_run()
            self.sweep_run = run
            try:
                yield run
                if all(row.errors == row.requests for row in run.rows):
                    error_notes = (note for note in run.rows[0].notes if "most often" in note)
                    cause = next(error_notes, "they are too long for the server's context")
                    raise ClientError(f"Every request failed: {cause.rstrip('.')}.")
            except ClientError as error:
                run.failure = str(error)
                raise
        run.complete = True

    async def _create_run(self) -> SweepRun:
        server_metrics = await scrape_metrics(self.client)
        self.has_speculation_bias = "drafts" in server_metrics and not self.workload.custom_prompts
        self.server_identity = get_server_identity(server_metrics)
        usd_per_hour, price_source = resolve_hourly_price(self.usd_per_hour, server_metrics)
        is_simulated = "simulated" in server_metrics
        label = self.label or f"{self.client.model} at {self.client.public_url}"
        if is_simulated and "simulated" not in label:
            label += " (simulated)"
        return SweepRun(
            label=label,
            simulated=is_simulated,
            started=datetime.now().astimezone().isoformat(timespec="seconds"),
            url=self.client.public_url,
            model=str(self.client.model),
            workload=str(self.workload),
            targets=self.targets,
            usd_per_hour=usd_per_hour,
            price_source=price_source,
        )

    async def _measure_user_counts(
        self, run: SweepRun, user_counts: Sequence[int] | None, max_users: int
    ) -> None:
        """Measure all `user_counts`, or the defaults up to `max_users` or the first failure."""
        if user_counts:
            for user_count in sorted(set(user_counts)):
                await self._measure_load(run, user_count=user_count)
            return
        for user_count in DEFAULT_USER_COUNTS:
            _, failing_row = find_capacity_bounds(run.rows, self.targets)
            if user_count > max_users or (self.targets.has_thresholds and failing_row):
                break
            await self._measure_load(run, user_count=user_count)

    async def _search_capacity(self, run: SweepRun, max_users: int) -> None:
        """Double the user count until a load fails, then bisect down to `SEARCH_RESOLUTION`."""
        while True:
            passing_row, failing_row = find_capacity_bounds(run.rows, self.targets)
            passing_user_count = int(passing_row.users) if passing_row else 0
            tolerance = max(1, SEARCH_RESOLUTION * passing_user_count)
            if failing_row and failing_row.users - passing_user_count > tolerance:
                user_count = (passing_user_count + int(failing_row.users)) // 2
            elif not failing_row and passing_user_count < max_users:
                user_count = min(2 * passing_user_count, max_users)
            else:
                return
            await self._measure_load(run, user_count=user_count)

    async def _measure_load(
        self, run: SweepRun, user_count: int | None = None, request_rate: float | None = None
    ) -> None:
        """Measure one load, and insert its row into `run`."""
        load_text = format_load(user_count, request_rate)
        try:
            window = await measure_steady_state(
                self.client,
                self.workload,
                window_seconds=self.window_seconds,
                user_count=user_count,
                request_rate=request_rate,
                on_progress=lambda stage: self.on_progress(f"{load_text}: {stage}"),
            )
        except ServerUnavailableError as error:
            raise _make_server_lost_error(load_text, error) from None
        await self._validate_server_identity(window.server_counter_deltas)
        row = summarize_window(window, user_count, request_rate, self.targets, run.usd_per_hour)
        if self.has_speculation_bias:
            row.notes.append(SPECULATION_BIAS_NOTE)
        row.notes.extend(collect_simulation_lag_notes(window.server_counter_deltas))
        run.rows.append(row)
        run.rows.sort(key=lambda row: row.load)
        run.workload = self.workload.format_description(_compute_actual_output_length(run.rows))
        self.on_row(row)

    async def _validate_server_identity(self, counter_deltas: dict[str, float]) -> None:
        """Raise `ClientError` if the model or the device changed, as the demo page allows."""
        if not self.server_identity:
            return
        identity = get_server_identity(counter_deltas)
        if not identity:  # the deltas have only the keys that both scrapes share
            identity = get_server_identity(await scrape_metrics(self.client))
        if identity and identity != self.server_identity:
            raise ClientError(f"The server changed, and now {identity}. Start the sweep again.")


def _make_server_lost_error(load_or_time: str, error: ServerUnavailableError) -> ClientError:
    cause = str(error).rstrip(".")
    return ClientError(f"The server went away at {load_or_time}: {cause}. See its log.")


def _compute_actual_output_length(rows: Sequence[SweepRow]) -> float | None:
    """Return the mean output token count, or None if it equals the requested length."""
    if all(row.mean_output_tokens == row.mean_max_tokens for row in rows):
        return None
    mean_lengths = [row.mean_output_tokens or 0 for row in rows]
    success_counts = [row.requests - row.errors for row in rows]
    return statistics.fmean(mean_lengths, weights=success_counts)
