"""Seeded random requests against a small KV cache. Set SOAK_REQUESTS=10000 for a long run."""

import asyncio
import os
import random
import subprocess
from dataclasses import dataclass

import aiohttp
import psutil
import pytest

from batchscope_client.stream import ResponseStream
from support.servers import BIN_DIRECTORY, ServerProcess

REQUEST_COUNT = int(os.environ.get("SOAK_REQUESTS", 900))
MAX_CONCURRENCY = 512
CLIENT_BEHAVIORS = [*["non-streaming"] * 2, *["streaming"] * 2, "stall", "disconnect", "invalid"]
INVALID_FIELDS = [
    {"temperature": -1},
    {"prompt": [9999]},
    {"max_tokens": 10**6},
    {"stop": "\ud800"},
]
SAMPLING_OPTIONS = [
    {},
    {"top_k": 5, "top_p": 0.8},
    {"logprobs": 3, "echo": True},
    {"repetition_penalty": 1.3, "logit_bias": {"7": 4}},
    {"stop": ["a", "zz"], "min_tokens": 1},
    {"n": 3},
]


@pytest.fixture(scope="module")
def server(tiny):
    with ServerProcess(tiny, "--kv-cache-tokens", 1024, "--max-batch-size", 32) as server:
        yield server
        assert "Traceback" not in server.log


@dataclass
class ClientCounts:
    """What the clients observed, to compare with the server's metrics."""

    accepted_sequences: int = 0
    rejected_requests: int = 0
    disconnected_sequences: int = 0
    received_tokens: int = 0
    max_unreceived_tokens: int = 0  # an upper bound on tokens generated but never delivered


async def send_requests(url, seeds, counts, behaviors=CLIENT_BEHAVIORS, options=SAMPLING_OPTIONS):
    """Send one random request for each seed, check its response, and update `counts`."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENCY)

    async def send_request(session, seed):
        rng = random.Random(seed)
        behavior = rng.choice(behaviors)
        prompt = [rng.randrange(3)] * rng.randrange(80) + [rng.randrange(256)]
        body = {"prompt": prompt, "max_tokens": rng.randint(1, 80), "seed": seed}
        body |= rng.choice(options)
        if behavior == "invalid":
            body |= rng.choice(INVALID_FIELDS)
        else:
            body["stream"] = behavior != "non-streaming"
        choice_count = body.get("n", 1)

        async with semaphore, session.post("/v1/completions", json=body) as response:
            if behavior == "invalid":
                assert response.status == 400
                counts.rejected_requests += 1
                return
            assert response.status == 200
            counts.accepted_sequences += choice_count
            # The engine learns of disconnects and stop strings late, from the API process.
            if behavior == "disconnect" or "stop" in body:
                counts.max_unreceived_tokens += choice_count * body["max_tokens"]

            if behavior == "disconnect":
                counts.disconnected_sequences += choice_count
                if seed % 2:
                    await response.content.readany()
                else:
                    await asyncio.sleep(0)
                response.close()
            elif behavior == "non-streaming":
                completion = await response.json()
                assert all(choice["finish_reason"] for choice in completion["choices"])
                counts.received_tokens += completion["usage"]["completion_tokens"]
            else:
                await asyncio.sleep(rng.random() if behavior == "stall" else 0)
                data = await response.read()
                stream = ResponseStream()
                stream.feed_bytes(data)
                assert not stream.error and data.endswith(b"[DONE]\n\n")
                assert data.count(b'"finish_reason":"') == choice_count
                counts.received_tokens += data.count(b'"choices"')

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(send_request(session, seed) for seed in seeds))


def test_every_request_has_one_outcome_and_nothing_leaks(server):
    counts = ClientCounts()
    rss_bytes = []  # after each round
    for round_index in range(3):
        asyncio.run(send_requests(server.url, range(round_index, REQUEST_COUNT, 3), counts))
        server.wait_until_idle()
        processes = (psutil.Process(server.process.pid), server.engine_process)
        rss_bytes.append(sum(process.memory_info().rss for process in processes))

    def count_outcomes(*outcomes):
        return sum(server.get_metric("requests_total", outcome=outcome) for outcome in outcomes)

    assert count_outcomes("stop", "length", "abort") == counts.accepted_sequences
    assert count_outcomes("rejected") == counts.rejected_requests
    assert 0 < count_outcomes("abort") <= counts.disconnected_sequences
    assert count_outcomes("error") == 0
    assert server.get_metric("e2e_request_latency_seconds_count") == count_outcomes(
        "stop", "length"
    )
    unreceived_tokens = server.get_metric("generation_tokens_total") - counts.received_tokens
    assert 0 <= unreceived_tokens <= counts.max_unreceived_tokens
    assert server.get_metric("num_preemptions_total") > 0
    assert server.get_metric("prefix_cache_hits_total") > 0
    assert server.get_metric("engine_restarts_total") == 0
    assert rss_bytes[2] - rss_bytes[1] < 15e6


def test_the_token_counter_equals_the_tokens_that_clients_received(server):
    server.wait_until_idle()
    counts = ClientCounts()
    tokens_before = server.get_metric("generation_tokens_total")
    behaviors = ["non-streaming", "streaming", "invalid"]
    options = [fields for fields in SAMPLING_OPTIONS if "stop" not in fields]
    asyncio.run(send_requests(server.url, range(100), counts, behaviors, options))
    server.wait_until_idle()
    assert server.get_metric("generation_tokens_total") - tokens_before == counts.received_tokens


def test_schemathesis_finds_no_500_and_responses_match_the_schema(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [BIN_DIRECTORY / "schemathesis", "run", f"{server.url}/openapi.json"]
    command += ["--checks", checks, "--phases", "coverage,fuzzing"]
    command += ["--max-examples", "15", "--seed", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
