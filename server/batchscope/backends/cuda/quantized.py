"""The Triton counterpart of `backends.quantization`, for 8-bit and 4-bit values."""

from typing import TypeAlias

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from batchscope.backends import quantization
from batchscope.model_config import formats

Tensor: TypeAlias = tl.tensor  # noqa: UP040 (Triton evaluates annotations)
HADAMARD_SIZE = tl.constexpr(formats.HADAMARD_SIZE)
BUTTERFLY_STAGE_COUNT = tl.constexpr(formats.HADAMARD_SIZE.bit_length() - 1)
HADAMARD_SCALE = tl.constexpr(formats.HADAMARD_SIZE**-0.5)
MIN_SCALE = tl.constexpr(quantization.MIN_SCALE)
BFLOAT16_RESCALE = tl.constexpr(2.0**32)  # keeps `dequantize`'s factors within bfloat16's range
# Masks four bytes and zero-extends each to 16 bits. The compiler's code takes three times as long.
UNPACK_BYTES_PTX = tl.constexpr(
    "and.b32 $1, $2, $3; prmt.b32 $0, $1, 0, 0x4140; prmt.b32 $1, $1, 0, 0x4342;"
)
# Adding this to a float32 rounds it to an integer, which is then in the low bits of the sum.
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)


def pack_quantized(quantized_values: torch.Tensor, format: formats.NumberFormat) -> torch.Tensor:
    """Converts rows of int8 values to the kernels' layout: unsigned bytes with a zero point. With
    4 bits, an even group is in the low nibbles, and the next group is in the high nibbles."""
    if format != formats.INT4:
        return quantized_values.view(torch.uint8) ^ 128
    padded = F.pad(quantized_values + 8, (0, quantized_values.shape[1] % (2 * format.group_size)))
    group_pairs = padded.view(torch.uint8).unflatten(1, (-1, 2, format.group_size))
    even_groups, odd_groups = group_pairs.unbind(2)
    return (even_groups | odd_groups << 4).flatten(1)


@triton.jit
def dequantize(
    packed: Tensor, scales: Tensor, BIT_MASK: tl.constexpr, DTYPE: tl.constexpr
) -> Tensor:
    """Returns the values in the BIT_MASK bits of each byte of `packed`, times `scales`. If DTYPE is
    bfloat16, the result is also divided by BFLOAT16_RESCALE. Otherwise the result is float32,
    because a scale alone may not fit in float16.

    An SM converts only 16 integers per cycle, and memory delivers values faster than that. But a
    byte reinterpreted as a bfloat16 is a subnormal: the byte times 2 ** -133. So one fused
    multiply-add converts and scales two values at a time, with a single rounding."""
    LOWEST_BIT: tl.constexpr = BIT_MASK & -BIT_MASK
    ZERO_POINT: tl.constexpr = (BIT_MASK // LOWEST_BIT + 1) // 2
    if DTYPE.is_bf16():
        bit_masks = tl.full(packed.shape, BIT_MASK, tl.uint8)
        subnormals = tl.inline_asm_elementwise(
            UNPACK_BYTES_PTX, "=r,=r,r,r", [packed, bit_masks], tl.bfloat16, is_pure=True, pack=4
        )
        multipliers = scales * (2.0**133 / LOWEST_BIT / BFLOAT16_RESCALE)
        addends = scales * (-ZERO_POINT / BFLOAT16_RESCALE)
        weights = tl.fma(subnormals, multipliers, addends)
    else:
        signed_values = (packed & BIT_MASK).to(tl.float32) / LOWEST_BIT - ZERO_POINT
        weights = signed_values * scales.to(tl.float32)
    return weights


@triton.jit
def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 values, and a bfloat16 scale for each row of `x`."""
    float32_scales = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, MIN_SCALE)
    float32_bits = float32_scales.to(tl.int32, bitcast=True)
    # Rounds to nearest even with integer ops, because a T4 has no bfloat16.
    bfloat16_bits = (float32_bits + 0x7FFF + (float32_bits >> 16 & 1)) >> 16
    # int8 has no NaN. The scale becomes NaN instead, so that the request fails as with 16 bits.
    is_finite = tl.sum(x * 0, 1, keep_dims=True) == 0
    bfloat16_bits = tl.where(is_finite, bfloat16_bits, 0x7FC0)
    scales = bfloat16_bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    clamped = tl.minimum(tl.maximum(x * (1 / scales.to(tl.float32)), -127.0), 127.0)
    return (clamped + ROUNDING_BIAS).to(tl.int32, bitcast=True).to(tl.int8), scales


@triton.jit
def apply_hadamard(x: Tensor) -> Tensor:
    """Applies the Hadamard transform to each HADAMARD_SIZE elements of a row."""
    signs = (1 - 2 * tl.arange(0, 2))[None, :, None].to(tl.float32)
    for stage in tl.static_range(BUTTERFLY_STAGE_COUNT):
        pairs = tl.reshape(x, (x.shape[0] * x.shape[1] // (2 << stage), 2, 1 << stage))
        sums = tl.sum(pairs, 1)[:, None, :]
        differences = tl.sum(pairs * signs, 1)[:, None, :]
        x = tl.reshape(tl.where(signs > 0, sums, differences), x.shape)
    return x * HADAMARD_SCALE
