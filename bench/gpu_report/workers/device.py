"""The device and the model that the stages measure."""

from batchscope.backends.device import Device, open_device
from batchscope.diagnostics.step_benchmarks import select_default_model
from batchscope.model.loading.source import ModelSource, find_model
from gpu_report.options import Options


def open_default_device() -> Device:
    """As `serve` does: a GPU that is present but unusable is an error, with its remedy."""
    return open_device(device_type="auto", dtype="auto", backend_name="auto")


def select_model(options: Options, device: Device) -> ModelSource:
    return find_model(options.model or select_default_model(device))
