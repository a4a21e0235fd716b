"""`--simulate`: step times, GPU counts, settings, and the warning about lag."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pytest import approx

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import GPU_CEILINGS, find_gpu
from batchscope.cost_model.interface import StepTimePrediction
from batchscope.cost_model.step_time import AnalyticalStepTimeModel
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.parsing import BUILT_IN_CONFIGS
from batchscope.model_config.workload import StepWorkload
from batchscope.protocol import EngineReport, StepRecord
from batchscope.settings import load_settings
from batchscope.simulator import model_runner
from batchscope.simulator.deployment import build_simulated_load_request
from batchscope.telemetry import simulation_lag
from batchscope.telemetry.accounting import IterationStats
from batchscope.telemetry.aggregator import StatsAggregator
from batchscope.telemetry.steady_state import LoadTracker
from batchscope.utils.errors import SetupError
from support.reports import compute_iteration_stats
from support.simulated_engine import SimulatedEngineHarness


def simulate_h100(**settings):
    return SimulatedEngineHarness(load_settings(simulate="H100-SXM", **settings))


@pytest.fixture
def sliding_window_model(tmp_path):
    config = BUILT_IN_CONFIGS["llama-3.1-8b"] | {"model_type": "mistral", "sliding_window": 256}
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(config))
    return str(config_path)


@pytest.mark.parametrize(
    ("model", "tp_size", "weight_format"),
    [("llama-3.1-70b", 4, "int4"), ("qwen3.5-35b-a3b", 1, "fp8"), ("sliding window", 1, "auto")],
)
def test_step_times_match_the_planner(sliding_window_model, model, tp_size, weight_format):
    if model == "sliding window":
        model = sliding_window_model
    harness = simulate_h100(model=model, tp=tp_size, weights=weight_format)
    harness.submit_request(prompt_tokens=1000, output_tokens=4)
    steps = harness.run_until_idle()

    model_config = find_model_config(model)
    sliding_window = model_config.sliding_window
    workloads = [StepWorkload(logit_row_count=1).add_prefill_chunk(0, 1000, sliding_window)]
    for num_computed_tokens in range(1000, 1003):
        workloads.append(StepWorkload.from_decode_batch(1, num_computed_tokens, sliding_window))
    assert [step.workload for step in steps] == workloads

    step_time_model = AnalyticalStepTimeModel.from_gpu(
        model_config, find_gpu("h100-sxm"), tp_size, weight_format
    )
    expected_seconds = [step_time_model.predict_seconds(workload) for workload in workloads]
    assert [step.seconds for step in steps] == approx(expected_seconds)


def test_breakdown_of_a_mixed_moe_step_adds_up():
    harness = simulate_h100(model="qwen3-30b-a3b")
    for user in range(16):
        harness.submit_request(prompt_tokens=300, output_tokens=20 + user, shared_prefix_tokens=256)
        harness.engine.step()
    mixed_steps = [step for step in harness.run_until_idle() if step.workload.kind == "mixed"]
    assert len(mixed_steps) > 8
    assert any(step.workload.shared_context_tokens for step in mixed_steps)
    for step in mixed_steps:
        assert sum(step.predicted) == approx(step.seconds)
        assert min(step.predicted) >= 0


def test_clock_backdates_a_late_launch_but_not_a_stall_or_a_new_prompt(monkeypatch):
    clock = model_runner.SimulatedDeviceClock()

    def get_start_time(now, not_before):
        monkeypatch.setattr(model_runner, "time", SimpleNamespace(monotonic=lambda: now))
        start_time, end_time = clock.schedule_step(step_seconds=0.01, not_before=not_before)
        assert end_time == approx(start_time + 0.01)
        return start_time

    assert get_start_time(now=5.0, not_before=5.0) == approx(5.0)
    assert get_start_time(now=5.012, not_before=0) == approx(5.01)
    assert get_start_time(now=5.03, not_before=5.029) == approx(5.029)
    assert get_start_time(now=9.0, not_before=0) == approx(9 - model_runner.MAX_LAUNCH_LAG_SECONDS)


@pytest.mark.parametrize(
    ("draft", "acceptance_rate"), [("lookup", 0.4), ("llama-3.2-1b", 0.8), ("lookup", 1)]
)
def test_draft_tokens_are_accepted_at_the_configured_rate(draft, acceptance_rate):
    harness = simulate_h100(draft=draft, acceptance=acceptance_rate)
    harness.submit_request(prompt_tokens=20, output_tokens=3000)
    steps = harness.run_until_idle()

    accepted_count = 0
    rejected_count = 0  # only a step's first rejection, since it discards the later draft tokens
    for stats in compute_iteration_stats(harness.reports, prompt_lengths=[20]):
        step = stats.report.step
        accepted_count += stats.num_accepted_tokens
        if step and stats.num_accepted_tokens < step.workload.draft_token_count:
            rejected_count += 1
    assert accepted_count / (accepted_count + rejected_count) == approx(acceptance_rate, abs=0.03)
    assert sum(len(report.outputs) for report in harness.reports) == 3000
    assert any(step.draft_passes for step in steps) == (draft != "lookup")
    assert harness.clock.busy_until == approx(sum(step.total_device_seconds for step in steps))


def test_min_gpu_count_is_used_or_suggested():
    model = "llama-3.1-70b"
    assert simulate_h100(model=model).engine_info.hardware.name == "simulated 2 x h100-sxm"
    assert simulate_h100(model=model, weights="int4").engine_info.gpu_count == 1
    with pytest.raises(SetupError, match=r"do not fit in 1 x h100-sxm.*--tp 2"):
        simulate_h100(model=model, tp=1)


def test_kv_outside_a_sliding_window_takes_memory(sliding_window_model):
    """`serve` frees no blocks behind the window, so this KV cache takes 131 GB."""
    harness = simulate_h100(model=sliding_window_model, kv_cache_tokens=10**6)
    assert harness.engine_info.gpu_count == 2


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"weights": "FP8"}, "--weights int8, or serve with --simulate"),
        ({"kv_format": "bfloat16"}, "--kv-format auto"),
        ({"tp": 2}, "Leave out --tp"),
        ({"draft": "lookup", "acceptance": 0.5}, "give --simulate"),
        ({"simulate": "l4", "acceptance": 0.5}, "Give --draft"),
        ({"simulate": "l4", "lora": "a/b"}, "Leave out --lora"),
        ({"simulate": "h1000"}, "Known: h100-sxm"),
    ],
)
def test_settings_that_require_or_exclude_simulation_are_rejected(settings, remedy):
    with pytest.raises(SetupError, match=remedy):
        build_simulated_load_request(load_settings(**settings))


def test_lag_monitor_warns_about_late_steps_and_late_tokens(caplog, monkeypatch):
    model_config = find_model_config("llama-3.1-8b")
    aggregator = StatsAggregator(
        StepCostCounter(model_config, ModelFormats.from_dtype("bfloat16")),
        GPU_CEILINGS["h100-sxm"],
        count_running_and_waiting=lambda: (1, 0),
    )
    monitor = simulation_lag.SimulationLagMonitor(aggregator, LoadTracker(aggregator))
    now = time.monotonic()

    async def record_steps(host_seconds):
        nonlocal now
        step = StepRecord(
            workload=StepWorkload.from_decode_batch(batch_size=1, num_computed_tokens=9),
            seconds=0.01,
            host_seconds=host_seconds,
            attention_seconds=None,
            predicted=StepTimePrediction(fixed=1, rows=1, kv=1, prompt=1),
            is_out_of_blocks=False,
        )
        for _ in range(250):
            now += step.seconds + host_seconds
            report = EngineReport(timestamp=now, step=step)
            aggregator.record_stats(IterationStats(report))
            monitor.record_report(report)
            for _ in range(3):  # the monitor reads the send time two loop iterations later
                await asyncio.sleep(0)

    def run_and_get_warning(host_seconds, send_delay_seconds):
        fake_time = SimpleNamespace(monotonic=lambda: now + send_delay_seconds)
        monkeypatch.setattr(simulation_lag, "time", fake_time)
        with ThreadPoolExecutor() as executor:  # Playwright may hold this thread's event loop
            executor.submit(asyncio.run, record_steps(host_seconds)).result()
        return monitor.warning

    assert not run_and_get_warning(host_seconds=0.0003, send_delay_seconds=0.005)
    assert not monitor.late_seconds

    warning = run_and_get_warning(host_seconds=0.002, send_delay_seconds=0.005)
    assert "steps take 20% longer" in warning
    assert monitor.lag_ratio == approx(0.2)

    warning = run_and_get_warning(host_seconds=0, send_delay_seconds=0.03)
    assert "tokens are sent 30 ms late" in warning

    assert not run_and_get_warning(host_seconds=0, send_delay_seconds=0.001)
    assert monitor.late_seconds > 4
    assert caplog.text.count("cannot keep up") == 1
