"""The roofline model: a lower bound (floor) on step time, its bottleneck, and cost per token."""

from collections.abc import Mapping
from enum import StrEnum

from batchscope.cost_model.counting import StepCost
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.model_config.workload import OpCost


class Bottleneck(StrEnum):
    """What limits throughput. The values appear in JSON output and in metric labels."""

    WEIGHT_READS = "weight reads"
    KV_READS = "KV reads"
    COMPUTE = "arithmetic"
    PREFILL = "reading prompts"
    KV_CAPACITY = "KV capacity"
    MAX_BATCH_SIZE = "batch cap"
    HOST_OVERHEAD = "host overhead"


def compute_arithmetic_seconds(cost: OpCost, hardware: HardwareCeilings) -> float:
    """The time for `cost.flops` at the peak rate. An op with KV traffic counts as attention."""
    if cost.kv_bytes and hardware.attention_flops:
        return cost.flops / hardware.attention_flops
    return cost.flops / hardware.flops


def compute_floor_seconds(cost: OpCost, hardware: HardwareCeilings) -> float:
    """The roofline bound: the larger of the compute time and the memory time."""
    return max(compute_arithmetic_seconds(cost, hardware), cost.total_bytes / hardware.bandwidth)


def compute_floor_by_bottleneck(
    step_cost: StepCost, hardware: HardwareCeilings
) -> dict[Bottleneck, float]:
    """A step's minimum seconds, with each op's time attributed to that op's bottleneck."""
    seconds = {Bottleneck.WEIGHT_READS: 0.0, Bottleneck.KV_READS: 0.0, Bottleneck.COMPUTE: 0.0}
    for op_cost in step_cost:
        floor_seconds = compute_floor_seconds(op_cost, hardware)
        memory_seconds = op_cost.total_bytes / hardware.bandwidth
        if floor_seconds > memory_seconds:
            bottleneck = Bottleneck.COMPUTE
        elif op_cost.kv_bytes:
            bottleneck = Bottleneck.KV_READS
        else:
            bottleneck = Bottleneck.WEIGHT_READS
        seconds[bottleneck] += floor_seconds
    return seconds


def find_bottleneck(seconds_by_bottleneck: Mapping[Bottleneck, float]) -> Bottleneck:
    return max(seconds_by_bottleneck, key=seconds_by_bottleneck.__getitem__)


def compute_rows_at_ridge(single_row_cost: OpCost, ridge_point: float) -> float | None:
    """The row count at which a matmul becomes compute-bound, or None if it never does."""
    # Solves rows * flops = ridge_point * (weight_bytes + rows * activation_bytes) for rows.
    net_flops_per_row = single_row_cost.flops - ridge_point * single_row_cost.activation_bytes
    if net_flops_per_row > 0:
        return ridge_point * single_row_cost.weight_bytes / net_flops_per_row
    return None


def compute_usd_per_million_tokens(usd_per_hour: float, tokens_per_s: float) -> float:
    return usd_per_hour * 1e6 / (3600 * tokens_per_s) if tokens_per_s else 0.0
