"""Computes Locust's `all users` entry: the output tokens received in each second of the test.

Token counts are estimated from chunks as they arrive. The usage at the end of a response may show
that its chunks carried more or fewer tokens, and then the affected seconds are corrected.
"""

import time
from collections import defaultdict
from typing import Protocol

from batchscope_client.endpoint import is_simulated
from batchscope_client.stream import ResponseStream

TICKS_PER_SECOND = 20
# A logged second whose error exceeds this fraction causes an immediate rewrite of the entry.
CORRECTION_THRESHOLD_FRACTION = 0.05

# (age in seconds, token count) pairs. Ages are relative, so machines need no synchronized clocks.
TokenReport = list[tuple[float, float]]


class StatisticsEntry(Protocol):
    """The part of Locust's `StatsEntry` that `ThroughputLog` uses."""

    def reset(self) -> None:
        """Discard all samples."""

    def log(self, value: float, content_length: int, /) -> None:
        """Add `value` as a sample."""


def get_tick_index(timestamp: float) -> int:
    return int(timestamp * TICKS_PER_SECOND)


class TokenCounter:
    """Counts output tokens by tick, in each process that runs users."""

    def __init__(self) -> None:
        self.unreported_tokens: dict[int, float] = defaultdict(float)  # by tick index
        # For each in-flight stream, the estimates counted so far, by tick index
        self.estimated_tokens_by_stream: dict[ResponseStream, dict[int, float]] = {}
        self.tokens_per_chunk = 1.0  # of the last successful response
        self.is_simulated = False  # the latest tokens came from a simulated GPU

    def feed_stream(self, stream: ResponseStream, data: bytes) -> None:
        """Feed `data` to `stream`, and count the estimated new tokens in the current tick."""
        previous_tokens = self._estimate_tokens(stream)
        stream.feed_bytes(data)
        new_tokens = self._estimate_tokens(stream) - previous_tokens
        if new_tokens:
            tick_index = get_tick_index(time.perf_counter())
            self.is_simulated = is_simulated(stream.model)
            tokens_by_tick = self.estimated_tokens_by_stream.setdefault(stream, defaultdict(float))
            tokens_by_tick[tick_index] += new_tokens
            self.unreported_tokens[tick_index] += new_tokens

    def finalize_stream(self, stream: ResponseStream) -> None:
        """Replace the estimates for `stream` with its final counts, unless it was interrupted."""
        estimated_tokens_by_tick = self.estimated_tokens_by_stream.pop(stream, {})
        if stream.end_time and not stream.error:
            for tick_index, token_count in estimated_tokens_by_tick.items():
                self.unreported_tokens[tick_index] -= token_count
            for _, receive_time, token_count in stream.iter_chunk_timings():
                self.unreported_tokens[get_tick_index(receive_time)] += token_count
            self.tokens_per_chunk = stream.output_tokens / len(stream.chunk_times)

    def flush_report(self) -> TokenReport:
        """Return and clear the unreported counts. A correction may be negative."""
        now = time.perf_counter()
        tokens_by_tick = self.unreported_tokens
        self.unreported_tokens = defaultdict(float)
        return [
            (now - (tick_index + 0.5) / TICKS_PER_SECOND, token_count)
            for tick_index, token_count in tokens_by_tick.items()
            if token_count
        ]

    def _estimate_tokens(self, stream: ResponseStream) -> float:
        return stream.reported_output_tokens or len(stream.chunk_times) * self.tokens_per_chunk


class ThroughputLog:
    """Sums the token reports by second, in the process that displays the statistics."""

    def __init__(self) -> None:
        self.start_time = time.perf_counter()
        self.end_time = self.start_time
        self.is_stopped = False
        self.tokens_by_second: dict[int, float] = defaultdict(float)
        self.logged_throughputs: list[float] = []  # the samples in the entry, one for each second
        self.is_stale = False  # the entry must be reset and written again

    def add_report(self, token_report: TokenReport) -> None:
        now = time.perf_counter()
        changed_seconds = set()
        for age_seconds, token_count in token_report:
            receive_time = now - age_seconds
            offset_seconds = receive_time - self.start_time
            # Skip tokens from before a reset. A tick's midpoint may just precede `start_time`.
            if offset_seconds > -1 / TICKS_PER_SECOND:
                second = int(offset_seconds)
                self.tokens_by_second[second] += token_count
                self.end_time = max(self.end_time, receive_time)
                changed_seconds.add(second)
        if any(self.is_stopped or self._needs_correction(second) for second in changed_seconds):
            self.is_stale = True

    def mark_stopped(self) -> None:
        """Record the end of the test. Tokens that arrive later still extend `end_time`."""
        if not self.is_stopped:
            self.end_time = time.perf_counter()
            self.is_stopped = True
            self.is_stale = True

    @property
    def elapsed_seconds(self) -> float:
        return self.end_time - self.start_time

    def write_to_entry(self, entry: StatisticsEntry, delay_seconds: float) -> None:
        """Log to `entry` one sample for each second that ended at least `delay_seconds` ago."""
        if self.is_stale:
            entry.reset()
            self.logged_throughputs = []
        if not self.is_stopped:
            complete_second_count = int(time.perf_counter() - self.start_time - delay_seconds)
            unlogged_seconds = range(len(self.logged_throughputs), complete_second_count)
            throughputs = [self.tokens_by_second[second] for second in unlogged_seconds]
        elif self.is_stale:
            throughputs = self._compute_final_throughputs()
        else:
            throughputs = []
        for throughput in throughputs:
            entry.log(max(0, round(throughput, 1)), 0)
        self.logged_throughputs += throughputs
        self.is_stale = False

    def _needs_correction(self, second: int) -> bool:
        if second >= len(self.logged_throughputs):
            return False
        token_count = self.tokens_by_second[second]
        error_tokens = abs(token_count - self.logged_throughputs[second])
        return error_tokens > CORRECTION_THRESHOLD_FRACTION * token_count

    def _compute_final_throughputs(self) -> list[float]:
        """Return every second's throughput. A final partial second joins the last full second."""
        last_second = max(0, int(self.elapsed_seconds) - 1)
        tail_tokens = sum(
            token_count
            for second, token_count in self.tokens_by_second.items()
            if second >= last_second
        )
        throughputs = [self.tokens_by_second[second] for second in range(last_second)]
        throughputs.append(tail_tokens / (self.elapsed_seconds - last_second))
        return throughputs
