"""`batchscope serve`: loads the model, serves HTTP, and shuts down gracefully."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import uvloop

from batchscope.api.http.access_control import validate_authentication_settings
from batchscope.api.server import HttpServer, create_listen_socket, get_client_address, load_service
from batchscope.settings import Settings
from batchscope.utils.open_files import raise_open_file_limit

if TYPE_CHECKING:
    from fastapi import FastAPI

    from batchscope.api.service import InferenceService

SHUTDOWN_MESSAGE = "The server is shutting down."
SIMULATED_SERVER_NOTICE = (
    "No model runs: each step waits as long as `plan` expects of the reference engine on this "
    "GPU.\n"
    "The limits on a batch and a step are still those of `serve`, so queues can differ from "
    "`plan`'s."
)
# Creates a task that runs while the server does. The arguments are the app and the server's URL.
BackgroundTaskFactory = Callable[["FastAPI", str], Awaitable[None]]


def run_server(
    settings: Settings, background_task_factory: BackgroundTaskFactory | None = None
) -> None:
    """Serve until SIGINT, SIGTERM or a fatal engine error."""
    validate_authentication_settings(settings)
    logging.basicConfig(format="%(message)s")
    raise_open_file_limit()
    # During loading SIGINT may kill the process: there is no state to save, and the engine process
    # exits when its parent does.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with create_listen_socket(settings.host, settings.port) as listener:
        uvloop.run(_serve_until_shutdown(settings, listener, background_task_factory))


async def _serve_until_shutdown(
    settings: Settings,
    listener: socket.socket,
    background_task_factory: BackgroundTaskFactory | None,
) -> None:
    app = await _load_app(settings)
    server = HttpServer(app, settings)
    url = f"http://{get_client_address(listener)}"
    background_task: asyncio.Future[None] | None = None

    def reject_remaining_sequences() -> None:
        app.state.service.reject_all_sequences(SHUTDOWN_MESSAGE)

    def start_shutdown(drain_seconds: float) -> None:
        if background_task:
            background_task.cancel()
        server.schedule_shutdown(drain_seconds, on_timeout=reject_remaining_sequences)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, start_shutdown, 0)
    loop.add_signal_handler(signal.SIGTERM, start_shutdown, settings.drain_seconds)
    app.state.service.start_supervisor(on_fatal_error=lambda: start_shutdown(drain_seconds=0))
    print(_format_startup_banner(app.state.service, url), flush=True)
    if background_task_factory:
        background_task = asyncio.ensure_future(background_task_factory(app, url))
    await server.serve([listener])
    if background_task:
        background_task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await background_task
    await app.state.service.close(SHUTDOWN_MESSAGE)


async def _load_app(settings: Settings) -> "FastAPI":
    service = await load_service(settings)

    from batchscope.api.app import create_app

    return create_app(service)


def _format_startup_banner(service: "InferenceService", url: str) -> str:
    label = service.deployment_label
    engine_info = service.engine_info
    model_name = service.model_id if service.engine_info.is_simulated else label.model
    ceilings_source = "by datasheet" if service.engine_info.is_simulated else "measured"
    draft_suffix = f"; draft tokens from {label.draft}" if label.draft else ""
    lines = [
        f"Serving {model_name} at {url}",
        f"{label.device}, {ceilings_source}: {engine_info.hardware}",
        f"{engine_info.formats}; KV cache of {engine_info.kv_tokens:,} tokens{draft_suffix}",
    ]
    if service.engine_info.is_simulated:
        lines.append(SIMULATED_SERVER_NOTICE)
    return "\n".join(lines)
