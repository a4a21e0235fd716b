"""Builds the grammar that constrains a sequence's output, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Iterator, Mapping
from string import Template

from batchscope.api.http.errors import ApiError
from batchscope.api.tool_calling.output_spec import DEFINITION_KEYWORDS, JsonSchema, OutputSpec
from batchscope.api.tool_calling.tagged_arguments import (
    CLOSING_TAG_PATTERN,
    can_encode_as_xml,
    get_argument_encoding,
)

MAX_SCHEMA_BYTES = 512 << 10  # of all schemas in one request
MAX_EXACT_INTEGER = 2**53  # llguidance stores numbers as doubles
# These options replace a schema's own "x-guidance", which could remove the bound on whitespace or
# relax a keyword.
INDENTED_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
SINGLE_LINE_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
ANY_TEXT_PATTERN = "(?s:.*)"
REASONING_START_PATTERN = r"[ \n]*<think>"
UNTAGGED_CALL_START_PATTERN = r'[ \n]*(<\|python_tag\|>|\{[ \n]*"(name"|type": "function"))'
# Patterns in llguidance's error messages, and their replacements for API users
ERROR_MESSAGE_REPLACEMENTS = {
    "Unimplemented keys": "unsupported keywords",
    "Enable 'coerce_one_of'.*": "Use anyOf.",
    "regex parse error": "`pattern`",
    "schema too large": "it has too many parts, once `allOf` and `anyOf` are multiplied out.",
}


class OutputGrammar:
    """The Lark grammar of an OutputSpec, in `text`. Raises ApiError for an unsupported schema.

    Each `_add_*` method appends rules to `lines`, and returns an expression that refers to them.
    """

    def __init__(self, output_spec: OutputSpec) -> None:
        self.output_spec = output_spec
        self.lines: list[str] = []
        self.schema_bytes = 0
        self.request_field = "response_format" if output_spec.json_schema is not None else "tools"
        # For each line number (from 1) with a JSON schema: its tool, or None for `response_format`
        self.tool_name_by_line: dict[int, str | None] = {}

        alternatives = []
        if output_spec.allows_free_text:
            alternatives.append(self._add_text_rule())
        elif output_spec.json_schema is not None and not output_spec.is_tool_call_required:
            json_rule = self._add_json_rule(
                output_spec.json_schema, INDENTED_JSON_OPTIONS, tool_name=None
            )
            alternatives.append(f'" "? {json_rule}')
        if output_spec.tools:
            alternatives.append(self._add_tool_call_rules())
        reasoning = self._add_reasoning_rule()
        self.lines.append(f"start: {reasoning} ({' | '.join(alternatives)})")
        self.text = "\n".join(self.lines)

    def to_api_error(self, compiler_error: str) -> ApiError:
        """Converts llguidance's `compiler_error` to an error about the request field at fault."""
        location = re.match(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?", compiler_error)
        reason = compiler_error[location.end() :] if location else compiler_error
        reason = re.split(r"\n +\d+ \| |\n<state>", reason)[0]  # without the excerpt of the grammar
        for pattern, replacement in ERROR_MESSAGE_REPLACEMENTS.items():
            reason = re.sub(pattern, replacement, reason)
        line_number = int(location[1]) if location else 0
        if line_number in self.tool_name_by_line:
            return _build_schema_error(self.tool_name_by_line[line_number], reason)
        return ApiError(f"cannot be enforced: {reason}", self.request_field)

    def _add_text_rule(self) -> str:
        # Free text must not begin like reasoning or a tool call, or it would be parsed as one.
        excluded_prefixes = []
        if self.output_spec.reasoning_mode == "optional":
            excluded_prefixes.append(REASONING_START_PATTERN)
        if self.output_spec.allows_untagged_calls:
            excluded_prefixes.append(UNTAGGED_CALL_START_PATTERN)
        exclusions = "".join(f" & ~/{prefix}{ANY_TEXT_PATTERN}/" for prefix in excluded_prefixes)
        self.lines.append(f"TEXT: /{ANY_TEXT_PATTERN}/{exclusions}")
        return "TEXT?"

    def _add_reasoning_rule(self) -> str:
        if self.output_spec.reasoning_mode == "never":
            return ""
        is_optional = self.output_spec.reasoning_mode == "optional"
        start_pattern = r"[ \n]{0,8}<think>" if is_optional else ""
        self.lines.append(rf"reasoning[lazy]: /{start_pattern}{ANY_TEXT_PATTERN}<\/think>/")
        whitespace = "" if self.output_spec.allows_free_text else r"/[ \n]{1,8}/?"
        expression = f"(reasoning {whitespace})"
        return f"{expression}?" if is_optional else expression

    def _add_tool_call_rules(self) -> str:
        output_spec = self.output_spec
        call_format = output_spec.tool_call_format
        calls = [self._add_rules_for_tool(tool_name) for tool_name in output_spec.tools]
        self.lines.append("call: " + " | ".join(calls))

        call_start = _quote_literal(call_format.start_tag)
        if call_format.is_start_tag_optional:
            if output_spec.allows_untagged_calls:
                call_start += "?"
            # A single lexeme, so that free text can continue if the lexeme matches only in part
            self.lines.append(rf'CALL_START: /[ \n]{{0,8}}/ {call_start} "{{\"name\": "')
            call_start = "CALL_START"
        elif output_spec.allows_free_text:
            self.lines.append(f"call_start[lazy]: TEXT {call_start}")
            call_start = "call_start"

        more_calls = ""
        if call_format.separator_rule and not output_spec.is_single_tool_call:
            more_calls = f"({call_format.separator_rule} call)*"
        return f"{call_start} {call_format.prefix_rule} call {more_calls} {call_format.suffix_rule}"

    def _add_rules_for_tool(self, tool_name: str) -> str:
        output_spec = self.output_spec
        schema = output_spec.get_parameter_schema(tool_name)
        if output_spec.tool_call_format.has_xml_arguments and (
            can_encode_as_xml(schema) or not output_spec.is_schema_enforced(tool_name)
        ):
            function_tag = _quote_literal(f"\n<function={tool_name}>\n")
            arguments = self._add_xml_argument_rules(tool_name, schema)
            return rf'{function_tag} {arguments} "</function>\n</tool_call>"'
        return Template(output_spec.tool_call_format.call_rule).substitute(
            name=_quote_literal(tool_name),
            quoted=_quote_literal(json.dumps(tool_name)),
            arguments=self._add_json_rule(schema, INDENTED_JSON_OPTIONS, tool_name),
        )

    def _add_xml_argument_rules(self, tool_name: str, schema: JsonSchema) -> str:
        # RAW_STRING is an unquoted string: text that contains no closing tag, then that tag.
        raw_string_rule = (
            f"RAW_STRING: (/{ANY_TEXT_PATTERN}/"
            f" & ~/{ANY_TEXT_PATTERN}{CLOSING_TAG_PATTERN}{ANY_TEXT_PATTERN}/)"
            r' "\n</parameter>\n"'
        )
        if raw_string_rule not in self.lines:
            self.lines.append(raw_string_rule)
        if not self.output_spec.is_schema_enforced(tool_name):
            return r"(/<parameter=[^<>\n]+>\n/ RAW_STRING)*"

        definitions = {keyword: schema[keyword] for keyword in DEFINITION_KEYWORDS & schema.keys()}
        arguments = []
        for name, property_schema in schema.get("properties", {}).items():
            encoding = get_argument_encoding(property_schema, schema)
            alternatives = [
                _quote_literal(literal + "\n</parameter>\n") for literal in encoding.literals
            ]
            if encoding.allows_json:
                json_rule = self._add_json_rule(
                    property_schema | definitions, SINGLE_LINE_JSON_OPTIONS, tool_name
                )
                alternatives.append(rf'{json_rule} "\n</parameter>\n"')
            value = "RAW_STRING" if encoding.allows_raw_string else " | ".join(alternatives)
            parameter_tag = _quote_literal(f"<parameter={name}>\n")
            argument = f"({parameter_tag} ({value}))"
            arguments.append(argument if name in schema.get("required", []) else f"{argument}?")
            self._count_schema_bytes(len(parameter_tag) + len(value), tool_name)
        return " ".join(arguments)

    def _add_json_rule(
        self, schema: JsonSchema, json_options: Mapping[str, object], tool_name: str | None
    ) -> str:
        schema_text = json.dumps(schema | {"x-guidance": json_options}, separators=(",", ":"))
        self._count_schema_bytes(len(schema_text), tool_name)
        if reason := next(_find_unenforced_constraints(schema), None):
            raise _build_schema_error(tool_name, reason)
        rule_name = f"json_{len(self.lines)}"
        self.lines.append(f"{rule_name}: %json {schema_text}")
        self.tool_name_by_line[len(self.lines)] = tool_name
        return rule_name

    def _count_schema_bytes(self, byte_count: int, tool_name: str | None) -> None:
        self.schema_bytes += byte_count
        if self.schema_bytes > MAX_SCHEMA_BYTES:
            reason = f"the schemas of one request may have {MAX_SCHEMA_BYTES} bytes together."
            raise _build_schema_error(tool_name, reason)


def _find_unenforced_constraints(schema: object) -> Iterator[str]:
    """Yields a message for each constraint that llguidance would compile but not enforce."""
    if isinstance(schema, list):
        for item in schema:
            yield from _find_unenforced_constraints(item)
    elif isinstance(schema, dict):
        min_properties = schema.get("minProperties")
        required = schema.get("required")
        required_count = len(required) if isinstance(required, list) else 0
        # The model could reach a higher minimum by repeating one key.
        if isinstance(min_properties, int | float) and min_properties > required_count + 1:
            yield "`minProperties` may ask for only one property beyond those in `required`."
        for keyword, value in schema.items():
            if keyword in ("const", "enum") and _has_inexact_integer(value):
                yield f"an integer in `{keyword}` may be at most {MAX_EXACT_INTEGER} in size."
            if keyword in {"properties", *DEFINITION_KEYWORDS} and isinstance(value, dict):
                value = list(value.values())  # the keys are names, not keywords
            yield from _find_unenforced_constraints(value)


def _has_inexact_integer(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_inexact_integer, value.values()))
    if isinstance(value, list):
        return any(map(_has_inexact_integer, value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def _build_schema_error(tool_name: str | None, reason: str) -> ApiError:
    if tool_name is None:
        return ApiError(f"its schema cannot be enforced: {reason}", "response_format")
    return ApiError(f"the parameters of {tool_name!r} cannot be enforced: {reason}", "tools")


def _quote_literal(text: str) -> str:
    """Returns `text` as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
