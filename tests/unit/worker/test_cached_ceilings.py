"""Hardware ceilings are the best of the recent, plausible measurements in the cache directory."""

import tempfile
from types import SimpleNamespace

import torch

from batchscope.backends.base import CeilingProbes
from batchscope.backends.device import Device
from batchscope.worker import hardware_probe


def test_ceilings_survive_a_slow_measurement_and_drop_stale_or_implausible_ones(
    tmp_path, monkeypatch
):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(hardware_probe, "INITIAL_PROBE_SECONDS", 0)
    monkeypatch.setattr(hardware_probe, "REPEAT_PROBE_SECONDS", 0)
    device = Device(torch.float32)
    monkeypatch.setattr(device, "get_elapsed_seconds", lambda start, end: 1)

    def measure_bandwidth(probe_rate):
        """Return the bandwidth ceiling after a start at which the probes run at `probe_rate`."""
        probes = CeilingProbes(read_memory=lambda: probe_rate, run_matmul=lambda: probe_rate)
        backend = SimpleNamespace(
            device=device, name="", kernel_variant="", formats="", create_probes=lambda: probes
        )
        return hardware_probe.measure_ceilings(backend).bandwidth

    assert [measure_bandwidth(rate) for rate in (50, 100, 40)] == [50, 100, 100]
    bandwidths = [measure_bandwidth(70) for _ in range(hardware_probe.MAX_CACHED_MEASUREMENTS)]
    assert bandwidths[-1] == 70
    for implausible_rate in (1e30, float("inf")):
        measure_bandwidth(implausible_rate)
        assert measure_bandwidth(70) == 70
