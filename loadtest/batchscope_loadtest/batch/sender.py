"""Sends batch requests, and retries transient failures with exponential backoff."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from batchscope_client import ClientError
from batchscope_client.chunks import extract_error_message
from batchscope_client.client import CompletionClient
from batchscope_client.endpoint import CONNECT_TIMEOUT_SECONDS, describe_connection_failure
from batchscope_client.formatting import strip_control_characters
from batchscope_loadtest.batch.input_file import BatchRequest
from batchscope_loadtest.batch.output_file import BatchResult, build_result
from batchscope_loadtest.workloads.liveness import ServerUnavailableError, check_server_reachable

RETRYABLE_STATUS_CODES = (408, 429, 502, 503, 504)
# The other retryable codes may also be a proxy's response to one long request.
OVERLOAD_STATUS_CODES = (429, 503)
MIN_ISOLATED_FAILURES = 5
INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 5.0
# A non-streamed response may take hours in a full batch, so `monitor_liveness` detects a hang.
NO_READ_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS)


@dataclass
class BatchRequestSender:
    """The retry state that all workers of a `BatchJob` share."""

    client: CompletionClient
    model: str | None  # overrides the `model` of every request
    retry_timeout_seconds: float
    on_message: Callable[[str], object]
    retry_count: int = 0
    _response_count: int = 0  # responses with a status that is not retryable
    _failing_since: float | None = None  # the time of the first failure after the last response
    # A cancellation handle for each attempt, the oldest first
    _in_flight_attempts: list[asyncio.Timeout] = field(default_factory=list)

    async def send_request(self, request: BatchRequest) -> BatchResult:
        """Retry `request` until it has a result. Raises `ClientError` if the run must stop."""
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        previous_response_count = self._response_count
        # The times at which `request` failed while other requests were getting responses
        isolated_failure_times: list[float] = []
        while True:
            retry_after_header = ""
            is_overloaded = False
            attempt = asyncio.timeout(None)
            self._in_flight_attempts.append(attempt)
            try:
                async with attempt:
                    response, response_bytes = await self._post_request(request)
                if response.status not in RETRYABLE_STATUS_CODES:
                    self._failing_since = None
                    self._response_count += 1
                    return self._convert_response(request, response, response_bytes)
                cause = _describe_http_error(response, response_bytes)
                retry_after_header = response.headers.get("Retry-After", "")
                is_overloaded = response.status in OVERLOAD_STATUS_CODES
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = describe_connection_failure(error)
            finally:
                is_oldest_attempt = attempt is self._in_flight_attempts[0]
                self._in_flight_attempts.remove(attempt)

            if self._response_count > previous_response_count and not is_overloaded:
                isolated_failure_times.append(time.perf_counter())
            previous_response_count = self._response_count
            if self._should_abandon_request(isolated_failure_times):
                location = request.location.title()
                message = f"{location}: it kept failing while others did not: {cause}."
                return build_result(request, error={"code": "no_response", "message": message})
            self._record_failure(f"{request.location}: {cause}", is_oldest_attempt)

            retry_after_seconds = 0.0
            if retry_after_header.isdecimal():
                retry_after_seconds = min(float(retry_after_header), self.retry_timeout_seconds)
            await asyncio.sleep(retry_after_seconds + backoff_seconds * random.uniform(0.5, 1))
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    async def monitor_liveness(self) -> None:
        """Raise `ClientError` if the server hangs or its network is down: no attempt then fails."""
        unreachable_since = 0.0  # 0 while the server is reachable
        while True:
            await asyncio.sleep(1)
            try:
                await check_server_reachable(self.client)
            except ServerUnavailableError as error:
                if not unreachable_since:
                    unreachable_since = time.perf_counter()
                if time.perf_counter() - unreachable_since >= self.retry_timeout_seconds:
                    raise self._make_timeout_error(str(error)) from None
                continue
            if unreachable_since:  # the server has recovered, but may have lost its requests
                self._cancel_in_flight_attempts()
            unreachable_since = 0.0

    def _cancel_in_flight_attempts(self) -> None:
        for attempt in self._in_flight_attempts:
            with contextlib.suppress(RuntimeError):  # raised if `attempt` is already ending
                attempt.reschedule(0)

    async def _post_request(self, request: BatchRequest) -> tuple[aiohttp.ClientResponse, bytes]:
        client = self.client
        body = request.body or {}
        body = body | {"model": self.model or body.get("model") or client.model}
        for base_url in client.base_urls:
            async with client.session.post(
                client.build_url(base_url, request.url_path),
                json=body,
                allow_redirects=False,
                timeout=NO_READ_TIMEOUT,
            ) as response:
                response_bytes = await response.read()
            client.last_response_time = time.perf_counter()
            is_retryable = response.status in RETRYABLE_STATUS_CODES
            if is_retryable or client.confirm_base_url(base_url, response.status):
                break
        return response, response_bytes

    def _convert_response(
        self, request: BatchRequest, response: aiohttp.ClientResponse, response_bytes: bytes
    ) -> BatchResult:
        """Build the result. A 401 or a redirect raises `ClientError`: all requests would fail."""
        if response.status == 401 or 300 <= response.status < 400:
            remedy = "--api-key" if response.status == 401 else "--url, as no redirect is followed"
            cause = _describe_http_error(response, response_bytes)
            raise ClientError(f"{self.client.public_url} answered {cause}. Check {remedy}.")
        body = _parse_json_object(response_bytes)
        if response.status == 200 and (not body or body.get("error")):
            cause = extract_error_message(response_bytes)
            message = f"{request.location.title()}: the server's reply is no result: {cause}"
            return build_result(request, error={"code": "invalid_response", "message": message})
        request_id = response.headers.get("X-Request-Id") or body.get("id") or request.result_id
        return build_result(
            request,
            response={
                "status_code": response.status,
                "request_id": request_id,
                "body": body or {"error": {"message": extract_error_message(response_bytes)}},
            },
        )

    def _should_abandon_request(self, isolated_failure_times: list[float]) -> bool:
        """Retried forever, requests that always fail would occupy all workers, on every resume."""
        if len(isolated_failure_times) < MIN_ISOLATED_FAILURES:
            return False
        failing_seconds = isolated_failure_times[-1] - isolated_failure_times[0]
        return failing_seconds >= self.retry_timeout_seconds

    def _record_failure(self, cause: str, is_oldest_attempt: bool) -> None:
        """Count a retry, and raise `ClientError` after `retry_timeout_seconds` of only failures.

        Only the oldest attempt can raise, because the server may be busy with an older attempt.
        """
        now = time.perf_counter()
        if not self.retry_count:
            self.on_message(f"Trying again after a failure at {cause}.")
        self.retry_count += 1
        if self._failing_since is None:
            self._failing_since = now
        if is_oldest_attempt and now - self._failing_since >= self.retry_timeout_seconds:
            raise self._make_timeout_error(f"the last failure was at {cause}")

    def _make_timeout_error(self, cause: str) -> ClientError:
        return ClientError(
            f"{self.client.public_url} gave no result for {self.retry_timeout_seconds:g} s "
            f"(--wait-seconds); {cause}. See its log."
        )


def _describe_http_error(response: aiohttp.ClientResponse, response_bytes: bytes) -> str:
    description = f"HTTP {response.status}: {extract_error_message(response_bytes)}"
    return strip_control_characters(description).rstrip(".: ")


def _parse_json_object(data: bytes) -> dict[str, Any]:
    """Return {} if `data` is not a JSON object."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
