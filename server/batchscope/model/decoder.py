"""The decoder of Llama-style models, written once for all backends.

Only the reference backend runs `Decoder.forward` at every step. The others record its ops at
start-up and replay them: the cpu backend as an op list, in `record_forward`, and the cuda backend
as graphs, in `warm_up`. So `forward` and the layers may call only the backend's ops, and may not
branch on the batch. On the CPU, any other torch op raises an error, and an op's output keeps its
buffer for as long as a variable refers to it.

`Inputs` is the type of a batch after the backend has converted it for its own ops.
"""

import functools
from collections.abc import Callable

from torch import Tensor

from batchscope.backends.base import Backend, DeltaNetStates
from batchscope.backends.batch import ForwardBatch
from batchscope.model.delta_net import GatedDeltaNet
from batchscope.model.loading.checkpoint import WeightReader
from batchscope.model.loading.weight_loader import WeightLoader
from batchscope.model.moe import SparseMoeBlock
from batchscope.model.rope import build_rope_table
from batchscope.model_config.layers import (
    AttentionConfig,
    DeltaNetConfig,
    DenseMlpConfig,
    LayerConfig,
    MoeConfig,
)
from batchscope.model_config.rope import RopeConfig

RopeTableBuilder = Callable[[RopeConfig | None, int, int, str], Tensor]
type Mixer[Inputs] = AttentionLayer[Inputs] | GatedDeltaNet[Inputs]
type Mlp[Inputs] = DenseMlp[Inputs] | SparseMoeBlock[Inputs]


class Decoder[Inputs]:
    """A model with its weights loaded. Call `allocate_cache` before the first step."""

    def __init__(self, backend: Backend[Inputs], weights: WeightReader) -> None:
        model_config = backend.model_config
        loader = WeightLoader(backend, weights)
        get_rope_table = functools.cache(build_rope_table)  # one table per distinct RoPE config
        self.backend = backend
        self.has_experts = model_config.moe_config is not None
        self.embedding = loader.load_matrix(model_config.embedding)
        if model_config.tie_word_embeddings:
            self.lm_head = self.embedding
        else:
            self.lm_head = loader.load_matrix(model_config.lm_head)
        self.layers: list[tuple[Mixer[Inputs], Mlp[Inputs]]] = []
        for layer_index, layer_config in enumerate(model_config.layers):
            layer_loader = WeightLoader(backend, weights, f"model.layers.{layer_index}.")
            self.layers.append(_load_layer(backend, layer_config, layer_loader, get_rope_table))
        self.final_norm = loader.load_norm(model_config.final_norm)
        weights.finish_loading()

    def forward(self, inputs: Inputs) -> Tensor:
        """The logits of the batch's logit rows. `add_rms_norm` updates `residual` in place."""
        backend = self.backend
        residual = backend.embed(self.embedding, inputs)
        hidden_states = None
        for mixer, mlp in self.layers:  # a mixer is attention or DeltaNet
            hidden_states = backend.add_rms_norm(residual, hidden_states, mixer.norm)
            hidden_states = mixer(hidden_states, inputs)
            hidden_states = backend.add_rms_norm(residual, hidden_states, mlp.norm)
            hidden_states = mlp(hidden_states, inputs)
        final_states = backend.add_rms_norm(residual, hidden_states, self.final_norm)
        return backend.compute_logits(final_states, self.lm_head, inputs)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Run one step. The returned logits are valid until the next call."""
        if self.has_experts:
            self.backend.active_expert_count.zero_()
        return self.backend.run_forward(self.forward, batch)

    def allocate_cache(self, num_blocks: int, state_count: int = 1) -> None:
        """Allocate `num_blocks` KV blocks per attention layer and `state_count` states per
        DeltaNet layer, then let the backend record `forward`."""
        mixers = [mixer for mixer, _ in self.layers]
        attention_layers = [mixer for mixer in mixers if isinstance(mixer, AttentionLayer)]
        delta_net_layers = [mixer for mixer in mixers if isinstance(mixer, GatedDeltaNet)]
        self.kv_caches = list(self.backend.allocate_kv_cache(num_blocks))
        for attention, kv_cache in zip(attention_layers, self.kv_caches):
            attention.kv_cache = kv_cache
        self.state_caches: list[DeltaNetStates] = [
            delta_net.allocate_state_cache(state_count) for delta_net in delta_net_layers
        ]
        self.backend.record_forward(self.forward)


class AttentionLayer[Inputs]:
    """Self-attention with its projections. The decoder applies `norm` to the layer's input."""

    kv_cache: Tensor  # set by Decoder.allocate_cache

    def __init__(
        self,
        backend: Backend[Inputs],
        config: AttentionConfig,
        loader: WeightLoader,
        get_rope_table: RopeTableBuilder,
    ) -> None:
        _, o_proj_config = config.linears
        self.backend = backend
        self.norm, self.qkv_proj = loader.load_norm_and_qkv(config)
        self.rope_table = get_rope_table(
            config.rope,
            config.heads.head_dim,
            backend.step_limits.max_context_tokens,
            backend.device.device_type,
        )
        self.head_norms = loader.load_head_norms(config)
        self.key_bias = loader.load_key_bias(config)
        self.o_proj = loader.load_matrix(o_proj_config)
        self.sliding_window = config.sliding_window
        self.has_output_gate = config.has_output_gate

    def __call__(self, hidden_states: Tensor, inputs: Inputs) -> Tensor:
        qkv = self.backend.linear(hidden_states, self.qkv_proj)
        attention_output = self.backend.attention(
            qkv,
            self.head_norms,
            self.key_bias,
            self.rope_table,
            self.kv_cache,
            inputs,
            self.sliding_window,
            self.has_output_gate,
        )
        return self.backend.linear(attention_output, self.o_proj)


class DenseMlp[Inputs]:
    """A SwiGLU MLP. The decoder applies `norm` to the layer's input."""

    def __init__(
        self, backend: Backend[Inputs], config: DenseMlpConfig, loader: WeightLoader
    ) -> None:
        gate_up_config, down_config = config.linears
        self.backend = backend
        self.norm, self.gate_up_proj = loader.load_norm_and_matrix(config.norms[0], gate_up_config)
        self.down_proj = loader.load_matrix(down_config)

    def __call__(self, hidden_states: Tensor, inputs: Inputs) -> Tensor:
        intermediate_states = self.backend.swiglu(hidden_states, self.gate_up_proj)
        return self.backend.linear(intermediate_states, self.down_proj)


def _load_layer[Inputs](
    backend: Backend[Inputs],
    config: LayerConfig,
    loader: WeightLoader,
    get_rope_table: RopeTableBuilder,
) -> tuple[Mixer[Inputs], Mlp[Inputs]]:
    mixer: Mixer[Inputs]
    if isinstance(config.mixer, DeltaNetConfig):
        mixer = GatedDeltaNet(backend, config.mixer, loader)
    else:
        mixer = AttentionLayer(backend, config.mixer, loader, get_rope_table)
    if isinstance(config.mlp, MoeConfig):
        return mixer, SparseMoeBlock(backend, config.mlp, loader)
    return mixer, DenseMlp(backend, config.mlp, loader)
