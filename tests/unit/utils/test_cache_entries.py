"""A corrupt entry in the cache directory is a miss, and never an error or a wrong value."""

import os
import tempfile
from pathlib import Path

import pytest

from batchscope.utils import cache
from support.file_corruption import FILE_CORRUPTIONS, replace_with_directory
from support.servers import REPOSITORY_ROOT


def change_value(path):
    path.write_text(path.read_text().replace("1.5", "9.5"))


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "corrupt_file", [*FILE_CORRUPTIONS.values(), change_value, replace_with_fifo]
)
def test_a_corrupt_entry_is_a_miss(tmp_path, monkeypatch, corrupt_file):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    cache.write_entry("kind", "key", [1.5])
    assert cache.read_entry("kind", "key", list[float]) == [1.5]
    assert cache.read_entry("kind", "key", str) is None
    assert cache.read_entry("kind", "other", list[float]) is None
    corrupt_file(next((tmp_path / "batchscope").rglob("*.json")))
    assert cache.read_entry("kind", "key", list[float]) is None
    cache.write_entry("kind", "key", [2.5])
    expected = None if corrupt_file is replace_with_directory else [2.5]
    assert cache.read_entry("kind", "key", list[float]) == expected


def test_the_tests_do_not_use_the_users_cache_directory():
    assert cache.get_cache_directory("kernels").is_relative_to(REPOSITORY_ROOT)
    assert Path(os.environ["TRITON_CACHE_DIR"]).is_relative_to(REPOSITORY_ROOT)
