"""A curve of steady-state throughput for each configuration that has been served."""

from typing import Any, NamedTuple

from batchscope.telemetry.steady_state import LoadTracker, ThroughputCurve


class ServingLabels(NamedTuple):
    """Identifies a served configuration. The fields are also the labels of the `info` metric."""

    model: str
    weights: str
    kv_format: str
    device: str
    draft: str


class ThroughputCurves:
    """Outlives a service, so that the demo can compare configurations."""

    def __init__(
        self, labels: ServingLabels, is_simulated: bool, load_tracker: LoadTracker
    ) -> None:
        self.curves_by_labels: dict[ServingLabels, ThroughputCurve] = {}
        self.is_simulated_by_labels: dict[ServingLabels, bool] = {}
        self.switch_curve(labels, is_simulated, load_tracker)

    def switch_curve(
        self, labels: ServingLabels, is_simulated: bool, load_tracker: LoadTracker
    ) -> None:
        """Takes new points from `load_tracker`. An earlier curve with `labels` is continued."""
        self.current_labels = labels
        self.load_tracker = load_tracker
        self.is_simulated_by_labels[labels] = is_simulated
        self.curves_by_labels = {
            curve_labels: curve for curve_labels, curve in self.curves_by_labels.items() if curve
        }
        load_tracker.points = self.curves_by_labels.setdefault(labels, load_tracker.points)

    def clear(self) -> None:
        self.load_tracker.clear()
        self.curves_by_labels = {self.current_labels: self.load_tracker.points}

    def to_dicts(self) -> list[dict[str, Any]]:
        """Returns one JSON object per curve, for `/live`."""
        return [
            {
                **labels._asdict(),
                "current": labels == self.current_labels,
                "points": list(curve.values()),
            }
            for labels, curve in self.curves_by_labels.items()
        ]

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns one CSV row per point."""
        return [
            {
                **labels._asdict(),
                "figures": "simulated" if self.is_simulated_by_labels[labels] else "measured",
                **point,
            }
            for labels, curve in self.curves_by_labels.items()
            for _, point in sorted(curve.items())
        ]
