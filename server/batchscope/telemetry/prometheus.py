"""Prometheus metrics. Counters and gauges are read from the running totals at each scrape."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from batchscope.telemetry.accounting import IterationStats
from batchscope.telemetry.aggregator import StatsAggregator
from batchscope.telemetry.totals import EngineTotals

OUTCOMES = ("stop", "length", "abort", "error", "rejected")
LATENCY_BUCKETS_SECONDS = [
    round(mantissa * 10.0**power, 6)
    for power in range(-4, 3)
    for mantissa in (1, 1.5, 2, 3, 5, 7)
    if 2e-4 <= mantissa * 10.0**power <= 700
]
ANALYTIC_COUNT_NOTE = "Computed from the model config, not read from hardware counters."


class PrometheusMetrics(Collector):
    """Owns the registry that `/metrics` serves."""

    def __init__(
        self,
        aggregator: StatsAggregator,
        usd_per_hour: float,
        get_engine_state: Callable[[], tuple[bool, int]],
        info_labels: Mapping[str, str],
        max_batch_size: int,
    ) -> None:
        """`get_engine_state` returns whether the engine is alive, and its restart count."""
        self.aggregator = aggregator
        self.usd_per_hour = usd_per_hour
        self.get_engine_state = get_engine_state
        self.info_labels = info_labels
        self.max_batch_size = max_batch_size
        self.start_time = time.time()
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self.registry.register(self)

        step_seconds_histogram = self._create_histogram(
            "step_seconds",
            "Forward passes, a draft model's included, and sampling.",
            label_names=["kind"],
        )
        self.step_seconds_histograms = {
            kind: step_seconds_histogram.labels(kind) for kind in ("decode", "prefill", "mixed")
        }
        self.step_tokens_histogram = self._create_histogram(
            "step_tokens",
            "Tokens in a step, including draft tokens.",
            buckets=[2**power for power in range(15)],
        )
        self.ttft_histogram = self._create_histogram(
            "time_to_first_token_seconds", "Arrival to first token."
        )
        self.inter_token_latency_histogram = self._create_histogram(
            "inter_token_latency_seconds",
            "Time between a sequence's tokens. Tokens from one step share its latency equally.",
        )
        self.queue_time_histogram = self._create_histogram(
            "request_queue_time_seconds", "Arrival to first being scheduled."
        )
        self.e2e_latency_histogram = self._create_histogram(
            "e2e_request_latency_seconds", "Arrival to last token."
        )
        request_counter = Counter(
            "batchscope_requests", "Sequences by outcome.", ["outcome"], registry=self.registry
        )
        self.outcome_counters = {outcome: request_counter.labels(outcome) for outcome in OUTCOMES}

    def record_stats(self, stats: IterationStats) -> None:
        report = stats.report
        if step := report.step:
            self.step_seconds_histograms[step.workload.kind].observe(step.total_device_seconds)
            self.step_tokens_histogram.observe(step.workload.token_count)
        for histogram, values in (
            (self.ttft_histogram, stats.first_token_latencies),
            (self.inter_token_latency_histogram, stats.inter_token_latencies),
            (self.queue_time_histogram, stats.queue_times),
        ):
            for value in values:
                histogram.observe(value)

    def record_finish(self, outcome: str, latency_seconds: float = 0.0) -> None:
        self.outcome_counters[outcome].inc()
        if outcome in ("stop", "length"):
            self.e2e_latency_histogram.observe(latency_seconds)

    def collect(self) -> Iterator[Metric]:
        is_engine_alive, restart_count = self.get_engine_state()
        recent = self.aggregator.get_recent_totals()
        yield from self._collect_counters(restart_count)
        yield _build_labelled_metric(
            GaugeMetricFamily,
            name="usd_per_million_tokens",
            help_text="Cost of output tokens.",
            label_name="part",
            values_by_label=recent.compute_usd_per_million(self.usd_per_hour),
        )
        yield InfoMetricFamily("batchscope", "The served configuration.", dict(self.info_labels))
        yield from self._collect_gauges(recent, is_engine_alive)

    def _collect_counters(self, restart_count: int) -> Iterator[Metric]:
        totals = self.aggregator.totals
        yield _build_counter(
            "prompt_tokens", "Prompt tokens served, including cached ones.", totals.prompt_tokens
        )
        yield _build_counter("generation_tokens", "Tokens generated.", totals.generated_tokens)
        yield _build_counter(
            "step_flops", f"FLOPs of all steps. {ANALYTIC_COUNT_NOTE}", totals.flops
        )
        yield _build_counter("num_preemptions", "Sequences preempted.", totals.preemption_count)
        yield _build_counter(
            "prefix_cache_hits", "Prompt tokens found in the prefix cache.", totals.cache_hit_tokens
        )
        yield _build_counter(
            "prefix_cache_queries", "Prompt tokens looked up.", totals.cache_query_tokens
        )
        yield _build_counter(
            "step_floor_seconds", "Roofline lower bound on step time.", totals.floor_seconds
        )
        yield _build_counter(
            "step_bandwidth_seconds",
            "Bytes divided by the bandwidth ceiling.",
            totals.bandwidth_seconds,
        )
        yield _build_counter(
            "step_compute_seconds", "FLOPs divided by the matmul ceiling.", totals.compute_seconds
        )
        yield _build_counter(
            "host_seconds", "Time that the device waited between steps.", totals.host_seconds
        )
        yield _build_counter("draft_tokens", "Draft tokens proposed.", totals.draft_token_count)
        yield _build_counter(
            "accepted_draft_tokens", "Draft tokens that became output.", totals.accepted_token_count
        )
        yield _build_counter(
            "draft_seconds", "Step time spent in the draft model.", totals.draft_seconds
        )
        yield _build_counter(
            "touched_experts",
            "Experts read by steps, averaged over layers.",
            totals.active_expert_count,
        )
        yield _build_counter("engine_restarts", "Restarts of the engine.", restart_count)
        yield _build_labelled_metric(
            CounterMetricFamily,
            name="step_bytes",
            help_text=f"Bytes moved by all steps. {ANALYTIC_COUNT_NOTE}",
            label_name="part",
            values_by_label={
                "weights": totals.weight_bytes,
                "kv": totals.kv_bytes,
                "activations": totals.activation_bytes,
            },
        )
        yield _build_labelled_metric(
            CounterMetricFamily,
            name="cost_usd",
            help_text="Cost of prefill, decode and idle time.",
            label_name="part",
            values_by_label={
                part: seconds * self.usd_per_hour / 3600
                for part, seconds in totals.seconds_by_part.items()
            },
        )
        yield _build_labelled_metric(
            CounterMetricFamily,
            name="limit_seconds",
            help_text="Busy time, by bottleneck.",
            label_name="limit",
            values_by_label={
                bottleneck.value: seconds
                for bottleneck, seconds in totals.bottleneck_seconds.items()
            },
        )

    def _collect_gauges(self, recent: EngineTotals, is_engine_alive: bool) -> Iterator[Metric]:
        aggregator = self.aggregator
        hardware = aggregator.hardware
        num_running, num_waiting = aggregator.count_running_and_waiting()
        prediction_error = aggregator.prediction_error if recent.step_count else 0.0
        yield _build_gauge("tokens_per_second", "Tokens generated per second.", recent.tokens_per_s)
        yield _build_gauge(
            "user_tokens_per_second",
            "Tokens per second of one sequence.",
            recent.tokens_per_s_per_user,
        )
        yield _build_gauge(
            "arithmetic_intensity", f"FLOPs per byte. {ANALYTIC_COUNT_NOTE}", recent.flops_per_byte
        )
        yield _build_gauge("mbu_ratio", "Fraction of the bandwidth ceiling in use.", recent.mbu)
        yield _build_gauge("mfu_ratio", "Fraction of the matmul ceiling in use.", recent.mfu)
        yield _build_gauge(
            "user_tokens_per_step",
            "Tokens per decoding sequence per step.",
            recent.user_tokens_per_step,
        )
        yield _build_gauge(
            "draft_wasted_ratio",
            "Fraction of decode rows spent on rejected draft tokens.",
            recent.wasted_draft_fraction,
        )
        yield _build_gauge(
            "floor_per_step_seconds",
            "Mean roofline lower bound on step time.",
            recent.average_per_step(recent.floor_seconds),
        )
        yield _build_gauge(
            "host_per_step_seconds",
            "Mean host overhead of a step.",
            recent.average_per_step(recent.host_seconds),
        )
        yield _build_gauge("num_requests_running", "Sequences in the batch.", num_running)
        yield _build_gauge(
            "max_batch_size", "Maximum number of sequences in the batch.", self.max_batch_size
        )
        yield _build_gauge("num_requests_waiting", "Sequences in the queue.", num_waiting)
        yield _build_gauge(
            "kv_cache_usage_ratio",
            "Fraction of KV blocks held by running sequences.",
            aggregator.latest_report.kv_cache_usage,
        )
        yield _build_gauge(
            "prediction_error_ratio", "Median error of predicted step times.", prediction_error
        )
        yield _build_gauge("ridge_point", "FLOPs per byte at the ridge.", hardware.ridge_point)
        yield _build_gauge("ceiling_flops_per_second", "The matmul ceiling.", hardware.flops)
        yield _build_gauge("ceiling_bytes_per_second", "The bandwidth ceiling.", hardware.bandwidth)
        yield _build_gauge(
            "usd_per_hour", "The hourly price, configured or assumed.", self.usd_per_hour
        )
        yield _build_gauge(
            "start_time_seconds", "When this server started, in Unix time.", self.start_time
        )
        yield _build_gauge(
            "engine_up", "0 while the engine restarts, and otherwise 1.", is_engine_alive
        )

    def _create_histogram(
        self,
        name: str,
        help_text: str,
        label_names: Sequence[str] = (),
        buckets: Sequence[float] = LATENCY_BUCKETS_SECONDS,
    ) -> Histogram:
        return Histogram(
            f"batchscope_{name}", help_text, label_names, registry=self.registry, buckets=buckets
        )


def _build_counter(name: str, help_text: str, value: float) -> Metric:
    return CounterMetricFamily(f"batchscope_{name}", help_text, value)


def _build_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"batchscope_{name}", help_text, value)


def _build_labelled_metric(
    family_type: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help_text: str,
    label_name: str,
    values_by_label: Mapping[str, float],
) -> Metric:
    family = family_type(f"batchscope_{name}", help_text, labels=[label_name])
    for label_value, value in values_by_label.items():
        family.add_metric([label_value], value)
    return family
