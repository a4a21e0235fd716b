"""Distinguishes a server that is down from one that is only slow or overloaded."""

import asyncio
import time

from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_client.endpoint import RESPONSE_TIMEOUT_SECONDS
from batchscope_loadtest.workloads.workload import RequestWorkload, scale_output_length

MAX_PROBE_ATTEMPTS = 4
PROBE_INTERVAL_SECONDS = 1
REJECTION_STATUS_CODES = (400, 413, 422, 429)  # the server works, but rejected the request


class ServerUnavailableError(ClientError):
    """The server is down, so the current measurement says nothing about the load."""


async def check_server_reachable(client: CompletionClient) -> None:
    """Raise `ServerUnavailableError` if the server refuses connections or has gone silent."""
    if client.connection_refused:
        raise ServerUnavailableError("it refuses connections")
    last_response_time = client.last_response_time
    if time.perf_counter() - last_response_time > RESPONSE_TIMEOUT_SECONDS:
        try:  # the silence may be only a long prefill, so probe /models
            await client.fetch_url(client.build_url(client.base_urls[0], "/models"))
        except ClientError:
            if client.last_response_time == last_response_time:
                raise ServerUnavailableError("it has stopped answering") from None


async def check_server_healthy(client: CompletionClient, workload: RequestWorkload) -> None:
    """Raise `ServerUnavailableError` if one-token requests fail after the load has stopped.

    Errors under load are attributed to the load only if this check passes.
    """
    for _ in range(MAX_PROBE_ATTEMPTS):
        probe_body = scale_output_length(workload.generate_request(), fraction=0)
        stream = await client.stream_completion(probe_body)
        if not stream.error or stream.error_status_code in REJECTION_STATUS_CODES:
            return
        await asyncio.sleep(PROBE_INTERVAL_SECONDS)
    raise ServerUnavailableError(f"even a lone request fails, with {stream.error}")
