"""Aborts connections whose clients neither send nor read, so that other clients can connect."""

import asyncio
import contextlib
import socket
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

KEEP_ALIVE_SECONDS = 120
# By default the kernel's send buffer grows to megabytes. Progress is visible only in the
# transport's buffer, so a slow reader would be indistinguishable from a stalled one.
SEND_BUFFER_BYTES = 128 << 10


class ConnectionManager:
    """Enforces the connection limit, and the timeouts on clients that send or read too slowly."""

    def __init__(self, max_connections: int, timeout_seconds: float) -> None:
        self.max_connections = max_connections
        self.timeout_seconds = timeout_seconds
        self.open_connections: set[HttpConnection] = set()
        # The connections that have not delivered a complete request, in order of longest wait
        self.request_deadlines: dict[HttpConnection, float] = {}

    def add_connection(self, connection: "HttpConnection") -> None:
        """Above `max_connections`, evicts the connection that has waited longest for a request.

        If all other connections are busy, the evicted one is `connection` itself.
        """
        self.open_connections.add(connection)
        self.set_request_deadline(connection, self.timeout_seconds)
        if len(self.open_connections) > self.max_connections:
            evicted_connection = next(
                candidate for candidate in self.request_deadlines if not candidate.unsent_bytes
            )
            evicted_connection.abort_connection()

    def set_request_deadline(self, connection: "HttpConnection", timeout_seconds: float) -> None:
        self.request_deadlines.pop(connection, None)  # so that the entry moves to the end
        if connection in self.open_connections:
            self.request_deadlines[connection] = time.monotonic() + timeout_seconds

    def remove_connection(self, connection: "HttpConnection") -> None:
        self.open_connections.discard(connection)
        self.request_deadlines.pop(connection, None)

    def abort_timed_out_connections(self) -> None:
        now = time.monotonic()
        for connection in list(self.open_connections):
            deadline = self.request_deadlines.get(connection, now)
            is_request_overdue = deadline < now and not connection.unsent_bytes
            is_response_stalled = connection.poll_stall_seconds(now) > self.timeout_seconds
            if is_request_overdue or is_response_stalled:
                connection.abort_connection()

    def abort_all_connections(self) -> None:
        for connection in list(self.open_connections):
            connection.abort_connection()


class HttpConnection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, extended to report its state to a ConnectionManager."""

    def __init__(self, manager: ConnectionManager, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.manager = manager
        self.is_idle = False  # between a response and the first byte of the next request
        self.last_unsent_bytes = 0
        self.last_progress_time = 0.0

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def poll_stall_seconds(self, now: float) -> float:
        """Returns how long the write buffer has been non-empty and unchanged in size.

        The buffer is polled, so that writing a token has no bookkeeping cost.
        """
        if not self.unsent_bytes or self.unsent_bytes != self.last_unsent_bytes:
            self.last_unsent_bytes = self.unsent_bytes
            self.last_progress_time = now
        return now - self.last_progress_time

    def abort_connection(self) -> None:
        self.manager.remove_connection(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with contextlib.suppress(OSError):  # the client may have disconnected already
            client_socket = transport.get_extra_info("socket")
            client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        self.manager.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.manager.remove_connection(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self.is_idle:
            self.is_idle = False
            self.manager.set_request_deadline(self, self.manager.timeout_seconds)
        super().data_received(data)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.cycle.response_complete:  # the request was rejected before its body had arrived
            self._enter_idle_state()
        else:
            self.manager.request_deadlines.pop(self, None)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.pipeline and (self.cycle.response_complete or self.cycle.more_body):
            self._enter_idle_state()

    def resume_writing(self) -> None:
        self.last_unsent_bytes = 0
        super().resume_writing()

    def _enter_idle_state(self) -> None:
        self.is_idle = True
        self.manager.set_request_deadline(self, KEEP_ALIVE_SECONDS)
