"""Turns SIGINT and SIGTERM into task cancellation, so that a run can save its partial results."""

import asyncio
import signal
from collections.abc import Coroutine


def run_until_signal(coroutine: Coroutine[object, None, object]) -> int:
    """Run `coroutine`. Return 0 if it finished, or the exit status for the cancelling signal."""
    received_signals: list[int] = []

    async def run_task() -> int:
        task = asyncio.create_task(coroutine)

        def cancel_task(signal_number: int) -> None:
            received_signals.append(signal_number)
            task.cancel()

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, cancel_task, signal_number)
        try:
            await task
        except asyncio.CancelledError:
            return 128 + received_signals[0]
        return 0

    return asyncio.run(run_task())
