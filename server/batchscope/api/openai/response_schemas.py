"""The JSON bodies of the responses.

The classes have no docstrings, because a docstring would become part of /openapi.json.
"""

from typing import NotRequired, TypedDict


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class UsageInfo(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


# The fields that a complete response and each chunk of a stream have in common
class ResponseEnvelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[UsageInfo]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class TextCompletion(ResponseEnvelope):
    choices: list[CompletionChoice]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class CustomCall(TypedDict):
    name: str
    input: str


class ToolCall(TypedDict):
    index: NotRequired[int]  # only when streaming
    id: str
    type: str
    function: NotRequired[FunctionCall]
    custom: NotRequired[CustomCall]


class ChatMessage(TypedDict):
    role: NotRequired[str]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    function_call: NotRequired[FunctionCall]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[ChatMessage]  # when not streaming
    delta: NotRequired[ChatMessage]  # when streaming
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ChatCompletion(ResponseEnvelope):
    choices: list[ChatChoice]


class ModelCard(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    root: str
    max_model_len: int
    random_weights: bool
    simulated: bool


class ModelList(TypedDict):
    object: str
    data: list[ModelCard]


class TokenizeResponse(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeResponse(TypedDict):
    prompt: str
