"""The mixture of experts that replaces the dense MLP in some decoder layers."""

from torch import Tensor

from batchscope.backends.base import Backend
from batchscope.model.loading.weight_loader import WeightLoader
from batchscope.model_config.layers import MoeConfig


class SparseMoeBlock[Inputs]:
    """A router, routed experts and an optional shared expert. The decoder applies `norm` to the
    layer's input."""

    def __init__(self, backend: Backend[Inputs], config: MoeConfig, loader: WeightLoader) -> None:
        router_config, gate_up_config, down_config, *shared_expert_configs = config.linears
        self.backend = backend
        self.config = config
        self.norm = loader.load_norm(config.norms[0])
        self.router = loader.load_matrix(router_config)
        self.gate_up_proj = loader.load_stacked_matrix(gate_up_config)
        self.down_proj = loader.load_stacked_matrix(down_config)
        # [gate_up_proj, down_proj], or empty if the model has no shared expert.
        self.shared_expert = [loader.load_matrix(linear) for linear in shared_expert_configs]

    def __call__(self, hidden_states: Tensor, inputs: Inputs) -> Tensor:
        backend = self.backend
        shared_output = None
        if self.shared_expert:
            gate_up_proj, down_proj = self.shared_expert
            shared_output = backend.linear(backend.swiglu(hidden_states, gate_up_proj), down_proj)
        router_logits = backend.linear(hidden_states, self.router)
        return backend.fused_moe(
            hidden_states,
            router_logits,
            self.config,
            self.gate_up_proj,
            self.down_proj,
            shared_output,
            inputs,
        )
