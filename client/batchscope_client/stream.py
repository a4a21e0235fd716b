"""Measures the latencies of one response. Does no I/O, so it works with any HTTP library."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from batchscope_client.chunks import (
    ChunkChoice,
    ChunkReader,
    ChunkUsage,
    ResponseChunk,
    extract_error_message,
)
from batchscope_client.formatting import strip_control_characters
from batchscope_client.timeline import ChunkRecord, TokenTimeline, build_token_timeline

ERROR_FINISH_REASONS = ("error", "abort")


@dataclass(eq=False)
class ResponseStream:
    """The response to one request. Call `feed_bytes` as data arrives, and then `close`.

    Timestamps are on `time.perf_counter`. The latency properties are valid after `close`.
    """

    # When the request was scheduled to be sent. The lambda lets tests patch the clock.
    arrival_time: float = field(default_factory=lambda: time.perf_counter())
    on_auxiliary_text: Callable[[str], object] | None = None  # receives reasoning and tool calls
    max_tokens: int | None = None
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that carried tokens
    end_time: float | None = None
    prompt_tokens: int | None = None
    reported_output_tokens: int | None = None  # `usage.completion_tokens`
    finish_reason: str | None = None
    error_status_code: int | None = None  # the HTTP status, if it was not 200
    error: str | None = None
    model: object = None  # the response's `model` field

    def __post_init__(self) -> None:
        self._chunk_reader = ChunkReader()
        self._records_by_choice: dict[int, list[ChunkRecord]] = {}
        self._timelines: list[TokenTimeline] = []  # one for each choice
        self._reasoning_tokens = 0
        self._has_reasoning_text = False

    def feed_bytes(self, data: bytes) -> str:
        """Parse and timestamp `data`, and return the new content text."""
        return self._process_chunks(self._chunk_reader.feed_bytes(data))

    def record_http_error(self, status_code: int, body: bytes) -> None:
        """Close the stream with the error message in `body`."""
        self.error_status_code = status_code
        self.close(f"HTTP {status_code}: {extract_error_message(body)}")

    def close(self, error: str | None = None) -> str:
        """End the response, and return its remaining text: all of it, if it was not streamed."""
        text = "" if error else self._process_chunks(self._chunk_reader.flush_buffer())
        self.end_time = time.perf_counter()
        error = self.error or error
        if not error and not self._is_complete():
            error = "the stream ended before it was finished"
        self.error = strip_control_characters(error) if error else None
        self._timelines = self._build_timelines()
        self.chunk_times = sorted(
            chunk_time for timeline in self._timelines for chunk_time in timeline.chunk_times
        )
        self._records_by_choice = {}
        return text

    @property
    def is_done(self) -> bool:
        return self._chunk_reader.is_done

    @property
    def output_tokens(self) -> int:
        """The count from `usage`. Chunks are only a fallback: a chunk is not always one token."""
        return self.reported_output_tokens or len(self.chunk_times)

    @property
    def ttft_seconds(self) -> float:
        return self.chunk_times[0] - self.arrival_time

    @property
    def e2e_latency_seconds(self) -> float:
        return max(timeline.end_time for timeline in self._timelines) - self.arrival_time

    @property
    def tpot_seconds(self) -> float | None:
        """The time from the first chunk to the last, over the tokens after the first chunk."""
        decode_seconds = sum(
            timeline.chunk_times[-1] - timeline.chunk_times[0] for timeline in self._timelines
        )
        decode_tokens = sum(sum(timeline.token_counts[1:]) for timeline in self._timelines)
        return decode_seconds / decode_tokens if decode_seconds and decode_tokens else None

    @property
    def inter_chunk_latencies(self) -> list[float]:
        return [
            later_time - earlier_time
            for timeline in self._timelines
            for earlier_time, later_time in itertools.pairwise(timeline.chunk_times)
        ]

    @property
    def inter_token_latencies(self) -> list[float]:
        """`inter_chunk_latencies` without the zeros between chunks that arrived in one read.

        With speculative decoding a step emits several tokens at once, and the zeros between those
        tokens would hide the latency between steps.
        """
        return [latency for latency in self.inter_chunk_latencies if latency]

    def iter_chunk_timings(self) -> Iterator[tuple[float, float, float]]:
        """Yield (start of the wait, receive time, token count) for each chunk."""
        for timeline in self._timelines:
            wait_start_times = [self.arrival_time, *timeline.chunk_times]
            yield from zip(wait_start_times, timeline.chunk_times, timeline.token_counts)
            if timeline.untimed_tokens:
                yield timeline.chunk_times[-1], timeline.end_time, timeline.untimed_tokens

    def _is_complete(self) -> bool:
        """Whether every choice has a finish reason, or the server sent both usage and [DONE]."""
        if not self._records_by_choice:
            return False
        if all(records[-1].finish_reason for records in self._records_by_choice.values()):
            return True
        return self.is_done and bool(self.reported_output_tokens)

    def _process_chunks(self, chunks: Iterable[ResponseChunk]) -> str:
        receive_time = time.perf_counter()
        text = ""
        for chunk in chunks:
            self.error = self.error or chunk.error_message
            self.model = self.model or chunk.model
            cumulative_tokens = self._process_usage(chunk.usage) if chunk.usage else 0
            for choice in chunk.choices or ():
                text += self._process_choice(choice, receive_time, cumulative_tokens)
        return text

    def _process_usage(self, usage: ChunkUsage) -> int:
        """Store the counts in `usage`, and return its output token count."""
        # Servers that do not count tokens send 0 as a placeholder.
        self.prompt_tokens = usage.prompt_tokens or self.prompt_tokens
        self.reported_output_tokens = usage.completion_tokens or self.reported_output_tokens
        if details := usage.completion_tokens_details:
            self._reasoning_tokens = details.reasoning_tokens or 0
        return usage.completion_tokens or 0

    def _process_choice(
        self, choice: ChunkChoice, receive_time: float, cumulative_tokens: int
    ) -> str:
        """Append a `ChunkRecord` if `choice` may carry a token, and return its content text."""
        delta = choice.delta or choice.message
        finish_reason = choice.finish_reason
        content, auxiliary_text = delta.extract_texts() if delta else (choice.text, "")
        character_count = len(content or "") + len(auxiliary_text)
        if character_count:
            self.chunk_times.append(receive_time)
        if delta and auxiliary_text:
            if not delta.has_tool_call:
                self._has_reasoning_text = True
            if self.on_auxiliary_text:
                self.on_auxiliary_text(auxiliary_text)
        if finish_reason in ERROR_FINISH_REASONS:
            self.error = self.error or f"the server ended the reply with {finish_reason!r}"
        self.finish_reason = finish_reason or self.finish_reason

        choice_index = choice.index or 0
        records = self._records_by_choice.get(choice_index)
        is_opening_role_chunk = not records and delta and delta.role
        if character_count or finish_reason or (content == "" and not is_opening_role_chunk):
            if records and records[-1].finish_reason:
                if not character_count:  # the final usage chunk may include an empty choice
                    return ""
                finish_reason = finish_reason or records[-1].finish_reason
            record = ChunkRecord(
                receive_time=receive_time,
                character_count=character_count,
                cumulative_tokens=cumulative_tokens,
                finish_reason=finish_reason,
                has_tool_call=bool(delta and delta.has_tool_call),
            )
            self._records_by_choice.setdefault(choice_index, []).append(record)
        return content or ""

    def _build_timelines(self) -> list[TokenTimeline]:
        record_lists = list(self._records_by_choice.values())
        if len(record_lists) == 1:
            # Reasoning tokens that the server counted but did not stream precede the first text.
            hidden_tokens = 0 if self._has_reasoning_text else self._reasoning_tokens
            if hidden_tokens >= (self.reported_output_tokens or 0):
                hidden_tokens = 0
            return [
                build_token_timeline(record_lists[0], self.reported_output_tokens, hidden_tokens)
            ]

        # Usage is the sum over all choices, so divide it in proportion to their chunk counts.
        timelines = []
        remaining_tokens = self.reported_output_tokens
        remaining_chunk_count = sum(map(len, record_lists))
        for records in record_lists:
            choice_tokens = None
            if remaining_tokens is not None:
                choice_tokens = round(remaining_tokens * len(records) / remaining_chunk_count)
                remaining_tokens -= choice_tokens
            remaining_chunk_count -= len(records)
            records_without_usage = [record._replace(cumulative_tokens=0) for record in records]
            timelines.append(build_token_timeline(records_without_usage, choice_tokens))
        return timelines
