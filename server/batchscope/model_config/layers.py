"""The modules of a decoder layer. Each config names its tensors and computes its cost in a step.

A layer has a mixer (attention or DeltaNet), which passes information between tokens, and an MLP,
which processes each token independently. Tensor names are those of a Hugging Face checkpoint,
relative to `model.layers.N`.

`shard(tp_size)` returns the part of a module that one GPU holds under tensor parallelism.
"""

import math
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from batchscope.model_config.formats import (
    FLOAT_FORMATS,
    FP8,
    INT4,
    INT8,
    ModelFormats,
    NumberFormat,
)
from batchscope.model_config.rope import RopeConfig
from batchscope.model_config.workload import OpCost, StepWorkload

INPUT_SCALE_BYTES = 4  # int4 matrices have one float32 scale per input feature


class NormConfig(Struct, frozen=True):
    """The module name and weight length of an RMSNorm."""

    name: str
    size: int


class LinearConfig(Struct, frozen=True):
    """One or more projections of the same input, concatenated so that they run as one matmul."""

    projections: tuple[tuple[str, int], ...]  # (module name, out_features) of each projection
    in_features: int
    has_bias: bool = False
    is_gated: bool = False  # the output is silu(first projection) * second projection
    is_vocab_table: bool = False  # the embedding or the LM head: one row per vocabulary token
    num_experts: int = 1  # with several experts, `{}` in a module name is the expert index
    num_experts_per_token: int = 1
    # Set for an MoE router: it is tiny, and quantization error would select different experts.
    skip_quantization: bool = False

    @property
    def out_features(self) -> int:
        return sum(out_features for _, out_features in self.projections)

    @property
    def weight_count(self) -> int:
        return self.num_experts * self.out_features * self.in_features

    def get_weight_format(self, formats: ModelFormats) -> NumberFormat:
        """The format that this matrix is stored in.

        Vocabulary tables keep at least 8 bits, because their error goes directly into the logits.
        FP8 checkpoints leave them unquantized."""
        if self.skip_quantization or (self.is_vocab_table and formats.weights == FP8):
            return formats.activations
        if self.is_vocab_table and formats.weights == INT4:
            return INT8
        return formats.weights

    def count_weight_bytes(self, formats: ModelFormats) -> int:
        """The stored size of the weights and scales of all experts, without biases."""
        weight_format = self.get_weight_format(formats)
        bytes_per_expert = weight_format.count_bytes(self.out_features, self.in_features)
        if weight_format == INT4:
            bytes_per_expert += INPUT_SCALE_BYTES * weight_format.pad_to_group(self.in_features)
        return self.num_experts * bytes_per_expert

    def estimate_active_experts(self, row_count: int) -> float:
        """The expected number of distinct experts for `row_count` rows under uniform routing."""
        inactive_probability = (1 - self.num_experts_per_token / self.num_experts) ** row_count
        return self.num_experts * (1 - inactive_probability)

    def compute_cost(
        self, row_count: int, formats: ModelFormats, active_expert_count: float = 0
    ) -> OpCost:
        """The cost of the matmul for `row_count` rows.

        `active_expert_count` is the number of distinct experts that the router selected for those
        rows, or 0 to use the expected number."""
        if not active_expert_count or self.num_experts <= 1:
            active_expert_count = self.estimate_active_experts(row_count)
        routed_row_count = row_count * self.num_experts_per_token
        input_format = formats.get_input_format(self.get_weight_format(formats))
        input_bytes = input_format.count_bytes(routed_row_count, self.in_features)
        output_bytes = formats.activations.count_bytes(routed_row_count, self.out_features)
        bytes_per_expert = self.count_weight_bytes(formats) // self.num_experts
        return OpCost(
            flops=2 * routed_row_count * self.out_features * self.in_features,
            weight_bytes=round(bytes_per_expert * active_expert_count),
            activation_bytes=input_bytes + output_bytes,
        )


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def can_shard_heads(num_query_heads: int, num_kv_heads: int, tp_size: int) -> bool:
    """A KV head can be replicated on several GPUs, but no head can be split between GPUs."""
    if num_query_heads % tp_size != 0:
        return False
    return num_kv_heads % tp_size == 0 or tp_size % num_kv_heads == 0


class AttentionHeads(Struct, frozen=True):
    num_query_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def queries_per_kv_head(self) -> int:
        return self.num_query_heads // self.num_kv_heads


class AttentionConfig(Struct, frozen=True, kw_only=True, tag=True):
    """Causal grouped-query attention with a KV cache."""

    hidden_size: int
    heads: AttentionHeads
    rope: RopeConfig | None
    sliding_window: int | None  # a query attends to at most this many of the latest tokens
    has_qkv_bias: bool
    has_output_bias: bool
    has_qk_norm: bool
    has_output_gate: bool = False  # q_proj also produces a gate for each head's output

    @property
    def norms(self) -> tuple[NormConfig, ...]:
        """The input norm, then the query norm and the key norm if `has_qk_norm`."""
        input_norm = NormConfig("input_layernorm", self.hidden_size)
        if not self.has_qk_norm:
            return (input_norm,)
        query_norm = NormConfig("self_attn.q_norm", self.heads.head_dim)
        key_norm = NormConfig("self_attn.k_norm", self.heads.head_dim)
        return input_norm, query_norm, key_norm

    @property
    def linears(self) -> tuple[LinearConfig, LinearConfig]:
        """The fused QKV projection and the output projection."""
        query_size = self.heads.num_query_heads * self.heads.head_dim
        kv_size = self.heads.num_kv_heads * self.heads.head_dim
        gate_size = query_size if self.has_output_gate else 0
        qkv_proj = LinearConfig(
            projections=(
                ("self_attn.q_proj", query_size + gate_size),
                ("self_attn.k_proj", kv_size),
                ("self_attn.v_proj", kv_size),
            ),
            in_features=self.hidden_size,
            has_bias=self.has_qkv_bias,
        )
        o_proj = LinearConfig(
            projections=(("self_attn.o_proj", self.hidden_size),),
            in_features=query_size,
            has_bias=self.has_output_bias,
        )
        return qkv_proj, o_proj

    @property
    def vector_parameter_count(self) -> int:
        """The number of parameters outside `linears` and their biases."""
        return sum(norm.size for norm in self.norms)

    def can_shard(self, tp_size: int) -> bool:
        return can_shard_heads(self.heads.num_query_heads, self.heads.num_kv_heads, tp_size)

    def shard(self, tp_size: int) -> Self:
        """If `tp_size` exceeds `num_kv_heads`, each GPU still holds one whole KV head."""
        heads = AttentionHeads(
            num_query_heads=self.heads.num_query_heads // tp_size,
            num_kv_heads=ceil_div(self.heads.num_kv_heads, tp_size),
            head_dim=self.heads.head_dim,
        )
        return replace(self, heads=heads)

    def count_cache_bytes(self, token_count: int, formats: ModelFormats) -> int:
        """The KV cache that a sequence of `token_count` tokens needs in this layer."""
        if self.sliding_window:
            token_count = min(token_count, self.sliding_window)
        return self._count_kv_bytes(token_count, formats)

    def compute_cost(self, workload: StepWorkload, formats: ModelFormats) -> OpCost:
        """The cost without `linears`: two multiply-adds per (query, key) pair and head dimension,
        the KV that is read, and the KV that is written."""
        read_tokens = workload.decode_context_tokens + workload.prefill_context_tokens
        pair_count = (
            workload.decode_context_tokens + workload.draft_pair_count + workload.prefill_pair_count
        )
        if self.sliding_window and workload.out_of_window_pair_count:
            # Any shared prefix is assumed to be outside the window, so it is not subtracted again.
            read_tokens -= workload.out_of_window_tokens
            pair_count -= workload.out_of_window_pair_count
        else:
            read_tokens -= workload.shared_context_tokens
        return OpCost(
            flops=4 * self.heads.num_query_heads * self.heads.head_dim * pair_count,
            kv_bytes=self._count_kv_bytes(read_tokens + workload.token_count, formats),
        )

    def _count_kv_bytes(self, token_count: int, formats: ModelFormats) -> int:
        """One key and one value per token and KV head."""
        vector_count = token_count * self.heads.num_kv_heads * 2
        return formats.kv.count_bytes(vector_count, self.heads.head_dim)


class DeltaNetConfig(Struct, frozen=True, kw_only=True, tag=True):
    """Gated DeltaNet linear attention: a short convolution, then a fixed-size recurrent state
    instead of a KV cache."""

    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int  # in tokens

    @property
    def conv_dim(self) -> int:
        """The convolution's channel count: queries, keys and values, concatenated."""
        key_size = self.num_key_heads * self.key_head_dim
        value_size = self.num_value_heads * self.value_head_dim
        return 2 * key_size + value_size

    @property
    def values_per_key_head(self) -> int:
        """The number of value heads that share one key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def state_element_count(self) -> int:
        return self.num_value_heads * self.key_head_dim * self.value_head_dim

    @property
    def norms(self) -> tuple[NormConfig, NormConfig]:
        input_norm = NormConfig("input_layernorm", self.hidden_size)
        output_norm = NormConfig("linear_attn.norm", self.value_head_dim)
        return input_norm, output_norm

    @property
    def linears(self) -> tuple[LinearConfig, LinearConfig]:
        """The fused input projection and the output projection."""
        value_size = self.num_value_heads * self.value_head_dim
        in_proj = LinearConfig(
            projections=(
                ("linear_attn.in_proj_qkv", self.conv_dim),
                ("linear_attn.in_proj_z", value_size),
                ("linear_attn.in_proj_b", self.num_value_heads),
                ("linear_attn.in_proj_a", self.num_value_heads),
            ),
            in_features=self.hidden_size,
        )
        out_proj = LinearConfig(
            projections=(("linear_attn.out_proj", self.hidden_size),), in_features=value_size
        )
        return in_proj, out_proj

    @property
    def extra_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes, by name, of the tensors that are in neither `linears` nor `norms`."""
        return {
            "linear_attn.conv1d.weight": (self.conv_dim, 1, self.conv_kernel_size),
            "linear_attn.dt_bias": (self.num_value_heads,),
            "linear_attn.A_log": (self.num_value_heads,),
        }

    @property
    def vector_parameter_count(self) -> int:
        """The number of parameters outside `linears`."""
        norm_parameter_count = sum(norm.size for norm in self.norms)
        extra_parameter_count = sum(math.prod(shape) for shape in self.extra_tensor_shapes.values())
        return norm_parameter_count + extra_parameter_count

    def can_shard(self, tp_size: int) -> bool:
        return can_shard_heads(self.num_value_heads, self.num_key_heads, tp_size)

    def shard(self, tp_size: int) -> Self:
        return replace(
            self,
            num_key_heads=ceil_div(self.num_key_heads, tp_size),
            num_value_heads=self.num_value_heads // tp_size,
        )

    def count_cache_bytes(self, token_count: int, formats: ModelFormats) -> int:
        """One sequence's recurrent state and convolution state, for any `token_count`."""
        recurrent_state_bytes = FLOAT_FORMATS["float32"].count_bytes(1, self.state_element_count)
        conv_state_bytes = formats.activations.count_bytes(self.conv_kernel_size - 1, self.conv_dim)
        return recurrent_state_bytes + conv_state_bytes

    def compute_cost(self, workload: StepWorkload, formats: ModelFormats) -> OpCost:
        """The cost without `linears`. Each token takes three multiply-adds per state element, and
        the convolution. A step reads and writes each sequence's state once."""
        flops_per_token = 2 * (3 * self.state_element_count + self.conv_kernel_size * self.conv_dim)
        sequence_count = workload.decode_row_count + workload.prefill_sequence_count
        return OpCost(
            flops=flops_per_token * workload.token_count,
            kv_bytes=2 * sequence_count * self.count_cache_bytes(1, formats),
        )


def build_swiglu_linears(
    prefix: str, hidden_size: int, intermediate_size: int, has_bias: bool = False
) -> tuple[LinearConfig, LinearConfig]:
    """The fused gate and up projection, and the down projection, of the MLP named `prefix`."""
    gate_up_proj = LinearConfig(
        projections=(
            (f"{prefix}.gate_proj", intermediate_size),
            (f"{prefix}.up_proj", intermediate_size),
        ),
        in_features=hidden_size,
        has_bias=has_bias,
        is_gated=True,
    )
    down_proj = LinearConfig(
        projections=((f"{prefix}.down_proj", hidden_size),),
        in_features=intermediate_size,
        has_bias=has_bias,
    )
    return gate_up_proj, down_proj


class MlpConfig(Struct, frozen=True, kw_only=True, tag=True):
    """The fields that dense and mixture-of-experts MLPs have in common."""

    hidden_size: int
    intermediate_size: int

    @property
    def norms(self) -> tuple[NormConfig]:
        return (NormConfig("post_attention_layernorm", self.hidden_size),)


class DenseMlpConfig(MlpConfig, frozen=True, kw_only=True):
    """A SwiGLU MLP."""

    has_bias: bool

    @property
    def linears(self) -> tuple[LinearConfig, LinearConfig]:
        return build_swiglu_linears("mlp", self.hidden_size, self.intermediate_size, self.has_bias)

    def shard(self, tp_size: int) -> Self:
        return replace(self, intermediate_size=ceil_div(self.intermediate_size, tp_size))


class MoeConfig(MlpConfig, frozen=True, kw_only=True):
    """A mixture of experts: small SwiGLU MLPs, of which a router selects a few for each token."""

    num_experts: int
    num_experts_per_token: int
    norm_topk_prob: bool  # the selected experts' routing weights are normalized to sum to 1
    # The shared expert processes every token. 0 means that there is no shared expert.
    shared_expert_intermediate_size: int = 0

    @property
    def linears(self) -> tuple[LinearConfig, ...]:
        """The router, the routed experts' two matrices, and any shared expert's two matrices.

        The shared expert's gate is computed as one additional output of the router."""
        router_projections = [("mlp.gate", self.num_experts)]
        shared_expert_linears: tuple[LinearConfig, ...] = ()
        if self.shared_expert_intermediate_size:
            router_projections.append(("mlp.shared_expert_gate", 1))
            shared_expert_linears = build_swiglu_linears(
                "mlp.shared_expert", self.hidden_size, self.shared_expert_intermediate_size
            )
        router = LinearConfig(
            projections=tuple(router_projections),
            in_features=self.hidden_size,
            skip_quantization=True,
        )
        single_expert_linears = build_swiglu_linears(
            "mlp.experts.{}", self.hidden_size, self.intermediate_size
        )
        routed_expert_linears = [
            replace(
                linear,
                num_experts=self.num_experts,
                num_experts_per_token=self.num_experts_per_token,
            )
            for linear in single_expert_linears
        ]
        return (router, *routed_expert_linears, *shared_expert_linears)

    def shard(self, tp_size: int) -> Self:
        return replace(
            self,
            intermediate_size=ceil_div(self.intermediate_size, tp_size),
            shared_expert_intermediate_size=ceil_div(self.shared_expert_intermediate_size, tp_size),
        )


class LayerConfig(Struct, frozen=True):
    """One decoder layer."""

    mixer: AttentionConfig | DeltaNetConfig
    mlp: DenseMlpConfig | MoeConfig

    @property
    def linears(self) -> tuple[LinearConfig, ...]:
        return self.mixer.linears + self.mlp.linears

    @property
    def parameter_count(self) -> int:
        parameter_count = self.mixer.vector_parameter_count
        parameter_count += sum(norm.size for norm in self.mlp.norms)
        for linear in self.linears:
            parameter_count += linear.weight_count
            if linear.has_bias:
                parameter_count += linear.out_features
        return parameter_count
