"""Nothing in the cache of compiled kernels prevents a start, or changes a result."""

import resource
import shutil
import tempfile

import numba
import pytest

from batchscope.backends.cpu.kernel_cache import enable_kernel_cache
from batchscope.utils import cache
from support.file_corruption import FILE_CORRUPTIONS


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache directory. The temporary directory, which is the fallback, is empty too."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return tmp_path / "batchscope"


def multiply_by_three(x):
    return 3 * x


def run_kernel(x=5):
    """Run a newly jitted kernel on `x`, check its result, and return "hit" or "miss"."""
    kernel = enable_kernel_cache(numba.njit(multiply_by_three))
    assert kernel(x) == 3 * x
    return "hit" if kernel.stats.cache_hits else "miss"


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
def test_a_corrupt_kernel_is_recompiled_once(cache_directory, corruption, suffix):
    assert run_kernel() == "miss"
    assert run_kernel() == "hit"
    FILE_CORRUPTIONS[corruption](next(cache_directory.rglob(f"*.{suffix}")))
    assert run_kernel() == "miss"
    if (corruption, suffix) == ("directory", "nbc"):  # detected only when the kernel is saved
        assert run_kernel() == "miss"
    assert run_kernel() == "hit"


def test_code_for_another_signature_is_not_run(cache_directory):
    assert run_kernel(5) == "miss"
    assert run_kernel(0.5) == "miss"
    integer_code_path, float_code_path = sorted(cache_directory.rglob("*.nbc"))
    shutil.copy(integer_code_path, float_code_path)
    assert run_kernel(0.5) == "miss"
    assert run_kernel(0.5) == "hit"


@pytest.mark.parametrize("max_file_bytes", [0, 5000])
def test_a_full_disk_only_costs_a_compilation(cache_directory, max_file_bytes):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    try:
        cache.write_entry("kind", "key", "x" * 6000)
        cache_lookups = [run_kernel(), run_kernel()]
        entry = cache.read_entry("kind", "key", str)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert cache_lookups == ["miss", "miss"]
    assert entry is None


@pytest.mark.parametrize("relative_path", [".", "kernels"])
def test_a_file_at_the_cache_path_causes_a_fallback_to_a_private_directory(
    cache_directory, relative_path
):
    blocking_file = cache_directory / relative_path
    blocking_file.parent.mkdir(exist_ok=True)
    blocking_file.write_text("user data")
    assert run_kernel() == "miss"
    assert run_kernel() == "hit"
    assert blocking_file.read_text() == "user data"
    fallback_directory = cache.get_cache_directory("kernels")
    assert fallback_directory.is_relative_to(tempfile.gettempdir())
    assert list(fallback_directory.rglob("*.nbc"))
    fallback_directory.parent.chmod(0o777)  # any user could now write code there
    assert not cache.get_cache_directory("kernels").is_relative_to(fallback_directory.parent)
