"""Matmuls with weight matrices. A task is one panel of the matrix, for all input rows."""

import math

from batchscope.backends.cpu.kv_prefetch import (
    MIN_PREFETCH_ROWS,
    has_prefetch_page,
    pop_prefetch_page,
)
from batchscope.backends.cpu.operands import (
    OP_KIND_COLUMN,
    OP_LM_HEAD,
    MatmulOperands,
    unpack_operands,
)
from batchscope.backends.cpu.quantized import TRAILER_BYTES, accumulate_groups, get_scales_bytes
from batchscope.backends.cpu.tasks import StepContext, ThreadContext, task_kernel
from batchscope.backends.cpu.tile import (
    PANEL_ROW_BYTES,
    PANEL_WIDTH,
    TILE_HEIGHT,
    PrefetchStreams,
    Tile,
    accumulate_tile,
    fill_tile,
    make_panel_prefetch,
    specialize_row_count,
    store_tile,
)
from batchscope.backends.cpu.vector import (
    F32,
    LANE_COUNT,
    Pointer,
    TypeTag,
    Vector,
    dispatch_by_format,
    exp2,
    get_elements_per_word,
    is_quantized_pointer,
    jit_inline,
    load_vector,
    make_input_pointer,
    make_pointer,
    maximum,
    prefetch,
    prefetch_for_write,
    store_vector,
)

LOG2_E = math.log2(math.e)
PREFETCH_DISTANCE_BYTES = 5120 if LANE_COUNT == 16 else 1536  # tuned on a Zen 5, and on a Zen 3
LARGE_PANEL_BYTES = 15 << 10
CACHE_LINE_BYTES = 64


@jit_inline
def get_input_row_length(panel: Pointer, depth: int, group_count: int) -> int:
    """Return the length of an input row for `panel`: in bytes if quantized, else in elements."""
    trailer_bytes = TRAILER_BYTES if is_quantized_pointer(panel) else 0
    return group_count * (depth * get_elements_per_word(panel) + trailer_bytes)


@jit_inline
def get_panel_length(panel: Pointer, depth: int) -> int:
    """Return the length, in elements, of a float or int8 panel with one group of `depth` words."""
    return depth * get_elements_per_word(panel) * PANEL_WIDTH + get_scales_bytes(panel)


@jit_inline
def _accumulate_float_panel(
    panel: Pointer, x: Pointer, depth: int, group_count: int, prefetch_streams: PrefetchStreams
) -> Tile:
    x_stride = get_input_row_length(panel, depth, group_count=1)
    return accumulate_tile(fill_tile(0), x, x_stride, panel, depth, prefetch_streams)


@jit_inline
def _accumulate_quantized_panel(
    panel: Pointer, x: Pointer, depth: int, group_count: int, prefetch_streams: PrefetchStreams
) -> Tile:
    x_stride = get_input_row_length(panel, depth, group_count)
    return accumulate_groups(fill_tile(0), x, x_stride, panel, depth, group_count, prefetch_streams)


# Returns the tile `x @ panel`.
accumulate_panel = dispatch_by_format(_accumulate_float_panel, _accumulate_quantized_panel)


@specialize_row_count
def multiply_tile(
    row_count: int,
    x: Pointer,
    panel: Pointer,
    depth: int,
    group_count: int,
    out: Pointer,
    out_stride: int,
    prefetch_streams: PrefetchStreams,
) -> None:
    """Store `x[:row_count] @ panel` in `out`, as float32."""
    tile = accumulate_panel(panel, x, depth, group_count, prefetch_streams)
    store_tile(tile, row_count, out, out_stride)


@jit_inline
def get_panel_address(operands: MatmulOperands, panel_index: int) -> int:
    return operands.weight + panel_index * operands.panel_bytes


@jit_inline
def get_max_expert_panels(operands: MatmulOperands, row_count: int) -> int:
    """Return the maximum number of panels that `row_count` rows can be routed to."""
    return min(operands.expert_count, row_count * operands.top_k) * operands.panel_count


@jit_inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(maximum(-80.0, x) * -LOG2_E, low_precision=False))


@task_kernel
def linear_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    operands = unpack_operands(encoded_op, MatmulOperands)
    is_lm_head = encoded_op[OP_KIND_COLUMN] == OP_LM_HEAD
    row_count = len(step.logit_indices) if is_lm_head else step.row_count
    multiply_panel(
        operands,
        panel_address=get_panel_address(operands, task_index),
        panel_index=task_index,
        first_row=0,
        end_row=row_count,
        thread=thread,
        activation_type=activation_type,
        storage_type=storage_type,
    )


@jit_inline
def multiply_panel(
    operands: MatmulOperands,
    panel_address: int,
    panel_index: int,
    first_row: int,
    end_row: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Multiply input rows [first_row, end_row) by the panel at `panel_address`, add the bias, and
    store the output columns of `panel_index`.

    The thread's next panel is prefetched meanwhile. The exception is a large panel with a single
    tile of rows: that panel is read only once, and a short prefetch distance is then fastest.
    """
    x = make_input_pointer(operands.x, storage_type)
    bias = make_pointer(operands.bias, F32) + panel_index * PANEL_WIDTH
    row_count = end_row - first_row
    panel = make_pointer(panel_address, storage_type)
    depth = operands.depth
    group_count = operands.group_count
    prefetch_address = thread.next_panel_address
    if not prefetch_address:
        prefetch_address = panel_address + operands.panel_bytes
    scratch = thread.scratch
    use_short_prefetch = row_count <= TILE_HEIGHT and operands.panel_bytes > LARGE_PANEL_BYTES
    # Fixed point with 8 fractional bits, so that the loop needs no division.
    prefetch_stride_per_row = -(-(PANEL_ROW_BYTES << 8) // row_count)
    if use_short_prefetch:
        prefetch_address = panel_address + PREFETCH_DISTANCE_BYTES

    for tile_start in range(first_row, end_row, TILE_HEIGHT):
        tile_height = min(end_row - tile_start, TILE_HEIGHT)
        # Each tile prefetches a fraction of the panel in proportion to its height.
        prefetch_stride = -(-tile_height * prefetch_stride_per_row >> 8)
        prefetch_streams = PrefetchStreams(
            first_address=prefetch_address,
            first_stride=prefetch_stride,
            second_address=prefetch_address + prefetch_stride // 2,
            second_stride=prefetch_stride,
        )
        if row_count >= MIN_PREFETCH_ROWS and has_prefetch_page(thread.prefetch_list):
            page_address, page_stride = pop_prefetch_page(thread.prefetch_list, depth * group_count)
            prefetch_streams = PrefetchStreams(
                first_address=prefetch_address,
                first_stride=prefetch_stride,
                second_address=page_address,
                second_stride=page_stride,
            )
        # The output's cache lines are in main memory, or in another core's cache.
        for row in range(tile_start, tile_start + tile_height):
            if operands.gated:
                gated_row = make_pointer(operands.out, activation_type) + row * operands.out_stride
                prefetch_for_write(gated_row + panel_index * LANE_COUNT)
            else:
                out_row = make_pointer(operands.out, F32) + row * operands.out_stride
                prefetch_for_write(out_row + panel_index * PANEL_WIDTH)
                prefetch_for_write(out_row + panel_index * PANEL_WIDTH + LANE_COUNT)

        tile_x = x + tile_start * get_input_row_length(panel, depth, group_count)
        multiply_tile(
            tile_height, tile_x, panel, depth, group_count, scratch, PANEL_WIDTH, prefetch_streams
        )
        prefetch_address += operands.panel_bytes * prefetch_stride // PANEL_ROW_BYTES

        for tile_row in range(tile_height):
            accumulators = scratch + tile_row * PANEL_WIDTH
            left = load_vector(accumulators) + load_vector(bias)
            right = load_vector(accumulators + LANE_COUNT) + load_vector(bias + LANE_COUNT)
            row_offset = (tile_start + tile_row) * operands.out_stride
            if operands.gated:  # SwiGLU: `left` is the gate, and `right` the up projection
                gated_row = make_pointer(operands.out, activation_type) + row_offset
                store_vector(gated_row + panel_index * LANE_COUNT, left * sigmoid(left) * right)
            else:
                out_row = make_pointer(operands.out, F32) + row_offset
                store_vector(out_row + panel_index * PANEL_WIDTH, left)
                store_vector(out_row + panel_index * PANEL_WIDTH + LANE_COUNT, right)

    # The short prefetch ran past this panel's end, which misses a next panel that is not adjacent.
    missed_bytes = (
        PREFETCH_DISTANCE_BYTES if use_short_prefetch and thread.next_panel_address else 0
    )
    for offset in range(0, missed_bytes, CACHE_LINE_BYTES):
        prefetch(thread.next_panel_address + offset)


@task_kernel
def peak_flops_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Repeat one tile's matmul, whose operands stay in L1, to measure the compute ceiling."""
    operands = unpack_operands(encoded_op, MatmulOperands)
    x = make_input_pointer(operands.x, storage_type)
    panel = make_pointer(operands.weight, storage_type)
    for _ in range(step.row_count // TILE_HEIGHT):
        multiply_tile(
            TILE_HEIGHT,
            x,
            panel,
            operands.depth,
            operands.group_count,
            thread.scratch,
            PANEL_WIDTH,
            make_panel_prefetch(operands.weight),
        )
