"""The demo's load generator process: `python -m batchscope_loadtest.load_generator URL`.

Each line on stdin is a JSON `LoadCommand`, which replaces the previous command. Each line on stdout
is a JSON `LoadStatus`. The process exits at the end of stdin.
"""

import asyncio
import os
import sys
import tomllib
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files

import msgspec
import uvloop

from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_client.stream import ResponseStream
from batchscope_loadtest.sweep.results import SweepRun
from batchscope_loadtest.sweep.runner import SweepRunner
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.traffic import TrafficGenerator, detect_prompt_format
from batchscope_loadtest.workloads.workload import LengthRange, RequestWorkload

BURST_PROMPT_COUNT = 4
BURST_INTERVAL_SECONDS = 4
STATUS_INTERVAL_SECONDS = 1


class LoadCommand(msgspec.Struct, frozen=True):
    """The closed-loop load to generate. A `user_count` of 0 stops the load."""

    user_count: int = 0
    prompt_tokens: int = 16
    output_tokens: int = 128
    burst_tokens: int = 0  # the prompt length of periodic bursts of requests; 0 for no bursts
    prefix_fraction: float = 0.0
    use_real_prompts: bool = False  # send chats that end at EOS, instead of synthetic token ids
    measure_seconds: float = 0.0  # if nonzero, measure the load for this long and then stop it


class LoadStatus(msgspec.Struct, frozen=True):
    """A periodic status update, or the result of a measurement."""

    error: str = ""  # why requests are currently failing
    sweep_run: SweepRun | None = None


def make_fixed_length_workload(prompt_tokens: int, output_tokens: int) -> RequestWorkload:
    return RequestWorkload(
        prompt_length_range=LengthRange(prompt_tokens, prompt_tokens),
        output_length_range=LengthRange(output_tokens, output_tokens),
    )


def build_workload(command: LoadCommand) -> RequestWorkload:
    workload = make_fixed_length_workload(command.prompt_tokens, command.output_tokens)
    if not command.use_real_prompts:
        return replace(workload, prefix_fraction=command.prefix_fraction)
    toml_text = files(__package__).joinpath("load_generator.toml").read_text()
    chats = [
        {"messages": [{"role": "user", "content": prompt}]}
        for prompt in tomllib.loads(toml_text)["prompts"]
    ]
    # The prompts are editing tasks, which are normally run with greedy sampling.
    return replace(
        workload, custom_prompts=chats, extra_body={"ignore_eos": False, "temperature": 0}
    )


def write_status(status: LoadStatus) -> None:
    print(msgspec.json.encode(status).decode(), flush=True)


async def send_bursts(
    client: CompletionClient, workload: RequestWorkload, on_stream: Callable[[ResponseStream], None]
) -> None:
    """Repeatedly send `BURST_PROMPT_COUNT` requests at once, and pass each to `on_stream`."""
    while True:
        await asyncio.sleep(BURST_INTERVAL_SECONDS)
        requests = (
            client.stream_completion(workload.generate_request()) for _ in range(BURST_PROMPT_COUNT)
        )
        for stream in await asyncio.gather(*requests):
            on_stream(stream)


class LoadGenerator:
    """Executes `LoadCommand`s against the server at `url`."""

    def __init__(self, url: str) -> None:
        self.url = url
        # By model name. Cached, because detecting a prompt format adds to the load.
        self.prompt_formats: dict[str | None, str] = {}

    async def execute_command(self, command: LoadCommand) -> None:
        """Run `command`. After a `ClientError`, report the error and try again."""
        if not command.user_count:
            return
        while True:
            client = CompletionClient(self.url, api_key=os.environ.get("BATCHSCOPE_API_KEY"))
            try:
                if command.measure_seconds:
                    await self.measure_load(client, command)
                else:
                    await self.generate_load(client, command)
                return
            except ClientError as error:
                write_status(LoadStatus(error=str(error)))
                await asyncio.sleep(STATUS_INTERVAL_SECONDS)

    async def measure_load(self, client: CompletionClient, command: LoadCommand) -> None:
        workload = build_workload(command)
        sweep_runner = SweepRunner(
            client, workload, window_seconds=command.measure_seconds, targets=LatencyTargets()
        )
        sweep_run = await sweep_runner.measure_loads(
            user_counts=[command.user_count], request_rates=None
        )
        write_status(LoadStatus(sweep_run=sweep_run))
        self.prompt_formats[client.model] = workload.prompt_format

    async def generate_load(self, client: CompletionClient, command: LoadCommand) -> None:
        """Generate the load, and write a status periodically, until cancelled."""
        workload = build_workload(command)
        burst_workload = make_fixed_length_workload(command.burst_tokens, output_tokens=8)
        streams: list[ResponseStream] = []
        async with client, TrafficGenerator(client, workload, streams.append) as traffic:
            if client.model not in self.prompt_formats:
                probe_workload = make_fixed_length_workload(prompt_tokens=4, output_tokens=1)
                await detect_prompt_format(client, probe_workload)
                self.prompt_formats[client.model] = probe_workload.prompt_format
            workload.prompt_format = self.prompt_formats[client.model]
            burst_workload.prompt_format = workload.prompt_format
            traffic.start_closed_loop(command.user_count)
            if command.burst_tokens:
                traffic.spawn_task(send_bursts(client, burst_workload, streams.append))
            while True:
                await asyncio.sleep(STATUS_INTERVAL_SECONDS)
                first_error = next((stream.error for stream in streams if stream.error), "")
                write_status(LoadStatus(error=first_error))
                streams[:] = [stream for stream in streams if not stream.end_time]


async def process_commands(load_generator: LoadGenerator) -> None:
    """Execute each command from stdin, and cancel it when the next line or EOF arrives."""
    stdin_reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(stdin_reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    line = await stdin_reader.readline()
    while line:
        # The task group propagates an unexpected error, which ends the process.
        async with asyncio.TaskGroup() as task_group:
            command = msgspec.json.decode(line, type=LoadCommand)
            task = task_group.create_task(load_generator.execute_command(command))
            line = await stdin_reader.readline()
            task.cancel()


if __name__ == "__main__":
    uvloop.run(process_commands(LoadGenerator(sys.argv[1])))
