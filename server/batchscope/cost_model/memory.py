"""The GPU memory budget that `plan` and --simulate both use."""

from collections.abc import Callable

from batchscope.cost_model.counting import StepCostCounter
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats

USABLE_MEMORY_FRACTION = 0.92  # the rest is for activations, graphs and the driver


def compute_available_bytes(cost_counter: StepCostCounter, memory_bytes: float) -> int:
    """One GPU's usable memory minus the weights. Negative if the weights do not fit."""
    return int(USABLE_MEMORY_FRACTION * memory_bytes) - cost_counter.weight_bytes


def find_min_tp_size(
    model_config: ModelConfig,
    formats: ModelFormats,
    memory_bytes: float,
    get_required_bytes: Callable[[StepCostCounter], int],
) -> int | None:
    """The smallest tensor-parallel size at which each GPU fits its shard of the weights and the
    additional bytes that `get_required_bytes` returns for that shard. None if no size fits."""
    for tp_size in model_config.valid_tp_sizes:
        cost_counter = StepCostCounter(model_config.shard(tp_size), formats)
        if get_required_bytes(cost_counter) <= compute_available_bytes(cost_counter, memory_bytes):
            return tp_size
    return None
