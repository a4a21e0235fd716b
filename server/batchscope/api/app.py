"""Builds the FastAPI application from the routes, the error handler and the middleware."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from batchscope import __version__
from batchscope.api import monitoring_routes
from batchscope.api.http.access_control import AccessControlMiddleware, parse_allowed_origins
from batchscope.api.http.errors import build_error_response
from batchscope.api.openai import routes
from batchscope.api.openai.unsupported_fields import build_not_found_error
from batchscope.api.openapi_names import StableSchemaApp
from batchscope.api.service import InferenceService


def create_app(service: InferenceService) -> StableSchemaApp:
    app = StableSchemaApp(
        title="Batchscope",
        version=__version__,
        # The Swagger UI and ReDoc pages load scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    app.include_router(routes.router)
    app.include_router(monitoring_routes.router)
    static_files = monitoring_routes.NoCacheStaticFiles(directory=monitoring_routes.WEB_DIRECTORY)
    app.mount("/static", static_files)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if error.status_code < 500 and path.endswith("/completions"):
            app.state.service.telemetry.metrics.record_finish("rejected")
        if error.status_code == 404 and error.detail == "Not Found":
            error = build_not_found_error(path)
        return build_error_response(error)

    app.add_middleware(AccessControlMiddleware, settings=service.settings)
    if allowed_origins := parse_allowed_origins(service.settings):
        app.add_middleware(
            CORSMiddleware, allow_origins=allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
