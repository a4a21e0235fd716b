"""Input files and a fault-injecting server for the tests of `batchscope batch`."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass

from batchscope_client.client import CompletionClient
from batchscope_loadtest.batch.input_file import BatchRequestStore
from batchscope_loadtest.batch.output_file import BatchResultFile
from batchscope_loadtest.batch.runner import BatchJob
from support.mock_server import HANG_SECONDS, MockServer, run_in_virtual_time, write_json_response


@dataclass
class FaultyServer(MockServer):
    """A non-streaming `MockServer` with /metrics and injected faults.

    `select_fault` maps a request's body (None for a GET) to an HTTP status, "cut", "hang" or raw
    response bytes. A false value means no fault.
    """

    non_streaming: bool = True
    select_fault: Callable[[dict | None], object] = lambda body: None
    metrics_text: str = ""
    peak_concurrency: int = 0

    async def route_request(self, path, body, writer):
        fault = self.select_fault(body)
        if body:
            self.peak_concurrency = max(self.peak_concurrency, self.open_request_count + 1)
        if fault == "hang":
            await asyncio.sleep(HANG_SECONDS)
        elif fault and isinstance(fault, int):
            write_json_response(writer, fault, {"error": {"message": "not now"}})
        elif isinstance(fault, bytes):
            writer.write(fault)
        elif path == "/metrics":
            writer.write(f"HTTP/1.1 200 OK\r\n\r\n{self.metrics_text}".encode())
        elif not fault:
            await super().route_request(path, body, writer)


def make_line(custom_id, url="/v1/completions", **body):
    body = {"prompt": f"about {custom_id}", "max_tokens": 5} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def make_lines(count):
    return [make_line(f"r{index}") for index in range(count)]


class BatchFiles:
    """The input and output files of one batch job."""

    def __init__(self, directory):
        self.input_path = directory / "in.jsonl"
        self.output_path = directory / "out.jsonl"

    def write_input(self, lines):
        self.input_path.write_text("\n".join(lines) + "\n", errors="surrogateescape")

    def run_job(self, mock, concurrency=4, retry_failed=False, **client_options):
        """Run in virtual time. Returns the `BatchTotals`, or None if no request was pending."""
        client = CompletionClient("http://127.0.0.1:1", **client_options)
        job = BatchJob(client, concurrency, retry_timeout_seconds=100)

        async def run_pending_requests():
            request_store = BatchRequestStore(self.input_path)
            with BatchResultFile(self.output_path, request_store, retry_failed) as result_file:
                if result_file.pending_count:
                    await job.run_requests(result_file)

        run_in_virtual_time(mock, run_pending_requests())
        return job.totals

    def read_results(self):
        return [json.loads(line) for line in self.output_path.read_text().splitlines()]

    def assert_all_succeeded(self, count):
        """Assert that each request of `make_lines(count)` has exactly one result, with a 200."""
        statuses = [
            (result["custom_id"], result["response"]["status_code"])
            for result in self.read_results()
        ]
        assert sorted(statuses) == sorted((f"r{index}", 200) for index in range(count))
