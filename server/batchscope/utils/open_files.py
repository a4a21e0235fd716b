"""The process's limit on open files, which bounds the number of connections."""

import contextlib
import resource

import psutil

RESERVED_FILE_DESCRIPTORS = 64  # for a new engine process, and the web page's static files
TARGET_OPEN_FILE_LIMIT = 65536
UNLIMITED_OPEN_FILE_COUNT = 1 << 20  # used instead of RLIM_INFINITY


def raise_open_file_limit() -> None:
    """Raise the soft limit towards TARGET_OPEN_FILE_LIMIT. Each connection is an open file, and
    the usual soft limit is 1,024 or less."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_soft_limit = max(soft_limit, min(hard_limit, TARGET_OPEN_FILE_LIMIT))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft_limit, hard_limit))


def get_max_connections() -> int:
    """The number of free file descriptors, minus a reserve of at most half of them."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY:
        soft_limit = UNLIMITED_OPEN_FILE_COUNT
    free_count = soft_limit - psutil.Process().num_fds()
    return max(free_count - RESERVED_FILE_DESCRIPTORS, free_count // 2)
