"""The decoder's ops in three implementations: reference (torch), cpu (Numba) and cuda (Triton)."""

from typing import cast

from batchscope.backends.base import Backend
from batchscope.backends.device import Device
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepLimits


def make_backend(
    name: str,
    device: Device,
    model_config: ModelConfig,
    step_limits: StepLimits,
    formats: ModelFormats | None = None,
) -> Backend:
    """Without `formats`, weights, activations and the KV cache all use the device's dtype."""
    formats = formats or ModelFormats.from_dtype(device.dtype_name)
    # Imported on demand: Numba and Triton each cost time and memory that the other never needs.
    if name == "cpu":
        from batchscope.backends.cpu.backend import CpuBackend

        return CpuBackend(device, model_config, formats, step_limits)
    if name == "cuda":
        from batchscope.backends.cuda.backend import CudaBackend
        from batchscope.backends.cuda.device import CudaDevice

        return CudaBackend(cast(CudaDevice, device), model_config, formats, step_limits)
    from batchscope.backends.reference import ReferenceBackend

    return ReferenceBackend(device, model_config, formats, step_limits)
