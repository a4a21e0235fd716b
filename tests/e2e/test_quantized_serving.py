"""The --weights and --kv-format settings, through `serve` and `inspect`."""

import json

import pytest

from batchscope.cost_model.counting import StepCostCounter
from batchscope.model.loading.source import find_model_config
from support.servers import ServerProcess, run_cli


def test_server_reports_its_formats_and_keeps_them_across_an_engine_restart(tiny):
    model_config = find_model_config(str(tiny))
    formats = model_config.resolve_formats("cpu", "bfloat16", "int4", "int8")
    cost_counter = StepCostCounter(model_config, formats)
    step_cost = cost_counter.compute_decode_cost(batch_size=1, num_computed_tokens=0).total
    request = {"prompt": [5, 6, 7], "max_tokens": 4, "seed": 1, "logprobs": 1, "ignore_eos": True}
    with ServerProcess(
        tiny, "--device", "cpu", "--weights", "INT4", env={"BATCHSCOPE_KV_FORMAT": "int8"}
    ) as server:
        choices_before_restart = server.get_completion(**request)["choices"]
        assert server.get_metric("step_bytes_total", part="weights") == 4 * step_cost.weight_bytes
        assert server.get("/live").json()["server"]["formats"] == "int4 weights, int8 KV"
        assert "Quantizing to int4: 100%" in server.log
        server.engine_process.kill()
        assert server.get_completion(**request)["choices"] == choices_before_restart


def test_inspect_counts_scales_and_keeps_the_lm_head_in_8_bits():
    result = run_cli(
        "inspect", "llama-3.1-8b", "--weights", "int4", "--kv-format", "int8", "--json"
    )
    report = json.loads(result.stdout)
    assert report["kv_bytes_per_token"] == 32 * 8 * 2 * (128 + 2)
    expected_weight_bytes = 6.979e9 * 4.5 / 8 + 1.0507e9 * 8.25 / 8
    assert report["weight_bytes"] == pytest.approx(expected_weight_bytes, rel=2e-3)
    first_matrix, *_, lm_head = report["matrices"]
    assert first_matrix["flops_per_byte"]["1"] == pytest.approx(16 / 4.5, rel=0.01)
    assert lm_head["flops_per_byte"]["1"] == pytest.approx(16 / 8.25, rel=0.01)
