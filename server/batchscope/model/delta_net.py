"""Gated DeltaNet, the linear attention that replaces self-attention in some decoder layers."""

from torch import Tensor

from batchscope.backends.base import Backend, DeltaNetStates
from batchscope.model.loading.weight_loader import WeightLoader
from batchscope.model_config.layers import DeltaNetConfig


class GatedDeltaNet[Inputs]:
    """DeltaNet with its projections. The decoder applies `norm` to the layer's input."""

    state_cache: DeltaNetStates  # set by allocate_state_cache

    def __init__(
        self, backend: Backend[Inputs], config: DeltaNetConfig, loader: WeightLoader
    ) -> None:
        in_proj_config, out_proj_config = config.linears
        self.backend = backend
        self.config = config
        self.norm, self.in_proj = loader.load_norm_and_matrix(config.norms[0], in_proj_config)
        self.weights = loader.load_delta_net_weights(config)
        self.out_proj = loader.load_matrix(out_proj_config)

    def allocate_state_cache(self, state_count: int) -> DeltaNetStates:
        self.state_cache = self.backend.allocate_state_cache(self.config, state_count)
        return self.state_cache

    def __call__(self, hidden_states: Tensor, inputs: Inputs) -> Tensor:
        projected_states = self.backend.linear(hidden_states, self.in_proj)
        delta_net_output = self.backend.delta_net(
            projected_states, self.config, self.weights, self.state_cache, inputs
        )
        return self.backend.linear(delta_net_output, self.out_proj)
