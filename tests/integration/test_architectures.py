"""MoE, linear attention and sliding windows: against transformers, and in published layouts."""

import json
import statistics
from array import array

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from batchscope.backends.batch import ForwardBatch
from batchscope.cost_model.counting import StepCostCounter
from batchscope.model.loading.checkpoint import open_weights
from batchscope.model.loading.lora import LoraMergedWeights
from batchscope.model.loading.source import find_model
from batchscope.model_config.workload import StepWorkload
from batchscope.utils.errors import SetupError
from batchscope.worker import kernel_check
from support.checkpoints import (
    ARCHITECTURE_CONFIGS,
    BASE_CONFIG,
    compute_model_logits,
    compute_reference_logits,
    make_byte_tokenizer,
    make_model,
    randomize_weights,
    save_checkpoint,
    update_json_file,
)
from support.engines import EngineHarness, make_decoder, make_random_token_ids
from support.model_checks import TOKEN_IDS, assert_logits_match, make_quantized_decoder

BACKEND_NAMES = ["reference", "cpu"]
# Keyword arguments for save_checkpoint.
CHECKPOINT_VARIANTS = ARCHITECTURE_CONFIGS | {
    "window in one layer": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "experts with norm_topk_prob": ARCHITECTURE_CONFIGS["experts"] | {"norm_topk_prob": True},
    "linear with yarn, biases and a longer convolution": {
        **ARCHITECTURE_CONFIGS["linear"],
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.5,
        },
        "attention_bias": True,
        "linear_conv_kernel_dim": 5,
        "linear_num_value_heads": 2,
    },
}
VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 72,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
# Each case is (architecture, weight format, KV format).
UNQUANTIZED_CASES = [(architecture, "auto", "auto") for architecture in ARCHITECTURE_CONFIGS]
QUANTIZED_CASES = [
    ("window", "int8", "int8"),
    ("linear with experts", "int8", "int8"),
    ("linear with experts", "int4", "auto"),
]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A checkpoint directory for each key of ARCHITECTURE_CONFIGS."""
    return {
        architecture: save_checkpoint(tmp_path_factory.mktemp("architecture"), **config)
        for architecture, config in ARCHITECTURE_CONFIGS.items()
    }


def make_multimodal_model(architecture, tie_word_embeddings=False):
    """Qwen3.5 as it is published: a language model and a vision tower."""
    text_config = BASE_CONFIG | ARCHITECTURE_CONFIGS[architecture]
    model_type = text_config.pop("model_type").removesuffix("_text")
    torch.manual_seed(0)
    hf_config = AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=VISION_CONFIG,
        tie_word_embeddings=tie_word_embeddings,
    )
    return randomize_weights(AutoModelForImageTextToText.from_config(hf_config).eval())


def save_multimodal_checkpoint(directory, model, **save_options):
    """Save `model` like a published Qwen3.5 checkpoint: with a multi-token prediction (mtp) tensor
    and without generation_config.json. Returns the model's own tensors."""
    model.save_pretrained(directory, **save_options)
    make_byte_tokenizer().save_pretrained(directory)
    (directory / "generation_config.json").unlink()
    weights_path = directory / "model.safetensors"
    tensors = load_file(weights_path)
    save_file(tensors | {"mtp.layers.0.mlp.experts.down_proj": torch.ones(2, 2, 2)}, weights_path)
    return tensors


def split_fused_experts(fused_name, fused_tensor, suffix):
    """Convert a tensor in transformers' fused layout to one tensor per expert and projection."""
    prefix, _, fused_projection = fused_name.rpartition(".")
    if fused_projection == "gate_up_proj":
        projections = ["gate_proj", "up_proj"]
    else:
        projections = [fused_projection]
    return {
        f"{prefix}.{expert_index}.{projection}.{suffix}": tensor.clone()
        for expert_index, expert_tensor in enumerate(fused_tensor)
        for projection, tensor in zip(projections, expert_tensor.chunk(len(projections)))
    }


def make_cost_counter(decoder):
    return StepCostCounter(decoder.backend.model_config, decoder.backend.formats)


@pytest.mark.parametrize("variant", CHECKPOINT_VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    save_checkpoint(tmp_path, **CHECKPOINT_VARIANTS[variant])
    expected = compute_reference_logits(tmp_path, TOKEN_IDS)
    for backend_name in BACKEND_NAMES:
        assert_logits_match(tmp_path, expected, backend_name)


@pytest.mark.parametrize(
    ("architecture", "tie_word_embeddings"), [("linear", True), ("linear with experts", False)]
)
def test_qwen3_5_in_its_published_layout(tmp_path, architecture, tie_word_embeddings):
    model = make_multimodal_model(architecture, tie_word_embeddings)
    tensors = save_multimodal_checkpoint(tmp_path, model, save_original_format=False)
    assert {name.split(".")[1] for name in tensors} >= {"visual", "language_model"}
    has_fused_experts = "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    assert has_fused_experts == (architecture == "linear with experts")
    assert "text_config" in json.loads((tmp_path / "config.json").read_text())
    assert_logits_match(tmp_path, compute_model_logits(model, TOKEN_IDS), "reference")
    assert find_model(str(tmp_path)).eos_token_ids == (257,)


@pytest.mark.parametrize("is_fused", [False, True])
def test_fp8_experts(tmp_path, is_fused):
    """Qwen saves a tensor per expert. transformers fuses a layer's experts into one tensor."""
    block_size = 4
    model = make_multimodal_model("linear with experts")
    save_multimodal_checkpoint(tmp_path, model, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in model.named_parameters():
        if ".experts." not in name:
            continue
        num_experts, out_features, in_features = weight.shape
        scale_shape = (num_experts, out_features // block_size, in_features // block_size)
        scales = 0.001 + torch.rand(scale_shape) / 100
        element_scales = scales.repeat_interleave(block_size, 1).repeat_interleave(block_size, 2)
        quantized_values = (weight.data / element_scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        weight.data = quantized_values.float() * element_scales
        del tensors[name]
        if is_fused:
            tensors |= {name: quantized_values, f"{name}_scale_inv": scales}
        else:
            tensors |= split_fused_experts(name, quantized_values, suffix="weight")
            tensors |= split_fused_experts(name, scales, suffix="weight_scale_inv")
    save_file(tensors, tmp_path / "model.safetensors")
    quantization_config = {"quant_method": "fp8", "weight_block_size": [block_size, block_size]}
    update_json_file(tmp_path / "config.json", quantization_config=quantization_config)
    assert_logits_match(tmp_path, compute_model_logits(model, TOKEN_IDS), "reference")


def save_multimodal_adapter(directory, model, **lora_options):
    """Save a random LoRA adapter for `model`, and return the peft model."""
    lora_config = peft.LoraConfig(
        r=4,
        init_lora_weights=False,
        target_modules=["q_proj", "k_proj", "in_proj_qkv", "out_proj", "qkv"],
        **lora_options,
    )
    peft_model = peft.get_peft_model(model, lora_config).eval()
    peft_model.save_pretrained(directory)
    return peft_model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trained_on", ["multimodal model", "language model"])
def test_adapter_is_merged_into_a_multimodal_checkpoint(tmp_path, trained_on):
    base_directory = tmp_path / "base"
    model = make_multimodal_model("linear with experts")
    save_multimodal_checkpoint(base_directory, model)
    if trained_on == "language model":
        model = AutoModelForCausalLM.from_pretrained(base_directory)
    expected = compute_model_logits(save_multimodal_adapter(tmp_path, model), TOKEN_IDS)
    merged_weights = LoraMergedWeights(open_weights(find_model(str(base_directory))), tmp_path)
    assert_logits_match(base_directory, expected, "reference", weights=merged_weights)


@pytest.mark.filterwarnings("ignore")
def test_adapter_for_fused_experts_is_rejected(tmp_path):
    base_directory = tmp_path / "base"
    model = make_multimodal_model("linear with experts")
    save_multimodal_checkpoint(base_directory, model)
    save_multimodal_adapter(tmp_path, model, target_parameters=["mlp.experts.down_proj"])
    base_weights = open_weights(find_model(str(base_directory)))
    with pytest.raises(SetupError, match=r"target_parameters.*Merge it with peft"):
        LoraMergedWeights(base_weights, tmp_path)


@pytest.mark.parametrize(("architecture", "weight_format", "kv_format"), QUANTIZED_CASES)
def test_quantized_formats_match_the_reference_backend(
    checkpoints, architecture, weight_format, kv_format
):
    backend = make_quantized_decoder(
        checkpoints[architecture], weight_format, kv_format, dtype="bfloat16"
    ).backend
    assert kernel_check.measure_logit_error(backend) < kernel_check.get_logit_tolerance(backend)
    assert not kernel_check.find_batch_invariance_violations(
        backend, batch_sizes=(2, 9), chunk_sizes=(7, 100)
    )


def test_sliding_window_with_an_int8_kv_cache_that_excludes_the_key_bias(tmp_path):
    save_checkpoint(tmp_path, "qwen2", use_sliding_window=True, max_window_layers=0)
    backend = make_quantized_decoder(tmp_path, kv_format="int8", dtype="bfloat16").backend
    assert kernel_check.measure_logit_error(backend) < kernel_check.get_logit_tolerance(backend)


@pytest.mark.parametrize(
    ("architecture", "weight_format", "kv_format"), UNQUANTIZED_CASES + QUANTIZED_CASES
)
def test_logits_are_bit_identical_under_batching_chunking_caching_and_preemption(
    checkpoints, architecture, weight_format, kv_format
):
    decoder = make_quantized_decoder(
        checkpoints[architecture],
        weight_format,
        kv_format,
        dtype="bfloat16",
        max_sequences=24,
        block_count=130,
    )
    prompt = TOKEN_IDS[:110]
    sampling_params = {"max_tokens": 30, "seed": 1}
    baseline_harness = EngineHarness(decoder).submit(0, prompt, **sampling_params).run_until_idle()
    expected = torch.stack(baseline_harness.logits[0])

    def assert_identical_logits(harness, sequence_id=0):
        harness.submit(sequence_id, prompt, **sampling_params).run_until_idle()
        assert torch.stack(harness.logits[sequence_id]).equal(expected)

    def submit_other_sequences(harness, sequence_count, min_length, prefix=()):
        for seed in range(1, sequence_count + 1):
            other_prompt = [*prefix, *make_random_token_ids(min_length + seed % 9, seed)]
            harness.submit(100 + seed, other_prompt, max_tokens=50, seed=seed)

    # In a full batch.
    harness = EngineHarness(decoder)
    submit_other_sequences(harness, sequence_count=23, min_length=3)
    assert_identical_logits(harness)
    assert max(report.step.workload.decode_row_count for report in harness.reports) == 24

    # With chunked prefill.
    for max_step_tokens in (1, 7, 33):
        assert_identical_logits(EngineHarness(decoder, max_step_tokens))

    # After a prefix cache hit.
    submit_other_sequences(baseline_harness, sequence_count=3, min_length=1, prefix=prompt)
    assert_identical_logits(baseline_harness, sequence_id=1)
    assert baseline_harness.get_outputs(1)[0].num_cached_tokens == 96

    # After preemption.
    for overlap in (False, True):
        harness = EngineHarness(decoder, block_count=8, overlap=overlap)
        submit_other_sequences(harness, sequence_count=2, min_length=50)
        assert_identical_logits(harness)
        assert harness.was_preempted(0)


def test_attention_reads_no_block_outside_the_sliding_window(checkpoints):
    decoder = make_decoder(checkpoints["window"], "cpu")
    block_table = array("i", range(5))
    first_chunk = (array("i", TOKEN_IDS[:140]), 0, block_table)
    last_chunk = (array("i", TOKEN_IDS[140:]), 140, block_table)
    decoder(ForwardBatch.from_chunks([first_chunk], logit_indices=[]))
    last_batch = ForwardBatch.from_chunks([last_chunk], logit_indices=range(10))
    expected = decoder(last_batch).clone()
    for kv_cache in decoder.kv_caches:
        kv_cache[:3] = torch.nan  # positions 0 to 95; the window begins at position 104
    assert decoder(last_batch).equal(expected)


@pytest.mark.parametrize("backend_name", BACKEND_NAMES)
def test_only_selected_experts_are_read_and_counted(checkpoints, backend_name):
    model = make_model(**ARCHITECTURE_CONFIGS["experts"])
    prompt = TOKEN_IDS[:2]
    selected_experts_by_layer = []

    def record_selected_experts(router, inputs, outputs):
        selected_experts_by_layer.append(set(outputs[2].unique().tolist()))

    for layer in model.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(record_selected_experts)
    expected = compute_model_logits(model, prompt)[-1]

    decoder = make_decoder(checkpoints["experts"], backend_name)
    for (_, mlp), selected_experts in zip(decoder.layers[1:], selected_experts_by_layer):
        unselected_experts = sorted(set(range(7)) - selected_experts)
        for matrix in (mlp.gate_up_proj, mlp.down_proj):
            matrix.weight.view(torch.float32)[unselected_experts] = torch.nan
    harness = EngineHarness(decoder).submit(0, prompt, max_tokens=1).run_until_idle()
    torch.testing.assert_close(harness.logits[0][0], expected, atol=1e-4, rtol=0)

    workload = harness.reports[0].step.workload
    total_expert_count = 2 * 7
    selected_expert_count = sum(map(len, selected_experts_by_layer))
    assert workload.active_expert_count == selected_expert_count < total_expert_count
    bytes_per_expert = 3 * 20 * 72 * 4
    unread_bytes = (total_expert_count - selected_expert_count) * bytes_per_expert
    cost_counter = make_cost_counter(decoder)
    all_weight_bytes = cost_counter(StepWorkload(decode_row_count=1000)).linears.weight_bytes
    assert cost_counter(workload).linears.weight_bytes == all_weight_bytes - unread_bytes


@pytest.mark.parametrize("batch_size", [1, 8, 32])
def test_active_expert_estimate_matches_recorded_steps(tmp_path, batch_size):
    model = make_model(
        **ARCHITECTURE_CONFIGS["experts"] | {"num_experts": 64, "num_experts_per_tok": 4}
    )
    # Otherwise the component that all hidden states have in common would bias the routing.
    model.model.embed_tokens.weight.data *= 30
    for layer in model.model.layers[1:]:
        router_weight = layer.mlp.gate.weight.data
        router_weight /= router_weight.norm(dim=1, keepdim=True)
    decoder = make_decoder(save_checkpoint(tmp_path, model=model), "cpu", max_sequences=batch_size)
    harness = EngineHarness(decoder)
    for sequence_id in range(batch_size):
        harness.submit(sequence_id, [sequence_id], max_tokens=30, seed=sequence_id, temperature=10)
    workloads = [report.step.workload for report in harness.run_until_idle().reports[1:]]
    assert all(workload.active_expert_count for workload in workloads)

    cost_counter = make_cost_counter(decoder)
    recorded_bytes = statistics.fmean(
        cost_counter(workload).linears.weight_bytes for workload in workloads
    )
    estimated_cost = cost_counter.compute_decode_cost(batch_size, num_computed_tokens=15)
    assert recorded_bytes == pytest.approx(estimated_cost.linears.weight_bytes, rel=0.05)


@pytest.mark.parametrize("architecture", ARCHITECTURE_CONFIGS)
def test_flop_count_matches_torch(checkpoints, monkeypatch, architecture):
    decoder = make_decoder(checkpoints[architecture], "reference")
    harness = EngineHarness(decoder, max_step_tokens=60)
    harness.submit(0, TOKEN_IDS[:58], max_tokens=4)
    harness.submit(1, TOKEN_IDS[60:], max_tokens=2)
    harness.engine.step()
    launched_chunks = []
    launch_step = harness.runner.launch_step

    def record_and_launch_step(chunks, shared_context_tokens):
        launched_chunks.extend(chunks)
        return launch_step(chunks, shared_context_tokens)

    monkeypatch.setattr(harness.runner, "launch_step", record_and_launch_step)
    with FlopCounterMode(display=False) as flop_counter:
        harness.run_until_idle()

    # The reference backend also computes the pairs that its attention mask discards.
    model_config = decoder.backend.model_config
    window = model_config.sliding_window or len(TOKEN_IDS)
    masked_pair_count = len(model_config.attention_layers) * sum(
        chunk.end - min(position + 1, window)
        for chunk in launched_chunks
        for position in range(chunk.start, chunk.end)
    )
    heads = model_config.heads
    masked_flops = 4 * heads.num_query_heads * heads.head_dim * masked_pair_count
    cost_counter = make_cost_counter(decoder)
    flops = sum(cost_counter(report.step.workload).total.flops for report in harness.reports[1:])
    assert flops == flop_counter.get_total_flops() - masked_flops


def test_nan_sequence_affects_no_concurrent_or_later_sequence(tmp_path):
    nan_token_id = 255
    model = make_model(**ARCHITECTURE_CONFIGS["linear with experts"])
    model.model.embed_tokens.weight.data[nan_token_id] = torch.nan
    decoder = make_decoder(save_checkpoint(tmp_path, model=model), "cpu")
    prompt = [1, 2] * 30
    sampling_params = {"max_tokens": 20, "seed": 3, "logit_bias": {nan_token_id: -100.0}}
    baseline_harness = EngineHarness(decoder).submit(0, prompt, **sampling_params).run_until_idle()
    expected = baseline_harness.get_token_ids(0)

    harness = EngineHarness(decoder)
    harness.submit(1, [nan_token_id] * 100)
    harness.submit(0, prompt, **sampling_params).run_until_idle()
    assert [output.finish_reason for output in harness.get_outputs(1)] == ["error"]
    assert harness.get_token_ids(0) == expected
    harness.submit(2, prompt, **sampling_params).run_until_idle()
    assert harness.get_token_ids(2) == expected
