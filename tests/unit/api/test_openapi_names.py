"""Pins the names in /openapi.json, from which generated clients derive methods and classes."""

import json
import re
from types import SimpleNamespace

import pytest

from batchscope.api.app import create_app
from batchscope.settings import Settings

EXPECTED_OPERATIONS = {
    "post /v1/completions": ("completions_v1_completions_post", "Completions"),
    "post /v1/chat/completions": ("chat_completions_v1_chat_completions_post", "Chat Completions"),
    "get /v1/models": ("models_v1_models_get", "Models"),
    "get /v1/models/{name}": ("model_v1_models__name__get", "Model"),
    "post /tokenize": ("tokenize_tokenize_post", "Tokenize"),
    "post /detokenize": ("detokenize_detokenize_post", "Detokenize"),
    "get /health": ("health_health_get", "Health"),
    "get /metrics": ("metrics_metrics_get", "Metrics"),
}
EXPECTED_SCHEMA_NAMES = (
    "AllowedTools Alternative ChatChoice ChatCompletion ChatLogprob ChatLogprobs ChatMessage "
    "ChatRequest Completion CompletionRequest CustomCall DetokenizeRequest Detokenized ErrorBody "
    "ErrorDetail FunctionCall-Input FunctionCall-Output Message ModelCard ModelList Named "
    "NamedSchema Part PromptDetails ResponseFormat StreamOptions TextChoice TextLogprobs "
    "TokenizeRequest Tokenized Tool ToolCall-Input ToolCall-Output ToolChoice Usage"
).split()


@pytest.fixture(scope="module")
def app():
    return create_app(SimpleNamespace(settings=Settings()))


def test_operation_ids_and_summaries_are_stable(app):
    operations = {
        f"{method} {path}": (operation["operationId"], operation["summary"])
        for path, path_item in app.openapi()["paths"].items()
        for method, operation in path_item.items()
    }
    assert operations == EXPECTED_OPERATIONS


def test_schema_names_and_titles_are_stable(app):
    schemas = app.openapi()["components"]["schemas"]
    assert list(schemas) == EXPECTED_SCHEMA_NAMES
    for name, schema in schemas.items():
        assert schema["title"] == name.removesuffix("-Input").removesuffix("-Output")


def test_references_use_the_stable_schema_names(app):
    referenced_names = re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(app.openapi()))
    assert set(referenced_names) == set(EXPECTED_SCHEMA_NAMES)
