"""The cuda backend's attention with each KV cache format, on a GPU or in the interpreter."""

from array import array

import numpy as np
import pytest
import torch

from batchscope.backends.base import QkNormWeights
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cuda.split_kv import PARTITION_TOKENS
from batchscope.model.rope import build_rope_table
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, get_num_required_blocks
from support.cuda_backends import (
    DTYPES,
    HALF_DTYPE,
    ONE_KV_HEAD,
    make_cuda_backend,
    make_random_tensor,
    make_reference_backend,
    make_step_limits,
)
from support.fake_cuda import matmul_in_fixed_order
from support.gpus import GPU_PROPERTIES


class AttentionHarness:
    """Runs a backend's attention op on ranges of one sequence, whose rows are `qkv`.

    The KV cache starts as NaN. With `random_cache` it holds finite values instead, as if the
    earlier tokens had been run, which would take too long."""

    def __init__(
        self,
        backend,
        qkv,
        key_bias=None,
        qk_norms=None,
        random_cache=False,
        position_stride=1,
        sliding_window=None,
        gated=False,
    ):
        self.backend = backend
        self.qkv = qkv
        self.key_bias = None if key_bias is None else backend.load_vector(key_bias)
        self.qk_norms = None
        if qk_norms is not None:
            self.qk_norms = QkNormWeights(*map(backend.load_vector, qk_norms))
        self.sliding_window = sliding_window
        self.gated = gated
        self.was_split = False  # whether the last `run_range` used split-KV
        rope_table = build_rope_table(
            backend.model_config.attention_layers[0].rope,
            backend.heads.head_dim,
            position_stride * len(qkv),
            backend.device.device_type,
        )
        # With a stride, a few tokens span the angles of many.
        self.cos_sin_cache = rope_table[::position_stride].contiguous()
        self.block_count = get_num_required_blocks(len(qkv))
        self.kv_cache = backend.allocate_kv_cache(self.block_count + 16)[0]
        if random_cache:
            self.kv_cache.copy_(make_random_tensor(*self.kv_cache.shape))
            if backend.formats.kv.is_quantized:
                self.kv_cache[..., -BLOCK_SIZE:] /= 40  # the scales
        else:
            self.kv_cache.fill_(torch.nan)

    def run_range(self, start, end, other_sequence_count=0):
        """Returns the output for positions `start` to `end`. The batch also has
        `other_sequence_count` sequences of one token each."""
        backend = self.backend
        chunks = [
            (array("i", [0]), 0, array("i", [self.block_count + index]))
            for index in range(other_sequence_count)
        ]
        block_table = array("i", reversed(range(self.block_count)))
        chunks.append((array("i", [0] * (end - start)), start, block_table))
        inputs = ForwardBatch.from_chunks(chunks, logit_indices=[0])
        row_count = len(inputs.token_ids)
        rows = slice(other_sequence_count, row_count)
        if backend.name == "cuda":
            graph_size = backend.graph_runner.get_graph_size(row_count, logit_row_count=1)
            backend.graph_runner.upload_batch(inputs, graph_size)
            inputs = backend.graph_runner.get_inputs(graph_size)
            row_count = graph_size.token_count
            self.was_split = bool(inputs.first_partial_indices[rows.start] >= 0)
        device = backend.device
        qkv = torch.zeros(
            row_count, self.qkv.shape[1], dtype=device.dtype, device=device.device_type
        )
        qkv[rows] = self.qkv[start:end].to(qkv)
        output = backend.attention(
            qkv,
            self.qk_norms,
            self.key_bias,
            self.cos_sin_cache,
            self.kv_cache,
            inputs,
            self.sliding_window,
            self.gated,
        )
        return output[rows].cpu().float()


def make_random_qkv(backend, token_count):
    """Returns qkv, and views of its keys and of its values."""
    heads = backend.heads
    query_size = heads.num_query_heads * heads.head_dim
    kv_size = heads.num_kv_heads * heads.head_dim
    qkv = make_random_tensor(token_count, query_size + 2 * kv_size)
    _, keys, values = qkv.split([query_size, kv_size, kv_size], dim=1)
    return qkv, keys, values


def set_max_partial_count(backend, max_partial_count):
    """A `max_partial_count` of 0 disables split-KV."""
    graph_runner = backend.graph_runner
    graph_runner.partitioner = graph_runner.partitioner._replace(
        max_partial_count=max_partial_count
    )


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("dtype", "head_dim", "variant"),
    [
        (torch.float32, 24, "qk norms"),
        (torch.float32, 136, "key bias"),
        (torch.float16, 64, "tiny values"),
        (HALF_DTYPE, 128, "key bias"),
    ],
    ids=str,
)
def test_an_8_bit_cache_matches_the_reference(dtype, head_dim, variant):
    backend = make_cuda_backend(dtype, kv_format="int8", head_dim=head_dim)
    token_count = 8 if variant == "qk norms" else 16
    qkv, keys, values = make_random_qkv(backend, token_count)
    options = {}
    if variant == "qk norms":
        options["qk_norms"] = tuple(1 + make_random_tensor(2, head_dim) / 4)
    elif variant == "key bias":
        options["key_bias"] = make_random_tensor(keys.shape[1], seed=1)
    else:
        values *= 3e-4  # a scale times a softmax weight is then a small float16 subnormal

    def prefill_and_decode(backend):
        harness = AttentionHarness(backend, qkv, **options)
        prefill_output = harness.run_range(0, token_count - 1)
        return torch.cat([prefill_output, harness.run_range(token_count - 1, token_count)])

    output = prefill_and_decode(backend)
    expected = prefill_and_decode(make_reference_backend(backend))
    row_errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
    # The median ignores rows in which a value was quantized in the other direction.
    assert row_errors.median() < max(2e-6, 2 * torch.finfo(dtype).eps)
    assert row_errors.max() < 0.01


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_large_key_bias_causes_no_more_error_in_8_bits_than_in_16(dtype):
    config = {"head_dim": 128, "num_attention_heads": 1} | ONE_KV_HEAD
    int8_backend = make_cuda_backend(dtype, kv_format="int8", **config)
    half_backend = make_cuda_backend(dtype, **config)
    qkv, keys, _ = make_random_qkv(half_backend, 32)
    # As in Qwen2.5, the large entries are in RoPE's low-frequency pairs. The keys are only the
    # bias, so that their own quantization error does not hide the error of the bias's term.
    bias = make_random_tensor(128, seed=1).to(dtype).float()
    bias[[44, 48, 63, 108, 115, 126]] = torch.tensor([300.0, -410, 420, -250, 330, 190])
    keys[:] = bias
    qkv = qkv.to(dtype)

    def run_attention(backend, key_bias=None):
        return AttentionHarness(backend, qkv, key_bias, position_stride=2).run_range(0, 32)

    exact = run_attention(make_reference_backend(make_cuda_backend(**config)))
    int8_reference = make_reference_backend(make_cuda_backend(kv_format="int8", **config))
    with_exact_keys = run_attention(int8_reference, bias)
    error_with_separate_bias = compute_relative_error(
        run_attention(int8_backend, bias), with_exact_keys
    )
    error_with_cached_bias = compute_relative_error(run_attention(int8_backend), with_exact_keys)
    error_in_16_bits = compute_relative_error(run_attention(half_backend), exact)
    assert error_with_separate_bias < error_in_16_bits < error_with_cached_bias
    qkv[:, 63] += 200  # queries whose product with the bias overflows float16
    assert run_attention(int8_backend, bias).isfinite().all()


def test_a_nan_in_an_8_bit_cache_propagates_to_the_output():
    backend = make_cuda_backend(kv_format="int8", num_attention_heads=1, **ONE_KV_HEAD)
    qkv, keys, _ = make_random_qkv(backend, 2)
    keys[1, 3] = torch.nan
    output = AttentionHarness(backend, qkv).run_range(0, 2)
    assert output[0].isfinite().all()
    assert output[1].isnan().all()


@pytest.mark.parametrize(
    ("gpu_name", "dtype", "kv_format", "has_key_bias"),
    [
        ("T4", torch.float16, "auto", False),
        ("H100", HALF_DTYPE, "auto", False),
        ("A100", torch.float16, "int8", True),
        ("H100", HALF_DTYPE, "int8", False),
    ],
    ids=str,
)
def test_attention_is_bit_identical_with_or_without_split_kv_and_in_any_chunks(
    monkeypatch, gpu_name, dtype, kv_format, has_key_bias
):
    monkeypatch.setattr(np, "matmul", matmul_in_fixed_order)
    capability = GPU_PROPERTIES[gpu_name].compute_capability
    backend = make_cuda_backend(
        dtype,
        kv_format=kv_format,
        step_limits=make_step_limits(max_tokens=32, max_sequences=17),
        gpu_overrides={"compute_capability": capability, "sm_count": 2},
        num_attention_heads=3,
        **ONE_KV_HEAD,
    )
    qkv, _, _ = make_random_qkv(backend, 300)
    key_bias = make_random_tensor(backend.heads.head_dim) if has_key_bias else None
    harness = AttentionHarness(backend, 3 * qkv, key_bias, random_cache=True)
    partial_capacity = backend.graph_runner.partitioner.max_partial_count
    expected = harness.run_range(250, 266)
    for start, end, other_count in ((265, 266, 0), (256, 257, 1), (255, 256, 0), (253, 258, 3)):
        for max_partial_count in (0, partial_capacity):
            set_max_partial_count(backend, max_partial_count)
            output = harness.run_range(start, end, other_sequence_count=other_count)
            assert output.equal(expected[start - 250 : end - 250])
            assert harness.was_split == (max_partial_count > 0 and end > PARTITION_TOKENS)


@pytest.mark.parametrize(("kv_format", "gated"), [("auto", True), ("auto", False), ("int8", True)])
def test_a_sliding_window_is_correct_and_bit_identical_with_or_without_split_kv(
    monkeypatch, kv_format, gated
):
    """The start of the window crosses a partition boundary within one tile."""
    monkeypatch.setattr(np, "matmul", matmul_in_fixed_order)
    length = 2 * PARTITION_TOKENS + 20
    backend = make_cuda_backend(
        torch.float16,
        kv_format=kv_format,
        step_limits=make_step_limits(max_tokens=16, max_sequences=4, max_context_tokens=length),
        num_attention_heads=3,
        **ONE_KV_HEAD,
    )
    heads_per_row = 8 if gated else 5
    qkv = make_random_tensor(length, heads_per_row * backend.heads.head_dim)
    options = {"random_cache": True, "sliding_window": PARTITION_TOKENS + 16, "gated": gated}
    harness = AttentionHarness(backend, qkv, **options)
    partial_capacity = backend.graph_runner.partitioner.max_partial_count
    chunk_output = harness.run_range(length - 12, length)
    assert harness.was_split
    for position in (length - 1, length - 10):
        for max_partial_count in (0, partial_capacity):
            set_max_partial_count(backend, max_partial_count)
            output = harness.run_range(position, position + 1)
            assert output.equal(chunk_output[None, position - length])
    if kv_format == "auto":  # the layout of an 8-bit page is backend-specific
        reference = AttentionHarness(make_reference_backend(backend), qkv, **options)
        assert compute_relative_error(chunk_output, reference.run_range(length - 12, length)) < 2e-3


def test_many_partitions_are_merged_in_order(monkeypatch):
    monkeypatch.setattr(np, "matmul", matmul_in_fixed_order)
    length = 9 * PARTITION_TOKENS + 5
    step_limits = make_step_limits(max_tokens=2, max_sequences=2, max_context_tokens=length)
    backend = make_cuda_backend(torch.float16, step_limits=step_limits, **ONE_KV_HEAD)
    qkv, _, _ = make_random_qkv(backend, length)
    harness = AttentionHarness(backend, 3 * qkv, random_cache=True)
    split_output = harness.run_range(length - 2, length)
    assert harness.was_split
    set_max_partial_count(backend, 0)
    unsplit_output = harness.run_range(length - 2, length)
    assert not harness.was_split
    assert split_output.equal(unsplit_output)
