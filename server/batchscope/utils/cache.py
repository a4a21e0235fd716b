"""A disk cache for results that can be recomputed, such as compiled kernels and measured ceilings.

A cache problem must never prevent startup: an unreadable or corrupt file is a cache miss.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

import msgspec
from platformdirs import user_cache_path

MIN_FREE_BYTES = 64 << 20  # disk space that a compiler may need for its files


class CacheEntry(msgspec.Struct):
    """The JSON content of one cache file."""

    checksum: str  # of the key and the value, because a corrupt file is often still valid JSON
    value: msgspec.Raw


def compute_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def get_cache_directory(name: str) -> Path:
    """A writable directory: `name` in the user's cache directory if that is usable, and otherwise
    a temporary directory."""
    with contextlib.suppress(RuntimeError):  # raised if there is no home directory
        directory = user_cache_path("batchscope") / name
        if is_usable_directory(directory):
            return directory
    with contextlib.suppress(OSError):
        directory = _get_temporary_root() / name
        directory.mkdir(parents=True, exist_ok=True)
        return directory
    return Path(tempfile.mkdtemp(prefix="batchscope-"))


def is_usable_directory(path: Path) -> bool:
    """Whether `path` is writable and has MIN_FREE_BYTES free. Creates `path` if it is missing, and
    writes a test file, because only a write detects quotas and read-only mounts."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path) as test_file:
            test_file.write(bytes(4096))
        return shutil.disk_usage(path).free >= MIN_FREE_BYTES
    except OSError:
        return False


def read_entry[Value](namespace: str, key: str, value_type: type[Value]) -> Value | None:
    """The value that `write_entry` stored under `namespace` and `key`. Returns None if the entry
    is missing, is corrupt or does not decode as `value_type`."""
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, RecursionError):
        path = _get_entry_path(namespace, key)
        if path.is_file():
            entry = msgspec.json.decode(path.read_bytes(), type=CacheEntry)
            if entry.checksum == compute_checksum(key.encode() + bytes(entry.value)):
                return msgspec.json.decode(entry.value, type=value_type)
    return None


def write_entry(namespace: str, key: str, value: object) -> None:
    """Store `value` atomically, so that no process reads a partial file. Ignores any OSError."""
    encoded_value = msgspec.json.encode(value)
    entry = CacheEntry(
        checksum=compute_checksum(key.encode() + encoded_value), value=msgspec.Raw(encoded_value)
    )
    with contextlib.suppress(OSError):
        path = _get_entry_path(namespace, key)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            temporary_path.write_bytes(msgspec.json.encode(entry))
            temporary_path.replace(path)


def _get_entry_path(namespace: str, key: str) -> Path:
    return get_cache_directory(namespace) / f"{compute_checksum(key.encode())}.json"


def _get_temporary_root() -> Path:
    """A per-user directory with a fixed name, so that a restart recompiles nothing.

    Cached kernels are executable code, so this raises PermissionError unless the path is a real
    directory that only the current user can write to."""
    root = Path(tempfile.gettempdir(), f"batchscope-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    root_stat = root.lstat()
    is_own_directory = root_stat.st_uid == os.getuid() and stat.S_ISDIR(root_stat.st_mode)
    is_writable_by_others = root_stat.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if not is_own_directory or is_writable_by_others:
        raise PermissionError(root)
    return root
