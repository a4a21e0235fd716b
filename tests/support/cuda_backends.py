"""Helpers for the tests of the cuda backend's kernels."""

import torch

from batchscope.backends import make_backend
from batchscope.model_config.parsing import parse_model_config
from batchscope.model_config.workload import StepLimits
from support.checkpoints import BASE_CONFIG
from support.engines import make_device

HAS_GPU = torch.cuda.is_available()
HAS_BFLOAT16 = not HAS_GPU or torch.cuda.is_bf16_supported(including_emulation=False)
DTYPES = [torch.float32, torch.float16]
if HAS_BFLOAT16:
    DTYPES.append(torch.bfloat16)
HALF_DTYPE = DTYPES[-1]  # the default 16-bit dtype on this device
ONE_KV_HEAD = {"num_key_value_heads": 1}


def make_cuda_backend(
    dtype=torch.float32,
    weights="auto",
    kv_format="auto",
    step_limits=None,
    gpu_overrides=None,
    **config,
):
    """`gpu_overrides` replaces fields of `GpuProperties`, and `config` entries of config.json."""
    model_config = parse_model_config(BASE_CONFIG | {"model_type": "llama"} | config)
    device = make_device("cuda", dtype)
    device.gpu = device.gpu._replace(**gpu_overrides or {})
    formats = model_config.resolve_formats("cuda", device.dtype_name, weights, kv_format)
    step_limits = step_limits or make_step_limits(max_tokens=320, max_sequences=4)
    return make_backend("cuda", device, model_config, step_limits, formats)


def make_step_limits(max_tokens, max_sequences, max_context_tokens=320):
    return StepLimits(
        max_tokens=max_tokens,
        max_sequences=max_sequences,
        max_logit_rows=max_sequences,
        max_context_tokens=max_context_tokens,
    )


def make_reference_backend(backend):
    return make_backend(
        "reference", backend.device, backend.model_config, backend.step_limits, backend.formats
    )


def make_random_tensor(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))
