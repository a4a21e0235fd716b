"""A GPU that is present but unusable gives a clear error, never a silent fallback to the CPU."""

import os
import subprocess
import sys
import sysconfig
from unittest import mock

import pytest
import torch
from triton.runtime import driver

from batchscope.backends.cuda import preflight
from batchscope.backends.device import open_device
from batchscope.utils.errors import SetupError
from support.fake_cuda import patch_cuda
from support.gpus import GPU_PROPERTIES
from support.servers import run_cli

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the tests fake unusable GPUs")


@pytest.fixture
def fake_nvidia_smi(tmp_path, monkeypatch):
    """A function that puts a fake `nvidia-smi` with the given output on PATH."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install_script(output):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install_script


@pytest.mark.parametrize(
    ("smi_output", "cuda_version", "message"),
    [
        (
            "Tesla T4, 550.54.15",
            "13.0",
            "version 550, .* needs 580 .* Update the driver, or .*12.6",
        ),
        ("Tesla T4, 470.1", "12.6", "needs 525 or later. Update the driver\\. "),
        ("NVIDIA L4, 580.65.06", None, "GPU \\(NVIDIA L4\\), but this torch has no CUDA"),
        ("NVIDIA L4, 580.65.06", "13.0", "torch cannot open the NVIDIA L4"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", "mismatch.*Reboot"),
    ],
)
def test_a_gpu_that_torch_does_not_detect_is_diagnosed(
    fake_nvidia_smi, monkeypatch, tmp_path, smi_output, cuda_version, message
):
    fake_nvidia_smi(smi_output)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(preflight, "DEVICE_FILE", tmp_path)
    with pytest.raises(SetupError, match=f"{message}.*--device cpu"):
        open_device("auto", "auto")
    assert open_device("cpu", "auto").device_type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert open_device("auto", "auto").device_type == "cpu"


def test_a_gpu_without_a_driver_logs_a_warning(fake_nvidia_smi, monkeypatch, tmp_path, caplog):
    fake_nvidia_smi(
        "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."
    )
    monkeypatch.setattr(preflight, "PCI_DEVICES_DIRECTORY", tmp_path / "pci")
    assert open_device("auto", "auto").device_type == "cpu"
    assert not caplog.text
    pci_device = tmp_path / "pci/0000:01:00.0"
    pci_device.mkdir(parents=True)
    (pci_device / "vendor").write_text("0x10de\n")
    (pci_device / "class").write_text("0x030200\n")
    assert open_device("auto", "auto").device_type == "cpu"
    assert "Running on the CPU" in caplog.text
    with pytest.raises(SetupError, match="No CUDA GPU is visible"):
        open_device("cuda", "auto")


@pytest.mark.parametrize(
    ("capability", "message"),
    [(70, "no code .*sm_70.*CUDA 12.6"), (130, "sm_130.*newer torch"), (75, None), (89, None)],
)
def test_an_architecture_that_torch_was_not_built_for_is_rejected(capability, message):
    with patch_cuda(GPU_PROPERTIES["T4"]._replace(compute_capability=capability)):
        if message:
            with pytest.raises(SetupError, match=message):
                open_device("auto", "auto")
        else:
            assert open_device("auto", "auto").dtype == torch.float16


@pytest.mark.parametrize("missing", ["compiler", "headers", "libcuda"])
def test_a_missing_triton_dependency_is_named(monkeypatch, tmp_path, missing):
    remedies = {"compiler": "apt install gcc", "headers": "python3.\\d+-dev", "libcuda": "ldconfig"}
    with patch_cuda(GPU_PROPERTIES["H100"]):
        assert open_device("auto", "auto", backend_name="auto").device_type == "cuda"
        if missing == "compiler":
            monkeypatch.delenv("CC", raising=False)
            monkeypatch.setenv("PATH", str(tmp_path))
        elif missing == "headers":
            monkeypatch.setattr(sysconfig, "get_path", lambda *name: str(tmp_path))
        else:
            driver.active.get_current_target = mock.Mock(side_effect=AssertionError("no libcuda"))
        with pytest.raises(SetupError, match=remedies[missing]):
            open_device("auto", "auto", backend_name="auto")
        assert open_device("auto", "auto", backend_name="reference").device_type == "cuda"


@pytest.mark.parametrize("command", ["serve", "check"])
def test_the_error_is_reported_before_any_download(fake_nvidia_smi, tmp_path, command):
    fake_nvidia_smi("Tesla T4, 470.1")
    environment = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "BATCHSCOPE_PORT": "0"}
    result = run_cli(command, "owner/model", env=environment)
    assert result.returncode == 1
    assert "Tesla T4" in result.stderr
    assert len(result.stderr.splitlines()) == 1


CORRUPT_CACHE_SCRIPT = """
import pathlib
import sys

import triton
from triton.backends.compiler import GPUTarget

from batchscope.backends.cuda.rowwise import silu_and_mul_kernel

constants = {"INTERMEDIATE_SIZE": 8, "BLOCK_SIZE": 8}
signature = {"gate_up_ptr": "*fp16", "out_ptr": "*fp16"} | dict.fromkeys(constants, "constexpr")
source = triton.compiler.ASTSource(silu_and_mul_kernel, signature, constants)

def compile_cubin():
    return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]

expected = compile_cubin()
cache_directory = pathlib.Path(sys.argv[1])
[cubin_file] = cache_directory.rglob("silu_and_mul_kernel.cubin")
[metadata_file] = cache_directory.rglob("silu_and_mul_kernel.json")
modification_time = cubin_file.stat().st_mtime_ns
assert compile_cubin() == expected
assert cubin_file.stat().st_mtime_ns == modification_time, "the kernel was not cached"

def replace_cubin_with_directory():
    cubin_file.unlink()
    cubin_file.mkdir()

for corrupt_cache in (
    lambda: cubin_file.write_bytes(expected[:100]),
    lambda: metadata_file.write_text(""),
    cubin_file.unlink,
    replace_cubin_with_directory,
):
    corrupt_cache()
    assert compile_cubin() == expected
"""


def test_triton_uses_the_cache_directory_and_a_corrupt_entry_is_a_miss(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    command = [sys.executable, "-c", CORRUPT_CACHE_SCRIPT, tmp_path / "batchscope"]
    subprocess.run(command, env=environment, check=True)
