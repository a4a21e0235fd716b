"""Runs simulations in a pool of worker processes."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` to each of `items`, in up to one process per core, preserving order."""
    worker_count = min(os.process_cpu_count() or 1, len(items))
    if worker_count == 1:
        return list(map(function, items))
    # With any other start method, each worker would import every module again.
    fork_context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(
        max_workers=worker_count, mp_context=fork_context, initializer=_start_parent_watchdog
    ) as pool:
        return list(pool.map(function, items))


def _start_parent_watchdog() -> None:
    """Without the watchdog, a worker whose parent was killed would wait for tasks forever."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
