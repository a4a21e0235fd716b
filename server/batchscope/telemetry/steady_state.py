"""Measures the steady-state throughput of each load level.

A load level is a number of open requests, or one of the demo's scenarios. Its warm-up ends when all
of its initial requests have a first token. It is then measured until the level changes, the engine
stalls or the measurement is paused.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from batchscope.protocol import EngineReport
from batchscope.telemetry.aggregator import TICK_SECONDS, StatsAggregator
from batchscope.telemetry.totals import EngineTotals

INITIAL_ARRIVAL_SECONDS = 1.0  # requests that arrive this early are a load's initial requests
MIN_STEADY_SECONDS = 2.0
MIN_SCENARIO_STEADY_SECONDS = 8.0  # scenarios have slow cycles, such as bursts
MAX_TICKS = 120
MIN_OPEN_FRACTION = 0.9  # of the demo's users; the others are between two requests
MAX_POINTS = 12  # as many as the chart can label


class LoadLevel(NamedTuple):
    scenario: str = ""
    user_count: int = 0


class ThroughputPoint(TypedDict):
    scenario: str
    users: int
    tokens_per_s: float
    tokens_per_s_per_user: float


# Ordered by measurement time, oldest first
ThroughputCurve = dict[LoadLevel, ThroughputPoint]


class LoadTracker:
    """Detects the load level at each tick, and keeps one throughput point for each level."""

    def __init__(self, aggregator: StatsAggregator) -> None:
        self.aggregator = aggregator
        self.points: ThroughputCurve = {}
        self.expected_load = LoadLevel()
        self.expected_load_point: ThroughputPoint | None = None  # since `set_expected_load`
        self.current_load = LoadLevel()
        self.load_started_at = 0.0

        # By sequence id, for the sequences that have no first token yet
        self.pending_arrival_times: dict[int, float] = {}
        self.open_request_count = 0
        self.peak_request_count = 0  # since the last tick
        self.pause_count = 0
        self.stall_count = 0  # the aggregator's count at the last tick

        self.last_tick_at = 0.0
        self.tick_snapshots: deque[EngineTotals] = deque(maxlen=MAX_TICKS)  # since warm-up
        # A simulation is known to have had no lag up to this value of `EngineTotals.wall_seconds`.
        self.valid_until_wall_seconds = math.inf

    @property
    def oldest_pending_arrival_time(self) -> float:
        return next(iter(self.pending_arrival_times.values()), math.inf)

    def set_expected_load(self, load: LoadLevel) -> None:
        """Announces the load that the demo is about to generate.

        More open requests than `load.user_count` mean that another client is active, and are
        measured as a separate level.
        """
        self.expected_load = load
        self.expected_load_point = None
        self.current_load = LoadLevel()

    def clear(self) -> None:
        self.points.clear()
        self.restart_measurement()

    def restart_measurement(self) -> None:
        self.tick_snapshots.clear()

    @contextlib.contextmanager
    def pause_measurement(self) -> Iterator[None]:
        """Excludes work that uses the engine but does not count as load, as in the playground."""
        self.pause_count += 1
        try:
            yield
        finally:
            self.pause_count -= 1
            self.restart_measurement()

    def record_arrival(self, sequence_id: int, timestamp: float) -> None:
        self.pending_arrival_times[sequence_id] = timestamp
        self.open_request_count += 1
        self.peak_request_count = max(self.peak_request_count, self.open_request_count)

    def record_finish(self, sequence_id: int) -> None:
        self.pending_arrival_times.pop(sequence_id, None)
        self.open_request_count -= 1

    def record_report(self, report: EngineReport) -> None:
        for sequence_id, phase in report.phase_changes:
            if phase == "decode":
                self.pending_arrival_times.pop(sequence_id, None)
        if report.timestamp - self.last_tick_at >= TICK_SECONDS:
            self._process_tick(report.timestamp)
            self.last_tick_at = report.timestamp
            self.peak_request_count = self.open_request_count
            self.stall_count = self.aggregator.stall_count

    def _detect_load(self) -> LoadLevel:
        expected_load = self.expected_load
        min_count = 1 if expected_load.scenario else MIN_OPEN_FRACTION * expected_load.user_count
        if min_count <= self.peak_request_count <= expected_load.user_count:
            return expected_load
        return LoadLevel(user_count=self.peak_request_count)

    def _process_tick(self, now: float) -> None:
        load = self._detect_load()
        has_stalled = self.stall_count != self.aggregator.stall_count
        if load != self.current_load or not load.user_count or has_stalled:
            self.current_load = load
            self.load_started_at = now
            self.tick_snapshots.clear()
            return

        initial_arrival_deadline = self.load_started_at + INITIAL_ARRIVAL_SECONDS
        is_warmed_up = min(now, self.oldest_pending_arrival_time) > initial_arrival_deadline
        if is_warmed_up and not self.pause_count:
            # The point excludes the current tick, during which the load may have ended.
            if self.tick_snapshots:
                self._update_point(load)
            self.tick_snapshots.append(self.aggregator.totals.copy())

    def _update_point(self, load: LoadLevel) -> None:
        first_snapshot = self.tick_snapshots[0]
        valid_snapshots = (
            snapshot
            for snapshot in reversed(self.tick_snapshots)
            if snapshot.wall_seconds <= self.valid_until_wall_seconds
        )
        steady_totals = next(valid_snapshots, first_snapshot).subtract(first_snapshot)
        min_seconds = MIN_SCENARIO_STEADY_SECONDS if load.scenario else MIN_STEADY_SECONDS
        if steady_totals.wall_seconds < min_seconds or not steady_totals.inter_token_count:
            return

        self.points.pop(load, None)  # so that the new point is last in the order
        self.points[load] = ThroughputPoint(
            scenario=load.scenario,
            users=load.user_count,
            tokens_per_s=steady_totals.tokens_per_s,
            tokens_per_s_per_user=steady_totals.tokens_per_s_per_user,
        )
        if load == self.expected_load:
            self.expected_load_point = self.points[load]
        if len(self.points) > MAX_POINTS:
            # The single-user point is never evicted: it is the baseline for the other points.
            baseline_load = LoadLevel(user_count=1)
            oldest_load = next(level for level in self.points if level != baseline_load)
            del self.points[oldest_load]
