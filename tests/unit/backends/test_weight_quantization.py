"""Weight quantization and the Hadamard rotation, in plain torch."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.backends.quantization import (
    apply_hadamard,
    dequantize,
    pad_to_groups,
    quantize_matrix,
)
from batchscope.model_config.formats import INT4, INT8


@settings(max_examples=60)
@given(
    weight_format=st.sampled_from([INT8, INT4]),
    row_count=st.integers(1, 70),
    column_count=st.integers(1, 200),
    exponent=st.integers(-20, 20),
    is_rotated=st.booleans(),
)
def test_quantization_error_is_within_one_step(
    weight_format, row_count, column_count, exponent, is_rotated
):
    is_rotated = is_rotated and weight_format == INT8
    generator = torch.Generator().manual_seed(column_count)
    weight = torch.randn(row_count, column_count, generator=generator) * 2.0**exponent
    weight[::3, ::2] = 0
    weight[1:2] = 0
    quantized_values, scales, input_scales = quantize_matrix(
        weight, weight_format, is_rotated, thread_count=1
    )
    expected = pad_to_groups(weight, weight_format)
    if input_scales is not None:
        expected = expected / input_scales
    if is_rotated:
        expected = apply_hadamard(expected)
    errors = (dequantize(quantized_values, scales) - expected).abs()
    errors_by_group = errors.unflatten(1, (-1, weight_format.group_size))
    # In int4, a value with the opposite sign to its group's largest can be clamped from 8 to 7.
    max_error_steps = 0.51 if weight_format == INT8 else 1.04
    assert (errors_by_group <= scales.float().abs()[..., None] * max_error_steps).all()


def test_hadamard_rotation_preserves_a_matmul_and_is_its_own_inverse():
    x, weight = torch.randn(2, 5, 128, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(apply_hadamard(x) @ apply_hadamard(weight).T, x @ weight.T)
    torch.testing.assert_close(apply_hadamard(apply_hadamard(x)), x)
