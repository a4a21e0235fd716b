"""The cost of a step under tensor parallelism."""

from batchscope.cost_model.counting import StepCost, StepCostCounter
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepWorkload


class ShardedStepCostCounter(StepCostCounter):
    """Counts a step on all `tp_size` GPUs together, each of which holds one shard."""

    def __init__(self, model_config: ModelConfig, formats: ModelFormats, tp_size: int) -> None:
        super().__init__(model_config.shard(tp_size), formats)
        self.tp_size = tp_size

    def __call__(self, workload: StepWorkload) -> StepCost:
        return StepCost(*(part.scale_by(self.tp_size) for part in super().__call__(workload)))
