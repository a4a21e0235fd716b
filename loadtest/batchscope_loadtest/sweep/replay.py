"""Replays a trace as an open loop: each request is sent at its recorded arrival time.

There is no warm-up and no measurement window: every request counts, and runs to its end.
"""

import asyncio
import math
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from batchscope_client.client import CompletionClient
from batchscope_client.stream import ResponseStream
from batchscope_loadtest.sweep.intervals import (
    OUTCOME_TOO_LONG,
    TraceInterval,
    group_into_intervals,
)
from batchscope_loadtest.sweep.measurement import POLL_INTERVAL_SECONDS
from batchscope_loadtest.sweep.request_records import ResponseMetrics
from batchscope_loadtest.sweep.server_metrics import compute_counter_deltas, scrape_metrics
from batchscope_loadtest.sweep.stats import (
    MAX_DRIVER_LAG_SECONDS,
    MeasurementTotals,
    SweepRow,
    build_sweep_row,
)
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.liveness import check_server_healthy, check_server_reachable
from batchscope_loadtest.workloads.traces import RequestTrace, format_duration, format_timestamp
from batchscope_loadtest.workloads.traffic import TrafficGenerator
from batchscope_loadtest.workloads.workload import RequestWorkload

MAX_LATE_FRACTION = 0.05
STALL_THRESHOLD_SECONDS = 0.25
LONG_REPLAY_SECONDS = 1800
# Matches the context-length errors of Batchscope, vLLM, SGLang, llama.cpp, TGI and OpenAI.
CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context|KV cache holds|too long|max\w*[ _](model|seq|input)\w*[ _]len|max_new_tokens. must",
    re.IGNORECASE,
)
# A prompt counts as truncated if the server reports less than this fraction of its tokens.
TRUNCATED_PROMPT_FRACTION = 0.8


class TraceReplayer:
    """Replays one trace, and keeps its measurements even if the replay is interrupted."""

    def __init__(
        self, client: CompletionClient, workload: RequestWorkload, trace: RequestTrace
    ) -> None:
        self.client = client
        self.workload = workload
        self.trace = trace
        self.sequence_lengths = trace.prompt_tokens + trace.output_tokens
        self.responses: dict[int, ResponseMetrics] = {}  # ended requests, by trace row index
        self.open_streams: dict[int, ResponseStream] = {}  # in-flight requests, by trace row index
        self.send_delays: list[float] = []  # seconds from each arrival time to the actual send
        self.server_counter_deltas: dict[str, float] = {}
        self.start_time = 0.0
        self.end_time = 0.0
        self.output_tokens = 0.0  # summed over ended requests
        self.in_flight_seconds = 0.0  # summed over ended requests

    def build_start_messages(self) -> list[str]:
        """Describe the trace and its expected problems, before the replay starts."""
        trace = self.trace
        messages = [f"{trace}."]
        if max_model_len := self.client.max_model_len:
            too_long_count = int((self.sequence_lengths > max_model_len).sum())
            if too_long_count:
                messages.append(
                    f"{too_long_count:,} of them need more than the server's context of "
                    f"{max_model_len:,} tokens. They are sent all the same, and a rejection "
                    "counts as a miss."
                )
        if trace.skipped_row_count:
            messages.append(f"{_describe_skipped_rows(trace).capitalize()}.")
        messages.append(
            f"The replay takes {format_duration(trace.duration_seconds)}, and then waits for the "
            "last replies. Ctrl-C keeps what is done."
        )
        if trace.duration_seconds > LONG_REPLAY_SECONDS:
            messages.append("To shorten it, give --busiest-minutes, or a --time-scale below 1.")
        return messages

    async def replay_trace(self, on_progress: Callable[[str], object]) -> None:
        """Run the replay. `compute_results` works afterwards, even if this method raises."""
        initial_metrics = await scrape_metrics(self.client)
        async with TrafficGenerator(self.client, self.workload) as traffic:
            self.start_time = time.perf_counter()
            dispatch_task = traffic.spawn_task(self._dispatch_requests(traffic))
            try:
                while self.open_streams or not dispatch_task.done():
                    await asyncio.sleep(POLL_INTERVAL_SECONDS)
                    await check_server_reachable(self.client)
                    on_progress(self._format_progress())
                dispatch_task.result()
            finally:
                if self.open_streams or not dispatch_task.done():  # interrupted
                    self.end_time = time.perf_counter()
        final_metrics = await scrape_metrics(self.client)
        self.server_counter_deltas = compute_counter_deltas(initial_metrics, final_metrics)
        responses = self.responses.values()
        if any(response.error not in (None, OUTCOME_TOO_LONG) for response in responses):
            await check_server_healthy(self.client, self.workload)

    async def _dispatch_requests(self, traffic: TrafficGenerator) -> None:
        # A new seed for each replay, or a second replay would hit the server's prefix cache.
        seed = secrets.randbits(64)
        for row_index, arrival_offset in enumerate(self.trace.arrival_times):
            body = self.workload.build_request(
                token_ids=self.trace.generate_token_ids(row_index, seed),
                output_tokens=int(self.trace.output_tokens[row_index]),
            )
            stream = ResponseStream(arrival_time=self.start_time + float(arrival_offset))
            await asyncio.sleep(stream.arrival_time - time.perf_counter())
            self.open_streams[row_index] = stream
            traffic.spawn_task(self._send_request(traffic, row_index, body))

    async def _send_request(
        self, traffic: TrafficGenerator, row_index: int, body: dict[str, Any]
    ) -> None:
        stream = self.open_streams[row_index]
        self.send_delays.append(time.perf_counter() - stream.arrival_time)
        try:
            await traffic.send_request(body, stream)
        except Exception as error:  # an unexpected error must not leave `stream` open forever
            stream.close(repr(error))
        if self._is_context_overflow(row_index, stream):
            self.responses[row_index] = ResponseMetrics(error=OUTCOME_TOO_LONG)
        else:
            self.responses[row_index] = ResponseMetrics.from_stream(stream)
        self.end_time = time.perf_counter()
        self.output_tokens += stream.output_tokens
        self.in_flight_seconds += self.end_time - stream.arrival_time
        del self.open_streams[row_index]

    def _is_context_overflow(self, row_index: int, stream: ResponseStream) -> bool:
        if stream.error_status_code not in (400, 413, 422):
            return False
        if self.sequence_lengths[row_index] > (self.client.max_model_len or math.inf):
            return True
        return bool(CONTEXT_OVERFLOW_PATTERN.search(stream.error or ""))

    def _format_progress(self) -> str:
        elapsed_text = format_timestamp(time.perf_counter() - self.start_time)
        progress = (
            f"{elapsed_text} of {format_timestamp(self.trace.duration_seconds)}: "
            f"{len(self.responses):,} of {len(self.trace):,} requests have ended, and "
            f"{len(self.open_streams):,} are open"
        )
        if self.send_delays and self.send_delays[-1] > STALL_THRESHOLD_SECONDS:
            progress += "; the driver is behind"
        return progress

    def compute_results(
        self, targets: LatencyTargets, usd_per_hour: float
    ) -> tuple[SweepRow, list[TraceInterval]]:
        """Return the totals and the per-interval results. At least one request must have ended."""
        overdue_responses = self._collect_overdue_responses(targets)
        row_indices, responses = zip(*sorted((self.responses | overdue_responses).items()))
        open_streams = self.open_streams.values()
        open_output_tokens = sum(stream.output_tokens for stream in open_streams)
        open_seconds = sum(self.end_time - stream.arrival_time for stream in open_streams)
        totals = MeasurementTotals(
            elapsed_seconds=self.end_time - self.start_time,
            output_tokens=self.output_tokens + open_output_tokens,
            request_count=len(responses),
            in_flight_seconds=self.in_flight_seconds + open_seconds,
            server_counter_deltas=self.server_counter_deltas,
        )
        sent_trace = self.trace
        if len(self.send_delays) < len(self.trace):
            sent_trace = self.trace.select_rows(slice(len(self.send_delays)))
        row = build_sweep_row(
            totals,
            responses,
            user_count=None,
            request_rate=float(f"{sent_trace.request_rate:.3g}"),
            targets=targets,
            usd_per_hour=usd_per_hour,
        )
        intervals = group_into_intervals(
            arrival_times=self.trace.arrival_times[list(row_indices)],
            ttft_seconds=[
                math.nan if response.error else response.ttft_seconds for response in responses
            ],
            tpot_seconds=[response.effective_tpot_seconds or math.nan for response in responses],
            targets=targets,
            exceeds_context=[response.error == OUTCOME_TOO_LONG for response in responses],
        )
        notes = self._collect_notes(row, overdue_count=len(overdue_responses)) + row.notes
        return msgspec.structs.replace(row, notes=notes), intervals

    def _collect_overdue_responses(self, targets: LatencyTargets) -> dict[int, ResponseMetrics]:
        """Return the interrupted requests that have already missed the TTFT target.

        An interruption mostly cuts off slow requests, so omitting these would bias the results.
        """
        overdue_responses = {}
        for row_index, stream in self.open_streams.items():
            ttft_seconds = min([self.end_time, *stream.chunk_times]) - stream.arrival_time
            if targets.find_missed_targets(ttft_seconds, tpot_seconds=0):
                overdue_responses[row_index] = ResponseMetrics(ttft_seconds=ttft_seconds)
        return overdue_responses

    def _collect_notes(self, row: SweepRow, overdue_count: int) -> list[str]:
        notes = []
        if self.trace.skipped_row_count:
            notes.append(_describe_skipped_rows(self.trace))
        if row.misses.get(OUTCOME_TOO_LONG):
            notes.append(self._describe_context_overflows(row))
        if truncated_count := self._count_truncated_prompts():
            notes.append(
                f"the server counted far fewer tokens than were sent in {truncated_count:,} "
                "prompts; it may cut them to fit its context"
            )
        send_delays = np.array(self.send_delays)
        late_count = int((send_delays > MAX_DRIVER_LAG_SECONDS).sum())
        max_delay_seconds = send_delays.max()
        is_often_late = late_count > max(1, MAX_LATE_FRACTION * len(send_delays))
        if is_often_late or max_delay_seconds > STALL_THRESHOLD_SECONDS:
            notes.append(
                f"the driver fell behind: {late_count:,} requests were sent over "
                f"{1e3 * MAX_DRIVER_LAG_SECONDS:g} ms late, by up to "
                f"{1e3 * max_delay_seconds:,.0f} ms, and that wait is in their TTFT; use another "
                "machine, or raise --time-scale"
            )
        if len(self.responses) < len(self.trace):
            notes.append(self._describe_interruption(overdue_count))
        return notes

    def _count_truncated_prompts(self) -> int:
        truncated_count = 0
        for row_index, response in self.responses.items():
            min_expected_tokens = TRUNCATED_PROMPT_FRACTION * self.trace.prompt_tokens[row_index]
            if 0 < (response.prompt_tokens or 0) < min_expected_tokens:
                truncated_count += 1
        return truncated_count

    def _describe_context_overflows(self, row: SweepRow) -> str:
        too_long_count = row.misses[OUTCOME_TOO_LONG]
        note = (
            f"{too_long_count:,} of {row.requests:,} requests were too long for the server's "
            "context"
        )
        if self.client.max_model_len:
            note += f" of {self.client.max_model_len:,} tokens"
        note += "; they count as errors, and put no load on it"
        if other_count := row.requests - too_long_count:
            note += f" ({row.attainment * row.requests / other_count:.1%} of the others were good)"
        return note

    def _describe_interruption(self, overdue_count: int) -> str:
        note = (
            f"it stopped at {format_timestamp(self.end_time - self.start_time)}, with "
            f"{len(self.responses):,} of {len(self.trace):,} requests ended and "
            f"{len(self.open_streams):,} open"
        )
        if overdue_count:
            note += f"; of those, {overdue_count:,} had already missed the TTFT target and count"
        if len(self.open_streams) > overdue_count:
            note += "; the open ones that are left out may be the slowest"
        return note


def _describe_skipped_rows(trace: RequestTrace) -> str:
    return (
        "failed requests in the file, with no prompt or no reply, are left out: "
        f"{trace.skipped_row_count:,}"
    )
