"""The wheel, installed read-only outside the checkout. Dependencies come from the tests' venv."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.fast_demo import FAST_DEMO_LAUNCHER
from support.servers import REPOSITORY_ROOT, ServerProcess, wait_until

# Imports every CPU kernel, and compiles a small one. With an empty cache, compiling all of them
# takes about half a minute.
COMPILE_KERNEL_SCRIPT = """
from batchscope.backends.cpu import backend, rowwise, tasks
from batchscope.model_config.formats import FLOAT_FORMATS

float32 = FLOAT_FORMATS["float32"]
tasks.compile_task(rowwise.gather_rows_kernel, float32, float32)
"""


@pytest.fixture(scope="module")
def venv_directory(tmp_path_factory):
    """A virtual environment with the wheel. Afterwards, asserts that no file was added to it."""
    directory = tmp_path_factory.mktemp("venv")
    venv.create(directory)
    pip = [sys.executable, "-m", "pip", "-q", "--no-cache-dir"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", directory, REPOSITORY_ROOT], check=True)
    [wheel_path] = directory.glob("*.whl")
    subprocess.run(
        [*pip, "--python", directory / "bin/python", "install", "--no-deps", wheel_path], check=True
    )
    # Python ignores the .pth files inside a directory that a .pth file adds, so the editable
    # install of the checkout is not importable.
    [site_packages] = directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    subprocess.run(["chmod", "-R", "a-w", site_packages], check=True)
    installed_paths = set(site_packages.rglob("*"))
    yield directory
    assert set(site_packages.rglob("*")) == installed_paths  # chmod does not stop root
    subprocess.run(["chmod", "-R", "u+w", site_packages], check=True)


@pytest.fixture
def cache_env(tmp_path):
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture
def run_installed(venv_directory, cache_env, tmp_path):
    """A function that runs a program of the wheel's environment, and returns its output."""

    def run_program(program, *arguments):
        return subprocess.check_output(
            [venv_directory / "bin" / program, *arguments],
            cwd=tmp_path,
            text=True,
            env=os.environ | cache_env,
        )

    return run_program


def test_demo_plan_and_sweep_run_from_the_wheel(venv_directory, run_installed, cache_env, tmp_path):
    module_path = run_installed(
        "python", "-c", "import batchscope_loadtest as m; print(m.__file__)"
    )
    assert Path(module_path.strip()).is_relative_to(venv_directory)
    assert json.loads(run_installed("batchscope", "plan", "llama-3.1-8b", "--json"))["rows"]

    _python, *launcher_arguments = FAST_DEMO_LAUNCHER
    launcher = [venv_directory / "bin/python", *launcher_arguments]
    flags = ["--no-browser", "--simulate", "h100-sxm"]
    with ServerProcess(
        "llama-3.1-8b", *flags, command="demo", launcher=launcher, env=cache_env, cwd=tmp_path
    ) as server:
        server.wait_for_log("64 users get(?s:.*)live page")
        assert "Batchscope" in server.get("/").text
        for path in (REPOSITORY_ROOT / "server/batchscope/web").iterdir():
            assert server.get(f"/static/{path.name}").content == path.read_bytes()
        server.post("/demo", {"users": 2})
        wait_until(lambda: server.get_metric("num_requests_running") == 2)
        sweep_flags = ["--users", "2", "--seconds", "0.3", "--out", "sweep"]
        run_installed("batchscope", "sweep", "--url", server.url, *sweep_flags)
    assert (tmp_path / "sweep.html").exists()


def test_real_model_is_served_from_the_wheel(venv_directory, cache_env, tiny, tmp_path):
    launcher = [venv_directory / "bin/batchscope"]
    flags = ["--backend", "reference"]  # this backend compiles no kernels
    with ServerProcess(tiny, *flags, launcher=launcher, env=cache_env, cwd=tmp_path) as server:
        completion = server.get_completion(prompt="a", max_tokens=3, ignore_eos=True)
    assert completion["usage"]["completion_tokens"] == 3


def test_kernel_from_the_wheel_is_cached_in_the_user_cache(run_installed, tmp_path):
    run_installed("python", "-c", COMPILE_KERNEL_SCRIPT)
    assert list(tmp_path.glob("cache/batchscope/kernels/*/*/*.nbc"))
