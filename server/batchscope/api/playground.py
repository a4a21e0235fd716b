"""The routes of the live page's playground. These requests run normally but record no metrics."""

import dataclasses
from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from batchscope.api.http.body import JsonRoute, run_in_thread_if_large
from batchscope.api.openai.input_processing import (
    ProcessedRequest,
    process_completion_request,
    process_probabilities_request,
)
from batchscope.api.openai.output_formatting import CompletionFormatter
from batchscope.api.openai.request_schemas import (
    CompletionRequest,
    ProbabilitiesRequest,
    StreamOptions,
)
from batchscope.api.openai.routes import get_service
from batchscope.api.openai.streaming import CompletionResponse, ProbabilitiesResponse

PLAYGROUND_MAX_TOKENS = 96


async def suspend_load_measurement(request: Request) -> AsyncIterator[None]:
    """A FastAPI dependency that pauses load measurement until the response has been sent."""
    with get_service(request).telemetry.live_feed.load_tracker.pause_measurement():
        yield


router = APIRouter(
    prefix="/playground",
    route_class=JsonRoute,
    dependencies=[Depends(suspend_load_measurement)],
    include_in_schema=False,
)


@router.post("/odds")
async def get_token_probabilities(body: ProbabilitiesRequest, request: Request) -> Response:
    service = get_service(request)
    processed_request = await run_in_thread_if_large(
        request, process_probabilities_request, service, body
    )
    return ProbabilitiesResponse(service, processed_request)


@router.post("/generate")
async def generate_text(body: ProbabilitiesRequest, request: Request) -> Response:
    service = get_service(request)
    completion_request = CompletionRequest(
        **body.model_dump(),
        max_tokens=PLAYGROUND_MAX_TOKENS,
        stream=True,
        stream_options=StreamOptions(include_usage=True),
    )
    processed_request = await run_in_thread_if_large(
        request, process_completion_request, service, completion_request
    )
    [sequence_input] = processed_request.sequence_inputs
    sampling_params = msgspec.structs.replace(sequence_input.sampling_params, record_metrics=False)
    sequence_input = dataclasses.replace(sequence_input, sampling_params=sampling_params)
    return CompletionResponse(
        service, ProcessedRequest([sequence_input]), completion_request, CompletionFormatter
    )
