"""Replaying a trace against a mock server in virtual time, where every metric is exact."""

import asyncio
import contextlib
import time

import numpy as np
import pytest
from pytest import approx
from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope_client import ClientError
from batchscope_loadtest.report.tables import describe_trace_misses, format_notes
from batchscope_loadtest.workloads.traces import RequestTrace
from support.mock_server import MockServer, run_in_virtual_time
from support.sweeps import make_sweep_runner

# One request a second, and a burst of ten more at 10 s. The mock serves each in 0.2 + 0.2 s.
BURST_TIMES = sorted([*range(20), *[10] * 10])


def make_trace(arrival_times, prompt_tokens=7, output_tokens=11):
    columns = np.broadcast_arrays(np.array(arrival_times, float), prompt_tokens, output_tokens)
    return RequestTrace("t.csv", *columns)


def replay_trace(mock, trace, **targets):
    return run_in_virtual_time(mock, make_sweep_runner(**targets).replay_trace(trace))


def test_requests_are_sent_at_their_arrival_times_with_their_lengths():
    mock = MockServer()
    trace = make_trace(
        [0, 0.1, 0.1, 4, 90], prompt_tokens=[5, 6, 7, 8, 7], output_tokens=[2, 3, 4, 5, 11]
    )
    run = replay_trace(mock, trace.scale_time(0.5))
    send_times = np.array([timestamps[0] for timestamps in mock.response_timestamps[1:]])
    assert send_times - send_times[0] == approx([0, 0.05, 0.05, 2, 45])
    lengths = sorted((body["max_tokens"], len(body["prompt"])) for body in mock.requests[1:])
    assert lengths == [(2, 5), (3, 6), (4, 7), (5, 8), (11, 7)]
    [row] = run.rows
    assert (row.seconds, row.tokens_per_s) == approx((45.4, 25 / 45.4))
    assert (row.ttft_ms.p50, row.tpot_ms.p50, row.requests) == approx((200, 20, 5))
    assert row.users == approx((5 * 0.2 + 20 * 0.02) / 45.4, rel=0.01)
    assert run.complete and not row.notes and not describe_trace_misses(run)


def test_a_burst_queues_and_its_misses_are_attributed_to_its_interval():
    trace = make_trace(BURST_TIMES)
    run = replay_trace(MockServer(max_concurrency=2), trace, ttft_ms=500)
    # Nine of the eleven requests at 10 s are queued, and so are those of the next two seconds.
    assert run.rows[0].misses == {"TTFT": 11}
    assert run.capacity.summary.startswith("Does not hold the trace: 63.3% of its requests")
    table = describe_trace_misses(run)[1]
    assert (table["When"], table["TTFT max"]) == (["0:10 to 0:13"], [approx(2200)])

    lenient_run = replay_trace(MockServer(max_concurrency=2), trace, ttft_ms=500, attainment=0.6)
    assert lenient_run.capacity.summary.endswith("During 3 s of it, too few were.")
    unqueued_run = replay_trace(MockServer(), trace, ttft_ms=500)
    assert "Holds the trace: 100%" in unqueued_run.capacity.summary


def test_driver_lag_is_noted_and_counts_toward_ttft():
    async def replay_with_stall():
        loop = asyncio.get_running_loop()

        def advance_clock():
            loop._selector.now = time.perf_counter() + 3

        loop.call_later(4.7, advance_clock)
        return await make_sweep_runner(ttft_ms=500).replay_trace(make_trace(range(10)))

    run = run_in_virtual_time(MockServer(), replay_with_stall())
    assert run.rows[0].misses == {"TTFT": 3}
    note = format_notes(run)[0]
    assert "fell behind: 3 requests were sent over 20 ms late, by up to 2,500 ms" in note


def test_requests_that_exceed_the_context_are_counted():
    trace = make_trace(range(4), prompt_tokens=[7, 7, 45, 7])
    run = replay_trace(MockServer(max_context_tokens=50), trace, ttft_ms=500)
    assert (run.rows[0].errors, run.rows[0].misses) == (1, {"too long": 1})
    assert "25% of requests are too long" in run.capacity.summary
    note = format_notes(run)[0]
    assert "1 of 4 requests were too long" in note and "100.0% of the others" in note

    with pytest.raises(ClientError, match="Every request failed: they are too long"):
        replay_trace(MockServer(max_context_tokens=50), make_trace([0, 1], prompt_tokens=45))
    truncated_run = replay_trace(MockServer(), make_trace([0], prompt_tokens=45))
    assert "may cut them" in format_notes(truncated_run)[0]


def test_cancellation_keeps_the_measurements_and_the_misses_still_in_flight():
    runner = make_sweep_runner(ttft_ms=500)

    async def replay_until_timeout():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(runner.replay_trace(make_trace(BURST_TIMES)), 0.2 + 10.9)

    run_in_virtual_time(MockServer(max_concurrency=2), replay_until_timeout())
    run = runner.sweep_run
    [row] = run.rows
    assert (row.requests, row.misses, row.mean_output_tokens) == (21, {"TTFT": 9}, 11)
    assert row.seconds == approx(10.9)
    assert not run.complete and not run.capacity
    assert "14 of 30 requests ended and 7 open" in format_notes(run)[0]


def test_an_outage_ends_the_replay():
    mock = MockServer(outage_mode="exits", outage_request_count=5)
    runner = make_sweep_runner()
    with pytest.raises(ClientError, match="went away at 0:1"):
        run_in_virtual_time(mock, runner.replay_trace(make_trace([*BURST_TIMES, 9999])))
    run = runner.sweep_run
    assert run.rows[0].requests - run.rows[0].errors == 10
    assert run.failure


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--trace t --users 4 --seconds 10", "Leave out --users and --seconds"),
        ("--trace t --rates 4 --output-tokens 5", "Leave out --rates and --output-tokens"),
        ("--trace t --prompts p --max-users 9", "Leave out --max-users and --prompts"),
        ("--trace t --prefix-share 0.5", "Leave out --prefix-share"),
        ("--time-scale 2", "--time-scale is for a trace"),
        ("--trace missing.csv", "Cannot read missing.csv"),
    ],
)
def test_flags_that_conflict_with_a_trace(flags, cause):
    result = CliRunner().invoke(app, ["sweep", "--url", "ftp://", *flags.split()])
    assert cause in str(result.exception)
