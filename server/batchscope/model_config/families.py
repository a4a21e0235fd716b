"""The supported model families, keyed by the `model_type` in config.json."""

from collections.abc import Callable
from typing import Any, NamedTuple

HfConfig = dict[str, Any]  # the JSON of a Hugging Face config.json
LayerPredicate = Callable[[HfConfig, int], bool]  # takes the config and a layer index


def match_all_layers(hf_config: HfConfig, layer_index: int) -> bool:
    return True


def match_no_layers(hf_config: HfConfig, layer_index: int) -> bool:
    return False


class ModelFamily(NamedTuple):
    """How a family differs from a basic Llama. A `bool | str` field is either a constant or the
    name of the config.json key that holds the value."""

    config_defaults: HfConfig  # transformers' defaults for keys that config.json omits
    has_qkv_bias: bool | str = False
    has_output_bias: bool | str = False
    has_mlp_bias: bool | str = False
    has_qk_norm: bool | str = False
    use_sliding_window: bool | str = False  # whether any layer may have a sliding window
    # Which layers have the sliding window. `layer_types` in config.json takes precedence.
    has_sliding_window: LayerPredicate = match_all_layers
    has_rope: LayerPredicate = match_all_layers
    supports_partial_rotary: bool = False  # whether RoPE may cover only a part of each head
    has_output_gate: bool = False  # whether the attention output is gated
    norm_offset: float = 0
    is_linear_attention: LayerPredicate = match_no_layers  # where DeltaNet replaces attention
    has_experts: LayerPredicate = match_no_layers
    norm_topk_prob: bool | str = True


def is_smollm3_rope_layer(hf_config: HfConfig, layer_index: int) -> bool:
    # Despite the key's name, 1 means that the layer uses RoPE.
    if rope_flags := hf_config.get("no_rope_layers"):
        return bool(rope_flags[layer_index])
    return (layer_index + 1) % hf_config["no_rope_layer_interval"] != 0


def is_smollm3_sliding_window_layer(hf_config: HfConfig, layer_index: int) -> bool:
    return not is_smollm3_rope_layer(hf_config, layer_index)


def is_qwen_sliding_window_layer(hf_config: HfConfig, layer_index: int) -> bool:
    return layer_index >= hf_config["max_window_layers"]


def is_qwen3_moe_layer(hf_config: HfConfig, layer_index: int) -> bool:
    dense_layer_indices = hf_config.get("mlp_only_layers") or ()
    if layer_index in dense_layer_indices or not hf_config["num_experts"]:
        return False
    return (layer_index + 1) % hf_config["decoder_sparse_step"] == 0


def is_qwen3_5_linear_attention_layer(hf_config: HfConfig, layer_index: int) -> bool:
    if layer_types := hf_config.get("layer_types"):
        return layer_types[layer_index] == "linear_attention"
    return (layer_index + 1) % hf_config["full_attention_interval"] != 0


QWEN = ModelFamily(
    config_defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    use_sliding_window="use_sliding_window",
    has_sliding_window=is_qwen_sliding_window_layer,
)
QWEN3 = QWEN._replace(
    has_qkv_bias="attention_bias", has_output_bias="attention_bias", has_qk_norm=True
)
QWEN3_5 = QWEN3._replace(
    config_defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    use_sliding_window=False,
    supports_partial_rotary=True,
    has_output_gate=True,
    norm_offset=1,
    is_linear_attention=is_qwen3_5_linear_attention_layer,
)
MODEL_FAMILIES = {
    "llama": ModelFamily(
        config_defaults={"max_position_embeddings": 2048},
        has_qkv_bias="attention_bias",
        has_output_bias="attention_bias",
        has_mlp_bias="mlp_bias",
    ),
    "mistral": ModelFamily(
        config_defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
        use_sliding_window=True,
    ),
    "qwen2": QWEN._replace(has_qkv_bias=True),
    "qwen3": QWEN3._replace(config_defaults=QWEN.config_defaults | {"head_dim": 128}),
    "qwen3_moe": QWEN3._replace(
        config_defaults=QWEN.config_defaults | {"num_key_value_heads": 4, "decoder_sparse_step": 1},
        has_sliding_window=match_all_layers,
        has_experts=is_qwen3_moe_layer,
        norm_topk_prob="norm_topk_prob",
    ),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5._replace(
        config_defaults=QWEN3_5.config_defaults
        | {"num_key_value_heads": 2, "shared_expert_intermediate_size": 512},
        has_experts=match_all_layers,
    ),
    "smollm3": ModelFamily(
        config_defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "no_rope_layer_interval": 4,
        },
        has_qkv_bias="attention_bias",
        has_output_bias="attention_bias",
        has_mlp_bias="mlp_bias",
        use_sliding_window="use_sliding_window",
        has_sliding_window=is_smollm3_sliding_window_layer,
        has_rope=is_smollm3_rope_layer,
    ),
}
