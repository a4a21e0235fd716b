"""int8 and int4 weights and the int8 KV cache, on the reference and cpu backends."""

from array import array

import pytest
import torch

from batchscope.backends import make_backend
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cpu.dot import LIMIT_INPUT_PAIR_SUMS
from batchscope.cost_model.counting import StepCostCounter
from batchscope.diagnostics import quality
from batchscope.model.loading import outliers, weight_loader
from batchscope.model.loading.checkpoint import SafetensorsCheckpoint
from batchscope.model.loading.lora import LoraMergedWeights
from batchscope.model.loading.source import find_model, find_model_config
from batchscope.model_config.formats import FLOAT_FORMATS
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE
from batchscope.scheduler.sequence import FAILED_TOKEN_ID
from batchscope.worker import kernel_check
from support.checkpoints import compute_reference_logits, make_model, save_checkpoint
from support.engines import EngineHarness, compute_all_logits, make_device, make_random_token_ids
from support.gguf_quantization import compute_logprobs_by_format
from support.model_checks import TOKEN_IDS, make_quantized_decoder, save_adapter
from support.servers import SMOLLM2_MODEL_ID

# Keyword arguments for save_checkpoint.
CHECKPOINT_VARIANTS = {
    "all biases": {"attention_bias": True, "mlp_bias": True},
    "tied, head_dim 96": {"model_type": "qwen3", "head_dim": 96, "tie_word_embeddings": True},
}
# The largest mean relative error of the logits, by (weight format, KV format).
MAX_ERROR_BY_FORMATS = {
    ("int8", "auto"): 0.06,
    ("int4", "auto"): 0.45,
    ("auto", "int8"): 0.03,
    ("int8", "int8"): 0.06,
    ("int4", "int8"): 0.45,
}
FORMAT_PAIRS = list(MAX_ERROR_BY_FORMATS)


def compute_relative_errors(logits, expected):
    """One relative L2 error per row."""
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


def compute_kl_divergence(reference_logits, logits):
    return quality.compute_divergence(reference_logits.log_softmax(1), logits.log_softmax(1)).kl


@pytest.mark.parametrize("weight_format", ["int8", "int4"])
@pytest.mark.parametrize("variant", CHECKPOINT_VARIANTS)
def test_integer_matmuls_match_the_reference_backend(tmp_path, variant, weight_format):
    """Each row is a separate sequence, so an input that the two backends round differently affects
    only its own row."""
    save_checkpoint(tmp_path, **CHECKPOINT_VARIANTS[variant])
    chunks = [(array("i", [8 * index]), 0, array("i", [index])) for index in range(31)]
    batch = ForwardBatch.from_chunks(chunks, logit_indices=range(31))
    logits = make_quantized_decoder(tmp_path, weight_format, backend_name="cpu")(batch)
    expected = make_quantized_decoder(tmp_path, weight_format, backend_name="reference")(batch)
    errors = compute_relative_errors(logits, expected)
    if LIMIT_INPUT_PAIR_SUMS:
        assert errors.max() < 0.1
    else:
        assert errors.quantile(0.8) < 1e-5
        assert errors.max() < 0.05


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize("variant", CHECKPOINT_VARIANTS)
def test_logit_error_of_each_format_is_in_its_expected_range(tmp_path, variant, backend_name):
    save_checkpoint(tmp_path, **CHECKPOINT_VARIANTS[variant])
    expected = compute_reference_logits(tmp_path, TOKEN_IDS)
    for (weight_format, kv_format), max_error in MAX_ERROR_BY_FORMATS.items():
        decoder = make_quantized_decoder(tmp_path, weight_format, kv_format, backend_name)
        error = compute_relative_errors(compute_all_logits(decoder, TOKEN_IDS), expected).mean()
        assert max_error / 10 < error < max_error, (weight_format, kv_format)


def test_smoothing_a_norm_weight_into_its_matrix_preserves_the_logits(tmp_path, monkeypatch):
    model = make_model()
    model.model.layers[0].input_layernorm.weight.data[7] = -30
    model.model.layers[0].self_attn.q_proj.weight.data[:, 7] /= 30
    expected = compute_reference_logits(save_checkpoint(tmp_path, model=model), TOKEN_IDS)
    # The loader smooths only int4 matrices. This makes it smooth float32 matrices instead.
    monkeypatch.setattr(weight_loader, "INT4", FLOAT_FORMATS["float32"])
    decoder = make_quantized_decoder(tmp_path, backend_name="reference")
    first_attention, _ = decoder.layers[0]
    assert first_attention.norm[7].abs() < 6
    torch.testing.assert_close(compute_all_logits(decoder, TOKEN_IDS), expected, atol=1e-3, rtol=0)


def make_model_with_large_key_bias():
    """The key bias has a norm of 800, as in Qwen2.5. It is on two low-frequency RoPE channels in
    the first layer, and on all channels in the second."""
    model = make_model("qwen2", hidden_size=128, num_attention_heads=2, num_key_value_heads=1)
    first_bias, second_bias = (layer.self_attn.k_proj.bias.data for layer in model.model.layers)
    first_bias[[30, 63]] = torch.tensor([-500.0, 620.0])
    second_bias *= 800 / second_bias.norm()
    return model


def make_model_with_unbalanced_qk_norms():
    model = make_model("qwen3", head_dim=64)
    for layer in model.model.layers:
        layer.self_attn.k_norm.weight.data[[5, 37]] *= 300
        layer.self_attn.q_norm.weight.data[[5, 37]] /= 300
    return model


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("make_outlier_model", "mitigation_name", "disabled_mitigation"),
    [
        (make_model_with_large_key_bias, "has_large_bias", lambda *_: False),
        (make_model_with_unbalanced_qk_norms, "balance_qk_norms", lambda *norms: norms),
    ],
    ids=["key bias", "QK-norm"],
)
def test_key_outliers_do_not_degrade_the_int8_kv_cache(
    tmp_path, monkeypatch, make_outlier_model, mitigation_name, disabled_mitigation, backend_name
):
    model = make_outlier_model()
    for layer in model.model.layers:  # otherwise these layers would amplify any small error
        layer.self_attn.q_proj.weight.data *= 0.3
        layer.self_attn.o_proj.weight.data *= 0.1
        layer.mlp.down_proj.weight.data *= 0.1
    model.lm_head.weight.data *= 0.5
    expected = compute_reference_logits(save_checkpoint(tmp_path, model=model), TOKEN_IDS)

    def measure_kl_divergence():
        decoder = make_quantized_decoder(tmp_path, kv_format="int8", backend_name=backend_name)
        return compute_kl_divergence(expected, compute_all_logits(decoder, TOKEN_IDS))

    assert measure_kl_divergence() < 2e-4
    monkeypatch.setattr(outliers, mitigation_name, disabled_mitigation)
    assert measure_kl_divergence() > 1e-3


@pytest.mark.parametrize(("weight_format", "kv_format"), FORMAT_PAIRS)
def test_every_format_is_batch_invariant(tmp_path, weight_format, kv_format):
    # With the kernel check's random weights, Qwen2 has a large key bias.
    model_config = find_model_config(str(save_checkpoint(tmp_path, "qwen2")))
    formats = model_config.resolve_formats("cpu", "float32", weight_format, kv_format)
    step_limits = StepLimits(max_tokens=1, max_sequences=1, max_logit_rows=1, max_context_tokens=32)
    backend = make_backend("cpu", make_device("cpu"), model_config, step_limits, formats)
    violations = kernel_check.find_batch_invariance_violations(
        backend, batch_sizes=(1, 2, 3, 7, 8, 9, 33, 70), chunk_sizes=(1, 7, 32, 100, 600)
    )
    assert violations == []


def test_logits_are_bit_identical_after_a_prefix_cache_hit_and_preemption(tiny):
    decoder = make_quantized_decoder(tiny, weight_format="int8", kv_format="int8")
    prompt = make_random_token_ids(70)
    baseline_harness = EngineHarness(decoder)
    baseline_harness.submit(9, prompt, seed=1, max_tokens=60).run_until_idle()

    harness = EngineHarness(decoder, max_step_tokens=23, block_count=7)
    harness.submit(0, prompt[:65], max_tokens=1).run_until_idle()
    harness.submit(1, [3] * 30, max_tokens=90)
    harness.submit(9, prompt, seed=1, max_tokens=60).run_until_idle()
    assert harness.was_preempted(9)
    assert harness.get_outputs(9)[0].num_cached_tokens == 64
    assert torch.stack(harness.logits[9]).equal(torch.stack(baseline_harness.logits[9]))


def test_nan_propagates_through_quantization(tmp_path):
    model = make_model()
    model.model.layers[0].input_layernorm.weight.data[3] = torch.nan
    save_checkpoint(tmp_path, model=model)
    sampling_metadata = torch.zeros(1, 5).numpy()
    for weight_format, kv_format in FORMAT_PAIRS:
        decoder = make_quantized_decoder(tmp_path, weight_format, kv_format)
        logits = compute_all_logits(decoder, TOKEN_IDS[:1])
        assert decoder.backend.sample(logits, sampling_metadata).tolist() == [FAILED_TOKEN_ID]


def test_adapter_is_merged_before_quantization(tiny, tmp_path):
    expected = save_adapter(tmp_path)
    merged_weights = LoraMergedWeights(SafetensorsCheckpoint(tiny), tmp_path)
    decoder = make_quantized_decoder(tiny, weight_format="int8", weights=merged_weights)
    base_logits = compute_reference_logits(tiny, TOKEN_IDS)
    assert compute_relative_errors(compute_all_logits(decoder, TOKEN_IDS), expected).mean() < 0.15
    assert compute_relative_errors(base_logits, expected).mean() > 0.5


@pytest.mark.parametrize(("weight_format", "kv_format"), FORMAT_PAIRS)
def test_counted_bytes_equal_allocated_bytes(tmp_path, weight_format, kv_format):
    save_checkpoint(tmp_path, hidden_size=192, intermediate_size=320, vocab_size=320, head_dim=64)
    decoder = make_quantized_decoder(tmp_path, weight_format, kv_format)
    matrices = [decoder.lm_head]
    for attention, mlp in decoder.layers:
        matrices += [attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj]
    matrix_bytes = sum(
        tensor.nbytes
        for matrix in matrices
        for tensor in (matrix.weight, matrix.input_scales)
        if tensor is not None
    )
    norm_bytes = 5 * 192 * 4
    kv_block_bytes = sum(kv_cache[0].nbytes for kv_cache in decoder.kv_caches)

    cost_counter = StepCostCounter(decoder.backend.model_config, decoder.backend.formats)
    step_cost = cost_counter.compute_decode_cost(batch_size=3, num_computed_tokens=50)
    assert step_cost.total.weight_bytes == matrix_bytes
    assert cost_counter.weight_bytes == matrix_bytes + decoder.embedding.weight.nbytes + norm_bytes
    assert cost_counter.count_kv_bytes(BLOCK_SIZE) == kv_block_bytes


def test_quality_check_has_no_texts_for_a_checkpoint_without_a_tokenizer(tmp_path):
    make_model().save_pretrained(tmp_path)
    assert quality.tokenize_texts(find_model(str(tmp_path)), max_context_tokens=64) == []


def test_kl_divergence_against_llama_cpp_formats():
    texts = quality.tokenize_texts(find_model(SMOLLM2_MODEL_ID), max_context_tokens=96)
    baseline_logprobs = compute_logprobs_by_format(SMOLLM2_MODEL_ID, texts)

    def compute_kl_by_text(logprobs_by_text):
        pairs = zip(baseline_logprobs["float32"], logprobs_by_text)
        return torch.tensor([compute_kl_divergence(*pair) for pair in pairs])

    def measure_kl_by_text(**formats):
        decoder = make_quantized_decoder(SMOLLM2_MODEL_ID, dtype="bfloat16", **formats)
        return compute_kl_by_text(quality.compute_logprobs(decoder, text) for text in texts)

    q8_0_kl = compute_kl_by_text(baseline_logprobs["Q8_0"])
    q4_0_kl = compute_kl_by_text(baseline_logprobs["Q4_0"])
    int8_weights_kl = measure_kl_by_text(weight_format="int8")
    int4_weights_kl = measure_kl_by_text(weight_format="int4")
    int8_kv_kl = measure_kl_by_text(kv_format="int8")
    assert (int8_weights_kl <= 1.5 * q8_0_kl).all()
    assert (int4_weights_kl <= q4_0_kl).all()
    assert (int8_kv_kl <= 0.001).all()
