"""The request schemas of OpenAI's messages and tools, and their conversion for chat templates.

Each `to_template_dict` returns the JSON that transformers' `apply_chat_template` expects. Classes
that appear in /openapi.json have no docstrings, because a docstring would become part of it.
"""

from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import AfterValidator, AliasChoices, Discriminator, Field, Tag, model_validator

from batchscope.api.http.base_schema import STRING_OR_LIST_DISCRIMINATOR, RequestModel, TaggedString
from batchscope.api.http.errors import ApiError

MAX_MESSAGES = 4096
TEMPLATE_ROLE_BY_ALIAS = {"developer": "system", "function": "tool"}
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Chat templates support only functions, so a custom tool becomes a function of one string.
CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class ContentPart(RequestModel):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @classmethod
    def validate_raw_fields(cls, fields: dict[str, Any]) -> None:
        if fields.get("type", "text") not in ("text", "refusal"):
            raise ValueError(f"only text parts are supported, not {fields['type']!r}")


class FunctionCallParam(RequestModel):
    name: str
    arguments: Any = ""

    def to_template_dict(self) -> dict[str, Any]:
        """Decodes `arguments`, since templates serialize them. Invalid JSON stays a string."""
        arguments = self.arguments
        if isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments.strip() or "{}")
            except (msgspec.DecodeError, RecursionError):
                arguments = self.arguments
        return {"name": self.name, "arguments": {} if arguments is None else arguments}


class CustomCallParam(RequestModel):
    name: str
    input: str

    def to_template_dict(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": {"input": self.input}}


class ToolCallParam(RequestModel):
    id: str | None = None
    function: FunctionCallParam | None = None
    custom: CustomCallParam | None = None

    def to_template_dict(self) -> dict[str, Any]:
        call = self.function or self.custom
        if not call:
            raise ApiError("a tool call needs `function` or `custom`.", "messages")
        return _drop_empty_values(
            {"id": self.id, "type": "function", "function": call.to_template_dict()}
        )


class ChatMessageParam(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        TaggedString | Annotated[list[ContentPart], Field(fail_fast=True), Tag("<list>")],
        STRING_OR_LIST_DISCRIMINATOR,
    ] = ""
    refusal: str = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCallParam] = Field([], fail_fast=True)
    function_call: FunctionCallParam | None = None  # OpenAI's legacy form of `tool_calls`

    @classmethod
    def validate_raw_fields(cls, fields: dict[str, Any]) -> None:
        for name in ("audio", "images", "prefix", "partial"):
            if fields.get(name):
                raise ValueError(f"`{name}` is not supported, and would change the answer")

    def to_template_dict(self) -> dict[str, Any]:
        if isinstance(self.content, str):
            content = self.content
        else:
            content = "\n".join(part.text for part in self.content)
        tool_calls = list(self.tool_calls)
        if self.function_call:
            tool_calls.append(ToolCallParam(function=self.function_call))
        optional_fields = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.to_template_dict() for call in tool_calls],
        }
        return {
            "role": TEMPLATE_ROLE_BY_ALIAS.get(self.role, self.role),
            "content": "\n".join(text for text in (content, self.refusal) if text),
            **_drop_empty_values(optional_fields),
        }


ChatMessageList = Annotated[
    list[ChatMessageParam], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


class ToolDefinition(RequestModel):
    function: dict[str, Any] = Field({})
    custom: dict[str, Any] = Field({})

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        if not isinstance((self.function or self.custom).get("name"), str):
            raise ValueError("needs a `function` or a `custom` tool with a `name`")
        return self

    def to_template_dict(self) -> dict[str, Any]:
        function = self.function
        if not function:
            function = self.custom | {"parameters": CUSTOM_TOOL_PARAMETERS}
        return {"type": "function", "function": function}


def _validate_function_name(function: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function.get("name"), str):
        raise ValueError("needs a `name`")
    return function


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: list[ToolDefinition] = Field(fail_fast=True)


class NamedTool(RequestModel):
    name: str


class ToolChoice(RequestModel):
    function: NamedTool | None = None
    custom: NamedTool | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if not (self.function or self.custom or self.allowed_tools):
            raise ValueError("needs a `function` or `custom` with a `name`, or `allowed_tools`")
        return self


STRING_OR_OBJECT_DISCRIMINATOR = Discriminator(
    lambda value: "<text>" if isinstance(value, str) else "<object>"
)


class ChatTemplateOptions(RequestModel):
    """The request fields, other than `messages`, that a chat template receives."""

    tools: list[ToolDefinition] = Field([], fail_fast=True)
    # `functions` and `function_call` are OpenAI's legacy forms of `tools` and `tool_choice`.
    functions: list[Annotated[dict[str, Any], AfterValidator(_validate_function_name)]] = Field(
        [], fail_fast=True
    )
    tool_choice: Annotated[
        Annotated[Literal["auto", "none", "required"], Tag("<text>")]
        | Annotated[ToolChoice, Tag("<object>")],
        STRING_OR_OBJECT_DISCRIMINATOR,
    ] = "auto"
    function_call: Annotated[
        Annotated[Literal["auto", "none"], Tag("<text>")] | Annotated[NamedTool, Tag("<object>")],
        STRING_OR_OBJECT_DISCRIMINATOR,
    ] = "auto"
    reasoning_effort: ReasoningEffort | None = Field(None, description='"none" turns thinking off.')
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    @property
    def allowed_tools(self) -> AllowedTools | None:
        return None if isinstance(self.tool_choice, str) else self.tool_choice.allowed_tools

    @property
    def named_tool(self) -> NamedTool | None:
        """The one tool that the model must call, if the request names one."""
        if isinstance(self.tool_choice, ToolChoice):
            return self.tool_choice.function or self.tool_choice.custom
        return None if isinstance(self.function_call, str) else self.function_call

    @property
    def is_tool_call_required(self) -> bool:
        mode = self.allowed_tools.mode if self.allowed_tools else self.tool_choice
        return mode == "required" or bool(self.named_tool)

    @property
    def is_thinking_disabled(self) -> bool:
        return self.get_template_variables().get("enable_thinking") is False

    def get_available_tools(self) -> list[dict[str, Any]]:
        """Returns the tools that the model may call, in the chat template's format."""
        if "none" in (self.tool_choice, self.function_call):
            return []
        tools = [tool.to_template_dict() for tool in self.tools]
        tools += [{"type": "function", "function": function} for function in self.functions]
        if self.allowed_tools:
            allowed_names = {
                (tool.function or tool.custom)["name"] for tool in self.allowed_tools.tools
            }
            return [tool for tool in tools if tool["function"]["name"] in allowed_names]
        return tools

    def get_template_variables(self) -> dict[str, Any]:
        """In rising precedence: `reasoning_effort`, `enable_thinking`, `chat_template_kwargs`."""
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        for name, value in self.chat_template_kwargs.items():
            if value is not None:
                variables[name] = value
        return variables

    @model_validator(mode="after")
    def _validate_enable_thinking(self) -> Self:
        if not isinstance(self.get_template_variables().get("enable_thinking", True), bool):
            raise ApiError("must be true or false.", "chat_template_kwargs.enable_thinking")
        return self


def _drop_empty_values(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
