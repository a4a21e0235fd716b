"""Builds the reports that the engine sends to the HTTP process."""

import time
from collections.abc import Callable

from batchscope.cost_model.interface import StepTimePrediction
from batchscope.protocol import (
    DraftPassRecord,
    EngineReport,
    FirstAdmission,
    SequenceOutput,
    SequencesAdmitted,
    StepRecord,
)
from batchscope.scheduler.output import SchedulerOutput
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import Sequence, SequenceChunk
from batchscope.worker.interface import StepResult


class EngineReporter:
    """Records what happened. Latencies and token counts are derived in the HTTP process."""

    def __init__(
        self, scheduler: Scheduler, send_event: Callable[[EngineReport | SequencesAdmitted], None]
    ) -> None:
        self.scheduler = scheduler
        self.send_event = send_event
        self.report = EngineReport()
        self.last_step_end_time = 0.0

    def start_busy_period(self) -> None:
        """Keeps the idle time before the next step out of its host overhead."""
        self.last_step_end_time = time.monotonic()

    def record_scheduling(self, scheduler_output: SchedulerOutput) -> None:
        """Also sends SequencesAdmitted at once, in case the step crashes the process."""
        for sequence in scheduler_output.preempted:
            self.report.phase_changes.append((sequence.id, "preempted"))
        if scheduler_output.admitted:
            sequence_ids = [sequence.id for sequence, _ in scheduler_output.admitted]
            self.send_event(SequencesAdmitted(sequence_ids))
        for sequence, num_cached_tokens in scheduler_output.admitted:
            self._record_admission(sequence, num_cached_tokens)

    def record_output(self, chunk: SequenceChunk, output: SequenceOutput) -> None:
        """Call it after the scheduler has committed `chunk`."""
        sequence = chunk.sequence
        if output.token_id is None and not output.logprobs:
            return
        if output.token_id is not None and not chunk.is_decode:  # the end of a prefill
            if chunk.end == sequence.num_prompt_tokens:
                output.num_cached_tokens = sequence.num_cache_hit_tokens or 0
            if sequence.is_running:
                self.report.phase_changes.append((sequence.id, "decode"))
        self.report.outputs.append(output)

    def record_failure(self, sequence: Sequence, error: str) -> None:
        self.report.outputs.append(SequenceOutput(sequence.id, finish_reason="error", error=error))

    def record_step(
        self,
        result: StepResult,
        scheduler_output: SchedulerOutput,
        draft_passes: list[DraftPassRecord],
        prediction: StepTimePrediction,
        end_time: float,
    ) -> None:
        """Omits the StepRecord if no sequence in the step has `record_metrics`."""
        step = StepRecord(
            workload=result.workload,
            seconds=result.seconds,
            host_seconds=0.0,
            attention_seconds=result.attention_seconds,
            predicted=prediction,
            is_out_of_blocks=scheduler_output.is_out_of_blocks,
            is_batch_full=scheduler_output.is_batch_full,
            draft_passes=draft_passes,
        )
        elapsed_seconds = end_time - self.last_step_end_time
        step.host_seconds = max(0.0, elapsed_seconds - step.total_device_seconds)
        self.last_step_end_time = end_time
        self.report.timestamp = end_time
        if any(chunk.sequence.sampling_params.record_metrics for chunk in result.chunks):
            self.report.step = step

    def send_report(self) -> None:
        """Sends all that was recorded since the last report. An empty report is a heartbeat."""
        report = self.report
        self.report = EngineReport()
        report.timestamp = report.timestamp or time.monotonic()
        num_used_blocks = self.scheduler.block_pool.num_used_blocks
        report.kv_cache_usage = min(1.0, num_used_blocks / self.scheduler.running.block_limit)
        self.send_event(report)

    def _record_admission(self, sequence: Sequence, num_cached_tokens: int) -> None:
        num_tokens = len(sequence.token_ids)
        has_output = num_tokens > sequence.num_prompt_tokens
        # A preempted sequence resumes decoding at once if all but its last token is still cached.
        resumes_decoding = has_output and num_cached_tokens == num_tokens - 1
        self.report.phase_changes.append((sequence.id, "decode" if resumes_decoding else "prefill"))
        if sequence.num_cache_hit_tokens is None and not has_output:
            sequence.num_cache_hit_tokens = num_cached_tokens
            admission = FirstAdmission(sequence.id, time.monotonic(), num_cached_tokens)
            self.report.first_admissions.append(admission)
