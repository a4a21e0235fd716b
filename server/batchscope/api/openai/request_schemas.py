"""The JSON body that each route accepts.

The classes have no docstrings, because a docstring would become part of /openapi.json.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, model_validator

from batchscope.api.chat.conversation import ChatMessageList, ChatTemplateOptions
from batchscope.api.http.base_schema import (
    STRING_OR_LIST_DISCRIMINATOR,
    RequestModel,
    TaggedString,
    coerce_integral_float,
)
from batchscope.api.openai.unsupported_fields import (
    CHAT_ONLY_FIELDS,
    GENERATION_FIELDS,
    PENALTY_SCOPE_FIELDS,
    TOKENIZE_FIELDS,
    reject_unsupported_fields,
)
from batchscope.protocol import MAX_LOGPROBS

MAX_PROMPTS = 256
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 256
MAX_LISTED_TOKEN_IDS = 1024
NEUTRAL_PENALTY_VALUES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


def _coerce_token_ids(token_ids: object) -> object:
    """Converts [8.0] to [8]. A list without floats is not copied."""
    if isinstance(token_ids, list) and float in map(type, token_ids):
        return list(map(coerce_integral_float, token_ids))
    return token_ids


TokenIds = Annotated[list[int], Field(fail_fast=True), BeforeValidator(_coerce_token_ids)]
StopString = Annotated[str, Field(max_length=MAX_STOP_STRING_LENGTH)]
TokenIdString = Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")]


def _get_prompt_tag(prompt: object) -> str:
    """Selects the branch of `CompletionPrompt` that validates `prompt`."""
    if not isinstance(prompt, list):
        return "<text>"
    if prompt and isinstance(prompt[0], str):
        return "<texts>"
    if prompt and isinstance(prompt[0], list):
        return "<lists>"
    return "<list>"


CompletionPrompt = Annotated[
    TaggedString
    | Annotated[TokenIds, Tag("<list>")]
    | Annotated[list[str], Field(min_length=1, max_length=MAX_PROMPTS), Tag("<texts>")]
    | Annotated[list[TokenIds], Field(min_length=1, max_length=MAX_PROMPTS), Tag("<lists>")],
    Discriminator(_get_prompt_tag),
]


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaResponseFormat(RequestModel):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaResponseFormat | None = Field(
        None, description="Enforced, `strict` or not."
    )
    inline_schema: dict[str, Any] | None = Field(
        None, alias="schema", description="llama.cpp's form."
    )

    @model_validator(mode="after")
    def _validate_schema_presence(self) -> Self:
        has_nested_schema = (
            self.json_schema is not None and "definition" in self.json_schema.model_fields_set
        )
        has_schema = has_nested_schema or self.inline_schema is not None
        if self.type == "json_schema" and not has_schema:
            raise ValueError("needs a JSON schema in `json_schema.schema`")
        if self.type == "text" and has_schema:
            raise ValueError('has a schema, so its `type` must be "json_schema"')
        return self

    def get_enforced_schema(self) -> dict[str, Any] | None:
        """Returns the JSON schema that the output must satisfy, or None for free text."""
        if self.type == "text":
            return None
        if self.json_schema and self.json_schema.definition:
            return self.json_schema.definition
        if self.inline_schema:
            return self.inline_schema
        return {"type": "object"} if self.type == "json_object" else {}


class SamplingOptions(RequestModel):
    temperature: float = Field(1.0, ge=0, le=100, description="Below 0.001 is greedy.")
    top_k: int = Field(0, ge=-1, description="0 and -1 mean no cut.")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)


# The fields that /v1/completions and /v1/chat/completions have in common
class GenerationRequest(SamplingOptions):
    model: str = Field("", description="Any name is served by the one loaded model.")
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1, description="Overrides max_tokens.")
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), le=2**63 - 1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[TokenIdString, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_LISTED_TOKEN_IDS
    )
    stop: Annotated[
        Annotated[StopString, Tag("<text>")]
        | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS), Tag("<list>")],
        STRING_OR_LIST_DISCRIMINATOR,
    ] = Field([])
    stop_token_ids: Annotated[
        list[int],
        Field(fail_fast=True, max_length=MAX_LISTED_TOKEN_IDS),
        BeforeValidator(_coerce_token_ids),
    ] = Field([])
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    cache_salt: str = Field("", max_length=1024, description="Caches are shared within one salt.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def validate_raw_fields(cls, fields: dict[str, Any]) -> None:
        super().validate_raw_fields(fields)
        reject_unsupported_fields(fields, GENERATION_FIELDS)
        reject_unsupported_fields(fields, {"best_of": (1, fields.get("n"))})
        if fields.get("temperature") != 0:
            reject_unsupported_fields(fields, {"do_sample": (True,)})
        has_penalty = any(
            fields.get(name) not in (None, neutral_value)
            for name, neutral_value in NEUTRAL_PENALTY_VALUES.items()
        )
        if has_penalty:
            reject_unsupported_fields(fields, PENALTY_SCOPE_FIELDS)


class CompletionRequest(GenerationRequest):
    prompt: CompletionPrompt
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    top_logprobs: Literal[0] = Field(0, description="For chat. Here, `logprobs` is the number.")
    add_special_tokens: bool = True

    @classmethod
    def validate_raw_fields(cls, fields: dict[str, Any]) -> None:
        super().validate_raw_fields(fields)
        reject_unsupported_fields(fields, CHAT_ONLY_FIELDS, reason="needs /v1/chat/completions.")


class ChatCompletionRequest(GenerationRequest, ChatTemplateOptions):
    messages: ChatMessageList
    parallel_tool_calls: bool = True
    reasoning_format: str = Field("auto", description='"none" leaves a thought in `content`.')
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False


class TokenizeRequest(ChatTemplateOptions):
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    messages: ChatMessageList | None = None
    add_special_tokens: bool = Field(
        True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )

    @classmethod
    def validate_raw_fields(cls, fields: dict[str, Any]) -> None:
        super().validate_raw_fields(fields)
        reject_unsupported_fields(fields, TOKENIZE_FIELDS)
        if fields.get("messages") is None:
            reject_unsupported_fields(fields, CHAT_ONLY_FIELDS, reason="needs messages.")
        else:
            reject_unsupported_fields(
                fields,
                {"add_special_tokens": (0,), "add_special": (0,)},
                reason="is not supported with messages: the template adds them.",
            )


class DetokenizeRequest(RequestModel):
    tokens: TokenIds
    skip_special_tokens: Literal[False] = False


# The body of the playground's routes
class ProbabilitiesRequest(SamplingOptions):
    prompt: str
