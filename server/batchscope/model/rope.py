"""Rotary position embeddings (RoPE): the cos/sin table, with linear, Llama 3 or YaRN scaling."""

import math

import torch
from torch import Tensor

from batchscope.model_config.rope import RopeConfig
from batchscope.utils.errors import SetupError


def build_rope_table(
    rope: RopeConfig | None, head_dim: int, position_count: int, device: str
) -> Tensor:
    """Returns [position_count, head_dim]. Each row has the cosines, then the sines. The angle is 0
    for pairs of dimensions that RoPE does not rotate, which is all of them if `rope` is None."""
    table = torch.zeros(position_count, 2, head_dim // 2, device=device)
    table[:, 0] = 1
    if rope:
        inv_freq, attention_factor = _compute_rope_parameters(rope, rope.get_rotary_dim(head_dim))
        angles = torch.arange(position_count).float()[:, None] * inv_freq
        cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1)
        table[..., : len(inv_freq)] = attention_factor * cos_sin
    return table.flatten(1)


def build_rope_permutation(rope: RopeConfig | None, head_dim: int) -> Tensor:
    """A permutation of a head's dimensions that puts each pair that RoPE rotates `head_dim // 2`
    apart, even with partial RoPE. Applied to queries and keys, it preserves their dot products."""
    rotary_dim = rope.get_rotary_dim(head_dim) if rope else head_dim
    rotary_indices, pass_through_indices = torch.arange(head_dim).tensor_split([rotary_dim])
    rotary_halves = rotary_indices.view(2, -1)
    pass_through_halves = pass_through_indices.view(2, len(pass_through_indices) // 2)
    return torch.cat([rotary_halves, pass_through_halves], dim=1).flatten()


def _compute_rope_parameters(rope: RopeConfig, rotary_dim: int) -> tuple[Tensor, float]:
    """Returns, by their names in transformers, `inv_freq` (radians per position for each pair of
    dimensions) and `attention_factor` (which scales the cosines and sines)."""
    if rope.unsupported_reason:
        raise SetupError(rope.unsupported_reason)
    inv_freq = 1.0 / rope.theta ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
    attention_factor = 1.0
    if rope.rope_type == "default":
        return inv_freq, attention_factor
    # Every scaling method divides some frequencies by `factor`. `ramp` is 1 for those frequencies,
    # 0 for the unscaled ones, and interpolates in between.
    if rope.rope_type == "llama3":
        rotation_counts = rope.original_max_position_embeddings * inv_freq / math.tau
        ramp_width = rope.high_freq_factor - rope.low_freq_factor
        ramp = ((rope.high_freq_factor - rotation_counts) / ramp_width).clamp(0, 1)
    elif rope.rope_type == "yarn":
        ramp = _compute_yarn_ramp(rope, rotary_dim)
        attention_factor = _compute_yarn_attention_factor(rope)
    else:  # linear
        ramp = torch.ones_like(inv_freq)
    return ramp * inv_freq / rope.factor + (1 - ramp) * inv_freq, attention_factor


def _compute_yarn_ramp(rope: RopeConfig, rotary_dim: int) -> Tensor:
    def find_correction_dim(rotation_count: float) -> float:
        """The index of the pair that rotates `rotation_count` times over the original context."""
        positions_per_radian = rope.original_max_position_embeddings / rotation_count / math.tau
        return rotary_dim / 2 * math.log(positions_per_radian, rope.theta)

    ramp_start = find_correction_dim(rope.beta_fast or 32)
    ramp_end = find_correction_dim(rope.beta_slow or 1)
    if rope.truncate:
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, rotary_dim - 1)
    ramp_width = ramp_end - ramp_start
    if ramp_width == 0:
        ramp_width = 1e-3  # avoids a division by zero
    return ((torch.arange(rotary_dim // 2) - ramp_start) / ramp_width).clamp(0, 1)


def _compute_yarn_attention_factor(rope: RopeConfig) -> float:
    def compute_mscale(coefficient: float) -> float:
        return 1 + 0.1 * coefficient * math.log(max(rope.factor, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return compute_mscale(rope.mscale) / compute_mscale(rope.mscale_all_dim)
    return compute_mscale(1)
