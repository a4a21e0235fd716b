"""Sampling without a sort, in two launches.

`summarize_groups_kernel` is the only pass over all the logits, and parallelizes even a single row
over the GPU. It writes the maximum logit and the mass of each group of GROUP_TOKENS tokens. From
those, `sample_kernel` finds the few candidate groups that can contain a kept token, and searches
for the top-k and top-p thresholds among those groups only. A token's weight is
exp((logit - max_logit) / temperature). Weights are recomputed when needed, and never stored.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from batchscope.backends.cuda.quantized import Tensor
from batchscope.backends.sampling_metadata import SAMPLING_COLUMN, SAMPLING_COLUMN_COUNT
from batchscope.scheduler import sequence

GROUP_TOKENS = 128
GROUPS_PER_PROGRAM = 8  # in `summarize_groups_kernel`
GROUP_SIZE = tl.constexpr(GROUP_TOKENS)
SUMMARY_BLOCK_SIZE = tl.constexpr(GROUPS_PER_PROGRAM)
SCAN_BLOCK_SIZE = tl.constexpr(64)  # groups that `sample_kernel` loads at once
FAILED_TOKEN_ID = tl.constexpr(sequence.FAILED_TOKEN_ID)
METADATA_STRIDE = tl.constexpr(SAMPLING_COLUMN_COUNT)
INVERSE_TEMPERATURE_COLUMN = tl.constexpr(SAMPLING_COLUMN.inverse_temperature)
TOP_K_COLUMN = tl.constexpr(SAMPLING_COLUMN.top_k)
TOP_P_COLUMN = tl.constexpr(SAMPLING_COLUMN.top_p)
MIN_P_COLUMN = tl.constexpr(SAMPLING_COLUMN.min_p)
UNIFORM_SAMPLE_COLUMN = tl.constexpr(SAMPLING_COLUMN.uniform_sample)
MIN_WEIGHT = tl.constexpr(2.0**-126)
# One row's (logits_ptr, candidates_ptr, max_logit, inverse_temperature).
RowContext: TypeAlias = tl.tuple  # noqa: UP040


@triton.jit
def load_groups(
    logits_ptr: Tensor, groups: Tensor, group_mask: Tensor, VOCAB_SIZE: tl.constexpr
) -> Tensor:
    """Returns [groups, GROUP_SIZE] logits, with -inf outside `group_mask` and the vocabulary."""
    token_ids = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    logit_ptrs = logits_ptr + token_ids
    mask = group_mask[:, None] & (token_ids < VOCAB_SIZE)
    return tl.load(logit_ptrs, mask=mask, other=-float("inf"))


@triton.jit
def summarize_groups_kernel(
    logits_ptr: Tensor,
    metadata_ptr: Tensor,
    group_max_ptr: Tensor,
    group_mass_ptr: Tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows, blocks of groups). A group's mass is relative to its own maximum logit."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * SUMMARY_BLOCK_SIZE + tl.arange(0, SUMMARY_BLOCK_SIZE)
    GROUP_COUNT: tl.constexpr = (VOCAB_SIZE + GROUP_SIZE - 1) // GROUP_SIZE
    logits = load_groups(logits_ptr + row * VOCAB_SIZE, groups, groups < GROUP_COUNT, VOCAB_SIZE)
    group_max = tl.max(tl.where(logits == logits, logits, float("inf")), 1)  # NaN becomes +inf
    shifted_logits = logits - group_max[:, None]
    inverse_temperature = tl.load(metadata_ptr + row * METADATA_STRIDE + INVERSE_TEMPERATURE_COLUMN)
    weights = tl.exp(shifted_logits * inverse_temperature)
    # The weights are NaN if all of a group's logits are -inf.
    group_mass = tl.sum(tl.where(weights == weights, weights, 0.0), 1)
    tl.store(group_max_ptr + row * GROUP_COUNT + groups, group_max, mask=groups < GROUP_COUNT)
    tl.store(group_mass_ptr + row * GROUP_COUNT + groups, group_mass, mask=groups < GROUP_COUNT)


@triton.jit
def get_bitwise_midpoint(low: Tensor, high: Tensor) -> Tensor:
    """Returns the midpoint of the bit patterns, by which positive floats are ordered. The midpoint
    is rounded up, so it is above `low`."""
    bits = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) >> 1
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def find_threshold_lower_bound(
    max_weights: Tensor, masses: Tensor, target: Tensor, BY_MASS: tl.constexpr
) -> Tensor:
    """Returns the highest threshold for which the group summaries prove that the kept tokens reach
    `target`: a total weight if BY_MASS, and otherwise a token count."""
    low = tl.full((), MIN_WEIGHT, tl.float32)
    high = tl.full((), 1.0, tl.float32)
    for _ in range(12):  # to within a few percent
        threshold = get_bitwise_midpoint(low, high)
        # A group keeps at least its maximum, and loses less than `threshold` for each other token.
        min_kept = tl.maximum(max_weights, masses - GROUP_SIZE * threshold) if BY_MASS else 1.0
        reaches_target = tl.sum(tl.where(max_weights >= threshold, min_kept, 0.0)) >= target
        low = tl.where(reaches_target, threshold, low)
        high = tl.where(reaches_target, high, threshold)
    return low


@triton.jit
def store_candidate_groups(
    candidates_ptr: Tensor, is_candidate: Tensor, BLOCK_GROUPS: tl.constexpr
) -> Tensor:
    """Stores the indices of the groups with `is_candidate` contiguously, and returns the count."""
    tl.debug_barrier()
    candidate_ptrs = candidates_ptr + tl.cumsum(is_candidate.to(tl.int32)) - 1
    tl.store(candidate_ptrs, tl.arange(0, BLOCK_GROUPS), mask=is_candidate)
    tl.debug_barrier()
    return tl.sum(is_candidate.to(tl.int32))


@triton.jit
def compute_candidate_weights(
    context: RowContext, start: Tensor, candidate_count: Tensor, VOCAB_SIZE: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Returns SCAN_BLOCK_SIZE candidate groups from index `start`, and their tokens' weights."""
    logits_ptr, candidates_ptr, max_logit, inverse_temperature = context
    offsets = start + tl.arange(0, SCAN_BLOCK_SIZE)
    candidate_ptrs = candidates_ptr + offsets
    groups = tl.load(candidate_ptrs, mask=offsets < candidate_count, other=-1)
    logits = load_groups(logits_ptr, groups, groups >= 0, VOCAB_SIZE)
    return groups, tl.exp((logits - max_logit) * inverse_temperature)


@triton.jit
def evaluate_threshold(
    context: RowContext,
    candidate_count: Tensor,
    threshold: Tensor,
    VOCAB_SIZE: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the total weight (if BY_MASS) or the count of the tokens that `threshold` keeps, the
    smallest kept weight, and the largest dropped weight."""
    kept_total = tl.zeros((SCAN_BLOCK_SIZE, GROUP_SIZE), tl.float32)
    min_kept = kept_total + 1.0
    max_dropped = kept_total
    for start in range(0, candidate_count, SCAN_BLOCK_SIZE):
        _, weights = compute_candidate_weights(context, start, candidate_count, VOCAB_SIZE)
        is_kept = weights >= threshold
        kept_total += tl.where(is_kept, weights if BY_MASS else 1.0, 0.0)
        min_kept = tl.minimum(min_kept, tl.where(is_kept, weights, 1.0))
        max_dropped = tl.maximum(max_dropped, tl.where(is_kept, 0.0, weights))
    return tl.sum(kept_total), tl.min(min_kept), tl.max(max_dropped)


@triton.jit
def find_max_threshold(
    context: RowContext,
    candidate_count: Tensor,
    low: Tensor,
    target: Tensor,
    VOCAB_SIZE: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> Tensor:
    """Bisects between `low` and 1 for the highest threshold whose kept tokens reach `target`. The
    bounds snap to actual weights, which saves most of the passes."""
    high = tl.full((), 1.0, tl.float32)
    while low < high:
        kept_total, min_kept, max_dropped = evaluate_threshold(
            context, candidate_count, get_bitwise_midpoint(low, high), VOCAB_SIZE, BY_MASS
        )
        low = tl.where(kept_total >= target, min_kept, low)
        high = tl.where(kept_total >= target, high, max_dropped)
    return low


@triton.jit
def sample_index(weights: Tensor, target_mass: Tensor, SIZE: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Returns the last index with a positive weight whose exclusive prefix sum is at most
    `target_mass`, and `target_mass` minus that prefix sum."""
    indices = tl.arange(0, SIZE)
    prefix_sums = tl.cumsum(weights) - weights
    # The fallback, in case rounding leaves no index that qualifies.
    first_index = tl.min(tl.where(weights > 0, indices, SIZE - 1))
    index = tl.max(tl.where((weights > 0) & (prefix_sums <= target_mass), indices, first_index))
    return index, target_mass - tl.sum(tl.where(indices == index, prefix_sums, 0.0))


@triton.jit
def sample_kernel(
    logits_ptr: Tensor,
    metadata_ptr: Tensor,
    group_max_ptr: Tensor,
    group_mass_ptr: Tensor,
    candidates_ptr: Tensor,  # scratch space for the indices of the candidate groups
    out_ptr: Tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Grid: (rows,). Writes the row's token id, or FAILED_TOKEN_ID if its maximum is not finite."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)
    token_offsets = tl.arange(0, GROUP_SIZE)
    GROUP_COUNT: tl.constexpr = (VOCAB_SIZE + GROUP_SIZE - 1) // GROUP_SIZE
    logits_ptr += row * VOCAB_SIZE
    metadata_ptr += row * METADATA_STRIDE
    group_mass_ptr += row * GROUP_COUNT
    candidates_ptr += row * GROUP_COUNT
    inverse_temperature = tl.load(metadata_ptr + INVERSE_TEMPERATURE_COLUMN)
    top_k = tl.load(metadata_ptr + TOP_K_COLUMN)
    top_p = tl.load(metadata_ptr + TOP_P_COLUMN)
    group_max_ptrs = group_max_ptr + row * GROUP_COUNT + groups
    group_max = tl.load(group_max_ptrs, mask=groups < GROUP_COUNT, other=-float("inf"))
    max_logit = tl.max(group_max)

    if not tl.abs(max_logit) < float("inf"):
        token_id = tl.full((), FAILED_TOKEN_ID, tl.int32)
    elif inverse_temperature == 0:
        group = tl.min(tl.where(group_max == max_logit, groups, BLOCK_GROUPS))
        token_ids = group * GROUP_SIZE + token_offsets
        logit_ptrs = logits_ptr + token_ids
        logits = tl.load(logit_ptrs, mask=token_ids < VOCAB_SIZE, other=-float("inf"))
        token_id = tl.min(tl.where(logits == max_logit, token_ids, VOCAB_SIZE))
    else:
        context = (logits_ptr, candidates_ptr, max_logit, inverse_temperature)
        max_weights = tl.exp((group_max - max_logit) * inverse_temperature)
        mass_ptrs = group_mass_ptr + groups
        masses = max_weights * tl.load(mass_ptrs, mask=groups < GROUP_COUNT, other=0.0)
        threshold = tl.full((), MIN_WEIGHT, tl.float32)
        if top_k > 0:
            threshold = find_threshold_lower_bound(max_weights, masses, top_k, BY_MASS=False)
            candidate_count = store_candidate_groups(
                candidates_ptr, max_weights >= threshold, BLOCK_GROUPS
            )
            threshold = find_max_threshold(
                context, candidate_count, threshold, top_k, VOCAB_SIZE, BY_MASS=False
            )
            if top_p < 1:
                top_k_mass, _, _ = evaluate_threshold(
                    context, candidate_count, threshold, VOCAB_SIZE, BY_MASS=True
                )
                threshold = find_max_threshold(
                    context,
                    candidate_count,
                    threshold,
                    top_p * top_k_mass,
                    VOCAB_SIZE,
                    BY_MASS=True,
                )
        elif top_p < 1:
            top_p_mass = top_p * tl.sum(masses)
            threshold = find_threshold_lower_bound(max_weights, masses, top_p_mass, BY_MASS=True)
            candidate_count = store_candidate_groups(
                candidates_ptr, max_weights >= threshold, BLOCK_GROUPS
            )
            threshold = find_max_threshold(
                context, candidate_count, threshold, top_p_mass, VOCAB_SIZE, BY_MASS=True
            )
        threshold = tl.maximum(threshold, tl.load(metadata_ptr + MIN_P_COLUMN))

        if threshold > MIN_WEIGHT:  # replace each group's mass with that of its kept tokens
            candidate_count = store_candidate_groups(
                candidates_ptr, max_weights >= threshold, BLOCK_GROUPS
            )
            for start in range(0, candidate_count, SCAN_BLOCK_SIZE):
                candidates, candidate_weights = compute_candidate_weights(
                    context, start, candidate_count, VOCAB_SIZE
                )
                kept_weights = tl.where(candidate_weights >= threshold, candidate_weights, 0.0)
                kept_masses = tl.sum(kept_weights, 1)
                candidate_mass_ptrs = group_mass_ptr + candidates
                tl.store(candidate_mass_ptrs, kept_masses, mask=candidates >= 0)
            tl.debug_barrier()
            masses = tl.load(mass_ptrs, mask=max_weights >= threshold, other=0.0)

        # Inverse-CDF sampling in order of token id: first the group, then the token within it.
        masses = tl.where(max_weights >= threshold, masses, 0.0)
        target_mass = tl.load(metadata_ptr + UNIFORM_SAMPLE_COLUMN) * tl.sum(masses)
        group, remaining_mass = sample_index(masses, target_mass, BLOCK_GROUPS)
        token_ids = group * GROUP_SIZE + token_offsets
        logit_ptrs = logits_ptr + token_ids
        logits = tl.load(logit_ptrs, mask=token_ids < VOCAB_SIZE, other=-float("inf"))
        weights = tl.exp((logits - max_logit) * inverse_temperature)
        weights = tl.where(weights >= threshold, weights, 0.0)
        token_offset, _ = sample_index(weights, remaining_mass, GROUP_SIZE)
        token_id = group * GROUP_SIZE + token_offset
    tl.store(out_ptr + row, token_id)
