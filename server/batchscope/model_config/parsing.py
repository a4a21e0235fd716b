"""Parses a Hugging Face config.json into a `ModelConfig`."""

import tomllib
from importlib.resources import files
from typing import Annotated

import msgspec
from msgspec.structs import replace

from batchscope.model_config.config import ModelConfig
from batchscope.model_config.families import MODEL_FAMILIES, HfConfig, ModelFamily
from batchscope.model_config.layers import (
    AttentionConfig,
    AttentionHeads,
    DeltaNetConfig,
    DenseMlpConfig,
    LayerConfig,
    MoeConfig,
)
from batchscope.model_config.quantization_config import (
    detect_checkpoint_format,
    parse_quantization_config,
)
from batchscope.model_config.rope import RopeConfig, parse_rope_config
from batchscope.settings import PositiveInt
from batchscope.utils.errors import SetupError

BUILT_IN_CONFIGS: dict[str, HfConfig] = tomllib.loads(
    files(__package__).joinpath("built_in.toml").read_text()
)
MAX_LAYERS = 1024
# These models also accept images. Only their language model is served.
SUPPORTED_MULTIMODAL_TYPES = ("qwen3_5", "qwen3_5_moe")
TEXT_ONLY_HINT = "Use a text-only model; `plan` and `inspect` can still count this one."


class CommonHfConfig(msgspec.Struct):
    """The config.json keys that every model family has."""

    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: float = 1e-6


def parse_model_config(hf_config: HfConfig, require_loadable: bool = True) -> ModelConfig:
    """Raises SetupError, naming the cause, if `hf_config` is invalid or the cost model would get
    it wrong. With `require_loadable`, also raises if `serve` cannot load the checkpoint."""
    try:
        text_config = _get_text_config(hf_config)
        family = _get_model_family(text_config)
        model_config = _build_model_config(family, family.config_defaults | text_config)
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}. Use the model's complete config.") from None
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise SetupError(f"config.json has a bad value: {error}. Use the model's own.") from None
    model_config = _add_quantization_info(model_config, text_config)
    if _is_multimodal(hf_config) and hf_config["model_type"] not in SUPPORTED_MULTIMODAL_TYPES:
        reason = (
            "This model nests its language model under text_config, which is supported only "
            f"for Qwen3.5. {TEXT_ONLY_HINT}"
        )
        model_config = replace(model_config, unsupported_reason=reason)
    if require_loadable and model_config.unsupported_reason:
        raise SetupError(model_config.unsupported_reason)
    return model_config


def _is_multimodal(hf_config: HfConfig) -> bool:
    return "text_config" in hf_config and str(hf_config["model_type"]) not in MODEL_FAMILIES


def _get_text_config(hf_config: HfConfig) -> HfConfig:
    """The language model's config. A multimodal model nests it under `text_config`, except for the
    keys about quantization and weight tying."""
    text_config = hf_config
    if _is_multimodal(hf_config):
        top_level_keys = ("quantization_config", "compression_config", "quantization")
        text_config = {key: hf_config[key] for key in top_level_keys if key in hf_config}
        text_config |= msgspec.convert(hf_config["text_config"], HfConfig)
        if hf_config.get("tie_word_embeddings"):
            text_config["tie_word_embeddings"] = True
    # transformers saves Qwen's `num_experts` as `num_local_experts`.
    if "num_local_experts" in text_config:
        return text_config | {"num_experts": text_config["num_local_experts"]}
    return text_config


def _add_quantization_info(model_config: ModelConfig, hf_config: HfConfig) -> ModelConfig:
    """Return `model_config` with the checkpoint's quantization. An unsupported method sets
    `unsupported_reason` if its format is recognized, and raises SetupError otherwise."""
    checkpoint_format = detect_checkpoint_format(hf_config)
    try:
        quantization_config = parse_quantization_config(hf_config)
    except SetupError as error:
        if not checkpoint_format:
            raise
        return replace(
            model_config, checkpoint_format=checkpoint_format, unsupported_reason=str(error)
        )
    is_quantized = bool(quantization_config and quantization_config.schemes)
    return replace(model_config, checkpoint_format=checkpoint_format, is_quantized=is_quantized)


def _get_model_family(hf_config: HfConfig) -> ModelFamily:
    model_type = str(hf_config["model_type"])
    if model_type not in MODEL_FAMILIES:
        raise SetupError(
            f"The architecture {model_type!r} is not supported. "
            f"Use one of: {', '.join(MODEL_FAMILIES)}."
        )
    expected_architecture = model_type.removesuffix("_text").replace("_", "") + "forcausallm"
    for architecture in msgspec.convert(hf_config.get("architectures") or [], list[str]):
        if architecture.lower().replace("_", "") != expected_architecture:
            raise SetupError(
                f"The architecture {architecture} is not supported. "
                f"Use a causal {model_type} model."
            )
    activation = hf_config.get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise SetupError(f"The activation {activation!r} is not supported. Use a SwiGLU model.")
    return MODEL_FAMILIES[model_type]


def _build_model_config(family: ModelFamily, hf_config: HfConfig) -> ModelConfig:
    """Raises KeyError for a missing key, and ValueError or TypeError for an invalid value."""
    for field in msgspec.structs.fields(CommonHfConfig):
        if field.required and field.name not in hf_config:
            raise KeyError(field.name)
    common_config = msgspec.convert(hf_config, CommonHfConfig)
    hidden_size = common_config.hidden_size
    rope = parse_rope_config(hf_config, family.supports_partial_rotary)
    heads = _parse_attention_heads(common_config)
    if family.supports_partial_rotary:
        rotary_dim = rope.get_rotary_dim(heads.head_dim)
        if rotary_dim % 2 or not 2 <= rotary_dim <= heads.head_dim:
            raise ValueError(
                "partial_rotary_factor must cover an even number of a head's dimensions"
            )

    layers = []
    for layer_index in range(common_config.num_hidden_layers):
        mixer: AttentionConfig | DeltaNetConfig
        if family.is_linear_attention(hf_config, layer_index):
            mixer = _parse_delta_net_config(hf_config, hidden_size)
        else:
            mixer = _parse_attention_config(
                family, hf_config, layer_index, hidden_size, heads, rope
            )
        mlp = _parse_mlp_config(family, hf_config, layer_index, hidden_size)
        layers.append(LayerConfig(mixer=mixer, mlp=mlp))
    if not any(isinstance(layer.mixer, AttentionConfig) for layer in layers):
        raise ValueError("no layer has full attention")

    max_context_tokens = common_config.max_position_embeddings
    if rope.rope_type == "yarn":
        scaled_context_tokens = int(rope.factor * rope.original_max_position_embeddings)
        max_context_tokens = max(max_context_tokens, scaled_context_tokens)
    return ModelConfig(
        layers=tuple(layers),
        hidden_size=hidden_size,
        vocab_size=common_config.vocab_size,
        max_position_embeddings=common_config.max_position_embeddings,
        max_context_tokens=max_context_tokens,
        tie_word_embeddings=bool(hf_config.get("tie_word_embeddings")),
        rms_norm_eps=common_config.rms_norm_eps,
        norm_offset=family.norm_offset,
    )


def _parse_attention_heads(common_config: CommonHfConfig) -> AttentionHeads:
    num_query_heads = common_config.num_attention_heads
    num_kv_heads = common_config.num_key_value_heads or num_query_heads
    head_dim = common_config.head_dim or common_config.hidden_size // num_query_heads
    if num_query_heads % num_kv_heads or head_dim % 2 or not head_dim:
        raise ValueError("heads must divide into equal groups, and have an even size")
    return AttentionHeads(num_query_heads, num_kv_heads, head_dim)


def _parse_attention_config(
    family: ModelFamily,
    hf_config: HfConfig,
    layer_index: int,
    hidden_size: int,
    heads: AttentionHeads,
    rope: RopeConfig,
) -> AttentionConfig:
    return AttentionConfig(
        hidden_size=hidden_size,
        heads=heads,
        rope=rope if family.has_rope(hf_config, layer_index) else None,
        sliding_window=_parse_sliding_window(family, hf_config, layer_index),
        has_qkv_bias=_resolve_flag(hf_config, family.has_qkv_bias),
        has_output_bias=_resolve_flag(hf_config, family.has_output_bias),
        has_qk_norm=_resolve_flag(hf_config, family.has_qk_norm),
        has_output_gate=family.has_output_gate,
    )


def _parse_sliding_window(family: ModelFamily, hf_config: HfConfig, layer_index: int) -> int | None:
    use_sliding_window = _resolve_flag(hf_config, family.use_sliding_window)
    if not (use_sliding_window and hf_config.get("sliding_window")):
        return None
    if layer_types := hf_config.get("layer_types"):
        has_sliding_window = layer_types[layer_index] == "sliding_attention"
    else:
        has_sliding_window = family.has_sliding_window(hf_config, layer_index)
    return _get_positive_int(hf_config, "sliding_window") if has_sliding_window else None


def _parse_delta_net_config(hf_config: HfConfig, hidden_size: int) -> DeltaNetConfig:
    num_value_heads = _get_positive_int(hf_config, "linear_num_value_heads")
    num_key_heads = _get_positive_int(hf_config, "linear_num_key_heads")
    if num_value_heads % num_key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of the key heads")
    return DeltaNetConfig(
        hidden_size=hidden_size,
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        key_head_dim=_get_positive_int(hf_config, "linear_key_head_dim"),
        value_head_dim=_get_positive_int(hf_config, "linear_value_head_dim"),
        conv_kernel_size=_get_positive_int(hf_config, "linear_conv_kernel_dim"),
    )


def _parse_mlp_config(
    family: ModelFamily, hf_config: HfConfig, layer_index: int, hidden_size: int
) -> DenseMlpConfig | MoeConfig:
    if not family.has_experts(hf_config, layer_index):
        return DenseMlpConfig(
            hidden_size=hidden_size,
            intermediate_size=_get_positive_int(hf_config, "intermediate_size"),
            has_bias=_resolve_flag(hf_config, family.has_mlp_bias),
        )
    num_experts_per_token = _get_positive_int(hf_config, "num_experts_per_tok")
    num_experts = _get_positive_int(hf_config, "num_experts")
    if num_experts_per_token > num_experts:
        raise ValueError("num_experts_per_tok is above num_experts")
    intermediate_size = _get_positive_int(hf_config, "moe_intermediate_size")
    shared_expert_size = 0
    if "shared_expert_intermediate_size" in family.config_defaults:
        shared_expert_size = _get_positive_int(hf_config, "shared_expert_intermediate_size")
    return MoeConfig(
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_experts=num_experts,
        num_experts_per_token=num_experts_per_token,
        norm_topk_prob=_resolve_flag(hf_config, family.norm_topk_prob),
        shared_expert_intermediate_size=shared_expert_size,
    )


def _resolve_flag(hf_config: HfConfig, flag: bool | str) -> bool:
    """The value of a `ModelFamily` flag, which is a constant or a key of `hf_config`."""
    return bool(hf_config.get(flag)) if isinstance(flag, str) else flag


def _get_positive_int(hf_config: HfConfig, key: str) -> int:
    try:
        return msgspec.convert(hf_config[key], PositiveInt)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key}: {error}") from None
