"""The matmul microkernel: up to TILE_HEIGHT rows times one panel, accumulated in registers.

Weights, keys and values are all stored as panels of [depth, PANEL_WIDTH] 32-bit words. A word is
one float32, or two bfloat16, four int8 or eight int4 that are adjacent in the reduction dimension.
Each output is summed in that order whatever the other rows are, so matmuls are batch-invariant.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from batchscope.backends.cpu.dot import emit_dot, emit_unpack_weights
from batchscope.backends.cpu.vector import (
    FLOAT_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    LANE_COUNT,
    VECTOR_TYPE,
    Pointer,
    Vector,
    define_intrinsic,
    emit_broadcast,
    emit_load,
    emit_prefetch,
    emit_store,
    get_elements_per_word,
    jit_inline,
    jit_kernel,
)

PANEL_WIDTH = 2 * LANE_COUNT
TILE_HEIGHT = 8 if LANE_COUNT == 16 else 4  # the maximum whose accumulators fit in registers
PANEL_ROW_BYTES = 4 * PANEL_WIDTH

# The accumulators of a register tile, indexed by 2 * row + half, where a half is one vector wide.
Tile = tuple[Vector, ...]
TILE_TYPE = types.UniTuple(VECTOR_TYPE, 2 * TILE_HEIGHT)


@define_intrinsic(TILE_TYPE, types.float32)
def fill_tile(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [emit_broadcast(builder, value)] * (2 * TILE_HEIGHT))


@define_intrinsic(TILE_TYPE, TILE_TYPE, None, types.int64, None, types.int64, None)
def accumulate_tile(
    builder: ir.IRBuilder,
    tile: ir.Value,
    x: ir.Value,
    x_stride: ir.Value,
    panel: ir.Value,
    depth: ir.Value,
    prefetch_streams: ir.Value,
) -> ir.Value:
    """Return `tile + x @ panel`, over `depth` words of each panel column. Requires depth >= 1."""
    x_rows = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(TILE_HEIGHT)]
    x_rows = [builder.bitcast(x_row, I32.as_pointer()) for x_row in x_rows]
    panel_vectors = builder.bitcast(panel, I32_VECTOR.as_pointer())
    element_type = panel.type.pointee
    stream_fields = cgutils.unpack_tuple(builder, prefetch_streams)
    initial_accumulators = cgutils.unpack_tuple(builder, tile)
    entry_block = builder.block
    loop_block = builder.append_basic_block()
    exit_block = builder.append_basic_block()
    builder.branch(loop_block)

    builder.position_at_end(loop_block)
    word_index = builder.phi(I64)
    accumulators = [builder.phi(FLOAT_VECTOR) for _ in initial_accumulators]
    phi_nodes = (word_index, *accumulators)
    for stream_address, stream_stride in (stream_fields[:2], stream_fields[2:]):
        emit_prefetch(builder, builder.add(stream_address, builder.mul(word_index, stream_stride)))

    first_vector_index = builder.mul(word_index, I64(2))
    weights_by_half = []
    for half in range(2):
        pointer = builder.gep(panel_vectors, [builder.add(first_vector_index, I64(half))])
        packed_weights = emit_load(builder, pointer, I32_VECTOR)
        weights_by_half.append(emit_unpack_weights(builder, element_type, packed_weights))

    # The loop over the unpacked parts must be outermost, or AVX2 runs out of registers.
    part_count = len(weights_by_half[0])
    for part in range(part_count):
        x_index = builder.add(builder.mul(word_index, I64(part_count)), I64(part))
        for half in range(2):
            weights = weights_by_half[half][part]
            for row, x_row in enumerate(x_rows):
                x_word = emit_load(builder, builder.gep(x_row, [x_index]), I32)
                x_vector = emit_broadcast(builder, x_word)
                index = 2 * row + half
                accumulators[index] = emit_dot(
                    builder, element_type, accumulators[index], weights, x_vector
                )

    next_word_index = builder.add(word_index, I64(1))
    initial_values = (I64(0), *initial_accumulators)
    next_values = (next_word_index, *accumulators)
    for phi_node, initial_value, next_value in zip(phi_nodes, initial_values, next_values):
        phi_node.add_incoming(initial_value, entry_block)
        phi_node.add_incoming(next_value, loop_block)
    has_next_word = builder.icmp_signed("<", next_word_index, depth)
    _disable_unrolling(builder.cbranch(has_next_word, loop_block, exit_block))

    builder.position_at_end(exit_block)
    return cgutils.pack_array(builder, accumulators)


def _disable_unrolling(loop_branch: ir.Instruction) -> None:
    """An unrolled loop would run out of registers. LLVM requires a self-referential loop node."""
    hint = loop_branch.module.add_metadata(["llvm.loop.unroll.disable"])
    loop_node = loop_branch.module.add_metadata([hint, loop_branch.parent.name])
    loop_node.operands = (loop_node, hint)
    loop_branch.set_metadata("llvm.loop", loop_node)


@define_intrinsic(types.void, TILE_TYPE, types.int64, None, types.int64)
def store_tile(
    builder: ir.IRBuilder, tile: ir.Value, row_count: ir.Value, out: ir.Value, stride: ir.Value
) -> None:
    """Store the first `row_count` rows of `tile` as float32, `stride` elements apart."""
    for index, accumulator in enumerate(cgutils.unpack_tuple(builder, tile)):
        row, half = divmod(index, 2)
        with builder.if_then(builder.icmp_signed(">", row_count, I64(row))):
            offset = builder.add(builder.mul(stride, I64(row)), I64(half * LANE_COUNT))
            emit_store(builder, builder.gep(out, [offset]), accumulator)


@define_intrinsic(TILE_TYPE, None, types.int64)
def load_tile(builder: ir.IRBuilder, source: ir.Value, stride: ir.Value) -> ir.Value:
    """Load TILE_HEIGHT rows of float32, `stride` elements apart."""
    accumulators = []
    for row in range(TILE_HEIGHT):
        for half in range(2):
            offset = builder.add(builder.mul(stride, I64(row)), I64(half * LANE_COUNT))
            accumulators.append(emit_load(builder, builder.gep(source, [offset]), FLOAT_VECTOR))
    return cgutils.pack_array(builder, accumulators)


def specialize_row_count(function: Callable) -> Callable:
    """Compile `function(row_count, ...)` for each `row_count` from 1 to TILE_HEIGHT.

    With a constant `row_count`, LLVM eliminates the accumulators that are never stored. Rows past
    `row_count` may still be read, so buffers have TILE_HEIGHT rows of padding.
    """
    inlined_function = jit_inline(function)

    @jit_kernel
    def dispatch(row_count: int, *arguments: object) -> None:
        if row_count >= TILE_HEIGHT:
            inlined_function(TILE_HEIGHT, *arguments)
        elif row_count == 1:
            inlined_function(1, *arguments)
        elif row_count == 2:
            inlined_function(2, *arguments)
        elif row_count == 3:
            inlined_function(3, *arguments)
        elif row_count == 4:
            inlined_function(4, *arguments)
        elif row_count == 5:
            inlined_function(5, *arguments)
        elif row_count == 6:
            inlined_function(6, *arguments)
        else:
            inlined_function(7, *arguments)

    return dispatch


class PrefetchStreams(NamedTuple):
    """Two memory ranges that `accumulate_tile` prefetches. Each has a start address, and a stride
    in bytes per word of depth."""

    first_address: int
    first_stride: int
    second_address: int
    second_stride: int


@jit_inline
def make_panel_prefetch(address: int) -> PrefetchStreams:
    """Return streams that prefetch, from `address`, as many bytes as `accumulate_tile` reads."""
    return PrefetchStreams(
        first_address=address,
        first_stride=PANEL_ROW_BYTES,
        second_address=address + PANEL_ROW_BYTES // 2,
        second_stride=PANEL_ROW_BYTES,
    )


@jit_inline
def get_panel_index(panel: Pointer, reduction_index: int, column: int) -> int:
    """Return the offset in `panel`, in elements, of the element [reduction_index, column]."""
    elements_per_word = get_elements_per_word(panel)
    word_index = reduction_index // elements_per_word * PANEL_WIDTH + column
    return word_index * elements_per_word + reduction_index % elements_per_word
