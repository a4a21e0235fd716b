"""Generates traffic: users who wait for each response (closed loop), or arrivals (open loop)."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self

from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_client.stream import ResponseStream
from batchscope_loadtest.workloads.workload import (
    PROMPT_FORMATS,
    RequestWorkload,
    generate_poisson_arrivals,
    scale_output_length,
)

ERROR_BACKOFF_SECONDS = 0.25
MAX_IN_FLIGHT_REQUESTS = 10_000


class TrafficGenerator:
    """An async context manager that cancels all its tasks and their requests on exit."""

    def __init__(
        self,
        client: CompletionClient,
        workload: RequestWorkload,
        on_request_start: Callable[[ResponseStream], None] = lambda stream: None,
    ) -> None:
        self.client = client
        self.workload = workload
        self.on_request_start = on_request_start
        self.tasks: set[asyncio.Task[None]] = set()
        self.completed_request_counts: list[int] = []  # by user index; empty in an open loop

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    def start_closed_loop(self, user_count: int) -> None:
        self.completed_request_counts = [0] * user_count
        for user_index in range(user_count):
            self.spawn_task(self._run_user(user_index))

    def start_open_loop(self, request_rate: float) -> None:
        self.spawn_task(self._run_poisson_arrivals(request_rate))

    def spawn_task(self, coroutine: Coroutine[object, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def send_request(self, body: dict[str, Any], stream: ResponseStream) -> None:
        """Send one open-loop request, or fail `stream` beyond `MAX_IN_FLIGHT_REQUESTS`."""
        if len(self.tasks) > MAX_IN_FLIGHT_REQUESTS + 1:  # one task schedules the arrivals
            stream.close(f"not sent: {MAX_IN_FLIGHT_REQUESTS} requests were already open")
        else:
            await self.client.stream_completion(body, stream)

    async def _run_user(self, user_index: int) -> None:
        while True:
            body = self.workload.generate_request()
            if not self.completed_request_counts[user_index]:
                # Stagger the first output lengths, or all users would stay synchronized.
                user_count = len(self.completed_request_counts)
                body = scale_output_length(body, fraction=(user_index + 1) / user_count)
            stream = ResponseStream()
            self.on_request_start(stream)
            await self.client.stream_completion(body, stream)
            self.completed_request_counts[user_index] += 1
            if stream.error:
                await asyncio.sleep(ERROR_BACKOFF_SECONDS)

    async def _run_poisson_arrivals(self, request_rate: float) -> None:
        for arrival_time in generate_poisson_arrivals(request_rate):
            await asyncio.sleep(arrival_time - time.perf_counter())
            stream = ResponseStream(arrival_time=arrival_time)
            self.on_request_start(stream)
            self.spawn_task(self.send_request(self.workload.generate_request(), stream))


async def detect_prompt_format(
    client: CompletionClient, workload: RequestWorkload, rejection_hint: str = ""
) -> None:
    """Set `workload.prompt_format` to the first of `PROMPT_FORMATS` that the server accepts.

    Raises `ClientError` if every format fails, with `rejection_hint` after an HTTP 400 or 422.
    """
    # Custom prompts are sent unchanged in any format, so one probe is enough.
    prompt_formats = PROMPT_FORMATS[:1] if workload.custom_prompts else PROMPT_FORMATS
    errors = []
    for prompt_format in prompt_formats:
        workload.prompt_format = prompt_format
        probe_body = scale_output_length(workload.generate_request(), fraction=0)
        stream = await client.stream_completion(probe_body)
        if not stream.error:
            return
        errors.append(stream.error)
    reasons = "; ".join(dict.fromkeys(error.rstrip(".") for error in errors))
    message = f"The server does not take this workload: {reasons}."
    if "HTTP 400" in reasons or "HTTP 422" in reasons:
        message += rejection_hint
    raise ClientError(message)
