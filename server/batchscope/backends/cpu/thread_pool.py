"""The threads that execute op lists."""

import threading
import weakref
from queue import SimpleQueue

import numpy as np

from batchscope.backends.cpu.op_list import CACHE_LINE_INT64S, END_TIME_FIELD, execute_op_list
from batchscope.backends.cpu.tasks import StepContext

# The arguments of `execute_op_list` before `thread_index`. None stops the worker thread.
type WorkItem = tuple[np.ndarray, StepContext, np.ndarray, np.ndarray] | None


class ThreadPool:
    """Worker threads that execute an op list together with the calling thread, which is thread 0.

    The workers stop when the pool is garbage collected.
    """

    def __init__(self, workspace: np.ndarray) -> None:
        """`workspace` has one row of scratch memory per thread, including the calling thread."""
        self.workspace = workspace
        self.work_queues: list[SimpleQueue[WorkItem]] = [SimpleQueue() for _ in workspace[1:]]
        for thread_index, work_queue in enumerate(self.work_queues, start=1):
            threading.Thread(
                target=_run_worker, args=(work_queue, thread_index), daemon=True
            ).start()
            finalizer = weakref.finalize(self, work_queue.put, None)
            # A thread that frees a tensor during interpreter shutdown aborts the process.
            finalizer.atexit = False

    def execute_ops(
        self, op_list: np.ndarray, step: StepContext, single_threaded: bool = False
    ) -> np.ndarray:
        """Execute `op_list`, and return each op's end time in nanoseconds of the monotonic clock.

        With `single_threaded`, no worker thread is woken.
        """
        # New counters for each call: a worker that wakes late finds every task of its old op list
        # already claimed.
        thread_count = len(self.workspace)
        progress = np.zeros((len(op_list), thread_count + 1, CACHE_LINE_INT64S), np.int64)
        work_item = (op_list, step, progress, self.workspace)
        if not single_threaded:
            for work_queue in self.work_queues:
                work_queue.put(work_item)
        execute_op_list(*work_item, 0)
        # A worker may not have written an end time yet. That op gets the previous op's end time.
        return np.maximum.accumulate(progress[:, -1, END_TIME_FIELD])


def _run_worker(work_queue: SimpleQueue[WorkItem], thread_index: int) -> None:
    while work_item := work_queue.get():
        execute_op_list(*work_item, thread_index)
        del work_item  # release the arrays before blocking on the queue
