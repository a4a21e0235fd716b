"""An OpenAI-compatible server with known timing, which streams in each way that real servers do.

`run_in_virtual_time` runs the server and its client on a virtual clock, so measured latencies are
exact on any machine. As a context manager, `MockServer` serves other processes in real time, and
records when it sent each chunk.
"""

import asyncio
import contextlib
import functools
import json
import selectors
import ssl
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest.mock import patch

import aiohttp

from support.servers import require_executable

TOKEN_TEXT = "word "
HANG_SECONDS = 1e6
LATE_CHUNK_DELAY_SECONDS = 0.1


@dataclass
class MockServer:
    """The fields up to `ssl_context` configure the server. The rest record what happened."""

    ttft: float = 0.2  # in seconds, like the next two
    tpot: float = 0.02
    tpot_per_user: float = 0.0  # added to `tpot` for each other open request
    max_concurrency: int = 10_000  # further requests are queued
    text_field: str = "content"  # or "reasoning", "reasoning_content", "tool_calls", "parts"
    # Which chunks carry the role: "first", "alone" (an immediate chunk with no text) or "always"
    role_mode: str = "first"
    tokens_per_chunk: int = 1
    first_chunk_tokens: int | None = None  # defaults to `tokens_per_chunk`
    empty_token_interval: int = 0  # every nth token has empty text
    # If set, the last token is EOS. Its chunk comes after a "step", "at once", or is "unsent".
    eos_mode: str | None = None
    # Where finish_reason is sent: "joined" to the last text chunk, "separate" or "late"
    finish_mode: str = "joined"
    usage_mode: str | None = "last"  # or "late", "joined", "continuous", "zeros"
    hidden_reasoning_tokens: int = 0  # counted in usage, but never sent
    keep_alive: str | None = None  # "comment", "ping", "delta" or "blank"
    newline: str = "\n"
    done_mode: str | None = "sent"  # or "lingers": the connection stays open after [DONE]
    chunked: bool = True
    non_streaming: bool = False
    max_output_tokens: int | None = None  # overrides a larger max_tokens
    max_context_tokens: int | None = None  # longer requests get a 400; /models omits the limit
    # How a response fails halfway: "event", "named event", "flat", "abort" or "cut"
    failure_mode: str | None = None
    failure_interval: int = 1  # every nth request fails
    # What happens once `outage_request_count` requests are open: "exits", "hangs" or "502"
    outage_mode: str | None = None
    outage_request_count: int = 2
    path_prefix: str = "/v1"
    lists_models: bool = True
    chat_only: bool = False
    model: str = "mock"  # the name in response chunks
    ssl_context: ssl.SSLContext | None = None

    requests: list = field(default_factory=list)  # the body of each completion request
    request_headers: list = field(default_factory=list)  # each with its request line
    sent_chunks: list = field(default_factory=list)  # (send time, token count)
    # For each response, its start time followed by the send time of each text chunk
    response_timestamps: list = field(default_factory=list)
    open_request_count: int = 0
    is_down: bool = False

    def __post_init__(self):
        self.batch_semaphore = asyncio.Semaphore(self.max_concurrency)

    async def handle_connection(self, reader, writer):
        try:
            first_byte = await reader.readexactly(1)
            if first_byte not in b"GP":  # neither GET nor POST, such as a TLS handshake
                write_json_response(writer, 400, "Not HTTP")
                return
            headers = (first_byte + await reader.readuntil(b"\r\n\r\n")).decode()
            self.request_headers.append(headers)
            body = None
            if words_after_length := headers.lower().partition("content-length:")[2].split():
                body = json.loads(await reader.readexactly(int(words_after_length[0])))
            path = headers.split()[1].partition("?")[0]
            await self.route_request(path, body, writer)
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def route_request(self, path, body, writer):
        completion_paths = [f"{self.path_prefix}/chat/completions"]
        if not self.chat_only:
            completion_paths.append(f"{self.path_prefix}/completions")

        if self.is_down and self.outage_mode == "hangs":
            await asyncio.sleep(HANG_SECONDS)
        elif self.is_down:
            write_json_response(writer, 502, "Bad gateway")
        elif path == f"{self.path_prefix}/models" and self.lists_models:
            write_json_response(writer, 200, {"data": [{"id": "mock"}]})
        elif body and self.exceeds_context(body):
            error = {"message": "the request exceeds the context size"}
            write_json_response(writer, 400, {"error": error})
        elif path in completion_paths:
            self.requests.append(body)
            self.open_request_count += 1
            try:
                async with self.batch_semaphore:
                    await self.generate_response(body, writer)
            finally:
                self.open_request_count -= 1
        else:
            write_json_response(writer, 404, {"detail": "Not Found"})

    def exceeds_context(self, body):
        if not self.max_context_tokens:
            return False
        return len(body["prompt"]) + body["max_tokens"] > self.max_context_tokens

    async def generate_response(self, body, writer):
        if self.outage_mode and self.open_request_count >= self.outage_request_count:
            self.is_down = True
            if self.outage_mode == "exits":
                self.server.close()
        response = MockResponse(self, body, writer)
        self.response_timestamps.append(response.timestamps)
        if self.non_streaming:
            await response.send_json()
        else:
            await response.send_stream()

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        start = asyncio.start_server(self.handle_connection, "127.0.0.1", 0, ssl=self.ssl_context)
        self.server = asyncio.run_coroutine_threadsafe(start, self.loop).result()
        port = self.server.sockets[0].getsockname()[1]
        scheme = "https" if self.ssl_context else "http"
        self.url = f"{scheme}://127.0.0.1:{port}"
        return self

    def __exit__(self, *exc_info):
        async def stop_server():
            self.server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop_server(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


class MockResponse:
    """Writes the response to one completion request, as the server's fields specify."""

    def __init__(self, server, body, writer):
        self.server = server
        self.writer = writer
        self.is_chat = "messages" in body
        self.choice_count = body.get("n", 1)
        max_tokens = body.get("max_tokens") or body["max_completion_tokens"]
        self.output_tokens = min(max_tokens, server.max_output_tokens or max_tokens)
        stops_early = server.eos_mode or self.output_tokens < max_tokens
        self.finish_reason = "stop" if stops_early else "length"
        self.should_fail = (
            server.failure_mode is not None
            and len(server.requests) % server.failure_interval == 0
            and self.output_tokens > 1
        )
        self.timestamps = [time.perf_counter()]

    async def send_json(self):
        await asyncio.sleep(self.server.ttft + self.server.tpot * (self.output_tokens - 1))
        text = TOKEN_TEXT * self.output_tokens
        content = {"message": self.build_delta(text)} if self.is_chat else {"text": text}
        body = {
            "choices": [{"finish_reason": self.finish_reason, **content}],
            "usage": self.build_usage(self.output_tokens),
        }
        self.server.sent_chunks.append((time.perf_counter(), self.output_tokens))
        write_json_response(self.writer, 200, body)

    async def send_stream(self):
        server = self.server
        framing = "Transfer-Encoding: chunked" if server.chunked else "Connection: close"
        self.writer.write(
            f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n{framing}\r\n\r\n".encode()
        )
        if server.role_mode == "alone" and self.is_chat:
            self.write_chunk("", generated_tokens=0, include_role=True)

        text_tokens = self.output_tokens
        if server.eos_mode and self.output_tokens > 1:
            text_tokens -= 1
        text_ends_response = server.finish_mode == "joined" and (
            server.eos_mode == "unsent" or text_tokens == self.output_tokens
        )

        sent_tokens = 0
        while sent_tokens < text_tokens:
            is_first = sent_tokens == 0
            chunk_tokens = server.tokens_per_chunk
            if is_first and server.first_chunk_tokens:
                chunk_tokens = server.first_chunk_tokens
            chunk_tokens = min(chunk_tokens, text_tokens - sent_tokens)
            await self.wait_for_chunk(sent_tokens, chunk_tokens)

            if server.is_down:
                if server.outage_mode == "hangs":
                    await asyncio.sleep(HANG_SECONDS)
                return
            if self.should_fail and sent_tokens >= text_tokens // 2:
                if server.failure_mode == "cut":
                    return
                self.write_failure(sent_tokens)
                break

            sent_tokens += chunk_tokens
            text = TOKEN_TEXT * chunk_tokens
            if server.empty_token_interval and sent_tokens % server.empty_token_interval == 0:
                text = ""
            is_final = text_ends_response and sent_tokens == text_tokens
            self.timestamps.append(time.perf_counter())
            server.sent_chunks.append((self.timestamps[-1], chunk_tokens))
            self.write_chunk(
                text,
                generated_tokens=self.output_tokens if is_final else sent_tokens,
                finish_reason=self.finish_reason if is_final else None,
                include_role=is_first and server.role_mode == "first",
            )
        else:
            if not text_ends_response:
                await self.send_finish_chunk()
            await self.send_usage_chunk()

        if server.done_mode:
            self.write_text("data: [DONE]\n\n")
        await asyncio.sleep(HANG_SECONDS if server.done_mode == "lingers" else 0)
        self.write_text("")  # in chunked encoding, an empty chunk ends the body

    async def wait_for_chunk(self, sent_tokens, chunk_tokens):
        """Sleep until the next chunk is due, sending a keep-alive halfway if one is configured."""
        server = self.server
        step_seconds = server.tpot + server.tpot_per_user * (server.open_request_count - 1)
        delay_seconds = step_seconds * chunk_tokens if sent_tokens else server.ttft
        if server.keep_alive:
            delay_seconds /= 2
            await asyncio.sleep(delay_seconds)
            self.write_keep_alive(sent_tokens)
        await asyncio.sleep(delay_seconds)
        await self.writer.drain()

    async def send_finish_chunk(self):
        delay_seconds = 0
        text = None
        if self.server.eos_mode == "step":
            delay_seconds += self.server.tpot
            text = ""
        if self.server.finish_mode == "late":
            delay_seconds += LATE_CHUNK_DELAY_SECONDS
        await asyncio.sleep(delay_seconds)
        self.write_chunk(text, self.output_tokens, self.finish_reason)

    async def send_usage_chunk(self):
        usage_mode = self.server.usage_mode
        await asyncio.sleep(LATE_CHUNK_DELAY_SECONDS if usage_mode == "late" else 0)
        if usage_mode in ("last", "late", "continuous", "zeros"):
            self.write_event(choices=[], usage=self.build_usage(self.output_tokens))

    def write_keep_alive(self, generated_tokens):
        match self.server.keep_alive:
            case "comment":
                self.write_text(": keep-alive\n\ndata:\n\n")
            case "ping":
                self.write_text("event: ping\ndata: 12:00\n\n")
            case "delta":
                self.write_event(choices=[{"delta": {}}])
            case "blank":
                self.write_chunk("", generated_tokens)
            case unknown:
                raise ValueError(f"Unknown keep_alive {unknown!r}")

    def write_failure(self, generated_tokens):
        match self.server.failure_mode:
            case "event":
                self.write_event(error={"message": "it broke"})
            case "named event":
                self.write_text("event: error\ndata: it broke\n\n")
            case "flat":
                self.write_event(object="error", message="it broke")
            case "abort":
                self.write_chunk("", generated_tokens, finish_reason="abort")
            case unknown:
                raise ValueError(f"Unknown failure_mode {unknown!r}")

    def write_chunk(self, text, generated_tokens, finish_reason=None, include_role=False):
        """Write one event for each choice. If `text` is None, a chat delta has no text field."""
        usage_mode = self.server.usage_mode
        usage = None
        if usage_mode == "continuous" or (usage_mode == "joined" and finish_reason):
            usage = self.build_usage(generated_tokens)
        elif usage_mode == "zeros":
            usage = self.build_usage(0)

        if self.is_chat:
            delta = {}
            if include_role or self.server.role_mode == "always":
                delta["role"] = "assistant"
            if text is not None:
                delta |= self.build_delta(text)
            content = {"delta": delta}
        else:
            content = {"text": text or ""}
        for index in range(self.choice_count):
            choice = {"index": index, "finish_reason": finish_reason, **content}
            self.write_event(choices=[choice], usage=usage)

    def write_event(self, **fields):
        self.write_text(f"data: {json.dumps(fields | {'model': self.server.model})}\n\n")

    def write_text(self, text):
        data = text.replace("\n", self.server.newline).encode()
        self.writer.write(b"%x\r\n%b\r\n" % (len(data), data) if self.server.chunked else data)

    def build_usage(self, tokens_per_choice):
        reasoning_tokens = self.server.hidden_reasoning_tokens
        return {
            "prompt_tokens": 7,
            "completion_tokens": tokens_per_choice * self.choice_count + reasoning_tokens,
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }

    def build_delta(self, text):
        if self.server.text_field == "tool_calls":
            return {"content": None, "tool_calls": [{"index": 0, "function": {"arguments": text}}]}
        if self.server.text_field == "parts":
            return {"content": [{"type": "text", "text": text}]}
        return {self.server.text_field: text}


def make_tls_mock_server(directory, **options):
    """Return a TLS `MockServer`, and write its self-signed certificate to `directory`/cert.pem."""
    cert_path = directory / "cert.pem"
    key_path = directory / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
    command = [require_executable("openssl"), *request.split()]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert_path, "-keyout", key_path]
    subprocess.run(command, check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(cert_path, key_path)
    return MockServer(ssl_context=ssl_context, **options)


def write_json_response(writer, status, body):
    data = json.dumps(body, indent=1).encode()
    headers = f"HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write(headers.encode() + data)


class VirtualTimeSelector(selectors.DefaultSelector):
    """Advances `now` to the next timer when no socket is ready. Unix sockets have no latency."""

    now = 0.0

    def select(self, timeout=None):
        ready_events = super().select(0)
        if not ready_events:
            self.now += timeout
        return ready_events


def run_in_virtual_time(mock, coroutine):
    """Run `coroutine` on a virtual clock. Every aiohttp connection, to any URL, goes to `mock`."""
    selector = VirtualTimeSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now

    async def serve_and_run(socket_path):
        mock.server = await asyncio.start_unix_server(
            mock.handle_connection, socket_path, backlog=1000, cleanup_socket=False
        )
        with contextlib.closing(mock.server):
            return await coroutine

    def run_event_loop(socket_path):
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(serve_and_run(socket_path))

    with tempfile.TemporaryDirectory() as directory:
        socket_path = f"{directory}/s"
        with (
            patch("time.perf_counter", loop.time),
            patch("time.process_time", lambda: 0.0),
            patch("aiohttp.TCPConnector", functools.partial(aiohttp.UnixConnector, socket_path)),
            ThreadPoolExecutor(1) as pool,  # Playwright keeps a loop running in the main thread
        ):
            return pool.submit(run_event_loop, socket_path).result()
