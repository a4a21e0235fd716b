"""The decoder against transformers for dense models, LoRA adapters, and op recording on the CPU."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from batchscope.backends.device import Device
from batchscope.diagnostics.timing import time_transformers_generate
from batchscope.model.decoder import DenseMlp
from batchscope.model.loading.checkpoint import SafetensorsCheckpoint
from batchscope.model.loading.lora import LoraMergedWeights
from batchscope.model.loading.source import find_model
from batchscope.utils.errors import SetupError
from support.checkpoints import compute_reference_logits, save_checkpoint, update_json_file
from support.engines import compute_all_logits, make_decoder
from support.model_checks import TOKEN_IDS, assert_logits_match, load_cpu_model, save_adapter
from support.servers import SMOLLM2_MODEL_ID

ROPE_SCALING = {"original_max_position_embeddings": 128, "factor": 4.0, "rope_theta": 5000.0}
SMOLLM3_CONFIG = {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": None}
# Keyword arguments for save_checkpoint.
CHECKPOINT_VARIANTS = {
    "llama": {},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "qwen2 (QKV bias)": {"model_type": "qwen2"},
    "qwen3 (QK-norm)": {"model_type": "qwen3", "head_dim": 48},
    "smollm3 (no RoPE in every fourth layer)": SMOLLM3_CONFIG,
    "smollm3 with no_rope_layers": {
        **SMOLLM3_CONFIG,
        "no_rope_layers": [0, 1, 0, 1, 1],
        "mlp_bias": True,
    },
    "tied embeddings": {"tie_word_embeddings": True},
    "head_dim": {"head_dim": 128},
    "all biases": {"attention_bias": True, "mlp_bias": True},
    "multi-query attention": {"num_key_value_heads": 1},
    "multi-head attention": {"num_key_value_heads": 6},
    "sharded": {"max_shard_size": "60KB"},
    "padded vocabulary": {"vocab_size": 300},
    "linear RoPE": {
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0}
    },
    "llama3 RoPE": {
        "rope_parameters": {
            **ROPE_SCALING,
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
    },
    "yarn RoPE": {"model_type": "qwen2", "rope_parameters": {**ROPE_SCALING, "rope_type": "yarn"}},
    "yarn RoPE with options": {
        "rope_parameters": {
            **ROPE_SCALING,
            "rope_type": "yarn",
            "beta_fast": 8.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
        }
    },
}


@pytest.mark.parametrize("variant", CHECKPOINT_VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    save_checkpoint(tmp_path, **CHECKPOINT_VARIANTS[variant])
    expected = compute_reference_logits(tmp_path, TOKEN_IDS)
    for backend_name in ("reference", "cpu"):
        assert_logits_match(tmp_path, expected, backend_name)


@pytest.mark.parametrize("variant", ["llama3 RoPE", "yarn RoPE", "linear RoPE"])
def test_legacy_rope_scaling_with_top_level_rope_theta(tmp_path, variant):
    save_checkpoint(tmp_path, **CHECKPOINT_VARIANTS[variant])
    expected = compute_reference_logits(tmp_path, TOKEN_IDS)
    rope_scaling = dict(CHECKPOINT_VARIANTS[variant]["rope_parameters"])
    rope_scaling["type"] = rope_scaling.pop("rope_type")
    rope_theta = rope_scaling.pop("rope_theta")
    update_json_file(
        tmp_path / "config.json",
        rope_parameters=None,
        rope_scaling=rope_scaling,
        rope_theta=rope_theta,
    )
    assert_logits_match(tmp_path, expected, "cpu")


def test_smollm3_config_that_omits_default_values(tmp_path):
    config_path = save_checkpoint(tmp_path, **SMOLLM3_CONFIG) / "config.json"
    expected = compute_reference_logits(tmp_path, TOKEN_IDS)
    hf_config = json.loads(config_path.read_text())
    omitted = {"no_rope_layers", "no_rope_layer_interval", "rope_parameters", "tie_word_embeddings"}
    config_path.write_text(json.dumps({key: hf_config[key] for key in hf_config.keys() - omitted}))
    assert_logits_match(tmp_path, expected, "cpu")


def test_top_level_original_max_position_embeddings(tmp_path):
    save_checkpoint(tmp_path, **CHECKPOINT_VARIANTS["yarn RoPE"])
    update_json_file(tmp_path / "config.json", original_max_position_embeddings=32)
    assert_logits_match(tmp_path, compute_reference_logits(tmp_path, TOKEN_IDS), "cpu")


def test_bfloat16_error_is_no_larger_than_in_transformers():
    text = "The ridge point divides work that waits for memory from work that waits for sums. " * 3
    token_ids = AutoTokenizer.from_pretrained(SMOLLM2_MODEL_ID)(text).input_ids
    float32_logits = compute_reference_logits(SMOLLM2_MODEL_ID, token_ids, torch.float32)
    transformers_logits = compute_reference_logits(SMOLLM2_MODEL_ID, token_ids, torch.bfloat16)
    logits = compute_all_logits(make_decoder(SMOLLM2_MODEL_ID, "cpu", torch.bfloat16), token_ids)
    assert (logits - float32_logits).norm() <= 1.1 * (transformers_logits - float32_logits).norm()


@pytest.mark.parametrize(
    ("config_changes", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"hidden_size": "wide"}, "bad value"),
        ({"architectures": [7]}, "bad value"),
        ({"eos_token_id": "<|im_end|>"}, "config.json sets eos_token_id to '<"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta must be a number"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": "4"}}, "factor must be a number"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 4}}, "lacks 'low_freq_factor'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "by type of layer"),
    ],
)
def test_unsupported_or_inconsistent_config_is_rejected_by_name(tmp_path, config_changes, message):
    update_json_file(save_checkpoint(tmp_path) / "config.json", **config_changes)
    with pytest.raises(SetupError, match=message):
        load_cpu_model(tmp_path)


def test_sliding_window_does_not_limit_the_context_length(tmp_path):
    save_checkpoint(tmp_path, "mistral", sliding_window=64)
    engine_info = load_cpu_model(tmp_path).engine_info
    assert engine_info.max_model_len == 512


def test_integer_tensors_without_a_quantization_config_are_rejected(tmp_path):
    path = save_checkpoint(tmp_path) / "model.safetensors"
    tensors = {name: tensor.to(torch.int8) for name, tensor in load_file(path).items()}
    save_file(tensors, path)
    with pytest.raises(SetupError, match="quantized"):
        load_cpu_model(tmp_path)


def test_transformers_baseline_accepts_a_config_with_a_byte_order_mark(tmp_path):
    config_path = save_checkpoint(tmp_path) / "config.json"
    config_path.write_text(config_path.read_text(), encoding="utf-8-sig")
    source = find_model(str(tmp_path))
    assert time_transformers_generate(source, Device(torch.float32), context_tokens=2) > 0


@pytest.mark.parametrize(
    "lora_options",
    [
        {},
        {"use_rslora": True, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"layers.0.self_attn.k_proj": 3}},
    ],
)
def test_merged_adapter_matches_peft(tiny, tmp_path, lora_options):
    expected = save_adapter(tmp_path, **lora_options)
    assert not torch.allclose(expected, compute_reference_logits(tiny, TOKEN_IDS), atol=1e-2)
    merged_weights = LoraMergedWeights(SafetensorsCheckpoint(tiny), tmp_path)
    assert_logits_match(tiny, expected, "cpu", weights=merged_weights)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("lora_options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_adapter_that_cannot_be_merged_is_rejected(tiny, tmp_path, lora_options, message):
    save_adapter(tmp_path, **lora_options)
    with pytest.raises(SetupError, match=message):
        make_decoder(tiny, "cpu", weights=LoraMergedWeights(SafetensorsCheckpoint(tiny), tmp_path))


@pytest.mark.parametrize(
    "torch_op",
    [lambda x: x * 2, lambda x: x.mul_(2), torch.tanh, lambda x: x[:, :8], lambda x: torch.ones(1)],
)
def test_torch_op_in_the_forward_pass_raises_during_recording(tiny, monkeypatch, torch_op):
    run_mlp = DenseMlp.__call__

    def run_mlp_with_torch_op(mlp, hidden_states, inputs):
        torch_op(hidden_states)
        return run_mlp(mlp, hidden_states, inputs)

    monkeypatch.setattr(DenseMlp, "__call__", run_mlp_with_torch_op)
    with pytest.raises(RuntimeError, match="no step would run it"):
        make_decoder(tiny, "cpu")


def test_live_matmul_outputs_of_equal_width_get_separate_buffers(tiny, monkeypatch):
    loading_backend = make_decoder(tiny, "cpu").backend
    extra_down_proj = loading_backend.load_matrix(
        torch.ones(72, 100), bias=None, format=loading_backend.formats.weights
    )

    def run_mlp_with_extra_matmul(mlp, hidden_states, inputs):
        backend = mlp.backend
        intermediate_states = backend.swiglu(hidden_states, mlp.gate_up_proj)
        output = backend.linear(intermediate_states, mlp.down_proj)
        backend.linear(backend.swiglu(hidden_states, mlp.gate_up_proj), extra_down_proj)
        return output

    monkeypatch.setattr(DenseMlp, "__call__", run_mlp_with_extra_matmul)
    assert_logits_match(tiny, compute_reference_logits(tiny, TOKEN_IDS), "cpu")


def test_buffer_count_does_not_depend_on_the_layer_count(tiny, tmp_path):
    six_layer_checkpoint = save_checkpoint(tmp_path, num_hidden_layers=6)
    for checkpoint in (tiny, six_layer_checkpoint):
        assert len(make_decoder(checkpoint, "cpu").backend.recorder.buffers) == 9
