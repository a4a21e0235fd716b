"""Server processes with `--simulate`."""

import json
import time
from pathlib import Path

import psutil
import pytest
from pytest import approx

from batchscope.cost_model.hardware import find_gpu
from batchscope.model_config.parsing import BUILT_IN_CONFIGS
from batchscope.settings import load_settings
from batchscope.simulator.model_runner import DEFAULT_OUTPUT_TOKENS
from support.servers import ServerProcess, iter_sse_events, join_chunk_text, run_cli, wait_until
from support.simulated_engine import SimulatedEngineHarness

H100 = find_gpu("h100-sxm")


@pytest.fixture(scope="module")
def server():
    flags = ["--simulate", "h100-sxm", "--tp", 2, "--weights", "fp8"]
    with ServerProcess("qwen3-30b-a3b", *flags) as server:
        yield server
    assert "Traceback" not in server.log


def test_output_is_labelled_simulated_and_no_process_loads_torch(server):
    [model_card] = server.get("/v1/models").json()["data"]
    assert model_card["id"] == "qwen3-30b-a3b (simulated 2 x h100-sxm)"
    assert model_card["simulated"]
    assert server.get_completion(prompt="Hi")["model"] == model_card["id"]
    assert model_card["id"] in server.log
    assert server.get_metric("info", device="simulated 2 x h100-sxm", weights="fp8") == 1
    assert "measured" not in (server.log + server.get("/metrics").text).lower()
    for process in (psutil.Process(server.process.pid), server.engine_process):
        file_names = [Path(mapping.path).name for mapping in process.memory_maps()]
        assert not [name for name in file_names if "torch" in name]
    assert server.post("/demo", {"levers": {"weights": "int4"}}).status_code == 404


def test_eos_stop_strings_and_prefix_caching_work_as_on_a_real_model(server):
    def count_cached_tokens(content):
        messages = [{"role": "user", "content": content}]
        usage = server.get_completion(messages=messages, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    content = "Tell me of the sea and of ships. " * 20
    choice = server.get_first_choice(messages=[{"role": "user", "content": content}])
    assert choice["message"]["content"] == " simulated" * DEFAULT_OUTPUT_TOKENS
    assert choice["finish_reason"] == "stop"
    chunks = server.stream_completion(prompt=[5, 6], max_tokens=3, echo=True)
    assert join_chunk_text(chunks).startswith("<5><6> sim")
    assert server.get_first_choice(prompt="a", stop="ed s")["text"] == " simulat"
    assert count_cached_tokens(content) == 160
    assert count_cached_tokens(content.replace("sea", "sky")) == 0


def test_requests_that_need_logits_are_rejected(server):
    for response in (
        server.post_completion(prompt="a", logprobs=0),
        server.post("/playground/odds", {"prompt": "a"}),
    ):
        assert response.status_code == 400
        assert "no probabilities" in response.text

    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"function": {"name": "f", "strict": True}}],
    }
    assert server.get_first_choice(**body, max_tokens=1)["message"]["content"] == " simulated"
    for field, value in (("response_format", {"type": "json_object"}), ("tool_choice", "required")):
        assert server.post_completion(**body, **{field: value}).json()["error"]["param"] == field


def test_counters_ceilings_and_price_cover_all_gpus(server):
    def read_counters():
        server.wait_until_idle()
        return {
            "flops": server.get_metric("step_flops_total"),
            "bandwidth_seconds": server.get_metric("step_bandwidth_seconds_total"),
            "total_bytes": server.get_metric("step_bytes_total"),
            "weight_bytes": server.get_metric("step_bytes_total", part="weights"),
        }

    initial_counters = read_counters()
    server.get_completion(prompt=[9], max_tokens=1)
    increase = {name: value - initial_counters[name] for name, value in read_counters().items()}
    # One token uses 3.04 billion weights, not counting the embedding. Each takes one byte, except
    # for the 0.31 billion of the LM head, which take two.
    assert increase["flops"] == approx(2 * 3.04e9, rel=0.01)
    assert increase["weight_bytes"] == approx(3.04e9 + 0.31e9, rel=0.02)
    assert increase["bandwidth_seconds"] == approx(increase["total_bytes"] / (2 * H100.bandwidth))
    assert server.get_metric("ridge_point") == approx(H100.flops_by_dtype["fp8"] / H100.bandwidth)
    assert server.get_metric("usd_per_hour") == 2 * H100.usd_per_hour


def test_stall_is_reported_and_a_stream_survives_an_engine_crash(server):
    initial_late_seconds = server.get_metric("simulation_late_seconds_total")
    chunks = server.stream_completion(prompt="a", max_tokens=300, ignore_eos=True)
    first_chunk = next(chunks)
    engine_process = server.engine_process
    engine_process.suspend()
    time.sleep(1)
    engine_process.resume()
    wait_until(lambda: server.get_metric("simulation_late_seconds_total") > initial_late_seconds)
    assert "cannot keep up" in server.log

    engine_process.kill()
    assert join_chunk_text([first_chunk, *chunks]) == " simulated" * 300


def test_every_sweep_output_is_labelled_simulated(server, tmp_path):
    flags = ["--users", 2, "--seconds", 0.5, "--output-tokens", 8, "--model", "x", "--label", "y"]
    result = run_cli("sweep", "--url", server.url, *flags, "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert "figures are simulated" in result.stdout
    assert "measured" not in result.stdout + result.stderr
    assert json.loads((tmp_path / "run.json").read_text())["simulated"] is True
    assert "y (simulated)" in (tmp_path / "run.csv").read_text()
    assert "figures are simulated" in (tmp_path / "run.html").read_text()


def test_plan_and_simulate_choose_the_same_gpu_count(tmp_path):
    """This model's heads divide over 3 GPUs, but not over 2 or 4."""
    heads = {"num_attention_heads": 45, "num_key_value_heads": 3, "head_dim": 128}
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(BUILT_IN_CONFIGS["llama-3.1-70b"] | heads))
    plan = json.loads(run_cli("plan", config_path, "--json").stdout)
    harness = SimulatedEngineHarness(load_settings(simulate="h100-sxm", model=str(config_path)))
    assert harness.engine_info.gpu_count == plan["gpus_to_fit"] == 3


def test_scheduler_is_fair_between_http_requests():
    large_body = {"prompt": [5], "n": 128, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with ServerProcess("llama-3.1-8b", "--simulate", "h100-sxm", "--max-batch-size", 4) as server:
        with server.post_completion(**large_body) as large_response:
            chunks = iter_sse_events(large_response)
            next(chunks)
            wait_until(lambda: server.get_metric("num_requests_running") == 4)
            choice = server.get_first_choice(prompt=[6], max_tokens=1, ignore_eos=True)
            assert choice["finish_reason"]
            assert server.get_metric("num_preemptions_total") >= 1
            assert server.get_metric("num_requests_waiting") > 64
        server.wait_until_idle()
