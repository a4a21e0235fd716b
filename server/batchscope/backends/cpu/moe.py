"""Mixture of experts, in five ops: route, sort, permute, expert matmul and combine.

A pair is a row and one of its experts. Pairs are sorted by expert, so an expert's panels are read
once for all of its rows, and the panels of an expert without rows are not read at all.
"""

import numpy as np

from batchscope.backends.cpu.matmul import (
    LOG2_E,
    get_max_expert_panels,
    get_panel_address,
    multiply_panel,
    sigmoid,
)
from batchscope.backends.cpu.operands import (
    MatmulOperands,
    PermuteOperands,
    RoutingOperands,
    unpack_operands,
)
from batchscope.backends.cpu.quantized import TRAILER_BYTES
from batchscope.backends.cpu.rowwise import get_group_size, get_task_rows, quantize_row
from batchscope.backends.cpu.tasks import StepContext, ThreadContext, task_kernel
from batchscope.backends.cpu.vector import (
    F32,
    INT32,
    LANE_COUNT,
    Pointer,
    TypeTag,
    compare_at_least,
    dispatch_by_format,
    exp2,
    find_first_lane,
    fma,
    get_address,
    jit_inline,
    keep_first_lanes,
    load_partial,
    load_vector,
    make_input_pointer,
    make_pointer,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store_vector,
)

# Replaces NaN in router logits, so that every row has a maximum.
FLOAT32_MIN = float(np.finfo(np.float32).min)

# Offsets from the start of one segment in `expert_segments`. A segment ends where the next starts.
SEGMENT_START = 0
SEGMENT_EXPERT = 1
NEXT_SEGMENT_START = 2
NEXT_SEGMENT_EXPERT = 3


@jit_inline
def _pop_argmax(scores: Pointer, length: int) -> int:
    """Return the index of the first maximum of `scores[:length]`, and set that score to -inf."""
    lane_max = splat(-np.inf)
    for offset in range(0, length, LANE_COUNT):
        lane_max = maximum(load_vector(scores + offset), lane_max)
    max_score = reduce_max(lane_max)
    index = 0
    while not compare_at_least(load_vector(scores + index), max_score):
        index += LANE_COUNT
    index += find_first_lane(compare_at_least(load_vector(scores + index), max_score))
    scores[index] = -np.inf
    return index


@task_kernel
def route_tokens_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Write each row's `topk_ids`, in descending order of logit, and its softmax `topk_weights`."""
    operands = unpack_operands(encoded_op, RoutingOperands)
    expert_count = operands.expert_count
    top_k = operands.top_k
    scratch = thread.scratch
    for row in get_task_rows(task_index, step.row_count):
        logits = make_pointer(operands.router_logits, F32) + row * operands.router_logits_stride
        topk_ids = make_pointer(operands.topk_ids, INT32) + row * top_k
        for offset in range(0, expert_count, LANE_COUNT):
            scores = maximum(load_vector(logits + offset), FLOAT32_MIN)
            store_vector(scratch + offset, keep_first_lanes(scores, expert_count - offset, -np.inf))
        for rank in range(top_k):
            topk_ids[rank] = _pop_argmax(scratch, expert_count)

        # From here on, `scratch` holds the unnormalized softmax weights.
        weight_sums = splat(0.0)
        for offset in range(0, expert_count, LANE_COUNT):
            shifted = load_partial(logits, offset, expert_count, -np.inf) - logits[topk_ids[0]]
            weights = exp2(shifted * LOG2_E, low_precision=False)
            store_vector(scratch + offset, weights)
            weight_sums = weight_sums + weights
        # The denominator sums the top-k weights with `renormalize`, and otherwise all weights.
        denominator = np.float32(0) if operands.renormalize else reduce_sum(weight_sums)
        renormalized_count = top_k if operands.renormalize else 0
        for rank in range(renormalized_count):
            denominator += scratch[topk_ids[rank]]
        topk_weights = make_pointer(operands.topk_weights, F32)
        for rank in range(top_k):
            topk_weights[row * top_k + rank] = scratch[topk_ids[rank]] / denominator


@task_kernel
def sort_by_expert_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """A counting sort of the pairs. Writes `sorted_indices` and `expert_segments`, and adds to
    `active_expert_count`."""
    operands = unpack_operands(encoded_op, RoutingOperands)
    # Per expert: first its number of pairs, and later the sorted index of its next pair.
    counters = make_pointer(get_address(thread.scratch), INT32)
    topk_ids = make_pointer(operands.topk_ids, INT32)
    segments = make_pointer(operands.expert_segments, INT32)
    pair_count = step.row_count * operands.top_k
    for expert_index in range(operands.expert_count):
        counters[expert_index] = 0
    for pair_index in range(pair_count):
        counters[topk_ids[pair_index]] += 1

    segment_start = 0
    segment_count = 0
    for expert_index in range(operands.expert_count):
        segment_length = counters[expert_index]
        if segment_length:
            segments[1 + 2 * segment_count + SEGMENT_START] = segment_start
            segments[1 + 2 * segment_count + SEGMENT_EXPERT] = expert_index
            counters[expert_index] = segment_start
            segment_start += segment_length
            segment_count += 1
    segments[0] = segment_count
    segments[1 + 2 * segment_count + SEGMENT_START] = pair_count
    make_pointer(operands.active_expert_count, INT32)[0] += segment_count

    sorted_indices = make_pointer(operands.sorted_indices, INT32)
    for pair_index in range(pair_count):
        sorted_indices[pair_index] = counters[topk_ids[pair_index]]
        counters[topk_ids[pair_index]] += 1


@jit_inline
def _store_float_input(
    out: Pointer,
    operands: PermuteOperands,
    x: Pointer,
    sorted_index: int,
    expert_index: int,
    scratch: Pointer,
) -> None:
    for dim in range(0, operands.stride, LANE_COUNT):
        store_vector(out + sorted_index * operands.stride + dim, load_vector(x + dim))


@jit_inline
def _store_quantized_input(
    out: Pointer,
    operands: PermuteOperands,
    x: Pointer,
    sorted_index: int,
    expert_index: int,
    scratch: Pointer,
) -> None:
    group_size = get_group_size(out)
    scales_offset = expert_index * operands.group_count * group_size
    input_scales = make_pointer(operands.input_scales, F32) + scales_offset
    out_row = out + sorted_index * operands.group_count * (group_size + TRAILER_BYTES)
    quantize_row(out_row, x, operands.group_count, input_scales, scratch)


_store_expert_input = dispatch_by_format(_store_float_input, _store_quantized_input)


@task_kernel
def permute_inputs_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Write each pair's input row at its sorted index, in the input format of the expert matmul."""
    operands = unpack_operands(encoded_op, PermuteOperands)
    for row in get_task_rows(task_index, step.row_count):
        for pair_index in range(row * operands.top_k, (row + 1) * operands.top_k):
            sorted_index = make_pointer(operands.sorted_indices, INT32)[pair_index]
            expert_index = make_pointer(operands.topk_ids, INT32)[pair_index]
            input_row = sorted_index if operands.is_input_sorted else row
            x = make_pointer(operands.x, activation_type) + input_row * operands.stride
            out = make_input_pointer(operands.out, storage_type)
            _store_expert_input(out, operands, x, sorted_index, expert_index, thread.scratch)


@task_kernel
def expert_matmul_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Multiply one active expert's rows by one of its panels.

    There is a task for each panel that could be active. The active panels are distributed evenly
    over the tasks to balance the threads' task ranges, and the remaining tasks do nothing.
    """
    operands = unpack_operands(encoded_op, MatmulOperands)
    panel_count = operands.panel_count
    segments = make_pointer(operands.expert_segments, INT32)
    task_count = get_max_expert_panels(operands, step.row_count)
    active_panel_count = segments[0] * panel_count
    active_panel_index = task_index * active_panel_count // task_count
    if active_panel_index == (task_index + 1) * active_panel_count // task_count:
        return
    segment_index, panel_index = divmod(active_panel_index, panel_count)
    segment = segments + 1 + 2 * segment_index
    next_panel_address = thread.next_panel_address
    if panel_index + 1 == panel_count and active_panel_index + 1 < active_panel_count:
        next_panel_address = get_panel_address(operands, segment[NEXT_SEGMENT_EXPERT] * panel_count)
    panel_address = get_panel_address(operands, segment[SEGMENT_EXPERT] * panel_count + panel_index)
    multiply_panel(
        operands,
        panel_address,
        panel_index,
        first_row=np.int64(segment[SEGMENT_START]),
        end_row=np.int64(segment[NEXT_SEGMENT_START]),
        thread=ThreadContext(thread.scratch, thread.prefetch_list, next_panel_address),
        activation_type=activation_type,
        storage_type=storage_type,
    )


@task_kernel
def combine_experts_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Write the weighted sum of each row's expert outputs, plus the gated shared expert if any.

    The outputs are added in top-k order, which does not depend on the routing of other rows.
    """
    operands = unpack_operands(encoded_op, RoutingOperands)
    stride = operands.stride
    router_logits = make_pointer(operands.router_logits, F32)
    expert_outputs = make_pointer(operands.expert_outputs, F32)
    sorted_indices = make_pointer(operands.sorted_indices, INT32)
    topk_weights = make_pointer(operands.topk_weights, F32)
    for row in get_task_rows(task_index, step.row_count):
        out = make_pointer(operands.out, F32) + row * stride
        shared_gate = splat(0.0)
        if operands.shared_output:
            # The shared expert's gate logit follows the routed experts' logits.
            gate_logit = router_logits[row * operands.router_logits_stride + operands.expert_count]
            shared_gate = sigmoid(splat(gate_logit))
        for dim in range(0, stride, LANE_COUNT):
            accumulator = splat(0.0)
            for pair_index in range(row * operands.top_k, (row + 1) * operands.top_k):
                output = load_vector(expert_outputs + sorted_indices[pair_index] * stride + dim)
                accumulator = fma(output, topk_weights[pair_index], accumulator)
            if operands.shared_output:
                shared_output = make_pointer(operands.shared_output, F32) + row * stride
                accumulator = fma(load_vector(shared_output + dim), shared_gate, accumulator)
            store_vector(out + dim, accumulator)
