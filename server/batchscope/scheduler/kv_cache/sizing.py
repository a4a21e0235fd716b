"""Divides the memory left by the weights between KV blocks and linear attention's states."""

import logging
from typing import NamedTuple

from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, BlockPool, get_num_required_blocks
from batchscope.scheduler.kv_cache.state_pool import HybridBlockPool
from batchscope.utils.errors import SetupError

log = logging.getLogger(__name__)

RESERVED_STATES_PER_SEQUENCE = 2  # for snapshots, for each sequence of a full batch
MIN_NUM_STATES = 2


class StateCapacity(NamedTuple):
    """How many recurrent states to allocate, and the batch size that they allow."""

    max_sequences: int
    num_reserved_states: int = 0  # additional states, for snapshots; 0 if the model has no states

    @property
    def num_states(self) -> int:
        return self.max_sequences + self.num_reserved_states if self.num_reserved_states else 0

    def create_block_pool(
        self, num_blocks: int, num_initial_blocks: int | None = None
    ) -> BlockPool:
        if not self.num_reserved_states:
            return BlockPool(num_blocks, num_initial_blocks)
        return HybridBlockPool(
            num_blocks, num_initial_blocks, self.max_sequences, self.num_reserved_states
        )


def compute_cache_capacity(
    available_bytes: int,
    kv_bytes_per_token: int,
    state_bytes: int,
    step_limits: StepLimits,
    requested_kv_tokens: int | None,
    memory_fraction: float = 1,
) -> tuple[int, StateCapacity]:
    """Returns the number of KV blocks and the state capacity that fit in `available_bytes`.

    Without `requested_kv_tokens`, both together use at most `memory_fraction` of `available_bytes`.
    Raises SetupError if the KV cache does not fit.
    """
    available_bytes = max(0, available_bytes)
    budget_bytes = memory_fraction * available_bytes
    blocks_per_sequence = get_num_required_blocks(step_limits.max_context_tokens)
    max_useful_blocks = step_limits.max_sequences * blocks_per_sequence
    target_kv_tokens = requested_kv_tokens or max_useful_blocks * BLOCK_SIZE
    state_capacity = compute_state_capacity(
        available_bytes=budget_bytes,
        kv_bytes=target_kv_tokens * kv_bytes_per_token,
        state_bytes=state_bytes,
        max_sequences=step_limits.max_sequences,
    )
    total_state_bytes = state_capacity.num_states * state_bytes

    if requested_kv_tokens:
        kv_tokens = requested_kv_tokens
    else:
        budget_blocks = int(budget_bytes - total_state_bytes) // kv_bytes_per_token // BLOCK_SIZE
        kv_tokens = BLOCK_SIZE * min(budget_blocks, max_useful_blocks)
    max_kv_tokens = (available_bytes - total_state_bytes) // kv_bytes_per_token
    if not 0 < kv_tokens <= max_kv_tokens:
        raise SetupError(
            f"Too little memory: the KV cache has room for {max_kv_tokens} tokens. "
            "Lower --kv-cache-tokens or --max-batch-size, or use a smaller model."
        )
    return get_num_required_blocks(kv_tokens), state_capacity


def compute_state_capacity(
    available_bytes: float, kv_bytes: int, state_bytes: int, max_sequences: int
) -> StateCapacity:
    """States may use half of `available_bytes`, or all that a KV cache of `kv_bytes` leaves if that
    is more. Running sequences get at most three quarters of the states, which can lower the batch
    size below `max_sequences`. Raises SetupError if fewer than MIN_NUM_STATES fit."""
    if not state_bytes:
        return StateCapacity(max_sequences)
    budget_bytes = max(available_bytes / 2, available_bytes - kv_bytes)
    max_useful_states = (1 + RESERVED_STATES_PER_SEQUENCE) * max_sequences
    num_states = min(int(budget_bytes // state_bytes), max_useful_states)
    if num_states < MIN_NUM_STATES:
        raise SetupError(
            f"Too little memory: linear attention keeps {state_bytes / 1e6:.0f} MB for each user. "
            "Lower --max-batch-size, or use fewer bits or a smaller model."
        )
    max_running = min(max_sequences, 3 * num_states // 4)
    if max_running < max_sequences:
        log.warning(
            "Linear attention keeps %.0f MB for each user, so at most %d can run at once here.",
            state_bytes / 1e6,
            max_running,
        )
    return StateCapacity(max_sequences=max_running, num_reserved_states=num_states - max_running)
