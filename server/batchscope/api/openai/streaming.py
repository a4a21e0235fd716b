"""The HTTP responses that run a generation and send its output, streamed or as one body.

A response owns its generation: the sequences are submitted when Starlette calls the response, and
are aborted if the client disconnects.
"""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchscope.api.http.body import ARRIVAL_TIME_SCOPE_KEY
from batchscope.api.http.errors import build_error_body
from batchscope.api.openai.generation import RequestGeneration, TokenDelta
from batchscope.api.openai.input_processing import ProcessedRequest
from batchscope.api.openai.output_formatting import ResponseFormatter
from batchscope.api.openai.request_schemas import GenerationRequest
from batchscope.api.service import InferenceService
from batchscope.api.tool_calling.grammar_validation import GRAMMAR_VALIDATOR

MAX_DELTAS_PER_WRITE = 128
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # disables response buffering in nginx
]
DONE_EVENT = b"data: [DONE]\n\n"
encode_json = msgspec.json.Encoder().encode


class GenerationResponse(Response):
    """Manages the lifetime of a generation. A subclass implements `produce_response`."""

    def __init__(self, service: InferenceService, processed_request: ProcessedRequest) -> None:
        super().__init__()
        self.service = service
        self.sequence_inputs = processed_request.sequence_inputs
        self.grammar = processed_request.grammar

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # No header has been sent yet, so an invalid grammar or a full queue can still raise
        # ApiError and become an HTTP error status.
        if self.grammar:
            await GRAMMAR_VALIDATOR.validate_grammar(self.grammar)
        generation = RequestGeneration(self.service)
        disconnect_task = asyncio.create_task(_abort_on_disconnect(generation, receive))
        try:
            generation.submit(self.sequence_inputs, arrival_time=scope[ARRIVAL_TIME_SCOPE_KEY])
            self.sequence_inputs = []  # otherwise each queued prompt would be in memory twice
            response = await self.produce_response(generation, send)
            if response is not None:
                await response(scope, receive, send)
        finally:
            disconnect_task.cancel()
            generation.release_resources()

    async def produce_response(self, generation: RequestGeneration, send: Send) -> Response | None:
        """Consumes the deltas of `generation`, and returns the response to send.

        Returns None if the output was already streamed through `send`, or if the client has
        disconnected. Raises ApiError if the generation fails before anything has been sent.
        """
        raise NotImplementedError

    @staticmethod
    async def collect_deltas(generation: RequestGeneration) -> list[list[TokenDelta]] | None:
        """Waits for all sequences to finish, and returns the deltas of each choice.

        Returns None if the client has disconnected. Raises ApiError if a sequence has failed.
        """
        deltas_by_choice: list[list[TokenDelta]] = [[] for _ in generation.choices]
        while deltas := await generation.wait_for_deltas(MAX_DELTAS_PER_WRITE):
            for delta in deltas:
                deltas_by_choice[delta.choice_index].append(delta)
        if generation.error:
            raise generation.error
        is_complete = all(deltas and deltas[-1].finish_reason for deltas in deltas_by_choice)
        return deltas_by_choice if is_complete else None


class CompletionResponse(GenerationResponse):
    """The response to a completion or chat request. `formatter_class` selects the JSON format."""

    def __init__(
        self,
        service: InferenceService,
        processed_request: ProcessedRequest,
        body: GenerationRequest,
        formatter_class: type[ResponseFormatter],
    ) -> None:
        super().__init__(service, processed_request)
        # `body` is not retained: a parsed prompt takes ten times the memory of its token ids.
        self.choices_per_prompt = body.n
        self.is_streaming = body.stream
        self.stream_options = body.stream_options
        self.formatter_class = formatter_class
        sampling_params = processed_request.sequence_inputs[0].sampling_params
        self.has_logprobs = sampling_params.logprobs is not None
        self.has_prompt_logprobs = sampling_params.return_prompt_logprobs

    async def produce_response(self, generation: RequestGeneration, send: Send) -> Response | None:
        formatter = self.formatter_class(generation, self.choices_per_prompt, self.is_streaming)
        if not self.is_streaming:
            return await self._build_full_response(generation, formatter)
        # In a separate task, each token resumes only this coroutine and not the middleware stack.
        await asyncio.create_task(self._stream_events(generation, formatter, send))
        return None

    async def _build_full_response(
        self, generation: RequestGeneration, formatter: ResponseFormatter
    ) -> Response | None:
        deltas_by_choice = await self.collect_deltas(generation)
        if deltas_by_choice is None:
            return None

        def encode_body() -> bytes:
            choices = [
                msgspec.Raw(encode_json(formatter.build_choice(deltas)))
                for deltas in deltas_by_choice
            ]
            completion_tokens = sum(deltas[-1].num_generated_tokens for deltas in deltas_by_choice)
            usage = formatter.build_usage(completion_tokens)
            return encode_json({**formatter.envelope, "choices": choices, "usage": usage})

        body = await _run_encoder(encode_body, use_thread=self.has_logprobs)
        return Response(body, media_type="application/json")

    async def _stream_events(
        self, generation: RequestGeneration, formatter: ResponseFormatter, send: Send
    ) -> None:
        """Sends one server-sent event for each token, then any error or usage, then [DONE]."""
        completion_tokens = 0

        def encode_deltas(deltas: list[TokenDelta]) -> bytes:
            nonlocal completion_tokens
            events = []
            for delta in deltas:
                if delta.num_generated_tokens > 0:  # 0 if the prompt is only echoed
                    completion_tokens += 1
                chunk = {**formatter.envelope, "choices": [formatter.build_choice([delta])]}
                if self.stream_options.continuous_usage_stats:
                    chunk["usage"] = formatter.build_usage(completion_tokens)
                events.append(_encode_event(chunk))
            return b"".join(events)

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while deltas := await generation.wait_for_deltas(MAX_DELTAS_PER_WRITE):
            body = await _run_encoder(
                partial(encode_deltas, deltas), use_thread=self.has_prompt_logprobs
            )
            await send({"type": "http.response.body", "body": body, "more_body": True})

        final_event = b""
        if generation.error:
            final_event = _encode_event(build_error_body(generation.error))
        elif self.stream_options.include_usage:
            usage = formatter.build_usage(completion_tokens)
            final_event = _encode_event({**formatter.envelope, "choices": [], "usage": usage})
        await send({"type": "http.response.body", "body": final_event + DONE_EVENT})


class ProbabilitiesResponse(GenerationResponse):
    """The next-token distribution, for the live page's playground."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # One request at a time, since each distribution costs the engine several milliseconds.
        async with self.service.probabilities_lock:
            await super().__call__(scope, receive, send)

    async def produce_response(self, generation: RequestGeneration, send: Send) -> Response | None:
        if await self.collect_deltas(generation) is None:
            return None
        probabilities = generation.choices[0].probabilities
        if probabilities is None:
            return None

        def describe_token(token_id: int) -> dict[str, int | str]:
            text, _ = self.service.tokenizer.get_token_text_and_bytes(token_id)
            return {"id": token_id, "text": text}

        body = {
            "tokens": [
                {**describe_token(token_id), "raw": raw_probability, "shaped": final_probability}
                for token_id, raw_probability, final_probability in zip(
                    probabilities.token_ids,
                    probabilities.raw_probabilities,
                    probabilities.processed_probabilities,
                )
            ],
            "survivors": probabilities.candidate_count,
            "rolls": [describe_token(token_id) for token_id in probabilities.sampled_token_ids],
        }
        return Response(encode_json(body), media_type="application/json")


async def _abort_on_disconnect(generation: RequestGeneration, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.abort()
    generation.pending_deltas.clear()


async def _run_encoder(encode: Callable[[], bytes], use_thread: bool) -> bytes:
    """Encoding thousands of logprobs on the event loop would visibly stall the other streams."""
    if use_thread:
        return await asyncio.to_thread(encode)
    return encode()


def _encode_event(payload: object) -> bytes:
    return b"data: " + encode_json(payload) + b"\n\n"
