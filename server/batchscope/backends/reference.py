"""Plain torch on any device: the oracle for the other two backends."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchscope.backends import quantization
from batchscope.backends.base import (
    L2_EPS,
    Backend,
    DeltaNetStates,
    DeltaNetWeights,
    LinearWeights,
    QkNormWeights,
)
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.sampling_metadata import SamplingMetadata
from batchscope.model_config.layers import DeltaNetConfig, MoeConfig
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, get_num_required_blocks
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX
from batchscope.scheduler.sequence import FAILED_TOKEN_ID

FLOAT32_ONE_BITS = 0x3F800000  # positive floats are ordered like their bit patterns
DEQUANTIZE_CHUNK_ROWS = 4096  # a whole LM head in float32 would take gigabytes


class ReferenceBackend(Backend[ForwardBatch]):
    """Unoptimized ops that follow their definitions. They are not batch-invariant."""

    name = "reference"

    def run_forward(self, forward: Callable[[ForwardBatch], Tensor], batch: ForwardBatch) -> Tensor:
        return forward(batch)

    def sample(self, logits: Tensor, sampling_metadata: np.ndarray) -> Tensor:
        metadata = unpack_sampling_metadata(self.device.upload(sampling_metadata))
        weights = compute_sampling_weights(logits, metadata)
        token_ids = sample_from_weights(weights, metadata.uniform_sample)[:, 0]
        return torch.where(logits.amax(1).isfinite(), token_ids, FAILED_TOKEN_ID).int()

    def embed(self, embedding: LinearWeights, inputs: ForwardBatch) -> Tensor:
        token_ids = self.resolve_token_ids(inputs.token_ids)
        if embedding.scales is None:
            return embedding.weight[token_ids].float()
        rows = quantization.dequantize(embedding.weight[token_ids], embedding.scales[token_ids])
        if self.formats.should_rotate(embedding.format):
            rows = quantization.apply_hadamard(rows)
        return rows[:, : self.model_config.hidden_size].contiguous()

    def add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor
    ) -> Tensor:
        if hidden_states is not None:
            residual += hidden_states
        return self._apply_rms_norm(residual, weight).to(self.device.dtype)

    def linear(self, x: Tensor, matrix: LinearWeights) -> Tensor:
        if matrix.scales is None:
            return F.linear(x, matrix.weight, matrix.bias)
        formats = self.formats
        format = matrix.format
        inputs = quantization.pad_to_groups(x, format)
        if matrix.input_scales is not None:
            inputs = inputs * matrix.input_scales
        if formats.should_rotate(format):
            inputs = quantization.apply_hadamard(inputs)
        if formats.should_quantize_inputs(format):
            input_format = formats.get_input_format(format)
            inputs = quantization.dequantize(*quantization.quantize(inputs, input_format))
        chunks = zip(
            matrix.weight.split(DEQUANTIZE_CHUNK_ROWS), matrix.scales.split(DEQUANTIZE_CHUNK_ROWS)
        )
        output = torch.cat([inputs @ quantization.dequantize(*chunk).T for chunk in chunks], dim=1)
        if matrix.bias is not None:
            output = output + matrix.bias
        return output.to(x.dtype)

    def swiglu(self, x: Tensor, gate_up: LinearWeights) -> Tensor:
        return silu_and_mul(self.linear(x, gate_up).float()).to(x.dtype)

    def attention(
        self,
        qkv: Tensor,
        qk_norms: QkNormWeights | None,
        key_bias: Tensor | None,
        cos_sin_cache: Tensor,
        kv_cache: Tensor,
        inputs: ForwardBatch,
        sliding_window: int | None = None,
        gated: bool = False,
    ) -> Tensor:
        upload = self.device.upload
        heads = self.heads
        gate_head_count = heads.num_query_heads if gated else 0
        head_counts = [
            heads.num_query_heads,
            heads.num_kv_heads,
            heads.num_kv_heads,
            gate_head_count,
        ]
        qkv_heads = qkv.float().unflatten(1, (-1, heads.head_dim))
        query, key, value, gate = qkv_heads.split(head_counts, dim=1)
        if qk_norms:
            query = self._apply_rms_norm(query, qk_norms.query)
            key = self._apply_rms_norm(key, qk_norms.key)
        if key_bias is not None:
            key_bias = key_bias.view(1, heads.num_kv_heads, -1)
            key = key - key_bias
        host_positions, host_slots = inputs.get_positions_and_slots()
        positions = upload(np.ascontiguousarray(host_positions))
        slots = upload(np.ascontiguousarray(host_slots))
        query = apply_rope(query, cos_sin_cache[positions])
        key = apply_rope(key, cos_sin_cache[positions])
        # [block, token, keys or values, head, dimension]
        blocks = kv_cache.unflatten(3, (BLOCK_SIZE, -1)).transpose(1, 3)
        new_kv = self._encode_kv(torch.stack([key, value], 1))
        blocks[slots // BLOCK_SIZE, slots % BLOCK_SIZE] = new_kv

        sequence_outputs = []
        for first_row, row_count, first_position, table_offset in inputs.sequence_table.tolist():
            rows = slice(first_row, first_row + row_count)
            context_length = first_position + row_count
            table_end = table_offset + get_num_required_blocks(context_length)
            block_table = upload(inputs.block_tables[table_offset:table_end])
            context_kv = self._decode_kv(blocks[block_table].flatten(0, 1)[:context_length])
            if key_bias is not None:
                context_kv[:, 0] += apply_rope(key_bias, cos_sin_cache[:context_length])
            keys, values = context_kv.repeat_interleave(heads.queries_per_kv_head, dim=2).unbind(1)
            scores = torch.einsum("qhd,khd->hqk", query[rows], keys) * heads.head_dim**-0.5
            distances = positions[rows, None] - torch.arange(context_length, device=qkv.device)
            is_masked = (distances < 0) | (distances >= (sliding_window or context_length))
            probabilities = scores.masked_fill(is_masked, -torch.inf).softmax(2)
            sequence_outputs.append(torch.einsum("hqk,khd->qhd", probabilities, values).flatten(1))
        output = torch.cat(sequence_outputs)
        if gated:
            output = output * gate.flatten(1).sigmoid()
        return output.to(qkv.dtype)

    def delta_net(
        self,
        x: Tensor,
        config: DeltaNetConfig,
        weights: DeltaNetWeights,
        states: DeltaNetStates,
        inputs: ForwardBatch,
    ) -> Tensor:
        key_dim = config.num_key_heads * config.key_head_dim
        projection_sizes = [out_features for _, out_features in config.linears[0].projections]
        channels, z, b, a = x.float().split(projection_sizes, 1)
        decays = (weights.decay_rates * F.softplus(a + weights.decay_biases)).exp()
        recurrence_table, snapshot_indices = inputs.build_recurrence_tables()

        def normalize_heads(vectors: Tensor) -> Tensor:
            """Repeats each key head for its value heads, and divides it by its L2 norm."""
            vectors = vectors.view(config.num_key_heads, -1)
            vectors = vectors.repeat_interleave(config.values_per_key_head, dim=0)
            return vectors * (vectors.square().sum(1, keepdim=True) + L2_EPS).rsqrt()

        row_outputs = []
        for first_row, row_count, source_index, target_index in recurrence_table.tolist():
            state = states.recurrent_states[source_index].float()
            conv_state = states.conv_states[source_index].float()
            if source_index == NO_STATE_INDEX:
                state = torch.zeros_like(state)
                conv_state = torch.zeros_like(conv_state)
            for row in range(first_row, first_row + row_count):
                snapshot_index = snapshot_indices[row]
                if snapshot_index != NO_STATE_INDEX:
                    states.recurrent_states[snapshot_index] = state
                    states.conv_states[snapshot_index] = conv_state
                conv_window = torch.cat([conv_state, channels[row, None]])
                conv_state = conv_window[1:]
                conv_weight = weights.conv_weight.view_as(conv_window)
                conv_output = F.silu(torch.einsum("tc,tc->c", conv_window, conv_weight))
                q, k, v = conv_output.tensor_split([key_dim, 2 * key_dim])
                q = normalize_heads(q) * config.key_head_dim**-0.5
                k = normalize_heads(k)
                v = v.view(config.num_value_heads, -1)
                state = state * decays[row, :, None, None]
                delta = b[row, :, None].sigmoid() * (v - torch.einsum("hk,hkv->hv", k, state))
                state = state.baddbmm(k[:, :, None], delta[:, None])
                row_outputs.append(torch.einsum("hk,hkv->hv", q, state))
            states.recurrent_states[target_index] = state
            states.conv_states[target_index] = conv_state
        output = self._apply_rms_norm(torch.stack(row_outputs), weights.norm_weight)
        return (output.flatten(1) * F.silu(z)).to(x.dtype)

    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        config: MoeConfig,
        gate_up: LinearWeights,
        down: LinearWeights,
        shared_output: Tensor | None,
        inputs: ForwardBatch,
    ) -> Tensor:
        top_k = config.num_experts_per_token
        expert_logits, shared_gate = router_logits.float().tensor_split([config.num_experts], dim=1)
        sorted_logits, sorted_ids = expert_logits.sort(dim=1, descending=True, stable=True)
        if config.norm_topk_prob:
            sorted_logits = sorted_logits[:, :top_k]
        routing_weights = sorted_logits.softmax(1)
        topk_ids = sorted_ids[:, :top_k]
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert_index in topk_ids.unique().tolist():
            rows, ranks = torch.where(topk_ids == expert_index)
            intermediate = self.swiglu(x[rows], select_expert(gate_up, expert_index))
            expert_output = self.linear(intermediate, select_expert(down, expert_index))
            output[rows] += routing_weights[rows, ranks, None] * expert_output
            self.active_expert_count += 1
        if shared_output is not None:
            output = output + shared_gate.sigmoid() * shared_output
        return output.to(x.dtype)

    def compute_logits(self, x: Tensor, lm_head: LinearWeights, inputs: ForwardBatch) -> Tensor:
        return self.linear(x[self.device.upload(inputs.logit_indices)], lm_head).float()

    def _encode_kv(self, heads: Tensor) -> Tensor:
        """Converts to the cache's format. An 8-bit head is its values followed by its scale."""
        format = self.formats.kv
        if not format.is_quantized:
            return heads.to(self.device.dtype)
        rotated = quantization.apply_hadamard(quantization.pad_to_groups(heads, format))
        quantized_values, scales = quantization.quantize(rotated, format)
        packed = torch.cat([quantized_values.view(torch.int16), scales.view(torch.int16)], -1)
        return packed.view(scales.dtype)

    def _decode_kv(self, heads: Tensor) -> Tensor:
        """Converts from the cache's format to float32."""
        if not self.formats.kv.is_quantized:
            return heads.float()
        quantized_values = heads[..., :-1].contiguous().view(torch.int8)
        rotated = quantization.dequantize(quantized_values, scales=heads[..., -1:])
        return quantization.apply_hadamard(rotated)[..., : self.heads.head_dim]

    def _apply_rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self.model_config.rms_norm_eps)


def select_expert(expert_weights: LinearWeights, expert_index: int) -> LinearWeights:
    """Returns one expert's matrix from the result of `Backend.load_expert_matrices`."""
    return LinearWeights(
        *(field[expert_index] if isinstance(field, Tensor) else field for field in expert_weights)  # type: ignore[arg-type]
    )


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


def apply_rope(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    x1, x2 = heads.chunk(2, dim=2)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=2)


def unpack_sampling_metadata(metadata_table: Tensor) -> SamplingMetadata[Tensor]:
    """Splits `metadata_table` into its columns, each of shape [rows, 1]."""
    return SamplingMetadata(*metadata_table[:, :, None].unbind(1))


def compute_sampling_weights(logits: Tensor, sampling_metadata: SamplingMetadata[Tensor]) -> Tensor:
    """Returns each token's unnormalized probability after temperature, top-k, top-p and min-p.
    The most likely token has weight 1."""
    top_k = sampling_metadata.top_k
    top_p = sampling_metadata.top_p
    max_logits, argmax_ids = logits.max(1, keepdim=True)
    weights = ((logits - max_logits) * sampling_metadata.inverse_temperature).exp().nan_to_num(0)

    top_k_threshold = _find_max_threshold(weights, contributions=weights > 0, target=top_k)
    weights.masked_fill_((top_k > 0) & (weights < top_k_threshold), 0)
    target_mass = top_p * weights.sum(1, keepdim=True)
    top_p_threshold = _find_max_threshold(weights, contributions=weights, target=target_mass)
    weights.masked_fill_((top_p < 1) & (weights < top_p_threshold), 0)
    weights.masked_fill_(weights < sampling_metadata.min_p, 0)

    greedy_weights = torch.zeros_like(weights).scatter_(1, argmax_ids, 1)
    return torch.where(sampling_metadata.inverse_temperature > 0, weights, greedy_weights)


def sample_from_weights(weights: Tensor, uniform_samples: Tensor) -> Tensor:
    """Inverse-CDF sampling in order of token id. Returns a token id for each uniform sample."""
    cumulative_weights = weights.double().cumsum(1)
    total_weights = cumulative_weights[:, -1:]
    return torch.searchsorted(cumulative_weights, uniform_samples * total_weights, right=True)


def _find_max_threshold(weights: Tensor, contributions: Tensor, target: Tensor) -> Tensor:
    """Returns each row's highest threshold at which the `contributions` of the tokens with
    `weights` >= threshold still sum to `target`. Determines one bit of the float at a time."""
    threshold_bits = torch.zeros_like(target, dtype=torch.int32)
    for bit_index in reversed(range(FLOAT32_ONE_BITS.bit_length())):
        candidate_bits = (threshold_bits | 1 << bit_index).clamp(max=FLOAT32_ONE_BITS)
        is_kept = weights >= candidate_bits.view(torch.float32)
        kept_total = torch.where(is_kept, contributions, 0).sum(1, keepdim=True)
        threshold_bits = torch.where(kept_total >= target, candidate_bits, threshold_bits)
    return threshold_bits.view(torch.float32)
