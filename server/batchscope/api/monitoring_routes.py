"""The monitoring routes: health check, Prometheus metrics, and the live page with its data."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from batchscope.api import playground
from batchscope.api.http.body import JsonRoute
from batchscope.api.http.errors import ApiError
from batchscope.api.openai.routes import OPENAPI_ERROR_RESPONSES, get_service
from batchscope.api.openai.streaming import encode_json
from batchscope.api.service import InferenceService
from batchscope.cost_model.hardware import find_datasheet_ceilings
from batchscope.telemetry.explanations import RESTARTING_STATUS, SWITCHING_STATUS

WEB_DIRECTORY = Path(__file__).parent.parent / "web"
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
# Without this header, a browser could run an older version's cached scripts against /live for days.
NO_CACHE_HEADERS = {"Cache-Control": "no-cache"}
router = APIRouter(route_class=JsonRoute, responses=OPENAPI_ERROR_RESPONSES)
router.include_router(playground.router)


class NoCacheStaticFiles(StaticFiles):
    """Static files that a browser must revalidate before each use."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(NO_CACHE_HEADERS)
        return response


@router.get("/health", name="health")
async def get_health(request: Request) -> dict[str, str]:
    service = get_service(request)
    if service.rejection_reason or not service.supervisor.is_alive:
        raise ApiError(service.rejection_reason or "The engine is restarting.", status_code=503)
    return {"status": "ok"}


@router.get(
    "/metrics",
    name="metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
async def get_metrics(request: Request) -> Response:
    text = generate_latest(get_service(request).telemetry.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/", include_in_schema=False)
async def get_index_page() -> Response:
    headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, **NO_CACHE_HEADERS}
    return FileResponse(WEB_DIRECTORY / "index.html", headers=headers)


@router.get("/live", include_in_schema=False)
async def get_live_snapshot(request: Request) -> Response:
    service = get_service(request)
    demo = getattr(request.app.state, "demo", None)  # set only by `batchscope demo`
    is_switching = demo is not None and demo.service_switcher.is_switching
    body = {
        "server": _build_server_state(service, is_switching),
        "demo": None if demo is None else demo.get_state(),
        "curves": service.curves.to_dicts(),
        **service.telemetry.live_feed.build_snapshot(
            _get_unavailable_status(service, is_switching)
        ),
    }
    return Response(encode_json(body), media_type="application/json")


def _build_server_state(service: InferenceService, is_switching: bool) -> dict[str, Any]:
    engine_info = service.engine_info
    datasheet_ceilings = None
    if not service.engine_info.is_simulated:
        datasheet_ceilings = find_datasheet_ceilings(engine_info.hardware.name, engine_info.dtype)
    lag_warning = ""
    if service.telemetry.simulation_lag_monitor and not is_switching:
        lag_warning = service.telemetry.simulation_lag_monitor.warning
    return {
        "model": service.deployment_label.model,
        "draft": service.deployment_label.draft,
        "formats": str(engine_info.formats),
        "hardware": service.telemetry.aggregator.hardware,
        "datasheet": datasheet_ceilings,
        "attention_timed": engine_info.backend == "cpu",
        "usd_per_hour": service.usd_per_hour,
        "price_assumed": service.settings.usd_per_hour is None,
        "engine_up": service.supervisor.is_alive,
        "simulated": service.engine_info.is_simulated,
        "switching": is_switching,
        "late": lag_warning,
        "refusal": service.rejection_reason,
    }


def _get_unavailable_status(
    service: InferenceService, is_switching: bool
) -> tuple[str, str] | None:
    """Returns the headline and detail that say why the engine is not serving, or None if it is."""
    if is_switching:
        return SWITCHING_STATUS
    if service.supervisor.is_alive:
        return None
    if service.rejection_reason:
        return "Stopped.", service.rejection_reason
    return RESTARTING_STATUS
