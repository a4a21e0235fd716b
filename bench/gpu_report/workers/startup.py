"""The machine's description, and what a first `serve` does before it loads any weights."""

import importlib.metadata
import platform
import time

import torch

from batchscope import __version__
from batchscope.engine.device_loader import open_backend
from batchscope.model_config.workload import StepLimits
from batchscope.settings import Settings
from batchscope.worker.kernel_check import SEQUENCE_LENGTH, validate_kernels
from gpu_report.workers.context import StageContext
from gpu_report.workers.device import open_default_device, select_model


def run(context: StageContext) -> None:
    versions = {
        "batchscope": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for distribution in importlib.metadata.distributions(name="triton"):
        versions.setdefault("triton", distribution.version)
    context.add_data(versions=versions)
    context.add_table(["Software", "Version"], versions.items())

    device = open_default_device()
    source = select_model(context.options, device)
    free_gigabytes = device.get_available_bytes() / 1e9
    context.add_data(device=device.name, device_kind=device.device_type, model=source.display_name)
    if device.device_type != "cuda":
        context.add_text("No GPU is visible. Every figure in this report is the CPU's.")
    context.add_text(f"{device.name}, {free_gigabytes:.1f} GB free. Model: {source.display_name}.")

    start_time = time.monotonic()
    formats = source.model_config.resolve_formats(device.device_type, device.dtype_name)
    step_limits = StepLimits(
        max_tokens=1, max_sequences=1, max_logit_rows=1, max_context_tokens=SEQUENCE_LENGTH
    )
    backend = open_backend(Settings(), device, source.model_config, formats, step_limits)
    validate_kernels(backend)
    context.add_text(
        f"The {backend.name} kernels agree with the reference. Compiling, tuning and comparing "
        f"them took {time.monotonic() - start_time:.0f} s."
    )
