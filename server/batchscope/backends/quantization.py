"""Group-wise quantization and dequantization in plain torch, shared by all backends."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchscope.backends.device import run_in_threads
from batchscope.model_config.formats import HADAMARD_SIZE, INT4, NumberFormat

CHUNK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}  # a CPU's chunk fits in its cache
SAMPLED_ROW_COUNT = 1024  # rows from which the input scales are estimated
MIN_SCALE = 1e-30  # the scale of a group of zeros


class QuantizedMatrix(NamedTuple):
    """The matmul is (x * input_scales) @ (quantized_values * scales).T. If the weights were given
    the Hadamard transform, x must be given it too."""

    quantized_values: Tensor  # int8 [out_features, padded in_features]
    scales: Tensor  # bfloat16 [out_features, groups]
    input_scales: Tensor | None  # float32 [padded in_features]


@functools.cache
def get_hadamard_matrix(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < HADAMARD_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix * HADAMARD_SIZE**-0.5).to(device)


def apply_hadamard(x: Tensor) -> Tensor:
    """Applies the Hadamard transform to each HADAMARD_SIZE elements of a row. The transform is its
    own inverse, and applying it to both operands leaves a matmul's result unchanged."""
    return (x.unflatten(-1, (-1, HADAMARD_SIZE)) @ get_hadamard_matrix(x.device)).flatten(-2)


def pad_to_groups(x: Tensor, format: NumberFormat) -> Tensor:
    """Returns `x` in float32, with each row zero-padded to whole quantization groups."""
    padding = format.pad_to_group(x.shape[-1]) - x.shape[-1]
    return F.pad(x.float(), (0, padding)) if padding else x.float()


def quantize(x: Tensor, format: NumberFormat) -> tuple[Tensor, Tensor]:
    """Returns int8 values and bfloat16 scales. The rows of `x` must consist of whole groups."""
    groups = x.unflatten(-1, (-1, format.group_size))
    if format == INT4:
        # The range is asymmetric, so the scale's sign maps the largest magnitude to -8.
        group_max = groups.amax(-1, keepdim=True)
        group_min = groups.amin(-1, keepdim=True)
        scales = torch.where(group_max > -group_min, group_max, group_min) / -8
        value_range = (-8, 7)
    else:
        scales = groups.abs().amax(-1, keepdim=True) / 127
        value_range = (-127, 127)
    scales = torch.where(scales.abs() < MIN_SCALE, MIN_SCALE, scales).bfloat16()
    scaled_groups = groups * scales.float().reciprocal()
    quantized_values = scaled_groups.round_().clamp_(*value_range).to(torch.int8)
    return quantized_values.flatten(-2), scales[..., 0]


def dequantize(quantized_values: Tensor, scales: Tensor) -> Tensor:
    groups = quantized_values.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.float()[..., None]).flatten(-2)


def quantize_matrix(
    weight: Tensor, format: NumberFormat, use_hadamard: bool, thread_count: int
) -> QuantizedMatrix:
    """Quantizes a chunk of rows at a time, so that all of `weight` is never held in float32."""
    out_features = len(weight)
    padded_in_features = format.pad_to_group(weight.shape[1])
    group_count = padded_in_features // format.group_size
    quantized_values = weight.new_empty(out_features, padded_in_features, dtype=torch.int8)
    scales = weight.new_empty(out_features, group_count, dtype=torch.bfloat16)
    input_scales = _compute_input_scales(weight, format) if format == INT4 else None
    rows_per_chunk = max(1, CHUNK_ELEMENTS[weight.device.type] // padded_in_features)

    def quantize_chunk(first_row: int) -> None:
        rows = slice(first_row, first_row + rows_per_chunk)
        chunk = pad_to_groups(weight[rows], format)
        if input_scales is not None:
            chunk = chunk / input_scales
        if use_hadamard:
            chunk = apply_hadamard(chunk)
        quantized_values[rows], scales[rows] = quantize(chunk, format)

    run_in_threads(quantize_chunk, range(0, out_features, rows_per_chunk), thread_count)
    return QuantizedMatrix(quantized_values, scales, input_scales)


def _compute_input_scales(weight: Tensor, format: NumberFormat) -> Tensor:
    """Returns the relative RMS of each column of `weight`, at most 1.

    Training leaves small weights on the inputs with large activations, where errors matter most.
    Dividing a small column by its RMS quantizes it more finely. Large columns matter too, so they
    are not scaled down."""
    row_stride = max(1, len(weight) // SAMPLED_ROW_COUNT)
    squares = pad_to_groups(weight[::row_stride], format).square()
    squares /= squares.mean(1, keepdim=True) + MIN_SCALE
    return squares.mean(0).sqrt().clamp(1e-3, 1)
