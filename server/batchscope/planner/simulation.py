"""A discrete-event simulation of one replica, which runs the server's scheduler on a virtual clock.

The scheduler admits requests, splits prompts into chunks, finds cached prefixes and preempts. A
decoding sequence needs no decision, because it gets one token in every step. Decoding sequences are
therefore updated lazily: only when they need a block, are preempted or finish. Consecutive
decode-only steps with no other event are simulated at once.
"""

import heapq
import itertools
import math
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple, cast

from batchscope.cost_model.roofline import Bottleneck
from batchscope.model_config.workload import StepWorkload
from batchscope.planner.replica import ReplicaConfig
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, get_num_required_blocks
from batchscope.scheduler.output import SchedulerOutput
from batchscope.scheduler.running_batch import RunningBatch
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import SamplingParams, Sequence
from batchscope.scheduler.token_budget import compute_token_budget

# The scheduler ranks its whole queue at every step, so further requests wait outside it.
MAX_QUEUED_REQUESTS = 128
PLACEHOLDER_TOKEN_IDS = array("i", [0])


class RequestArrival(NamedTuple):
    arrival_time: float
    prompt_tokens: int
    output_tokens: int
    prefix_token_ids: array  # the prompt's leading tokens, if other requests may share them


@dataclass(eq=False, slots=True)
class SimulatedRequest(Sequence):
    """A sequence with its simulated timestamps. Its output tokens are placeholders."""

    first_token_time: float = math.inf
    last_token_time: float = math.inf
    shareable_prefix_tokens: int = 0  # leading tokens that are worth hashing for the prefix cache
    preemption_count: int = 0
    length_offset: int = 0  # while decoding: the sequence's length minus the batch's `step_count`


class SimulatedRunningBatch(RunningBatch):
    """A running batch in which the token counts of decoding sequences are updated lazily."""

    def __init__(self, scheduler: Scheduler, max_batch_size: int) -> None:
        super().__init__(scheduler.block_pool, scheduler.prefill_queue, max_batch_size)
        self.step_count = 0
        self.length_offset_sum = 0
        # For each decoding request, the last step for which it has enough KV blocks
        self.last_allocated_step: dict[SimulatedRequest, int] = {}
        # Entries are (finish step, tiebreak, request).
        self.finish_heap: list[tuple[int, int, SimulatedRequest]] = []
        self.tiebreak_counter = itertools.count()

    @property
    def decode_row_count(self) -> int:
        return len(self.last_allocated_step)

    def start_decoding(self, request: SimulatedRequest) -> None:
        request.length_offset = len(request.token_ids) - self.step_count
        self.length_offset_sum += request.length_offset
        self._update_last_allocated_step(request)
        finish_step = request.max_total_tokens - request.length_offset
        heapq.heappush(self.finish_heap, (finish_step, next(self.tiebreak_counter), request))

    def allocate_decode_blocks(self, scheduler_output: SchedulerOutput) -> None:
        """Extends the block tables that are too short for the next step. May preempt."""
        last_allocated_step = self.last_allocated_step
        step_count = self.step_count
        requests_needing_blocks = [
            request for request, last_step in last_allocated_step.items() if last_step < step_count
        ]
        for request in requests_needing_blocks:
            # Each allocation may preempt this request or a later one, which removes it.
            if request in last_allocated_step:
                self._sync_token_counts(request)
                self.append_blocks_or_preempt(request, scheduler_output)
            if request in last_allocated_step:
                self._update_last_allocated_step(request)

    def count_steps_until_event(self) -> int:
        """Returns the number of steps until a request finishes or the free blocks run out."""
        steps_until_finish = self.finish_heap[0][0] - self.step_count
        row_count = self.decode_row_count
        num_free_blocks = self.block_pool.num_blocks - self.block_pool.num_used_blocks
        if row_count * get_num_required_blocks(steps_until_finish) <= num_free_blocks:
            return steps_until_finish
        # Each request takes one block every BLOCK_SIZE steps, always in the same order.
        blocks_per_request, remaining_block_count = divmod(num_free_blocks, row_count)
        last_step = sorted(self.last_allocated_step.values())[remaining_block_count]
        last_step += BLOCK_SIZE * blocks_per_request
        return min(steps_until_finish, last_step + 1 - self.step_count)

    def pop_finished(self) -> list[SimulatedRequest]:
        finished_requests = []
        while self.finish_heap and self.finish_heap[0][0] <= self.step_count:
            _, _, request = heapq.heappop(self.finish_heap)
            self._stop_decoding(request)
            finished_requests.append(request)
        return finished_requests

    def get_decode_workload(self, step_offset: float, sliding_window: int | None) -> StepWorkload:
        """Returns the decode part of the step that comes `step_offset` steps after the next."""
        row_count = self.decode_row_count
        step = self.step_count + step_offset
        workload = StepWorkload(
            decode_row_count=row_count,
            decode_context_tokens=round(self.length_offset_sum + row_count * step),
            logit_row_count=row_count,
        )
        if row_count:
            workload.shared_context_tokens = BLOCK_SIZE * self.block_pool.num_shared_refs
        if sliding_window:
            out_of_window_tokens = sum(
                max(0, request.length_offset + step - sliding_window)
                for request in self.last_allocated_step
            )
            workload.out_of_window_tokens = round(out_of_window_tokens)
            workload.out_of_window_pair_count = workload.out_of_window_tokens
        return workload

    def preempt_sequence(self, sequence: Sequence, scheduler_output: SchedulerOutput) -> None:
        request = cast(SimulatedRequest, sequence)
        request.preemption_count += 1
        if request in self.last_allocated_step:
            self._sync_token_counts(request)
            self._stop_decoding(request)
            # A sorted list is a valid heap.
            self.finish_heap = sorted(
                entry for entry in self.finish_heap if entry[2] is not request
            )
        # The request looks up its own blocks in the prefix cache when it resumes.
        self.block_pool.cache_full_blocks(sequence, BLOCK_SIZE * len(sequence.block_table))
        super().preempt_sequence(sequence, scheduler_output)

    def _update_last_allocated_step(self, request: SimulatedRequest) -> None:
        allocated_tokens = BLOCK_SIZE * len(request.block_table)
        self.last_allocated_step[request] = allocated_tokens - request.length_offset

    def _sync_token_counts(self, request: SimulatedRequest) -> None:
        """Applies the decode steps since `request` was last updated."""
        length = request.length_offset + self.step_count
        request.num_computed_tokens = length - 1
        request.token_ids.extend(PLACEHOLDER_TOKEN_IDS * (length - len(request.token_ids)))

    def _stop_decoding(self, request: SimulatedRequest) -> None:
        del self.last_allocated_step[request]
        self.length_offset_sum -= request.length_offset


class ReplicaSimulation:
    """Append to `future_arrivals` in time order, and call `advance_clock` until all finish."""

    def __init__(self, replica: ReplicaConfig) -> None:
        self.replica = replica
        self.sliding_window = replica.sliding_window
        self.scheduler = Scheduler(replica.create_block_pool(), replica.max_running_sequences)
        self.running_batch = SimulatedRunningBatch(self.scheduler, replica.max_running_sequences)
        self.scheduler.running = self.running_batch
        self.future_arrivals: deque[RequestArrival] = deque()
        self.pending_arrivals: deque[RequestArrival] = deque()  # arrived, but not in the scheduler
        self.request_id_counter = itertools.count()  # in arrival order
        self.current_time = 0.0
        self.schedule_time = 0.0  # the next step includes only requests that arrived by this time
        self.finish_times: list[float] = []  # of all requests so far
        self.wait_seconds_by_bottleneck: defaultdict[str, float] = defaultdict(float)

    def advance_clock(self) -> list[SimulatedRequest]:
        """Simulates one step, or consecutive decode-only steps. Returns the finished requests."""
        scheduler = self.scheduler
        running_batch = self.running_batch
        self._enqueue_arrivals()
        scheduler_output = SchedulerOutput(self._compute_token_budget())
        running_batch.allocate_decode_blocks(scheduler_output)
        scheduler.schedule_prefills(scheduler_output, running_batch.decode_row_count)
        scheduler.block_pool.assign_state_indices(scheduler_output.chunk_by_sequence)

        if scheduler_output.chunk_by_sequence or scheduler_output.preempted:
            step_count = 1
            step_seconds = self._predict_step_seconds(scheduler_output)
        else:
            step_count, step_seconds = self._predict_decode_only_steps()
        elapsed_seconds = step_count * step_seconds
        self.current_time += elapsed_seconds
        self.schedule_time = self.current_time
        if (
            self.replica.has_overlap_scheduling
        ):  # the next step is scheduled while the last one runs
            self.schedule_time -= step_seconds
        running_batch.step_count += step_count
        self._record_wait(scheduler_output, elapsed_seconds)

        finished_requests = running_batch.pop_finished() + self._commit_chunks(scheduler_output)
        for request in finished_requests:
            request.last_token_time = self.current_time
            scheduler.finish_sequence(request)
            self.finish_times.append(self.current_time)
            # The tokens and hashes of an hour of requests would exhaust the memory.
            del request.token_ids[:]
            del request.block_hashes[:]
        return finished_requests

    def _enqueue_arrivals(self) -> None:
        """Adds arrived requests to the scheduler. An idle replica skips to the next arrival."""
        future_arrivals = self.future_arrivals
        pending_arrivals = self.pending_arrivals
        queued_requests = self.scheduler.prefill_queue.sequences_by_request
        overhead_seconds = self.replica.request_overhead_seconds
        if not (self.running_batch.sequences or queued_requests or pending_arrivals):
            next_arrival_time = future_arrivals[0].arrival_time + overhead_seconds
            self.current_time = max(self.current_time, next_arrival_time)
            self.schedule_time = self.current_time
        while (
            future_arrivals
            and future_arrivals[0].arrival_time + overhead_seconds <= self.schedule_time
        ):
            pending_arrivals.append(future_arrivals.popleft())
        while pending_arrivals and len(queued_requests) < MAX_QUEUED_REQUESTS:
            self.scheduler.add_sequence(self._create_request(pending_arrivals.popleft()))

    def _create_request(self, arrival: RequestArrival) -> SimulatedRequest:
        request_id = next(self.request_id_counter)
        shareable_prefix_tokens = len(arrival.prefix_token_ids)
        # The rest of the prompt repeats a token id that is unique, so it matches no other prompt.
        unique_token_count = arrival.prompt_tokens - shareable_prefix_tokens
        unique_token_ids = array("i", [-1 - request_id]) * unique_token_count
        return SimulatedRequest(
            id=request_id,
            token_ids=arrival.prefix_token_ids + unique_token_ids,
            num_prompt_tokens=arrival.prompt_tokens,
            sampling_params=SamplingParams(max_tokens=arrival.output_tokens),
            request_id=request_id,
            arrival_time=arrival.arrival_time,
            shareable_prefix_tokens=shareable_prefix_tokens,
        )

    def _compute_token_budget(self) -> int:
        replica = self.replica
        prefill_queue = self.scheduler.prefill_queue
        row_count = self.running_batch.decode_row_count
        queued_count = len(prefill_queue.sequences_by_request)
        if not (replica.has_adaptive_token_budget and row_count and queued_count):
            return replica.max_step_tokens
        return compute_token_budget(
            predict_seconds=replica.step_time.predict_seconds,
            decode_workload=self.running_batch.get_decode_workload(-1, self.sliding_window),
            waiting_to_decoding_ratio=(queued_count + len(self.pending_arrivals)) / row_count,
            prefill_start_position=prefill_queue.prefill_start_position,
            max_tokens=replica.max_step_tokens,
            sliding_window=self.sliding_window,
        )

    def _predict_step_seconds(self, scheduler_output: SchedulerOutput) -> float:
        workload = self.running_batch.get_decode_workload(0, self.sliding_window)
        for chunk in scheduler_output.chunk_by_sequence.values():
            workload.add_prefill_chunk(chunk.start, chunk.end - chunk.start, self.sliding_window)
            if chunk.should_sample:
                workload.logit_row_count += 1
        return self.replica.step_time.predict_seconds(workload)

    def _predict_decode_only_steps(self) -> tuple[int, float]:
        """Returns the number of steps until the next event or arrival, and their mean duration."""
        step_count = self.running_batch.count_steps_until_event()
        step_seconds = self._predict_mean_decode_seconds(step_count)
        if self.future_arrivals:
            overhead_seconds = self.replica.request_overhead_seconds
            next_arrival_time = self.future_arrivals[0].arrival_time + overhead_seconds
            seconds_until_arrival = next_arrival_time - self.current_time
            steps_until_arrival = max(0, math.ceil(seconds_until_arrival / step_seconds))
            if self.replica.has_overlap_scheduling:
                steps_until_arrival += 1  # one more step is already scheduled
            if steps_until_arrival < step_count:
                step_count = max(1, steps_until_arrival)
                step_seconds = self._predict_mean_decode_seconds(step_count)
        return step_count, step_seconds

    def _predict_mean_decode_seconds(self, step_count: int) -> float:
        """Contexts grow linearly, so the mean of the next `step_count` steps is the middle step."""
        workload = self.running_batch.get_decode_workload((step_count - 1) / 2, self.sliding_window)
        return self.replica.step_time.predict_seconds(workload)

    def _commit_chunks(self, scheduler_output: SchedulerOutput) -> list[SimulatedRequest]:
        """Applies a step's prefill chunks. Returns the requests that these chunks finished."""
        block_pool = self.scheduler.block_pool
        finished_requests = []
        for chunk in scheduler_output.chunk_by_sequence.values():
            request = cast(SimulatedRequest, chunk.sequence)
            block_pool.cache_full_blocks(request, min(chunk.end, request.shareable_prefix_tokens))
            block_pool.commit_state_snapshots(chunk)
            if chunk.should_sample:
                request.token_ids.append(0)
                request.num_in_flight_tokens = 0
                request.first_token_time = min(request.first_token_time, self.current_time)
                if request.num_uncomputed_tokens:
                    self.running_batch.start_decoding(request)
                else:
                    finished_requests.append(request)
        return finished_requests

    def _record_wait(self, scheduler_output: SchedulerOutput, seconds: float) -> None:
        if scheduler_output.is_out_of_blocks:
            self.wait_seconds_by_bottleneck[Bottleneck.KV_CAPACITY] += seconds
        elif scheduler_output.is_batch_full:
            self.wait_seconds_by_bottleneck[Bottleneck.MAX_BATCH_SIZE] += seconds
