"""Dequantizes the FP8 or int8 weights of a checkpoint to floats, one tensor at a time."""

import math
import re
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from batchscope.backends.quantization import CHUNK_ELEMENTS
from batchscope.model_config.quantization_config import (
    BlockShape,
    QuantizationConfig,
    QuantizationScheme,
)
from batchscope.utils.errors import SetupError

if TYPE_CHECKING:
    from batchscope.model.loading.checkpoint import SafetensorsCheckpoint

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")  # both multiply the quantized values
# Scales and zero points of activations and the KV cache. They are ignored: the engine either does
# not quantize those values, or computes its own scales.
UNUSED_SCALE_PATTERN = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$")
VALUES_PER_INT32 = 4


class DequantizedWeights:
    """A WeightReader that returns the quantized matrices of `checkpoint` as floats of `dtype`."""

    def __init__(
        self,
        checkpoint: "SafetensorsCheckpoint",
        quantization: QuantizationConfig,
        dtype: torch.dtype,
    ) -> None:
        self.checkpoint = checkpoint
        self.quantization = quantization
        self.dtype = dtype

    def get_tensor(self, name: str, *size: int) -> Tensor:
        module_name, _, parameter_name = name.rpartition(".")
        weight_map = self.checkpoint.weight_map
        scheme = self.quantization.find_scheme(module_name)
        is_matrix = parameter_name == "weight" and len(size) == 2
        if not is_matrix or not scheme:
            return self.checkpoint.get_tensor(name, *size)
        scale_names = [f"{module_name}.{suffix}" for suffix in SCALE_SUFFIXES]
        stored_scale_names = [scale_name for scale_name in scale_names if scale_name in weight_map]
        if not stored_scale_names and f"{module_name}.weight_packed" not in weight_map:
            return self.checkpoint.get_tensor(name, *size)

        row_count, column_count = size
        block_height = min(scheme.block_shape[0], row_count)
        block_width = min(scheme.block_shape[1], column_count)
        # There is one scale, and at most one zero point, per block.
        grid_shape = (math.ceil(row_count / block_height), math.ceil(column_count / block_width))
        quantized_values = self._read_quantized_values(module_name, scheme, row_count, column_count)
        # If a packed weight has no scale, reading the default name reports the missing tensor.
        scale_name = stored_scale_names[0] if stored_scale_names else scale_names[0]
        scale = self._read_scale(scale_name, grid_shape)
        zero_point = self._read_zero_point(f"{module_name}.weight_zero_point", scheme, grid_shape)
        return dequantize_weight(
            quantized_values,
            scale,
            zero_point,
            block_shape=(block_height, block_width),
            dtype=self.dtype,
        )

    def finish_loading(self) -> None:
        self.checkpoint.unread_names -= {
            name for name in self.checkpoint.unread_names if UNUSED_SCALE_PATTERN.search(name)
        }
        self.checkpoint.finish_loading()

    def _read_quantized_values(
        self, module_name: str, scheme: QuantizationScheme, row_count: int, column_count: int
    ) -> Tensor:
        packed_name = f"{module_name}.weight_packed"
        if scheme.is_integer and packed_name in self.checkpoint.weight_map:
            # The config implies the unpacked shape.
            self.checkpoint.unread_names.discard(f"{module_name}.weight_shape")
            packed_shape = (row_count, math.ceil(column_count / VALUES_PER_INT32))
            packed = self.checkpoint.read_validated_tensor(packed_name, [torch.int32], packed_shape)
            return unpack_int8(packed, column_count)
        dtypes = [torch.int8] if scheme.is_integer else FP8_DTYPES
        return self.checkpoint.read_validated_tensor(
            f"{module_name}.weight", dtypes, (row_count, column_count)
        )

    def _read_scale(self, name: str, grid_shape: BlockShape) -> Tensor:
        dtypes = [torch.float32, torch.bfloat16, torch.float16]
        scale = self._read_per_block_tensor(name, dtypes, grid_shape)
        if not scale.isfinite().all():
            raise SetupError(f"{name} holds infinity or NaN. Quantize the model again.")
        return scale

    def _read_zero_point(
        self, name: str, scheme: QuantizationScheme, grid_shape: BlockShape
    ) -> Tensor | None:
        if scheme.is_symmetric and name not in self.checkpoint.weight_map:
            return None
        # The zero points of packed weights may be packed too, along dimension 0.
        if self.checkpoint.peek_tensor(name).dtype == torch.int32:
            grid_height, grid_width = grid_shape
            packed_shape = (math.ceil(grid_height / VALUES_PER_INT32), grid_width)
            packed = self.checkpoint.read_validated_tensor(name, [torch.int32], packed_shape)
            transposed = packed.T.flatten().view(grid_width, -1)
            return unpack_int8(transposed, column_count=grid_height).T.float()
        return self._read_per_block_tensor(name, [torch.int8, *FP8_DTYPES], grid_shape)

    def _read_per_block_tensor(
        self, name: str, dtypes: list[torch.dtype], grid_shape: BlockShape
    ) -> Tensor:
        """Returns the tensor `name` as float32 of shape `grid_shape`."""
        tensor = self.checkpoint.read_validated_tensor(
            name, dtypes, *_list_accepted_shapes(grid_shape)
        )
        return tensor.float().view(grid_shape)


def _list_accepted_shapes(grid_shape: BlockShape) -> list[tuple[int, ...]]:
    """`grid_shape` with and without its trailing dimensions of size 1, which some quantization
    libraries drop."""
    return [grid_shape[:ndim] for ndim in (2, 1, 0) if all(size == 1 for size in grid_shape[ndim:])]


def unpack_int8(packed: Tensor, column_count: int) -> Tensor:
    """Each int32 of `packed` holds four int8 values plus 128, the first in its lowest byte."""
    return (packed.view(torch.int8) ^ -128)[:, :column_count]


def dequantize_weight(
    quantized_values: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    block_shape: BlockShape,
    dtype: torch.dtype,
) -> Tensor:
    """Returns `(quantized_values - zero_point) * scale`, with one scale and zero point per block.

    Processes a chunk of rows at a time, so that only the result is written to main memory."""
    row_count, column_count = quantized_values.shape
    block_height, block_width = block_shape
    weight = torch.empty(quantized_values.shape, dtype=dtype)
    padding_column_count = -column_count % block_width
    rows_per_chunk = max(1, CHUNK_ELEMENTS["cpu"] // column_count)
    for start_row in range(0, row_count, rows_per_chunk):
        end_row = min(start_row + rows_per_chunk, row_count)
        chunk = upcast_to_float32(quantized_values[start_row:end_row])
        if padding_column_count:
            chunk = F.pad(chunk, (0, padding_column_count))
        chunk = chunk.unflatten(1, (-1, block_width))
        block_row_indices = torch.arange(start_row, end_row) // block_height
        if zero_point is not None:
            chunk -= zero_point[block_row_indices, :, None]
        chunk *= scale[block_row_indices, :, None]
        weight[start_row:end_row] = chunk.flatten(1)[:, :column_count]
    return weight


def upcast_to_float32(quantized_values: Tensor) -> Tensor:
    if quantized_values.dtype != torch.float8_e4m3fn:
        return quantized_values.float()
    # torch converts FP8 one element at a time, which would double the load time. An E4M3 value's
    # bits, shifted to their positions in a float16, encode the same value divided by 256.
    bits = quantized_values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)
