"""Starts one engine process, and exchanges messages with it over a socket pair."""

import asyncio
import contextlib
import socket
import sys
from typing import Self, cast

from batchscope.protocol import (
    EngineCrashed,
    EngineEvent,
    EngineHandshake,
    EngineInfo,
    EngineReport,
    EngineStartFailed,
    SequencesAdmitted,
    StartEngineRequest,
    decode_event,
    encode_message,
)
from batchscope.settings import Settings
from batchscope.utils.crash_causes import describe_exit, read_oom_kill_count
from batchscope.utils.errors import SetupError

MAX_BUFFERED_BYTES = 256 << 10
LENGTH_PREFIX_BYTES = 4
BYTES_PER_LOOP_YIELD = 512  # a step's report takes about 25 bytes per sequence
MAX_LOOP_YIELDS = 16
EXIT_TIMEOUT_SECONDS = 30  # freeing a large model's memory takes a while


class EngineDeadError(Exception):
    """The engine process has stopped. The message states the cause, then the remedy."""


class EngineClient:
    """The connection to one engine process.

    Each message has a length prefix, in the format of `multiprocessing.connection`.
    """

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        initial_oom_kill_count: int,
    ) -> None:
        self.process = process
        self.reader = reader
        self.writer = writer
        self.initial_oom_kill_count = initial_oom_kill_count
        self.kill_reason: str | None = None
        self.read_buffer = bytearray()
        self.last_read_bytes = 0

    @classmethod
    async def start(cls, settings: Settings) -> Self:
        """Spawns an engine process and sends it `settings`. Raises SetupError on failure."""
        try:
            engine_client = await cls._spawn_process()
        except OSError as error:
            raise SetupError(
                f"Cannot start the engine's process: {error.strerror or error}. "
                "Check the limits in `ulimit -a`."
            ) from None
        engine_client.send(StartEngineRequest(settings))
        return engine_client

    @classmethod
    async def _spawn_process(cls) -> Self:
        initial_oom_kill_count = read_oom_kill_count()
        parent_socket, child_socket = socket.socketpair()
        with child_socket, contextlib.ExitStack() as cleanup_on_error:
            cleanup_on_error.callback(parent_socket.close)
            # -P: the working directory may be a checkpoint, whose code must never be imported.
            # start_new_session: Ctrl-C in the terminal must reach only the parent process.
            command = (sys.executable, "-P", "-m", "batchscope.engine.process")
            process = await asyncio.create_subprocess_exec(
                *command,
                str(child_socket.fileno()),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,
            )
            cleanup_on_error.callback(process.kill)
            reader, writer = await asyncio.open_unix_connection(sock=parent_socket)
            cleanup_on_error.pop_all()
        return cls(process, reader, writer, initial_oom_kill_count)

    @property
    def can_send(self) -> bool:
        """False if the connection is closed or its write buffer is full.

        The engine reads only between steps, so until then each message is a copy in this process.
        """
        transport = self.writer.transport
        return not transport.is_closing() and transport.get_write_buffer_size() < MAX_BUFFERED_BYTES

    def send(self, message: object) -> None:
        if not self.writer.is_closing():
            payload = encode_message(message)
            self.writer.write(len(payload).to_bytes(LENGTH_PREFIX_BYTES) + payload)

    async def receive(self) -> SequencesAdmitted | EngineReport:
        """Returns a loaded engine's next event. Raises EngineDeadError if the engine stops."""
        return cast("SequencesAdmitted | EngineReport", await self._receive_event())

    async def receive_during_startup(self) -> EngineHandshake | EngineInfo:
        """Returns the EngineHandshake on the first call, and the EngineInfo on the second.

        Raises SetupError if the engine has stopped, or has rejected the settings or the model.
        """
        try:
            return cast("EngineHandshake | EngineInfo", await self._receive_event())
        except EngineDeadError as error:
            raise SetupError(f"The engine stopped while loading: {error}") from None

    def kill(self, reason: str | None = None) -> None:
        """Sends SIGKILL. `reason` becomes the message of the resulting EngineDeadError."""
        self.kill_reason = reason
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        self.writer.close()

    async def close(self) -> None:
        self.kill()
        await self.process.wait()

    async def _receive_event(self) -> EngineEvent:
        buffer = self.read_buffer
        while True:
            # With an incomplete prefix, `frame_bytes` still exceeds the length of the buffer.
            frame_bytes = LENGTH_PREFIX_BYTES + int.from_bytes(buffer[:LENGTH_PREFIX_BYTES])
            if len(buffer) >= frame_bytes:
                break
            await self._fill_read_buffer()
        event = decode_event(buffer[LENGTH_PREFIX_BYTES:frame_bytes])
        del buffer[:frame_bytes]
        if isinstance(event, EngineCrashed):
            raise EngineDeadError(event.cause)
        if isinstance(event, EngineStartFailed):
            raise SetupError(event.message)
        return event

    async def _fill_read_buffer(self) -> None:
        # The event loop accepts one connection per iteration, so one iteration per step would
        # starve new requests while many sequences stream. Steps that end during these yields are
        # read together, and their tokens share socket writes.
        yield_count = min(MAX_LOOP_YIELDS, self.last_read_bytes // BYTES_PER_LOOP_YIELD)
        for _ in range(yield_count):
            await asyncio.sleep(0)
        try:
            data = await self.reader.read(MAX_BUFFERED_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise EngineDeadError(self.kill_reason or await self._describe_exit())
        self.read_buffer += data
        self.last_read_bytes = len(data)

    async def _describe_exit(self) -> str:
        try:
            exit_status = await asyncio.wait_for(self.process.wait(), EXIT_TIMEOUT_SECONDS)
        except TimeoutError:
            return "it closed its connection, but did not exit. See the log above."
        return describe_exit(exit_status, self.initial_oom_kill_count)
