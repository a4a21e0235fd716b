"""Specifies what a sequence's output may contain. Its grammar and parser both derive from this."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from batchscope.api.http.errors import ApiError
from batchscope.api.openai.request_schemas import ChatCompletionRequest
from batchscope.api.tool_calling.call_formats import HERMES_FORMAT, ToolCallFormat

# "optional": the output may begin with <think>. "open": the prompt already ends with <think>.
ReasoningMode = Literal["never", "optional", "open"]
JsonSchema = dict[str, Any]
ANNOTATION_KEYWORDS = {"title", "description", "default", "examples", "$schema", "$comment"}
DEFINITION_KEYWORDS = {"$defs", "definitions"}


@dataclass(frozen=True)
class OutputSpec:
    """Reasoning, then tool calls or an answer. Tool calls may also follow a free-text answer."""

    reasoning_mode: ReasoningMode = "never"
    json_schema: JsonSchema | None = None  # of the answer
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)  # functions, by name
    is_tool_call_required: bool = False
    is_single_tool_call: bool = False
    tool_call_format: ToolCallFormat = HERMES_FORMAT
    custom_tool_names: frozenset[str] = frozenset()  # these tools take a string, not arguments
    uses_legacy_function_call: bool = False  # the request has `functions` instead of `tools`

    @property
    def allows_free_text(self) -> bool:
        return self.json_schema is None and not self.is_tool_call_required

    @property
    def needs_parser(self) -> bool:
        return bool(self.tools) or self.reasoning_mode != "never"

    @cached_property
    def needs_grammar(self) -> bool:
        if not self.allows_free_text:
            return True
        return any(
            self.is_single_tool_call or self.is_schema_enforced(tool_name)
            for tool_name in self.tools
        )

    @property
    def allows_untagged_calls(self) -> bool:
        """False if a JSON answer is allowed: only the start tag distinguishes a call from that."""
        return self.tool_call_format.is_start_tag_optional and (
            self.json_schema is None or self.is_tool_call_required
        )

    def is_schema_enforced(self, tool_name: str) -> bool:
        return self.is_tool_call_required or self.tools[tool_name].get("strict") is True

    def get_parameter_schema(self, tool_name: str) -> JsonSchema:
        """Returns the JSON schema that a grammar enforces on the arguments of `tool_name`."""
        if not self.is_schema_enforced(tool_name):
            return {"type": "object"}
        schema = self.tools[tool_name].get("parameters") or {"properties": {}}
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise ApiError(f"the `parameters` of {tool_name!r} must describe an object.", "tools")
        # JSON Schema allows other properties by default, but a function takes no other arguments.
        if is_closed_object_schema(schema):
            schema = schema | {"additionalProperties": False}
        return schema | {"type": "object"}


def build_chat_output_spec(
    body: ChatCompletionRequest, reasoning_mode: ReasoningMode, tool_call_format: ToolCallFormat
) -> OutputSpec:
    """Combines the tool, format and reasoning options. Raises ApiError if they conflict."""
    functions = [tool["function"] for tool in body.get_available_tools()]
    tools = {function["name"]: function for function in functions}
    named_tool = body.named_tool
    if named_tool:
        if named_tool.name not in tools:
            request_field = "function_call" if named_tool is body.function_call else "tool_choice"
            raise ApiError(
                f"names {named_tool.name!r}, which is not among the tools.", request_field
            )
        tools = {named_tool.name: tools[named_tool.name]}
    if body.is_tool_call_required and not tools:
        raise ApiError("requires a call, but no tool is offered.", "tool_choice")

    is_legacy_request = bool(body.functions and not body.tools)
    output_spec = OutputSpec(
        reasoning_mode=reasoning_mode,
        json_schema=body.response_format.get_enforced_schema(),
        tools=tools,
        is_tool_call_required=body.is_tool_call_required,
        is_single_tool_call=bool(named_tool) or is_legacy_request or not body.parallel_tool_calls,
        tool_call_format=tool_call_format,
        custom_tool_names=frozenset(
            tool.custom["name"] for tool in body.tools if not tool.function
        ),
        uses_legacy_function_call=is_legacy_request,
    )
    if body.is_thinking_disabled and not output_spec.allows_free_text:
        # Some templates ignore `enable_thinking`, so the grammar has to exclude the reasoning.
        return replace(output_spec, reasoning_mode="never")
    if body.reasoning_format == "none" and reasoning_mode != "never":
        # The reasoning is not parsed, and therefore stays in `content`.
        if output_spec.needs_grammar:
            raise ApiError(
                "cannot leave reasoning in a response with a schema.", "reasoning_format"
            )
        return replace(output_spec, reasoning_mode="never")
    return output_spec


def is_closed_object_schema(schema: JsonSchema) -> bool:
    """Whether `schema` only lists properties, and neither requires nor explicitly allows others."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    allowed_keywords = {
        "type",
        "properties",
        "required",
        "additionalProperties",
        *ANNOTATION_KEYWORDS,
        *DEFINITION_KEYWORDS,
    }
    return (
        schema.keys() <= allowed_keywords
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


PLAIN_TEXT_SPEC = OutputSpec()
