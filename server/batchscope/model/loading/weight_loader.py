"""Reads the tensors that a layer's config names, and loads them into the backend."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from batchscope.backends.base import Backend, DeltaNetWeights, LinearWeights, QkNormWeights
from batchscope.model.loading import outliers
from batchscope.model.loading.checkpoint import WeightReader
from batchscope.model.rope import build_rope_permutation
from batchscope.model_config.formats import INT4
from batchscope.model_config.layers import AttentionConfig, DeltaNetConfig, LinearConfig, NormConfig

# Transforms the weights, or the biases, of a matrix's projections before they are concatenated.
# `list` is the identity transform.
ProjectionTransform = Callable[[list[Tensor]], list[Tensor]]


class WeightLoader(NamedTuple):
    """Loads into `backend` the tensors of `weights` whose names start with `prefix`."""

    backend: Backend
    weights: WeightReader
    prefix: str = ""

    def load_norm(self, norm: NormConfig) -> Tensor:
        return self.backend.load_vector(self._read_norm_weight(norm))

    def load_norm_and_matrix(
        self, norm: NormConfig, linear: LinearConfig, transform: ProjectionTransform = list
    ) -> tuple[Tensor, LinearWeights]:
        """Loads `norm` and `linear`, which must be the only consumer of the norm's output: for
        int4 weights, smoothing scales move from the norm's weight into the matrix's columns."""
        if linear.get_weight_format(self.backend.formats) != INT4:
            return self.load_norm(norm), self.load_matrix(linear, transform)
        norm_weight = self._read_norm_weight(norm)
        smoothing_scales = outliers.compute_smoothing_scales(norm_weight)
        smoothed_norm_weight = self.backend.load_vector(norm_weight / smoothing_scales)
        matrix = self.load_matrix(linear, transform, column_scales=smoothing_scales)
        return smoothed_norm_weight, matrix

    def load_norm_and_qkv(self, attention: AttentionConfig) -> tuple[Tensor, LinearWeights]:
        transform = partial(_reorder_gated_qkv, attention) if attention.has_output_gate else list
        return self.load_norm_and_matrix(
            norm=attention.norms[0], linear=attention.linears[0], transform=transform
        )

    def load_matrix(
        self,
        linear: LinearConfig,
        transform: ProjectionTransform = list,
        column_scales: Tensor | None = None,
    ) -> LinearWeights:
        """Loads the projections of `linear` as one matrix, multiplied by any `column_scales`."""
        weight = self._concatenate_projections(linear, "weight", transform)
        bias = self._concatenate_projections(linear, "bias", transform) if linear.has_bias else None
        if column_scales is not None:
            weight = weight * column_scales.to(weight.dtype)
        weight_format = linear.get_weight_format(self.backend.formats)
        if linear.is_gated:
            return self.backend.load_gated_matrix(weight, bias, weight_format)
        return self.backend.load_matrix(weight, bias, weight_format)

    def load_stacked_matrix(self, linear: LinearConfig) -> LinearWeights:
        """Loads the matrices of all experts of `linear`, reading one expert at a time."""
        expert_weights = (
            self._concatenate_projections(linear, "weight", expert_index=expert_index)
            for expert_index in range(linear.num_experts)
        )
        weight_format = linear.get_weight_format(self.backend.formats)
        return self.backend.load_expert_matrices(
            expert_weights, linear.num_experts, weight_format, linear.is_gated
        )

    def load_head_norms(self, attention: AttentionConfig) -> QkNormWeights | None:
        """Loads the per-head query and key norms, or returns None if `attention` has none."""
        if not attention.has_qk_norm:
            return None
        permutation = build_rope_permutation(attention.rope, attention.heads.head_dim)
        query_norm, key_norm = attention.norms[1:]
        query_weight = self._read_norm_weight(query_norm)[permutation]
        key_weight = self._read_norm_weight(key_norm)[permutation]
        if self.backend.formats.kv.is_quantized:
            query_weight, key_weight = outliers.balance_qk_norms(query_weight, key_weight)
        return QkNormWeights(
            query=self.backend.load_vector(query_weight), key=self.backend.load_vector(key_weight)
        )

    def load_key_bias(self, attention: AttentionConfig) -> Tensor | None:
        """Loads the key bias if it must be kept out of a quantized KV cache, else returns None.
        After a key norm the bias is no longer an additive term, so it cannot be separated."""
        if (
            not self.backend.formats.kv.is_quantized
            or not attention.has_qkv_bias
            or attention.has_qk_norm
        ):
            return None
        key_projection_name, out_features = attention.linears[0].projections[1]
        bias = self._read_tensor(f"{key_projection_name}.bias", out_features)
        if not outliers.has_large_bias(bias, attention.heads.head_dim):
            return None
        return self.backend.load_vector(bias)

    def load_delta_net_weights(self, config: DeltaNetConfig) -> DeltaNetWeights:
        conv_weight, dt_bias, a_log = (
            self._read_tensor(name, *size).float()
            for name, size in config.extra_tensor_shapes.items()
        )
        norm_weight = self._read_tensor(f"{config.norms[1].name}.weight", config.value_head_dim)
        return DeltaNetWeights(
            conv_weight=self.backend.load_vector(conv_weight[:, 0].T.flatten()),
            decay_rates=self.backend.load_vector(-a_log.exp()),
            decay_biases=self.backend.load_vector(dt_bias),
            norm_weight=self.backend.load_vector(norm_weight),
        )

    def _read_norm_weight(self, norm: NormConfig) -> Tensor:
        """The weight of `norm` in float32, with the model's `norm_offset` added."""
        stored_weight = self._read_tensor(f"{norm.name}.weight", norm.size)
        return stored_weight.float() + self.backend.model_config.norm_offset

    def _concatenate_projections(
        self,
        linear: LinearConfig,
        parameter_name: Literal["weight", "bias"],
        transform: ProjectionTransform = list,
        expert_index: int = 0,
    ) -> Tensor:
        """Reads `parameter_name` of each projection of `linear`, and concatenates the rows."""
        row_shape = (linear.in_features,) if parameter_name == "weight" else ()
        tensors = []
        for name_template, out_features in linear.projections:
            name = f"{name_template.format(expert_index)}.{parameter_name}"
            tensors.append(self._read_tensor(name, out_features, *row_shape))
        tensors = transform(tensors)
        if len(tensors) == 1:
            return tensors[0]  # torch.cat would copy it, and it may be a whole embedding table
        return torch.cat(tensors)

    def _read_tensor(self, name: str, *size: int) -> Tensor:
        return self.weights.get_tensor(self.prefix + name, *size)


def _reorder_gated_qkv(attention: AttentionConfig, qkv: list[Tensor]) -> list[Tensor]:
    """Returns [queries, keys, values, gates]. A checkpoint stores each head's gate after its query.

    Also applies the RoPE permutation to queries and keys, because gated attention is the only kind
    whose RoPE may cover only part of a head."""
    head_dim = attention.heads.head_dim
    permutation = build_rope_permutation(attention.rope, head_dim)
    queries_and_gates, keys, values = qkv
    query_heads, gate_heads = queries_and_gates.unflatten(0, (-1, 2, head_dim)).unbind(1)
    key_heads = keys.unflatten(0, (-1, head_dim))
    permuted_queries = query_heads[:, permutation].flatten(0, 1)
    permuted_keys = key_heads[:, permutation].flatten(0, 1)
    return [permuted_queries, permuted_keys, values, gate_heads.flatten(0, 1)]
