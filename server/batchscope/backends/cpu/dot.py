"""The multiply-accumulate step of every matmul, for each number format and instruction set.

Each emitter computes `accumulator + dot(weights, x)` per lane. A lane of `weights` or `x` is a
32-bit word that holds one element or several.
"""

from collections.abc import Callable

from llvmlite import ir

from batchscope.backends.cpu.vector import (
    CPU_FEATURES,
    FLOAT_VECTOR,
    HAS_NATIVE_BFLOAT16,
    I8,
    I16,
    I32,
    I32_VECTOR,
    LANE_COUNT,
    BFloatType,
    emit_call,
    emit_fma,
)

NIBBLE = ir.IntType(4)
I16_VECTOR = ir.VectorType(I16, 2 * LANE_COUNT)
AVX2_I16_VECTOR = ir.VectorType(I16, 16)
AVX2_LANE_COUNT = 8
NEON_LANE_COUNT = 4


def _make_shuffle_mask(lane_indices: range) -> ir.Value:
    return ir.VectorType(I32, len(lane_indices))(list(lane_indices))


def _emit_extract_lanes(builder: ir.IRBuilder, vector: ir.Value, lane_indices: range) -> ir.Value:
    return builder.shuffle_vector(vector, vector, _make_shuffle_mask(lane_indices))


def _emit_per_subvector(
    builder: ir.IRBuilder, native_lane_count: int, emit: Callable[..., ir.Value], *vectors: ir.Value
) -> ir.Value:
    """Apply `emit`, an instruction of `native_lane_count` lanes, to `vectors` that may be wider."""
    lane_count = vectors[0].type.count
    if lane_count == native_lane_count:
        return emit(*vectors)
    results = []
    for lane_indices in (range(lane_count // 2), range(lane_count // 2, lane_count)):
        halves = [_emit_extract_lanes(builder, vector, lane_indices) for vector in vectors]
        results.append(_emit_per_subvector(builder, native_lane_count, emit, *halves))
    return builder.shuffle_vector(*results, _make_shuffle_mask(range(lane_count)))


def _emit_bitcast_to_bytes(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    return builder.bitcast(words, ir.VectorType(I8, 4 * words.type.count))


def emit_vnni_dot(
    builder: ir.IRBuilder, accumulator: ir.Value, weights: ir.Value, x: ir.Value
) -> ir.Value:
    """uint8 `weights` and int8 `x`, with vpdpbusd."""
    function_name = f"llvm.x86.avx512.vpdpbusd.{32 * LANE_COUNT}"
    return emit_call(builder, function_name, I32_VECTOR, accumulator, weights, x)


def _emit_int16_pair_sums(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value) -> ir.Value:
    """Return words in which each int16 half is the sum of two adjacent byte products."""

    def emit_pmaddubsw(weights: ir.Value, x: ir.Value) -> ir.Value:
        weight_bytes = _emit_bitcast_to_bytes(builder, weights)
        x_bytes = _emit_bitcast_to_bytes(builder, x)
        pair_sums = emit_call(
            builder, "llvm.x86.avx2.pmadd.ub.sw", AVX2_I16_VECTOR, weight_bytes, x_bytes
        )
        return builder.bitcast(pair_sums, weights.type)

    return _emit_per_subvector(builder, AVX2_LANE_COUNT, emit_pmaddubsw, weights, x)


def emit_add_int16_pairs(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    """Return the int32 sum of the two int16 halves of each of `words`."""

    def emit_pmaddwd(words: ir.Value) -> ir.Value:
        halves = builder.bitcast(words, AVX2_I16_VECTOR)
        return emit_call(builder, "llvm.x86.avx2.pmadd.wd", words.type, halves, AVX2_I16_VECTOR(1))

    return _emit_per_subvector(builder, AVX2_LANE_COUNT, emit_pmaddwd, words)


def emit_avx2_dot(
    builder: ir.IRBuilder, accumulator: ir.Value, weights: ir.Value, x: ir.Value
) -> ir.Value:
    """uint8 `weights` and int8 `x`. See LIMIT_INPUT_PAIR_SUMS for the valid range of `x`."""
    pair_sums = _emit_int16_pair_sums(builder, weights, x)
    return builder.add(accumulator, emit_add_int16_pairs(builder, pair_sums))


def emit_avx2_int16_dot(
    builder: ir.IRBuilder, accumulator: ir.Value, weights: ir.Value, x: ir.Value
) -> ir.Value:
    """Like `emit_avx2_dot`, but each lane of `accumulator` holds two int16 partial sums."""
    pair_sums = _emit_int16_pair_sums(builder, weights, x)
    int16_sums = builder.add(
        builder.bitcast(accumulator, I16_VECTOR), builder.bitcast(pair_sums, I16_VECTOR)
    )
    return builder.bitcast(int16_sums, I32_VECTOR)


def emit_neon_dot(
    builder: ir.IRBuilder, accumulator: ir.Value, weights: ir.Value, x: ir.Value
) -> ir.Value:
    """int8 `weights` and int8 `x`, with Arm's sdot."""

    def emit_sdot(accumulator: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        weight_bytes = _emit_bitcast_to_bytes(builder, weights)
        x_bytes = _emit_bitcast_to_bytes(builder, x)
        function_name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return emit_call(
            builder, function_name, accumulator.type, accumulator, weight_bytes, x_bytes
        )

    return _emit_per_subvector(builder, NEON_LANE_COUNT, emit_sdot, accumulator, weights, x)


def emit_portable_dot(
    builder: ir.IRBuilder, accumulator: ir.Value, weights: ir.Value, x: ir.Value
) -> ir.Value:
    """int8 `weights` and int8 `x`, without any dot product instruction."""

    def emit_sign_extend(words: ir.Value, shift: int) -> ir.Value:
        """Widen the even bytes (`shift` 8) or the odd bytes (`shift` 0) to int16."""
        shifted = builder.shl(builder.bitcast(words, I16_VECTOR), I16_VECTOR(shift))
        return builder.ashr(shifted, I16_VECTOR(8))

    even_products = builder.mul(emit_sign_extend(weights, 8), emit_sign_extend(x, 8))
    odd_products = builder.mul(emit_sign_extend(weights, 0), emit_sign_extend(x, 0))
    pair_sums = builder.bitcast(builder.add(even_products, odd_products), I32_VECTOR)
    for upper_half in (builder.shl(pair_sums, I32_VECTOR(16)), pair_sums):
        accumulator = builder.add(accumulator, builder.ashr(upper_half, I32_VECTOR(16)))
    return accumulator


_VNNI_FEATURE = "+avx512vnni" if LANE_COUNT == 16 else "+avxvnni"
# CPU feature -> (display name, emitter), in order of preference.
INTEGER_DOT_BY_FEATURE = {
    _VNNI_FEATURE: ("VNNI", emit_vnni_dot),
    "+avx2": ("AVX2's", emit_avx2_dot),
    "+dotprod": ("Arm's", emit_neon_dot),
}


def _select_integer_dot() -> tuple[str, Callable[..., ir.Value]]:
    for feature, (name, emit) in INTEGER_DOT_BY_FEATURE.items():
        if feature in CPU_FEATURES:
            return name, emit
    return "", emit_portable_dot


INTEGER_DOT_NAME, _emit_integer_dot = _select_integer_dot()
# The offset added to stored integers, by bit width. The x86 instructions take unsigned weights, and
# int4 weights are unsigned on every processor.
ZERO_POINT_BY_BITS = {8: 128 if _emit_integer_dot in (emit_vnni_dot, emit_avx2_dot) else 0, 4: 8}
# AVX2 adds two adjacent products in 16 bits. With weights of up to 255, the sum of the two inputs
# may be at most 128 in magnitude. Quantizing the inputs to that range is a quarter faster than
# transferring the weights' signs to the inputs.
LIMIT_INPUT_PAIR_SUMS = _emit_integer_dot is emit_avx2_dot
# The sum of a whole int4 group fits in those 16 bits, which saves every second multiplication:
# `emit_dot` leaves a partial sum in each half of a word, for `emit_add_int16_pairs`.
ACCUMULATE_INT4_IN_INT16 = _emit_integer_dot is emit_avx2_dot


def emit_unpack_weights(
    builder: ir.IRBuilder, element_type: ir.Type, packed_weights: ir.Value
) -> list[ir.Value]:
    """Split `packed_weights`, words of `element_type`, into the vectors that `emit_dot` takes.

    Each returned vector is multiplied by one word of the inputs.
    """
    if element_type == NIBBLE:
        high_nibbles = builder.lshr(packed_weights, I32_VECTOR(4))
        nibble_mask = I32_VECTOR(0x0F0F0F0F)
        return [builder.and_(packed_weights, nibble_mask), builder.and_(high_nibbles, nibble_mask)]
    if element_type == I16 and not HAS_NATIVE_BFLOAT16:
        return [
            builder.shl(packed_weights, I32_VECTOR(16)),
            builder.and_(packed_weights, I32_VECTOR(-1 << 16)),
        ]
    return [packed_weights]


def emit_dot(
    builder: ir.IRBuilder,
    element_type: ir.Type,
    accumulator: ir.Value,
    weights: ir.Value,
    x: ir.Value,
) -> ir.Value:
    """Return `accumulator + dot(weights, x)` for weights that are stored as `element_type`.

    `accumulator` always has the type FLOAT_VECTOR. For integer weights, its bits hold int32 sums.
    """
    if element_type in (I8, NIBBLE):
        integer_sums = builder.bitcast(accumulator, I32_VECTOR)
        if element_type == NIBBLE and ACCUMULATE_INT4_IN_INT16:
            integer_sums = emit_avx2_int16_dot(builder, integer_sums, weights, x)
        else:
            integer_sums = _emit_integer_dot(builder, integer_sums, weights, x)
        return builder.bitcast(integer_sums, FLOAT_VECTOR)
    if element_type == I16 and HAS_NATIVE_BFLOAT16:
        bfloat16_vector = ir.VectorType(BFloatType(), 2 * LANE_COUNT)
        weight_pairs = builder.bitcast(weights, bfloat16_vector)
        x_pairs = builder.bitcast(x, bfloat16_vector)
        function_name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return emit_call(builder, function_name, FLOAT_VECTOR, accumulator, weight_pairs, x_pairs)
    float_weights = builder.bitcast(weights, FLOAT_VECTOR)
    float_x = builder.bitcast(x, FLOAT_VECTOR)
    return emit_fma(builder, float_weights, float_x, accumulator)
