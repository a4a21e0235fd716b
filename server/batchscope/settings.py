"""The server's settings. Each field is a CLI flag, a BATCHSCOPE_* environment variable and a
TOML key."""

import difflib
import os
import re
import tomllib
import typing
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from batchscope.utils.errors import SetupError

DEFAULT_MODELS = {
    "cpu": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "cuda": "Qwen/Qwen2.5-1.5B-Instruct",
}
DEFAULT_SIMULATED_MODEL = "llama-3.1-8b"
DEFAULT_MAX_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
WeightFormat = Literal["auto", "int8", "int4"]
KvFormat = Literal["auto", "int8"]
PlannedFormat = Literal["bfloat16", "fp8"]  # only in the cost model: for `plan` and --simulate
PositiveInt = Annotated[int, Meta(ge=1, le=10**18)]  # engine messages hold 64-bit integers
SIMULATED_FORMATS_HELP = " The last two are for a simulated GPU."


def describe_setting(description: str) -> Meta:
    return Meta(description=description)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Validated settings. Each field's description is the help text of its flag."""

    model: Annotated[
        str | None,
        describe_setting(
            "A Hugging Face id, a directory or a built-in config. Default: a small chat model."
        ),
    ] = None
    revision: Annotated[
        str | None,
        describe_setting("The model's branch, tag or commit on Hugging Face. Default: main."),
    ] = None
    host: Annotated[str, describe_setting("Address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), describe_setting("Port; 0 takes any free one.")] = (
        8000
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], describe_setting("Where the model runs.")] = (
        "auto"
    )
    backend: Annotated[
        Literal["auto", "reference"],
        describe_setting("The device's tuned kernels, or plain torch."),
    ] = "auto"
    dtype: Annotated[
        Dtype, describe_setting("Number format; auto is bfloat16 where there is one.")
    ] = "auto"
    weights: Annotated[
        Literal[WeightFormat, PlannedFormat],
        describe_setting(
            "Quantize the weights as they load; auto keeps the checkpoint's bits."
            + SIMULATED_FORMATS_HELP
        ),
    ] = "auto"
    kv_format: Annotated[
        Literal[KvFormat, PlannedFormat],
        describe_setting(
            "Quantize the KV cache; auto keeps it in --dtype." + SIMULATED_FORMATS_HELP
        ),
    ] = "auto"
    threads: Annotated[
        PositiveInt | None, describe_setting("CPU threads. Default: the usable cores, at most 32.")
    ] = None
    max_batch_size: Annotated[PositiveInt, describe_setting("Maximum sequences in one step.")] = 256
    max_step_tokens: Annotated[
        PositiveInt | None,
        describe_setting("Maximum tokens in one step. Default: 512 on a CPU, 4096 on CUDA."),
    ] = None
    max_context: Annotated[
        PositiveInt | None,
        describe_setting("Maximum tokens per request, prompt included. Default: the model's."),
    ] = None
    kv_cache_tokens: Annotated[
        PositiveInt | None, describe_setting("Size of the KV cache. Default: from free memory.")
    ] = None
    lora: Annotated[
        str | None, describe_setting("A PEFT adapter (id or directory) to merge at load.")
    ] = None
    draft: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        describe_setting(
            "Propose draft tokens with `lookup`, or a smaller model with the same tokenizer."
        ),
    ] = None
    simulate: Annotated[
        str | None,
        describe_setting(
            "Run no model: wait as long as this GPU is expected to take, such as h100-sxm."
        ),
    ] = None
    tp: Annotated[
        PositiveInt | None,
        describe_setting("Simulated GPUs that share the model. Default: the fewest that fit."),
    ] = None
    acceptance: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        describe_setting(
            "Fraction of simulated draft tokens that are accepted. Default: 0.7; lookup's 0.3."
        ),
    ] = None
    api_key: Annotated[
        Annotated[str, Meta(min_length=1)] | None, describe_setting("Require this bearer token.")
    ] = None
    allow_unauthenticated: Annotated[
        bool, describe_setting("Listen beyond loopback without an API key.")
    ] = False
    allowed_hosts: Annotated[
        str, describe_setting("Host names to answer to beside localhost, separated by commas.")
    ] = ""
    allowed_origins: Annotated[
        str, describe_setting("Web origins that may call the API, separated by commas.")
    ] = ""
    usd_per_hour: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)] | None,
        describe_setting("What this machine costs. Default: an assumed price, shown as such."),
    ] = None
    max_queue: Annotated[PositiveInt, describe_setting("Maximum sequences accepted at once.")] = (
        4096
    )
    max_queue_tokens: Annotated[
        PositiveInt, describe_setting("Maximum prompt tokens accepted at once.")
    ] = 1 << 26
    max_body_bytes: Annotated[PositiveInt, describe_setting("Largest request body.")] = 4 << 20
    client_timeout: Annotated[
        float,
        Meta(gt=0, le=1e6),
        describe_setting(
            "Seconds that a client may take to send a request, or pause in reading a response."
        ),
    ] = 60.0
    drain_seconds: Annotated[
        float,
        Meta(ge=0, le=1e6),
        describe_setting("Time that requests get to finish after SIGTERM."),
    ] = 25.0
    engine_timeout: Annotated[
        float,
        Meta(gt=0, le=1e6),
        describe_setting("Seconds of silence after which the engine is restarted."),
    ] = 20.0

    @property
    def draft_model(self) -> str | None:
        """The name of the draft model. None without --draft, or with `--draft lookup`."""
        if self.draft is None or self.draft.lower() == "lookup":
            return None
        return self.draft

    def get_max_step_size(self, device: str) -> tuple[int, int]:
        """The maximum number of tokens and the maximum number of sequences in one step."""
        default_max_tokens = max(DEFAULT_MAX_STEP_TOKENS[device], 2 * self.max_batch_size)
        max_tokens = self.max_step_tokens or default_max_tokens
        max_sequences = min(self.max_batch_size, max_tokens)
        return max_tokens, max_sequences


SETTING_NAMES = Settings.__struct_fields__
CASE_INSENSITIVE_SETTINGS = ("device", "backend", "dtype", "weights", "kv_format", "simulate")


def load_settings(config: Path | None = None, **flags: object) -> Settings:
    """Merge `flags`, the environment variables and the TOML file `config`, in that order of
    precedence. A flag that is None is unset. Raises SetupError for an invalid setting."""
    if config is None and os.environ.get("BATCHSCOPE_CONFIG"):
        config = Path(os.environ["BATCHSCOPE_CONFIG"])
    values = _read_config_file(config) if config else {}
    values |= _read_environment_variables()
    values |= {name: value for name, value in flags.items() if value is not None}
    _validate_setting_names(values)
    for name in CASE_INSENSITIVE_SETTINGS:
        if name in values:
            values[name] = str(values[name]).lower()
    api_key = values.get("api_key")
    if isinstance(api_key, str):
        values["api_key"] = _normalize_api_key(api_key)
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        cause = _describe_validation_error(error)
        raise SetupError(f"Bad setting {cause}. See `batchscope serve --help`.") from None
    _validate_simulation_settings(settings)
    return settings


def _read_config_file(path: Path) -> dict[str, object]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Give a TOML file in UTF-8.") from None
    values = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise SetupError(f"{path} gives one setting in two spellings. Remove one.")
    return values


def _read_environment_variables() -> dict[str, object]:
    values: dict[str, object] = {}
    for name in SETTING_NAMES:
        value = os.environ.get(f"BATCHSCOPE_{name.upper()}")
        if not value:
            continue
        # Kubernetes puts the address of a Service named batchscope in BATCHSCOPE_PORT.
        if name == "port" and re.match("(tcp|udp|sctp)://", value):
            continue
        values[name] = value
    return values


def _validate_setting_names(values: dict[str, object]) -> None:
    unknown_names = values.keys() - set(SETTING_NAMES)
    if not unknown_names:
        return
    name = min(unknown_names)
    if close_matches := difflib.get_close_matches(name, SETTING_NAMES, n=1):
        remedy = f"Did you mean {close_matches[0]!r}?"
    else:
        remedy = f"Known: {', '.join(SETTING_NAMES)}."
    raise SetupError(f"Unknown setting {name!r}. {remedy}")


def _normalize_api_key(api_key: str) -> str:
    """Strip whitespace, and raise SetupError if `api_key` is not valid in an HTTP header."""
    api_key = api_key.strip()  # a key read from a file often ends in a newline
    if not (api_key.isascii() and api_key.isprintable()):
        raise SetupError(
            "The API key has a character that clients cannot send in a header. "
            "Use only ASCII letters, digits and punctuation."
        )
    return api_key


def _describe_validation_error(error: msgspec.ValidationError) -> str:
    """Reformat `error` as "setting: problem", and list the valid values of a Literal setting."""
    cause = re.sub(r"(.*) - at `\$\.(\w+)`", r"\2: \1", str(error))
    for name, setting_type in typing.get_type_hints(Settings).items():
        if cause.startswith(f"{name}:") and typing.get_origin(setting_type) is Literal:
            cause += f" (choose from {', '.join(typing.get_args(setting_type))})"
    return cause


def _validate_simulation_settings(settings: Settings) -> None:
    """Reject settings that have no effect with --simulate, or no effect without it."""
    if settings.simulate:
        if settings.lora or settings.revision:
            flag = "--lora" if settings.lora else "--revision"
            raise SetupError(f"A simulated GPU loads no weights. Leave out {flag}, or --simulate.")
        if settings.acceptance is not None and not settings.draft:
            raise SetupError("--acceptance is that of a draft. Give --draft too.")
        return
    for flag, value in (("--weights", settings.weights), ("--kv-format", settings.kv_format)):
        if value in typing.get_args(PlannedFormat):
            closest_format = "int8" if value == "fp8" else "auto"
            raise SetupError(
                f"{flag} {value} is only for a simulated GPU. "
                f"Use {flag} {closest_format}, or serve with --simulate GPU."
            )
    if (settings.tp or 1) > 1:
        raise SetupError("A real model runs on one device. Leave out --tp, or give --simulate GPU.")
    if settings.acceptance is not None:
        raise SetupError("A real draft has its own --acceptance. Leave it out, or give --simulate.")
