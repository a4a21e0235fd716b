"""The engine's interface to a model runner. Imports no torch, which the simulator lacks."""

from dataclasses import dataclass
from typing import Protocol

from batchscope.model_config.config import ModelConfig
from batchscope.model_config.workload import StepLimits, StepWorkload
from batchscope.protocol import SequenceOutput
from batchscope.scheduler.sequence import SequenceChunk


@dataclass
class StepResult:
    chunks: list[SequenceChunk]  # the launched chunks, after `split_at_draft_tokens`
    outputs: list[SequenceOutput]  # one for each of `chunks`
    workload: StepWorkload
    seconds: float  # the device's time for the forward pass and sampling
    attention_seconds: float | None = None  # where the backend can measure it


class PendingStep(Protocol):
    """A step that has been launched, and may still be running."""

    def launch_deferred_sampling(self) -> None:
        """Launches the sampling, if `launch_step` had to defer it because a grammar's mask depends
        on the previous step's token. Call it once that token is in its sequence."""

    def wait_for_result(self) -> StepResult:
        """Blocks until the step has ended. Raises if the device has failed."""


class ModelRunner(Protocol):
    @property
    def model_config(self) -> ModelConfig: ...

    @property
    def step_limits(self) -> StepLimits: ...

    def launch_step(self, chunks: list[SequenceChunk], shared_context_tokens: int) -> PendingStep:
        """Starts the forward pass and the sampling for `chunks`, and changes no sequence. On a GPU
        it returns before they end. `shared_context_tokens` goes into the step's workload."""

    def synchronize(self) -> None:
        """Waits for all launched work. Raises if the device has failed."""


def count_workload(
    chunks: list[SequenceChunk], shared_context_tokens: int, sliding_window: int | None
) -> StepWorkload:
    """The workload of a step whose chunks have been through `split_at_draft_tokens`."""
    workload = StepWorkload(shared_context_tokens=shared_context_tokens)
    decode_context_lengths = []
    logit_row_count = 0
    for chunk in chunks:
        if chunk.draft_token_ids:
            workload.add_draft_token(chunk.end, sliding_window)
        elif chunk.is_decode:
            decode_context_lengths.append(chunk.end)
        else:
            workload.add_prefill_chunk(chunk.start, chunk.end - chunk.start, sliding_window)
        logit_row_count += len(chunk.prompt_logprob_positions)
        if chunk.should_sample:
            logit_row_count += 1
    workload.logit_row_count = logit_row_count
    return workload.add_decode_rows(decode_context_lengths, sliding_window)
