"""Measures one load in its steady state.

The measurement window opens after a warm-up. Throughput counts the tokens received inside the
window. Latencies are those of the requests that arrived inside the window. The load continues until
all of those requests end, so that long requests are not lost at the window's edges.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from batchscope_client.client import CompletionClient
from batchscope_client.stream import ResponseStream
from batchscope_loadtest.sweep.server_metrics import compute_counter_deltas, scrape_metrics
from batchscope_loadtest.workloads.liveness import check_server_healthy, check_server_reachable
from batchscope_loadtest.workloads.traffic import TrafficGenerator
from batchscope_loadtest.workloads.workload import RequestWorkload

POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class MeasurementWindow:
    """The raw measurements of one load. The driver is this process, which generates the load."""

    start_time: float
    end_time: float
    streams: list[ResponseStream]  # every request that was in flight at any time in the window
    server_counter_deltas: dict[str, float]  # empty unless the server is Batchscope
    driver_cpu_fraction: float  # of one core
    driver_lag_seconds: float  # the mean delay of the event loop's timers


async def measure_steady_state(
    client: CompletionClient,
    workload: RequestWorkload,
    window_seconds: float,
    user_count: int | None = None,
    request_rate: float | None = None,
    on_progress: Callable[[str], object] = lambda stage: None,
) -> MeasurementWindow:
    """Run an open loop at `request_rate`, or else a closed loop of `user_count` users.

    The window lasts at least `window_seconds`. Raises `ServerUnavailableError`.
    """
    streams: list[ResponseStream] = []
    timer_lags: list[float] = []

    async def wait_until(condition: Callable[[], object]) -> None:
        while not condition():
            expected_wake_time = time.perf_counter() + POLL_INTERVAL_SECONDS
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            timer_lags.append(time.perf_counter() - expected_wake_time)
            await check_server_reachable(client)

    async with TrafficGenerator(client, workload, on_request_start=streams.append) as traffic:
        on_progress("warming up")
        if request_rate:
            traffic.start_open_loop(request_rate)
            await wait_until(lambda: any(stream.end_time for stream in streams))
            # Warm up for twice the time that the first completed response took to appear.
            warmup_end_time = 2 * time.perf_counter() - streams[0].arrival_time
            await wait_until(lambda: time.perf_counter() >= warmup_end_time)
        else:
            traffic.start_closed_loop(user_count or 1)
            await wait_until(lambda: all(traffic.completed_request_counts))

        on_progress("timing")
        initial_metrics = await scrape_metrics(client)
        initial_request_counts = list(traffic.completed_request_counts)
        start_time = time.perf_counter()
        start_cpu_seconds = time.process_time()
        timer_lags.clear()

        def has_every_user_completed_request() -> bool:
            count_pairs = zip(traffic.completed_request_counts, initial_request_counts)
            return all(count > initial_count for count, initial_count in count_pairs)

        await wait_until(lambda: time.perf_counter() - start_time >= window_seconds)
        # A window shorter than one request would sample only part of the prefill and decode cycle.
        await wait_until(has_every_user_completed_request)
        await wait_until(lambda: streams[-1].arrival_time >= start_time)
        end_time = time.perf_counter()
        driver_lag_seconds = sum(timer_lags) / max(1, len(timer_lags))
        driver_cpu_fraction = (time.process_time() - start_cpu_seconds) / (end_time - start_time)
        final_metrics = await scrape_metrics(client)

        on_progress("finishing")
        window_streams = [
            stream
            for stream in streams
            if stream.arrival_time < end_time
            and (stream.end_time is None or stream.end_time >= start_time)
        ]
        await wait_until(lambda: all(stream.end_time for stream in window_streams))

    if any(stream.error for stream in window_streams):
        await check_server_healthy(client, workload)
    if user_count == 1:
        # Use whole requests: with no other user to average over, a partial one skews throughput.
        start_time = window_streams[0].arrival_time
        end_time = window_streams[-1].end_time or end_time
    return MeasurementWindow(
        start_time=start_time,
        end_time=end_time,
        streams=window_streams,
        server_counter_deltas=compute_counter_deltas(initial_metrics, final_metrics),
        driver_cpu_fraction=driver_cpu_fraction,
        driver_lag_seconds=driver_lag_seconds,
    )
