"""From engine reports to running totals and the live feed, on a fake clock."""

import asyncio
import random
import time
from unittest.mock import Mock

import pytest
from pytest import approx

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import GPU_CEILINGS
from batchscope.cost_model.roofline import Bottleneck
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepWorkload
from batchscope.protocol import EngineReport, StepRecord
from batchscope.telemetry.accounting import IterationStats
from batchscope.telemetry.aggregator import StatsAggregator
from batchscope.telemetry.live_feed import LiveFeed
from batchscope.telemetry.simulation_lag import SimulationLagMonitor
from batchscope.telemetry.steady_state import LoadLevel

COST_COUNTER = StepCostCounter(
    find_model_config("llama-3.1-8b"), ModelFormats.from_dtype("bfloat16")
)
USD_PER_HOUR = 3.6
HEARTBEAT_SECONDS = 0.25


def build_workload(decode_row_count, context_tokens=100, prefill_tokens=0):
    workload = StepWorkload.from_decode_batch(decode_row_count, context_tokens)
    return workload.add_prefill_chunk(0, prefill_tokens) if prefill_tokens else workload


SINGLE_DECODE = build_workload(1)


class FakeClock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class TelemetryHarness:
    """Feeds synthetic reports to an aggregator and a live feed, and advances the clock."""

    def __init__(self, clock, gpu="h100-sxm"):
        self.clock = clock
        self.aggregator = StatsAggregator(
            COST_COUNTER, GPU_CEILINGS[gpu], count_running_and_waiting=lambda: (0, 0)
        )
        self.live_feed = LiveFeed(self.aggregator, USD_PER_HOUR)
        self.load_tracker = self.live_feed.load_tracker
        self.open_sequence_ids = range(0)
        self.lag_monitor = None

    def send_report(self, delay_seconds, step=None, phase_changes=(), **stats_fields):
        self.clock.now += delay_seconds
        report = EngineReport(self.clock.now, step=step, phase_changes=list(phase_changes))
        stats = IterationStats(report, **stats_fields)
        self.aggregator.record_stats(stats)
        self.live_feed.record_stats(stats)
        if self.lag_monitor:
            self.lag_monitor.record_report(report)

    def run_steps(
        self,
        workload,
        step_count=100,
        step_seconds=0.01,
        idle_seconds=0.0,
        host_seconds=0.0,
        is_out_of_blocks=False,
        is_batch_full=False,
    ):
        step = StepRecord(
            workload=workload,
            seconds=step_seconds,
            host_seconds=host_seconds,
            attention_seconds=None,
            predicted=(0.004, 0.002, 0.002, 0.002 if workload.prefill_tokens else 0.0),
            is_out_of_blocks=is_out_of_blocks,
            is_batch_full=is_batch_full,
        )
        busy_seconds = step_seconds + host_seconds
        latencies = [busy_seconds] * workload.decode_row_count
        for _ in range(step_count):
            self.send_report(busy_seconds + idle_seconds, step, inter_token_latencies=latencies)

    def run_idle(self, seconds):
        for _ in range(round(seconds / HEARTBEAT_SECONDS)):
            self.send_report(HEARTBEAT_SECONDS)

    def replace_requests(self, request_count, is_prefilled=True):
        """Finishes the open requests, and opens `request_count` new ones."""
        for sequence_id in self.open_sequence_ids:
            self.live_feed.record_finish(sequence_id)
        first_id = self.open_sequence_ids.stop
        self.open_sequence_ids = range(first_id, first_id + request_count)
        for sequence_id in self.open_sequence_ids:
            self.live_feed.record_arrival(sequence_id)
        if is_prefilled:
            self.finish_prefill()

    def finish_prefill(self):
        phase_changes = [(sequence_id, "decode") for sequence_id in self.open_sequence_ids]
        self.send_report(0, phase_changes=phase_changes)

    @property
    def snapshot(self):
        return self.live_feed.build_snapshot()

    @property
    def throughput_by_load(self):
        return {
            point["scenario"] or point["users"]: round(point["tokens_per_s"])
            for point in self.load_tracker.points.values()
        }


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock()
    monkeypatch.setattr(time, "monotonic", fake_clock)
    return fake_clock


@pytest.fixture
def harness(clock):
    return TelemetryHarness(clock)


def test_cost_parts_sum_to_the_total_cost(harness):
    harness.run_steps(build_workload(10, prefill_tokens=10), step_count=200, idle_seconds=0.01)
    recent = harness.aggregator.get_recent_totals()
    assert (recent.tokens_per_s, recent.tokens_per_s_per_user) == approx((500, 100))
    cost_parts = list(recent.compute_usd_per_million(USD_PER_HOUR).values())
    assert cost_parts == approx([0.4, 0.6, 1.0])
    assert sum(cost_parts) == approx(1e6 * USD_PER_HOUR / (3600 * 500))


@pytest.mark.parametrize(
    ("workload", "step_options", "expected_bottleneck"),
    [
        (SINGLE_DECODE, {}, Bottleneck.WEIGHT_READS),
        (build_workload(64, context_tokens=4000), {}, Bottleneck.KV_READS),
        (build_workload(1000, context_tokens=10), {}, Bottleneck.COMPUTE),
        (StepWorkload().add_prefill_chunk(0, 2000), {}, Bottleneck.PREFILL),
        (build_workload(1, prefill_tokens=2000), {}, Bottleneck.PREFILL),
        # Only the prefill takes this step past the ridge, and decoding takes most of the time.
        (build_workload(200, context_tokens=10, prefill_tokens=200), {}, Bottleneck.WEIGHT_READS),
        (SINGLE_DECODE, {"is_out_of_blocks": True}, Bottleneck.KV_CAPACITY),
        (SINGLE_DECODE, {"is_batch_full": True}, Bottleneck.MAX_BATCH_SIZE),
        (SINGLE_DECODE, {"host_seconds": 0.02}, Bottleneck.HOST_OVERHEAD),
    ],
)
def test_headline_names_the_bottleneck(harness, workload, step_options, expected_bottleneck):
    harness.run_steps(workload, **step_options)
    assert harness.snapshot["limit"] is expected_bottleneck
    assert expected_bottleneck in harness.snapshot["headline"]


def test_full_batch_explanation_includes_the_longest_wait(harness):
    harness.replace_requests(16, is_prefilled=False)
    harness.run_steps(SINGLE_DECODE, step_count=300, is_batch_full=True)
    assert harness.snapshot["headline"] == "Limited by the batch cap."
    assert "3.0 s" in harness.snapshot["explanation"]


def test_step_faster_than_the_bandwidth_ceiling_raises_the_ceiling(clock):
    def get_hardware_after_steps(gpu):
        harness = TelemetryHarness(clock, gpu)
        harness.run_steps(build_workload(1, context_tokens=0))
        return harness.aggregator.hardware

    assert get_hardware_after_steps("l4").bandwidth == approx(15.01e9 / 0.01, rel=1e-3)
    assert get_hardware_after_steps("h100-sxm") == GPU_CEILINGS["h100-sxm"]


def test_idle_time_around_a_load_is_excluded_from_rates_and_cost(harness):
    def get_rates_and_cost():
        snapshot = harness.snapshot
        cost = sum(snapshot["usd_per_million"].values())
        return snapshot["tokens_per_s"], snapshot["tokens_per_s_per_user"], cost

    for step_count in (1, 300):
        harness.run_idle(5)
        harness.run_steps(SINGLE_DECODE, step_count)
        assert get_rates_and_cost() == approx((100, 100, 10))
        harness.run_idle(0.75)
        assert get_rates_and_cost() == approx((100, 100, 10))
        assert harness.snapshot["headline"] == "Idle."
        harness.run_idle(0.5)
        assert get_rates_and_cost() == (0, 0, 0)


def test_stall_zeroes_rates_only_while_it_lasts_and_slow_steps_are_not_stalls(harness, clock):
    harness.replace_requests(1)
    harness.run_steps(SINGLE_DECODE, step_count=500)
    clock.now += 10
    assert harness.snapshot["tokens_per_s"] == 0
    assert "silent for 10 s" in harness.snapshot["headline"]

    clock.now -= 10  # the stalled step advances the clock again
    harness.run_steps(SINGLE_DECODE, step_count=1, step_seconds=10)
    harness.run_steps(SINGLE_DECODE, step_count=60)
    assert harness.snapshot["tokens_per_s"] == approx(100)
    assert harness.throughput_by_load == {1: 100}

    harness.run_steps(SINGLE_DECODE, step_count=3, step_seconds=5)
    clock.now += 4.9
    assert harness.snapshot["tokens_per_s"] == approx(0.2)


def test_each_second_is_counted_once_when_step_timers_disagree_with_timestamps(harness, clock):
    rng = random.Random(0)
    start_time = clock.now
    for _ in range(500):
        step = StepRecord(
            workload=build_workload(rng.randint(1, 9), 50, prefill_tokens=rng.choice([0, 30])),
            seconds=rng.random(),
            host_seconds=rng.random(),
            attention_seconds=None,
            predicted=(1, 1, 1, 1),
            is_out_of_blocks=rng.random() < 0.2,
        )
        harness.send_report(rng.uniform(-0.2, 1), rng.choice([step, None]))
    harness.send_report(5)

    totals = harness.aggregator.totals
    assert totals.wall_seconds == approx(clock.now - start_time)
    busy_seconds = sum(totals.bottleneck_seconds[bottleneck] for bottleneck in Bottleneck)
    assert busy_seconds + totals.idle_seconds == approx(totals.wall_seconds)


def test_ttft_is_the_recent_median_or_else_the_latest_sample(harness):
    assert harness.snapshot["time_to_first_token"] is None
    harness.send_report(0, first_token_latencies=[9, 9, 9])
    harness.run_idle(3)
    harness.send_report(0, first_token_latencies=[0.1, 0.2, 0.6])
    assert harness.snapshot["time_to_first_token"] == {"ms": 200, "samples": 3, "age_seconds": 0}
    harness.run_idle(3)
    assert harness.snapshot["time_to_first_token"] == {"ms": 600, "samples": 0, "age_seconds": 3}


def test_only_loads_that_reach_steady_state_keep_a_point(harness):
    for user_count, step_count in ((1, 401), (30, 150), (64, 410)):
        harness.replace_requests(user_count)
        harness.run_steps(build_workload(user_count), step_count)
    harness.replace_requests(0)
    harness.run_idle(3)
    assert harness.throughput_by_load == {1: 100, 64: 6400}


@pytest.mark.parametrize("scenario", ["", "Long context"])
def test_load_has_no_point_until_its_prefill_ends(harness, scenario):
    harness.load_tracker.set_expected_load(LoadLevel(scenario, user_count=8))
    harness.replace_requests(8, is_prefilled=False)
    mixed_workload = build_workload(1, context_tokens=2000, prefill_tokens=99)
    harness.run_steps(mixed_workload, step_count=300, step_seconds=0.1)
    assert harness.throughput_by_load == {}

    harness.finish_prefill()
    harness.run_steps(build_workload(8, context_tokens=2000), step_count=250, step_seconds=0.04)
    assert harness.throughput_by_load == {scenario or 8: 200}


def test_scenario_point_is_unchanged_by_paused_work_and_other_clients(harness):
    harness.load_tracker.set_expected_load(LoadLevel("Alone", user_count=1))
    harness.replace_requests(1)
    harness.run_steps(SINGLE_DECODE, step_count=1000)
    with harness.load_tracker.pause_measurement():
        harness.run_steps(SINGLE_DECODE, step_seconds=0.1)
    harness.run_steps(SINGLE_DECODE, step_count=200)
    assert harness.throughput_by_load == {"Alone": 100}

    harness.replace_requests(5)
    harness.run_steps(build_workload(5), step_count=400)
    assert harness.throughput_by_load == {"Alone": 100, 5: 500}


@pytest.mark.parametrize("step_count", range(500, 600, 25))
def test_simulation_lag_does_not_change_a_point(harness, monkeypatch, step_count):
    monkeypatch.setattr(asyncio, "get_running_loop", Mock)  # no tokens are sent
    harness.lag_monitor = SimulationLagMonitor(harness.aggregator, harness.load_tracker)
    harness.replace_requests(1)
    harness.run_steps(SINGLE_DECODE, step_count)
    assert harness.throughput_by_load == {1: 100}

    harness.run_steps(SINGLE_DECODE, host_seconds=0.09)
    assert harness.throughput_by_load == {1: 100}
    assert harness.lag_monitor.warning
