"""Starts the engine process, and serves the application on a socket.

This module has few imports, so that the engine process can be started early.
"""

import asyncio
import contextlib
import errno
import functools
import socket
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import uvicorn

from batchscope.api.http.connections import KEEP_ALIVE_SECONDS, ConnectionManager, HttpConnection
from batchscope.settings import Settings
from batchscope.supervisor.engine_client import EngineClient
from batchscope.utils.errors import SetupError
from batchscope.utils.open_files import get_max_connections

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from batchscope.api.model_files import ModelFiles
    from batchscope.api.service import InferenceService

LISTEN_BACKLOG = 4096
SHUTDOWN_FLUSH_SECONDS = 0.5
UVICORN_TICKS_PER_SECOND = 10


class HttpServer(uvicorn.Server):
    """A uvicorn server with connection timeouts and a shutdown deadline."""

    def __init__(self, app: "ASGIApp", settings: Settings) -> None:
        self.connection_manager = ConnectionManager(
            max_connections=get_max_connections(), timeout_seconds=settings.client_timeout
        )
        protocol_factory = functools.partial(HttpConnection, self.connection_manager)
        config = uvicorn.Config(
            app,
            http=protocol_factory,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            backlog=LISTEN_BACKLOG,
            log_level="error",
            access_log=False,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        if counter % UVICORN_TICKS_PER_SECOND == 0:
            self.connection_manager.abort_timed_out_connections()
        return await super().on_tick(counter)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Disables uvicorn's signal handlers, so that the caller controls the shutdown."""
        yield

    def schedule_shutdown(self, timeout_seconds: float, on_timeout: Callable[[], None]) -> None:
        """Stops listening now, and calls `on_timeout` after `timeout_seconds` to end open requests.

        Connections that are still open `SHUTDOWN_FLUSH_SECONDS` after that are aborted.
        """
        self.should_exit = True
        loop = asyncio.get_running_loop()
        loop.call_later(timeout_seconds, on_timeout)
        loop.call_later(
            timeout_seconds + SHUTDOWN_FLUSH_SECONDS, self.connection_manager.abort_all_connections
        )


async def load_service(
    settings: Settings, model_files: "ModelFiles | None" = None
) -> "InferenceService":
    """Starts an engine process, and returns the service once the model is loaded.

    Pass the `model_files` of an earlier service for the same model to avoid resolving them again.
    """
    # transformers imports torch if it is importable, which would cost 230 MB and one second in a
    # process that uses no tensors.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    engine_client = await EngineClient.start(settings)
    try:
        # Imported late, so that the API and engine processes run their imports in parallel.
        from batchscope.api.service import InferenceService

        return await InferenceService.from_settings(settings, engine_client, model_files)
    except BaseException:
        await engine_client.close()
        raise


def create_listen_socket(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} is in use. Stop what uses it, or give --port.") from None
        raise SetupError(f"Cannot listen on {host}:{port}: {error}. Check --host.") from None


def get_client_address(listen_socket: socket.socket, host: str | None = None) -> str:
    """Returns the "host:port" at which a client can reach `listen_socket`."""
    bound_host, port = listen_socket.getsockname()[:2]
    if not host:
        loopback_by_wildcard = {"0.0.0.0": "127.0.0.1", "::": "::1"}
        host = loopback_by_wildcard.get(bound_host, str(bound_host))
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
