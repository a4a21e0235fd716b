"""Integer matmuls: quantizing the inputs, and scaling the accumulators after each group.

A quantized panel is a sequence of groups: PANEL_WIDTH bfloat16 scales, then the group's words. A
quantized input row is also a sequence of groups: one int8 per element, then a trailer with the
float32 scale and the int32 that cancels the weights' zero point. Integer sums are exact, and groups
are added in order.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from batchscope.backends.cpu.dot import (
    ACCUMULATE_INT4_IN_INT16,
    LIMIT_INPUT_PAIR_SUMS,
    ZERO_POINT_BY_BITS,
    emit_add_int16_pairs,
)
from batchscope.backends.cpu.tile import (
    PANEL_ROW_BYTES,
    PANEL_WIDTH,
    TILE_HEIGHT,
    TILE_TYPE,
    PrefetchStreams,
    Tile,
    accumulate_tile,
)
from batchscope.backends.cpu.vector import (
    BF16,
    F32,
    FLOAT,
    FLOAT_VECTOR,
    I8,
    I32,
    I32_VECTOR,
    I64,
    INT32,
    LANE_COUNT,
    VECTOR_TYPE,
    Pointer,
    Vector,
    define_intrinsic,
    emit_broadcast,
    emit_call,
    emit_fma,
    emit_load,
    emit_store,
    fma,
    get_address,
    get_element_bits,
    get_elements_per_word,
    is_quantized_pointer,
    jit_inline,
    load_vector,
    make_pointer,
    prefetch,
    reduce_sum,
    round_to_bfloat16,
    splat,
    store_vector,
)
from batchscope.backends.quantization import MIN_SCALE
from batchscope.model_config.formats import HADAMARD_SIZE

SCALES_BYTES = 2 * PANEL_WIDTH  # before each group of a panel
TRAILER_BYTES = 8  # after each group of an input row
# The two 32-bit words of a trailer.
_SCALE_WORD = 0
_CORRECTION_WORD = 1
# Adding this to a float32 leaves its nearest integer in the low bits.
_ROUNDING_CONSTANT = 1.5 * 2**23


@define_intrinsic(types.int64, None)
def get_zero_point(builder: ir.IRBuilder, storage_type: ir.Value) -> ir.Value:
    return I64(ZERO_POINT_BY_BITS[storage_type.type.pointee.width])


@jit_inline
def get_scales_bytes(panel: Pointer) -> int:
    """Return the bytes of scales before each group of `panel`. A float panel has none."""
    return SCALES_BYTES if is_quantized_pointer(panel) else 0


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE)
def _apply_hadamard_to_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The butterfly stages whose distance is less than LANE_COUNT, without normalization."""
    for stage in range(LANE_COUNT.bit_length() - 1):
        distance = 1 << stage
        partner_lanes = I32_VECTOR([lane ^ distance for lane in range(LANE_COUNT)])
        signs = FLOAT_VECTOR([-1.0 if lane & distance else 1.0 for lane in range(LANE_COUNT)])
        partners = builder.shuffle_vector(value, value, partner_lanes)
        value = emit_fma(builder, value, signs, partners)
    return value


@jit_inline
def apply_hadamard_in_place(values: Pointer, length: int) -> None:
    """`quantization.apply_hadamard` on `values[:length]`, in whole blocks of HADAMARD_SIZE."""
    for block_start in range(0, length, HADAMARD_SIZE):
        _apply_hadamard_to_block(values + block_start)


@jit_inline
def _apply_hadamard_to_block(values: Pointer) -> None:
    for offset in range(0, HADAMARD_SIZE, LANE_COUNT):
        normalized = load_vector(values + offset) * HADAMARD_SIZE**-0.5
        store_vector(values + offset, _apply_hadamard_to_lanes(normalized))
    for distance in (8, 16, 32):
        for offset in range(0, HADAMARD_SIZE, LANE_COUNT):
            if distance >= LANE_COUNT and not offset & distance:
                low = load_vector(values + offset)
                high = load_vector(values + offset + distance)
                store_vector(values + offset, low + high)
                store_vector(values + offset + distance, low - high)


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE, VECTOR_TYPE)
def _update_absmax(builder: ir.IRBuilder, absmax: ir.Value, value: ir.Value) -> ir.Value:
    """Return max(absmax, abs(value)), compared as integers so that a NaN propagates."""
    magnitude_bits = builder.and_(builder.bitcast(value, I32_VECTOR), I32_VECTOR(0x7FFFFFFF))
    absmax_bits = builder.bitcast(absmax, I32_VECTOR)
    function_name = f"llvm.smax.v{LANE_COUNT}i32"
    max_bits = emit_call(builder, function_name, I32_VECTOR, absmax_bits, magnitude_bits)
    return builder.bitcast(max_bits, FLOAT_VECTOR)


@define_intrinsic(types.float32, VECTOR_TYPE)
def _reduce_absmax(builder: ir.IRBuilder, absmax: ir.Value) -> ir.Value:
    function_name = f"llvm.vector.reduce.smax.v{LANE_COUNT}i32"
    max_bits = emit_call(builder, function_name, I32, builder.bitcast(absmax, I32_VECTOR))
    return builder.bitcast(max_bits, FLOAT)


@define_intrinsic(types.void, None, VECTOR_TYPE)
def _store_low_bytes(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    low_bytes = builder.trunc(builder.bitcast(value, I32_VECTOR), ir.VectorType(I8, LANE_COUNT))
    emit_store(builder, pointer, low_bytes)


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE)
def _swap_adjacent_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    partner_lanes = I32_VECTOR([lane ^ 1 for lane in range(LANE_COUNT)])
    return builder.shuffle_vector(value, value, partner_lanes)


@jit_inline
def compute_absmax(values: Pointer, length: int, include_pair_sums: bool) -> float:
    """Return the largest magnitude in `values[:length]`. With `include_pair_sums`, the sum of each
    aligned pair of values also counts."""
    absmax = splat(0.0)
    for offset in range(0, length, LANE_COUNT):
        value = load_vector(values + offset)
        absmax = _update_absmax(absmax, value)
        if include_pair_sums:
            absmax = _update_absmax(absmax, value + _swap_adjacent_lanes(value))
    return _reduce_absmax(absmax)


@jit_inline
def compute_scale(absmax: float) -> float:
    """Return the int8 scale for a group, as in `quantization.quantize`."""
    return round_to_bfloat16(absmax / np.float32(127) + np.float32(MIN_SCALE))


@jit_inline
def store_quantized(
    values: Pointer, length: int, inverse_scale: float, zero_point: int, out: Pointer
) -> float:
    """Store round(values * inverse_scale) + zero_point in `out` as bytes.

    Return the sum of the rounded values, without `zero_point`.
    """
    quantized_sums = splat(-0.0)
    rounding_offset = _ROUNDING_CONSTANT + zero_point
    for offset in range(0, length, LANE_COUNT):
        shifted = fma(load_vector(values + offset), inverse_scale, rounding_offset)
        _store_low_bytes(out + offset, shifted)
        quantized_sums = quantized_sums + (shifted - rounding_offset)
    return reduce_sum(quantized_sums)


@jit_inline
def quantize_inputs(values: Pointer, group_size: int, group_count: int, out: Pointer) -> None:
    """Write `values` to `out` as a quantized input row. `out` has the weights' element type.

    Within a group, each of the three passes depends on the previous one. With a separate loop for
    each pass, the processor can overlap the work of different groups.
    """
    trailers = make_pointer(get_address(out + group_size), F32)
    trailer_stride = (group_size + TRAILER_BYTES) // 4
    include_pair_sums = LIMIT_INPUT_PAIR_SUMS and get_elements_per_word(out) == 4
    has_int16_accumulators = ACCUMULATE_INT4_IN_INT16 and get_elements_per_word(out) == 8
    correction_mask = 0xFFFF if has_int16_accumulators else -1
    # Between the passes, a trailer holds the absmax, and then the scale and its inverse.
    for group in range(group_count):
        absmax = compute_absmax(values + group * group_size, group_size, include_pair_sums)
        trailers[group * trailer_stride] = absmax
    for offset in range(0, group_count * trailer_stride, trailer_stride):
        trailers[offset] = compute_scale(trailers[offset])
        trailers[offset + 1] = np.float32(1) / trailers[offset]
    for group in range(group_count):
        trailer = trailers + group * trailer_stride
        group_out = out + group * (group_size + TRAILER_BYTES)
        group_values = values + group * group_size
        quantized_sum = store_quantized(
            group_values, group_size, inverse_scale=trailer[1], zero_point=0, out=group_out
        )
        correction = np.int32(quantized_sum) * -get_zero_point(out) & correction_mask
        make_pointer(get_address(trailer), INT32)[_CORRECTION_WORD] = correction


def _emit_broadcast_trailer_word(
    builder: ir.IRBuilder, trailers: ir.Value, x_stride: ir.Value, word_index: int
) -> list[ir.Value]:
    """Return a tile's vectors, each filled with word `word_index` of its row's trailer."""
    vectors = []
    for row in range(TILE_HEIGHT):
        offset = builder.add(builder.mul(x_stride, I64(row)), I64(4 * word_index))
        word = emit_load(builder, builder.gep(trailers, [offset]), FLOAT)
        vectors += [emit_broadcast(builder, word)] * 2
    return vectors


@define_intrinsic(TILE_TYPE, None, types.int64)
def _load_zero_point_corrections(
    builder: ir.IRBuilder, trailers: ir.Value, x_stride: ir.Value
) -> ir.Value:
    """Return the initial integer accumulators of a group."""
    corrections = _emit_broadcast_trailer_word(builder, trailers, x_stride, _CORRECTION_WORD)
    return cgutils.pack_array(builder, corrections)


@define_intrinsic(TILE_TYPE, TILE_TYPE, None)
def _widen_to_int32(
    builder: ir.IRBuilder, integer_tile: ir.Value, storage_type: ir.Value
) -> ir.Value:
    """Add the two int16 halves of each lane, if `storage_type` is accumulated in int16."""
    if not (ACCUMULATE_INT4_IN_INT16 and get_element_bits(storage_type) == 4):
        return integer_tile
    accumulators = []
    for accumulator in cgutils.unpack_tuple(builder, integer_tile):
        int32_sums = emit_add_int16_pairs(builder, builder.bitcast(accumulator, I32_VECTOR))
        accumulators.append(builder.bitcast(int32_sums, FLOAT_VECTOR))
    return cgutils.pack_array(builder, accumulators)


@define_intrinsic(TILE_TYPE, TILE_TYPE, TILE_TYPE, None, types.int64, VECTOR_TYPE, VECTOR_TYPE)
def _add_dequantized_tile(
    builder: ir.IRBuilder,
    tile: ir.Value,
    integer_tile: ir.Value,
    trailers: ir.Value,
    x_stride: ir.Value,
    left_scales: ir.Value,
    right_scales: ir.Value,
) -> ir.Value:
    """Return tile + integer_tile * the column scales * the row scales in `trailers`."""
    accumulators = cgutils.unpack_tuple(builder, tile)
    row_scales = _emit_broadcast_trailer_word(builder, trailers, x_stride, _SCALE_WORD)
    for index, integer_sums in enumerate(cgutils.unpack_tuple(builder, integer_tile)):
        value = builder.sitofp(builder.bitcast(integer_sums, I32_VECTOR), FLOAT_VECTOR)
        value = builder.fmul(value, right_scales if index % 2 else left_scales)
        accumulators[index] = emit_fma(builder, value, row_scales[index], accumulators[index])
    return cgutils.pack_array(builder, accumulators)


@jit_inline
def accumulate_group(
    tile: Tile,
    x: Pointer,
    x_stride: int,
    weights: Pointer,
    depth: int,
    column_scales: tuple[Vector, Vector],
    prefetch_streams: PrefetchStreams,
) -> Tile:
    """Return `tile + x @ weights` for one quantization group of `depth` words."""
    trailers = x + depth * get_elements_per_word(weights)
    corrections = _load_zero_point_corrections(trailers, x_stride)
    integer_tile = accumulate_tile(corrections, x, x_stride, weights, depth, prefetch_streams)
    int32_tile = _widen_to_int32(integer_tile, weights)
    left_scales, right_scales = column_scales
    return _add_dequantized_tile(tile, int32_tile, trailers, x_stride, left_scales, right_scales)


@jit_inline
def accumulate_groups(
    tile: Tile,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    depth: int,
    group_count: int,
    prefetch_streams: PrefetchStreams,
) -> Tile:
    """Return `tile + x @ panel` for a quantized panel with `depth` words in each group."""
    first_address, first_stride, second_address, second_stride = prefetch_streams
    for _ in range(group_count):
        # A group's scales take half the bytes of a panel row, so the streams advance half a stride.
        prefetch(first_address)
        first_address += first_stride // 2
        second_address += second_stride // 2
        scales = make_pointer(get_address(panel), BF16)
        weights = panel + SCALES_BYTES
        column_scales = (load_vector(scales), load_vector(scales + LANE_COUNT))
        group_streams = PrefetchStreams(first_address, first_stride, second_address, second_stride)
        tile = accumulate_group(tile, x, x_stride, weights, depth, column_scales, group_streams)
        first_address += depth * first_stride
        second_address += depth * second_stride
        x = x + depth * get_elements_per_word(panel) + TRAILER_BYTES
        panel = panel + SCALES_BYTES + depth * PANEL_ROW_BYTES
    return tile
