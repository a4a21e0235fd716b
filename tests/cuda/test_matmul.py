"""The cuda backend's matmuls in each weight format, on a GPU or in the interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from batchscope.backends.cuda.matmul import TritonMatmul, list_candidate_kernels
from batchscope.backends.cuda.tuning import MatmulBenchmark, MatmulShape
from batchscope.backends.quantization import dequantize
from batchscope.backends.reference import silu_and_mul
from batchscope.model_config.formats import INT4, INT8
from support.cuda_backends import (
    DTYPES,
    HALF_DTYPE,
    make_cuda_backend,
    make_random_tensor,
    make_reference_backend,
)
from support.engines import make_device
from support.fake_cuda import matmul_in_fixed_order

VARIANTS = ["plain", "biased", "gated", "float32 out"]


def get_effective_weight(backend, weight):
    """Returns `weight` as the reference backend rounds or quantizes it, in float64."""
    matrix = make_reference_backend(backend).load_matrix(weight, None, backend.formats.weights)
    if matrix.scales is None:
        return matrix.weight.double()
    dequantized = dequantize(matrix.weight, matrix.scales).double()
    if matrix.input_scales is not None:
        dequantized *= matrix.input_scales
    return dequantized[:, : weight.shape[1]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_format", ["auto", "int8", "int4"])
def test_every_matmul_kernel_is_correct_at_ragged_sizes(dtype, weight_format):
    backend = make_cuda_backend(dtype, weight_format)
    device_type = backend.device.device_type
    out_features = 2 * 19
    kernels = list_candidate_kernels(backend.device.gpu, dtype, backend.formats.weights)
    last_tiling = [kernel for kernel in kernels if isinstance(kernel, TritonMatmul)][-1]
    # Each kernel runs one variant, and a different one with each dtype.
    for index, kernel in enumerate([*kernels, kernels[0]], DTYPES.index(dtype)):
        variant = VARIANTS[index % len(VARIANTS)]
        if kernel is last_tiling:
            row_count = 9 * kernel.block_m + 3  # more row tiles than GROUP_SIZE_M
        elif isinstance(kernel, TritonMatmul):
            row_count = kernel.block_m + 1
        else:
            row_count = kernel.fixed_row_count + 1
        in_features = 512 if variant == "plain" else 300  # a multiple of BLOCK_K, or not
        gated = variant == "gated"
        x = (make_random_tensor(row_count, in_features) / 4).to(device_type, dtype)
        weight = make_random_tensor(out_features, in_features, seed=1) / 4
        weight *= torch.linspace(0.2, 1, in_features)
        bias = make_random_tensor(out_features, seed=2) if variant in ("biased", "gated") else None
        matrix = backend.load_matrix(weight, bias, backend.formats.weights)
        buffer = torch.zeros(row_count + 1, out_features, device=device_type)
        output = kernel(x, matrix, gated, buffer[:row_count] if variant == "float32 out" else None)

        expected = x.double() @ get_effective_weight(backend, weight).T
        if bias is not None:
            expected += matrix.bias
        if gated:
            expected = silu_and_mul(expected)
        errors = (output - expected).abs() / expected.abs().max()
        assert errors.max() < (10 if dtype == torch.float32 else 2) * torch.finfo(dtype).eps, kernel
        assert not buffer[row_count].any()


@pytest.mark.parametrize(
    ("weight_format", "weight_stddev", "input_stddev"),
    [
        pytest.param("int8", 3e-4, 1, id="scales too small"),
        pytest.param("int4", 3e3, 1e-3, id="scales too large, and scaled inputs too small"),
    ],
)
def test_the_scales_need_not_fit_in_float16(weight_format, weight_stddev, input_stddev):
    backend = make_cuda_backend(torch.float16, weight_format)
    weight = weight_stddev * make_random_tensor(2049, 64)
    if weight_format == "int4":  # these columns are tiny in the rows that give the input scales
        weight[::2, :32] *= 1e-4
    x = input_stddev * make_random_tensor(2, 64, seed=1)
    x = x.to(backend.device.device_type, torch.float16)
    matrix = backend.load_matrix(weight, None, backend.formats.weights)
    scales = matrix.scales.float()
    assert ((scales.half() - scales) / scales).abs().max() > 0.005
    kernel = TritonMatmul(block_m=8, block_n=256, block_k=64, num_warps=4, num_stages=1)
    output = kernel(x, matrix, gated=False)
    expected = x.double() @ get_effective_weight(backend, weight).T
    assert (output - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("weight_format", ["int8", "int4"])
def test_a_quantized_matmul_is_batch_invariant(monkeypatch, weight_format):
    monkeypatch.setattr(np, "matmul", matmul_in_fixed_order)
    backend = make_cuda_backend(torch.float32, weight_format)
    matrix = backend.load_matrix(make_random_tensor(72, 100), None, backend.formats.weights)
    x = make_random_tensor(70, 100, seed=1).to(backend.device.device_type)
    full_output = backend.linear(x, matrix)
    for rows in ([69], [5, 64, 3]):
        assert backend.linear(x[rows], matrix).equal(full_output[rows])


@pytest.mark.parametrize("format", [INT8, INT4], ids=lambda format: format.name)
def test_the_triton_kernel_passes_the_tuners_benchmark(format):
    matmul_shape = MatmulShape(out_features=34, in_features=200, format=format, has_bias=True)
    benchmark = MatmulBenchmark(make_device("cuda", HALF_DTYPE), matmul_shape, max_row_count=1)
    kernel = TritonMatmul(block_m=8, block_n=64, block_k=128, num_warps=1, num_stages=1)
    assert list(benchmark.measure_kernel(kernel, max_row_count=1)) == [0]


@pytest.mark.parametrize("weight_format", ["int8", "int4"])
def test_allocated_weight_bytes_match_the_cost_model(weight_format):
    # A row with an odd number of 4-bit groups would take 16 more bytes. Real models have none.
    backend = make_cuda_backend(
        torch.float16, weight_format, hidden_size=120, intermediate_size=100
    )
    for linear in backend.model_config.linears:
        weight = make_random_tensor(linear.out_features, linear.in_features)
        matrix = backend.load_matrix(weight, None, linear.get_weight_format(backend.formats))
        tensors = [field for field in matrix if torch.is_tensor(field)]
        allocated_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        assert allocated_bytes == linear.count_weight_bytes(backend.formats)


def test_an_8_bit_table_gives_the_same_embeddings_as_the_reference():
    backend = make_cuda_backend(weights="int4")
    reference = make_reference_backend(backend)
    weight = make_random_tensor(258, 72)
    format = backend.model_config.embedding.get_weight_format(backend.formats)
    token_ids = torch.tensor([257, 0, 5, 5], device=backend.device.device_type).int()
    output = backend.embed(
        backend.load_matrix(weight, None, format), SimpleNamespace(token_ids=token_ids)
    )
    expected = reference.embed(
        reference.load_matrix(weight, None, format),
        SimpleNamespace(token_ids=token_ids.cpu().numpy()),
    )
    assert output.equal(expected)
