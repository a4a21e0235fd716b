"""`batchscope chat` and `batchscope complete`. Content goes to stdout, and the rest to stderr."""

import asyncio
import sys
from typing import Any

from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_client.endpoint import is_simulated
from batchscope_client.formatting import strip_control_characters
from batchscope_client.stream import ResponseStream


def run_completion(client: CompletionClient, prompt: str, **request_fields: object) -> None:
    asyncio.run(_print_response(client, {"prompt": prompt, **request_fields}))


def run_chat(
    client: CompletionClient,
    system_prompt: str | None,
    message: str | None,
    **request_fields: object,
) -> None:
    """Send `message`. If `message` is None, send each line of stdin as a turn of one chat."""
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def run_turn(user_text: str) -> None:
        messages.append({"role": "user", "content": user_text})
        content = asyncio.run(_print_response(client, {"messages": messages, **request_fields}))
        messages.append({"role": "assistant", "content": content})

    if message is not None:
        run_turn(message)
        return
    asyncio.run(_print_chat_banner(client))
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            run_turn(line)


async def _print_chat_banner(client: CompletionClient) -> None:
    async with client:
        print(f"Chatting with {client.model!r}. Ctrl-D ends.", file=sys.stderr)


async def _print_response(client: CompletionClient, body: dict[str, Any]) -> str:
    """Stream the response to `body` to the terminal, and return its content text."""
    content_parts = []
    is_auxiliary_line_open = False

    def print_auxiliary_text(text: str) -> None:
        nonlocal is_auxiliary_line_open
        is_auxiliary_line_open = True
        print(strip_control_characters(text), end="", file=sys.stderr, flush=True)

    def end_auxiliary_line() -> None:
        nonlocal is_auxiliary_line_open
        if is_auxiliary_line_open:
            is_auxiliary_line_open = False
            print(file=sys.stderr, flush=True)

    def print_content(text: str) -> None:
        end_auxiliary_line()
        content_parts.append(text)
        print(strip_control_characters(text), end="", flush=True)

    async with client:
        stream = ResponseStream(on_auxiliary_text=print_auxiliary_text)
        await client.stream_completion(body, stream, on_text=print_content)
    end_auxiliary_line()
    if content_parts:
        print(flush=True)
    if stream.error:
        raise ClientError(stream.error)
    print(_format_statistics(stream), file=sys.stderr)
    return "".join(content_parts)


def _format_statistics(stream: ResponseStream) -> str:
    text = "1 token" if stream.output_tokens == 1 else f"{stream.output_tokens} tokens"
    text += f", TTFT {1e3 * stream.ttft_seconds:,.0f} ms"
    if stream.tpot_seconds:
        text += f", {1 / stream.tpot_seconds:,.1f} tokens/s"
    if is_simulated(stream.model):
        text += ", simulated"
    if not stream.reported_output_tokens:
        text += "; no usage came, so chunks were counted"
    return f"[{text}]"
