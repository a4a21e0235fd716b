"""A burst of concurrent requests, timed from the first request to the last response."""

import asyncio
import random
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp

from batchscope_client.endpoint import ApiEndpoint, get_request_path
from batchscope_loadtest.workloads.workload import SYNTHETIC_TOKEN_IDS, SYNTHETIC_WORDS

TIMEOUT_SECONDS = 900

RequestBody = dict[str, Any]
BodyFactory = Callable[[], RequestBody]


class BurstResult(NamedTuple):
    tokens_per_second: float  # output tokens
    seconds: float


def make_random_token_ids(count: int) -> list[int]:
    return random.choices(SYNTHETIC_TOKEN_IDS, k=count)


def make_body_factory(prompt_tokens: int, output_tokens: int, **options: object) -> BodyFactory:
    """Returns a factory of request bodies with random prompts. `options` override their fields.
    With `chat=True`, the prompt is one message of `prompt_tokens` words."""

    def make_body() -> RequestBody:
        body: RequestBody = {
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if options.get("chat"):
            content = " ".join(random.choices(SYNTHETIC_WORDS, k=prompt_tokens))
            body["messages"] = [{"role": "user", "content": content}]
        else:
            body["prompt"] = make_random_token_ids(prompt_tokens)
        return body | options

    return make_body


def run_request_burst(url: str, request_count: int, make_body: BodyFactory) -> BurstResult:
    base_url = ApiEndpoint(url).base_urls[0]

    async def send_request(session: aiohttp.ClientSession, body: RequestBody) -> int:
        """Returns the response's number of output tokens."""
        request_url = base_url + get_request_path(body)
        async with session.post(request_url, json=body, raise_for_status=True) as response:
            token_counts = re.findall(rb'"completion_tokens": ?(\d+)', await response.read())
        return int(token_counts[-1])

    async def send_requests() -> BurstResult:
        bodies = [make_body() for _ in range(request_count)]
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            start_time = time.perf_counter()
            token_counts = await asyncio.gather(*(send_request(session, body) for body in bodies))
            seconds = time.perf_counter() - start_time
        return BurstResult(tokens_per_second=sum(token_counts) / seconds, seconds=seconds)

    return asyncio.run(send_requests())


def measure_throughput(url: str, request_count: int, make_body: BodyFactory) -> float:
    return run_request_burst(url, request_count, make_body).tokens_per_second
