"""The asynchronous HTTP client."""

import time
from collections.abc import Callable
from typing import Any, Self

import aiohttp

from batchscope_client.endpoint import (
    CONNECT_TIMEOUT_SECONDS,
    READ_TIMEOUT_SECONDS,
    RESPONSE_TIMEOUT_SECONDS,
    ApiEndpoint,
    describe_connection_failure,
    find_root_cause,
    get_max_tokens,
    get_request_path,
)
from batchscope_client.stream import ResponseStream


class CompletionClient(ApiEndpoint):
    """Use as `async with CompletionClient(url) as client`, which also discovers the API."""

    last_response_time = 0.0  # when the server last sent any bytes, on `time.perf_counter`
    connection_refused = False  # a connection was refused: nothing listened on the port

    async def __aenter__(self) -> Self:
        self.session = aiohttp.ClientSession(
            headers=self.headers,
            # One connection per request: some servers close an idle one just as it is reused.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(
                sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS
            ),
        )
        self.connection_refused = False
        try:
            await self.discover_api()
        except BaseException:
            await self.session.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.session.close()

    async def discover_api(self) -> None:
        """Select the base URL that serves /models, and a default model. Raises `ClientError`."""
        status_codes = []
        for base_url in self.base_urls:
            status_code, body = await self.fetch_url(self.build_url(base_url, "/models"))
            if self.try_load_model_list(base_url, body):
                return
            status_codes.append(status_code)
        self.handle_missing_model_list(status_codes)

    async def fetch_url(self, url: str) -> tuple[int, bytes]:
        """GET `url` and return the status code and body. A failed connection is a `ClientError`."""
        timeout = aiohttp.ClientTimeout(total=RESPONSE_TIMEOUT_SECONDS)
        try:
            async with self.session.get(url, timeout=timeout) as response:
                self.last_response_time = time.perf_counter()
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise self.make_connection_error(error) from None

    async def stream_completion(
        self,
        body: dict[str, Any],
        stream: ResponseStream | None = None,
        on_text: Callable[[str], object] = lambda text: None,
    ) -> ResponseStream:
        """Send a completion or chat request. A failure is stored in `stream.error`, not raised."""
        stream = stream or ResponseStream()
        stream.max_tokens = get_max_tokens(body)
        try:
            for base_url in self.base_urls:
                url = self.build_url(base_url, get_request_path(body))
                async with self.session.post(url, json=self.build_payload(body)) as response:
                    if self.confirm_base_url(base_url, response.status):
                        await self._read_response(response, stream, on_text)
                        break
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(find_root_cause(error), ConnectionRefusedError):
                self.connection_refused = True
            stream.close(describe_connection_failure(error))
        return stream

    async def _read_response(
        self,
        response: aiohttp.ClientResponse,
        stream: ResponseStream,
        on_text: Callable[[str], object],
    ) -> None:
        if response.status != 200:
            stream.record_http_error(response.status, await response.read())
            return
        async for data in response.content.iter_any():
            self.last_response_time = time.perf_counter()
            if text := stream.feed_bytes(data):
                on_text(text)
            if stream.is_done:
                break
        if text := stream.close():
            on_text(text)
