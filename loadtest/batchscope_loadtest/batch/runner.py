"""Sends a batch file's pending requests at a constant concurrency, and counts their tokens."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from batchscope_client import ClientError
from batchscope_client.chunks import extract_error_message
from batchscope_client.client import CompletionClient
from batchscope_client.endpoint import is_simulated
from batchscope_client.formatting import strip_control_characters
from batchscope_loadtest.batch.input_file import BatchRequest
from batchscope_loadtest.batch.output_file import (
    BatchResult,
    BatchResultFile,
    build_result,
    is_successful,
)
from batchscope_loadtest.batch.sender import BatchRequestSender
from batchscope_loadtest.sweep.server_metrics import (
    collect_simulation_lag_notes,
    compute_counter_deltas,
    get_server_identity,
    resolve_hourly_price,
    scrape_metrics,
)

DEFAULT_CONCURRENCY = 64
# Extra requests, as a fraction of the server's maximum batch size. They wait in the server's
# queue, so that a finished sequence is replaced at the next step.
QUEUED_FRACTION = 1 / 8
FINAL_SCRAPE_TIMEOUT_SECONDS = 2


@dataclass
class BatchTotals:
    """The totals of one run, excluding the results that were already in the output file."""

    usd_per_hour: float
    price_source: str
    is_simulated: bool
    elapsed_seconds: float = 0.0
    success_count: int = 0
    missing_usage_count: int = 0  # successful responses without token counts
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_failure: str | None = None
    notes: list[str] = field(default_factory=list)

    def add_result(self, request: BatchRequest, result: BatchResult) -> None:
        if not is_successful(result):
            if not self.first_failure:
                self.first_failure = strip_control_characters(_describe_failure(request, result))
            return
        self.success_count += 1
        usage = result["response"]["body"].get("usage")
        prompt_tokens = _get_token_count(usage, "prompt_tokens", "input_tokens")
        output_tokens = _get_token_count(usage, "completion_tokens", "output_tokens")
        self.prompt_tokens += prompt_tokens
        self.output_tokens += output_tokens
        if not prompt_tokens and not output_tokens:
            self.missing_usage_count += 1


@dataclass
class BatchJob:
    """One run of `batchscope batch`."""

    client: CompletionClient
    concurrency: int | None  # None derives it from the server's maximum batch size
    retry_timeout_seconds: float
    usd_per_hour: float | None = None
    on_message: Callable[[str], object] = lambda message: None
    on_result: Callable[[], object] = lambda: None
    totals: BatchTotals | None = None  # None until the server has responded

    async def run_requests(self, result_file: BatchResultFile) -> None:
        """Send the pending requests. After a `ClientError`, `self.totals` has the partial run."""
        sender = BatchRequestSender(
            client=self.client,
            model=self.client.model,
            retry_timeout_seconds=self.retry_timeout_seconds,
            on_message=self.on_message,
        )
        async with self.client:
            server_metrics = await scrape_metrics(self.client)
            usd_per_hour, price_source = resolve_hourly_price(self.usd_per_hour, server_metrics)
            totals = BatchTotals(
                usd_per_hour=usd_per_hour,
                price_source=price_source,
                is_simulated="simulated" in server_metrics,
            )
            worker_count = min(self._choose_concurrency(server_metrics), result_file.pending_count)
            requests = result_file.request_store.iter_pending_requests()
            # Other servers may serve several models, but their results must not be mixed with a
            # simulated server's placeholder text.
            is_batchscope = bool(get_server_identity(server_metrics))
            require_same_model = is_batchscope or is_simulated(result_file.model)
            self.totals = totals
            start_time = time.perf_counter()
            try:
                async with asyncio.TaskGroup() as task_group:
                    liveness_task = task_group.create_task(sender.monitor_liveness())
                    workers = (
                        self._run_worker(requests, sender, result_file, totals, require_same_model)
                        for _ in range(worker_count)
                    )
                    await asyncio.wait([task_group.create_task(worker) for worker in workers])
                    liveness_task.cancel()
            except* ClientError as error_group:
                raise error_group.exceptions[0] from None
            finally:
                totals.elapsed_seconds = time.perf_counter() - start_time
                if sender.retry_count:
                    totals.notes.append(
                        f"the time includes waits for the server (retries: {sender.retry_count:,})"
                    )
                if totals.is_simulated:
                    totals.notes += await self._fetch_simulation_lag_notes(server_metrics)

    def _choose_concurrency(self, server_metrics: dict[str, float]) -> int:
        """Return the concurrency, and report it through `on_message`."""
        if self.concurrency:
            concurrency = self.concurrency
            reason = "as given"
        elif max_batch_size := int(server_metrics.get("max_batch_size", 0)):
            concurrency = max_batch_size + math.ceil(max_batch_size * QUEUED_FRACTION)
            reason = f"to fill its batch of {max_batch_size:,}"
        else:
            concurrency = DEFAULT_CONCURRENCY
            reason = "as it does not tell its batch size (--concurrency)"
        self.on_message(
            f"Sending to {self.client.public_url}, up to {concurrency:,} at a time, {reason}."
        )
        return concurrency

    async def _run_worker(
        self,
        requests: Iterator[BatchRequest],
        sender: BatchRequestSender,
        result_file: BatchResultFile,
        totals: BatchTotals,
        require_same_model: bool,
    ) -> None:
        """Send one request at a time from `requests`, an iterator that all workers share."""
        for request in requests:
            if request.error:
                result = build_result(request, error=request.error)
                await asyncio.sleep(0)  # many consecutive invalid lines must not delay Ctrl-C
            else:
                result = await sender.send_request(request)
            if require_same_model and is_successful(result):
                _validate_same_model(result_file, result["response"]["body"].get("model"))
            result_file.append_result(result)
            totals.add_result(request, result)
            self.on_result()

    async def _fetch_simulation_lag_notes(self, initial_metrics: dict[str, float]) -> list[str]:
        try:
            final_metrics = await asyncio.wait_for(
                scrape_metrics(self.client), FINAL_SCRAPE_TIMEOUT_SECONDS
            )
        except TimeoutError:
            return []
        return collect_simulation_lag_notes(compute_counter_deltas(initial_metrics, final_metrics))


def _validate_same_model(result_file: BatchResultFile, model: str | None) -> None:
    """Batchscope responds with its loaded model, which a restart or the demo page can change."""
    if result_file.model and model != result_file.model:
        raise ClientError(
            f"{result_file.path} has replies from {result_file.model!r}, but the server now runs "
            f"{model!r}. Serve the same model, or give another --out."
        )


def _get_token_count(usage: object, *field_names: str) -> int:
    """Return the first nonzero integer among the `field_names` of `usage`, or 0."""
    if isinstance(usage, dict):
        for field_name in field_names:
            token_count = usage.get(field_name)
            if isinstance(token_count, int) and token_count:
                return token_count
    return 0


def _describe_failure(request: BatchRequest, result: BatchResult) -> str:
    response = result["response"]
    if not response:
        return result["error"]["message"]
    message = extract_error_message(json.dumps(response["body"]).encode())
    return f"{request.location.title()}: HTTP {response['status_code']}: {message}"
