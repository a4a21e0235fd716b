"""Fairness between HTTP requests, on a virtual H100."""

import itertools
import statistics

import pytest

from support.virtual_gpu import VirtualGpuHarness

LARGE_REQUEST_ID = 1000
NEW_REQUEST_ID = 1001
FIRST_SHORT_REQUEST_ID = 2000


def count_steps_to_first_token(harness, prompt_tokens, **options):
    """Submits a new request for one token, and returns the number of steps until it finishes."""
    initial_step_count = len(harness.steps)
    harness.submit_request(NEW_REQUEST_ID, prompt_tokens, output_tokens=1, **options)
    harness.run_steps(until=lambda: not harness.unfinished_counts[NEW_REQUEST_ID])
    return len(harness.steps) - initial_step_count


@pytest.mark.parametrize(
    ("prompt_tokens", "output_tokens", "sequence_count", "limits"),
    [
        pytest.param(8000, 1, 1, {}, id="long prompt"),
        pytest.param(100, 1, 256, {}, id="many prompts"),
        pytest.param(4, 300, 256, {}, id="full batch"),
        pytest.param(4, 100, 1024, {}, id="full batch and queue"),
        pytest.param(500, 100, 64, {"block_count": 300}, id="full KV cache"),
        pytest.param(8, 3, 256, {"max_batch_size": 1}, id="batch size 1"),
    ],
)
@pytest.mark.parametrize("new_prompt_tokens", [1, 200])
def test_large_request_does_not_block_a_new_request(
    prompt_tokens, output_tokens, sequence_count, limits, new_prompt_tokens
):
    harness = VirtualGpuHarness("llama-3.1-8b", max_step_tokens=512, **limits)
    harness.submit_request(LARGE_REQUEST_ID, prompt_tokens, output_tokens, sequence_count)
    harness.run_steps(until=lambda: len(harness.steps) >= 4)
    arrival_time = harness.clock.now
    assert count_steps_to_first_token(harness, new_prompt_tokens) <= 7

    harness.run_steps()
    assert harness.token_times[NEW_REQUEST_ID][0] - arrival_time < harness.clock.now / 5
    assert len(harness.token_times[LARGE_REQUEST_ID]) == sequence_count * output_tokens


def test_short_prompt_overtakes_several_long_prompts():
    harness = VirtualGpuHarness(max_step_tokens=512)
    for request_id in range(10):
        harness.submit_request(request_id, prompt_tokens=8000, output_tokens=1)
    assert count_steps_to_first_token(harness, prompt_tokens=100) == 1


@pytest.mark.parametrize("blocked_request_id", [0, LARGE_REQUEST_ID])
def test_prompt_that_does_not_fit_is_overtaken(blocked_request_id):
    harness = VirtualGpuHarness(block_count=900)
    harness.submit_request(LARGE_REQUEST_ID, prompt_tokens=15_000, output_tokens=500)
    harness.submit_request(blocked_request_id, prompt_tokens=15_000, output_tokens=500)
    harness.run_steps(until=lambda: len(harness.steps) == 20)
    assert count_steps_to_first_token(harness, prompt_tokens=20, sequence_count=8) <= 4


def test_preempted_sequence_that_does_not_fit_is_overtaken():
    harness = VirtualGpuHarness(block_count=64, max_batch_size=4)
    harness.submit_request(0, prompt_tokens=950, output_tokens=1000)
    harness.submit_request(LARGE_REQUEST_ID, prompt_tokens=950, output_tokens=200)
    harness.run_steps(until=lambda: harness.steps and harness.steps[-1].is_out_of_blocks)
    assert count_steps_to_first_token(harness, prompt_tokens=1) <= 3
    assert harness.unfinished_counts[LARGE_REQUEST_ID]


def test_overtaken_prompt_does_not_starve():
    harness = VirtualGpuHarness(block_count=100)
    short_request_ids = itertools.count(FIRST_SHORT_REQUEST_ID)
    harness.submit_request(0, prompt_tokens=1600, output_tokens=30)
    harness.submit_request(LARGE_REQUEST_ID, prompt_tokens=3000, output_tokens=1)
    while harness.unfinished_counts[LARGE_REQUEST_ID]:
        harness.submit_request(next(short_request_ids), prompt_tokens=200, output_tokens=20)
        harness.engine.step()
        assert len(harness.steps) < 70
    assert harness.token_times[FIRST_SHORT_REQUEST_ID][0] < harness.token_times[LARGE_REQUEST_ID][0]


def test_no_sequence_is_preempted_unless_that_frees_enough_blocks():
    harness = VirtualGpuHarness(block_count=900)
    shared_prompt = {"prompt_tokens": 15_000, "shared_prefix_tokens": 15_000}
    harness.submit_request(LARGE_REQUEST_ID, output_tokens=1, **shared_prompt)
    harness.run_steps()
    harness.submit_request(LARGE_REQUEST_ID, output_tokens=50, sequence_count=16, **shared_prompt)
    harness.run_steps(until=lambda: len(harness.steps) == 10)
    assert count_steps_to_first_token(harness, prompt_tokens=14_000) < 60
    assert all(step.workload.decode_row_count in (0, 16) for step in harness.steps)


def test_cached_prefix_does_not_count_toward_prompt_length():
    harness = VirtualGpuHarness(max_step_tokens=512)
    harness.submit_request(0, prompt_tokens=8010, output_tokens=1, shared_prefix_tokens=8000)
    harness.run_steps()
    harness.submit_request(LARGE_REQUEST_ID, prompt_tokens=8000, output_tokens=1)
    harness.engine.step()
    assert count_steps_to_first_token(harness, prompt_tokens=8010, shared_prefix_tokens=8000) <= 3


def test_request_that_outgrows_the_kv_cache_does_not_block_a_new_request():
    harness = VirtualGpuHarness(block_count=600)
    for prompt_tokens in range(20, 52):  # so that some sequence needs a new block in every step
        harness.submit_request(LARGE_REQUEST_ID, prompt_tokens, output_tokens=200, sequence_count=8)
    harness.run_steps(until=lambda: len(harness.steps) == 20)
    for _ in range(30):
        assert count_steps_to_first_token(harness, prompt_tokens=20) <= 3
    assert sum(step.is_out_of_blocks for step in harness.steps) > 20


def test_two_large_requests_share_the_batch_evenly():
    harness = VirtualGpuHarness(max_batch_size=64)
    harness.submit_request(LARGE_REQUEST_ID, prompt_tokens=8, output_tokens=500, sequence_count=200)
    harness.run_steps(until=lambda: len(harness.steps) == 20)
    harness.submit_request(NEW_REQUEST_ID, prompt_tokens=8, output_tokens=500, sequence_count=200)
    harness.run_steps(until=lambda: len(harness.steps) == 60)
    running = harness.engine.scheduler.running
    assert running.num_running_by_request == {LARGE_REQUEST_ID: 32, NEW_REQUEST_ID: 32}


@pytest.mark.parametrize(("prompt_tokens", "sequence_count"), [(8000, 1), (100, 20)])
def test_short_requests_do_not_starve_a_large_request(prompt_tokens, sequence_count):
    harness = VirtualGpuHarness(max_step_tokens=512, max_batch_size=32)
    short_request_ids = itertools.count(FIRST_SHORT_REQUEST_ID)
    harness.submit_request(
        LARGE_REQUEST_ID, prompt_tokens, output_tokens=2, sequence_count=sequence_count
    )
    while harness.unfinished_counts[LARGE_REQUEST_ID]:
        while len(harness.engine.sequences) < 64 + sequence_count:
            harness.submit_request(next(short_request_ids), prompt_tokens=40, output_tokens=2)
        harness.engine.step()
        assert len(harness.steps) < 400


def test_equal_requests_are_prefilled_in_order_of_arrival():
    """Interleaving the prefills would give every request the TTFT of the last one."""
    harness = VirtualGpuHarness(max_step_tokens=512)
    for request_id in range(32):
        harness.submit_request(request_id, prompt_tokens=1000, output_tokens=1)
    harness.run_steps()
    first_token_times = [harness.token_times[request_id][0] for request_id in range(32)]
    assert first_token_times == sorted(first_token_times)
    assert statistics.mean(first_token_times) < 0.55 * harness.clock.now


def test_shared_block_is_counted_once_per_step():
    harness = VirtualGpuHarness()
    prompt = {"prompt_tokens": 3300, "shared_prefix_tokens": 3200}
    harness.submit_request(0, output_tokens=1, **prompt)
    harness.run_steps()
    harness.submit_request(1, output_tokens=5, sequence_count=10, **prompt)
    harness.run_steps()

    workload = harness.steps[-1].workload
    assert workload.decode_row_count == 10
    assert workload.decode_context_tokens == 10 * 3304
    read_tokens = 3200 + 10 * 104
    written_tokens = 10
    expected_bytes = (read_tokens + written_tokens) * harness.cost_counter.kv_bytes_per_token
    assert harness.cost_counter(workload).attention.kv_bytes == expected_bytes
