"""The interface of the step-time models."""

from typing import NamedTuple, Protocol

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.model_config.workload import StepWorkload


class StepTimePrediction(NamedTuple):
    """A step's predicted seconds, by cause. The live page shows the fields under these names."""

    fixed: float  # reading the weights, whatever the batch holds
    rows: float  # the matmuls of the decode and draft rows
    kv: float  # reading the KV cache
    prompt: float  # prefill


class StepTimeModel(Protocol):
    """Predicts a step's time from the FLOPs and bytes that `cost_counter` counts for it.

    AnalyticalStepTimeModel has fixed constants, and serves `plan` and the simulator.
    OnlineStepTimeModel is fitted to a running server's own steps."""

    cost_counter: StepCostCounter
    hardware: HardwareCeilings

    def predict_seconds(self, workload: StepWorkload) -> float: ...

    def predict_breakdown(self, workload: StepWorkload) -> StepTimePrediction:
        """The parts add up to `predict_seconds(workload)`."""

    def observe_step(self, workload: StepWorkload, measured_seconds: float) -> None:
        """Takes a measured step, which may change later predictions."""
