"""The engine's totals over a time interval, and the metrics derived from them."""

import copy
import operator
from dataclasses import dataclass, field, fields
from typing import Self

from batchscope.cost_model.interface import StepTimePrediction
from batchscope.cost_model.roofline import (
    Bottleneck,
    compute_usd_per_million_tokens,
    find_bottleneck,
)


def divide_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


@dataclass(slots=True)
class EngineTotals:
    """Cumulative counters. The difference of two snapshots describes the interval between them."""

    # Wall time, by activity
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    idle_seconds: float = 0.0
    bottleneck_seconds: dict[Bottleneck, float] = field(
        default_factory=lambda: dict.fromkeys(Bottleneck, 0.0)
    )
    # Tokens
    generated_tokens: int = 0
    inter_token_count: int = 0  # intervals between consecutive tokens of a sequence
    inter_token_seconds: float = 0.0
    prompt_tokens: int = 0
    cache_query_tokens: int = 0
    cache_hit_tokens: int = 0
    preemption_count: int = 0
    decode_row_count: int = 0
    draft_token_count: int = 0
    accepted_token_count: int = 0  # draft tokens that became output
    # Steps, measured
    step_count: int = 0
    step_tokens: int = 0
    step_seconds: float = 0.0
    attention_seconds: float = 0.0  # part of step_seconds
    draft_seconds: float = 0.0  # part of step_seconds
    host_seconds: float = 0.0
    # Steps, computed from the model config
    flops: int = 0
    attention_flops: int = 0  # part of flops
    active_expert_count: float = 0.0  # averaged over each step's layers
    weight_bytes: int = 0
    kv_bytes: int = 0
    activation_bytes: int = 0
    floor_seconds: float = 0.0
    compute_seconds: float = 0.0  # FLOPs divided by the compute ceiling
    bandwidth_seconds: float = 0.0  # bytes divided by the bandwidth ceiling
    predicted_seconds: StepTimePrediction = StepTimePrediction(0.0, 0.0, 0.0, 0.0)  # noqa: RUF009

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate.bottleneck_seconds = dict(self.bottleneck_seconds)
        return duplicate

    def subtract(self, earlier: Self) -> Self:
        """Returns the totals of the interval since the snapshot `earlier`."""
        difference = self.copy()
        for total_field in fields(self):
            if total_field.type in (int, float):
                name = total_field.name
                setattr(difference, name, getattr(self, name) - getattr(earlier, name))
        for bottleneck, seconds in earlier.bottleneck_seconds.items():
            difference.bottleneck_seconds[bottleneck] -= seconds
        difference.predicted_seconds = StepTimePrediction(
            *map(operator.sub, self.predicted_seconds, earlier.predicted_seconds)
        )
        return difference

    @property
    def seconds_by_part(self) -> dict[str, float]:
        return {
            "prefill": self.prefill_seconds,
            "decode": self.decode_seconds,
            "idle": self.idle_seconds,
        }

    @property
    def wall_seconds(self) -> float:
        return self.prefill_seconds + self.decode_seconds + self.idle_seconds

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.activation_bytes

    @property
    def tokens_per_s(self) -> float:
        return divide_or_zero(self.generated_tokens, self.wall_seconds)

    @property
    def tokens_per_s_per_user(self) -> float:
        return divide_or_zero(self.inter_token_count, self.inter_token_seconds)

    @property
    def user_tokens_per_step(self) -> float:
        """The mean number of tokens that a decoding sequence gets from one step."""
        return divide_or_zero(
            self.decode_row_count + self.accepted_token_count, self.decode_row_count
        )

    @property
    def wasted_draft_fraction(self) -> float:
        """Rejected draft tokens, as a fraction of all rows computed for decoding sequences."""
        return divide_or_zero(
            self.draft_token_count - self.accepted_token_count,
            self.decode_row_count + self.draft_token_count,
        )

    @property
    def flops_per_byte(self) -> float:
        return divide_or_zero(self.flops, self.total_bytes)

    @property
    def mbu(self) -> float:
        return divide_or_zero(self.bandwidth_seconds, self.step_seconds)

    @property
    def mfu(self) -> float:
        return divide_or_zero(self.compute_seconds, self.step_seconds)

    @property
    def bottleneck(self) -> Bottleneck | None:
        return find_bottleneck(self.bottleneck_seconds) if self.step_count else None

    def average_per_step(self, amount: float) -> float:
        return divide_or_zero(amount, self.step_count)

    def compute_usd_per_million(self, usd_per_hour: float) -> dict[str, float]:
        """Returns the cost of a million output tokens, split into prefill, decode and idle time."""
        total_usd = compute_usd_per_million_tokens(usd_per_hour, self.tokens_per_s)
        return {
            part: total_usd * divide_or_zero(seconds, self.wall_seconds)
            for part, seconds in self.seconds_by_part.items()
        }
