"""Thread synchronization inside kernels: atomic counters, a spin wait, and a monotonic clock."""

import time

from llvmlite import ir
from numba import types
from numba.core import cgutils

from batchscope.backends.cpu.vector import (
    I32,
    I64,
    Pointer,
    define_intrinsic,
    emit_call,
    jit_inline,
)

SPINS_BEFORE_YIELD = 2000


@define_intrinsic(types.int64, None, types.int64)
def fetch_add(builder: ir.IRBuilder, counter: ir.Value, amount: ir.Value) -> ir.Value:
    """Atomically add `amount` to the int64 at `counter`, and return the previous value."""
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@define_intrinsic(types.int64, None)
def _load_acquire(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(counter, "acquire", align=8)


@define_intrinsic(types.void)
def _yield_thread(builder: ir.IRBuilder) -> None:
    emit_call(builder, "sched_yield", I32)


@jit_inline
def wait_for_counter(counter: Pointer, target_count: int) -> None:
    """Spin until the int64 at `counter` reaches `target_count`."""
    spin_count = 0
    while _load_acquire(counter) < target_count:
        spin_count += 1
        if spin_count > SPINS_BEFORE_YIELD:
            _yield_thread()


@define_intrinsic(types.int64)
def get_monotonic_nanoseconds(builder: ir.IRBuilder) -> ir.Value:
    timespec = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
    emit_call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)
