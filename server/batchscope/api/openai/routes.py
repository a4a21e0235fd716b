"""The OpenAI-compatible routes.

A completion or chat request passes through these modules, in this order:

1. http/body.py parses the JSON body into a model from request_schemas.py.
2. input_processing.py tokenizes the prompt and builds one `SequenceInput` for each choice.
3. The route returns a `CompletionResponse` (streaming.py). No sequence has been submitted yet.
4. When Starlette sends that response, generation.py submits the sequences. They pass through
   api/service.py and supervisor/ to the engine process: engine/process.py, engine/engine.py,
   scheduler/ and worker/.
5. Each step's tokens return through `InferenceService.handle_report`, and generation.py
   detokenizes each into a `TokenDelta`.
6. output_formatting.py converts the deltas to OpenAI's JSON, which streaming.py sends as
   server-sent events or as one body.

A route's `name=` determines its public operation id in /openapi.json (see openapi_names.py).
"""

from typing import Any

from fastapi import APIRouter, Request, Response

from batchscope.api.http.body import JsonRoute, run_in_thread_if_large
from batchscope.api.http.errors import ApiError, ErrorBody
from batchscope.api.openai.input_processing import process_chat_request, process_completion_request
from batchscope.api.openai.output_formatting import ChatFormatter, CompletionFormatter
from batchscope.api.openai.request_schemas import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from batchscope.api.openai.response_schemas import (
    ChatCompletion,
    DetokenizeResponse,
    ModelCard,
    ModelList,
    TextCompletion,
    TokenizeResponse,
)
from batchscope.api.openai.streaming import CompletionResponse
from batchscope.api.service import InferenceService

MAX_TOKENIZE_TOKENS = 131_072
OPENAPI_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "Refused: 400, 401, 403, 413 or 429"},
    "5XX": {"model": ErrorBody, "description": "The model failed, or the server is stopping"},
}
OPENAPI_STREAM_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "content": {"text/event-stream": {}},
        "description": "A JSON body, or server-sent events with `stream`",
    }
}
router = APIRouter(route_class=JsonRoute, responses=OPENAPI_ERROR_RESPONSES)


def get_service(request: Request) -> InferenceService:
    return request.app.state.service


@router.post(
    "/v1/completions",
    name="completions",
    response_model=TextCompletion,
    responses=OPENAPI_STREAM_RESPONSES,
)
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    service = get_service(request)
    processed_request = await run_in_thread_if_large(
        request, process_completion_request, service, body
    )
    return CompletionResponse(service, processed_request, body, CompletionFormatter)


@router.post(
    "/v1/chat/completions",
    name="chat_completions",
    response_model=ChatCompletion,
    responses=OPENAPI_STREAM_RESPONSES,
)
async def create_chat_completion(body: ChatCompletionRequest, request: Request) -> Response:
    service = get_service(request)
    processed_request = await run_in_thread_if_large(request, process_chat_request, service, body)
    return CompletionResponse(service, processed_request, body, ChatFormatter)


@router.get("/v1/models", name="models")
async def list_models(request: Request) -> ModelList:
    return {"object": "list", "data": [await get_model(request, name="")]}


@router.get("/v1/models/{name:path}", name="model")
async def get_model(request: Request, name: str) -> ModelCard:
    # The server has one model, and returns that model for every `name`.
    service = get_service(request)
    return {
        "id": service.model_id,
        "object": "model",
        "created": 0,
        "owned_by": "batchscope",
        "root": service.model_source.name,
        "max_model_len": service.engine_info.max_model_len,
        "random_weights": not (service.model_source.directory or service.engine_info.is_simulated),
        "simulated": service.engine_info.is_simulated,
    }


@router.post("/tokenize", name="tokenize")
async def tokenize_prompt(body: TokenizeRequest, request: Request) -> TokenizeResponse:
    service = get_service(request)
    max_model_len = service.engine_info.max_model_len
    max_tokens = max(MAX_TOKENIZE_TOKENS, max_model_len)
    if body.messages is not None and body.prompt is None:
        token_ids = await run_in_thread_if_large(
            request, service.chat_template.encode_messages, body.messages, body, max_tokens
        )
    elif body.prompt is not None and body.messages is None:
        token_ids = await run_in_thread_if_large(
            request, service.tokenizer.encode, body.prompt, max_tokens, body.add_special_tokens
        )
    else:
        raise ApiError("give either this or messages.", "prompt")
    return {"tokens": token_ids, "count": len(token_ids), "max_model_len": max_model_len}


@router.post("/detokenize", name="detokenize")
async def detokenize_tokens(body: DetokenizeRequest, request: Request) -> DetokenizeResponse:
    service = get_service(request)
    max_tokens = max(MAX_TOKENIZE_TOKENS, service.engine_info.max_model_len)
    if len(body.tokens) > max_tokens:
        raise ApiError(f"there are {len(body.tokens)}, and the limit is {max_tokens}.", "tokens")
    token_ids = service.tokenizer.validate_token_ids(body.tokens, "tokens")
    return {"prompt": await run_in_thread_if_large(request, service.tokenizer.decode, token_ids)}
