"""Prometheus, the Grafana dashboard and docker-compose.yml, tested without Docker."""

import json
import re
import subprocess
import sys
import time

import pytest
import yaml

from support.prometheus import DASHBOARD_PATH, load_dashboard_queries, run_prometheus
from support.servers import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    ServerProcess,
    require_executable,
    wait_until,
)


def run_command(*command):
    """Asserts that `command` succeeds, and returns its standard output."""
    result = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_committed_dashboard_matches_its_generator():
    generated_json = run_command(sys.executable, "configs/grafana/dashboard.py")
    assert json.loads(generated_json) == json.loads(DASHBOARD_PATH.read_text())


def test_promtool_accepts_the_configs_and_the_alerts_fire():
    promtool = require_executable("promtool")
    config_directory = REPOSITORY_ROOT / "configs/prometheus"
    for config_name in ("prometheus.yml", "ray.yml"):
        output = run_command(promtool, "check", "config", config_directory / config_name)
        assert "5 rules found" in output
    assert "SUCCESS" in run_command(promtool, "test", "rules", config_directory / "alerts_test.yml")


def test_every_panel_has_data_and_a_lagging_simulation_is_labeled(tiny, tmp_path):
    (tmp_path / "api-key").write_text("s3cret\n")
    with (
        ServerProcess(tiny, "--draft", "lookup", api_key="s3cret") as real_server,
        ServerProcess("llama-3.1-8b", "--simulate", "l4") as simulated_server,
    ):
        real_target = real_server.url.removeprefix("http://")
        simulated_target = simulated_server.url.removeprefix("http://")
        replacements = {
            '["batchscope:8000"]': json.dumps([real_target, simulated_target]),
            "# authorization": "authorization",
        }
        with run_prometheus(tmp_path, "prometheus.yml", replacements) as run_query:
            pending_queries = load_dashboard_queries(instance=real_target)
            assert len(pending_queries) > 30

            def has_data_in_every_panel():
                real_server.get_completion(prompt="Hello", max_tokens=50, n=4, ignore_eos=True)
                # The output repeats the prompt, so the n-gram proposer's draft tokens are accepted.
                real_server.get_completion(prompt=[7] * 40, max_tokens=50, logit_bias={7: 100})
                time.sleep(0.5)  # a result changes only with a scrape
                for name, expression in list(pending_queries.items()):
                    if run_query(expression):
                        del pending_queries[name]
                return not pending_queries

            wait_until(has_data_in_every_panel, timeout_seconds=90)
            alert_rules = (tmp_path / "alerts.yml").read_text()
            for selector in re.findall(r"batchscope_\w+(?:{.*})?", alert_rules):
                assert run_query(selector)

            deployment_query = next(iter(load_dashboard_queries().values()))

            def is_lag_reported_after_stall():
                engine_process = simulated_server.engine_process
                engine_process.suspend()
                time.sleep(0.5)
                engine_process.resume()
                time.sleep(0.1)
                devices = run_query(deployment_query, label="device")
                return any(device.startswith("simulated l4 (too slow") for device in devices)

            wait_until(lambda: "simulated l4" in run_query(deployment_query, label="device"))
            with simulated_server.open_socket(prompt="a", max_tokens=4000, ignore_eos=True):
                wait_until(is_lag_reported_after_stall)
            assert len(run_query(deployment_query)) == 2


@pytest.mark.parametrize(
    ("extra_flags", "expected_device"), [([], "cpu"), (["-f", "configs/compose.cuda.yml"], "cuda")]
)
def test_docker_compose_accepts_the_files(extra_flags, expected_device):
    docker_compose = require_executable("docker-compose")
    output = run_command(docker_compose, "-f", "docker-compose.yml", *extra_flags, "config")
    environment = yaml.safe_load(output)["services"]["batchscope"]["environment"]
    assert environment["BATCHSCOPE_DEVICE"] == expected_device


def test_each_compose_service_command_parses():
    services = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]

    _program, command, *flags = services["batchscope"]["command"]
    flags[flags.index("0.0.0.0")] = "127.0.0.1"
    empty_variables = dict.fromkeys(services["batchscope"]["environment"], "")
    with ServerProcess(
        "llama-3.1-8b", *flags, "--simulate", "l4", command=command, env=empty_variables
    ) as server:
        assert server.get("/v1/models").ok

    _program, *locust_flags = services["locust"]["command"]
    assert "StreamingUser" in run_command(BIN_DIRECTORY / "locust", *locust_flags, "--list")

    result = subprocess.run(
        [require_executable("prometheus"), "--help"], capture_output=True, text=True
    )
    for flag in services["prometheus"]["command"]:
        flag_name = flag.split("=")[0]
        assert f"{flag_name}=" in result.stdout + result.stderr
