"""Maps between the tensor names and layouts that checkpoints use for the same weights."""

import re
from collections.abc import Container
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from batchscope.model.loading.checkpoint import WeightReader

# The vision tower, and the multi-token prediction (MTP) layers.
SKIPPED_TENSOR_PATTERN = re.compile(r"(base_model\.model\.)?(model\.)?(visual|mtp)\.")
# One tensor for all of a layer's experts, or for their scales.
FUSED_EXPERTS_PATTERN = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale|_scale_inv)?")
EXPERT_GATE_OR_UP_PATTERN = re.compile(r"(.*\.experts\.\d+)\.(gate|up)_proj\.weight")


def to_multimodal_name(name: str) -> str:
    """The name that a multimodal checkpoint has for the text-only tensor or module `name`."""
    return re.sub(r"^model\.", "model.language_model.", name)


def get_expert_tensor_name(fused_match: re.Match[str], expert_index: int) -> str:
    """The name of one expert's slice of a tensor that matched FUSED_EXPERTS_PATTERN."""
    experts_prefix, projection_name, scale_suffix = fused_match.groups(default="")
    return f"{experts_prefix}.{expert_index}.{projection_name}.weight{scale_suffix}"


class NameMappedWeights:
    """A WeightReader that accepts the tensor names of a text-only model with separate experts,
    whichever layout the checkpoint has."""

    def __init__(self, base: "WeightReader", checkpoint_names: Container[str]) -> None:
        self.base = base
        self.checkpoint_names = checkpoint_names
        embedding_name = to_multimodal_name("model.embed_tokens.weight")
        self.is_multimodal = (
            embedding_name in checkpoint_names or f"{embedding_name}_packed" in checkpoint_names
        )

    def get_tensor(self, name: str, *size: int) -> Tensor:
        if self.is_multimodal:
            name = to_multimodal_name(name)
        if expert_match := EXPERT_GATE_OR_UP_PATTERN.fullmatch(name):
            expert_prefix, projection_name = expert_match.groups()
            gate_up_name = f"{expert_prefix}.gate_up_proj.weight"
            if gate_up_name in self.checkpoint_names:
                out_features, in_features = size
                gate_up_weight = self.base.get_tensor(gate_up_name, 2 * out_features, in_features)
                gate_weight, up_weight = gate_up_weight.chunk(2)
                return up_weight if projection_name == "up" else gate_weight
        return self.base.get_tensor(name, *size)

    def finish_loading(self) -> None:
        self.base.finish_loading()
