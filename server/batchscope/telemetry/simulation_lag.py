"""Detects when this machine is too slow to simulate a GPU in real time."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batchscope.protocol import EngineReport
from batchscope.telemetry.aggregator import StatsAggregator
from batchscope.telemetry.steady_state import LoadTracker
from batchscope.telemetry.totals import divide_or_zero

log = logging.getLogger(__name__)

MAX_LAG_RATIO = 0.05
# The allowed delay from the end of a step until its tokens are sent is the longer of these two.
MAX_SEND_DELAY_STEPS = 2
MAX_SEND_DELAY_SECONDS = 0.005
PERIOD_SECONDS = 1.0
LOG_INTERVAL_SECONDS = 60
LAG_WARNING_TEMPLATE = (
    "This machine cannot keep up with the simulated GPU: {}, so these figures are too slow. "
    "Use fewer users, a larger model or a slower GPU."
)


class SimulationLagMonitor(Collector):
    """Checks each period for lag in the engine process (steps start late) and in the HTTP process
    (tokens are sent late).

    Only periods without lag contribute to the throughput curves, which would otherwise describe
    this machine and not the simulated GPU.
    """

    def __init__(self, aggregator: StatsAggregator, load_tracker: LoadTracker) -> None:
        self.load_tracker = load_tracker
        load_tracker.valid_until_wall_seconds = 0.0
        self.totals = aggregator.totals
        self.period_start_totals = aggregator.totals.copy()
        self.total_send_delay_seconds = 0.0  # in the current period
        self.lag_ratio = 0.0
        self.late_seconds = 0.0
        self.warning = ""  # empty if the last period had no lag
        self.logged_at = -math.inf

    def record_report(self, report: EngineReport) -> None:
        """Must be called after the aggregator has recorded `report`."""
        if report.step:
            # Responses write this step's tokens in the event loop's next iteration, so the delay is
            # measured in the iteration after that.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._record_send_delay, report.timestamp)
        if self.totals.wall_seconds - self.period_start_totals.wall_seconds >= PERIOD_SECONDS:
            self._evaluate_period(report.timestamp)
        if self.warning:
            self.load_tracker.restart_measurement()
        else:
            self.load_tracker.valid_until_wall_seconds = self.period_start_totals.wall_seconds

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "batchscope_simulation_lag_ratio",
            "Excess of the last second's step time over the simulated step time, as a fraction.",
            self.lag_ratio,
        )
        yield CounterMetricFamily(
            "batchscope_simulation_late_seconds",
            "Time in which this machine did not keep up with the simulated GPU.",
            self.late_seconds,
        )

    def _record_send_delay(self, step_end_time: float) -> None:
        self.total_send_delay_seconds += time.monotonic() - step_end_time

    def _evaluate_period(self, now: float) -> None:
        """Sets `lag_ratio` and `warning` for the period that has ended, and starts the next."""
        period = self.totals.subtract(self.period_start_totals)
        send_delay_seconds = period.average_per_step(self.total_send_delay_seconds)
        self.period_start_totals = self.totals.copy()
        self.total_send_delay_seconds = 0.0

        busy_seconds = period.wall_seconds - period.idle_seconds
        lag_seconds = max(0.0, busy_seconds - period.step_seconds)
        self.lag_ratio = divide_or_zero(lag_seconds, period.step_seconds)
        max_lag_seconds = MAX_LAG_RATIO * max(period.step_seconds, PERIOD_SECONDS / 2)
        mean_step_seconds = period.average_per_step(period.step_seconds)
        max_delay_seconds = max(MAX_SEND_DELAY_STEPS * mean_step_seconds, MAX_SEND_DELAY_SECONDS)
        if lag_seconds > max_lag_seconds:
            symptom = f"steps take {self.lag_ratio:.0%} longer than they should"
        elif send_delay_seconds > max_delay_seconds:
            symptom = f"tokens are sent {1e3 * send_delay_seconds:,.0f} ms late"
        else:
            self.warning = ""
            return

        self.warning = LAG_WARNING_TEMPLATE.format(symptom)
        self.late_seconds += busy_seconds
        if now - self.logged_at >= LOG_INTERVAL_SECONDS:
            self.logged_at = now
            log.warning("%s", self.warning)
