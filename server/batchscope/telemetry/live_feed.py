"""The data of the live page. The feed holds only statistics, never a prompt or an output."""

import statistics
import time
from collections import deque
from typing import Any, NamedTuple

from batchscope.cost_model.interface import StepTimePrediction
from batchscope.telemetry.accounting import IterationStats
from batchscope.telemetry.aggregator import WINDOW_SECONDS, StatsAggregator
from batchscope.telemetry.explanations import explain_bottleneck
from batchscope.telemetry.steady_state import LoadTracker
from batchscope.telemetry.timeline import TIMELINE_SECONDS, RequestPhaseTimeline
from batchscope.telemetry.totals import EngineTotals, divide_or_zero

MAX_TTFT_SAMPLES = 1000


class TtftSample(NamedTuple):
    timestamp: float
    latency_seconds: float


class LiveFeed:
    """Builds the JSON of `/live` from the recent totals, the timeline and the load tracker."""

    def __init__(self, aggregator: StatsAggregator, usd_per_hour: float) -> None:
        self.aggregator = aggregator
        self.usd_per_hour = usd_per_hour
        self.timeline = RequestPhaseTimeline()
        self.load_tracker = LoadTracker(aggregator)
        self.ttft_samples: deque[TtftSample] = deque(maxlen=MAX_TTFT_SAMPLES)

    def record_stats(self, stats: IterationStats) -> None:
        report = stats.report
        self.timeline.record_report(report)
        self.load_tracker.record_report(report)
        self.ttft_samples.extend(
            TtftSample(report.timestamp, seconds) for seconds in stats.first_token_latencies
        )

    def record_arrival(self, sequence_id: int) -> None:
        now = time.monotonic()
        self.timeline.record_arrival(sequence_id, now)
        self.load_tracker.record_arrival(sequence_id, now)

    def record_finish(self, sequence_id: int) -> None:
        self.timeline.record_finish(sequence_id, time.monotonic())
        self.load_tracker.record_finish(sequence_id)

    def build_snapshot(self, unavailable_status: tuple[str, str] | None = None) -> dict[str, Any]:
        """While the engine is unavailable, `unavailable_status` is the headline and explanation,
        and all rates are zero."""
        aggregator = self.aggregator
        now = time.monotonic()
        longest_wait_seconds = max(0.0, now - self.load_tracker.oldest_pending_arrival_time)
        if unavailable_status:
            recent = EngineTotals()
            headline, explanation = unavailable_status
        else:
            recent = aggregator.get_recent_totals()
            headline, explanation = explain_bottleneck(
                aggregator, recent, self.load_tracker.open_request_count, longest_wait_seconds
            )

        def to_ms_per_step(seconds: float) -> float:
            return 1e3 * recent.average_per_step(seconds)

        num_running, num_waiting = aggregator.count_running_and_waiting()
        matmul_seconds = recent.step_seconds - recent.attention_seconds
        return {
            "tokens_per_s": recent.tokens_per_s,
            "tokens_per_s_per_user": recent.tokens_per_s_per_user,
            "time_to_first_token": self._summarize_ttft(now),
            "longest_wait_seconds": longest_wait_seconds,
            "step_ms": to_ms_per_step(recent.step_seconds),
            "floor_ms": to_ms_per_step(recent.floor_seconds),
            "tokens_per_step": recent.average_per_step(
                recent.step_tokens - recent.draft_token_count + recent.accepted_token_count
            ),
            "draft": {
                "user_tokens_per_step": recent.user_tokens_per_step,
                "wasted_share": recent.wasted_draft_fraction,
                "time_share": divide_or_zero(recent.draft_seconds, recent.step_seconds),
            },
            "flops_per_byte": recent.flops_per_byte,
            "mbu": recent.mbu,
            "mfu": recent.mfu,
            "usd_per_million": recent.compute_usd_per_million(self.usd_per_hour),
            "limit": recent.bottleneck,
            "headline": headline,
            "explanation": explanation,
            "running": num_running,
            "waiting": num_waiting,
            "prefix_hit_share": divide_or_zero(recent.cache_hit_tokens, recent.cache_query_tokens),
            "kv_usage": aggregator.latest_report.kv_cache_usage,
            "roofline": {
                "matrices": _compute_roofline_point(
                    flops=recent.flops - recent.attention_flops,
                    moved_bytes=recent.total_bytes - recent.kv_bytes,
                    seconds=matmul_seconds,
                ),
                "attention": _compute_roofline_point(
                    flops=recent.attention_flops,
                    moved_bytes=recent.kv_bytes,
                    seconds=recent.attention_seconds,
                ),
            },
            "predicted_ms": dict(
                zip(StepTimePrediction._fields, map(to_ms_per_step, recent.predicted_seconds))
            ),
            "measured_ms": {
                "matrix": to_ms_per_step(matmul_seconds),
                "attention": to_ms_per_step(recent.attention_seconds),
                "host": to_ms_per_step(recent.host_seconds),
            },
            "prediction_error": aggregator.prediction_error,
            "timeline_seconds": TIMELINE_SECONDS,
            "timeline": self.timeline.get_relative_rows(now),
        }

    def _summarize_ttft(self, now: float) -> dict[str, float] | None:
        """Returns the median time to first token within the window.

        Falls back to the latest sample, because first tokens are rare when outputs are long.
        """
        if not self.ttft_samples:
            return None
        latest_sample = self.ttft_samples[-1]
        recent_latencies = [
            sample.latency_seconds
            for sample in self.ttft_samples
            if now - sample.timestamp <= WINDOW_SECONDS
        ]
        median_seconds = statistics.median(recent_latencies or [latest_sample.latency_seconds])
        return {
            "ms": 1e3 * median_seconds,
            "samples": len(recent_latencies),
            "age_seconds": now - latest_sample.timestamp,
        }


def _compute_roofline_point(flops: int, moved_bytes: int, seconds: float) -> list[float]:
    """Returns the arithmetic intensity and the achieved FLOP/s."""
    return [divide_or_zero(flops, moved_bytes), divide_or_zero(flops, seconds)]
