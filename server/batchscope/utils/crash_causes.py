"""Describes why an engine process stopped. Each description completes a one-line message with the
cause, then the remedy."""

import contextlib
import errno
import re
import signal
import traceback
from pathlib import Path

OUT_OF_MEMORY_HINT = "Lower --kv-cache-tokens or --max-batch-size, or use a smaller model."
RUN_CHECK_HINT = "Run `batchscope check` to test this installation."
# torch raises a plain RuntimeError when a CPU allocation or a CUDA library's allocation fails.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc", re.I
)
VMSTAT_PATH = Path("/proc/vmstat")
MAX_MESSAGE_LENGTH = 300
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGFPE, signal.SIGABRT)


def describe_error(error: Exception) -> str:
    """Describe an exception that the engine raised. `error` must have a traceback."""
    message = " ".join(str(error).split())[:MAX_MESSAGE_LENGTH].rstrip(".")
    if isinstance(error, MemoryError) or OUT_OF_MEMORY_PATTERN.search(message):
        return f"memory ran out. {OUT_OF_MEMORY_HINT}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    remedy = RUN_CHECK_HINT
    if isinstance(error, ImportError):
        remedy = "Install Batchscope's dependencies again."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Free some disk space."
    location = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"{type(error).__name__}: {message} ({location}). {remedy}"


def describe_exit(exit_code: int, previous_oom_kill_count: int) -> str:
    """Describe a process's exit. A negative `exit_code` is a signal number, as in subprocess.
    `previous_oom_kill_count` is the result of `read_oom_kill_count` from before the exit."""
    if exit_code >= 0:
        return f"it exited with status {exit_code}. {RUN_CHECK_HINT}"
    signal_number = -exit_code
    if signal_number == signal.SIGKILL and read_oom_kill_count() > previous_oom_kill_count:
        return f"the system killed it when memory ran out. {OUT_OF_MEMORY_HINT}"
    try:
        signal_name = signal.Signals(signal_number).name
    except ValueError:
        signal_name = f"signal {signal_number}"
    if signal_number in CRASH_SIGNALS:
        return f"it crashed with {signal_name}. {RUN_CHECK_HINT}"
    return f"it was killed by {signal_name}. Find what sent the signal."


def read_oom_kill_count() -> int:
    """The number of processes that Linux's OOM killer has killed, under a container's memory
    limit or the machine's. 0 if the count is unavailable."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", VMSTAT_PATH.read_text(), re.MULTILINE):
            return int(match[1])
    return 0
