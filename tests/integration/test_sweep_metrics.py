"""Every metric of the client and the sweep, against a mock server with known timing."""

import asyncio
import random
import re
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from batchscope_client import ClientError, terminal
from batchscope_client.client import CompletionClient
from batchscope_loadtest.sweep.measurement import MeasurementWindow
from batchscope_loadtest.sweep.stats import summarize_window
from batchscope_loadtest.sweep.targets import LatencyTargets
from support.mock_server import TOKEN_TEXT, MockServer, run_in_virtual_time
from support.sweeps import make_sweep_runner, run_mock_sweep, send_one_request

# `MockServer` options with which 12 tokens arrive 20 ms apart, the first after 200 ms.
UNIFORM_STYLES = {
    "plain": {},
    "role alone": {"role_mode": "alone"},
    "role always": {"role_mode": "always"},
    "reasoning": {"text_field": "reasoning", "role_mode": "always"},
    "reasoning_content": {"text_field": "reasoning_content", "role_mode": "alone"},
    "tool calls": {"text_field": "tool_calls", "role_mode": "always"},
    "parts": {"text_field": "parts"},
    "empty tokens": {"empty_token_interval": 4, "role_mode": "always"},
    "empty tokens, no usage": {"empty_token_interval": 5, "usage_mode": None},
    "EOS": {"eos_mode": "step"},
    "EOS, usage with it": {"eos_mode": "step", "usage_mode": "joined", "role_mode": "alone"},
    "EOS, continuous": {"eos_mode": "step", "usage_mode": "continuous"},
    "separate finish": {"finish_mode": "separate"},
    "separate finish, no usage": {
        "finish_mode": "separate",
        "usage_mode": None,
        "role_mode": "alone",
    },
    "continuous": {"usage_mode": "continuous", "role_mode": "alone", "keep_alive": "blank"},
    "zeros": {"usage_mode": "zeros"},
    "comments": {"keep_alive": "comment", "newline": "\r\n"},
    "pings": {"keep_alive": "ping"},
    "empty deltas": {"keep_alive": "delta", "usage_mode": None},
    "empty text": {"keep_alive": "blank"},
    "no [DONE]": {"done_mode": None},
    "stays open": {"done_mode": "lingers"},
    "not chunked": {"chunked": False},
}
# The same decode speed with other end times: (options, time of the last token, end of response).
IRREGULAR_STYLES = {
    "EOS at once": ({"eos_mode": "at once"}, 0.40, 0.40),
    "EOS unsent": ({"eos_mode": "unsent"}, 0.40, 0.40),
    "EOS, keep-alives": ({"eos_mode": "at once", "keep_alive": "blank"}, 0.40, 0.40),
    "late finish": ({"finish_mode": "late"}, 0.42, 0.52),
    "late usage": ({"usage_mode": "late"}, 0.42, 0.52),
    "4 a chunk": (
        {"tokens_per_chunk": 4, "role_mode": "alone", "finish_mode": "separate"},
        0.36,
        0.36,
    ),
    "1, then 4 a chunk": ({"tokens_per_chunk": 4, "first_chunk_tokens": 1}, 0.42, 0.42),
    "4 a chunk, EOS": ({"tokens_per_chunk": 4, "eos_mode": "step"}, 0.36, 0.36),
    "5 a chunk, continuous": ({"tokens_per_chunk": 5, "usage_mode": "continuous"}, 0.34, 0.34),
}
STYLES = {name: (style, 0.42, 0.42) for name, style in UNIFORM_STYLES.items()} | IRREGULAR_STYLES
parametrize_styles = pytest.mark.parametrize(
    ("style", "last_token_time", "end_time"), STYLES.values(), ids=STYLES
)
CHAT_BODY = {"messages": [{"role": "user", "content": "Hi"}]}


@parametrize_styles
@pytest.mark.parametrize("body", [CHAT_BODY, {"prompt": "Hi"}], ids=["chat", "text"])
def test_one_request(style, last_token_time, end_time, body):
    stream = send_one_request(MockServer(**style), **body)
    assert stream.error is None
    assert stream.output_tokens == 12
    assert stream.ttft_seconds == approx(0.2)
    assert stream.tpot_seconds == approx(0.02)
    assert stream.e2e_latency_seconds == approx(last_token_time)
    assert sum(token_count for *_, token_count in stream.iter_chunk_timings()) == approx(12)


@settings(max_examples=150)
@given(
    max_tokens=st.integers(3, 30),
    mock=st.builds(
        MockServer,
        text_field=st.sampled_from(["content", "reasoning", "tool_calls"]),
        role_mode=st.sampled_from(["first", "alone", "always"]),
        empty_token_interval=st.sampled_from([0, 2, 7]),
        eos_mode=st.sampled_from([None, "step", "at once"]),
        finish_mode=st.sampled_from(["separate", "late"]),
        usage_mode=st.sampled_from(["last", "late", "joined", "continuous"]),
        keep_alive=st.sampled_from([None, "comment", "delta"]),
        done_mode=st.sampled_from(["sent", None]),
    ),
)
def test_streaming_options_in_any_combination(max_tokens, mock):
    stream = send_one_request(mock, **CHAT_BODY, max_tokens=max_tokens)
    assert stream.output_tokens == max_tokens
    assert (stream.ttft_seconds, stream.tpot_seconds) == approx((0.2, 0.02))


def test_hidden_tokens_and_extra_choices_do_not_lower_tpot():
    stream = send_one_request(MockServer(hidden_reasoning_tokens=100), **CHAT_BODY)
    assert (stream.output_tokens, stream.tpot_seconds) == approx((112, 0.02))
    stream = send_one_request(MockServer(), **CHAT_BODY, n=3)
    assert (stream.output_tokens, stream.tpot_seconds) == approx((36, 0.02))
    assert list(stream.inter_chunk_latencies) == approx([0.02] * 33)


def run_terminal_command(mock, command, **arguments):
    with patch.object(asyncio, "run", lambda coroutine: run_in_virtual_time(mock, coroutine)):
        command(CompletionClient("mock.invalid"), **arguments, max_tokens=12)


def run_chat(mock):
    run_terminal_command(mock, terminal.run_chat, system_prompt=None, message="Hi")


def run_completion(mock):
    run_terminal_command(mock, terminal.run_completion, prompt="Hi")


@parametrize_styles
def test_chat_and_complete(style, last_token_time, end_time, capsys):
    run_chat(MockServer(**style))
    run_completion(MockServer(**style))
    has_usage = style.get("usage_mode", "last") is not None
    caveat = "" if has_usage else "; no usage came, so chunks were counted"
    summary_lines = re.findall(r"^\[.*", capsys.readouterr().err, re.MULTILINE)
    assert summary_lines == [f"[12 tokens, TTFT 200 ms, 50.0 tokens/s{caveat}]"] * 2


def test_a_simulated_response_is_labeled(capsys):
    run_completion(MockServer(model="m (simulated l4)"))
    assert capsys.readouterr().err == "[12 tokens, TTFT 200 ms, 50.0 tokens/s, simulated]\n"


def test_reasoning_goes_to_stderr(capsys):
    run_chat(MockServer(text_field="reasoning"))
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr == f"{TOKEN_TEXT * 12}\n[12 tokens, TTFT 200 ms, 50.0 tokens/s]\n"


def test_a_non_streaming_response_has_no_decode_speed(capsys):
    run_chat(MockServer(non_streaming=True))
    assert capsys.readouterr() == (f"{TOKEN_TEXT * 12}\n", "[12 tokens, TTFT 420 ms]\n")


@parametrize_styles
def test_a_closed_loop(style, last_token_time, end_time):
    mock = MockServer(**style, chat_only=True)
    has_usage = mock.usage_mode is not None
    has_multi_token_chunks = mock.tokens_per_chunk > 1
    itl_tolerance = 0.31 if has_multi_token_chunks else 1e-6
    run = run_mock_sweep(mock, user_counts=[1, 3], window_seconds=5)
    for row, tolerance in zip(run.rows, (1e-6, 0.03), strict=True):
        throughput = row.users * 12 / end_time
        assert row.tokens_per_s == approx(throughput, rel=tolerance)
        assert row.goodput == approx(throughput / 12, rel=tolerance)
        assert row.usd_per_million_tokens == approx(1000 / throughput, rel=tolerance)
        assert row.tokens_per_s_per_user == row.tokens_per_s / row.users
        assert (row.ttft_ms.p50, row.tpot_ms.p50, row.decode_tokens_per_s) == approx((200, 20, 50))
        assert row.itl_ms.p50 == approx(20 * mock.tokens_per_chunk, rel=itl_tolerance)
        assert (row.mean_output_tokens, row.errors, row.attainment) == (12, 0, 1)
        assert row.mean_prompt_tokens == (7 if has_usage else None)
        assert ("no usage" in str(row.notes)) == (not has_usage)
        assert ("several tokens" in str(row.notes)) == has_multi_token_chunks
    assert run.complete
    assert run.workload == "4 prompt (as chat) + 12 output tokens"


@pytest.mark.parametrize("non_streaming", [False, True])
def test_requests_that_are_longer_than_the_window(non_streaming):
    mock = MockServer(non_streaming=non_streaming)
    run = run_mock_sweep(mock, user_counts=[1, 4], output_tokens="141", window_seconds=1)
    one_user, four_users = run.rows
    assert (one_user.tokens_per_s, one_user.goodput) == approx((47, 1 / 3))
    assert (four_users.tokens_per_s, four_users.goodput) == approx((188, 4 / 3), rel=0.01)


def test_non_streaming_responses_have_no_tpot_and_do_not_pass_by_default():
    run = run_mock_sweep(MockServer(non_streaming=True), tpot_ms=10)
    [row] = run.rows
    assert (row.ttft_ms.p50, row.tpot_ms.p50, row.itl_ms.p50) == (approx(420), None, None)
    assert (row.attainment, run.capacity.users) == (0, 0)
    assert "came whole" in str(row.notes)


def test_possible_proxy_buffering_is_noted():
    [buffered_row] = run_mock_sweep(MockServer(ttft=1, tpot=0.001), user_counts=[1]).rows
    [normal_row] = run_mock_sweep(MockServer(), user_counts=[1]).rows
    assert "proxy is buffering" in str(buffered_row.notes)
    assert "proxy" not in str(normal_row.notes)


def test_an_open_loop():
    [row] = run_mock_sweep(MockServer(), request_rates=[10], window_seconds=20).rows
    offered_rate = row.requests / row.seconds
    assert offered_rate == approx(10, rel=0.15)
    assert (row.ttft_ms.p99, row.tpot_ms.p99) == approx((200, 20))
    assert row.goodput == approx(offered_rate, rel=0.03)
    assert row.tokens_per_s == approx(12 * offered_rate, rel=0.03)
    assert row.users == approx(0.42 * offered_rate, rel=0.03)
    assert row.tokens_per_s_per_user == approx(12 / 0.42, rel=0.03)


def test_a_low_rate_reports_a_fractional_user_count():
    mock = MockServer(ttft=0.01, tpot=0.001)
    [row] = run_mock_sweep(mock, request_rates=[0.5], window_seconds=20).rows
    assert row.users == approx(0.021 * row.requests / row.seconds, rel=0.01)


def test_actual_output_lengths_are_reported():
    run = run_mock_sweep(MockServer(max_output_tokens=5), user_counts=[1], output_tokens="128")
    [row] = run.rows
    assert run.workload == "4 prompt + 5 output tokens on average (asked for: 128)"
    assert (row.mean_output_tokens, row.tokens_per_s) == approx((5, 5 / 0.28))
    assert "shorter than asked" in str(row.notes)


def test_extra_fields_reach_every_request_and_the_description():
    extra_body = '{"max_tokens": null, "max_completion_tokens": 6.0, "stream_options": null}'
    mock = MockServer()
    run = run_mock_sweep(mock, user_counts=[2], extra_body=extra_body)
    assert [body["max_completion_tokens"] for body in mock.requests[:4]] == [1, 3, 6, 6]
    assert not any(body.keys() & {"max_tokens", "stream_options"} for body in mock.requests)
    assert run.workload.startswith("4 prompt + 6 output tokens, max_tokens null")


@pytest.mark.parametrize(
    ("failure_mode", "expected_note"),
    [
        ("event", "it broke"),
        ("named event", "it broke"),
        ("flat", "it broke"),
        ("abort", "'abort'"),
        ("cut", "connection failed"),
    ],
)
def test_an_error_in_mid_stream_is_a_miss(failure_mode, expected_note):
    mock = MockServer(failure_mode=failure_mode, failure_interval=4)
    [row] = run_mock_sweep(mock, user_counts=[1], window_seconds=20).rows
    cycle_seconds = 3 * 0.42 + 0.32 + 0.25  # three successes, a failure, and the backoff after it
    assert (row.attainment, row.errors / row.requests) == approx((0.75, 0.25), abs=0.02)
    assert row.goodput == approx(3 / cycle_seconds, rel=0.03)
    assert row.tokens_per_s == approx(42 / cycle_seconds, rel=0.03)
    assert (row.ttft_ms.p50, row.tpot_ms.p50, row.mean_output_tokens) == approx((200, 20, 12))
    assert expected_note in str(row.notes)


def test_a_sweep_fails_if_every_request_fails():
    with pytest.raises(ClientError, match=r"Every request failed.*it broke"):
        run_mock_sweep(MockServer(failure_mode="event"), user_counts=[1])


@pytest.mark.parametrize(
    ("outage_mode", "cause"),
    [("exits", "refuses connections"), ("hangs", "stopped answering"), ("502", "HTTP 502")],
)
@pytest.mark.parametrize(
    ("user_counts", "request_rates"), [([1, 4, 16], None), (None, [0.5, 8])], ids=["users", "rates"]
)
def test_an_outage_yields_no_capacity_result(outage_mode, cause, user_counts, request_rates):
    random.seed(0)
    mock = MockServer(outage_mode=outage_mode, outage_request_count=4)
    runner = make_sweep_runner(ttft_ms=500, window_seconds=1)
    with pytest.raises(ClientError, match=f"went away at (4 users|8 requests/s): .*{cause}"):
        run_in_virtual_time(mock, runner.measure_loads(user_counts, request_rates))
    run = runner.sweep_run
    assert (len(run.rows), run.complete, run.capacity) == (1, False, None)
    assert cause in run.failure


def test_a_long_ttft_is_not_an_outage():
    [row] = run_mock_sweep(MockServer(ttft=70), user_counts=[1]).rows
    assert row.ttft_ms.p50 == approx(70_000)


@pytest.mark.parametrize(
    ("targets", "max_users", "failing_target"),
    [
        ({"ttft_ms": 500, "tpot_ms": 32.5}, 13, "TPOT"),
        ({"ttft_ms": 199}, 0, "TTFT"),
        ({"ttft_ms": 201}, 40, None),
    ],
)
def test_the_search_finds_the_maximum_user_count(targets, max_users, failing_target):
    mock = MockServer(tpot_per_user=0.001)
    capacity = run_mock_sweep(mock, output_tokens="4", window_seconds=0.5, **targets).capacity
    assert (capacity.users, capacity.failing_target) == (max_users, failing_target)


def test_request_rates_yield_a_capacity_result():
    mock = MockServer(tpot_per_user=0.002)
    capacity = run_mock_sweep(mock, request_rates=[40, 2], tpot_ms=30).capacity
    assert (capacity.rate, capacity.failing_rate, capacity.failing_target) == (2, 40, "TPOT")
    assert capacity.summary.startswith("Holds 2 requests/s within the targets")


def test_a_rate_that_overloads_the_server_does_not_pass():
    mock = MockServer(max_concurrency=8)  # serves 19 requests a second
    run = run_mock_sweep(mock, request_rates=[2, 12, 30], tpot_ms=30, window_seconds=10)
    assert [row.attainment for row in run.rows] == [1, 1, 1]
    assert [row.is_overloaded for row in run.rows] == [False, False, True]
    assert (run.capacity.rate, run.capacity.failing_target) == (12, "rate")
    assert (run.rows[2].tokens_per_s, run.rows[2].goodput) == approx((228.6, 19), rel=0.05)


def get_window_notes(user_count=None, request_rate=None, driver_cpu_fraction=0):
    """Return the notes for a one-second window that contains one request."""
    window = MeasurementWindow(
        start_time=0,
        end_time=1,
        streams=[send_one_request(MockServer(), prompt="a")],
        server_counter_deltas={},
        driver_cpu_fraction=driver_cpu_fraction,
        driver_lag_seconds=0,
    )
    return summarize_window(
        window, user_count, request_rate, LatencyTargets(), usd_per_hour=1
    ).notes


def test_a_cpu_bound_driver_is_noted():
    notes = get_window_notes(user_count=1, driver_cpu_fraction=0.99)
    assert "driver was the bottleneck" in notes[1]


def test_an_arrival_rate_far_from_the_requested_rate_is_noted():
    note = "by chance, requests came at 1 a second; raise --seconds"
    assert note not in get_window_notes(request_rate=1.05)
    assert note in get_window_notes(request_rate=2)
