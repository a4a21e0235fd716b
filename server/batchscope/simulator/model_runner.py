"""A model runner that computes nothing, and ends each step when the step-time model predicts."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from batchscope.cost_model.interface import StepTimeModel
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.workload import StepLimits, StepWorkload
from batchscope.protocol import SequenceOutput
from batchscope.scheduler.sequence import SequenceChunk, split_at_draft_tokens
from batchscope.simulator.tokens import EOS_TOKEN_ID, WORD_TOKEN_ID
from batchscope.worker.interface import StepResult, count_workload

DEFAULT_OUTPUT_TOKENS = 256  # a sequence that may stop at EOS does so after this many tokens
MAX_LAUNCH_LAG_SECONDS = 0.025


class SimulatedDeviceClock:
    """Tracks when the simulated device is next free.

    A predicted step time includes a reference engine's host overhead, so our own must not add to
    it: a step that is launched up to MAX_LAUNCH_LAG_SECONDS late counts as having started on time.
    """

    def __init__(self) -> None:
        self.busy_until = 0.0

    def schedule_step(self, step_seconds: float, not_before: float) -> tuple[float, float]:
        """Queues a step on the device, and returns its start and end times."""
        start_time = max(self.busy_until, not_before, time.monotonic() - MAX_LAUNCH_LAG_SECONDS)
        self.busy_until = start_time + step_seconds
        return start_time, self.busy_until

    def wait_until(self, deadline: float) -> None:
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds > 0:
            time.sleep(remaining_seconds)


def get_next_token_id(chunk: SequenceChunk) -> int:
    sampling_params = chunk.sequence.sampling_params
    num_output_tokens = chunk.end - chunk.sequence.num_prompt_tokens
    is_long_enough = num_output_tokens >= max(DEFAULT_OUTPUT_TOKENS, sampling_params.min_tokens)
    if is_long_enough and EOS_TOKEN_ID in sampling_params.stop_token_ids:
        return EOS_TOKEN_ID
    return WORD_TOKEN_ID


class SimulatedModelRunner:
    """The ModelRunner for `--simulate`."""

    def __init__(
        self,
        model_config: ModelConfig,
        step_limits: StepLimits,
        step_time_model: StepTimeModel,
        clock: SimulatedDeviceClock,
        sample_token: Callable[[SequenceChunk], int] = get_next_token_id,
    ) -> None:
        self.model_config = model_config
        self.step_limits = step_limits
        self.step_time_model = step_time_model
        self.clock = clock
        self.sample_token = sample_token
        self.sliding_window = model_config.sliding_window

    def launch_step(
        self, chunks: list[SequenceChunk], shared_context_tokens: int
    ) -> "SimulatedPendingStep":
        # Backdating the start must not make a prefill begin before its request arrived.
        arrival_times = [
            chunk.sequence.arrival_time
            for chunk in chunks
            if chunk.start < chunk.sequence.num_prompt_tokens
        ]
        chunks = split_at_draft_tokens(chunks)
        workload = count_workload(chunks, shared_context_tokens, self.sliding_window)
        start_time, end_time = self.clock.schedule_step(
            self.step_time_model.predict_seconds(workload),
            not_before=max(arrival_times, default=0.0),
        )
        return SimulatedPendingStep(self, chunks, workload, start_time, end_time)

    def synchronize(self) -> None:
        self.clock.wait_until(self.clock.busy_until)


@dataclass
class SimulatedPendingStep:
    runner: SimulatedModelRunner
    chunks: list[SequenceChunk]
    workload: StepWorkload
    start_time: float
    end_time: float

    def launch_deferred_sampling(self) -> None:
        """Does nothing: a simulated model has no grammars."""

    def wait_for_result(self) -> StepResult:
        sample_token = self.runner.sample_token
        outputs = [
            SequenceOutput(chunk.sequence.id, sample_token(chunk) if chunk.should_sample else None)
            for chunk in self.chunks
        ]
        self.runner.clock.wait_until(self.end_time)
        return StepResult(
            chunks=self.chunks,
            outputs=outputs,
            workload=self.workload,
            seconds=self.end_time - self.start_time,
        )
