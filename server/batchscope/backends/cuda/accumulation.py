"""The K loop of one matmul tile, for floating-point and for quantized weights.

`x_ptrs` and `weight_ptrs` point at the start of each of the tile's rows. Every accumulator sums
from the first input feature to the last, so a row's bits depend on neither the other rows nor the
tile size.
"""

import triton
import triton.language as tl

from batchscope.backends.cuda.quantized import BFLOAT16_RESCALE, Tensor, dequantize


@triton.jit
def load_columns(
    row_ptrs: Tensor, columns: Tensor, COLUMN_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> Tensor:
    """Loads `columns` of each row, with zeros from COLUMN_COUNT on. `columns` must lie within one
    aligned block of BLOCK_SIZE."""
    columns = columns[None, :]
    if COLUMN_COUNT % BLOCK_SIZE == 0:
        values = tl.load(row_ptrs + columns)
    else:
        values = tl.load(row_ptrs + columns, mask=columns < COLUMN_COUNT, other=0)
    return values


@triton.jit
def accumulate_float_tile(
    x_ptrs: Tensor,
    row_mask: Tensor,
    weight_ptrs: Tensor,
    IN_FEATURES: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Tensor:
    k_offsets = tl.arange(0, BLOCK_K)
    x_tile_ptrs = x_ptrs[:, None] + k_offsets[None, :]
    weight_tile_ptrs = weight_ptrs[None, :] + k_offsets[:, None]
    accumulator = tl.zeros((x_ptrs.shape[0], weight_ptrs.shape[0]), tl.float32)
    for k_start in range(0, IN_FEATURES, BLOCK_K):
        if IN_FEATURES % BLOCK_K == 0:
            x = tl.load(x_tile_ptrs, mask=row_mask, other=0.0)
            weights = tl.load(weight_tile_ptrs)
        else:
            k_mask = k_offsets < IN_FEATURES - k_start
            x = tl.load(x_tile_ptrs, mask=row_mask & k_mask[None, :], other=0.0)
            weights = tl.load(weight_tile_ptrs, mask=k_mask[:, None], other=0.0)
        accumulator = tl.dot(x, weights, accumulator, input_precision="ieee")
        x_tile_ptrs += BLOCK_K
        weight_tile_ptrs += BLOCK_K
    return accumulator


@triton.jit
def wait_for_dot(accumulator: Tensor) -> Tensor:
    """Emits no instruction, but counts as a use of `accumulator`, so Triton waits for its dot.

    On Hopper, a `wgmma` reads dequantized weights from registers while later instructions run. If
    it is left in flight across loop iterations, ptxas before 13.3 (Triton before 3.9) overwrites
    those registers too early, and the result is wrong."""
    return tl.inline_asm_elementwise("", "=f,0", [accumulator], tl.float32, is_pure=True, pack=1)


@triton.jit
def accumulate_quantized_dot(
    accumulator: Tensor,
    x_ptrs: Tensor,
    row_mask: Tensor,
    k_offsets: Tensor,
    packed_weights: Tensor,
    scales: Tensor,
    input_scales_ptr: Tensor,
    BIT_MASK: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    FEATURES_PER_STEP: tl.constexpr,
) -> Tensor:
    """Returns `accumulator` plus the dot of the input features at `k_offsets` with the weights in
    the BIT_MASK bits of `packed_weights`."""
    if IN_FEATURES % FEATURES_PER_STEP == 0:
        x_mask = row_mask
    else:
        x_mask = row_mask & (k_offsets < IN_FEATURES)[None, :]
    x = tl.load(x_ptrs[:, None] + k_offsets[None, :], mask=x_mask, other=0.0)
    GROUP_COUNT: tl.constexpr = scales.shape[1]
    groups = tl.reshape(
        packed_weights,
        (packed_weights.shape[0], GROUP_COUNT, packed_weights.shape[1] // GROUP_COUNT),
    )
    weights = dequantize(groups, scales[:, :, None], BIT_MASK, x.dtype)
    weights = tl.reshape(weights, packed_weights.shape)
    if input_scales_ptr is not None:
        input_scales = load_columns(input_scales_ptr, k_offsets, IN_FEATURES, FEATURES_PER_STEP)
        weights *= input_scales.to(weights.dtype)
    accumulator = tl.dot(weights.to(x.dtype), tl.trans(x), accumulator, input_precision="ieee")
    return wait_for_dot(accumulator)


@triton.jit
def accumulate_quantized_tile(
    x_ptrs: Tensor,
    row_mask: Tensor,
    weight_ptrs: Tensor,
    scale_ptrs: Tensor,
    input_scales_ptr: Tensor,
    IN_FEATURES: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    BLOCK_K: tl.constexpr,  # bytes of a weight row in each step
) -> Tensor:
    """The weights are the left operand, which a tensor core can read from registers, so the tile is
    transposed until it is complete. With 4 bits, even and odd groups have separate accumulators:
    in a single one, the summation order would depend on BLOCK_K."""
    GROUP_COUNT: tl.constexpr = (IN_FEATURES + GROUP_SIZE - 1) // GROUP_SIZE
    GROUPS_PER_STEP: tl.constexpr = (BLOCK_K + GROUP_SIZE - 1) // GROUP_SIZE * 8 // WEIGHT_BITS
    STEPS_PER_GROUP: tl.constexpr = (GROUP_SIZE + BLOCK_K - 1) // BLOCK_K
    FEATURES_PER_STEP: tl.constexpr = GROUPS_PER_STEP * GROUP_SIZE
    accumulator = tl.zeros((weight_ptrs.shape[0], x_ptrs.shape[0]), tl.float32)
    odd_accumulator = accumulator
    for step in range((ROW_BYTES + BLOCK_K - 1) // BLOCK_K):
        byte_offsets = step * BLOCK_K + tl.arange(0, BLOCK_K)
        packed_weights = load_columns(weight_ptrs[:, None], byte_offsets, ROW_BYTES, BLOCK_K)
        # In this form the compiler can prove that the addresses are aligned.
        group_indices = step // STEPS_PER_GROUP * GROUPS_PER_STEP + tl.arange(0, GROUPS_PER_STEP)
        scales = load_columns(scale_ptrs[:, None], group_indices, GROUP_COUNT, GROUPS_PER_STEP)
        if WEIGHT_BITS == 8:
            accumulator = accumulate_quantized_dot(
                accumulator,
                x_ptrs,
                row_mask,
                byte_offsets,
                packed_weights,
                scales,
                input_scales_ptr=None,
                BIT_MASK=0xFF,
                IN_FEATURES=IN_FEATURES,
                FEATURES_PER_STEP=FEATURES_PER_STEP,
            )
        else:
            scale_pairs = tl.reshape(scales, (scales.shape[0], GROUPS_PER_STEP // 2, 2))
            even_scales, odd_scales = tl.split(scale_pairs)
            k_offsets = byte_offsets // GROUP_SIZE * 2 * GROUP_SIZE + byte_offsets % GROUP_SIZE
            accumulator = accumulate_quantized_dot(
                accumulator,
                x_ptrs,
                row_mask,
                k_offsets,
                packed_weights,
                even_scales,
                input_scales_ptr,
                BIT_MASK=0x0F,
                IN_FEATURES=IN_FEATURES,
                FEATURES_PER_STEP=FEATURES_PER_STEP,
            )
            odd_accumulator = accumulate_quantized_dot(
                odd_accumulator,
                x_ptrs,
                row_mask,
                k_offsets + GROUP_SIZE,
                packed_weights,
                odd_scales,
                input_scales_ptr,
                BIT_MASK=0xF0,
                IN_FEATURES=IN_FEATURES,
                FEATURES_PER_STEP=FEATURES_PER_STEP,
            )
    if WEIGHT_BITS != 8:
        accumulator += odd_accumulator
    tile = tl.trans(accumulator)
    return tile * BFLOAT16_RESCALE if x_ptrs.dtype.element_ty.is_bf16() else tile
