"""Top-k, top-p and min-p sampling without a sort. A task is one row of logits.

A token's weight is its unnormalized probability, which is 1 for the most likely token. Each filter
becomes a threshold on the weights, and the token is sampled among those at or above the threshold.
"""

import numpy as np

from batchscope.backends.cpu.matmul import LOG2_E
from batchscope.backends.cpu.operands import SamplingOperands, unpack_operands
from batchscope.backends.cpu.tasks import StepContext, ThreadContext, task_kernel
from batchscope.backends.cpu.vector import (
    F32,
    INT32,
    INT64,
    LANE_COUNT,
    Pointer,
    TypeTag,
    Vector,
    compare_at_least,
    compress_store,
    exp2,
    find_first_lane,
    float_from_bits,
    float_to_bits,
    jit_inline,
    jit_kernel,
    keep_masked_lanes,
    load_vector,
    make_pointer,
    maximum,
    reduce_max,
    reduce_sum,
    select_if_at_least,
    splat,
    store_vector,
)
from batchscope.backends.reference import FLOAT32_ONE_BITS
from batchscope.backends.sampling_metadata import SAMPLING_COLUMN, SAMPLING_COLUMN_COUNT
from batchscope.scheduler.sequence import FAILED_TOKEN_ID

VOCAB_GROUP_SIZE = 16 * LANE_COUNT  # rows of weights are padded to whole groups
HAS_COMPRESS_INSTRUCTION = LANE_COUNT == 16  # AVX-512's vcompressps
# The threshold search compacts its candidates only if that shrinks them by more than this factor.
MIN_COMPACTION_FACTOR = 3 if HAS_COMPRESS_INSTRUCTION else 16
MIN_NORMAL_FLOAT32_BITS = 1 << 23


@jit_inline
def _pad_to_groups(values: Pointer, length: int, fill_value: float) -> int:
    """Pad `values[:length]` to a multiple of VOCAB_GROUP_SIZE, and return the padded length."""
    padded_length = -(-length // VOCAB_GROUP_SIZE) * VOCAB_GROUP_SIZE
    for index in range(length, padded_length):
        values[index] = fill_value
    return padded_length


@jit_kernel
def _compute_count_and_mass(weights: Pointer, length: int, threshold: float) -> tuple[float, float]:
    """Return the count and the sum of the `weights` that are at least `threshold`."""
    counts = splat(0.0)
    masses = splat(0.0)
    for offset in range(0, length, 2 * LANE_COUNT):
        left = load_vector(weights + offset)
        right = load_vector(weights + offset + LANE_COUNT)
        left_counts = select_if_at_least(left, threshold, 1.0)
        right_counts = select_if_at_least(right, threshold, 1.0)
        counts = counts + (left_counts + right_counts)
        left_masses = select_if_at_least(left, threshold, left)
        right_masses = select_if_at_least(right, threshold, right)
        masses = masses + (left_masses + right_masses)
    return reduce_sum(counts), reduce_sum(masses)


@jit_kernel
def _find_threshold(
    weights: Pointer,
    length: int,
    min_threshold: float,
    count_at_low: float,
    target: float,
    is_target_mass: bool,
    scratch: Pointer,
) -> float:
    """Return the highest threshold, from `min_threshold` up, at which the kept weights still reach
    `target`: in mass if `is_target_mass` (top-p), and otherwise in count (top-k).

    `count_at_low` is an upper bound on the number of weights that are at least `min_threshold`.
    The search bisects on the bits of the threshold. Once few weights lie between its bounds, those
    candidates are compacted into `scratch`, and the search continues on them alone.
    """
    low_bits = float_to_bits(min_threshold)
    high_bits = FLOAT32_ONE_BITS + 1
    count_at_high = 0.0
    total_at_high = 0.0
    while high_bits - low_bits > 1:
        middle_bits = (low_bits + high_bits) // 2
        count, mass = _compute_count_and_mass(weights, length, float_from_bits(middle_bits))
        total = mass if is_target_mass else count
        if total >= target:
            low_bits = middle_bits
            count_at_low = count
        else:
            high_bits = middle_bits
            count_at_high = count
            total_at_high = total
        if (
            length > VOCAB_GROUP_SIZE
            and MIN_COMPACTION_FACTOR * (count_at_low - count_at_high) < length
        ):
            candidate_count = 0
            for offset in range(0, length, LANE_COUNT):
                values = load_vector(weights + offset)
                lane_mask = compare_at_least(values, float_from_bits(low_bits))
                lane_mask &= ~compare_at_least(values, float_from_bits(high_bits))
                if HAS_COMPRESS_INSTRUCTION or lane_mask:
                    candidate_count += compress_store(scratch + candidate_count, values, lane_mask)
            weights = scratch
            length = _pad_to_groups(scratch, candidate_count, fill_value=-1.0)
            target = target - total_at_high
            count_at_low = float(candidate_count)
            count_at_high = 0.0
            total_at_high = 0.0
    return float_from_bits(low_bits)


@jit_kernel
def _sample_token(
    weights: Pointer, length: int, threshold: float, uniform_sample: float, group_masses: Pointer
) -> int:
    """Return the token id at the fraction `uniform_sample` of the cumulative mass of the `weights`
    that are at least `threshold`. `group_masses` is scratch memory."""
    total_mass = 0.0
    for group in range(length // VOCAB_GROUP_SIZE):
        group_weights = weights + group * VOCAB_GROUP_SIZE
        group_masses[group] = _compute_count_and_mass(group_weights, VOCAB_GROUP_SIZE, threshold)[1]
        total_mass += group_masses[group]
    remaining_mass = uniform_sample * total_mass
    group = 0
    while remaining_mass >= group_masses[group]:
        remaining_mass -= group_masses[group]
        group += 1
    sampled_token_id = FAILED_TOKEN_ID
    for token_id in range(group * VOCAB_GROUP_SIZE, (group + 1) * VOCAB_GROUP_SIZE):
        if weights[token_id] >= threshold and remaining_mass >= 0:
            sampled_token_id = token_id
            remaining_mass -= weights[token_id]
    return sampled_token_id


@jit_inline
def _load_logits(logits: Pointer, padded_tail: Pointer, tail_start: int, offset: int) -> Vector:
    """Load a vector at `offset`: from `logits` before `tail_start`, else from `padded_tail`."""
    return load_vector(logits + offset if offset < tail_start else padded_tail + offset)


@task_kernel
def sample_kernel(
    encoded_op: Pointer,
    step: StepContext,
    row: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Write the sampled token id of `row`, or FAILED_TOKEN_ID if a logit is NaN or the maximum
    logit is not finite."""
    operands = unpack_operands(encoded_op, SamplingOperands)
    logits = make_pointer(operands.logits, F32) + row * operands.stride
    vocab_size = operands.vocab_size
    sampling_metadata = make_pointer(operands.sampling_metadata, F32) + SAMPLING_COLUMN_COUNT * row
    out = make_pointer(operands.out, INT32) + row
    inverse_temperature = sampling_metadata[SAMPLING_COLUMN.inverse_temperature]
    top_k = sampling_metadata[SAMPLING_COLUMN.top_k]
    top_p = sampling_metadata[SAMPLING_COLUMN.top_p]

    # Until the weights are computed, their buffer holds the last partial vector of logits, padded
    # with -inf. If the row has a bitmask, the buffer holds all the masked logits.
    weights = thread.scratch
    tail_start = vocab_size - vocab_size % LANE_COUNT
    length = _pad_to_groups(weights, vocab_size, fill_value=-np.inf)
    for token_id in range(tail_start, vocab_size):
        weights[token_id] = logits[token_id]
    mask_addresses = make_pointer(operands.mask_addresses, INT64)
    if operands.mask_addresses and mask_addresses[row]:
        mask_words = make_pointer(mask_addresses[row], INT32)
        for offset in range(0, vocab_size, LANE_COUNT):
            values = _load_logits(logits, weights, tail_start, offset)
            lane_mask = mask_words[offset >> 5] >> (offset & 31)
            store_vector(weights + offset, keep_masked_lanes(values, lane_mask, -np.inf))
        logits = weights

    lane_max = splat(-np.inf)
    non_nan_counts = splat(0.0)
    for offset in range(0, length, 2 * LANE_COUNT):
        left = _load_logits(logits, weights, tail_start, offset)
        right = _load_logits(logits, weights, tail_start, offset + LANE_COUNT)
        lane_max = maximum(maximum(left, right), lane_max)
        left_counts = select_if_at_least(left, -np.inf, 1.0)
        right_counts = select_if_at_least(right, -np.inf, 1.0)
        non_nan_counts = non_nan_counts + (left_counts + right_counts)
    max_logit = reduce_max(lane_max)
    if reduce_sum(non_nan_counts) < length or not np.isfinite(max_logit):
        out[0] = FAILED_TOKEN_ID
        return
    if inverse_temperature == 0:  # greedy
        offset = 0
        while not compare_at_least(_load_logits(logits, weights, tail_start, offset), max_logit):
            offset += LANE_COUNT
        lane_mask = compare_at_least(_load_logits(logits, weights, tail_start, offset), max_logit)
        out[0] = offset + find_first_lane(lane_mask)
        return

    threshold = float_from_bits(MIN_NORMAL_FLOAT32_BITS)  # so that a weight of 0 is never kept
    nonzero_counts = splat(0.0)
    for offset in range(0, length, LANE_COUNT):
        shifted = _load_logits(logits, weights, tail_start, offset) - max_logit
        values = exp2(shifted * (inverse_temperature * LOG2_E), low_precision=False)
        store_vector(weights + offset, values)
        nonzero_counts = nonzero_counts + select_if_at_least(values, threshold, 1.0)
    scratch = weights + length
    if 0 < top_k < reduce_sum(nonzero_counts):  # a bitmask often leaves fewer than top_k tokens
        threshold = _find_threshold(
            weights,
            length,
            min_threshold=threshold,
            count_at_low=reduce_sum(nonzero_counts),
            target=top_k,
            is_target_mass=False,
            scratch=scratch,
        )
    if top_p < 1:
        count, mass = _compute_count_and_mass(weights, length, threshold)
        # The weights below this bound sum to less than the mass that top-p drops.
        lower_bound = min(np.float32((1 - top_p) * mass / length), np.float32(1))
        threshold = _find_threshold(
            weights,
            length,
            min_threshold=max(threshold, lower_bound),
            count_at_low=count,
            target=top_p * mass,
            is_target_mass=True,
            scratch=scratch,
        )
    out[0] = _sample_token(
        weights,
        length,
        threshold=max(threshold, sampling_metadata[SAMPLING_COLUMN.min_p]),
        uniform_sample=sampling_metadata[SAMPLING_COLUMN.uniform_sample],
        group_masses=scratch,
    )
