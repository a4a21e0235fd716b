"""Builds the `quantization_config` of a compressed-tensors checkpoint."""

# Quantization arguments, to be combined with `|`. The default is symmetric int8.
FP8 = {"type": "float"}
ASYMMETRIC = {"symmetric": False}
PER_CHANNEL = {"strategy": "channel"}
PER_GROUP = {"strategy": "group", "group_size": 4}
PER_BLOCK = {"strategy": "block", "block_structure": [16, 32]}  # divides no test matrix evenly
STATIC_PER_TENSOR = {"strategy": "tensor"}
DYNAMIC_PER_TOKEN = {"strategy": "token", "dynamic": True}


def make_config_group(weights, input_activations=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": input_activations}


def make_quantization_config(storage_format, *config_groups, ignore=("lm_head",), **extra_keys):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {f"group_{index}": group for index, group in enumerate(config_groups)},
        "format": storage_format,
        "ignore": list(ignore),
        **extra_keys,
    }
