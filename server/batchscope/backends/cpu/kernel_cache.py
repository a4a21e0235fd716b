"""Numba's on-disk cache of compiled code, hardened so that any failure only costs a compilation."""

import contextlib
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path

import numba
from numba.core.base import BaseContext
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.serialize import dumps

from batchscope.backends.base import L2_EPS
from batchscope.backends.quantization import MIN_SCALE
from batchscope.backends.sampling_metadata import SAMPLING_COLUMN
from batchscope.model_config.formats import INT4, INT8
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX
from batchscope.scheduler.sequence import FAILED_TOKEN_ID
from batchscope.utils import cache

# Numba detects edits only to the file that defines a cached function, and not to the files of its
# callees. So the cache key covers every source file in this package.
KERNEL_SOURCE_BYTES = b"".join(
    path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))
)
# These constants from other packages are also compiled into the kernels.
KERNEL_SOURCE_BYTES += repr(
    (BLOCK_SIZE, SAMPLING_COLUMN, INT4, INT8, MIN_SCALE, L2_EPS, NO_STATE_INDEX, FAILED_TOKEN_ID)
).encode()


class ChecksummedCacheImpl(CompileResultCacheImpl):
    """Stores a checksum with each entry. Without one, corrupt machine code would load, and then
    crash or give wrong results."""

    def reduce(self, compile_result: CompileResult) -> tuple[str, bytes]:
        payload = dumps(super().reduce(compile_result))
        return cache.compute_checksum(KERNEL_SOURCE_BYTES + payload), payload

    def rebuild(self, context: BaseContext, entry: tuple[str, bytes]) -> CompileResult:
        """Deserialize an `entry` from `reduce`. Raises ValueError if its checksum is wrong."""
        checksum, payload = entry
        if checksum != cache.compute_checksum(KERNEL_SOURCE_BYTES + payload):
            raise ValueError("The cached kernel does not match its checksum.")
        return super().rebuild(context, pickle.loads(payload))


class KernelCache(FunctionCache):
    """A function cache that treats any error as a miss, and then deletes its directory."""

    _impl_class = ChecksummedCacheImpl

    def load_overload(self, signature: tuple, context: BaseContext) -> CompileResult | None:
        with self._clear_on_error():
            compile_result = super().load_overload(signature, context)
            # Two processes that save at once can leave the index pointing at each other's code.
            if compile_result and compile_result.signature.args == tuple(signature):
                return compile_result
        return None

    def save_overload(self, signature: tuple, compile_result: CompileResult) -> None:
        with self._clear_on_error():
            super().save_overload(signature, compile_result)

    @contextlib.contextmanager
    def _clear_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # unpickling corrupt data can raise any exception
            # If the entry stayed, the same error would recur at every start.
            shutil.rmtree(self.cache_path, ignore_errors=True)


def enable_kernel_cache(function: Dispatcher) -> Dispatcher:
    """Attach a `KernelCache` to a jitted `function`, in place of Numba's `cache=True`.

    `function` stays uncached if no cache directory is writable.
    """
    with contextlib.suppress(OSError):
        source_checksum = cache.compute_checksum(KERNEL_SOURCE_BYTES)
        cache_directory = cache.get_cache_directory(f"kernels/{source_checksum}")
        numba.config.CACHE_DIR = str(cache_directory)
        with contextlib.suppress(RuntimeError):  # Numba found no writable directory
            kernel_cache = KernelCache(function.py_func)
            # Numba can fall back to other directories, which `_clear_on_error` must not delete.
            if Path(kernel_cache.cache_path).is_relative_to(cache_directory):
                function._cache = kernel_cache  # type: ignore[attr-defined]
    return function
