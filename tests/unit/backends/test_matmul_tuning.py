"""The matmul tuner selects only kernels that are correct and bit-identical to each other."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchscope.backends.cuda import matmul, tuning
from batchscope.backends.cuda.tuning import KernelMeasurement, MatmulShape, select_fastest_invariant
from batchscope.backends.quantization import dequantize
from batchscope.backends.reference import silu_and_mul
from batchscope.model_config.formats import FLOAT_FORMATS, INT4, INT8
from batchscope.utils.errors import SetupError
from support.gpus import InterpreterDevice, original_select_kernels

# A format of None stands for the device's float format.
PLAIN_SHAPE = MatmulShape(out_features=64, in_features=512, format=None)
MATMUL_SHAPES = {
    "float": PLAIN_SHAPE,
    "float gated": PLAIN_SHAPE._replace(in_features=511, has_bias=True, gated=True),
    "float LM head": PLAIN_SHAPE._replace(out_features=33, is_lm_head=True),
    "int4 gated": PLAIN_SHAPE._replace(in_features=511, format=INT4, has_bias=True, gated=True),
    "int8 LM head": MatmulShape(out_features=33, in_features=500, format=INT8, is_lm_head=True),
}


def unpack_weight(matrix, x):
    """Returns the weight in float32, rounded to the dtype of `x` as the Triton kernel does."""
    if matrix.scales is None:
        return matrix.weight.float()
    unsigned_values = matrix.weight.int()
    if matrix.format == INT4:
        groups = unsigned_values.unflatten(1, (-1, INT4.group_size))
        unsigned_values = torch.stack([groups & 15, groups >> 4], 2).flatten(1)
    zero_point = 2 ** (matrix.format.bits - 1)
    weight = dequantize(unsigned_values - zero_point, matrix.scales)
    if matrix.input_scales is not None:
        weight *= matrix.input_scales
    return weight[:, : x.shape[1]].to(x.dtype).float()


@dataclass(frozen=True)
class FakeMatmul:
    """Accumulates in float32 in blocks of `block_k`, and advances a fake clock."""

    seconds: float
    seconds_per_row: float = 0
    block_k: int = 64
    reorders_at_row_count: int | None = None  # as when a library switches kernels at one size
    depends_on_row_index: bool = False
    output_scale: float = 1
    wrong_at_row_count: int | None = None
    has_fixed_sum_order: bool = False

    clock_seconds: ClassVar[float] = 0.0

    def __call__(self, x, matrix, gated, out=None):
        def compute_row(block_k):
            x_blocks = x[:1].float().split(block_k, 1)
            weight_blocks = unpack_weight(matrix, x).split(block_k, 1)
            row = sum((left * right).sum(1) for left, right in zip(x_blocks, weight_blocks))
            row = row * self.output_scale
            if matrix.bias is not None:
                row = row + matrix.bias
            row = row.to(x.dtype)[None]
            return silu_and_mul(row.float()).to(x.dtype) if gated else row

        row_count = len(x)
        FakeMatmul.clock_seconds += self.seconds + self.seconds_per_row * row_count
        block_k = 32 if row_count == self.reorders_at_row_count else self.block_k
        output = compute_row(block_k).repeat(row_count, 1)
        if row_count == self.wrong_at_row_count:
            output *= 2
        if self.depends_on_row_index:
            output[8:] = compute_row(block_k=32)
        return output if out is None else out.copy_(output)


SLOW_KERNEL = FakeMatmul(seconds=10)
FAST_KERNEL = FakeMatmul(seconds=1)


def raise_out_of_resources(*arguments):
    raise RuntimeError("out of resources")


@pytest.fixture
def run_tuner(monkeypatch, tmp_path):
    """A function that returns the index of the kernel selected for 1, 2, 4, ... 128 rows."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "MIN_TUNED_LAYER_ROWS", 128)
    monkeypatch.setattr(tuning, "MIN_TUNED_HEAD_ROWS", 128)
    monkeypatch.setattr(InterpreterDevice, "record_event", lambda device: FakeMatmul.clock_seconds)

    def select_indices(kernels, matmul_shape=PLAIN_SHAPE, dtype=torch.bfloat16):
        monkeypatch.setattr(matmul, "list_candidate_kernels", lambda gpu, dtype, format: kernels)
        device = InterpreterDevice(dtype)
        if matmul_shape.format is None:
            matmul_shape = matmul_shape._replace(format=FLOAT_FORMATS[device.dtype_name])
        selected_kernels = original_select_kernels(device, matmul_shape, max_row_count=1)
        return [kernels.index(kernel) for kernel in selected_kernels]

    return select_indices


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("matmul_shape", MATMUL_SHAPES.values(), ids=MATMUL_SHAPES)
def test_kernels_are_mixed_only_if_they_are_bit_identical(run_tuner, matmul_shape, dtype):
    small_batch_kernel = FakeMatmul(seconds=1, seconds_per_row=1)
    assert run_tuner([small_batch_kernel, SLOW_KERNEL], matmul_shape, dtype) == [0] * 4 + [1] * 4
    reordered_kernel = replace(small_batch_kernel, block_k=32)
    assert run_tuner([reordered_kernel, SLOW_KERNEL], matmul_shape, dtype) == [1] * 8


@pytest.mark.parametrize(
    ("library_kernel", "expected"),
    [
        (FAST_KERNEL, [1] * 8),
        (replace(FAST_KERNEL, reorders_at_row_count=48), [1, 1, 1, 1, 1, 1, 0, 1]),
        (replace(FAST_KERNEL, depends_on_row_index=True), [1, 1, 1, 1, 0, 0, 0, 0]),
        (replace(FAST_KERNEL, block_k=16, reorders_at_row_count=1), [0] * 8),
    ],
)
def test_a_fast_library_is_not_used_at_sizes_where_its_bits_differ(
    run_tuner, library_kernel, expected
):
    assert run_tuner([SLOW_KERNEL, library_kernel]) == expected


def test_incorrect_and_failing_kernels_are_never_selected(run_tuner):
    incorrect_kernel = replace(FAST_KERNEL, output_scale=1.1)
    assert run_tuner([raise_out_of_resources, incorrect_kernel, SLOW_KERNEL]) == [2] * 8
    with pytest.raises(SetupError, match="--backend reference"):
        run_tuner([raise_out_of_resources, replace(FAST_KERNEL, depends_on_row_index=True)])


@pytest.mark.parametrize(
    ("fault", "has_fixed_sum_order", "cause"),
    [
        ({"wrong_at_row_count": 48}, False, "48 rows is wrong"),
        ({"wrong_at_row_count": 48}, True, "48 rows is wrong"),
        ({"reorders_at_row_count": 64}, True, "64 rows is not batch-invariant"),
        ({"depends_on_row_index": True}, True, "16 rows is not batch-invariant"),
    ],
)
def test_a_fault_at_one_size_rejects_the_kernel_at_every_size(
    run_tuner, caplog, fault, has_fixed_sum_order, cause
):
    faulty_kernel = replace(FAST_KERNEL, has_fixed_sum_order=has_fixed_sum_order, **fault)
    assert run_tuner([faulty_kernel, replace(SLOW_KERNEL, has_fixed_sum_order=True)]) == [1] * 8
    assert f"is rejected for the 64 x 512 bfloat16 matrix: its result at {cause}" in caplog.text


def test_a_kernel_that_ignores_the_input_scales_is_never_selected(run_tuner, caplog):
    def ignore_input_scales(x, matrix, *arguments):
        return FAST_KERNEL(x, matrix._replace(input_scales=None), *arguments)

    matmul_shape = PLAIN_SHAPE._replace(format=INT4)
    assert run_tuner([ignore_input_scales, SLOW_KERNEL], matmul_shape) == [1] * 8
    assert "is wrong" in caplog.text


@pytest.mark.parametrize("format", [INT8, INT4], ids=lambda format: format.name)
def test_each_format_has_its_own_cache_entry(run_tuner, tmp_path, format):
    run_tuner([FAST_KERNEL], PLAIN_SHAPE)
    run_tuner([FAST_KERNEL], PLAIN_SHAPE._replace(format=format))
    assert len(list(tmp_path.rglob("*.json"))) == 2


def test_nothing_is_cached_after_an_out_of_memory_error(run_tuner, tmp_path):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        run_tuner([raise_out_of_memory, FAST_KERNEL])
    assert not list(tmp_path.rglob("*.json"))


def test_the_selection_is_cached_and_a_corrupt_entry_is_tuned_again(run_tuner, tmp_path):
    kernels = [SLOW_KERNEL, FAST_KERNEL]
    expected = run_tuner(kernels)
    clock_after_tuning = FakeMatmul.clock_seconds
    assert run_tuner(kernels) == expected
    assert FakeMatmul.clock_seconds == clock_after_tuning
    [cache_file] = tmp_path.rglob("*.json")
    cache_file.write_text(cache_file.read_text().replace("[1,", "[9,"))
    assert run_tuner(kernels) == expected
    assert FakeMatmul.clock_seconds > clock_after_tuning


OUTPUTS = [b"a", b"b"]
MEASUREMENTS = st.builds(KernelMeasurement, st.sampled_from(OUTPUTS), st.floats(1e-6, 1))


@given(st.lists(st.dictionaries(st.integers(0, 3), MEASUREMENTS), max_size=5))
def test_a_bit_identical_selection_is_returned_whenever_one_exists(measurements):
    kernel_indices = select_fastest_invariant(measurements, power_count=4)
    powers_by_output = {output: set() for output in OUTPUTS}
    for kernel_measurements in measurements:
        for power, measurement in kernel_measurements.items():
            powers_by_output[measurement.output_bytes].add(power)
    assert (kernel_indices is not None) == ({0, 1, 2, 3} in powers_by_output.values())
    if kernel_indices:
        selected = [measurements[index][power] for power, index in enumerate(kernel_indices)]
        assert len({measurement.output_bytes for measurement in selected}) == 1
