"""Parses the rotary position embedding (RoPE) parameters in config.json."""

import math

import msgspec

from batchscope.model_config.families import HfConfig
from batchscope.utils.errors import SetupError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The equivalent of `rope_parameters` in transformers."""

    rope_type: str
    theta: float = msgspec.field(name="rope_theta")
    partial_rotary_factor: float
    original_max_position_embeddings: float  # the context length before any scaling
    factor: float
    # False for the model families whose code in transformers ignores partial_rotary_factor.
    supports_partial_rotary: bool = msgspec.field(name="may_be_partial", default=False)
    # Only for rope_type "llama3":
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    # Only for rope_type "yarn":
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def get_rotary_dim(self, head_dim: int) -> int:
        """The number of leading dimensions of each head that RoPE rotates."""
        return int(head_dim * self.partial_rotary_factor)

    @property
    def unsupported_reason(self) -> str | None:
        is_factor_supported = self.partial_rotary_factor == 1 or self.supports_partial_rotary
        if self.rope_type in ROPE_TYPES and is_factor_supported:
            return None
        return (
            f"RoPE of type {self.rope_type!r} with partial_rotary_factor "
            f"{self.partial_rotary_factor} is not supported. Use a model whose RoPE covers whole "
            f"heads and is one of: {', '.join(ROPE_TYPES)}."
        )


def parse_rope_config(hf_config: HfConfig, supports_partial_rotary: bool = False) -> RopeConfig:
    """Accepts both `rope_parameters` and the older `rope_scaling` with a top-level `rope_theta`."""
    max_position_embeddings = hf_config["max_position_embeddings"]
    defaults = {
        "rope_theta": hf_config.get("rope_theta", 10000.0),
        "partial_rotary_factor": hf_config.get("partial_rotary_factor") or 1.0,
        ORIGINAL_CONTEXT_KEY: max_position_embeddings,
    }
    overrides = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    parameters = defaults | overrides
    if hf_config.get(ORIGINAL_CONTEXT_KEY):
        parameters[ORIGINAL_CONTEXT_KEY] = hf_config[ORIGINAL_CONTEXT_KEY]
    parameters["may_be_partial"] = supports_partial_rotary
    parameters.setdefault("rope_type", parameters.get("type", "default"))
    _validate_rope_parameters(parameters)
    if not parameters.get("factor"):
        parameters["factor"] = max_position_embeddings / parameters[ORIGINAL_CONTEXT_KEY]
    return msgspec.convert(parameters, RopeConfig)


def _validate_rope_parameters(parameters: HfConfig) -> None:
    if any(isinstance(value, dict) for value in parameters.values()):
        raise SetupError("RoPE that differs by type of layer is not supported. Use another model.")
    positive_keys = ["rope_theta", ORIGINAL_CONTEXT_KEY]
    if parameters.get("factor") is not None:
        positive_keys.append("factor")
    if parameters["rope_type"] == "llama3":
        positive_keys += ["low_freq_factor", "high_freq_factor"]
    for key in positive_keys:
        value = parameters[key]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"RoPE's {key} must be a number above 0")
