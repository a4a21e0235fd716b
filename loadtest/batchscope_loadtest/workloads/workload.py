"""Generates the request bodies and the arrival times of a load test."""

import json
import math
import random
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import msgspec
import numpy as np

from batchscope_client import ClientError
from batchscope_client.endpoint import MAX_TOKENS_FIELDS, STREAMING_FIELDS, get_max_tokens
from batchscope_loadtest.workloads.prompts import is_request_field, read_prompts

PROMPT_FORMATS = ("ids", "words", "chat")  # from the most exact length to the most widely accepted
DEFAULT_SAMPLING_PARAMS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
SYNTHETIC_TOKEN_IDS = range(1000, 30000)
# Each word is one token in common vocabularies.
SYNTHETIC_WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night "
    "point home water room mother area money story fact month lot right study book eye job word "
    "business issue side kind head house service friend father power hour game line end member law"
).split()
DEFAULT_LENGTH = "128"
MAX_LENGTH = 1_000_000
MAX_LISTED_FIELDS = 20


class LengthRange(NamedTuple):
    """An inclusive range of token counts, which is sampled uniformly."""

    min_tokens: int
    max_tokens: int

    @classmethod
    def from_text(cls, text: str, flag: str = "The length") -> Self:
        """Parse "128" or "64-512". `flag` names the option in the `ClientError` for other text."""
        if match := re.fullmatch(r"\s*(\d{1,7})\s*(?:-\s*(\d{1,7})\s*)?", text):
            min_tokens = int(match[1])
            max_tokens = int(match[2] or match[1])
            if 1 <= min_tokens <= max_tokens <= MAX_LENGTH:
                return cls(min_tokens, max_tokens)
        raise ClientError(f"{flag} is {text!r}. Give a length like 128, or a range like 64-512.")

    def __str__(self) -> str:
        if self.min_tokens == self.max_tokens:
            return str(self.min_tokens)
        return f"{self.min_tokens}-{self.max_tokens}"


@dataclass
class RequestWorkload:
    """Generates request bodies, from `custom_prompts` if there are any, or else synthetic ones."""

    prompt_length_range: LengthRange
    output_length_range: LengthRange
    prefix_fraction: float = 0.0  # the fraction of each synthetic prompt that is a shared prefix
    custom_prompts: list[dict[str, Any]] = field(default_factory=list)
    extra_body: dict[str, Any] = field(default_factory=dict)  # overrides; None removes a field
    prompt_format: str = PROMPT_FORMATS[0]  # applies to synthetic prompts
    warnings: list[str] = field(default_factory=list)  # about ignored or reinterpreted inputs

    def __post_init__(self) -> None:
        self._custom_prompt_iterator = _cycle_custom_prompts(self.custom_prompts)

    @classmethod
    def from_options(
        cls,
        prompt_length_option: str | None,
        output_length_option: str | None,
        prefix_fraction: float,
        prompts_path: Path | None,
        extra_body: str,
    ) -> Self:
        """Validate command-line options. A length option is None if the user did not set it."""
        if not 0 <= prefix_fraction <= 1:
            raise ClientError(f"--prefix-share is {prefix_fraction}. Give a share from 0 to 1.")
        if prompts_path and (prompt_length_option is not None or prefix_fraction):
            flag = "--prefix-share" if prefix_fraction else "--prompt-tokens"
            raise ClientError(f"{flag} shapes synthetic prompts. Leave it out with --prompts.")
        prompt_length_range = _parse_length_option(prompt_length_option, "--prompt-tokens")
        output_length_range = _parse_length_option(output_length_option, "--output-tokens")
        extra_fields = _parse_extra_body(extra_body)
        extra_max_tokens = get_max_tokens(extra_fields)

        warnings: list[str] = []
        custom_prompts = []
        if prompts_path:
            custom_prompts = read_prompts(
                prompts_path,
                use_recorded_lengths=output_length_option is None and not extra_max_tokens,
                on_note=warnings.append,
            )
            warnings += _collect_field_warnings(prompts_path, custom_prompts, extra_fields)
        if output_length_option is not None:
            if extra_max_tokens:
                warnings.append("--output-tokens is not used: --extra-body sets the length.")
            elif custom_prompts and all("max_tokens" in prompt for prompt in custom_prompts):
                warnings.append(
                    f"--output-tokens is not used: each line of {prompts_path} has a length."
                )
        return cls(
            prompt_length_range=prompt_length_range,
            output_length_range=output_length_range,
            prefix_fraction=prefix_fraction,
            custom_prompts=custom_prompts,
            extra_body=extra_fields,
            warnings=warnings,
        )

    def generate_request(self) -> dict[str, Any]:
        """Return the next request body, with lengths sampled from the ranges."""
        if self.custom_prompts:
            prompt_fields = next(self._custom_prompt_iterator)
        else:
            prompt_fields = self._generate_synthetic_prompt()
        output_tokens = random.randint(*self.output_length_range)
        return self._build_body(prompt_fields, output_tokens)

    def build_request(self, token_ids: np.ndarray, output_tokens: int) -> dict[str, Any]:
        """Return a request body for `token_ids`. In text formats, equal ids give equal words."""
        tokens = token_ids.tolist()
        if self.prompt_format != "ids":
            tokens = [SYNTHETIC_WORDS[token_id % len(SYNTHETIC_WORDS)] for token_id in tokens]
        return self._build_body(self._build_prompt_fields(tokens), output_tokens)

    def _build_body(self, prompt_fields: dict[str, Any], output_tokens: int) -> dict[str, Any]:
        body = (
            {"max_tokens": output_tokens, "ignore_eos": True}
            | DEFAULT_SAMPLING_PARAMS
            | prompt_fields
            | self.extra_body
        )
        # Keep a null streaming field: it stops `ApiEndpoint.build_payload` from adding the default.
        return {
            name: value
            for name, value in body.items()
            if value is not None or name in STREAMING_FIELDS
        }

    def format_description(self, mean_output_tokens: float | None = None) -> str:
        """`mean_output_tokens` is the measured output length, if it differs from the requested."""
        if self.custom_prompts:
            noun = "prompts" if len(self.custom_prompts) > 1 else "prompt"
            prompt_text = f"{len(self.custom_prompts)} own {noun}"
        else:
            prompt_text = f"{self.prompt_length_range} prompt{self.prompt_format_note}"
        requested_length = self._format_requested_output_length()
        if mean_output_tokens is None:
            output_text = f"{requested_length} output tokens"
        else:
            mean_text = f"{round(mean_output_tokens, 1):g}"
            output_text = f"{mean_text} output tokens on average (asked for: {requested_length})"
        description = f"{prompt_text} + {output_text}"
        if self.prefix_fraction:
            description += f", {100 * self.prefix_fraction:g}% common prefix"
        return description + self.extra_body_note

    @property
    def prompt_format_note(self) -> str:
        return "" if self.prompt_format == "ids" else f" (as {self.prompt_format})"

    @property
    def extra_body_note(self) -> str:
        """The fields of `extra_body`. Text values are hidden, as they may be long or secret."""
        note = ""
        for name, value in self.extra_body.items():
            value_text = json.dumps(value) if isinstance(value, int | float | None) else "set"
            note += f", {name} {value_text}"
        return note

    def __str__(self) -> str:
        return self.format_description()

    def _format_requested_output_length(self) -> str:
        if max_tokens := get_max_tokens(self.extra_body):
            return str(max_tokens)
        if "max_tokens" in self.extra_body:
            return "unlimited"
        if not self.custom_prompts:
            return str(self.output_length_range)
        lengths = []
        for prompt in self.custom_prompts:
            if "max_tokens" in prompt:
                lengths.append(prompt["max_tokens"])
            else:
                lengths.extend(self.output_length_range)
        return str(LengthRange(min(lengths), max(lengths)))

    def _generate_synthetic_prompt(self) -> dict[str, Any]:
        vocabulary = SYNTHETIC_TOKEN_IDS if self.prompt_format == "ids" else SYNTHETIC_WORDS
        prompt_length = random.randint(*self.prompt_length_range)
        prefix_length = round(prompt_length * self.prefix_fraction)
        shared_prefix = random.Random(0).choices(vocabulary, k=prefix_length)
        random_suffix = random.choices(vocabulary, k=prompt_length - prefix_length)
        return self._build_prompt_fields(shared_prefix + random_suffix)

    def _build_prompt_fields(self, tokens: Sequence[object]) -> dict[str, Any]:
        """`tokens` are token ids in the "ids" format, and words in the other formats."""
        if self.prompt_format == "ids":
            return {"prompt": tokens}
        text = " ".join(cast(Sequence[str], tokens))
        if self.prompt_format == "chat":
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": text}


def _cycle_custom_prompts(prompts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the request fields of `prompts` endlessly."""
    while True:
        # A new salt for each pass, so that no prompt hits its own entry in the prefix cache.
        cache_salt = secrets.token_hex(8)
        for prompt in prompts:
            fields = {name: value for name, value in prompt.items() if is_request_field(name)}
            yield {"cache_salt": cache_salt} | fields


def scale_output_length(body: dict[str, Any], fraction: float) -> dict[str, Any]:
    """Copy `body` with its output length fields multiplied by `fraction`, but at least 1."""
    scaled_lengths = {
        name: max(1, math.ceil(body[name] * fraction))
        for name in (*MAX_TOKENS_FIELDS, "min_tokens")
        if isinstance(body.get(name), int)
    }
    return body | scaled_lengths


def _parse_length_option(text: str | None, flag: str) -> LengthRange:
    return LengthRange.from_text(DEFAULT_LENGTH if text is None else text, flag)


def _parse_extra_body(text: str) -> dict[str, Any]:
    """Parse the JSON object of --extra-body, and coerce its `MAX_TOKENS_FIELDS` to integers."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        lengths = {name: fields[name] for name in MAX_TOKENS_FIELDS if name in fields}
        return fields | msgspec.convert(lengths, dict[str, int | None], strict=False)
    except (ValueError, RecursionError) as error:
        raise ClientError(
            f'--extra-body is not valid: {error}. Give a JSON object, like {{"top_k": null}}.'
        ) from None


def _collect_field_warnings(
    prompts_path: Path, prompts: list[dict[str, Any]], extra_body: dict[str, Any]
) -> list[str]:
    """Return warnings about the fields of `prompts` that are not sent, or are overridden."""
    field_names = dict.fromkeys(name for prompt in prompts for name in prompt)
    unsent_names = [name for name in field_names if not is_request_field(name)]
    replaced_names = [name for name in field_names if is_request_field(name) and name in extra_body]
    warnings = []
    if unsent_names:
        names_text = _format_field_names(unsent_names)
        warnings.append(f"These fields of {prompts_path} are not sent: {names_text}.")
    if replaced_names:
        names_text = _format_field_names(replaced_names)
        warnings.append(f"--extra-body replaces these fields of {prompts_path}: {names_text}.")
    return warnings


def _format_field_names(field_names: list[str]) -> str:
    text = ", ".join(map(json.dumps, field_names[:MAX_LISTED_FIELDS]))
    if len(field_names) > MAX_LISTED_FIELDS:
        text += ", ..."
    return text


def generate_poisson_arrivals(request_rate: float) -> Iterator[float]:
    """Yield the arrival times of a Poisson process, on `time.perf_counter`."""
    arrival_time = time.perf_counter()
    while True:
        arrival_time += random.expovariate(request_rate)
        yield arrival_time
