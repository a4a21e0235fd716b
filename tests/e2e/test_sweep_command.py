"""`batchscope sweep` and `batchscope report`: their output files, and the report in a browser."""

import csv
import json
import signal
import subprocess
import sys

import pytest

from batchscope_client import ClientError
from batchscope_loadtest.report.sweep_report import write_report
from batchscope_loadtest.sweep.results import load_sweep_run
from support.mock_server import MockServer
from support.servers import BATCHSCOPE_SCRIPT, ServerProcess, run_cli, wait_until
from support.sweeps import (
    SWEEP_FORMAT_1_PATH,
    SWEEP_FORMAT_2_PATH,
    make_mooncake_trace,
    run_mock_sweep,
)


@pytest.fixture
def authenticated_server(tiny):
    """The vocabulary is too small for random token ids, so the sweep must fall back to words."""
    with ServerProcess(tiny, api_key="s3cret") as server:
        yield server


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def test_a_sweep_saves_json_csv_and_a_report_with_escaped_text(
    authenticated_server, tmp_path, page
):
    label = "=1+1</script><a href='x'><img src=x onerror=alert(1)>"
    flags = ("--url", authenticated_server.url, "--api-key", "s3cret", "--seconds", 0.5, "--json")
    flags += ("--prompt-tokens", "8-16", "--output-tokens", 8)
    result = run_cli("sweep", *flags, "--users", "1,4", "--label", label, "--out", tmp_path / "a")
    run = json.loads(result.stdout)
    assert run == json.loads((tmp_path / "a.json").read_text())
    assert "s3cret" not in result.stdout
    assert [(row["users"], row["errors"]) for row in run["rows"]] == [(1, 0), (4, 0)]
    assert all(row["tokens_per_s"] > 0 and row["server"]["step_ms"] > 0 for row in run["rows"])
    with (tmp_path / "a.csv").open() as file:
        csv_rows = [(row["label"], row["users"]) for row in csv.DictReader(file)]
    assert csv_rows == [(f"'{label}", "1"), (f"'{label}", "4")]

    result = run_cli("sweep", *flags, "--rates", 40, "--out", tmp_path / "b")
    [row] = json.loads(result.stdout)["rows"]
    assert row["rate"] == 40 and row["requests"] and not row["errors"]

    report_path = tmp_path / "both.html"
    result = run_cli("report", tmp_path / "a.json", SWEEP_FORMAT_1_PATH, "--out", report_path)
    assert result.returncode == 0
    fetched_urls = []
    page.on("request", lambda request: fetched_urls.append(request.url))
    page.goto(report_path.as_uri())
    page.wait_for_function("document.querySelectorAll('.legend').length == 7")
    assert page.locator(".legendtext").first.text_content() == label
    assert page.locator("img, svg a").count() == 0
    assert len(fetched_urls) == 1


def test_a_report_distinguishes_runs_and_shows_the_pass_criterion_and_every_rate(tmp_path, page):
    runs = [
        run_mock_sweep(MockServer(tpot_per_user=0.002), request_rates=[0.05, 2, 40], tpot_ms=30)
        for _ in range(2)
    ]
    runs[1].usd_per_hour = 0.004
    runs[1].workload = "another"
    report_path = tmp_path / "report.html"
    write_report(runs, report_path, source_paths=[tmp_path / "a.json", tmp_path / "b.json"])
    page.goto(report_path.as_uri())
    page.wait_for_function("document.querySelectorAll('.legend').length == 7")
    run_names = [f"{stem}.json: mock at http://mock.invalid" for stem in "ab"]
    assert page.locator("h2").all_inner_texts() == run_names
    assert page.locator(".legendtext").all_text_contents() == run_names * 7
    for expected_text in (
        "$3.60 an hour against $0.004 an hour",
        "Workloads differ",
        "passes if 90% of requests have TPOT within 30 ms",
        "Holds 2 requests/s",
    ):
        assert expected_text in page.inner_text("body")
    assert page.locator(".annotation-text").all_text_contents() == ["target 30", "target 90"]
    throughput_chart = page.locator(".js-plotly-plot").nth(1)
    assert throughput_chart.locator(".xtick").all_text_contents() == ["0.05", "2", "40"]
    assert throughput_chart.locator(".scatterlayer .point").count() == 6


def test_a_trace_replay_and_its_report(tmp_path, page):
    busiest_rows = [(600_000, 520, 2, [0, 1]), (602_000, 520, 2, [0, 2]), (601_000, 9000, 2)]
    trace_path = tmp_path / "<b>.jsonl"
    trace_path.write_text(make_mooncake_trace((0, 9, 9), (1, 9, 0), *busiest_rows))
    flags = ("--trace", trace_path, "--busiest-minutes", 1, "--time-scale", 0.1, "--ttft-ms", 1e6)
    with ServerProcess("llama-3.1-8b", "--simulate", "h100-sxm", "--max-context", 8192) as server:
        result = run_cli("sweep", *flags, "--url", server.url, "--out", tmp_path / "a")
    assert result.returncode == 0, result.stderr
    for text in ("(from 10:00)", "takes 0.2 s", "1 of them need more than the server's context"):
        assert text in result.stderr
    assert "0:00 to 0:01" in result.stdout and "Does not hold the trace" in result.stdout
    [row] = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert (row["requests"], row["misses"], row["mean_prompt_tokens"]) == (3, {"too long": 1}, 520)

    source_paths = [tmp_path / "a.json", SWEEP_FORMAT_2_PATH]
    report_path = tmp_path / "both.html"
    write_report(list(map(load_sweep_run, source_paths)), report_path, source_paths)
    page.goto(report_path.as_uri())
    page.wait_for_function("document.querySelectorAll('.gtitle').length == 10")
    legend_labels = page.locator(".legendtext").all_text_contents()
    assert legend_labels[:2] == ["Good", "Too long for the context"]
    assert "<b>.jsonl" in page.inner_text("body")
    assert "0:00 to 0:01" in page.inner_text("body")


def test_attainment_requires_a_latency_target():
    assert "needs --ttft-ms" in run_cli("sweep", "--attainment", 0.5, "--url", "ftp://").stderr


def test_a_report_does_not_overwrite_an_input_or_a_directory(tmp_path):
    saved_bytes = SWEEP_FORMAT_1_PATH.read_bytes()
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_bytes(saved_bytes)
    result = run_cli("report", "a.json", "b.json", "--out", "./a.json", cwd=tmp_path)
    assert result.returncode == 1 and "would overwrite the input a.json" in result.stderr
    assert (tmp_path / "a.json").read_bytes() == saved_bytes
    with pytest.raises(ClientError, match="Is a directory"):
        write_report([load_sweep_run(SWEEP_FORMAT_1_PATH)], tmp_path)


def test_an_old_run_is_kept_whether_the_new_run_is_stopped_fails_or_succeeds(tmp_path):
    old_bytes = SWEEP_FORMAT_1_PATH.read_bytes()
    (tmp_path / "run.json").write_bytes(old_bytes)
    arguments = ["sweep", "--seconds", "0.2", "--output-tokens", "2", "--out", "run"]

    many_user_counts = ",".join(map(str, range(1, 999)))
    with (
        MockServer(ttft=0.01) as mock,
        subprocess.Popen(
            [BATCHSCOPE_SCRIPT, *arguments, "--url", mock.url, "--users", many_user_counts],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        try:
            wait_until((tmp_path / "run.partial-1.json").exists)
        finally:
            process.send_signal(signal.SIGTERM)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 143
    assert "Stopped early" in output and "Traceback" not in output
    stopped_run = load_sweep_run(tmp_path / "run.partial-1.json")
    assert stopped_run.rows and not stopped_run.complete
    assert (tmp_path / "run.partial-1.html").exists()

    with MockServer(ttft=0.05, outage_mode="exits", outage_request_count=8) as mock:
        flags = ("--url", mock.url, "--users", "1,64", "--ttft-ms", 1e6, "--json")
        result = run_cli(*arguments, *flags, cwd=tmp_path)
    assert result.returncode == 1 and "The server went away at 64 users" in result.stderr
    failed_run = json.loads(result.stdout)
    assert len(failed_run["rows"]) == 1
    assert (failed_run["complete"], failed_run["capacity"]) == (False, None)
    assert (tmp_path / "run.json").read_bytes() == old_bytes

    with MockServer(ttft=0.01) as mock:
        result = run_cli(*arguments, "--url", mock.url, "--users", 1, cwd=tmp_path)
    assert "now run.old-1.json" in result.stderr
    assert load_sweep_run(tmp_path / "run.json").model == "mock"
    assert (tmp_path / "run.old-1.json").read_bytes() == old_bytes
    assert len(list(tmp_path.iterdir())) == 10


def test_the_trace_reader_imports_no_heavy_dependency():
    """The planner imports this module too."""
    code = "import sys, batchscope_loadtest.workloads.traces; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numpy" in modules
    assert {"plotly", "aiohttp", "torch"}.isdisjoint(modules)
