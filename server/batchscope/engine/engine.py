"""The step loop: schedule a batch, run it, and report its outputs."""

import logging
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from batchscope.cost_model.interface import StepTimeModel
from batchscope.engine.reporter import EngineReporter
from batchscope.model_config.workload import StepWorkload
from batchscope.protocol import (
    AbortSequenceRequest,
    AddSequenceRequest,
    DraftPassRecord,
    EngineCommand,
    EngineReport,
    SequenceOutput,
    SequencesAdmitted,
    SetLimitsRequest,
)
from batchscope.scheduler.kv_cache.block_pool import get_num_required_blocks
from batchscope.scheduler.output import SchedulerOutput
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import (
    FAILED_TOKEN_ID,
    Sequence,
    SequenceChunk,
    split_at_draft_tokens,
)
from batchscope.scheduler.token_budget import compute_token_budget
from batchscope.spec_decode.speculative_decoder import SpeculativeDecoder, verify_draft_tokens
from batchscope.structured_output.manager import GrammarManager
from batchscope.worker.interface import ModelRunner, PendingStep

log = logging.getLogger(__name__)


class StepLaunchError(Exception):
    """The runner raised while it launched a step, but the device still works."""


@dataclass
class LaunchedStep:
    pending_step: PendingStep
    scheduler_output: SchedulerOutput
    draft_passes: list[DraftPassRecord] = field(default_factory=list)


class Engine:
    """Takes commands, runs one step for each call of `step`, and sends events to `send_event`.

    With `enable_overlap`, a step is launched before the previous step's output is processed, so a
    GPU never waits for Python. A sequence that stops early then has one extra token
    computed and discarded.
    """

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        step_time_model: StepTimeModel,
        send_event: Callable[[EngineReport | SequencesAdmitted], None],
        enable_overlap: bool = False,
        speculative_decoder: SpeculativeDecoder | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.step_time_model = step_time_model
        self.enable_overlap = enable_overlap
        self.speculative_decoder = speculative_decoder
        self.reporter = EngineReporter(scheduler, send_event)
        self.max_batch_size = scheduler.running.max_batch_size
        self.max_step_tokens = runner.step_limits.max_tokens
        self.sliding_window = runner.model_config.sliding_window
        self.grammar_manager = GrammarManager(max_compiled_grammars=2 * self.max_batch_size)
        self.sequences: dict[int, Sequence] = {}  # all unfinished sequences, by id
        self.in_flight_step: LaunchedStep | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self.sequences or self.in_flight_step)

    def handle_command(self, command: EngineCommand) -> None:
        match command:
            case AddSequenceRequest():
                self._add_sequence(command)
            case AbortSequenceRequest():
                if sequence := self.sequences.pop(command.sequence_id, None):
                    self.scheduler.finish_sequence(sequence)
            case SetLimitsRequest():
                self._set_limits(command)

    def step(self) -> None:
        """Launches one step. With overlap, its output is processed by the next call."""
        previous_step = self.in_flight_step
        self.in_flight_step = None
        if previous_step is None:
            self._run_step()
        elif self.speculative_decoder and self.speculative_decoder.should_speculate(self.scheduler):
            # Draft tokens follow the sampled tokens, so the host needs those first.
            self._process_step_output(previous_step)
            self._run_step()
        else:
            self._run_overlapped_step(previous_step)

    def _run_step(self) -> None:
        """Schedules and launches a step while no other is in flight. With overlap and without
        speculation, leaves it in `in_flight_step`. Otherwise also processes its output."""
        scheduler_output = self._schedule()
        if not scheduler_output.chunk_by_sequence:
            if self.grammar_manager.wait_for_pending_grammars():
                self.reporter.send_report()
            return

        draft_passes = None
        if self.speculative_decoder:
            draft_passes = self.speculative_decoder.add_draft_tokens(
                scheduler_output, self.scheduler.running
            )
        is_speculative = draft_passes is not None  # the list is empty if no draft model ran
        try:
            pending_step = self._launch_step(scheduler_output)
        except StepLaunchError:
            self._retry_chunks_separately(scheduler_output, draft_passes or [])
            return

        step = LaunchedStep(pending_step, scheduler_output, draft_passes or [])
        if self.enable_overlap and not is_speculative:
            self.in_flight_step = step
        else:
            self._process_step_output(step)

    def _run_overlapped_step(self, previous_step: LaunchedStep) -> None:
        """Launches the next step, and processes `previous_step` while the device is busy."""
        scheduler_output = self._schedule()
        if not scheduler_output.chunk_by_sequence:
            self._process_step_output(previous_step)
            return
        try:
            pending_step = self._launch_step(scheduler_output)
        except StepLaunchError:
            self._process_step_output(previous_step)
            self._retry_chunks_separately(scheduler_output, draft_passes=[])
            return

        self._process_step_output(previous_step)
        try:
            with self._catch_launch_errors(scheduler_output):
                pending_step.launch_deferred_sampling()
        except StepLaunchError:
            self._retry_chunks_separately(scheduler_output, draft_passes=[])
            return
        self.in_flight_step = LaunchedStep(pending_step, scheduler_output)

    def _schedule(self) -> SchedulerOutput:
        self.grammar_manager.update_sequences()
        scheduler_output = self.scheduler.schedule(self.choose_token_budget())
        self.reporter.record_scheduling(scheduler_output)
        return scheduler_output

    def choose_token_budget(self) -> int:
        """Limits prefill only while it would delay other requests that are decoding."""
        prefill_queue = self.scheduler.prefill_queue
        prefilling_requests = prefill_queue.sequences_by_request
        if not prefilling_requests:
            return self.max_step_tokens
        decoding_sequences = self.scheduler.decoding_sequences
        decoding_requests = {
            sequence.request_id
            for sequence in decoding_sequences
            if sequence.request_id not in prefilling_requests
        }
        if not decoding_requests:
            return self.max_step_tokens

        context_lengths = [sequence.num_computed_tokens for sequence in decoding_sequences]
        return compute_token_budget(
            predict_seconds=self.step_time_model.predict_seconds,
            decode_workload=StepWorkload().add_decode_rows(context_lengths, self.sliding_window),
            waiting_to_decoding_ratio=len(prefilling_requests) / len(decoding_requests),
            prefill_start_position=prefill_queue.prefill_start_position,
            max_tokens=self.max_step_tokens,
            sliding_window=self.sliding_window,
        )

    def _launch_step(self, scheduler_output: SchedulerOutput) -> PendingStep:
        with self._catch_launch_errors(scheduler_output):
            return self.runner.launch_step(
                scheduler_output.chunks, scheduler_output.shared_context_tokens
            )

    @contextmanager
    def _catch_launch_errors(self, scheduler_output: SchedulerOutput) -> Iterator[None]:
        """Logs an exception of the runner, and raises StepLaunchError in its place."""
        try:
            yield
        except Exception as error:
            log.exception("A step of %d sequences failed", len(scheduler_output.chunks))
            self.runner.synchronize()  # a failed device raises again, which ends the process
            raise StepLaunchError from error

    def _process_step_output(self, step: LaunchedStep) -> None:
        """Waits for the step, updates its sequences, and sends its report."""
        result = step.pending_step.wait_for_result()
        end_time = time.monotonic()
        # A sequence with n draft tokens has n + 1 chunks here, shortest first. Each is committed
        # only if the chunk before it sampled the same token as the draft.
        for chunk, output in zip(result.chunks, result.outputs):
            sequence = chunk.sequence
            if sequence.is_finished:
                continue
            if sequence.constraint and sequence.constraint.error:
                self._fail_sequence(sequence, sequence.constraint.error)
            elif chunk.draft_token_ids and not verify_draft_tokens(chunk):
                continue
            elif output.token_id == FAILED_TOKEN_ID:
                self._handle_non_finite_logits(chunk, step.scheduler_output)
            else:
                self._commit_output(chunk, output)

        prediction = self.step_time_model.predict_breakdown(result.workload)
        self.reporter.record_step(
            result, step.scheduler_output, step.draft_passes, prediction, end_time
        )
        self.reporter.send_report()
        self.step_time_model.observe_step(result.workload, result.seconds)
        if self.speculative_decoder:
            self.speculative_decoder.observe_step(result.workload, result.seconds)

    def _commit_output(self, chunk: SequenceChunk, output: SequenceOutput) -> None:
        output.finish_reason = self.scheduler.commit_chunk(chunk, output.token_id)
        if output.finish_reason:
            del self.sequences[chunk.sequence.id]
        self.reporter.record_output(chunk, output)

    def _handle_non_finite_logits(
        self, chunk: SequenceChunk, scheduler_output: SchedulerOutput
    ) -> None:
        sequence = chunk.sequence
        if not scheduler_output.chunk_by_sequence[sequence].draft_token_ids:
            self._fail_sequence(sequence, "The model's logits for this request are not finite.")
            return
        # A NaN at a wrong draft token can reach earlier rows, so recompute without draft tokens.
        sequence.can_speculate = False
        sequence.num_computed_tokens = chunk.end - 1
        sequence.num_in_flight_tokens = 0

    def _retry_chunks_separately(
        self, failed_output: SchedulerOutput, draft_passes: list[DraftPassRecord]
    ) -> None:
        """Runs each chunk of a failed step alone, so that only the sequence at fault fails."""
        block_pool = self.scheduler.block_pool
        for failed_chunk in failed_output.chunks:
            sequence = failed_chunk.sequence
            for chunk in block_pool.iter_retry_chunks(failed_chunk, self.max_step_tokens):
                if sequence.is_finished:
                    break
                if chunk.draft_token_ids:  # they may have caused the failure
                    sequence.can_speculate = False
                    chunk = split_at_draft_tokens([chunk])[0]
                scheduler_output = replace(
                    failed_output, chunk_by_sequence={sequence: chunk}, shared_context_tokens=0
                )
                try:
                    pending_step = self._launch_step(scheduler_output)
                except StepLaunchError:
                    self._fail_sequence(sequence, "The engine could not run this request.")
                    self.reporter.send_report()
                    break
                self._process_step_output(
                    LaunchedStep(pending_step, scheduler_output, draft_passes)
                )
                draft_passes = []  # they are reported once

    def _fail_sequence(self, sequence: Sequence, error: str) -> None:
        del self.sequences[sequence.id]
        self.scheduler.finish_sequence(sequence, invalidate_cache=True)
        self.reporter.record_failure(sequence, error)

    def _add_sequence(self, request: AddSequenceRequest) -> None:
        if not self.is_busy:
            self.reporter.start_busy_period()
        is_playground_request = not request.sampling_params.record_metrics
        sequence = Sequence(
            id=request.sequence_id,
            token_ids=array("i", request.token_ids),
            num_prompt_tokens=request.num_prompt_tokens,
            sampling_params=request.sampling_params,
            request_id=request.request_id,
            arrival_time=request.arrival_time,
            num_prompt_logprobs=request.num_prompt_logprobs,
            # The playground's draft tokens would skew the acceptance rates of the real traffic.
            can_speculate=not is_playground_request,
        )
        self.sequences[sequence.id] = sequence
        self.grammar_manager.add_sequence(sequence)
        self.scheduler.add_sequence(sequence)

    def _set_limits(self, request: SetLimitsRequest) -> None:
        running = self.scheduler.running
        running.max_batch_size = self.max_batch_size
        running.block_limit = self.scheduler.block_pool.num_blocks
        if request.max_batch_size:
            running.max_batch_size = min(running.max_batch_size, request.max_batch_size)
        if request.kv_tokens:
            requested_blocks = get_num_required_blocks(request.kv_tokens)
            running.block_limit = min(running.block_limit, requested_blocks)
