"""Controls the demo's load generator, which is a subprocess so that it cannot block the server."""

import asyncio
import contextlib
import os
import sys

import msgspec

from batchscope_loadtest.load_generator import LoadCommand, LoadStatus

RESTART_DELAY_SECONDS = 1


class LoadGeneratorClient:
    """Writes a `LoadCommand` a line to the subprocess, and reads a `LoadStatus` a line from it."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self.api_key = api_key
        self.process: asyncio.subprocess.Process | None = None
        self.load_command = LoadCommand()
        self.measurement_future: asyncio.Future[LoadStatus] | None = None
        self.process_error = ""  # why the subprocess last exited
        self.request_error = ""  # why the subprocess's HTTP requests are failing

    @property
    def status_message(self) -> str:
        """The error for the page to show, or "" if there is none."""
        if self.request_error:
            return f"The users' requests fail: {self.request_error}"
        return self.process_error

    async def run(self) -> None:
        """Runs the subprocess, and restarts it whenever it exits, until cancelled."""
        while True:
            try:
                exit_status = await self._run_process()
                cause = f"status {exit_status}"
            except OSError as error:
                cause = str(error)
            exit_message = f"The users' process ended ({cause})"
            self._handle_status(LoadStatus(error=f"{exit_message}."))
            self.request_error = ""
            self.process_error = f"{exit_message}. Starting another."
            await asyncio.sleep(RESTART_DELAY_SECONDS)
            self.process_error = f"{exit_message}, and was started again."

    def send_command(self, command: LoadCommand) -> None:
        """Replaces the current load. If no subprocess is alive, the next one gets `command`."""
        self.load_command = command
        self.request_error = ""
        self._write_command()

    async def wait_for_measurement(self) -> LoadStatus:
        """Returns the next status. Call right after sending a command with `measure_seconds`."""
        self.measurement_future = asyncio.get_running_loop().create_future()
        return await self.measurement_future

    def _write_command(self) -> None:
        stdin = self.process.stdin if self.process else None
        if stdin and not stdin.is_closing():
            stdin.write(msgspec.json.encode(self.load_command) + b"\n")

    def _handle_status(self, status: LoadStatus) -> None:
        if self.measurement_future and not self.measurement_future.done():
            self.measurement_future.set_result(status)
        elif self.load_command.user_count:
            self.request_error = status.error

    async def _run_process(self) -> int:
        """Runs one subprocess to its end, and returns its exit status."""
        command_line = [sys.executable, "-P", "-m", "batchscope_loadtest.load_generator", self.url]
        process = await asyncio.create_subprocess_exec(
            *command_line,
            stdin=asyncio.subprocess.PIPE,  # the subprocess exits when this pipe closes
            stdout=asyncio.subprocess.PIPE,
            env={**os.environ, "BATCHSCOPE_API_KEY": self.api_key or ""},
            start_new_session=True,
        )
        self.process = process
        assert process.stdout
        try:
            self._write_command()
            async for line in process.stdout:
                self._handle_status(msgspec.json.decode(line, type=LoadStatus))
            return await process.wait()
        finally:
            self.process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
