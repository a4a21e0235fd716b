"""The `batchscope` executable: its output streams, exit status and imports."""

import json
import subprocess
import sys

import pytest

from support.servers import run_cli


def run_with_import_log(command_line):
    """Return the standard output of the command, and the names of the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "batchscope", *command_line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    module_names = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    return result.stdout, module_names


def test_plan_prints_json_and_ignores_the_case_of_names():
    result = run_cli(
        "plan", "Llama-3.1-8B", "--gpu", "H100-SXM", "--users", "1,64", "--context", 8192, "--json"
    )
    plan = json.loads(result.stdout)
    assert round(plan["ridge_point"]) == 295
    rows = [(row["users"], row["fits"], row["bound"]) for row in plan["rows"]]
    assert rows == [(1, True, "memory"), (64, False, "memory")]


def test_plan_ceilings_import_no_slow_library():
    output, module_names = run_with_import_log("plan llama-3.1-8b --tpot-ms 10")
    assert "ceiling" in output and "latency target stops the next" in output
    assert "typer" in module_names
    assert not module_names & {"torch", "numpy", "transformers", "fastapi"}


def test_plan_simulation_does_not_import_torch():
    _, module_names = run_with_import_log("plan llama-3.1-8b --rates 1 --tp 1 --output-tokens 4")
    assert "batchscope.scheduler.scheduler" in module_names
    assert not module_names & {"torch", "transformers", "fastapi", "plotly"}


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("plan llama-9", "llama-3.1-8b, llama-3.2-1b, qwen2.5-1.5b, smollm2-135m"),
        ("plan llama-3.1-8b --gpu h900", "h100-sxm, h100-pcie"),
        ("plan llama-3.2-1b --gpu t4 --dtype bfloat16", "--dtype float16"),
        ("plan llama-3.1-8b --users 1,x", "positive numbers"),
        ("plan llama-3.1-8b --gbps nan", "above 0"),
        ("plan llama-3.1-8b --usd-per-hour nan", "--usd-per-hour"),
    ],
)
def test_invalid_arguments_fail_with_a_message_and_no_traceback(command_line, expected_message):
    result = run_cli(*command_line.split())
    assert result.returncode != 0
    assert expected_message in result.stderr and "Traceback" not in result.stderr
