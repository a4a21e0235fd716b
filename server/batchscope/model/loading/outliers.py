"""Limits the quantization error that a few outlier channels cause. Without quantization, none of
these transformations would change the model's output."""

from torch import Tensor

MAX_OUTLIER_RATIO = 64
LARGE_BIAS_RMS = 2  # root mean square over one head; a key without its bias has about 1


def compute_smoothing_scales(norm_weight: Tensor) -> Tensor:
    """Per-channel scales to divide out of `norm_weight` and multiply into the columns of the next
    matrix. A column whose input the norm amplifies grows, which lowers its relative quantization
    error."""
    magnitudes = norm_weight.float().abs()
    outlier_ratios = magnitudes / magnitudes.median().clamp(min=1e-6)
    return outlier_ratios.clamp(1, MAX_OUTLIER_RATIO).sqrt().bfloat16()


def has_large_bias(bias: Tensor, head_dim: int) -> bool:
    """Whether any head of the key projection's `bias` exceeds LARGE_BIAS_RMS.

    If so, keys are cached without the bias, and attention adds the bias term to each score. That
    is slower, and in Qwen2.5 only the first and last layers need it."""
    mean_squares = bias.float().view(-1, head_dim).square().mean(1)
    return bool(mean_squares.max() > LARGE_BIAS_RMS**2)


def balance_qk_norms(query_norm: Tensor, key_norm: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `query_norm` and `key_norm`, rescaled to similar magnitudes.

    Qwen3 scales some key channels far up and the same query channels down. The correction is one
    power of two for each pair of channels that RoPE rotates together."""
    query_magnitudes = _compute_rope_pair_magnitudes(query_norm)
    key_magnitudes = _compute_rope_pair_magnitudes(key_norm)
    exponents = ((key_magnitudes / query_magnitudes).log2() / 2).round()
    scales = exponents.exp2().repeat(2)
    return query_norm * scales, key_norm / scales


def _compute_rope_pair_magnitudes(norm_weight: Tensor) -> Tensor:
    return norm_weight.float().view(2, -1).norm(dim=0).clamp(min=1e-6)
