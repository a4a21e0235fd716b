"""A fake `torch.cuda`, so that the device code runs on a machine without a GPU.

As on a GPU, an op on device tensors is only enqueued. It runs either as late as possible (when the
host synchronizes) or at once, so a missing synchronization shows as a wrong result. Until the op
has run, its outputs hold poison values. The fake also rejects what a GPU rejects: host tensors in a
kernel, and during a graph capture any synchronization, host copy, compilation, or freed graph.
"""

import contextlib
import time
import weakref
from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
POISON_VALUE = 123_456_789
INDEXING_OPS = (aten.index.Tensor, aten.index_put_.default)  # these take indices from the host


def get_memory_location(tensor):
    """Returns "device", "pinned" or "pageable"."""
    return getattr(tensor.untyped_storage(), "location", "pageable")


def is_on_device(tensor):
    return get_memory_location(tensor) == "device"


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


@contextlib.contextmanager
def disable_torch_modes():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def matmul_in_fixed_order(left, right, dtype):
    """Replaces `np.matmul` in Triton's interpreter. Unlike a GPU's, its rounding depends on a
    row's index in the tile."""
    return np.einsum("mk,kn->mn", left.astype(dtype), np.ascontiguousarray(right, dtype))


class WeakTensorRef:
    """A graph's non-owning reference to a tensor that was allocated outside the capture."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def resolve_tensor(self):
        assert self.storage() is not None, "a graph uses memory that has been freed"
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class FakeCudaStream:
    """The queue of pending ops. If `deferred`, an op runs only when the host waits for it."""

    def __init__(self, deferred):
        self.deferred = deferred
        self.queue = deque()
        self.captured_ops = None  # a list during a graph capture
        self.queued_count = 0
        self.completed_count = 0
        self.sync_count = 0
        self.launch_count = 0
        self.replay_count = 0
        self.freed_graph_count = 0
        self.compiled_variants = set()
        self.live_storages = weakref.WeakSet()

    def allocate(self, like, location):
        with disable_torch_modes():
            tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
            integer_poison = POISON_VALUE if like.dtype.itemsize >= 4 else POISON_VALUE % 128
            tensor.fill_(torch.nan if like.dtype.is_floating_point else integer_poison)
        tensor.untyped_storage().location = location
        tensor.untyped_storage().capture_id = id(self.captured_ops)
        if location == "device":
            self.live_storages.add(tensor.untyped_storage())
        return tensor

    def enqueue(self, operation, *arguments):
        if self.captured_ops is None:
            self.queue.append((operation, arguments))
            self.queued_count += 1
            if not self.deferred:
                self._run_until(self.queued_count)
            return

        def make_graph_reference(tensor):
            assert is_on_device(tensor) or not tensor.dim(), (
                "a copy to or from the host in a capture"
            )
            capture_id = getattr(tensor.untyped_storage(), "capture_id", id(self.captured_ops))
            return tensor if capture_id == id(self.captured_ops) else WeakTensorRef(tensor)

        self.captured_ops.append(
            (operation, tree_map_only(Tensor, make_graph_reference, arguments))
        )

    def synchronize(self, until_count=None):
        assert self.captured_ops is None, "a wait during a capture"
        self.sync_count += 1
        self._run_until(self.queued_count if until_count is None else until_count)

    def copy(self, destination, source, non_blocking):
        host_tensor = source if is_on_device(destination) else destination
        if get_memory_location(host_tensor) != "pinned" and host_tensor is source:
            with disable_torch_modes():
                source = source.clone()  # the driver stages it before the call returns
        self.enqueue(Tensor.copy_, destination, source)
        if not non_blocking or get_memory_location(host_tensor) != "pinned":
            self.synchronize()
        return destination

    def _run_until(self, count):
        with disable_torch_modes():
            while self.completed_count < count:
                operation, arguments = self.queue.popleft()
                self.completed_count += 1
                operation(*tree_map_only(WeakTensorRef, WeakTensorRef.resolve_tensor, arguments))


class DevicePlacementMode(TorchFunctionMode):
    """Emulates the "cuda" device with CPU tensors whose storage is marked as device memory."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream
        self.is_creating_device_tensor = False

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        stream = self.stream
        tensor = arguments[0] if arguments else None
        if function == Tensor.device.__get__ and is_on_device(tensor):
            return torch.device("cuda", 0)
        if function is Tensor.pin_memory:
            return stream.allocate(tensor.contiguous(), "pinned").copy_(tensor)
        if function is Tensor.numpy:
            assert not is_on_device(tensor), "a device tensor has no NumPy array"
        if function is Tensor.tolist and is_on_device(tensor):
            stream.synchronize()
            with disable_torch_modes():
                return tensor.tolist()
        if function is Tensor.cpu:
            function = Tensor.to
            arguments = (tensor, "cpu")
        if function is Tensor.to:
            return self._move_tensor(*arguments, **keywords)
        if is_cuda(keywords.get("device")):
            if function in (torch.tensor, torch.as_tensor):
                return self._move_tensor(
                    function(*arguments, **keywords | {"device": "cpu"}), "cuda"
                )
            with mock.patch.object(self, "is_creating_device_tensor", True):
                return function(*arguments, **keywords | {"device": "cpu"})
        return function(*arguments, **keywords)

    def _move_tensor(self, tensor, *arguments, copy=False, **keywords):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
        if arguments and torch.is_tensor(arguments[0]):
            device = "cuda" if is_on_device(arguments[0]) else "cpu"
        dtype = dtype or tensor.dtype
        if device is None or is_cuda(device) == is_on_device(tensor):
            return tensor.to(dtype, copy=copy)
        if is_cuda(device):
            location = "device"
        elif non_blocking:
            location = "pinned"
        else:
            location = "pageable"
        template = torch.empty(tensor.shape, dtype=dtype, device="meta")
        return self.stream.copy(self.stream.allocate(template, location), tensor, non_blocking)


class DeferredDispatchMode(TorchDispatchMode):
    """Enqueues each op on device tensors, and returns outputs that are filled when it runs."""

    def __init__(self, placement_mode):
        super().__init__()
        self.placement_mode = placement_mode
        self.stream = placement_mode.stream

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            return self._defer_op(op, arguments, keywords or {})

    def _defer_op(self, op, arguments, keywords):
        stream = self.stream
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)]
        if op.is_view or not (
            self.placement_mode.is_creating_device_tensor or any(map(is_on_device, tensors))
        ):
            return op(*arguments, **keywords)
        host_tensors = [
            tensor
            for tensor in tensors
            if not (is_on_device(tensor) or tensor.is_meta) and tensor.dim()
        ]
        if host_tensors and op is aten.copy_.default:
            return stream.copy(*arguments[:2], non_blocking=any(arguments[2:]))
        if host_tensors and op in INDEXING_OPS and is_on_device(arguments[0]):
            stream.synchronize()
        else:
            assert not host_tensors, f"{op} was given tensors of both the host and the device"

        tensors_by_meta_id = {}

        def to_meta(tensor):
            meta = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
            tensors_by_meta_id[id(meta)] = tensor
            return meta

        def allocate_like(tensor):
            return stream.allocate(tensor, "device")

        meta_arguments, meta_keywords = tree_map_only(Tensor, to_meta, (arguments, keywords))
        if "device" in meta_keywords:
            meta_keywords["device"] = "meta"
        try:
            meta_outputs = op(*meta_arguments, **meta_keywords)
        except (RuntimeError, NotImplementedError):  # the output's shape depends on the values
            stream.synchronize()
            outputs = op(*arguments, **keywords)
            return tree_map_only(
                Tensor, lambda output: allocate_like(output).copy_(output), outputs
            )

        if op._schema.is_mutable:
            outputs = tree_map_only(Tensor, lambda meta: tensors_by_meta_id[id(meta)], meta_outputs)
            destinations = []
        else:
            outputs = tree_map_only(Tensor, allocate_like, meta_outputs)
            destinations = tree_leaves(outputs)

        def run_op(arguments, keywords, destinations):
            values = tree_leaves(op(*arguments, **keywords))
            for destination, value in zip(destinations, values):
                destination.copy_(value)

        if "empty" not in op.__name__:
            stream.launch_count += 1
            stream.enqueue(run_op, arguments, keywords, destinations)
        return outputs


def build_fake_cuda_api(stream, gpu):
    """Returns replacements for the attributes of `torch.cuda`, by name."""

    class FakeEvent:
        def __init__(self, enable_timing=False):
            self.timestamp = None

        def record(self):
            stream.enqueue(self._set_timestamp)
            self.queued_count = stream.queued_count

        def synchronize(self):
            stream.synchronize(self.queued_count)

        def elapsed_time(self, end):
            assert self.timestamp and end.timestamp, "an event has not completed yet"
            return 1e3 * (end.timestamp - self.timestamp)

        def _set_timestamp(self):
            self.timestamp = time.perf_counter()

    class FakeCudaGraph:
        def pool(self):
            return self.memory_pool

        def replay(self):
            stream.replay_count += 1
            for operation, arguments in self.captured_ops:
                stream.enqueue(operation, *arguments)

        def __del__(self):
            stream.freed_graph_count += 1

    @contextlib.contextmanager
    def capture_graph(graph, pool=None):
        stream.synchronize()
        graph.captured_ops = []
        graph.memory_pool = pool or object()
        freed_count_before = stream.freed_graph_count
        with mock.patch.object(stream, "captured_ops", graph.captured_ops):
            yield
        assert stream.freed_graph_count == freed_count_before, "a graph was freed during a capture"

    major, minor = divmod(gpu.compute_capability, 10)
    properties = SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=gpu.sm_count,
        shared_memory_per_block_optin=gpu.shared_memory_bytes,
        L2_cache_size=gpu.l2_bytes,
        total_memory=gpu.memory_bytes,
    )
    return {
        "Event": FakeEvent,
        "CUDAGraph": FakeCudaGraph,
        "graph": capture_graph,
        "synchronize": stream.synchronize,
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation: False,  # the interpreter's is incorrect
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        "get_device_name": lambda: "Fake GPU",
        "get_device_capability": lambda: (major, minor),
        "get_device_properties": lambda index: properties,
        "empty_cache": lambda: None,
        "mem_get_info": lambda: (gpu.memory_bytes, gpu.memory_bytes),
    }


@contextlib.contextmanager
def patch_cuda(gpu, deferred=True):
    """Installs the fake. Yields its stream, which counts synchronizations, launches and replays."""
    import torch._dynamo  # a dispatch mode imports it, which must happen before the patch
    from triton.runtime import driver
    from triton.runtime.interpreter import InterpretedFunction

    stream = FakeCudaStream(deferred)
    interpret_kernel = InterpretedFunction.run

    def launch_kernel(kernel, *arguments, grid, warmup, **keywords):
        if warmup:  # a warm-up compiles the kernel, but does not load it
            return
        with torch._C.DisableTorchFunction():
            keyword_tensors = {
                name: value for name, value in keywords.items() if torch.is_tensor(value)
            }
            constants = {
                name: value for name, value in keywords.items() if name not in keyword_tensors
            }
            tensors = [*filter(torch.is_tensor, arguments), *keyword_tensors.values()]
            assert all(map(is_on_device, tensors)), f"{kernel.__name__} was given a host tensor"
            assert all(grid), f"{kernel.__name__} was launched with an empty grid"
            assert all(tensor.is_contiguous() for tensor in tensors), (
                f"{kernel.__name__} was given a strided tensor"
            )
            # Triton specializes a kernel on each pointer's dtype and 16-byte alignment.
            specializations = [
                (tensor.dtype, tensor.storage_offset() * tensor.itemsize % 16 == 0)
                for tensor in tensors
            ]
            variant = repr((kernel.__name__, specializations, constants))
            assert stream.captured_ops is None or variant in stream.compiled_variants, (
                f"{kernel.__name__} was compiled during a capture"
            )
            stream.compiled_variants.add(variant)
            stream.launch_count += 1
            # The closure must hold no tensors, because a graph references them only weakly.
            tensor_names = list(keyword_tensors)

            def run_kernel(*values):
                keywords = constants | dict(zip(tensor_names, values))
                arguments = values[len(tensor_names) :]
                interpret_kernel(kernel, *arguments, grid=grid, warmup=False, **keywords)

            stream.enqueue(run_kernel, *keyword_tensors.values(), *arguments)

    placement_mode = DevicePlacementMode(stream)
    with (
        mock.patch.multiple(torch.cuda, **build_fake_cuda_api(stream, gpu)),
        mock.patch.object(torch.backends.cuda, "preferred_blas_library"),
        mock.patch.object(InterpretedFunction, "run", launch_kernel),
        mock.patch.object(driver, "_active", mock.Mock()),
        mock.patch.object(np, "matmul", matmul_in_fixed_order),
        DeferredDispatchMode(placement_mode),
        placement_mode,
    ):
        yield stream
