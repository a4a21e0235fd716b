"""The output of `make` while it installs, in a temporary directory with a fake pip."""

import os
import shutil
import subprocess

import pytest

from support.servers import REPOSITORY_ROOT, require_executable

FAKE_PIP_SCRIPT = (
    'echo "$@"; for n in $(seq 340); do echo "Collecting package-$n"; done; exit $PIP_STATUS'
)


@pytest.fixture
def run_make(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    scripts = {"python": FAKE_PIP_SCRIPT, "batchscope": "echo table", "pytest": "true"}
    for name, script in scripts.items():
        path = tmp_path / ".venv/bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def run_target(target, pip_status=0):
        env = {"PATH": os.environ["PATH"], "PIP_STATUS": str(pip_status)}
        command = [require_executable("make"), target]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run_target


def test_pip_is_logged_and_not_shown(run_make, tmp_path):
    first_output = run_make("demo").stdout.splitlines()
    second_output = run_make("demo").stdout.splitlines()
    assert "Installing" in first_output[0]
    assert first_output[1:] == second_output
    assert second_output[-1] == "table"
    assert run_make("test").returncode == 0
    log = (tmp_path / ".venv/pip.log").read_text().splitlines()
    assert log[0].endswith("-e .[dev]") and len(log) == 341


def test_a_failed_install_shows_the_end_of_the_log_and_is_retried(run_make):
    failed = run_make("demo", pip_status=1)
    assert failed.returncode and "table" not in failed.stdout
    assert "package-340" in failed.stderr and len(failed.stderr.splitlines()) < 25
    assert "Installing" in run_make("demo").stdout
