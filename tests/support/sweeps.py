"""Requests and sweeps against a `MockServer` in virtual time, and trace data for their tests."""

import json
import random

import numpy as np

from batchscope_client.client import CompletionClient
from batchscope_loadtest.sweep.intervals import group_into_intervals
from batchscope_loadtest.sweep.runner import SweepRunner
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.workload import RequestWorkload
from support.mock_server import run_in_virtual_time
from support.servers import REPOSITORY_ROOT

SWEEP_FORMAT_1_PATH = REPOSITORY_ROOT / "tests/data/sweep-format-1.json"
SWEEP_FORMAT_2_PATH = REPOSITORY_ROOT / "tests/data/sweep-format-2.json"
INTERVAL_TARGETS = LatencyTargets(ttft_ms=500, tpot_ms=50)


def make_workload(
    *, prompt_tokens=None, output_tokens=None, prefix_fraction=0, prompts_path=None, extra_body="{}"
):
    """Build a workload from option values. Lengths are strings, as on the command line."""
    return RequestWorkload.from_options(
        prompt_length_option=prompt_tokens,
        output_length_option=output_tokens,
        prefix_fraction=prefix_fraction,
        prompts_path=prompts_path,
        extra_body=extra_body,
    )


def send_one_request(mock, **body):
    """Return the finished `ResponseStream`. `max_tokens` defaults to 12."""

    async def send_request():
        async with CompletionClient("mock.invalid") as client:
            return await client.stream_completion({"max_tokens": 12, **body})

    return run_in_virtual_time(mock, send_request())


def make_sweep_runner(window_seconds=2, output_tokens="12", extra_body="{}", **targets):
    return SweepRunner(
        client=CompletionClient("mock.invalid"),
        workload=make_workload(
            prompt_tokens="4", output_tokens=output_tokens, extra_body=extra_body
        ),
        window_seconds=window_seconds,
        targets=LatencyTargets(**targets),
        usd_per_hour=3.6,
    )


def run_mock_sweep(mock, user_counts=None, request_rates=None, **runner_options):
    """Return the `SweepRun`. Without counts or rates, search for the capacity up to 40 users."""
    random.seed(0)
    runner = make_sweep_runner(**runner_options)
    return run_in_virtual_time(mock, runner.measure_loads(user_counts, request_rates, max_users=40))


def make_mooncake_trace(*rows):
    """Return JSON Lines text. A row may omit its last column, `hash_ids`."""
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "\n".join(json.dumps(dict(zip(keys, row))) for row in rows)


def make_trace_intervals():
    """Ten requests a second for 100 s. TTFT is high from 20 to 30 s, and requests fail at 70 s."""
    arrival_times = np.arange(1000) / 10
    ttft_seconds = np.full(1000, 0.1)
    ttft_seconds[200:300] = 2
    ttft_seconds[700:720] = np.nan
    tpot_seconds = np.full(1000, 0.02)
    tpot_seconds[290:300] = 0.1
    tpot_seconds[500] = 9
    tpot_seconds[::7] = np.nan
    exceeds_context = (arrival_times >= 70) & (arrival_times < 70.5)
    return group_into_intervals(
        arrival_times, ttft_seconds, tpot_seconds, INTERVAL_TARGETS, exceeds_context
    )
