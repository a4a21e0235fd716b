"""Stores Triton's compiled kernels in Batchscope's cache directory, with checksums."""

import contextlib
import shutil
from pathlib import Path

from triton.runtime.cache import FileCacheManager

from batchscope.utils import cache

CHECKSUM_DIRECTORY = "triton/checksums"


class CheckedCache(FileCacheManager):
    """Treats a corrupt or missing file as a cache miss."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        if override or dump:  # Triton's debugging features use its own directories
            super().__init__(key, override, dump)
        else:
            self.cache_dir = str(cache.get_cache_directory(f"triton/{key}"))
            self.lock_path = self.cache_dir

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        shutil.rmtree(Path(self.cache_dir, filename), ignore_errors=True)
        path = super().put(data, filename, binary)
        cache.write_entry(CHECKSUM_DIRECTORY, path, cache.compute_checksum(Path(path).read_bytes()))
        return path

    def has_file(self, filename: str) -> bool:
        path = Path(self.cache_dir, filename)
        with contextlib.suppress(OSError):
            if path.is_file():
                checksum = cache.read_entry(CHECKSUM_DIRECTORY, str(path), str)
                return bool(checksum) and checksum == cache.compute_checksum(path.read_bytes())
        return False

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns all the files of one kernel, or None. The base class would omit missing ones."""
        names = cache.read_entry(CHECKSUM_DIRECTORY, self._get_group_key(filename), list[str])
        if names and all(map(self.has_file, names)):
            return {name: str(Path(self.cache_dir, name)) for name in names}
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        cache.write_entry(CHECKSUM_DIRECTORY, self._get_group_key(filename), list(group))

    def _get_group_key(self, filename: str) -> str:
        return str(Path(self.cache_dir, f"{filename} group"))
