"""Detects whether a model's files still hold the weights that were loaded. Imports no torch."""

import contextlib
import os
import sys
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from batchscope.model.loading.source import (
    ADAPTER_CONFIG_FILE_NAME,
    ADAPTER_WEIGHTS_FILE_NAME,
    WEIGHTS_FILE_NAME,
    WEIGHTS_INDEX_FILE_NAME,
    read_weight_map,
)

CHECKSUM_CHUNK_BYTES = 1 << 20


class FileStat(NamedTuple):
    """The fields of `os.stat` that change when a file is modified or replaced."""

    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int


class CheckpointFingerprint:
    """The identity of a model's and an adapter's weight files. Create it before loading them.

    Comparing file stats is immediate. Checksums are compared only when the stats have changed, to
    distinguish different content from a `touch` or an identical copy.

    config.json and the tokenizer are excluded, because they are read only at server startup."""

    def __init__(self, model_directory: str | None, adapter_directory: str | None) -> None:
        self.model_directory = model_directory
        self.adapter_directory = adapter_directory
        self.file_stats = self._read_file_stats()
        self.checksums: dict[Path, int] | None = None
        self.checksum_thread = threading.Thread(target=self._record_checksums, daemon=True)

    def start_checksum_thread(self) -> None:
        """Computes the checksums in the background, so that they do not slow down startup."""
        self.checksum_thread.start()

    def has_same_file_stats(self) -> bool:
        return self._read_file_stats() == self.file_stats

    def has_same_content(self) -> bool:
        """Whether the content is unchanged. If so, updates `file_stats` to the current values.
        May read every weight file, and raise OSError."""
        file_stats = self._read_file_stats()
        if file_stats == self.file_stats:
            return True
        self.checksum_thread.join()
        if None in file_stats.values() or _compute_checksums(file_stats) != self.checksums:
            return False
        self.file_stats = file_stats
        return True

    def _record_checksums(self) -> None:
        """Sets `checksums`, unless a file is unreadable or has changed since `file_stats`."""
        if sys.platform == "linux":  # niceness is per thread on Linux; engine steps take priority
            os.nice(19)
        with contextlib.suppress(OSError):
            checksums = _compute_checksums(self.file_stats)
            if all(_read_file_stat(path) == stat for path, stat in self.file_stats.items()):
                self.checksums = checksums

    def _read_file_stats(self) -> dict[Path, FileStat | None]:
        paths = _list_weight_files(Path(self.model_directory)) if self.model_directory else []
        if self.adapter_directory:
            paths += [
                Path(self.adapter_directory, ADAPTER_CONFIG_FILE_NAME),
                Path(self.adapter_directory, ADAPTER_WEIGHTS_FILE_NAME),
            ]
        return {path: _read_file_stat(path) for path in paths}


def _list_weight_files(directory: Path) -> list[Path]:
    weights_path = directory / WEIGHTS_FILE_NAME
    index_path = directory / WEIGHTS_INDEX_FILE_NAME
    if weights_path.exists() or not index_path.exists():
        return [weights_path]
    shard_paths = {directory / shard_name for shard_name in read_weight_map(index_path).values()}
    return [index_path, *shard_paths]


def _read_file_stat(path: Path) -> FileStat | None:
    try:
        stat = path.stat()
    except OSError:  # loading the model reports the error
        return None
    return FileStat(
        inode=stat.st_ino,
        size_bytes=stat.st_size,
        mtime_ns=stat.st_mtime_ns,
        ctime_ns=stat.st_ctime_ns,
    )


def _compute_checksums(paths: Iterable[Path]) -> dict[Path, int]:
    checksums = dict.fromkeys(paths, 0)
    for path in checksums:
        with path.open("rb") as file:
            while chunk := file.read(CHECKSUM_CHUNK_BYTES):
                checksums[path] = zlib.crc32(chunk, checksums[path])
    return checksums
