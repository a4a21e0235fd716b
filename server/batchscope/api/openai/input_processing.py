"""Converts a parsed request into the sequences that the engine will generate.

Each `process_*_request` function tokenizes the prompt, checks it against the loaded model's limits,
and builds one `SequenceInput` for each choice. It raises ApiError if the request is invalid.
These functions may run in a worker thread, and submit nothing to the engine.
"""

import dataclasses
import secrets
from array import array
from collections.abc import Sequence
from typing import NamedTuple, cast

import msgspec

from batchscope.api.http.errors import ApiError
from batchscope.api.openai.generation import SequenceInput
from batchscope.api.openai.request_schemas import (
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    ProbabilitiesRequest,
)
from batchscope.api.service import InferenceService
from batchscope.api.tool_calling.grammar_builder import OutputGrammar
from batchscope.api.tool_calling.output_spec import OutputSpec, build_chat_output_spec
from batchscope.scheduler.sequence import SamplingParams

DEFAULT_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
MAX_SEQUENCES_PER_REQUEST = 1024
MAX_LOGPROB_VALUES = 1_000_000  # in one response
# Separates the seeds of a request's choices: choice 1 of seed 0 must not equal choice 0 of seed 1.
SEED_STRIDE = 0x9E3779B97F4A7C15

Prompt = str | list[int]  # text, or token ids


class ProcessedRequest(NamedTuple):
    """The result of input processing."""

    sequence_inputs: list[SequenceInput]  # in choice order: `n` consecutive inputs for each prompt
    grammar: OutputGrammar | None = None  # not compiled yet; streaming.py validates it


def process_completion_request(
    service: InferenceService, body: CompletionRequest
) -> ProcessedRequest:
    output_spec = OutputSpec(json_schema=body.response_format.get_enforced_schema())
    grammar = _build_grammar(service, output_spec)

    prompts = _get_prompts(body)
    max_sequences = min(MAX_SEQUENCES_PER_REQUEST, service.settings.max_queue)
    if len(prompts) * body.n > max_sequences:
        raise ApiError(
            f"{len(prompts)} prompts times {body.n} is more than {max_sequences} sequences.", "n"
        )

    sequence_inputs = []
    for prompt in prompts:
        sequence_inputs += _process_completion_prompt(service, body, prompt, output_spec)
    return _finalize_request(service, body, sequence_inputs, grammar)


def process_chat_request(
    service: InferenceService, body: ChatCompletionRequest
) -> ProcessedRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("needs logprobs to be true.", "top_logprobs")
    if body.n > service.settings.max_queue:
        raise ApiError(f"exceeds --max-queue ({service.settings.max_queue}).", "n")

    chat_template = service.chat_template
    max_model_len = service.engine_info.max_model_len
    prompt = chat_template.render_prompt(body.messages, options=body, max_tokens=max_model_len)
    output_spec = build_chat_output_spec(
        body, prompt.reasoning_mode, chat_template.tool_call_format
    )
    grammar = _build_grammar(service, output_spec)

    # By default, a chat may fill the context, as long as its logprobs stay within their limit.
    default_max_tokens = max_model_len
    if body.logprobs:
        logprob_values_per_step = body.n * (body.top_logprobs + 1)
        default_max_tokens = min(max_model_len, MAX_LOGPROB_VALUES // logprob_values_per_step)
    max_tokens = _resolve_max_tokens(
        service,
        body,
        num_prompt_tokens=len(prompt.token_ids),
        prompt_field="messages",
        default_max_tokens=default_max_tokens,
    )

    sampling_params = _build_sampling_params(
        service,
        body,
        max_tokens=max_tokens,
        eos_token_ids=service.tokenizer.eos_token_ids | chat_template.end_of_turn_token_ids,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    sequence_input = SequenceInput(
        prompt_token_ids=array("i", prompt.token_ids),
        sampling_params=sampling_params,
        stop_strings=_get_stop_strings(body, output_spec),
        is_continuation=False,
        output_spec=output_spec,
        min_tokens_before_stop=body.min_tokens,
    )
    return _finalize_request(service, body, _expand_choices(sequence_input, body), grammar)


def process_probabilities_request(
    service: InferenceService, body: ProbabilitiesRequest
) -> ProcessedRequest:
    """Builds a one-token sequence that returns the next-token distribution, for the playground."""
    _require_real_model(service, request_field=None)
    token_ids = service.tokenizer.encode(body.prompt, service.engine_info.max_model_len)
    _validate_sequence_length(
        service, num_prompt_tokens=len(token_ids), num_output_tokens=1, prompt_field="prompt"
    )
    sampling_params = SamplingParams(
        max_tokens=1,
        temperature=body.temperature,
        top_k=_normalize_top_k(body.top_k, service.tokenizer.vocab_size),
        top_p=body.top_p,
        min_p=body.min_p,
        return_probabilities=True,
        record_metrics=False,
    )
    return ProcessedRequest([SequenceInput(token_ids, sampling_params)])


def _get_prompts(body: CompletionRequest) -> Sequence[Prompt]:
    """Returns a list of prompts, whether `body.prompt` is one prompt or a batch of prompts."""
    is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    return cast(Sequence[Prompt], body.prompt if is_batch else [body.prompt])


def _process_completion_prompt(
    service: InferenceService, body: CompletionRequest, prompt: Prompt, output_spec: OutputSpec
) -> list[SequenceInput]:
    """Returns the `body.n` sequences that continue `prompt`."""
    tokenizer = service.tokenizer
    if isinstance(prompt, str):
        token_ids = tokenizer.encode(
            prompt,
            max_tokens=service.engine_info.max_model_len,
            add_special_tokens=body.add_special_tokens,
        )
    else:
        token_ids = tokenizer.validate_token_ids(prompt, "prompt")

    max_tokens = _resolve_max_tokens(
        service,
        body,
        num_prompt_tokens=len(token_ids),
        prompt_field="prompt",
        default_max_tokens=DEFAULT_COMPLETION_MAX_TOKENS,
        is_echo=body.echo,
    )

    echo_text = ""
    if body.echo:
        echo_text = prompt if isinstance(prompt, str) else tokenizer.decode(token_ids)

    sampling_params = _build_sampling_params(
        service,
        body,
        # The engine always samples at least one token. With `prompt_only`, that token is discarded.
        max_tokens=max(max_tokens, 1),
        prompt_only=max_tokens == 0,
        eos_token_ids=tokenizer.eos_token_ids,
        logprobs=body.logprobs,
        return_prompt_logprobs=body.echo and body.logprobs is not None,
    )
    sequence_input = SequenceInput(
        prompt_token_ids=array("i", token_ids),
        sampling_params=sampling_params,
        stop_strings=_get_stop_strings(body, output_spec),
        echo_text=echo_text,
        is_echo_decoded=body.echo and not isinstance(prompt, str),
        output_spec=output_spec,
        min_tokens_before_stop=body.min_tokens,
    )
    return _expand_choices(sequence_input, body)


def _resolve_max_tokens(
    service: InferenceService,
    body: GenerationRequest,
    num_prompt_tokens: int,
    prompt_field: str,
    default_max_tokens: int,
    is_echo: bool = False,
) -> int:
    """Returns the maximum number of tokens to generate.

    An explicit `max_tokens` that does not fit after the prompt is rejected, whereas
    `default_max_tokens` is reduced to fit.
    """
    max_tokens = body.max_completion_tokens or body.max_tokens
    if max_tokens == 0 and not is_echo:
        raise ApiError("must be at least 1, unless the prompt is echoed.", "max_tokens")
    max_sequence_length = _validate_sequence_length(
        service,
        num_prompt_tokens=num_prompt_tokens,
        num_output_tokens=1 if max_tokens is None else max_tokens,
        prompt_field=prompt_field,
    )
    if max_tokens is None:
        num_available_tokens = max_sequence_length - num_prompt_tokens
        max_tokens = min(max(default_max_tokens, body.min_tokens), num_available_tokens)
    if body.min_tokens > max_tokens:
        raise ApiError(f"{body.min_tokens} is more than max_tokens, {max_tokens}.", "min_tokens")
    return max_tokens


def _validate_sequence_length(
    service: InferenceService, num_prompt_tokens: int, num_output_tokens: int, prompt_field: str
) -> int:
    """Rejects an empty prompt or too long a sequence, and returns the maximum sequence length."""
    if not num_prompt_tokens:
        raise ApiError("has no tokens.", prompt_field)
    engine_info = service.engine_info
    if engine_info.max_model_len <= engine_info.kv_tokens:
        max_sequence_length = engine_info.max_model_len
        limit_name = "context"
    else:
        max_sequence_length = engine_info.kv_tokens
        limit_name = "whole KV cache"
    sequence_length = num_prompt_tokens + num_output_tokens
    if sequence_length > max_sequence_length:
        raise ApiError(
            f"{num_prompt_tokens} prompt tokens and {num_output_tokens} to generate make "
            f"{sequence_length}, but the {limit_name} holds {max_sequence_length}.",
            param=prompt_field if num_prompt_tokens >= max_sequence_length else "max_tokens",
        )
    return max_sequence_length


def _build_sampling_params(
    service: InferenceService,
    body: GenerationRequest,
    max_tokens: int,
    eos_token_ids: set[int],
    logprobs: int | None,
    return_prompt_logprobs: bool = False,
    prompt_only: bool = False,
) -> SamplingParams:
    """Sets everything but the seed (`_expand_choices`) and the grammar (`_apply_grammar`)."""
    tokenizer = service.tokenizer
    if logprobs is not None:
        _require_real_model(service, request_field="logprobs")
    logit_bias = {int(token_id): bias for token_id, bias in body.logit_bias.items()}
    tokenizer.validate_token_ids(list(logit_bias), "logit_bias")
    stop_token_ids = frozenset(tokenizer.validate_token_ids(body.stop_token_ids, "stop_token_ids"))
    if not body.ignore_eos:
        stop_token_ids |= eos_token_ids
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        stop_token_ids=stop_token_ids,
        temperature=body.temperature,
        top_k=_normalize_top_k(body.top_k, tokenizer.vocab_size),
        top_p=body.top_p,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=logit_bias or None,
        logprobs=logprobs,
        return_prompt_logprobs=return_prompt_logprobs,
        prompt_only=prompt_only,
        cache_salt=body.cache_salt,
    )


def _normalize_top_k(top_k: int, vocab_size: int) -> int:
    """Returns 0, which disables top-k filtering, for every `top_k` that excludes no token."""
    return top_k if 0 < top_k < vocab_size else 0


def _require_real_model(service: InferenceService, request_field: str | None) -> None:
    if not service.engine_info.has_logits:
        raise ApiError(
            "A simulated model has no probabilities. Serve a real one for them.", request_field
        )


def _get_stop_strings(body: GenerationRequest, output_spec: OutputSpec) -> list[str]:
    if not output_spec.allows_free_text:
        return []  # a stop string would truncate the JSON
    return [body.stop] if isinstance(body.stop, str) else body.stop


def _expand_choices(sequence_input: SequenceInput, body: GenerationRequest) -> list[SequenceInput]:
    """Returns `body.n` copies of `sequence_input` that differ only in their seeds."""
    sequence_inputs = []
    for choice_index in range(body.n):
        if body.seed is None:
            seed = secrets.randbits(64)
        else:
            seed = (body.seed + choice_index * SEED_STRIDE) % 2**64
        sampling_params = msgspec.structs.replace(sequence_input.sampling_params, seed=seed)
        sequence_inputs.append(dataclasses.replace(sequence_input, sampling_params=sampling_params))
    return sequence_inputs


def _build_grammar(service: InferenceService, output_spec: OutputSpec) -> OutputGrammar | None:
    """Returns the grammar that enforces `output_spec`, or None if the output is unconstrained."""
    if not service.engine_info.has_logits:
        if not output_spec.allows_free_text:
            raise ApiError(
                "A simulated model writes neither JSON nor tool calls. Serve a real one for them.",
                param="tool_choice" if output_spec.is_tool_call_required else "response_format",
            )
        return None
    return OutputGrammar(output_spec) if output_spec.needs_grammar else None


def _finalize_request(
    service: InferenceService,
    body: GenerationRequest,
    sequence_inputs: list[SequenceInput],
    grammar: OutputGrammar | None,
) -> ProcessedRequest:
    """Applies `grammar` to every sequence, and checks the limit on the response's logprobs."""
    if grammar:
        sequence_inputs = _apply_grammar(service, body, sequence_inputs, grammar)
    _validate_logprob_count(sequence_inputs)
    return ProcessedRequest(sequence_inputs, grammar)


def _apply_grammar(
    service: InferenceService,
    body: GenerationRequest,
    sequence_inputs: list[SequenceInput],
    grammar: OutputGrammar,
) -> list[SequenceInput]:
    # A grammar can reach a state that allows no more text, so an EOS token must remain available
    # even with `ignore_eos`. That option only postpones the EOS, by raising `min_tokens`.
    stop_token_ids = frozenset(
        service.tokenizer.grammar_eos_token_ids | service.chat_template.end_of_turn_token_ids
    )
    if grammar.output_spec.allows_free_text:
        stop_token_ids = stop_token_ids.union(body.stop_token_ids)

    constrained_inputs = []
    for sequence_input in sequence_inputs:
        max_tokens = sequence_input.sampling_params.max_tokens
        sampling_params = msgspec.structs.replace(
            sequence_input.sampling_params,
            grammar=grammar.text,
            stop_token_ids=stop_token_ids,
            min_tokens=max_tokens if body.ignore_eos else body.min_tokens,
        )
        constrained_inputs.append(
            dataclasses.replace(sequence_input, sampling_params=sampling_params)
        )
    return constrained_inputs


def _validate_logprob_count(sequence_inputs: list[SequenceInput]) -> None:
    logprob_count = 0
    for sequence_input in sequence_inputs:
        sampling_params = sequence_input.sampling_params
        if sampling_params.logprobs is None:
            continue
        position_count = sampling_params.max_tokens
        if sampling_params.return_prompt_logprobs:
            position_count += len(sequence_input.prompt_token_ids)
        # Each position has the logprob of its own token, plus the top alternatives.
        logprob_count += position_count * (sampling_params.logprobs + 1)
    if logprob_count > MAX_LOGPROB_VALUES:
        raise ApiError(
            f"the response could hold {logprob_count} logprob values, and the limit is "
            f"{MAX_LOGPROB_VALUES}. Lower max_tokens, n, or the number of alternatives.",
            "logprobs",
        )
