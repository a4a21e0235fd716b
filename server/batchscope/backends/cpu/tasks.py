"""The calling convention of task kernels.

An op list calls each kernel by its address. So each kernel is compiled and cached separately, and
only for the number formats that are in use.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from batchscope.backends.cpu.kernel_cache import enable_kernel_cache
from batchscope.backends.cpu.operands import KERNEL_ADDRESS_COLUMN
from batchscope.backends.cpu.vector import Pointer, jit_kernel
from batchscope.model_config.formats import NumberFormat

# The columns of `StepContext.tiles`, which are those of `ForwardBatch.sequence_table`.
FIRST_ROW_COLUMN = 0
ROW_COUNT_COLUMN = 1
POSITION_COLUMN = 2  # of the first row in its sequence
BLOCK_TABLE_COLUMN = 3  # the start of the sequence's block table in `block_tables`

# The columns of `StepContext.prefix_groups`.
FIRST_TILE_COLUMN = 0
TILE_COUNT_COLUMN = 1
SHARED_PAGES_COLUMN = 2


class StepContext(NamedTuple):
    """The inputs that change from step to step. The arrays are int32."""

    row_count: int
    token_ids: np.ndarray
    tiles: np.ndarray  # query tiles: up to TILE_TOKENS consecutive rows of one sequence
    prefix_groups: np.ndarray  # from `find_shared_prefix_groups`
    block_tables: np.ndarray
    logit_indices: np.ndarray
    sequence_count: int = 0


class ThreadContext(NamedTuple):
    """The state of the thread that runs a task."""

    scratch: Pointer
    prefetch_list: Pointer  # the KV pages to prefetch: see kv_prefetch.py
    # For the last task of a task range, the address of the thread's next weight panel; otherwise 0.
    next_panel_address: int


_INT32_ARRAY = types.int32[::1]
_INT32_TABLE = types.int32[:, ::1]
_INT64_POINTER = types.CPointer(types.int64)
_STEP_CONTEXT_TYPE = types.NamedTuple(
    (
        types.int64,
        _INT32_ARRAY,
        _INT32_TABLE,
        _INT32_TABLE,
        _INT32_ARRAY,
        _INT32_ARRAY,
        types.int64,
    ),
    StepContext,
)
_THREAD_CONTEXT_TYPE = types.NamedTuple(
    (types.CPointer(types.float32), _INT64_POINTER, types.int64), ThreadContext
)
# encoded_op, step, task_index, thread
_TASK_ARGUMENT_TYPES = (_INT64_POINTER, _STEP_CONTEXT_TYPE, types.int64, _THREAD_CONTEXT_TYPE)
_ELEMENT_TYPE_BY_FORMAT_NAME = {
    "float32": types.float32,
    "bfloat16": types.uint16,
    "int8": types.int8,
    "int4": types.Integer("int4"),
}


def task_kernel(function: Callable) -> Dispatcher:
    """Decorate a kernel that runs one task of an op.

    Its parameters are `(encoded_op, step, task_index, thread, activation_type, storage_type)`.
    `encoded_op` points at a row of the op list. The last two are null pointers whose types select
    the number formats: of the activations, and of the weights or KV cache that the op reads.
    """
    return enable_kernel_cache(jit_kernel(function))


@functools.cache
def compile_task(
    kernel: Dispatcher, activation_format: NumberFormat, storage_format: NumberFormat
) -> int:
    """Compile `kernel` for two number formats, and return the address of its machine code."""
    activation_type = types.CPointer(_ELEMENT_TYPE_BY_FORMAT_NAME[activation_format.name])
    storage_type = types.CPointer(_ELEMENT_TYPE_BY_FORMAT_NAME[storage_format.name])
    signature = (*_TASK_ARGUMENT_TYPES, activation_type, storage_type)
    kernel.compile(signature)
    compile_result = kernel.overloads[signature]
    return compile_result.library.get_pointer_to_function(compile_result.fndesc.llvm_func_name)


@intrinsic
def run_task(
    typing_context: Context,
    encoded_op: types.Type,
    step: types.Type,
    task_index: types.Type,
    thread: types.Type,
) -> tuple[Signature, Callable]:
    """Call the task kernel whose address is in `encoded_op`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        # Any pointer type serves for the two type tags, since kernels never dereference them.
        argument_types = (*_TASK_ARGUMENT_TYPES, _INT64_POINTER, _INT64_POINTER)
        null = context.get_constant_null(_INT64_POINTER)
        column = context.get_constant(types.int64, KERNEL_ADDRESS_COLUMN)
        kernel_address = builder.load(builder.gep(arguments[0], [column]))
        function_type = context.call_conv.get_function_type(types.none, argument_types)
        kernel = builder.inttoptr(kernel_address, function_type.as_pointer())
        context.call_conv.call_function(
            builder, kernel, types.none, argument_types, (*arguments, null, null)
        )
        return context.get_dummy_value()

    return types.none(*_TASK_ARGUMENT_TYPES), generate_code
