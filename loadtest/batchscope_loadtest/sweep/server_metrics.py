"""Scrapes and interprets a Batchscope server's Prometheus metrics."""

from collections import defaultdict

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_client.formatting import format_cell

METRIC_PREFIX = "batchscope_"
BOTTLENECK_KEY_PREFIX = "limit "
IDENTITY_KEY_PREFIX = "serves "
ASSUMED_USD_PER_HOUR = 1.0


class ServerStepMetrics(msgspec.Struct, frozen=True):
    """The server's means over one measurement. The field names are saved JSON keys."""

    step_ms: float
    flops_per_byte: float
    mbu: float
    mfu: float
    bottleneck: str = msgspec.field(name="limit")
    queue_ms: float


async def scrape_metrics(client: CompletionClient) -> dict[str, float]:
    """Return the samples by name, without `METRIC_PREFIX`. Empty if the server is not Batchscope.

    Samples are summed over their labels, except that a sample with the label limit=X has the key
    "limit X". The result also has the keys of `_parse_info_labels`.
    """
    server_url = client.base_urls[0].removesuffix("/v1")
    try:
        status_code, body = await client.fetch_url(client.build_url(server_url, "/metrics"))
    except ClientError:
        return {}
    text = body.decode(errors="replace") if status_code == 200 else ""
    sample_lines = (
        line
        for line in text.split("\n")
        if line.startswith(METRIC_PREFIX) and "_bucket" not in line
    )
    metrics: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families("\n".join(sample_lines)):
        for sample in family.samples:
            if sample.name == f"{METRIC_PREFIX}info":
                metrics |= _parse_info_labels(sample.labels)
            if bottleneck := sample.labels.get("limit"):
                key = BOTTLENECK_KEY_PREFIX + bottleneck
            else:
                key = sample.name.removeprefix(METRIC_PREFIX)
            metrics[key] += sample.value
    return dict(metrics)


def _parse_info_labels(labels: dict[str, str]) -> dict[str, float]:
    """Encode `labels` as keys: "serves ...", and "simulated" or "drafts" where they apply."""
    is_simulated = labels.get("device", "").startswith("simulated")
    # A real device is not part of the identity: replicas may run on different devices.
    identity_values = [
        value for name, value in labels.items() if value and (is_simulated or name != "device")
    ]
    flags: dict[str, float] = {IDENTITY_KEY_PREFIX + ", ".join(identity_values): 1}
    if is_simulated:
        flags["simulated"] = 1
    elif labels.get("draft"):
        flags["drafts"] = 1
    return flags


def get_server_identity(metrics: dict[str, float]) -> str | None:
    """Return the "serves ..." key, which names a Batchscope server's model and settings."""
    return next((key for key in metrics if key.startswith(IDENTITY_KEY_PREFIX)), None)


def resolve_hourly_price(
    usd_per_hour: float | None, metrics: dict[str, float]
) -> tuple[float, str]:
    """Return the price in USD per hour, and a description of its source."""
    if usd_per_hour is not None:
        return usd_per_hour, "given"
    if "usd_per_hour" in metrics:
        return metrics["usd_per_hour"], "the server's; assumed unless it was given one"
    return ASSUMED_USD_PER_HOUR, "assumed"


def collect_simulation_lag_notes(counter_deltas: dict[str, float]) -> list[str]:
    """Return a note if a simulated server's steps took longer than the simulated GPU's would."""
    lag_seconds = counter_deltas.get("simulation_late_seconds_total", 0)
    if lag_seconds > 0:
        return [
            f"for {format_cell(lag_seconds)} s, the server's machine could not keep up with the "
            "simulated GPU, so these figures are too slow"
        ]
    return []


def compute_counter_deltas(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """Subtract two scrapes. Empty if they come from different server processes."""
    if after.get("start_time_seconds") != before.get("start_time_seconds"):
        return {}  # another replica responded, or the server restarted
    return {key: after[key] - before[key] for key in after.keys() & before.keys()}


def compute_server_step_metrics(counter_deltas: dict[str, float]) -> ServerStepMetrics | None:
    step_count = counter_deltas.get("step_seconds_count", 0)
    if step_count <= 0:
        return None
    step_seconds = counter_deltas["step_seconds_sum"]
    deltas_by_bottleneck = {
        key.removeprefix(BOTTLENECK_KEY_PREFIX): delta
        for key, delta in counter_deltas.items()
        if key.startswith(BOTTLENECK_KEY_PREFIX)
    }
    queue_seconds = counter_deltas["request_queue_time_seconds_sum"]
    queued_request_count = counter_deltas["request_queue_time_seconds_count"]
    return ServerStepMetrics(
        step_ms=1e3 * step_seconds / step_count,
        flops_per_byte=counter_deltas["step_flops_total"] / counter_deltas["step_bytes_total"],
        mbu=counter_deltas["step_bandwidth_seconds_total"] / step_seconds,
        mfu=counter_deltas["step_compute_seconds_total"] / step_seconds,
        bottleneck=max(deltas_by_bottleneck, key=deltas_by_bottleneck.__getitem__),
        queue_ms=1e3 * queue_seconds / max(1, queued_request_count),
    )
