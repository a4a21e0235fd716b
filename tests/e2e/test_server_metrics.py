"""`/metrics` and `/live` of a real server process."""

import re
import subprocess

import pytest

from batchscope.cost_model.counting import StepCostCounter
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepWorkload
from support.servers import iter_sse_events, join_chunk_text, require_executable, wait_until


@pytest.fixture
def server(smol):
    """The session's server, once the requests of earlier tests have ended."""
    smol.wait_until_idle()
    return smol


def test_playground_does_not_count_as_load(server):
    def get_load_metrics():
        lines = server.get("/metrics").text.splitlines()
        counters = [
            line for line in lines if re.match(r"\w+_(total|count)\b", line) and "idle" not in line
        ]
        snapshot = server.get("/live").json()
        return counters, snapshot["curves"], snapshot["tokens_per_s"]

    wait_until(lambda: not server.get_metric("tokens_per_second"))
    initial_metrics = get_load_metrics()
    request = {"prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0}
    assert server.post("/playground/odds", request).ok
    chunks = list(iter_sse_events(server.post("/playground/generate", request, stream=True)))
    assert server.post("/playground/generate", {"prompt": ""}).status_code == 400
    assert get_load_metrics() == initial_metrics
    assert join_chunk_text(chunks) == server.get_first_choice(**request, max_tokens=96)["text"]


def test_rates_are_zero_while_the_engine_is_suspended(server):
    rate_names = ("tokens_per_second", "user_tokens_per_second")
    restart_count = server.get_metric("engine_restarts_total")
    engine_process = server.engine_process
    with server.open_socket(prompt="Hi", max_tokens=8000, ignore_eos=True):
        wait_until(lambda: all(map(server.get_metric, rate_names)))
        engine_process.suspend()
        try:
            wait_until(lambda: not any(map(server.get_metric, rate_names)))
            snapshot = server.get("/live").json()
        finally:
            engine_process.resume()
        assert snapshot["tokens_per_s"] == 0
        assert "silent" in snapshot["headline"]
        wait_until(lambda: all(map(server.get_metric, rate_names)))
    assert server.get_metric("engine_restarts_total") == restart_count


def test_counters_match_the_cost_model_exactly(server):
    def get_counters():
        server.wait_until_idle()
        return {
            "prompt_tokens": server.get_metric("prompt_tokens_total"),
            "generated_tokens": server.get_metric("generation_tokens_total"),
            "flops": server.get_metric("step_flops_total"),
            "step_tokens": server.get_metric("step_tokens_sum"),
            "kv_bytes": server.get_metric("step_bytes_total", part="kv"),
            "decode_steps": server.get_metric("step_seconds_count", kind="decode"),
        }

    initial_counters = get_counters()
    server.get_completion(prompt=[3000] * 20, max_tokens=5, ignore_eos=True)
    increments = {name: value - initial_counters[name] for name, value in get_counters().items()}

    cost_counter = StepCostCounter(
        find_model_config("smollm2-135m"), ModelFormats.from_dtype("bfloat16")
    )
    workloads = [StepWorkload(logit_row_count=1).add_prefill_chunk(0, 20)]
    workloads += [StepWorkload.from_decode_batch(1, context) for context in range(20, 24)]
    costs = [cost_counter(workload).total for workload in workloads]
    assert increments == {
        "prompt_tokens": 20,
        "generated_tokens": 5,
        "flops": sum(cost.flops for cost in costs),
        "step_tokens": 24,
        "kv_bytes": sum(cost.kv_bytes for cost in costs),
        "decode_steps": 4,
    }


def test_gauges_rise_under_load_and_return_to_zero(server):
    gauge_names = (
        "tokens_per_second user_tokens_per_second arithmetic_intensity mbu_ratio mfu_ratio "
        "floor_per_step_seconds host_per_step_seconds usd_per_million_tokens "
        "prediction_error_ratio kv_cache_usage_ratio num_requests_running"
    ).split()
    with server.open_socket(prompt="A secret", max_tokens=8000, ignore_eos=True):
        wait_until(lambda: all(map(server.get_metric, gauge_names)))
        assert "secret" not in server.get("/live").text + server.get("/metrics").text + server.log
    wait_until(lambda: not any(map(server.get_metric, gauge_names)))
    assert server.get("/live").json()["limit"] is None
    assert server.get_metric("ridge_point") > 1
    idle_cost_usd = server.get_metric("cost_usd_total", part="idle")
    wait_until(lambda: server.get_metric("cost_usd_total", part="idle") > idle_cost_usd)


def test_promtool_accepts_the_metrics(server):
    metrics_text = server.get("/metrics").text
    assert 'le="0.0002"' in metrics_text
    assert 'le="300.0"' in metrics_text
    result = subprocess.run(
        [require_executable("promtool"), "check", "metrics"],
        input=metrics_text,
        text=True,
        capture_output=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_prompt_scoring_counts_no_generated_tokens(server):
    initial_generated_tokens = server.get_metric("generation_tokens_total")
    initial_prompt_tokens = server.get_metric("prompt_tokens_total")
    completion = server.get_completion(prompt=[[1, 2, 3]] * 4, echo=True, logprobs=0, max_tokens=0)
    assert completion["usage"]["completion_tokens"] == 0
    assert server.get_metric("generation_tokens_total") == initial_generated_tokens
    assert server.get_metric("prompt_tokens_total") == initial_prompt_tokens + 12


def test_queue_is_counted_while_the_engine_is_suspended(server):
    restart_count = server.get_metric("engine_restarts_total")
    engine_process = server.engine_process
    engine_process.suspend()
    try:
        with server.open_socket(prompt=[1], n=3):
            wait_until(lambda: server.get_metric("num_requests_waiting") == 3, timeout_seconds=15)
            snapshot = server.get("/live").json()
            assert (snapshot["running"], snapshot["waiting"]) == (0, 3)
            assert server.get_metric("engine_restarts_total") == restart_count
    finally:
        engine_process.resume()
