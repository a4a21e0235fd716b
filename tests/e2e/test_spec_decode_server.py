"""Speculative decoding in a real server."""

import json

import pytest

from support.checkpoints import save_checkpoint
from support.servers import SMOLLM2_MODEL_ID, ServerProcess, join_chunk_text, run_cli

REPETITIVE_PROMPT = (
    "The ferry leaves when it is full, or at ten past the hour, whichever comes first. " * 3
)


@pytest.fixture(scope="module")
def lookup_server():
    with ServerProcess(SMOLLM2_MODEL_ID, "--draft", "lookup") as server:
        yield server


def test_engine_restarts_without_a_draft_model_whose_files_are_gone(tiny, tmp_path):
    body = {"prompt": [1, 2, 3], "max_tokens": 30, "seed": 1, "logprobs": 1, "ignore_eos": True}
    with ServerProcess(tiny, "--draft", save_checkpoint(tmp_path), "--device", "cpu") as server:
        expected_choice = server.get_first_choice(**body)
        (tmp_path / "model.safetensors").unlink()
        server.engine_process.kill()
        assert server.get_first_choice(**body) == expected_choice
        assert f"Cannot use the draft {tmp_path}" in server.log
        assert "a speedup is unlikely" in server.log


def test_speculation_leaves_responses_unchanged_and_metrics_consistent(lookup_server, smol):
    bodies = [
        {"prompt": REPETITIVE_PROMPT, "max_tokens": 40, "temperature": 0, "logprobs": 2},
        {"prompt": REPETITIVE_PROMPT, "max_tokens": 30, "seed": 3, "n": 2, "temperature": 0.5},
        {"prompt": REPETITIVE_PROMPT, "max_tokens": 40, "temperature": 0, "stop": ["past"]},
    ]
    lookup_server.wait_until_idle()
    names = [
        "draft_tokens_total",
        "accepted_draft_tokens_total",
        "generation_tokens_total",
        "inter_token_latency_seconds_count",
    ]
    initial_values = {name: lookup_server.get_metric(name) for name in names}

    def get_increase(name):
        return lookup_server.get_metric(name) - initial_values[name]

    accepted_total = 0
    for body in bodies:
        response = lookup_server.get_completion(**body)
        assert response["choices"] == smol.get_completion(**body)["choices"]
        lookup_server.wait_until_idle()
        previous_total = accepted_total
        accepted_total = get_increase("accepted_draft_tokens_total")
        # Accepted draft tokens after a stop string are not output, and must not be counted.
        assert accepted_total - previous_total < response["usage"]["completion_tokens"]
    assert get_increase("draft_tokens_total") >= accepted_total > 10
    first_token_count = 4
    expected_count = get_increase("generation_tokens_total") - first_token_count
    assert get_increase("inter_token_latency_seconds_count") == expected_count
    assert lookup_server.get_metric("info", draft="lookup", weights="bfloat16") == 1

    # A stream continues with the same text after an engine crash.
    long_body = bodies[0] | {"max_tokens": 300, "ignore_eos": True}
    stream = lookup_server.stream_completion(**long_body)
    chunks = [next(stream) for _ in range(5)]
    lookup_server.engine_process.kill()
    chunks += stream
    assert join_chunk_text(chunks) == smol.get_first_choice(**long_body)["text"]


def test_sweep_warns_that_synthetic_prompts_inflate_acceptance(lookup_server, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}')

    def has_warning(*extra_flags):
        flags = ["--users", 1, "--seconds", 0.2, "--output-tokens", 8, "--json", *extra_flags]
        result = run_cli("sweep", "--url", lookup_server.url, *flags, cwd=tmp_path)
        return any("inflate" in note for note in json.loads(result.stdout)["rows"][0]["notes"])

    assert has_warning()
    assert not has_warning("--prompts", "prompts.jsonl")
