"""The configuration of a whole model: embedding, decoder layers, final norm and LM head."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from batchscope.model_config.formats import (
    FLOAT_FORMATS,
    FP8,
    INT4,
    INT8,
    ModelFormats,
    make_int8_kv_format,
)
from batchscope.model_config.layers import (
    AttentionConfig,
    AttentionHeads,
    DeltaNetConfig,
    LayerConfig,
    LinearConfig,
    MoeConfig,
    NormConfig,
    ceil_div,
)
from batchscope.utils.errors import SetupError

MAX_TP_SIZE = 64


class ModelConfig(Struct, frozen=True, kw_only=True):
    """A model's architecture, as `parse_model_config` derives it from config.json."""

    layers: tuple[LayerConfig, ...]
    hidden_size: int
    vocab_size: int
    # The value in config.json, and the default context length.
    max_position_embeddings: int
    # The longest supported context. It can exceed max_position_embeddings, because configs with
    # YaRN often state the unscaled length there.
    max_context_tokens: int
    tie_word_embeddings: bool  # the embedding is also the LM head
    rms_norm_eps: float
    # RMSNorm multiplies by (norm_offset + weight). DeltaNet's output norm never has an offset.
    norm_offset: float = 0
    is_quantized: bool = False  # the checkpoint has 8-bit weights that `serve` can load
    checkpoint_format: str | None = None  # fp8, int8 or int4, even if `serve` cannot load it
    unsupported_reason: str | None = None  # why `serve` cannot load the checkpoint

    @property
    def embedding(self) -> LinearConfig:
        return LinearConfig(
            projections=(("model.embed_tokens", self.vocab_size),),
            in_features=self.hidden_size,
            is_vocab_table=True,
        )

    @property
    def final_norm(self) -> NormConfig:
        return NormConfig("model.norm", self.hidden_size)

    @property
    def lm_head(self) -> LinearConfig:
        return LinearConfig(
            projections=(("lm_head", self.vocab_size),),
            in_features=self.hidden_size,
            is_vocab_table=True,
        )

    @property
    def vocab_tables(self) -> tuple[LinearConfig, ...]:
        """The embedding, and the LM head unless it is tied to the embedding."""
        return (self.embedding,) if self.tie_word_embeddings else (self.embedding, self.lm_head)

    @property
    def linears(self) -> list[LinearConfig]:
        """Every stored weight matrix."""
        return [*self.vocab_tables, *(linear for layer in self.layers for linear in layer.linears)]

    @property
    def parameter_count(self) -> int:
        table_parameter_count = sum(table.weight_count for table in self.vocab_tables)
        layer_parameter_count = sum(layer.parameter_count for layer in self.layers)
        return table_parameter_count + layer_parameter_count + self.final_norm.size

    @property
    def attention_layers(self) -> list[AttentionConfig]:
        """The mixers that have a KV cache."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    @property
    def delta_net_layers(self) -> list[DeltaNetConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetConfig)]

    @property
    def delta_net_layer_count(self) -> int:
        return len(self.delta_net_layers)

    @property
    def moe_config(self) -> MoeConfig | None:
        """The configuration of the first MoE layer, or None for a dense model."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeConfig)), None)

    @property
    def heads(self) -> AttentionHeads:
        """All attention layers must have the same heads, because they share one block table."""
        [heads] = {attention.heads for attention in self.attention_layers}
        return heads

    @property
    def sliding_window(self) -> int | None:
        """The smallest sliding window of any layer, or None if no layer has one."""
        windows = [attention.sliding_window for attention in self.attention_layers]
        return min((window for window in windows if window), default=None)

    @property
    def sliding_window_layer_count(self) -> int:
        return sum(attention.sliding_window is not None for attention in self.attention_layers)

    def resolve_formats(
        self, device: str, dtype: str, weight_format: str = "auto", kv_format: str = "auto"
    ) -> ModelFormats:
        """Convert the values of --dtype, --weights and --kv-format to number formats.

        Only the CPU uses integer matmuls. A GPU dequantizes weights as it reads them: with one
        scale per 64 elements, integer accumulation would be no faster there."""
        float_format = FLOAT_FORMATS[dtype]
        formats_by_name = FLOAT_FORMATS | {"fp8": FP8, "int8": INT8, "int4": INT4}
        weight_formats = formats_by_name | {"auto": INT8 if self.is_quantized else float_format}
        kv_formats = formats_by_name | {
            "auto": float_format,
            "int8": make_int8_kv_format(self.heads.head_dim),
        }
        return ModelFormats(
            weights=weight_formats[weight_format],
            activations=float_format,
            kv=kv_formats[kv_format],
            use_integer_matmul=weight_formats[weight_format].is_quantized and device == "cpu",
        )

    def can_shard(self, tp_size: int) -> bool:
        distinct_mixers = {layer.mixer for layer in self.layers}
        return all(mixer.can_shard(tp_size) for mixer in distinct_mixers)

    @property
    def valid_tp_sizes(self) -> list[int]:
        """The tensor-parallel sizes that the head counts allow, in ascending order."""
        return [tp_size for tp_size in range(1, MAX_TP_SIZE + 1) if self.can_shard(tp_size)]

    def shard(self, tp_size: int, model_name: str = "This model") -> Self:
        """The part of the model that each of `tp_size` GPUs holds under tensor parallelism.

        Raises SetupError, naming `model_name`, if the heads cannot be sharded that way."""
        if not self.can_shard(tp_size):
            valid_sizes = ", ".join(map(str, self.valid_tp_sizes))
            raise SetupError(
                f"{model_name}'s heads do not split over {tp_size} GPUs. Use --tp {valid_sizes}."
            )
        shard_by_layer = {
            layer: LayerConfig(mixer=layer.mixer.shard(tp_size), mlp=layer.mlp.shard(tp_size))
            for layer in set(self.layers)
        }
        layers = tuple(shard_by_layer[layer] for layer in self.layers)
        return replace(self, layers=layers, vocab_size=ceil_div(self.vocab_size, tp_size))

    def get_rejection_reason(self, context_tokens: int) -> str | None:
        """Why the decoder cannot run this model with a context of `context_tokens`, or None if it
        can. The cost model also accepts rejected models."""
        if self.unsupported_reason:
            return self.unsupported_reason
        for attention in self.attention_layers:
            if attention.rope and attention.rope.unsupported_reason:
                return attention.rope.unsupported_reason
        return self.get_context_rejection_reason(context_tokens)

    def get_context_rejection_reason(self, context_tokens: int) -> str | None:
        if context_tokens > self.max_context_tokens:
            return f"This model's context is {self.max_context_tokens} tokens. Lower --max-context."
        return None
