"""Describes how a model's costs differ from those of a dense model with full attention."""

from collections.abc import Iterator

from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats

EXAMPLE_BATCH_SIZE = 64


def describe_architecture_costs(model_config: ModelConfig, formats: ModelFormats) -> Iterator[str]:
    """Yields a note for each of sliding windows, linear attention and MoE that the model has."""
    layer_count = len(model_config.layers)
    if model_config.sliding_window:
        yield (
            f"{model_config.sliding_window_layer_count} of {layer_count} layers have a sliding "
            f"window: they read only the latest {model_config.sliding_window:,} tokens. Memory is "
            "counted for those alone, but `batchscope serve` frees no older ones, so it holds "
            "fewer users with longer contexts."
        )
    if delta_net_layers := model_config.delta_net_layers:
        state_bytes = sum(layer.count_cache_bytes(0, formats) for layer in delta_net_layers)
        yield (
            f"{len(delta_net_layers)} of {layer_count} layers have linear attention: in place of "
            f"KV they keep {state_bytes / 1e6:,.1f} MB for each user."
        )
    if moe_config := model_config.moe_config:
        expert_linear = moe_config.linears[1]
        active_expert_count = expert_linear.estimate_active_experts(EXAMPLE_BATCH_SIZE)
        yield (
            f"A token uses {moe_config.num_experts_per_token} of a layer's "
            f"{moe_config.num_experts} experts, so {EXAMPLE_BATCH_SIZE} users read about "
            f"{active_expert_count:.0f} of them."
        )
