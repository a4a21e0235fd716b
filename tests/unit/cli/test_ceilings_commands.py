"""`plan` without a workload, and `inspect` without weights."""

import json

import pytest

from batchscope.utils.errors import SetupError
from support.in_process_cli import invoke_cli, invoke_cli_json

MISTRAL_CONFIG = {
    "model_type": "mistral",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}
FULL_ATTENTION_CONFIG = MISTRAL_CONFIG | {"sliding_window": None}


@pytest.fixture
def write_config(tmp_path):
    """A function that overwrites one config.json, and returns its path."""

    def write_config_file(config):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config))
        return path

    return write_config_file


def test_plan_accounts_for_a_sliding_window(write_config):
    windowed = invoke_cli_json("plan", write_config(MISTRAL_CONFIG), "--context", 32000)
    full = invoke_cli_json("plan", write_config(FULL_ATTENTION_CONFIG), "--context", 4095)
    assert (windowed["rows"], windowed["most_users"]) == (full["rows"], full["most_users"])
    assert windowed["serve_refuses"] is None
    for command in ("plan", "inspect"):
        output = invoke_cli(command, write_config(MISTRAL_CONFIG))
        assert "32 of 32 layers have a sliding window" in output


def test_plan_applies_the_context_limit_of_yarn_scaling(write_config):
    path = write_config(FULL_ATTENTION_CONFIG | {"rope_scaling": {"type": "yarn", "factor": 4.0}})
    assert "needs --max-context" in invoke_cli("plan", path, "--context", 131072)
    with pytest.raises(SetupError, match="context is 131072"):
        invoke_cli("plan", path, "--context", 131073)


def test_plan_reports_configs_that_serve_rejects(write_config):
    dynamic_rope = FULL_ATTENTION_CONFIG | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    output = invoke_cli("plan", write_config(dynamic_rope))
    assert "refuses this model as it is. RoPE of type 'dynamic'" in output

    nested_config = {"model_type": "mistral3", "text_config": MISTRAL_CONFIG}
    plan = invoke_cli_json("plan", write_config(nested_config))
    assert "nests its language model under text_config" in plan["serve_refuses"]
    assert plan["rows"] == invoke_cli_json("plan", write_config(MISTRAL_CONFIG))["rows"]


def test_plan_uses_the_flops_of_the_dtype_and_the_memory_of_the_gpu():
    def get_flops(*flags):
        return invoke_cli_json("plan", "llama-3.2-1b", *flags)["hardware"]["flops"]

    assert get_flops("--dtype", "float32") == 67e12
    assert get_flops("--dtype", "float32", "--tflops", 500) == 500e12
    assert get_flops("--dtype", "float16", "--gpu", "t4") == 65e12
    assert "85.9 GB (80.0 GiB)" in invoke_cli("plan", "llama-3.2-1b")


def test_plan_lists_each_deployment_once_under_its_gpu_name():
    flags = "--gpu h200,l4 --weights auto,bfloat16 --tflops 9 --gbps 99 --memory-gb 30 --users 1"
    rows = invoke_cli_json("plan", "llama-3.1-8b", *flags.split())["rows"]
    assert [row["gpu"] for row in rows] == ["h200 (changed)", "l4 (changed)"]


def test_inspect_prints_parameter_counts_and_arithmetic_intensity():
    output = invoke_cli("inspect", "llama-3.1-8b")
    for expected in ("176,160,768", "81%", "131,072", "441.1", "326"):
        assert expected in output


def test_inspect_ignores_a_duplicate_row_count():
    with_duplicate = invoke_cli("inspect", "llama-3.1-8b", "--rows", "8,8,64")
    without_duplicate = invoke_cli("inspect", "llama-3.1-8b", "--rows", "8,64")
    assert with_duplicate == without_duplicate != ""
