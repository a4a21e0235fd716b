"""Parses the tool calls in the text after a start tag. JSON arguments are kept verbatim."""

import json
import re
from typing import NamedTuple

import msgspec
from transformers.utils.chat_parsing import parse_response

from batchscope.api.tool_calling.call_formats import MISTRAL_FORMAT
from batchscope.api.tool_calling.output_spec import OutputSpec
from batchscope.api.tool_calling.tagged_arguments import (
    get_argument_encoding,
    resolve_parameter_refs,
)

MISTRAL_CALL_HEADER_PATTERN = re.compile(
    r"\s*(?:\[TOOL_CALLS\])?(.+?)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*"
)
FUNCTION_TAG_PATTERN = re.compile(r"\s*<function=([^>\n]+)>.*\n</function>\s*", re.DOTALL)


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str  # a serialized JSON object

    @property
    def custom_input(self) -> str:
        """The input of a custom tool, which the model sees as a function with parameter `input`."""
        try:
            return msgspec.json.decode(self.arguments, type=dict[str, str])["input"]
        except (msgspec.DecodeError, KeyError):
            return self.arguments


class _JsonToolCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")  # Llama's key for the arguments


def parse_tool_calls(text: str, output_spec: OutputSpec) -> list[ParsedToolCall]:
    """Returns an empty list unless all of `text` consists of calls to tools in `output_spec`."""
    try:
        calls = _parse_calls_by_format(text, output_spec)
        for call in calls:
            # Raises an error unless the arguments are a JSON object.
            msgspec.json.decode(call.arguments, type=dict[str, msgspec.Raw])
    except Exception:  # neither the model's output nor the tool's schema has been validated
        return []
    return calls if all(call.name in output_spec.tools for call in calls) else []


def _parse_calls_by_format(text: str, output_spec: OutputSpec) -> list[ParsedToolCall]:
    if output_spec.tool_call_format == MISTRAL_FORMAT:
        return _parse_mistral_calls(text)
    if output_spec.tool_call_format.has_xml_arguments:
        match = FUNCTION_TAG_PATTERN.fullmatch(text)
        if match:
            tool_name = match[1]
            return [ParsedToolCall(tool_name, _parse_xml_arguments(tool_name, text, output_spec))]
    return _parse_json_calls(text)


def _parse_json_calls(text: str) -> list[ParsedToolCall]:
    """Parses `{"name": ..., "arguments": ...}`, or a list of such objects."""
    decoded = msgspec.json.decode(text, type=_JsonToolCall | list[_JsonToolCall])
    json_calls = decoded if isinstance(decoded, list) else [decoded]
    calls = []
    for json_call in json_calls:
        arguments = bytes(json_call.arguments or json_call.parameters).decode()
        if arguments[0] == '"':  # the model serialized the object into a JSON string
            arguments = json.loads(arguments)
        calls.append(ParsedToolCall(json_call.name, arguments))
    return calls


def _parse_mistral_calls(text: str) -> list[ParsedToolCall]:
    """Parses any number of `name[ARGS]{...}`."""
    text = text.rstrip()
    calls = []
    position = 0
    while position < len(text):
        header = MISTRAL_CALL_HEADER_PATTERN.match(text, position)
        if not header:
            return []
        _, position = json.JSONDecoder().raw_decode(text, header.end())
        calls.append(ParsedToolCall(name=header[1], arguments=text[header.end() : position]))
    return calls


def _parse_xml_arguments(tool_name: str, text: str, output_spec: OutputSpec) -> str:
    """Converts the `<parameter=...>` tags in `text` to a serialized JSON object."""
    newline_pattern = r"\n" if output_spec.needs_grammar else r"\n?"
    call_field = {
        "open_pattern": r"<function=(?P<name>[^>\n]+)>",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": (
                r"<parameter=(?P<key>[^>\n]+)>"
                rf"{newline_pattern}(?P<value>.*?){newline_pattern}</parameter>"
            ),
            "value_parser": {"name": "text", "args": {"strip": False}},
        },
    }
    response_template = {"start_anchor": "\0", "fields": {"call": call_field}}

    if not output_spec.is_schema_enforced(tool_name):
        # transformers converts each value to the type that the tool's schema declares.
        tools = [resolve_parameter_refs(output_spec.tools[tool_name])]
        parsed = parse_response(text, response_template, prefix="", tools=tools)
        return json.dumps(parsed["call"]["function"]["arguments"], ensure_ascii=False)

    # The grammar fixed the encoding of each value, so decode each value with that encoding.
    parsed = parse_response(text, response_template, prefix="", tools=None)
    schema = output_spec.get_parameter_schema(tool_name)
    arguments = {
        name: get_argument_encoding(schema["properties"][name], schema).parse_value(value_text)
        for name, value_text in parsed["call"]["function"]["arguments"].items()
    }
    return msgspec.json.encode(arguments).decode()
