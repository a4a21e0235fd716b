"""Parses a response body into chunks: server-sent events (SSE), or one non-streamed JSON body.

The structs accept the variations of many OpenAI-compatible servers, so every field is optional.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

UTF8_BOM = b"\xef\xbb\xbf"


class ChunkDelta(msgspec.Struct):
    """A chat choice's `delta`, or its whole `message` in a non-streamed response."""

    role: str | None = None
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None

    @property
    def has_tool_call(self) -> bool:
        return bool(self.tool_calls or self.function_call)

    def extract_texts(self) -> tuple[str | None, str]:
        """Return the content text and the auxiliary text (reasoning and tool calls).

        The content text is None if the delta has no text field, and "" if the field is empty.
        """
        content = self.content
        auxiliary_text = self.reasoning_content or self.reasoning or ""
        has_empty_reasoning = "" in (self.reasoning, self.reasoning_content)
        if content is None and (self.tool_calls or has_empty_reasoning):
            content = ""
        if isinstance(content, list):
            auxiliary_text += _join_field_values(content, "thinking")
            content = _join_field_values(content, "text")
        if self.has_tool_call:
            calls = [call.get("function") or call.get("custom") for call in self.tool_calls or ()]
            calls.append(self.function_call)
            for key in ("name", "arguments", "input"):
                auxiliary_text += _join_field_values(calls, key)
        return self.refusal or content, auxiliary_text


def _join_field_values(parts: list[Any], key: str) -> str:
    """Concatenate `part[key]` over the objects in `parts`. A value may itself be a part list."""
    values = [part.get(key) or "" for part in parts if isinstance(part, dict)]
    return "".join(
        _join_field_values(value, "text") if isinstance(value, list) else str(value)
        for value in values
    )


class ChunkChoice(msgspec.Struct):
    """A completion sets `text`, a streamed chat `delta`, and a non-streamed chat `message`."""

    index: int | None = None
    text: str | None = None
    delta: ChunkDelta | None = None
    message: ChunkDelta | None = None
    finish_reason: str | None = None


class ChunkTokenDetails(msgspec.Struct):
    """The `completion_tokens_details` object of `usage`."""

    reasoning_tokens: int | None = None


class ChunkUsage(msgspec.Struct):
    """The token counts that the server reports."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: ChunkTokenDetails | None = None


class ResponseChunk(msgspec.Struct):
    """The JSON payload of one server-sent event, or of a whole non-streamed response."""

    choices: list[ChunkChoice] | None = None
    usage: ChunkUsage | None = None
    object: str | None = None
    model: Any = None
    error: Any = None
    message: Any = None  # the message of an error that is not nested under `error`

    @property
    def error_message(self) -> str | None:
        error = self.error
        if not error and self.object == "error":
            error = self.message
        if isinstance(error, dict):
            error = error.get("message") or error
        return str(error) if error else None


_CHUNK_DECODER = msgspec.json.Decoder(ResponseChunk)


def _try_parse_chunk(payload: bytes) -> ResponseChunk | None:
    try:
        return _CHUNK_DECODER.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _make_invalid_payload_chunk(payload: bytes) -> ResponseChunk:
    return ResponseChunk(error=f"not a completion: {payload[:100].decode(errors='replace')}")


def extract_error_message(body: bytes) -> str:
    """Return the message of a JSON error `body`, or else the start of `body` as text."""
    chunk = _try_parse_chunk(body) or ResponseChunk()
    return str(chunk.error_message or chunk.message or body[:200].decode(errors="replace").strip())


class ChunkReader:
    """An incremental parser that detects from the first bytes whether the body is SSE."""

    def __init__(self) -> None:
        self.is_done = False  # the server signaled the end of the response
        self._is_sse: bool | None = None  # None until a non-whitespace byte arrives
        self._buffer = b""
        self._event_type = b""
        self._unparsed_event_data = b""

    def feed_bytes(self, data: bytes) -> Iterator[ResponseChunk]:
        """Buffer `data`, and yield the chunks that are now complete."""
        self._buffer += data
        if self._is_sse is None:
            stripped_buffer = self._buffer.lstrip(UTF8_BOM + b" \r\n")
            if stripped_buffer:
                self._buffer = stripped_buffer
                self._is_sse = stripped_buffer[:1] not in b"{[<"
        if self._is_sse:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                if chunk := self._parse_sse_line(line.strip()):
                    yield chunk

    def flush_buffer(self) -> Iterator[ResponseChunk]:
        """Yield the chunks that remain in the buffer when the connection ends."""
        if self._is_sse or self._is_sse is None:
            yield from self.feed_bytes(b"\n")
            return
        chunk = _try_parse_chunk(self._buffer)
        self.is_done = True
        if chunk and (chunk.choices or chunk.error_message):
            yield chunk
        else:
            yield _make_invalid_payload_chunk(self._buffer)

    def _parse_sse_line(self, line: bytes) -> ResponseChunk | None:
        if not line:  # a blank line ends the event
            unparsed_data = self._unparsed_event_data
            self._unparsed_event_data = b""
            self._event_type = b""
            return _make_invalid_payload_chunk(unparsed_data) if unparsed_data else None
        field, _, value = line.partition(b":")
        value = value.lstrip()
        if field == b"event":
            self._event_type = value
        elif field == b"error" or (field == b"data" and self._event_type == b"error"):
            return ResponseChunk(error=extract_error_message(value) or "an error event")
        elif field == b"data" and value == b"[DONE]":
            self.is_done = True
        elif field == b"data" and self._event_type != b"ping":
            # Parse now: waiting for the event's blank line could delay the token's timestamp.
            event_data = self._unparsed_event_data + value
            chunk = _try_parse_chunk(event_data)
            self._unparsed_event_data = b"" if chunk else event_data
            return chunk
        return None
