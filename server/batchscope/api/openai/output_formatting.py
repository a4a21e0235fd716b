"""Converts token deltas to OpenAI's completion and chat formats, for a full response or a chunk."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence

from batchscope.api.openai.generation import RequestGeneration, SequenceInput, TokenDelta
from batchscope.api.openai.response_schemas import (
    ChatChoice,
    ChatLogprob,
    ChatMessage,
    CompletionChoice,
    CompletionLogprobs,
    ResponseEnvelope,
    ToolCall,
    TopLogprob,
    UsageInfo,
)
from batchscope.api.tokenization.detokenizer import compute_decoded_offsets
from batchscope.api.tool_calling.call_parser import ParsedToolCall
from batchscope.protocol import Logprob


class ResponseFormatter(ABC):
    """Builds the JSON of one response. It holds state from one chunk of a stream to the next."""

    id_prefix: str
    response_object_type: str
    chunk_object_type: str

    def __init__(
        self, generation: RequestGeneration, choices_per_prompt: int, is_streaming: bool
    ) -> None:
        self.choices = generation.choices
        self.is_streaming = is_streaming
        self.tokenizer = generation.service.tokenizer
        self.first_choice_per_prompt = self.choices[::choices_per_prompt]
        self.envelope: ResponseEnvelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object_type if is_streaming else self.response_object_type,
            "created": int(time.time()),
            "model": generation.service.model_id,
        }

    def build_usage(self, completion_tokens: int) -> UsageInfo:
        """Counts each prompt once, regardless of the number of choices."""
        prompt_tokens = sum(choice.num_prompt_tokens for choice in self.first_choice_per_prompt)
        cached_tokens = sum(choice.num_cached_tokens for choice in self.first_choice_per_prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    @abstractmethod
    def build_choice(self, deltas: Sequence[TokenDelta]) -> CompletionChoice | ChatChoice:
        """Merges consecutive `deltas` of one choice into one entry of the JSON's `choices`.

        Each call advances that choice's state, so pass every delta exactly once, in order.
        """


class CompletionFormatter(ResponseFormatter):
    """The format of /v1/completions."""

    id_prefix = "cmpl"
    response_object_type = "text_completion"
    chunk_object_type = "text_completion"

    def __init__(
        self, generation: RequestGeneration, choices_per_prompt: int, is_streaming: bool
    ) -> None:
        super().__init__(generation, choices_per_prompt, is_streaming)
        self.sent_character_counts = [0] * len(self.choices)
        # By choice index: the (text offset, logprob) of each token whose text is not yet sent
        self.pending_logprobs: dict[int, deque[tuple[int, Logprob]]] = defaultdict(deque)

    def build_choice(self, deltas: Sequence[TokenDelta]) -> CompletionChoice:
        choice_index = deltas[0].choice_index
        sampling_params = self.choices[choice_index].sequence_input.sampling_params
        return {
            "index": choice_index,
            "text": "".join([delta.text for delta in deltas]),
            "logprobs": None if sampling_params.logprobs is None else self._build_logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }

    def _build_logprobs(self, deltas: Sequence[TokenDelta]) -> CompletionLogprobs:
        choice_index = deltas[0].choice_index
        sequence_input = self.choices[choice_index].sequence_input
        pending_logprobs = self.pending_logprobs[choice_index]
        logprobs: CompletionLogprobs = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }

        def append_token(
            token_id: int, offset: int, logprob: float | None, top_logprobs: dict[str, float] | None
        ) -> None:
            token_text, _ = self.tokenizer.get_token_text_and_bytes(token_id)
            logprobs["tokens"].append(token_text)
            logprobs["token_logprobs"].append(logprob)
            logprobs["top_logprobs"].append(top_logprobs)
            logprobs["text_offset"].append(min(offset, self.sent_character_counts[choice_index]))

        for delta in deltas:
            offsets = [len(sequence_input.echo_text) + delta.text_offset]
            is_first_delta = delta.num_generated_tokens <= 1
            if is_first_delta and sequence_input.sampling_params.return_prompt_logprobs:
                # The first prompt token has no preceding context, and therefore no logprob.
                first_token_id = sequence_input.prompt_token_ids[0]
                append_token(first_token_id, offset=0, logprob=None, top_logprobs=None)
                offsets = self._compute_prompt_offsets(sequence_input)[1:] + offsets
            pending_logprobs.extend(zip(offsets, delta.logprobs))
            self.sent_character_counts[choice_index] += len(delta.text)

        # Buffered text may still be removed as a stop string, which would change later offsets. A
        # logprob therefore stays pending until all text before its token has been sent.
        while pending_logprobs:
            offset, entry = pending_logprobs[0]
            if offset > self.sent_character_counts[choice_index] and not deltas[-1].finish_reason:
                break
            pending_logprobs.popleft()
            append_token(entry.token_id, offset, entry.logprob, self._build_top_logprobs(entry))
        return logprobs

    def _build_top_logprobs(self, entry: Logprob) -> dict[str, float]:
        """Maps the text of each top token, and of the sampled token, to its logprob."""
        top_logprobs: dict[str, float] = {}
        for token_id, logprob in zip(entry.top_token_ids, entry.top_logprobs):
            token_text, _ = self.tokenizer.get_token_text_and_bytes(token_id)
            top_logprobs.setdefault(token_text, logprob)  # different tokens can have the same text
        sampled_token_text, _ = self.tokenizer.get_token_text_and_bytes(entry.token_id)
        top_logprobs[sampled_token_text] = entry.logprob
        return top_logprobs

    def _compute_prompt_offsets(self, sequence_input: SequenceInput) -> list[int]:
        """Returns the character offset of each prompt token in the echoed text."""
        echo_text = sequence_input.echo_text
        if sequence_input.is_echo_decoded:
            offsets = compute_decoded_offsets(self.tokenizer, sequence_input.prompt_token_ids)
            return [min(offset, len(echo_text)) for offset in offsets]
        return self.tokenizer.compute_token_offsets(echo_text, sequence_input.prompt_token_ids)


class ChatFormatter(ResponseFormatter):
    """The format of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    response_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(
        self, generation: RequestGeneration, choices_per_prompt: int, is_streaming: bool
    ) -> None:
        super().__init__(generation, choices_per_prompt, is_streaming)
        self.output_spec = self.choices[0].sequence_input.output_spec
        self.tool_call_counts = [0] * len(self.choices)  # the calls formatted so far, by choice

    def build_choice(self, deltas: Sequence[TokenDelta]) -> ChatChoice:
        choice_index = deltas[0].choice_index
        finish_reason = deltas[-1].finish_reason
        message: ChatMessage = {"content": "".join([delta.text for delta in deltas])}
        if deltas[0].num_generated_tokens == 1:
            message = {"role": "assistant", **message}
        if self.output_spec.needs_parser:
            self._add_reasoning_and_tool_calls(message, deltas)
            if finish_reason == "stop" and self.tool_call_counts[choice_index]:
                is_legacy = self.output_spec.uses_legacy_function_call
                finish_reason = "function_call" if is_legacy else "tool_calls"

        choice: ChatChoice = {
            "index": choice_index,
            "logprobs": None,
            "finish_reason": finish_reason,
        }
        if self.is_streaming:
            choice["delta"] = message
        else:
            choice["message"] = message
        if self.choices[choice_index].sequence_input.sampling_params.logprobs is not None:
            content = [self._build_logprob(entry) for delta in deltas for entry in delta.logprobs]
            choice["logprobs"] = {"content": content}
        return choice

    def _add_reasoning_and_tool_calls(
        self, message: ChatMessage, deltas: Sequence[TokenDelta]
    ) -> None:
        if reasoning := "".join([delta.reasoning for delta in deltas]):
            message["reasoning_content"] = reasoning
        calls = [call for delta in deltas for call in delta.tool_calls]
        if not calls:
            return
        choice_index = deltas[0].choice_index
        first_call_index = self.tool_call_counts[choice_index]
        self.tool_call_counts[choice_index] += len(calls)
        if not self.is_streaming and not message["content"]:
            message["content"] = None
        if self.output_spec.uses_legacy_function_call:
            message["function_call"] = {"name": calls[0].name, "arguments": calls[0].arguments}
        else:
            message["tool_calls"] = [
                self._build_tool_call(call, call_index)
                for call_index, call in enumerate(calls, start=first_call_index)
            ]

    def _build_tool_call(self, call: ParsedToolCall, call_index: int) -> ToolCall:
        tool_call: ToolCall = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
        if call.name in self.output_spec.custom_tool_names:
            tool_call["type"] = "custom"
            tool_call["custom"] = {"name": call.name, "input": call.custom_input}
        else:
            tool_call["function"] = {"name": call.name, "arguments": call.arguments}
        if self.is_streaming:
            tool_call["index"] = call_index
        return tool_call

    def _build_logprob(self, entry: Logprob) -> ChatLogprob:
        top_logprobs = list(map(self._build_token_logprob, entry.top_token_ids, entry.top_logprobs))
        return {
            **self._build_token_logprob(entry.token_id, entry.logprob),
            "top_logprobs": top_logprobs,
        }

    def _build_token_logprob(self, token_id: int, logprob: float) -> TopLogprob:
        token_text, token_bytes = self.tokenizer.get_token_text_and_bytes(token_id)
        return {"token": token_text, "logprob": logprob, "bytes": list(token_bytes)}
