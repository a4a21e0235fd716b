"""Records an op list while the decoder's `forward` runs, and rejects any other computation.

An op list is a table with one row per op: its kind, its kernel's address, and its operands. Each
step replays the table, so a torch op in `forward` would run once and never again.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from batchscope.backends.cpu.operands import encode_op

# These accessors read no tensor values, so their results are the same at every step.
LAYOUT_ACCESSORS = (
    Tensor.stride,
    Tensor.data_ptr,
    Tensor.shape.__get__,  # type: ignore[attr-defined]
    Tensor.dtype.__get__,  # type: ignore[attr-defined]
)


class OpRecorder(TorchFunctionMode):
    """Collects encoded ops and owns their buffers. While it is entered as a context manager, any
    torch function outside LAYOUT_ACCESSORS raises RuntimeError."""

    def __init__(self) -> None:
        super().__init__()
        self.encoded_ops: list[list[int]] = []
        self.buffers: list[Tensor] = []  # kept alive here: the op list holds only addresses
        self.free_buffers: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        self.is_torch_allowed = False

    def record_op(self, op_kind: int, kernel_address: int, operands: tuple) -> None:
        self.encoded_ops.append(encode_op(op_kind, kernel_address, operands))

    def acquire_buffer(
        self, pool_key: Hashable, column_count: int, allocate: Callable[[], Tensor]
    ) -> Tensor:
        """Return a view of the first `column_count` columns of a free buffer in pool `pool_key`.

        Once nothing refers to the view, no later op can read it, so the buffer returns to the pool.
        The next op with that `pool_key` then reuses memory that is still in the CPU cache.
        """
        with self.allow_torch_ops():
            pool = self.free_buffers[pool_key]
            if pool:
                buffer = pool.pop()
            else:
                buffer = allocate()
                self.buffers.append(buffer)
            view = buffer[:, :column_count]
            weakref.finalize(view, pool.append, buffer)
        return view

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: tuple[type, ...],
        args: tuple = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if not self.is_torch_allowed and function not in LAYOUT_ACCESSORS:
            raise RuntimeError(
                f"{resolve_name(function) or function} was called in the decoder's forward, which "
                "the cpu backend only records: no step would run it. Add an op to the backends."
            )
        return function(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def allow_torch_ops(self) -> Iterator[None]:
        """Allow torch ops within the context, for work that must run only once."""
        self.is_torch_allowed = True
        try:
            yield
        finally:
            self.is_torch_allowed = False
