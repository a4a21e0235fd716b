"""The workload options, which come from Locust's command line or from its web UI's form."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from batchscope_client import ClientError
from batchscope_loadtest.workloads.workload import DEFAULT_LENGTH, PROMPT_FORMATS, RequestWorkload

MAX_REQUESTS_PER_SECOND = 1000
MAX_THINK_SECONDS = 86_400


class LocustLoadConfig(NamedTuple):
    """The validated options."""

    workload: RequestWorkload
    think_seconds: float
    poisson_rate: float  # requests per second for each user; 0 selects a closed loop


def add_options(parser: Any) -> None:
    """Add the workload options to `parser`, Locust's untyped ConfigArgParse parser."""
    parser.add_argument(
        "--prompt-tokens", default=DEFAULT_LENGTH, help="A length, or a range like 64-512"
    )
    parser.add_argument("--output-tokens", default=DEFAULT_LENGTH, help="A length, or a range")
    parser.add_argument(
        "--prefix-share", type=float, default=0.0, help="Share of each prompt common to all, 0 to 1"
    )
    parser.add_argument(
        "--think-seconds", type=float, default=0.0, help="A user's pause between requests"
    )
    parser.add_argument(
        "--poisson-rate", type=float, default=0.0, help="Open loop: requests/s for each user"
    )
    parser.add_argument(
        "--prompt-form",
        choices=PROMPT_FORMATS,
        default=PROMPT_FORMATS[0],
        help="Token ids, text, or chat messages",
    )
    parser.add_argument(
        "--extra-body", default="{}", help="JSON to add to requests; null removes a field"
    )
    parser.add_argument("--model", default="", help="Default: the first that the server lists")
    parser.add_argument(
        "--api-key", default="", env_var="BATCHSCOPE_API_KEY", is_secret=True, help="Bearer token"
    )
    parser.add_argument(
        "--prompts",
        default="",
        include_in_web_ui=False,
        help="Your own prompts: JSON Lines, CSV, ShareGPT or OpenAI batch",
    )
    parser.add_argument(
        "--step-seconds",
        type=float,
        default=0.0,
        include_in_web_ui=False,
        help="Run 1, 2, 4 ... 64 users, each for this long",
    )


def read_load_config(options: Mapping[str, Any]) -> LocustLoadConfig:
    """Validate `options`. Called before each request, as the web UI can edit a running test."""
    return _build_load_config(
        prompt_length_option=options["prompt_tokens"],
        output_length_option=options["output_tokens"],
        prefix_fraction=_parse_number_option(options, "prefix_share", max_value=1),
        prompts_path=options["prompts"],
        extra_body=options["extra_body"],
        prompt_format=options["prompt_form"],
        think_seconds=_parse_number_option(options, "think_seconds", MAX_THINK_SECONDS),
        poisson_rate=_parse_number_option(options, "poisson_rate", MAX_REQUESTS_PER_SECOND),
    )


def clear_load_config_cache() -> None:
    """Make the next `read_load_config` read the prompt file again."""
    _build_load_config.cache_clear()


def _parse_number_option(options: Mapping[str, Any], name: str, max_value: float) -> float:
    try:
        value = float(options[name])
    except ValueError:
        value = math.nan
    if not 0 <= value <= max_value:
        flag = "--" + name.replace("_", "-")
        raise ClientError(f"{flag} is {options[name]!r}. Give a number from 0 to {max_value:,}.")
    return value


@functools.lru_cache(maxsize=2)
def _build_load_config(
    prompt_length_option: str,
    output_length_option: str,
    prefix_fraction: float,
    prompts_path: str,
    extra_body: str,
    prompt_format: str,
    think_seconds: float,
    poisson_rate: float,
) -> LocustLoadConfig:
    """Build the configuration. Cached, so that all users in a process share one workload."""
    if think_seconds and poisson_rate:
        raise ClientError("In an open loop no user pauses. Give --think-seconds or --poisson-rate.")
    if prompt_format not in PROMPT_FORMATS:
        raise ClientError(
            f"--prompt-form is {prompt_format!r}. Give one of {', '.join(PROMPT_FORMATS)}."
        )
    if prompts_path and prompt_format != PROMPT_FORMATS[0]:
        raise ClientError("--prompt-form shapes synthetic prompts. Leave it out with --prompts.")
    workload = RequestWorkload.from_options(
        prompt_length_option=_drop_default_length(prompt_length_option),
        output_length_option=_drop_default_length(output_length_option),
        prefix_fraction=prefix_fraction,
        prompts_path=Path(prompts_path) if prompts_path else None,
        extra_body=extra_body,
    )
    workload.prompt_format = prompt_format
    return LocustLoadConfig(workload, think_seconds, poisson_rate)


def _drop_default_length(length_option: str) -> str | None:
    """The web form always submits both lengths, so the default value counts as unset."""
    return None if length_option == DEFAULT_LENGTH else length_option
