"""When each recent request was queued, prefilled, decoded and preempted."""

from batchscope.protocol import EngineReport
from batchscope.telemetry.aggregator import TICK_SECONDS

TIMELINE_SECONDS = 8.0
MAX_ROWS = 400
EARLY_PRUNE_ROW_COUNT = 0.8 * MAX_ROWS
MAX_PHASES_PER_ROW = 40
PhaseHistory = list[tuple[str, float]]  # each phase's name and start time


class RequestPhaseTimeline:
    """One row of phases per sequence id. Sequences that arrive while it is full are omitted."""

    def __init__(self) -> None:
        self.rows: dict[int, PhaseHistory] = {}
        self.pruned_at = 0.0

    def record_arrival(self, sequence_id: int, timestamp: float) -> None:
        if len(self.rows) < MAX_ROWS:
            self.rows[sequence_id] = [("queued", timestamp)]

    def record_finish(self, sequence_id: int, timestamp: float) -> None:
        if phases := self.rows.get(sequence_id):
            phases.append(("ended", timestamp))

    def record_report(self, report: EngineReport) -> None:
        step_start_time = report.timestamp
        if report.step:
            step_start_time -= report.step.total_device_seconds
        for sequence_id, phase in report.phase_changes:
            phases = self.rows.get(sequence_id)
            if phases and not _has_ended(phases):
                start_time = report.timestamp if phase == "decode" else step_start_time
                _, previous_start_time = phases[-1]
                phases.append((phase, max(start_time, previous_start_time)))
                del phases[:-MAX_PHASES_PER_ROW]
        if report.timestamp - self.pruned_at >= TICK_SECONDS:
            self._prune_rows(report.timestamp)

    def get_relative_rows(self, now: float) -> list[tuple[int, PhaseHistory]]:
        """Returns the rows with start times in seconds relative to `now`."""
        return [
            (sequence_id, [(phase, round(start_time - now, 3)) for phase, start_time in phases])
            for sequence_id, phases in self.rows.items()
        ]

    def _prune_rows(self, now: float) -> None:
        """Removes ended rows after TIMELINE_SECONDS, or earlier if the timeline is nearly full."""
        self.pruned_at = now
        ended_rows = [
            (phases[-1][1], sequence_id)
            for sequence_id, phases in self.rows.items()
            if _has_ended(phases)
        ]
        for end_time, sequence_id in sorted(ended_rows):
            if now - end_time > TIMELINE_SECONDS or len(self.rows) > EARLY_PRUNE_ROW_COUNT:
                del self.rows[sequence_id]


def _has_ended(phases: PhaseHistory) -> bool:
    return phases[-1][0] == "ended"
