"""Merges a PEFT LoRA adapter into the weights as they are read."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from batchscope.model.loading.checkpoint import SafetensorsCheckpoint, WeightReader
from batchscope.model.loading.layouts import to_multimodal_name
from batchscope.model.loading.source import (
    ADAPTER_CONFIG_FILE_NAME,
    ADAPTER_WEIGHTS_FILE_NAME,
    read_json,
)
from batchscope.utils.errors import SetupError

# Keys of adapter_config.json that this module handles, or that affect only training. Any other key
# must be unset.
SUPPORTED_ADAPTER_KEYS = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying",
    "eva_config", "exclude_modules", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_type",
    "peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "target_modules",
    "task_type", "use_rslora",
}  # fmt: skip
# Other initialization methods (PiSSA, OLoRA, LoftQ, ...) alter the base weights before training.
SUPPORTED_INIT_METHODS = (True, False, "gaussian", "eva", "orthogonal")


class LoraScalingConfig(msgspec.Struct):
    """The keys of adapter_config.json that determine a module's rank and scale. `rank_pattern`
    and `alpha_pattern` override `r` and `lora_alpha` for the modules that their keys match."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None


class LoraMergedWeights:
    """A WeightReader that returns `weight + scale * lora_B @ lora_A`, in float32, for each matrix
    that the adapter targets."""

    def __init__(self, base: WeightReader, adapter_directory: Path) -> None:
        self.base = base
        config_path = adapter_directory / ADAPTER_CONFIG_FILE_NAME
        adapter_config = read_json(config_path)
        _validate_adapter_config(adapter_config)
        try:
            self.scaling = msgspec.convert(adapter_config, LoraScalingConfig)
        except msgspec.ValidationError as error:
            raise SetupError(f"{config_path} has a bad value: {error}.") from None
        self.adapter = SafetensorsCheckpoint(adapter_directory, ADAPTER_WEIGHTS_FILE_NAME)

    def get_tensor(self, name: str, *size: int) -> Tensor:
        weight = self.base.get_tensor(name, *size)
        module_name = name.removesuffix(".weight")
        multimodal_name = to_multimodal_name(module_name)
        if f"base_model.model.{multimodal_name}.lora_A.weight" in self.adapter.weight_map:
            module_name = multimodal_name
        prefix = f"base_model.model.{module_name}"
        if f"{prefix}.lora_A.weight" not in self.adapter.weight_map:
            return weight
        scaling = self.scaling
        rank = _get_module_value(module_name, scaling.rank_pattern, default=scaling.r)
        alpha = _get_module_value(module_name, scaling.alpha_pattern, default=scaling.lora_alpha)
        out_features = size[0]
        in_features = size[1]
        lora_a = self.adapter.get_tensor(f"{prefix}.lora_A.weight", rank, in_features).float()
        lora_b = self.adapter.get_tensor(f"{prefix}.lora_B.weight", out_features, rank).float()
        scale = alpha / (math.sqrt(rank) if scaling.use_rslora else rank)
        return weight.float().addmm(lora_b, lora_a, alpha=scale)

    def finish_loading(self) -> None:
        self.base.finish_loading()
        self.adapter.finish_loading()


def _validate_adapter_config(adapter_config: dict[str, Any]) -> None:
    """Raises SetupError if `adapter_config` sets an option that merging does not support."""
    unsupported_keys = {
        key for key, value in adapter_config.items() if value and key not in SUPPORTED_ADAPTER_KEYS
    }
    for key, supported_values in (
        ("peft_type", ("LORA",)),
        ("bias", ("none",)),
        ("init_lora_weights", SUPPORTED_INIT_METHODS),
    ):
        if key in adapter_config and adapter_config[key] not in supported_values:
            unsupported_keys.add(key)
    if unsupported_keys:
        key = min(unsupported_keys)
        raise SetupError(
            f"The adapter sets {key} to {adapter_config[key]!r}, which cannot be merged here. "
            "Merge it with peft and serve the result."
        )


def _get_module_value[Number: (int, float)](
    module_name: str, values_by_pattern: dict[str, Number] | None, default: Number
) -> Number:
    """The value of the first pattern that matches the end of `module_name`, or `default`."""
    for pattern, value in (values_by_pattern or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module_name):
            return value
    return default
