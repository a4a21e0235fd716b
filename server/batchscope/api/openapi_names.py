"""Keeps the names in /openapi.json independent of the names in the code.

Generated clients name their methods after operation ids and their classes after component schemas,
so both are public. An operation id comes from the `name=` of its route. A component schema has the
name of its class, unless `SCHEMA_NAME_BY_CLASS_NAME` lists the class.
"""

import json
import re
from typing import Any

from fastapi import FastAPI

SCHEMA_NAME_BY_CLASS_NAME = {
    # Requests
    "ChatCompletionRequest": "ChatRequest",
    "ChatMessageParam": "Message",
    "ContentPart": "Part",
    "CustomCallParam": "CustomCall",  # identical to the response's CustomCall
    "FunctionCallParam": "FunctionCall-Input",
    "JsonSchemaResponseFormat": "NamedSchema",
    "NamedTool": "Named",
    "ToolCallParam": "ToolCall-Input",
    "ToolDefinition": "Tool",
    # Responses
    "CompletionChoice": "TextChoice",
    "CompletionLogprobs": "TextLogprobs",
    "DetokenizeResponse": "Detokenized",
    "FunctionCall": "FunctionCall-Output",
    "PromptTokensDetails": "PromptDetails",
    "TextCompletion": "Completion",
    "TokenizeResponse": "Tokenized",
    "ToolCall": "ToolCall-Output",
    "TopLogprob": "Alternative",
    "UsageInfo": "Usage",
}
SCHEMA_REFERENCE_PATTERN = re.compile(r"(?<=#/components/schemas/)\w+")


class StableSchemaApp(FastAPI):
    """A FastAPI application whose OpenAPI document uses the public schema names."""

    def openapi(self) -> dict[str, Any]:
        document_text = SCHEMA_REFERENCE_PATTERN.sub(
            lambda match: _get_schema_name(match[0]), json.dumps(super().openapi())
        )
        document = json.loads(document_text)
        schemas = {}
        for class_name, schema in document["components"]["schemas"].items():
            schema_name = _get_schema_name(class_name)
            title = schema_name.partition("-")[0]  # without "-Input" or "-Output"
            schemas[schema_name] = schema | {"title": title}
        document["components"]["schemas"] = dict(sorted(schemas.items()))
        return document


def _get_schema_name(class_name: str) -> str:
    return SCHEMA_NAME_BY_CLASS_NAME.get(class_name, class_name)
