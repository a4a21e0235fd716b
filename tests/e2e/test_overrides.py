"""The demo's setting overrides: changing the settings of a running server from its page."""

import csv
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from playwright.sync_api import expect

from support.fast_demo import FAST_DEMO_LAUNCHER
from support.servers import TIMEOUT_SECONDS, ServerProcess, run_cli, wait_until

MODEL_NAME = "=1+1"  # a directory name that a spreadsheet would evaluate as a formula
SIMULATED_OVERRIDES = {"simulate": "l40s", "model": "llama-3.1-8b", "tp": "", "weights": "auto"}
# An engine process exits at startup while its working directory has a file named "fail". If that
# file contains "once", the process deletes it first.
FAULT_INJECTION_SCRIPT = """
import os
import sys

if "batchscope.engine.process" in sys.orig_argv and os.path.exists("fail"):
    with open("fail") as file:
        if file.read() == "once":
            os.remove("fail")
    os._exit(3)
"""
THROUGHPUT_MARKERS = "#throughput circle:not(.current-load)"


@pytest.fixture(scope="module")
def working_directory(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("overrides")
    shutil.copytree(tiny, directory / MODEL_NAME)
    (directory / "sitecustomize.py").write_text(FAULT_INJECTION_SCRIPT)
    return directory


@pytest.fixture(scope="module")
def demo(working_directory):
    with ServerProcess(
        MODEL_NAME,
        "--no-browser",
        command="demo",
        launcher=FAST_DEMO_LAUNCHER,
        cwd=working_directory,
        env={"PYTHONPATH": str(working_directory)},
    ) as server:
        # Killing the load generator skips the startup comparison, which test_page.py covers.
        [load_generator] = wait_until(
            lambda: find_child_processes(server, "batchscope_loadtest.load_generator")
        )
        load_generator.kill()
        server.wait_for_log("The live page is at")
        yield server
    assert "Traceback" not in server.log
    assert server.process.returncode == 0


@pytest.fixture
def open_tab(browser, demo):
    """A function that opens the demo's page in a new tab, and expands the overrides panel."""
    context = browser.new_context(viewport={"width": 1400, "height": 900})
    page_errors = []
    context.on("weberror", lambda error: page_errors.append(error))

    def open_demo_page():
        page = context.new_page()
        page.goto(demo.url)
        expect(page.locator("#controls")).to_be_visible()
        expect(page.get_by_label("Weights")).to_be_hidden()
        page.locator("summary").click()
        return page

    yield open_demo_page
    context.close()
    demo.post("/demo", {"users": 0})
    assert not page_errors


def find_child_processes(server, module_name):
    children = psutil.Process(server.process.pid).children()
    return [
        child
        for child in children
        if child.status() != psutil.STATUS_ZOMBIE and module_name in child.cmdline()
    ]


def wait_for_switch(demo):
    """Returns the first /live snapshot in which no switch is in progress."""

    def get_snapshot_unless_switching():
        live = demo.get("/live").json()
        return None if live["server"]["switching"] else live

    return wait_until(get_snapshot_unless_switching, timeout_seconds=TIMEOUT_SECONDS)


def apply_overrides(demo, **overrides):
    demo.post("/demo", {"levers": overrides}).raise_for_status()
    return wait_for_switch(demo)


def test_switch_ends_open_streams_and_resets_metrics(demo):
    demo.get_completion(prompt="a")
    chunks = demo.stream_completion(prompt="a", max_tokens=4000, ignore_eos=True)
    next(chunks)
    demo.engine_process.suspend()
    # The second and third requests arrive during the first switch, and the second is skipped.
    requested_overrides = [
        {"simulate": "l4"},
        {"simulate": "", "weights": "int4"},
        {"weights": "int8"},
    ]
    for overrides in requested_overrides:
        demo.post("/demo", {"levers": overrides | {"kv_format": "int8", "draft": "lookup"}})
    *_, error_event, last_event = chunks
    assert "changed the server's setting" in error_event["error"]["message"]
    assert last_event == "[DONE]"

    assert wait_for_switch(demo)["server"]["formats"] == "int8 weights, int8 KV"
    info_labels = {"model": MODEL_NAME, "weights": "int8", "kv_format": "int8", "draft": "lookup"}
    assert demo.get_metric("info", **info_labels) == 1
    assert demo.get_metric("generation_tokens_total") == 0
    assert demo.post_completion(prompt="a", n=0).status_code == 400
    assert demo.get_metric("requests_total", outcome="rejected") == 1
    assert len(find_child_processes(demo, "batchscope.engine.process")) == 1
    assert demo.get_completion(prompt="a", max_tokens=3, ignore_eos=True)["model"] == MODEL_NAME


def test_failed_switch_rolls_back_and_reports_the_cause(demo, open_tab, working_directory):
    page = open_tab()
    fault_file = working_directory / "fail"
    initial_formats = wait_for_switch(demo)["server"]["formats"]
    expected_text = demo.get_first_choice(prompt="a", seed=1)["text"]

    # The new engine crashes, and the previous settings are loaded again.
    fault_file.write_text("once")
    page.get_by_label("Weights").select_option("int4")
    description = page.locator("#scenario-description")
    expect(description).to_contain_text(re.compile("not be loaded.*status 3"))
    assert wait_for_switch(demo)["server"]["formats"] == initial_formats
    expect(page.get_by_label("Weights")).not_to_have_value("int4")
    assert demo.get_first_choice(prompt="a", seed=1)["text"] == expected_text

    # These two failures are detected while the previous engine is still running.
    engine_process = demo.engine_process
    live = apply_overrides(demo, simulate="l4", model="llama-3.1-70b", tp="1")
    assert "do not fit" in live["demo"]["notice"]
    assert engine_process.is_running()

    weights_path = working_directory / MODEL_NAME / "model.safetensors"
    original_weights = weights_path.read_bytes()
    weights_path.unlink()
    assert "on disk have changed" in apply_overrides(demo, weights="int4")["demo"]["notice"]
    assert engine_process.is_running()
    assert demo.get("/health").ok
    weights_path.write_bytes(original_weights)

    # The rollback fails too, and no engine runs until the next switch.
    fault_file.write_text("always")
    assert "Nor could the one before" in apply_overrides(demo, weights="int4")["demo"]["notice"]
    expect(page.locator("#error-banner")).to_contain_text("Choose another setting")
    assert demo.get("/health").status_code == 503
    assert demo.post_completion(prompt="a").status_code == 503
    fault_file.unlink()
    page.get_by_label("Machine").select_option("h100-sxm")
    expect(page.locator("#simulated")).to_be_visible()
    assert demo.get("/health").ok


def test_two_tabs_stay_in_sync_and_each_setting_keeps_its_curve(demo, open_tab):
    apply_overrides(demo, **SIMULATED_OVERRIDES, kv_format="auto", draft="")
    demo.post("/demo/clear", {})
    page = open_tab()
    other_page = open_tab()
    expect(page).to_have_title("Batchscope (simulated)")
    expect(page.locator("#playground")).to_be_hidden()
    page.get_by_label("Users", exact=True).fill("2")
    expect(page.locator("#throughput .point-label")).to_have_text(["2 users"])
    visible_text = page.locator("body").inner_text().replace("This one, measured", "")
    assert "measured" not in visible_text.lower()

    page.get_by_label("Weights").select_option("fp8")
    expect(other_page.get_by_label("Weights")).to_have_value("fp8")
    expect(other_page.locator("#server")).to_contain_text("fp8")
    other_page.reload()
    expect(other_page.get_by_label("Weights")).to_be_visible()
    expect(other_page.locator(THROUGHPUT_MARKERS)).to_have_count(2)
    expected_legend = ["bfloat16 weights · bfloat16 KV", "fp8 weights · fp8 KV"]
    expect(other_page.locator("#curves li")).to_have_text(expected_legend)

    page.get_by_label("Machine").select_option("")
    expect(other_page.get_by_label("Weights")).to_have_value("auto")
    expect(other_page.locator("#playground")).to_be_visible()
    expect(other_page.locator(THROUGHPUT_MARKERS)).to_have_count(3)
    page.locator("#stop").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save CSV").click()
    rows = csv.DictReader(download.value.path().read_text().splitlines())
    assert [(row["model"], row["weights"], row["figures"], row["users"]) for row in rows] == [
        ("llama-3.1-8b", "bfloat16", "simulated", "2"),
        ("llama-3.1-8b", "fp8", "simulated", "2"),
        (f"'{MODEL_NAME}", "bfloat16", "measured", "2"),
    ]

    page.get_by_role("button", name="Clear").click()
    expect(other_page.locator(THROUGHPUT_MARKERS)).to_have_count(0)
    expect(other_page.get_by_role("button", name="Save CSV")).to_be_disabled()


def test_comparison_applies_its_overrides_and_fills_its_table(open_tab):
    page = open_tab()
    page.get_by_role("button", name="Dense against experts").click()
    expect(page.locator("#server")).to_contain_text(re.compile("qwen3-3.* · simulated h100-sxm"))
    expect(page.locator("#comparison td").first).to_have_text(re.compile(r"^\d+\.\d$"))
    # A manual override ends the comparison.
    page.get_by_label("Model").select_option("llama-3.1-70b")
    expect(page.locator("#server")).to_contain_text("simulated 2 x h100-sxm")
    expect(page.locator("#comparison")).to_be_hidden()

    # With every override on show, the page and a glossary popover fit a phone's viewport.
    page.set_viewport_size({"width": 340, "height": 700})
    page.locator("#intensity-note").get_by_role("button", name="ridge").click()
    expect(page.locator("#definition")).to_contain_text("take equally long")
    expect(page.locator("#definition")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_sweep_stops_when_the_server_settings_change(demo, tmp_path):
    demo.post("/demo", {"users": 0})
    apply_overrides(demo, **SIMULATED_OVERRIDES)
    demo.wait_until_idle()
    flags = ["--users", "2,3", "--seconds", 3, "--output-tokens", 8, "--out", tmp_path / "run"]
    with ThreadPoolExecutor() as pool:
        sweep_future = pool.submit(run_cli, "sweep", "--url", demo.url, *flags)
        wait_until(lambda: demo.get_metric("num_requests_running") >= 2)
        apply_overrides(demo, weights="int4")
    assert "The server changed, and now serves" in sweep_future.result().stderr
