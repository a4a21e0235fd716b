"""The cuda backend's kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from batchscope.backends import make_backend
from batchscope.backends.cuda import sampler, tuning
from batchscope.backends.cuda.backend import CudaBackend
from batchscope.model.loading.source import find_model
from batchscope.model_config.parsing import BUILT_IN_CONFIGS, parse_model_config
from batchscope.scheduler.sequence import SamplingParams
from batchscope.utils.errors import SetupError
from batchscope.worker import kernel_check
from batchscope.worker.kernel_check import validate_kernels
from batchscope.worker.sampling.metadata import build_sampling_metadata
from support.checkpoints import compute_reference_logits, make_model, save_checkpoint
from support.cuda_backends import (
    HALF_DTYPE,
    HAS_BFLOAT16,
    HAS_GPU,
    ONE_KV_HEAD,
    make_cuda_backend,
    make_step_limits,
)
from support.engines import compute_all_logits, make_decoder, make_device, make_random_token_ids
from support.gpus import GPU_PROPERTIES, InterpreterDevice, original_select_kernels

FORMAT_CASES = [(torch.float32, "auto", "auto"), (torch.float16, "int4", "int8")]
if HAS_BFLOAT16:
    FORMAT_CASES.append((torch.bfloat16, "int8", "auto"))


@pytest.mark.parametrize(("dtype", "weight_format", "kv_format"), FORMAT_CASES, ids=str)
def test_every_kernel_matches_the_reference(dtype, weight_format, kv_format, monkeypatch):
    if not HAS_GPU:  # test_attention.py covers the longer contexts
        monkeypatch.setattr(kernel_check, "SEQUENCE_LENGTH", 40 if dtype == torch.float32 else 12)
    backend = make_cuda_backend(dtype, weight_format, kv_format, model_type="qwen3", head_dim=24)
    assert kernel_check.measure_logit_error(backend) < kernel_check.LOGIT_TOLERANCE[dtype]


@pytest.mark.parametrize("model_type", ["smollm3", "qwen2"] if HAS_GPU else ["qwen2"])
def test_logits_match_transformers(tmp_path, model_type):
    config = {"no_rope_layers": [1, 0], "pad_token_id": None} if model_type == "smollm3" else {}
    save_checkpoint(tmp_path, model_type, tie_word_embeddings=model_type == "qwen2", **config)
    token_ids = make_random_token_ids(45)
    logits = compute_all_logits(make_decoder(tmp_path, "cuda", max_sequences=1), token_ids)
    expected = compute_reference_logits(tmp_path, token_ids)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_a_quantized_model_with_a_large_key_bias_matches_the_reference(tmp_path):
    model = make_model("qwen2", tie_word_embeddings=True)
    model.model.layers[0].self_attn.k_proj.bias.data[[5, 11, 17]] = 400.0
    model_config = find_model(str(save_checkpoint(tmp_path, model=model))).model_config
    formats = model_config.resolve_formats("cuda", "float32", "int8", "int8")
    token_ids = make_random_token_ids(9)
    decoder = make_decoder(tmp_path, "cuda", max_sequences=1, formats=formats)
    assert [attention.key_bias is not None for attention, _ in decoder.layers] == [True, False]
    logits = compute_all_logits(decoder, token_ids, chunk_sizes=(8, 1))
    expected = compute_all_logits(make_decoder(tmp_path, "reference", formats=formats), token_ids)
    # A value that is quantized in the other direction moves a logit by more than float32's error.
    torch.testing.assert_close(logits, expected, atol=5e-3, rtol=0)


def test_the_sampler_parallelizes_one_row_and_its_scratch_fits_in_the_l2_cache(monkeypatch):
    model_config = parse_model_config(BUILT_IN_CONFIGS["llama-3.1-8b"])
    step_limits = make_step_limits(max_tokens=1, max_sequences=1, max_context_tokens=32)
    backend = make_backend("cuda", InterpreterDevice(torch.float16), model_config, step_limits)
    program_counts = {}
    scratch_bytes = {}

    def record_launch(kernel_name, logits, *other_tensors, grid, warmup, **constants):
        program_counts[kernel_name] = np.prod(grid)
        scratch_bytes[kernel_name] = sum(tensor.nbytes for tensor in other_tensors)

    def sample_rows(row_count):
        metadata = build_sampling_metadata([SamplingParams()] * row_count, [0] * row_count)
        backend.sample(torch.empty(row_count, model_config.vocab_size), metadata)

    monkeypatch.setattr(sampler.summarize_groups_kernel, "run", partial(record_launch, "summarize"))
    monkeypatch.setattr(sampler.sample_kernel, "run", partial(record_launch, "sample"))
    sample_rows(1)
    assert program_counts["summarize"] > 0.9 * GPU_PROPERTIES["H100"].sm_count
    sample_rows(256)
    assert scratch_bytes["sample"] < min(gpu.l2_bytes for gpu in GPU_PROPERTIES.values())


@pytest.mark.skipif(not HAS_GPU, reason="the interpreter's matmuls are the CPU's")
@pytest.mark.parametrize(
    ("weight_format", "kv_format"), [("auto", "auto"), ("int8", "int8"), ("int4", "auto")]
)
def test_the_whole_decoder_is_batch_invariant(weight_format, kv_format, monkeypatch):
    monkeypatch.setattr(tuning, "select_kernels", original_select_kernels)
    model_config = parse_model_config(BUILT_IN_CONFIGS["llama-3.1-8b"] | {"vocab_size": 4096})
    device = make_device("cuda", HALF_DTYPE)
    formats = model_config.resolve_formats("cuda", device.dtype_name, weight_format, kv_format)
    step_limits = make_step_limits(max_tokens=1, max_sequences=1)
    backend = make_backend("cuda", device, model_config, step_limits, formats)
    batch_sizes = [1, 2, 9, 17, 64, 256]
    chunk_sizes = [7, 100, 2100]
    assert kernel_check.find_batch_invariance_violations(backend, batch_sizes, chunk_sizes) == []


def test_graphs_match_the_reference_at_bucket_boundaries_and_after_the_batch_shrinks():
    backend = make_cuda_backend(num_attention_heads=2, **ONE_KV_HEAD)
    decoder = kernel_check.build_small_decoder(backend, "cuda", 40, 18)
    reference = kernel_check.build_small_decoder(backend, "reference", 40, 18)
    context_lengths = Counter()
    # In each step, sequence 0 has `first_chunk_tokens` new tokens, and every other sequence one.
    steps = [(1, 1), (2, 1), (3, 1), (1, 4), (5, 1), (8, 10), (16, 1), (18, 1), (3, 1)]
    for batch_size, first_chunk_tokens in steps:
        chunks = []
        for sequence_index in range(batch_size):
            start = context_lengths[sequence_index]
            context_lengths[sequence_index] += first_chunk_tokens if sequence_index == 0 else 1
            chunks.append((sequence_index, start, context_lengths[sequence_index]))
        logits = kernel_check.run_chunks(decoder, chunks)
        torch.testing.assert_close(logits, kernel_check.run_chunks(reference, chunks))
    for kv_cache, expected in zip(decoder.kv_caches, reference.kv_caches):  # padding wrote nothing
        torch.testing.assert_close(kv_cache, expected, equal_nan=True)


def test_an_incorrect_kernel_fails_the_startup_check(monkeypatch):
    backend = make_cuda_backend(num_attention_heads=2, **ONE_KV_HEAD)
    original_swiglu = CudaBackend.swiglu
    monkeypatch.setattr(kernel_check, "SEQUENCE_LENGTH", 12)
    monkeypatch.setattr(
        CudaBackend, "swiglu", lambda *arguments: 1.01 * original_swiglu(*arguments)
    )
    with pytest.raises(SetupError, match="disagree with the reference"):
        validate_kernels(backend)
