"""The step's token budget, on a virtual H100."""

import pytest

from support.virtual_gpu import VirtualGpuHarness

USER_COUNT = 8
PROMPT_TOKENS = 1000
OUTPUT_TOKENS = 250


def measure_tokens_per_s(harness):
    """Returns the throughput of a closed loop, over two requests for each user after a warm-up."""
    unfinished_counts = harness.unfinished_counts

    def run_closed_loop(request_count):
        for _ in range(request_count):
            harness.run_steps(until=lambda: not all(unfinished_counts.values()))
            idle_user = min(unfinished_counts, key=unfinished_counts.get)
            harness.submit_request(idle_user, PROMPT_TOKENS, OUTPUT_TOKENS)
        return sum(map(len, harness.token_times.values())), harness.clock.now

    # The first responses have staggered lengths, so that the users are not in lockstep.
    for user in range(USER_COUNT):
        harness.submit_request(user, PROMPT_TOKENS, 1 + user * OUTPUT_TOKENS // USER_COUNT)
    start_tokens, start_time = run_closed_loop(USER_COUNT)
    end_tokens, end_time = run_closed_loop(2 * USER_COUNT)
    return (end_tokens - start_tokens) / (end_time - start_time)


@pytest.mark.parametrize("model", ["qwen2.5-1.5b", "llama-3.1-8b"])
@pytest.mark.parametrize("prefill_overhead_ms", [0, 1, 2, 4, 6, 8])
def test_fixed_prefill_overhead_does_not_shrink_the_budget(model, prefill_overhead_ms, monkeypatch):
    def make_harness():
        return VirtualGpuHarness(model, prefill_overhead_seconds=prefill_overhead_ms / 1e3)

    def measure_with_fixed_budget(token_budget):
        harness = make_harness()
        monkeypatch.setattr(harness.engine, "choose_token_budget", lambda: token_budget)
        # A fixed budget does not use the fit, and skipping it makes the test faster.
        monkeypatch.setattr(harness.engine.step_time_model, "observe_step", lambda *_: None)
        return measure_tokens_per_s(harness)

    best_tokens_per_s = max(map(measure_with_fixed_budget, [64, 256, 512, 4096]))
    assert measure_tokens_per_s(make_harness()) >= 0.9 * best_tokens_per_s


def test_long_prefill_does_not_stall_decoding():
    harness = VirtualGpuHarness("llama-3.1-8b")
    for user in range(16):
        harness.submit_request(user, prompt_tokens=100, output_tokens=400)
    harness.run_steps(until=lambda: len(harness.steps) == 100)
    decode_seconds = harness.steps[-1].seconds

    harness.submit_request(99, prompt_tokens=20_000, output_tokens=1)
    harness.run_steps()
    max_step_seconds = max(step.seconds for step in harness.steps[100:])
    assert 2 * decode_seconds < max_step_seconds < 4.5 * decode_seconds
