"""Checks, before anything is downloaded, whether there is a GPU and whether it is usable."""

import contextlib
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import torch

from batchscope.utils.errors import SetupError

log = logging.getLogger(__name__)

MIN_DRIVER_VERSION = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
MIN_TRITON_CAPABILITY = 70
OLDER_TORCH_HINT = "install torch 2.14's build for CUDA 12.6 (see pytorch.org)"
DEVICE_FILE = Path("/dev/nvidiactl")
PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR_ID = "0x10de"
DISPLAY_CLASS_PREFIX = "0x03"


def detect_gpu(required: bool, needs_triton: bool) -> bool:
    """Returns whether a GPU is visible to this process.

    Raises SetupError if a GPU is present but unusable, or if none is visible and `required`."""
    with warnings.catch_warnings(record=True) as torch_warnings:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
        if is_available:
            problem = _diagnose_visible_gpu(needs_triton)
        else:
            problem = _diagnose_missing_gpu(torch_warnings)
    if problem:
        raise SetupError(f"{problem} To run on the CPU instead, give --device cpu.")
    if required and not is_available:
        raise SetupError(
            "No CUDA GPU is visible here. Check NVIDIA's driver and CUDA_VISIBLE_DEVICES, give a "
            "container `--gpus all`, or use --device cpu."
        )
    if not is_available and not _is_hidden_by_environment() and _has_nvidia_pci_device():
        log.warning(
            "Running on the CPU: this machine has an NVIDIA GPU, but no driver offers it. "
            "Install NVIDIA's driver, or give the container `--gpus all`."
        )
    return is_available


def _diagnose_missing_gpu(torch_warnings: list[warnings.WarningMessage]) -> str | None:
    """Returns why torch sees no GPU although the driver has one, or None if there is no GPU."""
    if _is_hidden_by_environment():
        return None
    output = ""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        output = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()
    match = re.match(r"(.+), (\d+)\.", output)
    if not match:
        if not DEVICE_FILE.exists() or output.startswith("No devices"):
            return None
        cause = output.partition("\n")[0] or "nvidia-smi gives no answer"
        return f"NVIDIA's driver is loaded but does not work ({cause}). Reboot, or reinstall it."
    name = match[1]
    driver_version = int(match[2])
    if not torch.version.cuda:
        return f"There is a GPU ({name}), but this torch has no CUDA. Install a CUDA build of it."
    cuda_major_version = int(torch.version.cuda.split(".")[0])
    required_version = MIN_DRIVER_VERSION.get(cuda_major_version, 0)
    if driver_version < required_version:
        alternative = f", or {OLDER_TORCH_HINT}" if driver_version >= MIN_DRIVER_VERSION[12] else ""
        return (
            f"The driver of the {name} is version {driver_version}, and this torch needs "
            f"{required_version} or later. Update the driver{alternative}."
        )
    cause = _get_first_line(torch_warnings[0].message) if torch_warnings else "it gives no reason"
    return f"torch cannot open the {name} ({cause}). Check CUDA_VISIBLE_DEVICES and the driver."


def _diagnose_visible_gpu(needs_triton: bool) -> str | None:
    """Returns why the GPU that torch sees is unusable, or None if it is usable."""
    try:
        name = torch.cuda.get_device_name()
        major, minor = torch.cuda.get_device_capability()
        capability = 10 * major + minor
        if problem := _diagnose_architecture(name, capability):
            return problem
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        return f"The GPU cannot run ({_get_first_line(error)}). See in nvidia-smi what is using it."
    if not needs_triton:
        return None
    if capability < MIN_TRITON_CAPABILITY:
        return f"The {name} is too old for Triton's kernels. Use --backend reference."
    return _diagnose_triton()


def _diagnose_architecture(name: str, capability: int) -> str | None:
    """Returns a message if this torch build has no code for `capability`. Machine code ("sm") runs
    on later GPUs of the same major version, and PTX ("compute") on any later GPU."""
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    older_targets = [
        (kind, int(version)) for kind, version in targets if int(version) <= capability
    ]
    is_supported = any(
        kind == "compute" or version // 10 == capability // 10 for kind, version in older_targets
    )
    if not targets or is_supported:
        return None
    remedy = "install a newer torch, built for CUDA 13" if older_targets else OLDER_TORCH_HINT
    return f"This torch has no code for the {name} (sm_{capability}): {remedy}."


def _diagnose_triton() -> str | None:
    """Returns what Triton lacks on this machine, or None."""
    if not importlib.util.find_spec("triton"):
        return "The GPU's kernels need Triton. Run `pip install triton`."
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"Triton needs a C compiler, and finds no {' or '.join(compilers)}. "
            "Install one (`apt install gcc libc6-dev`), or name it in CC."
        )
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        package = "python{}.{}-dev".format(*sys.version_info)
        return f"Triton needs Python's headers (Python.h). Install them (`apt install {package}`)."
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds and loads its launcher
    except Exception as error:
        return (
            f"Triton cannot build its launcher ({_get_first_line(error)}). Check the C library's "
            "headers (`apt install libc6-dev`), and that `ldconfig -p` lists libcuda.so.1."
        )
    return None


def _is_hidden_by_environment() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def _has_nvidia_pci_device() -> bool:
    with contextlib.suppress(OSError):
        return any(
            (pci_device / "vendor").read_text().startswith(NVIDIA_VENDOR_ID)
            and (pci_device / "class").read_text().startswith(DISPLAY_CLASS_PREFIX)
            for pci_device in PCI_DEVICES_DIRECTORY.iterdir()
        )
    return False


def _get_first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0][:200]
