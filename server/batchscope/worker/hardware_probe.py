"""Measures a device's memory bandwidth and matmul throughput."""

import time
from collections.abc import Callable

from batchscope.backends.base import Backend
from batchscope.backends.device import Device
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.utils import cache

INITIAL_PROBE_SECONDS = 0.6
REPEAT_PROBE_SECONDS = 0.1  # if there are cached measurements
MAX_CACHED_MEASUREMENTS = 20
MAX_SLOWDOWN = 10  # the largest factor that other load on the machine could explain


def measure_ceilings(backend: Backend, ignore_cache: bool = False) -> HardwareCeilings:
    """Probes the device, caches the result, and returns the maximum of the recent measurements.

    A single measurement is too low if the machine is busy, and an all-time maximum would stay too
    high after a move to slower memory.
    """
    device = backend.device
    cache_key = (
        f"{device.name} {device.dtype} {backend.name} {backend.kernel_variant} {backend.formats}"
    )
    cached_measurements: list[tuple[float, ...]] = []
    if not ignore_cache:
        cached_measurements = cache.read_entry("ceilings", cache_key, list[tuple[float, ...]]) or []
    probe_seconds = REPEAT_PROBE_SECONDS if cached_measurements else INITIAL_PROBE_SECONDS

    available_bytes = device.get_available_bytes()
    current_rates = tuple(
        _measure_peak_rate(device, probe, probe_seconds)
        for probe in backend.create_probes()
        if probe
    )
    plausible_measurements = [
        rates
        for rates in cached_measurements
        if all(cached <= MAX_SLOWDOWN * current for cached, current in zip(rates, current_rates))
    ]
    measurements = [*plausible_measurements, current_rates][-MAX_CACHED_MEASUREMENTS:]
    cache.write_entry("ceilings", cache_key, measurements)

    bandwidth, flops, *attention_flops = map(max, zip(*measurements))
    return HardwareCeilings(
        name=device.name,
        flops=flops,
        bandwidth=bandwidth,
        memory=available_bytes,
        attention_flops=attention_flops[0] if attention_flops else None,
    )


def _measure_peak_rate(device: Device, probe: Callable[[], int], duration_seconds: float) -> float:
    """Repeats `probe`, which returns its bytes or FLOPs, and returns the peak rate per second."""
    probe()  # warm-up
    peak_rate = 0.0
    deadline = time.monotonic() + duration_seconds
    while not peak_rate or time.monotonic() < deadline:
        start_event = device.record_event()
        amount = probe()
        seconds = device.get_elapsed_seconds(start_event, device.record_event())
        peak_rate = max(peak_rate, amount / seconds)
    return peak_rate
