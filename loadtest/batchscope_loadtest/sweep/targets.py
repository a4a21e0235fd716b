"""Latency targets (service-level objectives)."""

import msgspec


class LatencyTargets(msgspec.Struct, frozen=True):
    """A load passes if the fraction `attainment` of its requests meet both latency thresholds."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    attainment: float = 0.9

    @property
    def has_thresholds(self) -> bool:
        return bool(self.ttft_ms or self.tpot_ms)

    def __str__(self) -> str:
        if not self.has_thresholds:
            return "no targets"
        thresholds = {"TTFT": self.ttft_ms, "TPOT": self.tpot_ms}
        conditions = " and ".join(
            f"{metric} within {threshold_ms:g} ms"
            for metric, threshold_ms in thresholds.items()
            if threshold_ms
        )
        return f"{100 * self.attainment:g}% of requests have {conditions}"

    def find_missed_targets(self, ttft_seconds: float, tpot_seconds: float) -> list[str]:
        """Return which of "TTFT" and "TPOT" exceed their thresholds. NaN exceeds no threshold."""
        missed_targets = []
        if self.ttft_ms and 1e3 * ttft_seconds > self.ttft_ms:
            missed_targets.append("TTFT")
        if self.tpot_ms and 1e3 * tpot_seconds > self.tpot_ms:
            missed_targets.append("TPOT")
        return missed_targets
