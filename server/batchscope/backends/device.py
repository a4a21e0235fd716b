"""The device interface, which is independent of the kernels: memory, copies and timing."""

import contextlib
import math
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import numpy as np
import psutil
import torch

from batchscope.utils.errors import SetupError

CGROUP_ROOT = Path("/sys/fs/cgroup")
MAX_THREADS = 32  # a step has few tasks per op; more threads mostly wait for each other

type ContextFactory = Callable[[], contextlib.AbstractContextManager[None]]
type DeviceEvent = object  # opaque: only the device that recorded an event can interpret it


class Device:
    """The CPU, and the base class of other devices."""

    device_type = "cpu"

    def __init__(self, dtype: torch.dtype, thread_count: int | None = None) -> None:
        self.dtype = dtype
        self.thread_count = thread_count or min(count_usable_cores(), MAX_THREADS)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def name(self) -> str:
        match = re.search(r"model name\s*: (.*)", _read_text_or_empty(Path("/proc/cpuinfo")))
        return f"{match[1] if match else platform.machine()}, {self.thread_count} threads"

    def get_available_bytes(self) -> int:
        return min(psutil.virtual_memory().available, get_container_available_bytes())

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Returns `array` on the device. On the CPU, the result shares its memory."""
        return torch.from_numpy(array)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts a copy of `tensor` to the host. The result is valid once `get_elapsed_seconds`
        has returned for an event that was recorded later."""
        return tensor

    def record_event(self) -> DeviceEvent:
        """Returns an event that occurs when all work queued so far has completed."""
        return time.perf_counter()

    def get_elapsed_seconds(self, start: DeviceEvent, end: DeviceEvent) -> float:
        """Waits for `end`, and returns the time between the two events."""
        return cast(float, end) - cast(float, start)

    def capture_graph(
        self,
        function: Callable[[], object],
        warm_up_context: ContextFactory = contextlib.nullcontext,
    ) -> Callable[[], object]:
        """Returns a callable that replays `function` on the same buffers with minimal overhead.
        A device that must first run `function` to load its kernels does so in `warm_up_context`."""
        return function

    def use_default_blas(self) -> contextlib.AbstractContextManager[None]:
        """A context with torch's default BLAS settings, for timing another library fairly."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Waits for queued work, and raises if the device has failed."""


def open_device(
    device_type: str, dtype: str, thread_count: int | None = None, backend_name: str = "reference"
) -> Device:
    """Resolves the device and dtype settings, or raises SetupError.

    `backend_name` is the backend setting, which determines whether a GPU also needs Triton."""
    from batchscope.backends.cuda.device import CudaDevice
    from batchscope.backends.cuda.preflight import detect_gpu

    if device_type == "cpu" or not detect_gpu(
        required=device_type == "cuda", needs_triton=backend_name != "reference"
    ):
        if dtype == "float16":
            raise SetupError("float16 is for CUDA GPUs. On a CPU use --dtype bfloat16 or float32.")
        return Device(torch.float32 if dtype == "float32" else torch.bfloat16, thread_count)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if dtype == "bfloat16" and not has_bfloat16:
        raise SetupError("This GPU has no bfloat16. Use --dtype float16.")
    if dtype == "auto":
        dtype = "bfloat16" if has_bfloat16 else "float16"
    return CudaDevice(getattr(torch, dtype), thread_count)


def run_in_threads(
    function: Callable[[int], None], tasks: Sequence[int], thread_count: int
) -> None:
    """Calls `function` on each of `tasks`. For torch ops that are too small for torch's intra-op
    parallelism; those ops release the GIL."""
    if min(thread_count, len(tasks)) == 1:
        for task in tasks:
            function(task)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(function, tasks))


def count_usable_cores(cgroup_root: Path = CGROUP_ROOT) -> int:
    """The number of physical cores, limited by the CPU affinity and the cgroup's CPU quota."""
    core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    cgroup_v1_limit = _read_integers(
        cgroup_root / "cpu/cpu.cfs_quota_us", cgroup_root / "cpu/cpu.cfs_period_us"
    )
    cgroup_v2_limit = _read_integers(cgroup_root / "cpu.max")
    for limit in (cgroup_v2_limit, cgroup_v1_limit):
        if len(limit) == 2:
            quota, period = limit
            core_count = min(core_count, math.ceil(quota / period))
    return core_count


def get_container_available_bytes(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Bytes left under this container's memory limit. The page cache counts as free."""
    for limit_file, stat_file, usage_field in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if limits := _read_integers(cgroup_root / limit_file):
            statistics = _read_text_or_empty(cgroup_root / stat_file)
            match = re.search(rf"^{usage_field} (\d+)", statistics, re.MULTILINE)
            used_bytes = int(match[1]) if match else 0
            return limits[0] - used_bytes
    return 2**63


def _read_integers(*paths: Path) -> list[int]:
    words = [word for path in paths for word in _read_text_or_empty(path).split()]
    return [int(word) for word in words if word.isdigit()]


def _read_text_or_empty(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
