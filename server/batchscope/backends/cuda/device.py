"""A CUDA GPU. Work is queued on one stream, and the host synchronizes only explicitly."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np
import torch

from batchscope.backends.device import ContextFactory, Device, DeviceEvent


class GpuProperties(NamedTuple):
    """The properties that determine the kernels' tile sizes and grids."""

    compute_capability: int  # 90 for sm_90
    sm_count: int  # streaming multiprocessors
    shared_memory_bytes: int  # the maximum for one program
    l2_bytes: int
    memory_bytes: int

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether Triton uses tensor cores for `dtype`: never on a T4, and never for float32."""
        return self.compute_capability >= 80 and dtype.itemsize == 2


class CudaDevice(Device):
    """The first visible GPU. Creating it makes torch's matmuls batch-invariant process-wide."""

    device_type = "cuda"

    def __init__(self, dtype: torch.dtype, thread_count: int | None = None) -> None:
        super().__init__(dtype, thread_count)
        properties = torch.cuda.get_device_properties(0)
        self.gpu = GpuProperties(
            compute_capability=10 * properties.major + properties.minor,
            sm_count=properties.multi_processor_count,
            shared_memory_bytes=properties.shared_memory_per_block_optin,
            l2_bytes=properties.L2_cache_size,
            memory_bytes=properties.total_memory,
        )
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        _configure_blas(batch_invariant=True)
        # The environment may turn on TF32, whose 10 bits would fail every comparison in float32.
        torch.set_float32_matmul_precision("highest")

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name()

    def release_memory(self) -> None:
        """Returns the unused blocks of torch's caching allocator to the driver."""
        torch.cuda.empty_cache()

    def get_available_bytes(self) -> int:
        self.release_memory()
        return torch.cuda.mem_get_info()[0]

    def upload(self, array: np.ndarray) -> torch.Tensor:
        # torch's pinned allocator keeps a buffer out of use until its copy has run.
        return torch.from_numpy(array).pin_memory().to("cuda", non_blocking=True)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True)

    def record_event(self) -> DeviceEvent:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def get_elapsed_seconds(self, start: DeviceEvent, end: DeviceEvent) -> float:
        start_event = cast("torch.cuda.Event", start)
        end_event = cast("torch.cuda.Event", end)
        end_event.synchronize()
        return start_event.elapsed_time(end_event) / 1e3

    def capture_graph(
        self,
        function: Callable[[], object],
        warm_up_context: ContextFactory = contextlib.nullcontext,
    ) -> Callable[[], object]:
        """A graph holds only addresses: the caller must keep the tensors of `function` alive."""
        with warm_up_context():
            function()  # kernels cannot be compiled during a capture
        graph = torch.cuda.CUDAGraph()
        # All graphs share one memory pool, which exists as long as any of them does.
        existing_graph = next(iter(self.graphs), None)
        gc_was_enabled = gc.isenabled()
        gc.disable()  # freeing an old graph would abort the capture
        try:
            with torch.cuda.graph(graph, pool=existing_graph.pool() if existing_graph else None):
                function()
        finally:
            if gc_was_enabled:
                gc.enable()
        self.graphs.add(graph)
        return graph.replay

    @contextlib.contextmanager
    def use_default_blas(self) -> Iterator[None]:
        _configure_blas(batch_invariant=False)
        try:
            yield
        finally:
            _configure_blas(batch_invariant=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize()


def _configure_blas(batch_invariant: bool) -> None:
    """Split-K makes a row's summation order depend on the row count, and it can be disabled only
    in cuBLASLt. These settings apply to the whole process."""
    torch.backends.cuda.preferred_blas_library("cublaslt" if batch_invariant else "default")
    allow_flags = (not batch_invariant, not batch_invariant)  # 16-bit reductions, and split-K
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = allow_flags
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = allow_flags
