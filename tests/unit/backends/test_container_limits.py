"""The memory and CPU limits of a container are read from its cgroup files."""

import pytest

from batchscope.backends.device import count_usable_cores, get_container_available_bytes

CGROUP_FILES = {
    "v2": {"memory.max": "1000", "memory.stat": "anon 300\nfile 600\n", "cpu.max": "50000 100000"},
    "v1": {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.stat": "total_cache 600\ntotal_rss 300\n",
        "cpu/cpu.cfs_quota_us": "100000",
        "cpu/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("cgroup_version", CGROUP_FILES)
def test_container_limits_are_respected(tmp_path, cgroup_version):
    assert get_container_available_bytes(tmp_path) > 2**60
    for relative_path, content in CGROUP_FILES[cgroup_version].items():
        (tmp_path / relative_path).parent.mkdir(exist_ok=True)
        (tmp_path / relative_path).write_text(content)
    assert get_container_available_bytes(tmp_path) == 700
    assert count_usable_cores(tmp_path) == 1
