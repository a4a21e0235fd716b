"""The candidate matmul kernels, in Triton and from cuBLASLt. `tuning` selects among them."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton import cdiv

from batchscope.backends.base import LinearWeights
from batchscope.backends.cuda.accumulation import accumulate_float_tile, accumulate_quantized_tile
from batchscope.backends.cuda.device import GpuProperties
from batchscope.backends.cuda.quantized import Tensor
from batchscope.backends.cuda.rowwise import apply_silu_gate, silu_and_mul_kernel
from batchscope.model_config.formats import NumberFormat

GROUP_SIZE_M = tl.constexpr(8)  # row tiles that run concurrently, and share weights in the L2 cache
SILU_BLOCK_SIZE = 1024


@triton.jit
def multiply_tile(
    x_ptrs: Tensor,
    out_ptrs: Tensor,
    row_mask: Tensor,
    first_column: Tensor,
    output_size: Tensor,
    weight_ptr: Tensor,
    bias_ptr: Tensor,
    scales_ptr: Tensor,
    input_scales_ptr: Tensor,
    IN_FEATURES: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes one output tile, from `first_column` on. `x_ptrs` and `out_ptrs` point at the start
    of each row, and only the rows in `row_mask` are read and written.

    A weight row has WEIGHT_STRIDE elements, which are packed quantized values if `scales_ptr` is
    given. With GATED, the weight has the gate's rows and then the up projection's. The tile
    interleaves the two, and writes silu(gate) * up.
    """
    ROWS_PER_OUTPUT: tl.constexpr = 2 if GATED else 1
    OUTPUT_BLOCK_N: tl.constexpr = BLOCK_N // ROWS_PER_OUTPUT
    n_offsets = tl.arange(0, BLOCK_N)
    row_mask = row_mask[:, None]
    weight_rows = (first_column + n_offsets // ROWS_PER_OUTPUT) % output_size
    weight_rows += n_offsets % ROWS_PER_OUTPUT * output_size
    weight_ptrs = weight_ptr + weight_rows.to(tl.int64) * WEIGHT_STRIDE
    if scales_ptr is None:
        accumulator = accumulate_float_tile(x_ptrs, row_mask, weight_ptrs, IN_FEATURES, BLOCK_K)
    else:
        scale_ptrs = scales_ptr + weight_rows.to(tl.int64) * tl.cdiv(IN_FEATURES, GROUP_SIZE)
        accumulator = accumulate_quantized_tile(
            x_ptrs,
            row_mask,
            weight_ptrs,
            scale_ptrs,
            input_scales_ptr,
            IN_FEATURES,
            WEIGHT_BITS,
            GROUP_SIZE,
            ROW_BYTES=WEIGHT_STRIDE,
            BLOCK_K=BLOCK_K,
        )
    if bias_ptr is not None:
        accumulator += tl.load(bias_ptr + weight_rows).to(tl.float32)[None, :]
    # Rounded before the activation, as with cuBLASLt, so that the two can be bit-identical.
    output = accumulator.to(x_ptrs.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.reshape(output, (x_ptrs.shape[0], OUTPUT_BLOCK_N, 2)))
        output = apply_silu_gate(gate, up)
    columns = (first_column + tl.arange(0, OUTPUT_BLOCK_N))[None, :]
    tile_ptrs = out_ptrs[:, None] + columns
    tl.store(tile_ptrs, output, mask=row_mask & (columns < output_size))


@triton.jit(do_not_specialize=["row_count"])
def matmul_kernel(
    x_ptr: Tensor,
    out_ptr: Tensor,
    row_count: Tensor,
    output_size: Tensor,
    weight_ptr: Tensor,
    bias_ptr: Tensor,
    scales_ptr: Tensor,
    input_scales_ptr: Tensor,
    IN_FEATURES: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """out = x @ weight.T + bias, with the programs in grouped order."""
    OUTPUT_BLOCK_N: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    programs_per_group = GROUP_SIZE_M * tl.cdiv(output_size, OUTPUT_BLOCK_N)
    first_pid_m = tl.program_id(0) // programs_per_group * GROUP_SIZE_M
    pid_in_group = tl.program_id(0) % programs_per_group
    group_size_m = tl.minimum(tl.cdiv(row_count, BLOCK_M) - first_pid_m, GROUP_SIZE_M)
    pid_m = first_pid_m + pid_in_group % group_size_m
    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    x_ptrs = x_ptr + rows.to(tl.int64) * IN_FEATURES
    out_ptrs = out_ptr + rows.to(tl.int64) * output_size
    row_mask = rows < row_count
    first_column = pid_in_group // group_size_m * OUTPUT_BLOCK_N
    multiply_tile(
        x_ptrs,
        out_ptrs,
        row_mask,
        first_column,
        output_size,
        weight_ptr,
        bias_ptr,
        scales_ptr,
        input_scales_ptr,
        IN_FEATURES,
        WEIGHT_STRIDE,
        WEIGHT_BITS,
        GROUP_SIZE,
        GATED,
        BLOCK_N,
        BLOCK_K,
    )


def get_output_size(matrix: LinearWeights, gated: bool) -> int:
    """A gated matmul writes one output for each pair of weight rows."""
    return matrix.out_features // 2 if gated else matrix.out_features


@dataclass(frozen=True)
class TritonMatmul:
    """`matmul_kernel` with one tile size and its launch options."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int

    has_fixed_sum_order: ClassVar[bool] = True

    def __call__(
        self, x: torch.Tensor, matrix: LinearWeights, gated: bool, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        row_count = len(x)
        if out is None:
            out = x.new_empty(row_count, get_output_size(matrix, gated))
        program_count = cdiv(row_count, self.block_m) * cdiv(matrix.out_features, self.block_n)
        matmul_kernel[(program_count,)](
            x, out, row_count, bias_ptr=matrix.bias, **self.build_arguments(x, matrix, gated)
        )
        return out

    def compile(
        self, x: torch.Tensor, matrix: LinearWeights, gated: bool, out: torch.Tensor | None = None
    ) -> None:
        """Compiles the kernel that a call with these arguments would launch."""
        out = x if out is None else out
        arguments = self.build_arguments(x, matrix, gated)
        matmul_kernel.warmup(x, out, len(x), grid=(1,), bias_ptr=matrix.bias, **arguments)

    def build_arguments(
        self, x: torch.Tensor, matrix: LinearWeights, gated: bool
    ) -> dict[str, torch.Tensor | int | None]:
        """Returns the keyword arguments shared by the kernels that call `multiply_tile`."""
        return {
            "output_size": get_output_size(matrix, gated),
            "weight_ptr": matrix.weight,
            "scales_ptr": matrix.scales,
            "input_scales_ptr": matrix.input_scales,
            "IN_FEATURES": x.shape[1],
            "WEIGHT_STRIDE": matrix.weight.shape[-1],
            "WEIGHT_BITS": matrix.format.bits,
            "GROUP_SIZE": matrix.format.group_size,
            "GATED": gated,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


@dataclass(frozen=True)
class CublasLtMatmul:
    """cuBLASLt selects its kernel by the row count. With a nonzero `fixed_row_count`, every call is
    padded or split to that many rows, so that cuBLASLt uses a single kernel on any GPU."""

    fixed_row_count: int = 0

    has_fixed_sum_order: ClassVar[bool] = False

    def __call__(
        self, x: torch.Tensor, matrix: LinearWeights, gated: bool, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        row_count = len(x)
        rows_per_call = self.fixed_row_count or row_count
        padding_row_count = -row_count % rows_per_call
        padded = F.pad(x, (0, 0, 0, padding_row_count)) if padding_row_count else x
        chunks = [
            F.linear(chunk, matrix.weight, matrix.bias) for chunk in padded.split(rows_per_call)
        ]
        padded_output = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        output = padded_output[:row_count]
        if gated:
            intermediate_size = matrix.out_features // 2
            gate_up = output
            output = x.new_empty(row_count, intermediate_size)
            silu_and_mul_kernel[row_count, cdiv(intermediate_size, SILU_BLOCK_SIZE)](
                gate_up, output, INTERMEDIATE_SIZE=intermediate_size, BLOCK_SIZE=SILU_BLOCK_SIZE
            )
        return output if out is None else out.copy_(output)


MatmulKernel = TritonMatmul | CublasLtMatmul

# With few rows, a matmul is bound by weight reads. It needs a small block_n, so that every SM has a
# tile, and a large block_k, so that enough loads are in flight. Many rows need large square tiles.
TENSOR_CORE_TILINGS = (
    TritonMatmul(block_m=16, block_n=16, block_k=256, num_warps=2, num_stages=4),
    TritonMatmul(block_m=16, block_n=32, block_k=256, num_warps=4, num_stages=4),
    TritonMatmul(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=4),
    TritonMatmul(block_m=64, block_n=32, block_k=128, num_warps=4, num_stages=4),
    TritonMatmul(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4),
    TritonMatmul(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    TritonMatmul(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=3),
)
# Each warp dequantizes 16 columns or more. On an H100, only tiles with at least 64 columns and 4
# warps use `wgmma`. One tile with the largest block_m has 2 warps, in case `mma` gives other bits.
QUANTIZED_TILINGS = (
    TritonMatmul(block_m=8, block_n=16, block_k=256, num_warps=1, num_stages=5),
    TritonMatmul(block_m=8, block_n=32, block_k=256, num_warps=2, num_stages=5),
    TritonMatmul(block_m=16, block_n=32, block_k=256, num_warps=2, num_stages=4),
    TritonMatmul(block_m=32, block_n=64, block_k=128, num_warps=4, num_stages=4),
    TritonMatmul(block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=3),
    TritonMatmul(block_m=128, block_n=32, block_k=32, num_warps=2, num_stages=4),
    TritonMatmul(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
)
# Without tensor cores an iteration's operands are held in registers, so block_k is small.
SCALAR_TILINGS = (
    TritonMatmul(block_m=4, block_n=32, block_k=64, num_warps=4, num_stages=2),
    TritonMatmul(block_m=16, block_n=32, block_k=32, num_warps=4, num_stages=2),
    TritonMatmul(block_m=64, block_n=64, block_k=16, num_warps=8, num_stages=2),
)


def list_candidate_kernels(
    gpu: GpuProperties, dtype: torch.dtype, format: NumberFormat
) -> list[MatmulKernel]:
    """Returns the tilings that fit in the shared memory of `gpu`, and for floats also cuBLASLt."""

    def fits_in_shared_memory(tiling: TritonMatmul) -> bool:
        features_per_stage = tiling.block_k * max(1, 8 // format.bits)  # 4 bits: two per byte
        input_bytes = tiling.block_m * features_per_stage * dtype.itemsize
        weight_bytes = format.count_bytes(tiling.block_n, features_per_stage)
        return tiling.num_stages * (input_bytes + weight_bytes) <= gpu.shared_memory_bytes

    tensor_core_tilings = QUANTIZED_TILINGS if format.is_quantized else TENSOR_CORE_TILINGS
    tilings = tensor_core_tilings if gpu.has_tensor_cores(dtype) else SCALAR_TILINGS
    kernels: list[MatmulKernel] = [tiling for tiling in tilings if fits_in_shared_memory(tiling)]
    if not format.is_quantized:
        kernels += [
            CublasLtMatmul(),
            CublasLtMatmul(fixed_row_count=64),
            CublasLtMatmul(fixed_row_count=256),
        ]
    return kernels
