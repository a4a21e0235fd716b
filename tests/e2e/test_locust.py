"""Locust's users, statistics and web UI."""

import contextlib
import json
import os
import re
import signal
import statistics
import subprocess

import pytest
import requests
from playwright.sync_api import expect
from pytest import approx

from support.mock_server import MockServer, make_tls_mock_server
from support.servers import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    TIMEOUT_SECONDS,
    ServerProcess,
    find_free_port,
    wait_until,
)

MOCK_FLAGS = ("--spawn-rate", 100, "--prompt-form", "chat")


def try_get(url):
    """Return the response, or None if the connection fails."""
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(url, timeout=30)


def build_locust_command(server, *flags):
    """`flags` come last, so they override the defaults."""
    arguments = ["-f", REPOSITORY_ROOT / "loadtest/locustfile.py", "--host", server.url]
    arguments += ["--stop-timeout", 60, "--prompt-tokens", "8-16", "--output-tokens", 8, *flags]
    return [BIN_DIRECTORY / "locust", *map(str, arguments)]


def run_headless(server, *flags, env=None):
    """Return the finished process, and its statistics entries by name."""
    result = subprocess.run(
        build_locust_command(server, "--headless", "--json", *flags),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        env=os.environ | (env or {}),
    )
    assert result.stdout, result.stderr
    return result, {entry["name"]: entry for entry in json.loads(result.stdout)}


@contextlib.contextmanager
def start_web_ui(server, *flags):
    """Yield the URL of a Locust web UI that targets `server`."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = build_locust_command(server, "--web-host", "127.0.0.1", "--web-port", port, *flags)
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: try_get(url))
            yield url
        finally:
            process.kill()


def parse_output_tokens(stderr):
    return int(re.search(r"Output tokens: (\d+)", stderr)[1])


def get_mean_value(entry):
    return entry["total_response_time"] / entry["num_requests"]


@pytest.mark.parametrize(
    "flags",
    [
        ("-u", 4, "-r", 4, "-t", 2, "--think-seconds", 0.05, "--prefix-share", 0.5),
        ("-u", 2, "-r", 2, "-t", 2, "--poisson-rate", 3, "--prompt-form", "chat"),
        ("--step-seconds", 1, "--think-seconds", 2),
    ],
    ids=["closed", "Poisson", "steps"],
)
def test_locust_and_the_server_count_the_same_tokens(smol, flags):
    smol.wait_until_idle()
    tokens_before = smol.get_metric("generation_tokens_total")
    result, entries = run_headless(smol, *flags)
    assert result.returncode == 0, result.stderr
    assert entries.keys() >= {"end to end", "time to first token", "time per token", "one user"}
    output_tokens = parse_output_tokens(result.stderr)
    assert output_tokens > 0
    assert output_tokens == entries["end to end"]["total_content_length"]
    assert output_tokens == smol.get_metric("generation_tokens_total") - tokens_before
    assert "simulated" not in result.stdout + result.stderr
    assert ("Ramping to 64 users" in result.stderr) == ("--step-seconds" in flags)


def test_the_web_ui_reports_a_stream_that_ends_in_an_error():
    with (
        ServerProcess("llama-3.1-8b", "--simulate", "h100-sxm") as server,
        start_web_ui(server, "--stop-timeout", 0) as url,
    ):
        form = {"user_count": 2, "spawn_rate": 2, "run_time": "120s", "host": server.url}
        options = {"prompt_form": "words", "output_tokens": "3000"}
        assert requests.post(f"{url}/swarm", form | options, timeout=30).json()["success"]
        wait_until(lambda: server.get_metric("num_requests_running") == 2)
        server.process.send_signal(signal.SIGINT)
        wait_until(
            lambda: "shutting down" in str(try_get(f"{url}/stats/requests").json()["errors"])
        )


def test_statistics_match_the_servers_send_times(tmp_path):
    with make_tls_mock_server(
        tmp_path,
        ttft=1,
        path_prefix="/api/v4",
        text_field="reasoning",
        role_mode="always",
        tokens_per_chunk=4,
        chunked=False,
        model="m (simulated l4)",
    ) as mock:
        mock.url += mock.path_prefix
        flags = (*MOCK_FLAGS, "-u", 8, "-t", 2, "--output-tokens", 160)
        result, entries = run_headless(
            mock, *flags, env={"SSL_CERT_FILE": str(tmp_path / "cert.pem")}
        )

    responses = mock.response_timestamps
    decode_tokens = 160 - mock.tokens_per_chunk
    ttft_seconds = statistics.mean(times[1] - times[0] for times in responses)
    tpot_seconds = statistics.mean(times[-1] - times[1] for times in responses) / decode_tokens
    elapsed_seconds = mock.sent_chunks[-1][0] - responses[0][0]
    expected = {
        "time to first token": 1e3 * ttft_seconds,
        "time per token": 1e3 * tpot_seconds,
        "one user": 1 / tpot_seconds,
        "end to end": 1e3 * (ttft_seconds + decode_tokens * tpot_seconds),
        "all users": 160 * len(responses) / elapsed_seconds,
    }
    actual = {name: get_mean_value(entries[f"{name} (simulated)"]) for name in expected}
    # The tolerance allows for a busy machine that delays Locust's reads.
    assert actual == approx(expected, rel=0.4)
    assert entries["end to end (simulated)"]["total_content_length"] == 160 * len(responses)
    assert "figures are simulated" in result.stderr and "tokens/s, simulated)" in result.stderr


@pytest.mark.parametrize("process_flags", [(), ("--processes", 2)], ids=["local", "workers"])
def test_tokens_of_unfinished_responses_are_counted(process_flags):
    with MockServer(ttft=0.01, tpot=0.05, model="m (simulated l4)") as mock:
        port = find_free_port()
        flags = (*MOCK_FLAGS, "-u", 4, "-t", 3, "--output-tokens", 700, "--stop-timeout", 0)
        flags += (
            "--master-bind-host",
            "127.0.0.1",
            "--master-bind-port",
            port,
            "--master-port",
            port,
        )
        result, entries = run_headless(mock, *flags, *process_flags)
    assert list(entries) == ["all users (simulated)"]
    assert entries["all users (simulated)"]["num_requests"]
    assert len(mock.sent_chunks) / 2 < parse_output_tokens(result.stderr) <= len(mock.sent_chunks)


def test_the_form_rejects_invalid_values_and_edits_a_running_test(browser):
    with (
        MockServer(ttft=0.1, tpot=0.001) as mock,
        start_web_ui(mock) as url,
        browser.new_page() as page,
    ):
        page.goto(url)

        def submit_form(**fields):
            for name, value in fields.items():
                page.locator(f"input[name={name}]").fill(value)
            page.locator("button[type=submit]").click()

        page.get_by_text("Custom parameters").click()
        for name, invalid_value, valid_value, message in (
            ("promptTokens", "64 - 5l2", "5", "--prompt-tokens is '64 - 5l2'"),
            ("prefixShare", "50", "0", "--prefix-share is '50'"),
            ("thinkSeconds", "0,5", "0", "--think-seconds is '0,5'"),
            ("extraBody", "{top_k: 1}", "{}", "--extra-body is not valid"),
            ("host", "http://127.0.0.1:80O0", mock.url, "URL is not valid"),
        ):
            submit_form(**{name: invalid_value})
            expect(page.get_by_role("alert").filter(has_text=message)).to_be_visible()
            page.locator(f"input[name={name}]").fill(valid_value)
        assert not mock.request_headers
        submit_form()
        wait_until(lambda: mock.requests)
        assert len(mock.requests[0]["prompt"]) == 5

        page.get_by_role("button", name="Edit").click()
        page.get_by_text("Custom parameters").click()
        submit_form(promptTokens="9")
        wait_until(lambda: len(mock.requests[-1]["prompt"]) == 9)
