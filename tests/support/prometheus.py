"""Runs a real Prometheus with one of the project's configs, and loads the dashboard's queries."""

import contextlib
import json
import shutil
import subprocess

import requests

from support.servers import REPOSITORY_ROOT, find_free_port, require_executable

DASHBOARD_PATH = REPOSITORY_ROOT / "configs/grafana/dashboards/batchscope.json"
# A rate needs two samples, so a short interval lets a test finish sooner.
SHORT_SCRAPE_INTERVAL = {"scrape_interval: 2s": "scrape_interval: 1s"}


def load_dashboard_queries(instance=".*"):
    """Returns each query of the dashboard by "title: legend", with its variables substituted."""
    queries = {}
    for panel in json.loads(DASHBOARD_PATH.read_text())["panels"]:
        for target in panel.get("targets", []):
            expression = target["expr"].replace("$__rate_interval", "10s")
            name = f"{panel['title']}: {target['legendFormat']}"
            queries[name] = expression.replace("$instance", instance)
    return queries


@contextlib.contextmanager
def run_prometheus(directory, config_name, replacements):
    """Runs Prometheus in `directory`, after applying the text `replacements` to its config.

    Yields `run_query(expression, label=None)`, which returns the value of each series that is not
    NaN, or that series' `label`. The result is empty while Prometheus is starting.
    """
    shutil.copytree(REPOSITORY_ROOT / "configs/prometheus", directory, dirs_exist_ok=True)
    config_path = directory / config_name
    config_text = config_path.read_text()
    for old_text, new_text in (SHORT_SCRAPE_INTERVAL | replacements).items():
        assert old_text in config_text
        config_text = config_text.replace(old_text, new_text)
    config_path.write_text(config_text)
    address = f"127.0.0.1:{find_free_port()}"

    def run_query(expression, label=None):
        try:
            response = requests.get(
                f"http://{address}/api/v1/query", params={"query": expression}, timeout=30
            )
        except requests.ConnectionError:
            return []
        if response.status_code == 503:
            return []
        assert response.ok, response.text
        results = []
        for series in response.json()["data"]["result"]:
            _timestamp, value = series["value"]
            if value != "NaN":
                results.append(series["metric"][label] if label else float(value))
        return results

    command = [
        require_executable("prometheus"),
        f"--config.file={config_path}",
        f"--storage.tsdb.path={directory}/data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield run_query
        finally:
            process.kill()
