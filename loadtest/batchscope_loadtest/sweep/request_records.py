"""A compact summary of each ended request. A long replay cannot keep every `ResponseStream`."""

from array import array
from typing import NamedTuple, Self

from batchscope_client.stream import ResponseStream

# A response counts as buffered if it has this many chunks, all within this fraction of its latency.
MIN_BURST_CHUNKS = 8
MAX_BURST_TIME_FRACTION = 0.05
PROXY_BUFFERING_NOTE = (
    "replies came in a burst at their very end; unless they queued that long, a proxy is buffering "
    "them, and TPOT and ITL are not the server's"
)


class ResponseMetrics(NamedTuple):
    """The latencies and token counts of one request. Latencies are in seconds."""

    error: str | None = None
    ttft_seconds: float = 0.0
    tpot_seconds: float | None = None
    effective_tpot_seconds: float = 0.0  # the value that is compared with the TPOT target
    inter_token_latencies: array = array("d")
    prompt_tokens: int | None = None
    output_tokens: int = 0  # 0 if the request failed or was cancelled
    max_tokens: int | None = None
    has_usage: bool = False
    is_single_chunk: bool = False
    is_buffered: bool = False

    @classmethod
    def from_stream(cls, stream: ResponseStream) -> Self:
        if stream.error:
            return cls(error=stream.error)
        ttft_seconds = stream.ttft_seconds
        tpot_seconds = stream.tpot_seconds
        e2e_seconds = stream.e2e_latency_seconds
        # Two tokens in one chunk are normal: a streamed token and its EOS may share a chunk.
        is_single_chunk = tpot_seconds is None and stream.output_tokens > 2
        if is_single_chunk:  # has no TPOT, but must not pass the TPOT target for that reason
            effective_tpot_seconds = e2e_seconds / stream.output_tokens
        else:
            effective_tpot_seconds = tpot_seconds or 0
        is_buffered = (
            len(stream.chunk_times) >= MIN_BURST_CHUNKS
            and e2e_seconds - ttft_seconds < MAX_BURST_TIME_FRACTION * e2e_seconds
        )
        return cls(
            ttft_seconds=ttft_seconds,
            tpot_seconds=tpot_seconds,
            effective_tpot_seconds=effective_tpot_seconds,
            inter_token_latencies=array("d", stream.inter_token_latencies),
            prompt_tokens=stream.prompt_tokens,
            output_tokens=stream.output_tokens,
            max_tokens=stream.max_tokens,
            has_usage=bool(stream.reported_output_tokens),
            is_single_chunk=is_single_chunk,
            is_buffered=is_buffered,
        )


def collect_streaming_notes(responses: list[ResponseMetrics]) -> list[str]:
    """Return a note for each streaming behavior of the server that affects the metrics."""
    notes = []
    if any(not response.has_usage for response in responses):
        notes.append("the server sent no usage, so chunks were counted as tokens")
    if any(response.output_tokens < (response.max_tokens or 0) for response in responses):
        notes.append("replies were shorter than asked for; the server may not know ignore_eos")
    buffered_count = sum(response.is_buffered for response in responses)
    if 2 * buffered_count > len(responses):
        notes.append(PROXY_BUFFERING_NOTE)
    token_count = sum(response.output_tokens for response in responses)
    chunk_count = sum(len(response.inter_token_latencies) + 1 for response in responses)
    if any(response.is_single_chunk for response in responses):
        notes.append("replies came whole, so their TTFT is their whole time and they have no TPOT")
    elif token_count > 1.5 * chunk_count:
        notes.append("several tokens came at a time, and ITL is between those chunks")
    return notes
