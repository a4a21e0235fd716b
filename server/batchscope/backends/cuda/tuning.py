"""Autotunes each matmul on the current GPU: selects the fastest kernels that are batch-invariant.

Every candidate is run at every row count that a CUDA graph can have. A matrix may use different
kernels for different row counts only if all of those kernels gave bit-identical results.
"""

import logging
import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from batchscope.backends.base import LinearWeights
from batchscope.backends.cuda import matmul, quantized
from batchscope.backends.cuda.buckets import list_bucket_sizes
from batchscope.backends.cuda.device import CudaDevice
from batchscope.backends.cuda.matmul import MatmulKernel, TritonMatmul
from batchscope.backends.quantization import QuantizedMatrix, dequantize, quantize_matrix
from batchscope.backends.reference import silu_and_mul
from batchscope.model_config.formats import NumberFormat
from batchscope.utils import cache
from batchscope.utils.errors import SetupError

log = logging.getLogger(__name__)

# Row counts up to these are tuned whatever the settings, so that no setting changes an output.
MIN_TUNED_LAYER_ROWS = 4096
MIN_TUNED_HEAD_ROWS = 512
DISTINCT_WEIGHT_ROWS = 512  # a benchmark's weight matrix repeats this many random rows
MAX_RELATIVE_ERROR = 0.03
MAX_WEIGHT_COPIES = 32
KERNEL_SOURCE_FILES = (
    "matmul.py",
    "accumulation.py",
    "quantized.py",
    "rowwise.py",
    "buckets.py",
    "tuning.py",
)


class MatmulShape(NamedTuple):
    """Everything but the row count that determines which kernel is best for a matmul."""

    out_features: int
    in_features: int
    format: NumberFormat
    has_bias: bool = False
    gated: bool = False
    is_lm_head: bool = False  # the LM head has few rows, and writes float32

    def __str__(self) -> str:
        return f"{self.out_features:,} x {self.in_features:,} {self.format.name}"


class KernelFaultError(Exception):
    """A kernel gave a wrong result, or one that varies although its order of summation is fixed."""


class KernelMeasurement(NamedTuple):
    """One kernel's output and time for the row counts in (2 ** (power - 1), 2 ** power]."""

    output_bytes: bytes
    seconds: float


def select_kernels(
    device: CudaDevice, matmul_shape: MatmulShape, max_row_count: int
) -> list[MatmulKernel]:
    """Returns a list whose entry i is the kernel for up to 2 ** i rows. The selection is cached on
    disk. Raises SetupError if no combination of kernels is correct and batch-invariant."""
    min_tuned_rows = MIN_TUNED_HEAD_ROWS if matmul_shape.is_lm_head else MIN_TUNED_LAYER_ROWS
    tuned_row_count = max(min_tuned_rows, triton.next_power_of_2(max_row_count))
    candidates = matmul.list_candidate_kernels(device.gpu, device.dtype, matmul_shape.format)
    source_checksum = cache.compute_checksum(
        b"".join(Path(__file__).with_name(name).read_bytes() for name in KERNEL_SOURCE_FILES)
    )
    versions = (torch.__version__, torch.version.cuda, triton.__version__, source_checksum)
    cache_key = repr(
        (device.name, device.gpu, device.dtype, versions, candidates, matmul_shape, tuned_row_count)
    )
    selected_indices = cache.read_entry("matmul", cache_key, list[int])
    if selected_indices is None:
        log.warning(
            "Choosing kernels for the %s matrix. This is done once for each GPU.", matmul_shape
        )
        measurements = _measure_candidates(device, matmul_shape, candidates, tuned_row_count)
        selected_indices = select_fastest_invariant(measurements, tuned_row_count.bit_length())
        if selected_indices is None:
            raise SetupError(
                f"No kernel for the {matmul_shape} matrix is correct and batch-invariant on this "
                "GPU. Serve with --backend reference, and report the lines above."
            )
        cache.write_entry("matmul", cache_key, selected_indices)
    return [candidates[index] for index in selected_indices]


def _measure_candidates(
    device: CudaDevice,
    matmul_shape: MatmulShape,
    candidates: list[MatmulKernel],
    max_row_count: int,
) -> list[dict[int, KernelMeasurement]]:
    benchmark = MatmulBenchmark(device, matmul_shape, max_row_count)
    benchmark.compile_in_parallel(candidates)
    max_block_m = max(
        (kernel.block_m for kernel in candidates if isinstance(kernel, TritonMatmul)), default=0
    )
    measurements = []
    for kernel in candidates:
        row_limit = max_row_count
        # A small block_m reads the weights again for every few rows, so it cannot win with many.
        if isinstance(kernel, TritonMatmul) and kernel.block_m < max_block_m:
            row_limit = 4 * kernel.block_m
        measurements.append(benchmark.measure_kernel(kernel, row_limit))
    return measurements


def select_fastest_invariant(
    measurements: list[dict[int, KernelMeasurement]], power_count: int
) -> list[int] | None:
    """`measurements[kernel_index][power]` is for up to 2 ** power rows. Returns a kernel index for
    each power, such that all have the same output, or None if there is no such selection."""
    # For each distinct output and each power: the fastest kernel's (seconds, kernel index).
    fastest_by_output: defaultdict[bytes, dict[int, tuple[float, int]]] = defaultdict(dict)
    for kernel_index, kernel_measurements in enumerate(measurements):
        for power, (output_bytes, seconds) in kernel_measurements.items():
            fastest = fastest_by_output[output_bytes]
            fastest[power] = min(fastest.get(power, (math.inf, 0)), (seconds, kernel_index))
    selections = [fastest for fastest in fastest_by_output.values() if len(fastest) == power_count]
    if not selections:
        return None

    def sum_log_seconds(selection: dict[int, tuple[float, int]]) -> float:
        # Logarithms, so that 10% counts the same for one row as for thousands.
        return sum(math.log(seconds) for seconds, _ in selection.values())

    best_selection = min(selections, key=sum_log_seconds)
    return [best_selection[power][1] for power in range(power_count)]


def _quantize_cancelling(
    weight: Tensor, format: NumberFormat, partner_columns: Tensor
) -> QuantizedMatrix:
    """Quantizes a `MatmulBenchmark`'s weights. In the even rows, each two terms that must cancel
    get the same quantized value and the same scales."""
    quantized_values, scales, input_scales = quantize_matrix(
        weight, format, use_hadamard=False, thread_count=1
    )
    second_half = slice(len(partner_columns), 2 * len(partner_columns))
    quantized_values[::2, second_half] = quantized_values[::2, partner_columns]
    scales[::2] = scales[::2, :1].clone()
    if input_scales is not None:
        # With input scales near 1, a kernel that ignores them would pass.
        input_scales *= torch.linspace(0.5, 2, len(input_scales))
        input_scales[second_half] = input_scales[partner_columns]
    return QuantizedMatrix(quantized_values, scales, input_scales)


class MatmulBenchmark:
    """Checks and times kernels, on operands that expose the summation order.

    With ordinary operands, rounding to 16 bits hides nearly every difference in that order. Here
    each even output is a sum of large terms that cancel exactly, so only the rounding error is
    left. The odd outputs are ordinary, and show whether a kernel is correct. All input rows are
    identical.
    """

    def __init__(self, device: CudaDevice, matmul_shape: MatmulShape, max_row_count: int) -> None:
        self.device = device
        self.matmul_shape = matmul_shape
        self.max_row_count = max_row_count
        in_features = matmul_shape.in_features
        format = matmul_shape.format
        device_type = device.device_type

        # The second half of x is a negated permutation of the first, with the same weights in the
        # even rows.
        generator = torch.Generator().manual_seed(0)
        samples = 64 * torch.randn(1 + DISTINCT_WEIGHT_ROWS, in_features + 1, generator=generator)
        x = samples[0, :-1]
        weight = samples[1:, :-1]
        bias = samples[1:, -1] / 64
        half = in_features // 2
        partner_columns = torch.randperm(half, generator=generator)
        x[half : 2 * half] = -x[partner_columns]
        x[2 * half :] = 0
        weight[::2, half : 2 * half] = weight[::2, partner_columns]
        weight[1::2] /= 64 * 64 * math.sqrt(in_features)
        x = x.to(device.dtype)
        weight = weight.to(device.dtype)
        bias = bias.to(device.dtype)

        stored_weight = weight
        scales = None
        input_scales = None
        if format.is_quantized:
            quantized_values, scales, input_scales = _quantize_cancelling(
                weight, format, partner_columns
            )
            stored_weight = quantized.pack_quantized(quantized_values, format)
            weight = dequantize(quantized_values, scales)
            if input_scales is not None:
                weight = weight * input_scales
            weight = weight[:, :in_features]

        # The full matrix repeats the distinct rows. The up projection's rows are shifted by an
        # even number, so that they differ from the gate's but cancel in the same outputs.
        shifts = (0, 2) if matmul_shape.gated else (0,)
        output_size = matmul_shape.out_features // len(shifts)
        row_indices = torch.cat([torch.arange(output_size) + shift for shift in shifts])
        row_indices %= DISTINCT_WEIGHT_ROWS
        expected = weight.double() @ x.double()
        if matmul_shape.has_bias:
            expected += bias
        expected = expected[None, row_indices]
        if matmul_shape.gated:
            expected = silu_and_mul(expected)
        self.expected_odd_outputs = expected[0, 1::2]

        self.x = x.to(device_type).repeat(max_row_count, 1)
        stored_weight = stored_weight.to(device_type)
        row_indices = row_indices.to(device_type)
        full_bias = bias.to(device_type)[row_indices] if matmul_shape.has_bias else None
        input_scales = None if input_scales is None else input_scales.to(device_type)

        def create_matrix_copy() -> LinearWeights:
            full_scales = None if scales is None else scales.to(device_type)[row_indices]
            return LinearWeights(
                weight=stored_weight[row_indices],
                bias=full_bias,
                out_features=matmul_shape.out_features,
                format=format,
                scales=full_scales,
                input_scales=input_scales,
            )

        # The copies are timed in rotation, so that weights are read from GPU memory, as in a step,
        # and not from the L2 cache.
        matrix_bytes = format.count_bytes(len(row_indices), in_features)
        copy_count = min(MAX_WEIGHT_COPIES, triton.cdiv(3 * device.gpu.l2_bytes, matrix_bytes))
        self.matrices = [create_matrix_copy() for _ in range(copy_count)]
        self.out: Tensor | None = None
        if matmul_shape.is_lm_head:
            self.out = torch.empty(max_row_count, output_size, device=device_type)

    def compile_in_parallel(self, kernels: list[MatmulKernel]) -> None:
        """Ignores compilation errors, which `measure_kernel` reports later."""
        with (
            ThreadPoolExecutor(self.device.thread_count) as executor,
            triton.AsyncCompileMode(executor, ignore_errors=True),
        ):
            for kernel in kernels:
                if isinstance(kernel, TritonMatmul):
                    kernel.compile(self.x, self.matrices[0], self.matmul_shape.gated, self.out)

    def measure_kernel(
        self, kernel: MatmulKernel, max_row_count: int
    ) -> dict[int, KernelMeasurement]:
        """Returns measurements by power of two, for up to `max_row_count` rows. A power at which
        the output varies is omitted. A faulty kernel has no measurements, even where it passed:
        the cause may be a race, which one passing run does not rule out."""
        outputs_by_power: defaultdict[int, set[bytes | None]] = defaultdict(set)
        try:
            for row_count in list_bucket_sizes(min(max_row_count, self.max_row_count)):
                output = self._compute_output_bytes(kernel, row_count)
                outputs_by_power[(row_count - 1).bit_length()].add(output)
                matches_single_row = output is not None and outputs_by_power[0] == {output}
                if kernel.has_fixed_sum_order and not matches_single_row:
                    raise KernelFaultError(f"its result at {row_count} rows is not batch-invariant")
            return {
                power: KernelMeasurement(output, self._measure_seconds(kernel, 2**power))
                for power, (output, *other_outputs) in outputs_by_power.items()
                if output and not other_outputs
            }
        except torch.OutOfMemoryError:
            # The shortage may be transient, but a selection without this kernel would be cached.
            raise
        except KernelFaultError as error:
            log.warning("%s is rejected for the %s matrix: %s.", kernel, self.matmul_shape, error)
            return {}
        except Exception as error:  # this kernel may not compile or fit on this GPU; others will
            log.warning("%s cannot run here: %s", kernel, str(error).strip().partition("\n")[0])
            return {}

    def _run_kernel(self, kernel: MatmulKernel, row_count: int, matrix: LinearWeights) -> Tensor:
        out = None if self.out is None else self.out[:row_count]
        return kernel(self.x[:row_count], matrix, self.matmul_shape.gated, out)

    def _compute_output_bytes(self, kernel: MatmulKernel, row_count: int) -> bytes | None:
        """Returns the first output row, or None if the rows differ from each other. Raises
        KernelFaultError if the first row is wrong."""
        if self.out is not None:
            self.out[:row_count] = torch.nan
        output = self._run_kernel(kernel, row_count, self.matrices[0])
        first_row = output[0].cpu().float()
        error = (first_row[1::2] - self.expected_odd_outputs).norm()
        if not error <= MAX_RELATIVE_ERROR * self.expected_odd_outputs.norm():  # also if NaN
            raise KernelFaultError(f"its result at {row_count} rows is wrong")
        return first_row.numpy().tobytes() if (output == output[0]).all() else None

    def _measure_seconds(self, kernel: MatmulKernel, row_count: int) -> float:
        """Times a CUDA graph, because a small matmul runs faster than Python can launch it."""
        matrices = self.matrices[: max(1, self.max_row_count // row_count)]

        def run_all_copies() -> None:
            for matrix in matrices:
                self._run_kernel(kernel, row_count, matrix)

        replay = self.device.capture_graph(run_all_copies)
        events = []
        for _ in range(3):
            replay()
            events.append(self.device.record_event())
        durations = [self.device.get_elapsed_seconds(start, end) for start, end in pairwise(events)]
        return min(durations) / len(matrices)
