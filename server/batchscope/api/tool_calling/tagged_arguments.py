"""The encoding of tool arguments in Qwen3.5's XML format.

Each argument is in a `<parameter=NAME>` tag. A string is unquoted, `True`, `False` and `None` are
spelled as in Python, and any other value is JSON.
"""

import json
import re
from typing import Any, NamedTuple

import msgspec

from batchscope.api.tool_calling.output_spec import (
    ANNOTATION_KEYWORDS,
    JsonSchema,
    is_closed_object_schema,
)

CLOSING_TAG_PATTERN = r"<\/(parameter|function|tool_call)>"  # not allowed in an unquoted string
JSON_SCALAR_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null"}
# A larger `anyOf` is encoded as JSON without analysis: each branch may refer to a long `enum`.
MAX_ANY_OF_BRANCHES = 8

JsonScalar = str | bool | None


class ArgumentEncoding(NamedTuple):
    """The texts that are allowed inside one argument's tag."""

    literals: dict[str, JsonScalar]  # each fixed text, and the value that it represents
    allows_raw_string: bool  # any other text is a string
    allows_json: bool  # any other text is JSON

    def parse_value(self, text: str) -> JsonScalar | msgspec.Raw:
        return self.literals.get(text, msgspec.Raw(text) if self.allows_json else text)


def can_encode_as_xml(schema: JsonSchema) -> bool:
    """Whether `schema` constrains each argument independently. If not, the grammar uses JSON."""
    properties = schema.get("properties", {})
    return (
        is_closed_object_schema(schema)
        and all(re.fullmatch(r"[^<>\n]+", name) for name in properties)
        and all(isinstance(property_schema, dict) for property_schema in properties.values())
        and not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema))
    )


def get_argument_encoding(property_schema: JsonSchema, root_schema: JsonSchema) -> ArgumentEncoding:
    """Returns an encoding in which every allowed text is valid under `property_schema`."""
    property_schema = _resolve_ref(property_schema, root_schema)
    branches = [property_schema]
    if _get_constraint_keywords(property_schema) == {"anyOf"}:
        any_of = property_schema["anyOf"]
        if isinstance(any_of, list) and 0 < len(any_of) <= MAX_ANY_OF_BRANCHES:
            branches = any_of
    encodings = [_get_branch_encoding(_resolve_ref(branch, root_schema)) for branch in branches]
    literals = {text: value for encoding in encodings for text, value in encoding.literals.items()}
    allows_json = any(encoding.allows_json for encoding in encodings)
    allows_raw_string = any(encoding.allows_raw_string for encoding in encodings)
    return ArgumentEncoding(
        literals, allows_raw_string=allows_raw_string and not allows_json, allows_json=allows_json
    )


def resolve_parameter_refs(function: dict[str, Any]) -> dict[str, Any]:
    """Resolves each parameter's `$ref` in `function`, which transformers' parser does not do."""
    root_schema = function.get("parameters") or {}
    properties = {}
    for name, property_schema in root_schema.get("properties", {}).items():
        resolved_schema = _resolve_ref(property_schema, root_schema)
        branches = resolved_schema.get("anyOf", []) + resolved_schema.get("oneOf", [])
        resolved_branches = [_resolve_ref(branch, root_schema) for branch in branches]
        properties[name] = resolved_schema | {"anyOf": resolved_branches, "oneOf": []}
    return {"name": function["name"], "parameters": {"properties": properties}}


def _get_branch_encoding(schema: JsonSchema) -> ArgumentEncoding:
    """A string with any constraint other than `enum` is encoded as JSON, in quotes."""
    declared_type = schema.get("type")
    type_names = declared_type if isinstance(declared_type, list) else [declared_type]
    values = schema.get("enum", [True, False, None])
    has_only_type_and_enum = _get_constraint_keywords(schema) <= {"type", "enum"}
    if not (has_only_type_and_enum and isinstance(values, list) and type_names and values):
        return ArgumentEncoding({}, allows_raw_string=False, allows_json=True)

    literal_values = [
        value
        for value in values
        if type(value) in JSON_SCALAR_TYPE_NAMES
        and JSON_SCALAR_TYPE_NAMES[type(value)] in type_names
        and not re.search(CLOSING_TAG_PATTERN, str(value))
    ]
    # Booleans and null are allowed in both spellings: JSON's and Python's.
    literals = {json.dumps(value): value for value in literal_values if not isinstance(value, str)}
    literals |= {str(value): value for value in literal_values}
    if "enum" in schema:
        has_other_values = len(literal_values) < len(values)
        return ArgumentEncoding(literals, allows_raw_string=False, allows_json=has_other_values)
    has_other_types = any(name not in JSON_SCALAR_TYPE_NAMES.values() for name in type_names)
    return ArgumentEncoding(
        literals, allows_raw_string="string" in type_names, allows_json=has_other_types
    )


def _resolve_ref(schema: object, root_schema: JsonSchema) -> JsonSchema:
    """Returns the referenced definition if `schema` is only a local `$ref`, or else `schema`."""
    if not isinstance(schema, dict):
        return {}
    match = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", str(schema.get("$ref")))
    if not match or _get_constraint_keywords(schema) != {"$ref"}:
        return schema
    section_name, definition_name = match.groups()
    definitions = root_schema.get(section_name)
    definition = definitions.get(definition_name) if isinstance(definitions, dict) else None
    return definition if isinstance(definition, dict) else schema


def _get_constraint_keywords(schema: JsonSchema) -> set[str]:
    return schema.keys() - ANNOTATION_KEYWORDS
