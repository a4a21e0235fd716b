"""Roofline ceilings of a deployment's decode step, computed without a device or weights."""

import bisect
import math
from dataclasses import dataclass

from batchscope.cost_model.counting import StepCost, StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.memory import USABLE_MEMORY_FRACTION
from batchscope.cost_model.roofline import (
    Bottleneck,
    compute_floor_by_bottleneck,
    compute_usd_per_million_tokens,
    find_bottleneck,
)
from batchscope.model_config.workload import StepWorkload

HOURS_PER_MONTH = 730
MAX_USERS = 10**9


@dataclass(frozen=True)
class CeilingRow:
    """The ceilings at one user count. The field names are keys of `plan --json`."""

    users: int
    step_ms: float
    tokens_per_s: float
    flops_per_byte: float
    bound: str  # "memory" or "compute"
    limit: Bottleneck
    fits: bool
    memory_gb: float
    usd_per_million_tokens: float
    weights_only_step_ms: float
    weights_only_tokens_per_s: float
    replicas: int | None  # None if a replica cannot serve even one user
    usd_per_month: float | None


@dataclass(frozen=True)
class CeilingPlanner:
    """Computes one replica's ceilings. `cost_counter` and `hardware` describe one of its GPUs."""

    cost_counter: StepCostCounter
    hardware: HardwareCeilings
    context_tokens: int
    usd_per_hour: float  # of the whole replica
    target_tpot_ms: float = math.inf
    all_reduce_seconds_per_user: float = 0  # nonzero with tensor parallelism
    # The leading part of `context_tokens` that all users share, and that is stored only once.
    shared_prefix_tokens: int = 0

    def compute_step_cost(self, user_count: int) -> StepCost:
        workload = StepWorkload.from_decode_batch(
            user_count, self.context_tokens, self.cost_counter.model_config.sliding_window
        )
        workload.shared_context_tokens = max(0, user_count - 1) * self.shared_prefix_tokens
        return self.cost_counter(workload)

    def compute_floor_by_bottleneck(self, user_count: int) -> dict[Bottleneck, float]:
        return compute_floor_by_bottleneck(self.compute_step_cost(user_count), self.hardware)

    def compute_step_seconds(self, user_count: int) -> float:
        floor_seconds = sum(self.compute_floor_by_bottleneck(user_count).values())
        return floor_seconds + user_count * self.all_reduce_seconds_per_user

    def compute_memory_bytes(self, user_count: int) -> int:
        shared_bytes, private_bytes = self.cost_counter.count_shared_and_private_bytes(
            self.context_tokens + 1, self.shared_prefix_tokens
        )
        return self.cost_counter.weight_bytes + shared_bytes + user_count * private_bytes

    def can_fit(self, user_count: int) -> bool:
        usable_bytes = USABLE_MEMORY_FRACTION * self.hardware.memory
        return self.compute_memory_bytes(user_count) <= usable_bytes

    def find_max_users(self) -> int:
        """Return the largest user count within one replica's memory and `target_tpot_ms`."""

        def exceeds_limits(user_count: int) -> bool:
            if not self.can_fit(user_count):
                return True
            return 1e3 * self.compute_step_seconds(user_count) > self.target_tpot_ms

        return bisect.bisect_left(range(1, MAX_USERS + 1), True, key=exceeds_limits)

    def build_row(self, user_count: int) -> CeilingRow:
        step_seconds = self.compute_step_seconds(user_count)
        tokens_per_second = user_count / step_seconds
        bottleneck = find_bottleneck(self.compute_floor_by_bottleneck(user_count))
        weights_only_seconds = self.cost_counter.weight_bytes / self.hardware.bandwidth
        fits_in_memory = self.can_fit(user_count)

        replica_count = None
        usd_per_month = None
        if max_user_count := self.find_max_users():
            replica_count = math.ceil(user_count / max_user_count)
            usd_per_month = replica_count * self.usd_per_hour * HOURS_PER_MONTH

        return CeilingRow(
            users=user_count,
            step_ms=1e3 * step_seconds,
            tokens_per_s=tokens_per_second,
            flops_per_byte=self.compute_step_cost(user_count).total.arithmetic_intensity,
            bound="compute" if bottleneck is Bottleneck.COMPUTE else "memory",
            limit=bottleneck if fits_in_memory else Bottleneck.KV_CAPACITY,
            fits=fits_in_memory,
            memory_gb=self.compute_memory_bytes(user_count) / 1e9,
            usd_per_million_tokens=compute_usd_per_million_tokens(
                self.usd_per_hour, tokens_per_second
            ),
            weights_only_step_ms=1e3 * weights_only_seconds,
            weights_only_tokens_per_s=user_count / weights_only_seconds,
            replicas=replica_count,
            usd_per_month=usd_per_month,
        )
