"""Observes the GPU through one interface, whether it is real or the fake `torch.cuda`."""

import contextlib
import gc
import warnings
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from support.fake_cuda import patch_cuda
from support.gpus import SMALL_GPU

DELAY_CYCLES = 200_000_000  # about 0.1 s


class FakeGpuProbe:
    """Reads the counters of a `FakeCudaStream`."""

    def __init__(self, stream):
        self.stream = stream

    @property
    def wait_count(self):
        return self.stream.sync_count

    @property
    def replay_count(self):
        return self.stream.replay_count

    def delay_device(self):
        """The fake already runs queued work as late as it may."""

    def count_launches(self, function):
        queued_before = self.stream.queued_count
        function()
        return self.stream.queued_count - queued_before

    def get_allocated_bytes(self):
        return sum(storage.nbytes() for storage in self.stream.live_storages)


class RealGpuProbe:
    """The same interface on a real GPU. `probe_real_gpu` updates its counters."""

    def __init__(self, caught_warnings):
        self.caught_warnings = caught_warnings
        self.explicit_wait_count = 0
        self.replay_count = 0

    @property
    def wait_count(self):
        """torch's sync debug mode warns of each implicit wait, such as a blocking copy."""
        messages = (str(warning.message) for warning in self.caught_warnings)
        implicit_wait_count = sum("called a synchronizing CUDA" in text for text in messages)
        return self.explicit_wait_count + implicit_wait_count

    def delay_device(self):
        torch.cuda._sleep(DELAY_CYCLES)

    def count_launches(self, function):
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            function()
            torch.cuda.synchronize()
        return sum(event.device_type == DeviceType.CUDA for event in profiler.events())

    def get_allocated_bytes(self):
        gc.collect()
        return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)


@contextlib.contextmanager
def probe_real_gpu(device_is_behind):
    original_replay = torch.cuda.CUDAGraph.replay

    def replay(graph):
        probe.replay_count += 1
        if device_is_behind:
            probe.delay_device()
        original_replay(graph)
        if not device_is_behind:
            wait_uncounted()

    def count_waits(function):
        def wait(*arguments):
            probe.explicit_wait_count += 1
            return function(*arguments)

        return wait

    wait_uncounted = torch.cuda.synchronize
    with (
        warnings.catch_warnings(record=True, action="always") as caught_warnings,
        mock.patch.object(torch.cuda.CUDAGraph, "replay", replay),
        mock.patch.object(torch.cuda, "synchronize", count_waits(torch.cuda.synchronize)),
        mock.patch.object(
            torch.cuda.Event, "synchronize", count_waits(torch.cuda.Event.synchronize)
        ),
    ):
        probe = RealGpuProbe(caught_warnings)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield probe
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def probe_gpu(device_is_behind=True):
    """With `device_is_behind`, queued work runs late, which exposes a missing wait on the host."""
    if torch.cuda.is_available():
        with probe_real_gpu(device_is_behind) as probe:
            yield probe
    else:
        with patch_cuda(SMALL_GPU, deferred=device_is_behind) as stream:
            yield FakeGpuProbe(stream)
