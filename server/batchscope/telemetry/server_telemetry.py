"""The one entry point through which a server feeds its totals, metrics and live page."""

import time
from typing import Protocol

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.sharding import ShardedStepCostCounter
from batchscope.protocol import EngineInfo, EngineReport, LoadModelRequest, SequenceOutput
from batchscope.scheduler.sequence import SamplingParams
from batchscope.telemetry.accounting import RequestAccounting, TrackedSequence
from batchscope.telemetry.aggregator import StatsAggregator
from batchscope.telemetry.curves import ServingLabels
from batchscope.telemetry.live_feed import LiveFeed
from batchscope.telemetry.prometheus import PrometheusMetrics
from batchscope.telemetry.simulation_lag import SimulationLagMonitor


class EngineStatus(Protocol):
    """The supervisor's state. Telemetry reads it on demand, so it is current during a stall."""

    engine_info: EngineInfo
    load_request: LoadModelRequest
    is_alive: bool
    restart_count: int

    def is_sequence_running(self, sequence_id: int) -> bool: ...


class ServerTelemetry:
    def __init__(self, engine: EngineStatus, labels: ServingLabels, usd_per_hour: float) -> None:
        self.engine = engine
        self.accounting = RequestAccounting()
        self.aggregator = self._create_aggregator()
        self.live_feed = LiveFeed(self.aggregator, usd_per_hour)
        self.metrics = PrometheusMetrics(
            aggregator=self.aggregator,
            usd_per_hour=usd_per_hour,
            get_engine_state=lambda: (engine.is_alive, engine.restart_count),
            info_labels=labels._asdict(),
            max_batch_size=engine.engine_info.max_batch_size,
        )
        self.simulation_lag_monitor = None
        if engine.engine_info.is_simulated:
            monitor = SimulationLagMonitor(self.aggregator, self.live_feed.load_tracker)
            self.metrics.registry.register(monitor)
            self.simulation_lag_monitor = monitor

    def record_arrival(
        self,
        sequence_id: int,
        num_prompt_tokens: int,
        sampling_params: SamplingParams,
        arrival_time: float,
    ) -> None:
        """Starts tracking the sequence. Without `record_metrics`, no metric ever includes it."""
        if not sampling_params.record_metrics:
            return
        self.accounting.sequences[sequence_id] = TrackedSequence(
            arrival_time=arrival_time,
            num_prompt_tokens=num_prompt_tokens,
            is_prompt_only=sampling_params.prompt_only,
        )
        self.live_feed.record_arrival(sequence_id)

    def record_report(self, report: EngineReport, delivered_outputs: list[SequenceOutput]) -> None:
        stats = self.accounting.compute_stats(report, delivered_outputs)
        self.aggregator.record_stats(stats)
        self.metrics.record_stats(stats)
        self.live_feed.record_stats(stats)
        if self.simulation_lag_monitor:
            self.simulation_lag_monitor.record_report(report)

    def record_finish(self, sequence_id: int, finish_reason: str) -> None:
        if sequence := self.accounting.sequences.pop(sequence_id, None):
            self.metrics.record_finish(finish_reason, time.monotonic() - sequence.arrival_time)
            self.live_feed.record_finish(sequence_id)

    def count_running_and_waiting(self) -> tuple[int, int]:
        """A waiting sequence may be queued in the engine or in the supervisor."""
        sequence_ids = self.accounting.sequences
        num_running = sum(map(self.engine.is_sequence_running, sequence_ids))
        return num_running, len(sequence_ids) - num_running

    def _create_aggregator(self) -> StatsAggregator:
        engine_info = self.engine.engine_info
        model_config = self.engine.load_request.source.model_config
        cost_counter = StepCostCounter(model_config, engine_info.formats)
        if engine_info.gpu_count > 1:
            cost_counter = ShardedStepCostCounter(
                model_config, engine_info.formats, engine_info.gpu_count
            )
        draft_cost_model = None
        draft_source = self.engine.load_request.draft_source
        if draft_source and engine_info.draft:
            draft_counter = StepCostCounter(draft_source.model_config, engine_info.draft.formats)
            draft_cost_model = (draft_counter, engine_info.draft.hardware)
        return StatsAggregator(
            counter=cost_counter,
            hardware=engine_info.hardware,
            count_running_and_waiting=self.count_running_and_waiting,
            is_measured=not engine_info.is_simulated,
            draft_cost_model=draft_cost_model,
        )
