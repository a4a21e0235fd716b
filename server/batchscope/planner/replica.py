"""The planner's description of one server replica: its step time model and its limits."""

from dataclasses import dataclass

from batchscope.cost_model.memory import compute_available_bytes
from batchscope.cost_model.step_time import PUBLISHED_FIT, AnalyticalStepTimeModel, ErrorRanges
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, BlockPool, get_num_required_blocks
from batchscope.scheduler.kv_cache.sizing import RESERVED_STATES_PER_SEQUENCE, StateCapacity

# Assumptions about the reference engine. The two limits are vLLM's defaults on a large GPU.
REFERENCE_MAX_BATCH_SIZE = 1024
REFERENCE_MAX_STEP_TOKENS = 8192
REFERENCE_REQUEST_OVERHEAD_SECONDS = 0.005
MAX_KV_TOKENS = 1 << 31


@dataclass(frozen=True)
class ReplicaConfig:
    """The parameters of a simulated replica. The defaults describe the reference engine."""

    step_time: AnalyticalStepTimeModel
    kv_tokens: int
    error_ranges: ErrorRanges
    max_batch_size: int = REFERENCE_MAX_BATCH_SIZE
    max_step_tokens: int = REFERENCE_MAX_STEP_TOKENS
    # The delay from sending a request until the engine receives it.
    request_overhead_seconds: float = REFERENCE_REQUEST_OVERHEAD_SECONDS
    has_overlap_scheduling: bool = True  # each step is scheduled while the previous step runs
    has_adaptive_token_budget: bool = False  # prefill chunks are sized as in `serve`

    @property
    def max_running_sequences(self) -> int:
        return min(self.max_batch_size, self.max_step_tokens)

    def create_block_pool(self) -> BlockPool:
        """State snapshots, like cached blocks, are assumed to use otherwise idle memory."""
        num_reserved_states = 0
        if self.step_time.cost_counter.model_config.delta_net_layers:
            num_reserved_states = RESERVED_STATES_PER_SEQUENCE * self.max_running_sequences
        state_capacity = StateCapacity(self.max_running_sequences, num_reserved_states)
        return state_capacity.create_block_pool(get_num_required_blocks(self.kv_tokens))

    @property
    def sliding_window(self) -> int | None:
        return self.step_time.cost_counter.model_config.sliding_window


def create_reference_replica(
    step_time: AnalyticalStepTimeModel, sequence_tokens: int, shared_prefix_tokens: int = 0
) -> ReplicaConfig:
    """Return a replica of the reference engine, whose KV cache takes all memory after the weights.

    With a sliding window or a recurrent state, the bytes per token depend on the sequence length.
    The capacity is therefore counted for sequences of `sequence_tokens`, of which
    `shared_prefix_tokens` are a prefix common to all.
    """
    cost_counter = step_time.cost_counter
    available_bytes = max(0, compute_available_bytes(cost_counter, step_time.hardware.memory))
    if available_bytes < cost_counter.count_kv_bytes(sequence_tokens):
        shared_prefix_tokens = 0  # not even one sequence fits
    shared_bytes, private_bytes = cost_counter.count_shared_and_private_bytes(
        sequence_tokens, shared_prefix_tokens
    )
    private_tokens = sequence_tokens - shared_prefix_tokens
    private_capacity_tokens = int((available_bytes - shared_bytes) * private_tokens / private_bytes)
    kv_tokens = min(shared_prefix_tokens + private_capacity_tokens, MAX_KV_TOKENS)
    is_moe = cost_counter.model_config.moe_config is not None
    return ReplicaConfig(
        step_time=step_time,
        kv_tokens=kv_tokens - kv_tokens % BLOCK_SIZE,
        error_ranges=PUBLISHED_FIT.experts if is_moe else PUBLISHED_FIT.dense,
    )
