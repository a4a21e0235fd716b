"""Turns the engine's reports into request-level statistics: token counts and latencies."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from batchscope.protocol import EngineReport, SequenceOutput


@dataclass
class IterationStats:
    """One report, and what it meant for the tracked sequences. All telemetry is built on these."""

    report: EngineReport
    num_prompt_tokens: int = 0  # of the sequences whose prefill ended
    num_accepted_tokens: int = 0  # draft tokens that were accepted and delivered
    prefix_cache_queries: int = 0  # tokens
    prefix_cache_hits: int = 0
    queue_times: list[float] = field(default_factory=list)
    first_token_latencies: list[float] = field(default_factory=list)
    inter_token_latencies: list[float] = field(default_factory=list)


@dataclass(slots=True)
class TrackedSequence:
    arrival_time: float
    num_prompt_tokens: int
    is_prompt_only: bool  # only prompt logprobs are returned; its sampled token is discarded
    last_token_time: float | None = None


class RequestAccounting:
    """Tracks the sequences that have `record_metrics`, and ignores the outputs of all others."""

    def __init__(self) -> None:
        self.sequences: dict[int, TrackedSequence] = {}

    def compute_stats(
        self, report: EngineReport, delivered_outputs: Iterable[SequenceOutput]
    ) -> IterationStats:
        """`delivered_outputs` leaves out the report's outputs that came after a stop string or a
        disconnect, so that the token counts equal the responses' usage."""
        stats = IterationStats(report)
        for admission in report.first_admissions:
            if sequence := self.sequences.get(admission.sequence_id):
                stats.prefix_cache_queries += sequence.num_prompt_tokens
                stats.prefix_cache_hits += admission.num_cached_tokens
                stats.queue_times.append(admission.timestamp - sequence.arrival_time)

        token_counts = Counter(
            output.sequence_id for output in delivered_outputs if output.token_id is not None
        )
        for sequence_id, token_count in token_counts.items():
            sequence = self.sequences.get(sequence_id)
            if sequence is None:
                continue
            if sequence.last_token_time is None:
                stats.num_prompt_tokens += sequence.num_prompt_tokens
                if not sequence.is_prompt_only:
                    stats.first_token_latencies.append(report.timestamp - sequence.arrival_time)
            else:
                # Accepted draft tokens arrive together, and share the step's latency equally.
                latency_seconds = (report.timestamp - sequence.last_token_time) / token_count
                stats.inter_token_latencies += [latency_seconds] * token_count
                stats.num_accepted_tokens += token_count - 1
            sequence.last_token_time = report.timestamp
        return stats
