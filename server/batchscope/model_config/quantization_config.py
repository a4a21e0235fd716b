"""Parses the section of config.json that describes a pre-quantized checkpoint."""

import re
from typing import Annotated, Literal, NoReturn

from msgspec import Meta, Struct, convert

from batchscope.model_config.families import HfConfig
from batchscope.settings import PositiveInt
from batchscope.utils.errors import SetupError

ORIGINAL_CHECKPOINT_HINT = "Serve the original checkpoint with --weights int8 or --weights int4."
EIGHT_BIT_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
FULL_DIMENSION = 1 << 31  # in a BlockShape: all of the matrix's rows, or all of its columns
BlockShape = tuple[PositiveInt, PositiveInt]


class QuantizationScheme(Struct, frozen=True):
    """How 8-bit weights are stored: weight = (quantized value - zero point) * scale."""

    is_integer: bool  # int8 if true, FP8 if false
    block_shape: BlockShape  # the (rows, columns) that share a scale and a zero point
    is_symmetric: bool = True  # zero points are 0, and need not be stored


class QuantizationConfig(Struct, frozen=True):
    """The quantization schemes of a checkpoint. Lists of ignored modules are not parsed, because
    an ignored module can be recognized by having no scale in the checkpoint."""

    # Keyed by target: a module name, "re:" followed by a regular expression, or a class name.
    schemes: dict[str, QuantizationScheme]

    def find_scheme(self, module_name: str) -> QuantizationScheme | None:
        """As in compressed-tensors, the order of precedence is name, pattern, class."""
        matching_patterns = [
            target
            for target in sorted(self.schemes)
            if target.startswith("re:") and re.match(target.removeprefix("re:"), module_name)
        ]
        class_name = "Embedding" if module_name.endswith("embed_tokens") else "Linear"
        for target in (module_name, *matching_patterns, class_name):
            if target in self.schemes:
                return self.schemes[target]
        return None


class Fp8Config(Struct):
    """The `quantization_config` of the quant_method fp8."""

    weight_block_size: BlockShape | None = None


class WeightQuantizationArgs(Struct):
    """The `weights` of a compressed-tensors config group."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: BlockShape | Annotated[str, Meta(pattern=r"^\d+x\d+$")] | None = None
    actorder: str | bool | None = None


class CompressedTensorsGroup(Struct):
    targets: list[str]
    weights: WeightQuantizationArgs | None = None  # None if only activations are quantized
    format: str | None = None


class SparsityConfig(Struct):
    format: str = "dense"


class TransformConfig(Struct):
    config_groups: HfConfig = {}


class CompressedTensorsConfig(Struct):
    """The `quantization_config` of the quant_method compressed-tensors."""

    config_groups: dict[str, CompressedTensorsGroup] | None = None
    format: str = "dense"
    sparsity_config: SparsityConfig | None = None
    transform_config: TransformConfig | None = None
    quantization_config: HfConfig | None = None  # early versions nest config_groups and format here


def parse_quantization_config(hf_config: HfConfig) -> QuantizationConfig | None:
    """Returns None if `hf_config` has no quantization section. Raises SetupError, naming the
    method, for anything other than 8-bit weights that the loader can dequantize."""
    if hf_config.get("quantization"):
        reject_quantization("in MLX's format (config.json has the key `quantization`)")
    section_key = _get_section_key(hf_config)
    if not hf_config.get(section_key):
        return None
    try:
        section = convert(hf_config[section_key], HfConfig)
        quant_method = _get_quant_method(section, section_key)
        if quant_method == "fp8":
            block_shape = convert(section, Fp8Config).weight_block_size
            scheme = QuantizationScheme(
                is_integer=False, block_shape=block_shape or (FULL_DIMENSION, FULL_DIMENSION)
            )
            return QuantizationConfig({"Linear": scheme, "Embedding": scheme})
        if quant_method != "compressed-tensors":
            reject_quantization(f"with {quant_method}")
        return QuantizationConfig(_parse_compressed_tensors_schemes(section))
    except (ValueError, OverflowError, re.error) as error:
        raise SetupError(
            f"config.json has a bad {section_key}: {error}. Use the model's own."
        ) from None


def detect_checkpoint_format(hf_config: HfConfig) -> str | None:
    """Which of "fp8", "int8" and "int4" is closest to the checkpoint's weights, or None if
    `hf_config` does not say. This includes methods that cannot be loaded, for the cost model."""
    raw_section = hf_config.get("quantization") or hf_config.get(_get_section_key(hf_config)) or {}
    try:
        section = convert(raw_section, HfConfig)
        compressed_config = convert(
            section.get("quantization_config") or section, CompressedTensorsConfig
        )
    except ValueError:
        return None
    quant_method = f"{section.get('quant_method')} {section.get('quant_algo')}".lower()
    num_bits = section.get("bits") or section.get("w_bit")
    config_groups = compressed_config.config_groups or {}
    weight_args = [group.weights for group in config_groups.values() if group.weights]
    if weight_args:
        widest_args = max(weight_args, key=lambda args: args.num_bits)
        num_bits = widest_args.num_bits
        quant_method = "fp8" if widest_args.type.lower() == "float" else ""
    if num_bits == 4 or section.get("load_in_4bit") or "fp4" in quant_method:
        return "int4"
    if "fp8" in quant_method:
        return "fp8"
    if num_bits == 8 or section.get("load_in_8bit"):
        return "int8"
    return None


def reject_quantization(description: str) -> NoReturn:
    """Raise a SetupError in which `description` continues "The checkpoint is quantized"."""
    raise SetupError(
        f"The checkpoint is quantized {description}, which is not supported: only FP8 and int8 "
        f"weights are, from quant_method fp8 or compressed-tensors. {ORIGINAL_CHECKPOINT_HINT}"
    )


def _get_section_key(hf_config: HfConfig) -> str:
    return "quantization_config" if hf_config.get("quantization_config") else "compression_config"


def _get_quant_method(section: HfConfig, section_key: str) -> str:
    quant_method = section.get("quant_method")
    if isinstance(quant_method, str):
        return quant_method.lower()
    # Early configs have no quant_method.
    if section.get("load_in_4bit") or section.get("load_in_8bit"):
        return "bitsandbytes"
    if section_key == "compression_config":
        return "compressed-tensors"
    raise ValueError("it names no quant_method")


def _parse_compressed_tensors_schemes(section: HfConfig) -> dict[str, QuantizationScheme]:
    config = convert(section, CompressedTensorsConfig)
    if config.quantization_config:
        config = convert(section | config.quantization_config, CompressedTensorsConfig)
    if config.sparsity_config and config.sparsity_config.format != "dense":
        reject_quantization(f"with sparse storage ({config.sparsity_config.format})")
    if config.transform_config and config.transform_config.config_groups:
        reject_quantization("after rotations or other transforms (transform_config)")
    schemes: dict[str, QuantizationScheme] = {}
    for group in (config.config_groups or {}).values():
        if group.weights:
            scheme = _parse_scheme(group.weights, group.format or config.format)
            schemes |= dict.fromkeys(group.targets, scheme)
    for target in schemes:
        if target.startswith("re:"):
            re.compile(target.removeprefix("re:"))  # raises re.error for an invalid pattern
    return schemes


def _parse_scheme(weight_args: WeightQuantizationArgs, storage_format: str) -> QuantizationScheme:
    value_type = weight_args.type.lower()
    # A mixed-precision config need not state the format of each group.
    if storage_format not in (*EIGHT_BIT_FORMATS, "mixed-precision"):
        reject_quantization(f"in compressed-tensors' format {storage_format}")
    if weight_args.num_bits != 8 or value_type not in ("int", "float"):
        reject_quantization(f"to {weight_args.num_bits}-bit {value_type} weights")
    # With the actorder "weight" or "static", the columns are saved in their original order.
    if str(weight_args.actorder).lower() in ("group", "dynamic", "true"):
        reject_quantization(f"with groups in activation order (actorder {weight_args.actorder})")

    strategy = _get_strategy(weight_args)
    block_structure: tuple[int, ...] | None
    if isinstance(weight_args.block_structure, str):
        block_structure = tuple(map(int, weight_args.block_structure.split("x")))
    else:
        block_structure = weight_args.block_structure
    block_shape_by_strategy = {
        "tensor": (FULL_DIMENSION, FULL_DIMENSION),
        "channel": (1, FULL_DIMENSION),
        "group": (1, weight_args.group_size),
        "block": block_structure,
    }
    if strategy not in block_shape_by_strategy:
        reject_quantization(f"with the strategy {strategy}")
    try:
        block_shape = convert(block_shape_by_strategy[strategy], BlockShape)
    except ValueError:
        raise ValueError(f"the strategy {strategy} lacks a size above 0") from None
    return QuantizationScheme(
        is_integer=value_type == "int", block_shape=block_shape, is_symmetric=weight_args.symmetric
    )


def _get_strategy(weight_args: WeightQuantizationArgs) -> str:
    """The explicit `strategy`, or else the one that `group_size` implies."""
    if weight_args.strategy:
        return weight_args.strategy.lower()
    if weight_args.group_size is None:
        return "tensor"
    return "channel" if weight_args.group_size == -1 else "group"
