"""Runs steps on a real device: builds the batch, runs the decoder, and samples."""

from array import array
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from batchscope.backends.batch import ForwardBatch
from batchscope.model.decoder import Decoder
from batchscope.protocol import SequenceOutput, TokenProbabilities
from batchscope.scheduler.sequence import SequenceChunk, split_at_draft_tokens
from batchscope.worker.interface import StepResult, count_workload
from batchscope.worker.sampling.metadata import build_sampling_metadata
from batchscope.worker.sampling.sampler import Sampler, SamplerOutput


class DeviceModelRunner:
    """The ModelRunner for a CPU or a GPU."""

    def __init__(self, decoder: Decoder, padding_token_ids: Iterable[int] = ()) -> None:
        self.decoder = decoder
        self.backend = decoder.backend
        self.device = self.backend.device
        self.model_config = self.backend.model_config
        self.step_limits = self.backend.step_limits
        self.sliding_window = self.model_config.sliding_window
        self.sampler = Sampler(self.backend, list(padding_token_ids))
        self.last_sampled_row_by_sequence: dict[int, int] = {}

    def launch_step(
        self, chunks: list[SequenceChunk], shared_context_tokens: int
    ) -> "DevicePendingStep":
        step = DevicePendingStep(self, chunks, shared_context_tokens)
        step.launch_forward_pass()
        if not step.needs_previous_token:
            step.launch_sampling()
        return step

    def synchronize(self) -> None:
        self.device.synchronize()

    def build_batch(self, chunks: list[SequenceChunk]) -> ForwardBatch:
        """The batch's logit rows are those to sample from, and then those for prompt logprobs."""
        sampled_rows: list[int] = []
        prompt_logprob_rows: list[int] = []
        end_row = 0
        for chunk in chunks:
            for position in chunk.prompt_logprob_positions:
                prompt_logprob_rows.append(end_row + position - chunk.start)
            end_row += chunk.end - chunk.start
            if chunk.should_sample:
                sampled_rows += range(end_row - 1 - len(chunk.draft_token_ids), end_row)
        chunk_inputs = (
            (self.get_token_ids(chunk, chunk.start), chunk.start, chunk.sequence.block_table)
            for chunk in chunks
        )
        state_indices = [chunk.state_indices for chunk in chunks if chunk.state_indices]
        return ForwardBatch.from_chunks(
            chunk_inputs, sampled_rows + prompt_logprob_rows, state_indices
        )

    def get_token_ids(self, chunk: SequenceChunk, start: int = 0) -> array:
        """The sequence's tokens from `start` to the chunk's end. A token that the previous step is
        still sampling is given as -1 - row, which the backend resolves on the device."""
        sequence = chunk.sequence
        token_ids = sequence.token_ids[start : chunk.end]
        if chunk.draft_token_ids:
            token_ids.extend(chunk.draft_token_ids)
        elif chunk.end > len(sequence.token_ids):
            token_ids.append(-1 - self.last_sampled_row_by_sequence[sequence.id])
        return token_ids


class DevicePendingStep:
    """The PendingStep of a DeviceModelRunner."""

    def __init__(
        self, runner: DeviceModelRunner, chunks: list[SequenceChunk], shared_context_tokens: int
    ) -> None:
        self.runner = runner
        self.shared_context_tokens = shared_context_tokens
        self.batch = runner.build_batch(chunks)
        self.chunks = split_at_draft_tokens(chunks)
        self.sampled_chunks = [chunk for chunk in self.chunks if chunk.should_sample]
        self.sampling_metadata = build_sampling_metadata(
            [chunk.sequence.sampling_params for chunk in self.sampled_chunks],
            [chunk.end for chunk in self.sampled_chunks],
        )
        self.sampler_output: SamplerOutput | None = None
        self.active_expert_count: Tensor | None = None

    @property
    def needs_previous_token(self) -> bool:
        """Whether a grammar's mask depends on a token that the previous step has yet to return."""
        # One in-flight token is this step's own. A second is the previous step's.
        return any(
            chunk.sequence.constraint and chunk.sequence.num_in_flight_tokens > 1
            for chunk in self.sampled_chunks
        )

    def launch_forward_pass(self) -> None:
        runner = self.runner
        self.start_event = runner.device.record_event()
        self.logits = runner.decoder(self.batch)
        self.attention_seconds = runner.backend.attention_seconds
        if runner.decoder.has_experts:
            # The next step resets the backend's counter, perhaps before this step is collected.
            self.active_expert_count = runner.device.download(
                runner.backend.active_expert_count.clone()
            )

    def launch_sampling(self) -> None:
        runner = self.runner
        self.sampler_output = runner.sampler(
            self.logits, self.chunks, self.sampling_metadata, runner.get_token_ids
        )
        self.end_event = runner.device.record_event()
        runner.last_sampled_row_by_sequence = {
            chunk.sequence.id: row for row, chunk in enumerate(self.sampled_chunks)
        }

    def launch_deferred_sampling(self) -> None:
        if self.sampler_output is None:
            self.launch_sampling()

    def wait_for_result(self) -> StepResult:
        sampler_output = self.sampler_output
        assert sampler_output is not None, "the step's sampling has not been launched"
        # The step's only synchronization. The downloaded tensors are valid only after it.
        seconds = self.runner.device.get_elapsed_seconds(self.start_event, self.end_event)

        token_ids = iter(sampler_output.sampled_token_ids.tolist())
        outputs = [
            SequenceOutput(chunk.sequence.id, next(token_ids) if chunk.should_sample else None)
            for chunk in self.chunks
        ]
        if sampler_output.logprobs:
            for chunk_index, logprob in sampler_output.logprobs.iter_entries():
                outputs[chunk_index].logprobs.append(logprob)
        for chunk_index, tensors in sampler_output.probabilities.items():
            fields: list[Any] = [tensor.tolist() for tensor in tensors]
            outputs[chunk_index].probabilities = TokenProbabilities(*fields)

        workload = count_workload(
            self.chunks, self.shared_context_tokens, self.runner.sliding_window
        )
        if self.active_expert_count is not None:
            workload.active_expert_count = int(self.active_expert_count)
        return StepResult(
            chunks=self.chunks,
            outputs=outputs,
            workload=workload,
            seconds=seconds,
            attention_seconds=self.attention_seconds,
        )
