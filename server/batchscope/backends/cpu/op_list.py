"""Executes an op list on several threads, with no Python between the ops.

Each thread runs its own range of an op's tasks, and then steals from the other threads' ranges.
Threads wait for tasks and never for each other, so a descheduled thread delays the others little.
"""

import numpy as np

from batchscope.backends.cpu.atomics import fetch_add, get_monotonic_nanoseconds, wait_for_counter
from batchscope.backends.cpu.kernel_cache import enable_kernel_cache
from batchscope.backends.cpu.kv_prefetch import (
    PREFETCH_LIST_WORDS,
    build_prefetch_list,
    reset_prefetch_list,
)
from batchscope.backends.cpu.matmul import get_max_expert_panels, get_panel_address
from batchscope.backends.cpu.operands import (
    OP_ATTENTION,
    OP_DELTA_NET,
    OP_EXPERT_MATMUL,
    OP_GATHER_ROWS,
    OP_KIND_COLUMN,
    OP_LINEAR,
    OP_LM_HEAD,
    OP_ROPE_AND_CACHE,
    OP_ROWWISE,
    OP_SAMPLE,
    OP_SINGLE_TASK,
    AttentionOperands,
    DeltaNetOperands,
    MatmulOperands,
    unpack_operands,
)
from batchscope.backends.cpu.tasks import StepContext, ThreadContext, run_task
from batchscope.backends.cpu.tile import TILE_HEIGHT
from batchscope.backends.cpu.vector import (
    F32,
    INT64,
    Pointer,
    jit_entry_point,
    jit_inline,
    make_pointer,
)

CACHE_LINE_INT64S = 8  # each counter has its own cache line, to avoid false sharing
END_TIME_FIELD = 1  # follows an op's count of completed tasks, in the same cache line


@jit_inline
def get_row_pointer(table: np.ndarray, row: int) -> Pointer:
    return make_pointer(table[row].ctypes.data, INT64)


@jit_inline
def count_tasks(encoded_op: Pointer, step: StepContext) -> int:
    op_kind = encoded_op[OP_KIND_COLUMN]
    if op_kind == OP_ROWWISE:
        return -(-step.row_count // TILE_HEIGHT)
    if op_kind == OP_GATHER_ROWS:
        return -(-len(step.logit_indices) // TILE_HEIGHT)
    if op_kind in (OP_ROPE_AND_CACHE, OP_ATTENTION):
        num_kv_heads = unpack_operands(encoded_op, AttentionOperands).num_kv_heads
        task_table = step.tiles if op_kind == OP_ROPE_AND_CACHE else step.prefix_groups
        return num_kv_heads * len(task_table)
    if op_kind == OP_SAMPLE:
        return step.row_count
    if op_kind == OP_SINGLE_TASK:
        return 1
    if op_kind == OP_DELTA_NET:
        return unpack_operands(encoded_op, DeltaNetOperands).num_key_heads * step.sequence_count
    if op_kind == OP_EXPERT_MATMUL:
        # An upper bound, independent of routing: a thread that wakes late must get the same count.
        return get_max_expert_panels(unpack_operands(encoded_op, MatmulOperands), step.row_count)
    if op_kind == OP_LM_HEAD and len(step.logit_indices) == 0:
        return 0
    return unpack_operands(encoded_op, MatmulOperands).panel_count


@jit_inline
def get_task_range(task_count: int, thread_index: int, thread_count: int) -> tuple[int, int]:
    """Return the first task and the exclusive end of the range that `thread_index` owns."""
    first_task = task_count * thread_index // thread_count
    end_task = task_count * (thread_index + 1) // thread_count
    return first_task, end_task


@jit_inline
def find_next_panel(
    op_list: np.ndarray, first_op_index: int, thread_index: int, thread_count: int
) -> int:
    """Return the address of the thread's first panel in the next matmul from `first_op_index` on.

    If no matmul follows, return the address of `op_list`, which is harmless to prefetch.
    """
    for op_index in range(first_op_index, len(op_list)):
        if op_list[op_index, OP_KIND_COLUMN] in (OP_LINEAR, OP_LM_HEAD):
            operands = unpack_operands(get_row_pointer(op_list, op_index), MatmulOperands)
            first_panel, _ = get_task_range(operands.panel_count, thread_index, thread_count)
            return get_panel_address(operands, first_panel)
    return np.int64(op_list.ctypes.data)  # type: ignore[return-value]


@jit_inline
def plan_kv_prefetch(
    op_list: np.ndarray,
    first_op_index: int,
    step: StepContext,
    prefetch_list: Pointer,
    thread_index: int,
    thread_count: int,
) -> None:
    """Point `prefetch_list` at the KV cache of the next attention op from `first_op_index` on.

    The page offsets are computed once per step, when `first_op_index` is 0.
    """
    reset_prefetch_list(prefetch_list, kv_cache_address=0)
    for op_index in range(first_op_index, len(op_list)):
        if op_list[op_index, OP_KIND_COLUMN] == OP_ATTENTION:
            encoded_op = get_row_pointer(op_list, op_index)
            if first_op_index == 0:
                task_count = count_tasks(encoded_op, step)
                first_task, end_task = get_task_range(task_count, thread_index, thread_count)
                operands = unpack_operands(encoded_op, AttentionOperands)
                build_prefetch_list(prefetch_list, operands, step, first_task, end_task)
            kv_cache_address = unpack_operands(encoded_op, AttentionOperands).kv_cache
            reset_prefetch_list(prefetch_list, kv_cache_address)
            return


@enable_kernel_cache
@jit_entry_point
def execute_op_list(
    op_list: np.ndarray,
    step: StepContext,
    progress: np.ndarray,
    workspace: np.ndarray,
    thread_index: int,
) -> None:
    """Run tasks as thread `thread_index` until every op of `op_list` is complete.

    `progress` is zero-initialized [op, thread_count + 1, CACHE_LINE_INT64S]. For each op, the first
    `thread_count` cache lines count the claimed tasks of each thread's range, and the last line
    holds the count of completed tasks and the op's end time.
    """
    thread_count = len(workspace)
    prefetch_list = get_row_pointer(workspace, thread_index)
    scratch = make_pointer(workspace[thread_index].ctypes.data, F32) + PREFETCH_LIST_WORDS
    plan_kv_prefetch(op_list, 0, step, prefetch_list, thread_index, thread_count)
    for op_index in range(len(op_list)):
        encoded_op = get_row_pointer(op_list, op_index)
        counters = get_row_pointer(progress, op_index)
        task_count = count_tasks(encoded_op, step)
        completed_count = 0
        for thread_offset in range(thread_count):
            owner_index = (thread_index + thread_offset) % thread_count
            first_task, end_task = get_task_range(task_count, owner_index, thread_count)
            while True:
                task_index = first_task + fetch_add(counters + owner_index * CACHE_LINE_INT64S, 1)
                if task_index >= end_task:
                    break
                if task_index + 1 == end_task:
                    next_panel_address = find_next_panel(
                        op_list, op_index + 1, thread_index, thread_count
                    )
                else:
                    next_panel_address = 0
                thread = ThreadContext(scratch, prefetch_list, next_panel_address)
                run_task(encoded_op, step, task_index, thread)
                completed_count += 1
        if encoded_op[OP_KIND_COLUMN] == OP_ATTENTION:
            plan_kv_prefetch(op_list, op_index + 1, step, prefetch_list, thread_index, thread_count)
        completion_counter = counters + thread_count * CACHE_LINE_INT64S
        if completed_count:
            previous_count = fetch_add(completion_counter, completed_count)
            if previous_count + completed_count == task_count:
                completion_counter[END_TIME_FIELD] = get_monotonic_nanoseconds()
        wait_for_counter(completion_counter, task_count)
