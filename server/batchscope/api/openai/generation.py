"""One HTTP request's sequences, from submission to the text of each token."""

import asyncio
import logging
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from batchscope.api.http.errors import ApiError
from batchscope.api.service import InferenceService
from batchscope.api.tokenization.detokenizer import IncrementalDetokenizer, StopStringFilter
from batchscope.api.tokenization.tokenizer import Tokenizer
from batchscope.api.tool_calling.call_parser import ParsedToolCall
from batchscope.api.tool_calling.output_parser import OutputParser
from batchscope.api.tool_calling.output_spec import PLAIN_TEXT_SPEC, OutputSpec
from batchscope.protocol import Logprob, SequenceOutput, TokenProbabilities
from batchscope.scheduler.sequence import SamplingParams


@dataclass(frozen=True)
class SequenceInput:
    """One sequence to generate, and how to turn its tokens into text."""

    prompt_token_ids: Sequence[int]
    sampling_params: SamplingParams
    stop_strings: Sequence[str] = ()
    is_continuation: bool = True  # the output continues the prompt's text, as in a completion
    echo_text: str = ""  # goes before the output
    is_echo_decoded: bool = False  # the prompt came as token ids
    output_spec: OutputSpec = PLAIN_TEXT_SPEC
    min_tokens_before_stop: int = 0  # stop strings within this many tokens are ignored


class TokenDelta(NamedTuple):
    """What one token added to a choice."""

    choice_index: int
    text: str
    logprobs: list[Logprob]  # the prompt's logprobs come with the first delta
    finish_reason: str | None
    num_generated_tokens: int
    text_offset: int  # where the token begins in the generated text
    reasoning: str = ""
    tool_calls: Sequence[ParsedToolCall] = ()


class SequenceOutputProcessor:
    """Turns one sequence's tokens into deltas: text, cut at stop strings, and tool calls."""

    def __init__(
        self, tokenizer: Tokenizer, choice_index: int, sequence_input: SequenceInput
    ) -> None:
        self.tokenizer = tokenizer
        self.choice_index = choice_index
        self.num_prompt_tokens = len(sequence_input.prompt_token_ids)
        # The supervisor keeps the prompt. Only prompt logprobs need a second copy.
        if not sequence_input.sampling_params.return_prompt_logprobs:
            sequence_input = replace(sequence_input, prompt_token_ids=())
        self.sequence_input = sequence_input

        self.detokenizer = IncrementalDetokenizer(tokenizer, sequence_input.is_continuation)
        self.stop_filter = StopStringFilter(sequence_input.stop_strings)
        output_spec = sequence_input.output_spec
        self.parser = OutputParser(output_spec) if output_spec.needs_parser else None
        self.skipped_token_ids: Container[int] = tokenizer.special_tokens
        if self.parser or sequence_input.sampling_params.grammar:
            # These need the text of some special tokens, such as a tool call's markers.
            self.skipped_token_ids = tokenizer.skipped_token_ids

        self.prompt_logprobs: list[Logprob] = []
        self.num_generated_tokens = 0
        self.num_cached_tokens = 0
        self.probabilities: TokenProbabilities | None = None

    def process_output(self, output: SequenceOutput) -> TokenDelta | None:
        """Returns None for an output that holds only prompt logprobs."""
        if output.token_id is None:
            self.prompt_logprobs += output.logprobs
            return None

        text = ""
        logprobs = output.logprobs
        if not self.num_generated_tokens:
            self.num_cached_tokens = output.num_cached_tokens
            self.probabilities = output.probabilities
            text = self.sequence_input.echo_text
            logprobs = self.prompt_logprobs + logprobs
            self.prompt_logprobs = []

        finish_reason: str | None
        if self.sequence_input.sampling_params.prompt_only:
            finish_reason = "length"
            logprobs = logprobs[:-1]
            text_offset = self.detokenizer.text_length
        else:
            self.num_generated_tokens += 1
            new_text, text_offset = self._detokenize(output.token_id, output.finish_reason)
            text += new_text
            finish_reason = "stop" if self.stop_filter.is_stopped else output.finish_reason

        delta = TokenDelta(
            choice_index=self.choice_index,
            text=text,
            logprobs=logprobs,
            finish_reason=finish_reason,
            num_generated_tokens=self.num_generated_tokens,
            text_offset=text_offset,
        )
        if not self.parser:
            return delta
        parsed = self.parser.parse_delta(text, finish_reason)
        return delta._replace(
            text=parsed.content, reasoning=parsed.reasoning, tool_calls=parsed.tool_calls
        )

    def _detokenize(self, token_id: int, finish_reason: str | None) -> tuple[str, int]:
        """Returns the text that is now known not to start a stop string, and the token's offset."""
        visible_text = ""
        skipped_text = ""
        if finish_reason == "stop" or token_id in self.skipped_token_ids:
            skipped_text, _ = self.tokenizer.get_token_text_and_bytes(token_id)
            text_offset = self.detokenizer.text_length
        else:
            visible_text = self.detokenizer.decode_token(token_id)
            text_offset = self.detokenizer.last_token_offset
        is_last_token = finish_reason is not None
        if is_last_token:
            visible_text += self.detokenizer.flush()
        can_stop = self.num_generated_tokens > self.sequence_input.min_tokens_before_stop
        text = self.stop_filter.filter_text(visible_text, is_last_token, skipped_text, can_stop)
        return text, text_offset


class RequestGeneration:
    """One HTTP request's sequences. Call `submit`, then `wait_for_deltas` until it returns nothing,
    and always `release_resources`. Deltas are buffered here, so a slow client delays no other."""

    def __init__(self, service: InferenceService) -> None:
        self.service = service
        self.choices: list[SequenceOutputProcessor] = []
        self.sequence_ids: list[int] = []
        self.num_prompt_tokens = 0
        self.num_reserved_sequences = 0
        self.num_unfinished_sequences = 0
        self.pending_deltas: deque[TokenDelta] = deque()
        self.update_event = asyncio.Event()
        self.error: ApiError | None = None

    def submit(self, sequence_inputs: Sequence[SequenceInput], arrival_time: float) -> None:
        """Sends the sequences to the engine. Raises ApiError if the queue has no capacity."""
        service = self.service
        num_prompt_tokens = sum(len(item.prompt_token_ids) for item in sequence_inputs)
        service.reserve_quota(len(sequence_inputs), num_prompt_tokens)
        self.num_reserved_sequences = len(sequence_inputs)
        self.num_prompt_tokens = num_prompt_tokens
        self.num_unfinished_sequences = len(sequence_inputs)
        request_id = next(service.request_id_counter)
        for choice_index, sequence_input in enumerate(sequence_inputs):
            processor = SequenceOutputProcessor(service.tokenizer, choice_index, sequence_input)
            self.choices.append(processor)
            sequence_id = service.submit_sequence(
                prompt_token_ids=sequence_input.prompt_token_ids,
                sampling_params=sequence_input.sampling_params,
                on_output=partial(self._handle_output, processor),
                request_id=request_id,
                arrival_time=arrival_time,
            )
            self.sequence_ids.append(sequence_id)

    async def wait_for_deltas(self, max_count: int) -> list[TokenDelta]:
        """Returns up to `max_count` deltas; none once the request has ended for any reason."""
        if self.pending_deltas:
            await asyncio.sleep(0)  # so that one request's backlog does not block the event loop
        while not self.pending_deltas and self.num_unfinished_sequences:
            self.update_event.clear()
            await self.update_event.wait()
        count = min(max_count, len(self.pending_deltas))
        return [self.pending_deltas.popleft() for _ in range(count)]

    def abort(self) -> None:
        for sequence_id in self.sequence_ids:
            self.service.abort_sequence(sequence_id)
        self.num_unfinished_sequences = 0
        self.update_event.set()

    def release_resources(self) -> None:
        self.abort()
        self.service.release_quota(self.num_reserved_sequences, self.num_prompt_tokens)

    def _handle_output(
        self, processor: SequenceOutputProcessor, output: SequenceOutput
    ) -> str | None:
        """The sequences' OutputHandler. It runs in the loop that serves every request."""
        if self.error:
            return "abort"
        if output.error:
            self._fail(output.error)
            return "error"
        try:
            delta = processor.process_output(output)
        except Exception:
            logging.exception("A token could not be turned into text")
            self._fail("A token could not be turned into text.")
            return "error"
        if delta is None:
            return None
        self.pending_deltas.append(delta)
        if delta.finish_reason:
            self.num_unfinished_sequences -= 1
        self.update_event.set()
        return delta.finish_reason

    def _fail(self, message: str) -> None:
        status_code = 503 if self.service.rejection_reason else 500
        self.error = ApiError(message, status_code=status_code)
        # The other sequences are aborted once the service has finished delivering this report.
        asyncio.get_running_loop().call_soon(self.abort)
