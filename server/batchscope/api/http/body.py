"""Reads and validates JSON request bodies within size limits, without blocking the event loop."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from batchscope.api.http.errors import ApiError

MAX_JSON_DEPTH = 64
MAX_OPENING_BRACKETS = 200_000
MAX_OBJECT_KEYS = 4096
SMALL_BODY_BYTES = 4096  # up to this size, processing costs less than a switch to a thread
LARGE_BODY_BYTES = 128 << 10

# The key in a request's ASGI scope of the `time.monotonic()` at which its body was complete. The
# latency metrics start there, so that they include parsing, tokenization and grammar validation.
ARRIVAL_TIME_SCOPE_KEY = "batchscope.arrival_time"

SizeClass = Literal["small", "medium", "large"]

# One thread for each size class, so that a burst of large bodies neither takes the model's cores
# nor queues ahead of ordinary prompts. Small bodies are processed on the event loop.
_EXECUTOR_BY_SIZE_CLASS = {"medium": ThreadPoolExecutor(1), "large": ThreadPoolExecutor(1)}
_LOCK_BY_SIZE_CLASS = {"medium": asyncio.Lock(), "large": asyncio.Lock()}


def _get_size_class(body: bytes) -> SizeClass:
    if len(body) <= SMALL_BODY_BYTES:
        return "small"
    return "medium" if len(body) <= LARGE_BODY_BYTES else "large"


async def run_in_thread_if_large[*Args, Result](
    request: Request, function: Callable[[*Args], Result], *args: *Args
) -> Result:
    """Calls `function(*args)` in a worker thread, or inline if the body of `request` is small."""
    size_class = _get_size_class(await request.body())
    if size_class == "small":
        return function(*args)
    executor = _EXECUTOR_BY_SIZE_CLASS[size_class]
    return await asyncio.get_running_loop().run_in_executor(executor, function, *args)


def parse_json_body[Model: BaseModel](body: bytes, schema: type[Model]) -> Model:
    """Raises ApiError if `body` is not a JSON object, exceeds a limit or violates `schema`."""
    if body.count(b"[") + body.count(b"{") > MAX_OPENING_BRACKETS:
        raise ApiError(f"The body has more than {MAX_OPENING_BRACKETS} opening brackets.")
    try:
        document = json.loads(body)
    except RecursionError:
        raise ApiError(f"The body is nested more than {MAX_JSON_DEPTH} deep.") from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ApiError("The body must be a JSON object.")
    if len(document) > MAX_OBJECT_KEYS:
        raise ApiError(f"The body has more than {MAX_OBJECT_KEYS} fields.")
    for field, value in document.items():
        _validate_json_values([field, value], field, depth=1)
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        raise ApiError.from_validation_error(error) from None


def _validate_json_values(values: list[Any], request_field: str, depth: int) -> None:
    """Recursively rejects deep nesting, objects with too many keys, and lone surrogates."""
    if depth > MAX_JSON_DEPTH:
        raise ApiError(f"is nested more than {MAX_JSON_DEPTH} deep.", request_field)
    if set(map(type, values)).isdisjoint((str, list, dict)):
        return  # the fast path for a list of token ids
    for value in values:
        if isinstance(value, str):
            try:
                value.encode()
            except UnicodeEncodeError:
                raise ApiError("contains an unpaired UTF-16 surrogate.", request_field) from None
        elif isinstance(value, list):
            _validate_json_values(value, request_field, depth + 1)
        elif isinstance(value, dict):
            if len(value) > MAX_OBJECT_KEYS:
                raise ApiError(f"has an object of more than {MAX_OBJECT_KEYS} keys.", request_field)
            _validate_json_values([*value, *value.values()], request_field, depth + 1)


class JsonRequest(Request):
    """Gives FastAPI an already validated body, so that FastAPI does not block the event loop."""

    def __init__(self, request: Request, schema: type[BaseModel] | None) -> None:
        # `curl -d` sends JSON with a form's Content-Type, so the header is overridden. Protection
        # against cross-site requests comes from AccessControlMiddleware, not from this header.
        headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self.schema = schema
        self.cached_body = b""

    async def body(self) -> bytes:
        if not self.cached_body:
            self.cached_body = await self._read_body(self.app.state.service.settings.max_body_bytes)
        return self.cached_body

    async def json(self) -> BaseModel:
        assert self.schema is not None
        return await run_in_thread_if_large(self, parse_json_body, await self.body(), self.schema)

    async def _read_body(self, max_body_bytes: int) -> bytes:
        content_length = int(self.headers.get("content-length", 0))
        body = bytearray()
        if content_length <= max_body_bytes:
            try:
                async for chunk in self.stream():
                    body += chunk
                    if len(body) > max_body_bytes:
                        break
            except ClientDisconnect:
                raise ApiError("The client disconnected before the end of the body.") from None
        if max(content_length, len(body)) > max_body_bytes:
            raise ApiError(f"The body is larger than {max_body_bytes} bytes.", status_code=413)
        if not body:
            raise ApiError("The body is empty. Send a JSON object.")
        return bytes(body)


class JsonRoute(APIRoute):
    """Uses JsonRequest. The endpoint's `body` parameter, if any, must be a pydantic model."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()
        schema = get_type_hints(self.endpoint).get("body")

        async def handle_request(raw_request: Request) -> Response:
            request = JsonRequest(raw_request, schema)
            if schema is None:
                return await default_handler(request)
            size_class = _get_size_class(await request.body())
            raw_request.scope[ARRIVAL_TIME_SCOPE_KEY] = time.monotonic()
            if size_class == "small":
                return await default_handler(request)
            # A parsed body is many times larger than its JSON, so the lock allows only one parsed
            # body of each size class at a time.
            async with _LOCK_BY_SIZE_CLASS[size_class]:
                return await default_handler(request)

        return handle_request
