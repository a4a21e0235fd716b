"""Running totals of everything that the engine reports, and their recent rates."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

import msgspec

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.interface import StepTimePrediction
from batchscope.cost_model.roofline import (
    Bottleneck,
    compute_arithmetic_seconds,
    compute_floor_by_bottleneck,
    compute_floor_seconds,
)
from batchscope.protocol import DraftPassRecord, EngineReport, StepRecord
from batchscope.telemetry.accounting import IterationStats
from batchscope.telemetry.totals import EngineTotals

WINDOW_SECONDS = 2.0
TICK_SECONDS = 0.25
IDLE_TIMEOUT_SECONDS = 1.0  # a longer idle period ends the current load
STALL_TIMEOUT_STEPS = 3
MAX_PREDICTION_ERROR_SAMPLES = 500


class StatsAggregator:
    """Keeps the totals since start-up, and a sliding window of them for rates.

    If `is_measured`, step times come from a real device and may raise its bandwidth ceiling.
    """

    def __init__(
        self,
        counter: StepCostCounter,
        hardware: HardwareCeilings,
        count_running_and_waiting: Callable[[], tuple[int, int]],
        is_measured: bool = True,
        draft_cost_model: tuple[StepCostCounter, HardwareCeilings] | None = None,
    ) -> None:
        self.counter = counter
        self.hardware = hardware
        self.count_running_and_waiting = count_running_and_waiting
        self.is_measured = is_measured
        self.draft_cost_model = draft_cost_model
        self.totals = EngineTotals()
        self.latest_report = EngineReport(timestamp=time.monotonic())
        self.accounted_until = self.latest_report.timestamp
        self.last_report_received_at = self.latest_report.timestamp
        self.idle_seconds_since_step = math.inf
        self.stall_count = 0
        self.snapshots = deque([self.totals.copy()])  # the window starts at the first snapshot
        self.prediction_errors: deque[float] = deque(maxlen=MAX_PREDICTION_ERROR_SAMPLES)

    def record_stats(self, stats: IterationStats) -> None:
        report = stats.report
        step = report.step
        totals = self.totals

        # Each second is counted once, even if the step's timers overlap the previous report.
        elapsed_seconds = max(0.0, report.timestamp - self.accounted_until)
        busy_seconds = 0.0
        if step:
            busy_seconds = min(elapsed_seconds, step.total_device_seconds + step.host_seconds)
        idle_seconds = elapsed_seconds - busy_seconds
        self.accounted_until += elapsed_seconds
        self.idle_seconds_since_step += idle_seconds
        totals.idle_seconds += idle_seconds
        if step and self.idle_seconds_since_step > IDLE_TIMEOUT_SECONDS:
            self.restart_window()

        inter_token_count = len(stats.inter_token_latencies)
        totals.generated_tokens += len(stats.first_token_latencies) + inter_token_count
        totals.inter_token_count += inter_token_count
        totals.inter_token_seconds += sum(stats.inter_token_latencies)
        totals.prompt_tokens += stats.num_prompt_tokens
        totals.cache_query_tokens += stats.prefix_cache_queries
        totals.cache_hit_tokens += stats.prefix_cache_hits
        totals.accepted_token_count += stats.num_accepted_tokens
        totals.preemption_count += sum(phase == "preempted" for _, phase in report.phase_changes)

        if step:
            self._record_step(step, busy_seconds)
            self.idle_seconds_since_step = 0.0
            self._slide_window()
        if elapsed_seconds > self._stall_timeout_seconds:
            self.stall_count += 1
            self.restart_window()
        self.latest_report = report
        self.last_report_received_at = time.monotonic()

    def get_recent_totals(self) -> EngineTotals:
        """Returns the totals of about WINDOW_SECONDS up to the last step; zeros if idle or stalled.

        Idle time before and after a load is excluded, because it would inflate the cost of the
        load's first and last tokens.
        """
        if self.idle_seconds_since_step > IDLE_TIMEOUT_SECONDS or self.stall_seconds:
            return EngineTotals()
        recent = self.totals.subtract(self.snapshots[0])
        recent.idle_seconds = max(0.0, recent.idle_seconds - self.idle_seconds_since_step)
        return recent

    def restart_window(self) -> None:
        self.snapshots = deque([self.totals.copy()])

    @property
    def stall_seconds(self) -> float:
        """The time since the last report if the next report is overdue, and otherwise 0."""
        silent_seconds = time.monotonic() - self.last_report_received_at
        return silent_seconds if silent_seconds > self._stall_timeout_seconds else 0.0

    @property
    def prediction_error(self) -> float:
        """The median relative error of the predicted step time, over the latest steps."""
        return statistics.median(self.prediction_errors) if self.prediction_errors else 0.0

    @property
    def _stall_timeout_seconds(self) -> float:
        """Scales with the step time, since one step of a large model can outlast the window."""
        step = self.latest_report.step
        if step is None:
            return WINDOW_SECONDS
        return max(WINDOW_SECONDS, STALL_TIMEOUT_STEPS * step.total_device_seconds)

    def _slide_window(self) -> None:
        wall_seconds = self.totals.wall_seconds
        snapshots = self.snapshots
        if wall_seconds - snapshots[-1].wall_seconds >= TICK_SECONDS:
            snapshots.append(self.totals.copy())
            while wall_seconds - snapshots[1].wall_seconds >= WINDOW_SECONDS:
                snapshots.popleft()

    def _record_forward_pass(
        self,
        record: StepRecord | DraftPassRecord,
        counter: StepCostCounter,
        hardware: HardwareCeilings,
    ) -> dict[Bottleneck, float]:
        """Adds a pass of the target or draft model, and returns its floor time by bottleneck."""
        step_cost = counter(record.workload)
        total_cost = step_cost.total
        if counter is self.counter and self.is_measured:
            hardware = hardware.with_observed_bandwidth(total_cost.weight_bytes, record.seconds)
            self.hardware = hardware
        floor_by_bottleneck = compute_floor_by_bottleneck(step_cost, hardware)
        floor_seconds = sum(floor_by_bottleneck.values())

        totals = self.totals
        totals.step_seconds += record.seconds
        totals.floor_seconds += floor_seconds
        totals.flops += total_cost.flops
        totals.compute_seconds += sum(
            compute_arithmetic_seconds(op_cost, hardware) for op_cost in step_cost
        )
        totals.bandwidth_seconds += total_cost.total_bytes / hardware.bandwidth
        totals.weight_bytes += total_cost.weight_bytes
        totals.kv_bytes += total_cost.kv_bytes
        totals.activation_bytes += total_cost.activation_bytes
        totals.predicted_seconds = StepTimePrediction(
            *map(sum, zip(totals.predicted_seconds, record.predicted))
        )
        totals.attention_flops += step_cost.attention.flops
        if record.attention_seconds:
            totals.attention_seconds += record.attention_seconds
        else:  # attention was not timed, so it is estimated from its fraction of the floor
            attention_floor_seconds = compute_floor_seconds(step_cost.attention, hardware)
            totals.attention_seconds += record.seconds * attention_floor_seconds / floor_seconds
        return floor_by_bottleneck

    def _record_step(self, step: StepRecord, busy_seconds: float) -> None:
        totals = self.totals
        workload = step.workload
        predicted = StepTimePrediction(*step.predicted)

        floor_by_bottleneck = self._record_forward_pass(step, self.counter, self.hardware)
        for draft_pass in step.draft_passes:
            assert self.draft_cost_model
            counter, hardware = self.draft_cost_model
            hardware = msgspec.structs.replace(hardware, bandwidth=self.hardware.bandwidth)
            draft_floors = self._record_forward_pass(draft_pass, counter, hardware)
            for bottleneck, seconds in draft_floors.items():
                floor_by_bottleneck[bottleneck] += seconds
            totals.draft_seconds += draft_pass.seconds
        totals.step_count += 1
        totals.step_tokens += workload.token_count
        totals.decode_row_count += workload.decode_row_count
        totals.draft_token_count += workload.draft_token_count
        totals.active_expert_count += self.counter.get_active_experts_per_layer(workload)
        totals.host_seconds += step.host_seconds
        self.prediction_errors.append(abs(sum(predicted) / step.seconds - 1))

        # A mixed step's time is split between prefill and decode as the step-time model predicts.
        # The fixed cost is split by token count.
        prefill_fraction = 1.0
        if workload.decode_row_count:
            fixed_prefill_seconds = predicted.fixed * workload.prefill_tokens / workload.token_count
            prefill_fraction = (predicted.prompt + fixed_prefill_seconds) / sum(predicted)
        totals.prefill_seconds += busy_seconds * prefill_fraction
        totals.decode_seconds += busy_seconds * (1 - prefill_fraction)
        self._attribute_busy_time(step, busy_seconds, prefill_fraction, floor_by_bottleneck)

    def _attribute_busy_time(
        self,
        step: StepRecord,
        busy_seconds: float,
        prefill_fraction: float,
        floor_by_bottleneck: dict[Bottleneck, float],
    ) -> None:
        """Adds `busy_seconds` to the limit that made sequences wait, or else splits it by cost."""
        bottleneck_seconds = self.totals.bottleneck_seconds
        if step.is_out_of_blocks:
            bottleneck_seconds[Bottleneck.KV_CAPACITY] += busy_seconds
            return
        if step.is_batch_full:
            bottleneck_seconds[Bottleneck.MAX_BATCH_SIZE] += busy_seconds
            return

        device_seconds = min(busy_seconds, step.total_device_seconds)
        bottleneck_seconds[Bottleneck.HOST_OVERHEAD] += busy_seconds - device_seconds
        bottleneck_seconds[Bottleneck.PREFILL] += device_seconds * prefill_fraction
        if step.workload.kind == "mixed":
            # Prefill tokens are excluded, or they would look like a compute-bound decode batch.
            decode_cost = self.counter(step.workload.decode_workload)
            floor_by_bottleneck = compute_floor_by_bottleneck(decode_cost, self.hardware)
        scale = device_seconds * (1 - prefill_fraction) / sum(floor_by_bottleneck.values())
        for bottleneck, floor_seconds in floor_by_bottleneck.items():
            bottleneck_seconds[bottleneck] += scale * floor_seconds
