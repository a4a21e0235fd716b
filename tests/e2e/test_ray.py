"""Runs ray_checks.py in a network namespace that has only loopback.

Outside one, Ray would probe the network for its own address and for cloud metadata.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import REPOSITORY_ROOT, require_executable


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15 yet")
def test_ray_serve_with_two_replicas():
    unshare_command = [require_executable("unshare"), "--net"]
    if os.geteuid() != 0:
        unshare_command.append("--map-root-user")
    has_namespaces = subprocess.run([*unshare_command, "true"]).returncode == 0
    if not has_namespaces and not os.environ.get("CI"):
        pytest.skip("network namespaces are not available")

    checks_path = Path(__file__).with_name("ray_checks.py")
    pytest_command = [sys.executable, "-m", "pytest", "-q", "--tb=short", checks_path]
    enable_loopback_script = f'{require_executable("ip")} link set lo up && exec "$@"'
    result = subprocess.run(
        [*unshare_command, "sh", "-c", enable_loopback_script, "sh", *pytest_command],
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
