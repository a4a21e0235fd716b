"""Loads test checkpoints and LoRA adapters, and compares their logits with transformers."""

import peft
import torch

from batchscope.backends.device import Device
from batchscope.engine.device_loader import DeviceModelLoader
from batchscope.engine.factory import load_model
from batchscope.model.loading.source import find_model, find_model_config
from batchscope.protocol import LoadModelRequest
from batchscope.settings import Settings
from support.checkpoints import compute_model_logits, make_model
from support.engines import compute_all_logits, make_decoder, make_random_token_ids

TOKEN_IDS = make_random_token_ids(150)


def assert_logits_match(directory, expected, backend_name, **decoder_options):
    """The checkpoint in `directory` must give the `expected` float32 logits for TOKEN_IDS."""
    decoder = make_decoder(directory, backend_name, **decoder_options)
    torch.testing.assert_close(compute_all_logits(decoder, TOKEN_IDS), expected, atol=1e-4, rtol=0)


def make_quantized_decoder(
    model,
    weight_format="auto",
    kv_format="auto",
    backend_name="cpu",
    dtype="float32",
    **decoder_options,
):
    """`weight_format`, `kv_format` and `dtype` are values of --weights, --kv-format and --dtype."""
    formats = find_model_config(str(model)).resolve_formats("cpu", dtype, weight_format, kv_format)
    torch_dtype = getattr(torch, dtype)
    return make_decoder(model, backend_name, torch_dtype, formats=formats, **decoder_options)


def load_cpu_model(directory):
    load_request = LoadModelRequest(find_model(str(directory)))
    loader = DeviceModelLoader(Settings(), Device(torch.float32), load_request)
    return load_model(Settings(), loader)


def save_adapter(directory, **lora_options):
    """Save a random LoRA adapter for `make_model()`. Returns peft's logits for TOKEN_IDS."""
    default_options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
    lora_config = peft.LoraConfig(**default_options | lora_options)
    model = peft.get_peft_model(make_model(), lora_config).eval()
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(mean=0, std=0.1)
    model.save_pretrained(directory)
    return compute_model_logits(model, TOKEN_IDS)
