"""A mixture of experts in four launches: routing, two grouped matmuls, and the weighted sum.

A pair is a row with one of its selected experts, and has the index row * TOP_K + rank. Routing
lists each expert's pairs in a nondeterministic order, which is safe because a pair's result does
not depend on its index within a tile. The matmuls launch as many tiles as any routing could need,
and the surplus programs return at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from batchscope.backends.base import LinearWeights
from batchscope.backends.cuda.device import GpuProperties
from batchscope.backends.cuda.matmul import TritonMatmul, get_output_size, multiply_tile
from batchscope.backends.cuda.quantized import Tensor
from batchscope.model_config.formats import NumberFormat
from batchscope.model_config.layers import MoeConfig

COMBINE_BLOCK_SIZE = 512  # columns per program


def select_expert_tiling(
    gpu: GpuProperties, dtype: torch.dtype, format: NumberFormat
) -> TritonMatmul:
    """Returns one tiling for all steps, so that they are bit-identical. It has the largest block_m
    at which a tile with one valid row is still memory-bound, and fits any GPU's shared memory."""
    if not gpu.has_tensor_cores(dtype):
        return TritonMatmul(block_m=16, block_n=32, block_k=32, num_warps=4, num_stages=2)
    if format.is_quantized:
        return TritonMatmul(block_m=32, block_n=64, block_k=128, num_warps=4, num_stages=4)
    return TritonMatmul(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4)


@triton.jit(do_not_specialize=["row_count"])
def route_tokens_kernel(
    router_logits_ptr: Tensor,
    slot_mapping_ptr: Tensor,
    tokens_per_expert_ptr: Tensor,
    pair_indices_ptr: Tensor,
    topk_weights_ptr: Tensor,
    active_expert_count_ptr: Tensor,
    row_count: Tensor,
    LOGITS_STRIDE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Grid: (rows,). Selects a row's experts, and appends its pairs to those experts' lists."""
    row = tl.program_id(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    ranks = tl.arange(0, BLOCK_TOP_K)
    if tl.load(slot_mapping_ptr + row) < 0:  # CUDA graph padding
        return
    is_candidate = experts < NUM_EXPERTS
    rank_mask = ranks < TOP_K
    row_logits_ptr = router_logits_ptr + row * LOGITS_STRIDE
    logits = tl.load(row_logits_ptr + experts, mask=is_candidate, other=-float("inf"))
    logits = logits.to(tl.float32)
    # A row of NaN must still select valid experts.
    sortable_logits = tl.where(logits == logits, logits, -float("inf"))
    max_logit = tl.max(sortable_logits)
    topk_ids = tl.zeros((BLOCK_TOP_K,), tl.int32)
    for rank in range(TOP_K):
        best_logit = tl.max(tl.where(is_candidate, sortable_logits, -float("inf")))
        is_best = is_candidate & (sortable_logits == best_logit)
        best_expert = tl.min(tl.where(is_best, experts, BLOCK_EXPERTS))
        is_candidate = is_candidate & (experts != best_expert)
        topk_ids = tl.where(ranks == rank, best_expert, topk_ids)
    topk_logits = tl.load(row_logits_ptr + topk_ids, mask=rank_mask, other=-float("inf"))
    numerators = tl.exp(topk_logits.to(tl.float32) - max_logit)
    denominator = tl.sum(numerators) if RENORMALIZE else tl.sum(tl.exp(logits - max_logit))
    tl.store(topk_weights_ptr + row * TOP_K + ranks, numerators / denominator, mask=rank_mask)

    list_offsets = tl.atomic_add(tokens_per_expert_ptr + topk_ids, 1, mask=rank_mask, sem="relaxed")
    pair_ptrs = pair_indices_ptr + topk_ids * row_count + list_offsets
    tl.store(pair_ptrs, row * TOP_K + ranks, mask=rank_mask)
    is_first_pair = rank_mask & (list_offsets == 0)
    tl.atomic_add(active_expert_count_ptr, tl.sum(is_first_pair.to(tl.int32)), sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def expert_matmul_kernel(
    x_ptr: Tensor,
    out_ptr: Tensor,
    tokens_per_expert_ptr: Tensor,
    pair_indices_ptr: Tensor,
    row_count: Tensor,
    output_size: Tensor,
    weight_ptr: Tensor,
    scales_ptr: Tensor,
    input_scales_ptr: Tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # of x
    IN_FEATURES: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (column tiles, row tiles). An expert's tiles run concurrently, and so share its weights
    in the L2 cache."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    tile_index = tl.program_id(1)
    token_counts = tl.load(tokens_per_expert_ptr + experts, mask=experts < NUM_EXPERTS, other=0)
    tile_counts = tl.cdiv(token_counts, BLOCK_M)
    is_earlier_expert = tl.cumsum(tile_counts) <= tile_index
    expert = tl.sum(is_earlier_expert.to(tl.int32))
    if expert >= NUM_EXPERTS:
        return
    expert_first_tile = tl.sum(tl.where(is_earlier_expert, tile_counts, 0))
    list_offsets = (tile_index - expert_first_tile) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = list_offsets < tl.load(tokens_per_expert_ptr + expert)
    pair_ptrs = pair_indices_ptr + expert * row_count + list_offsets
    pairs = tl.load(pair_ptrs, mask=row_mask, other=0).to(tl.int64)

    ROWS_PER_OUTPUT: tl.constexpr = 2 if GATED else 1
    first_weight_row = expert.to(tl.int64) * output_size * ROWS_PER_OUTPUT
    weight_ptr += first_weight_row * WEIGHT_STRIDE
    if scales_ptr is not None:
        scales_ptr += first_weight_row * ((IN_FEATURES + GROUP_SIZE - 1) // GROUP_SIZE)
    if input_scales_ptr is not None:
        input_scales_ptr += expert * ((IN_FEATURES + GROUP_SIZE - 1) // GROUP_SIZE * GROUP_SIZE)
    x_ptrs = x_ptr + pairs // PAIRS_PER_ROW * IN_FEATURES
    out_ptrs = out_ptr + pairs * output_size
    first_column = tl.program_id(0) * (BLOCK_N // ROWS_PER_OUTPUT)
    multiply_tile(
        x_ptrs,
        out_ptrs,
        row_mask,
        first_column,
        output_size,
        weight_ptr,
        None,  # bias_ptr
        scales_ptr,
        input_scales_ptr,
        IN_FEATURES,
        WEIGHT_STRIDE,
        WEIGHT_BITS,
        GROUP_SIZE,
        GATED,
        BLOCK_N,
        BLOCK_K,
    )


@triton.jit
def combine_experts_kernel(
    expert_outputs_ptr: Tensor,
    topk_weights_ptr: Tensor,
    shared_output_ptr: Tensor,
    router_logits_ptr: Tensor,
    tokens_per_expert_ptr: Tensor,
    out_ptr: Tensor,
    HIDDEN_SIZE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows, column blocks). Sums a row's weighted expert outputs in order of rank."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < HIDDEN_SIZE
    accumulator = tl.zeros((BLOCK_SIZE,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        output = tl.load(expert_outputs_ptr + pair * HIDDEN_SIZE + columns, mask=mask, other=0.0)
        accumulator += tl.load(topk_weights_ptr + pair) * output.to(tl.float32)
    if shared_output_ptr is not None:
        shared_logit = tl.load(router_logits_ptr + row * LOGITS_STRIDE + NUM_EXPERTS)
        shared_weight = tl.sigmoid(shared_logit.to(tl.float32))
        output = tl.load(shared_output_ptr + row * HIDDEN_SIZE + columns, mask=mask, other=0.0)
        accumulator += shared_weight * output.to(tl.float32)
    tl.store(out_ptr + row * HIDDEN_SIZE + columns, accumulator, mask=mask)
    if row + tl.program_id(1) == 0:  # the first program resets the counts for the next layer
        experts = tl.arange(0, BLOCK_EXPERTS)
        tl.store(tokens_per_expert_ptr + experts, 0, mask=experts < NUM_EXPERTS)


class ExpertRouting(NamedTuple):
    """The result of `route_tokens` for one layer, and the launches that use it."""

    config: MoeConfig
    router_logits: torch.Tensor
    tokens_per_expert: torch.Tensor  # all zeros between layers
    pair_indices: torch.Tensor  # [experts, rows]; the first `tokens_per_expert` of each are valid
    topk_weights: torch.Tensor  # per pair

    @property
    def kernel_constants(self) -> dict[str, int]:
        return {
            "NUM_EXPERTS": self.config.num_experts,
            "BLOCK_EXPERTS": max(2, next_power_of_2(self.config.num_experts)),
        }

    def run_matmul(
        self, tiling: TritonMatmul, x: torch.Tensor, matrix: LinearWeights, gated: bool
    ) -> torch.Tensor:
        """Returns one row per pair. `x` has either one row per pair or one row per token."""
        pair_count = len(self.topk_weights)
        out = x.new_empty(pair_count, get_output_size(matrix, gated))
        max_tile_count = min(pair_count, self.config.num_experts + pair_count // tiling.block_m)
        expert_matmul_kernel[cdiv(matrix.out_features, tiling.block_n), max_tile_count](
            x,
            out,
            self.tokens_per_expert,
            self.pair_indices,
            len(self.router_logits),
            PAIRS_PER_ROW=pair_count // len(x),
            **self.kernel_constants,
            **tiling.build_arguments(x, matrix, gated),
        )
        return out

    def combine_outputs(
        self, expert_outputs: torch.Tensor, shared_output: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns one row per token, and resets `tokens_per_expert` to zeros."""
        row_count, logits_stride = self.router_logits.shape
        hidden_size = self.config.hidden_size
        out = expert_outputs.new_empty(row_count, hidden_size)
        combine_experts_kernel[row_count, cdiv(hidden_size, COMBINE_BLOCK_SIZE)](
            expert_outputs,
            self.topk_weights,
            shared_output,
            self.router_logits,
            self.tokens_per_expert,
            out,
            HIDDEN_SIZE=hidden_size,
            LOGITS_STRIDE=logits_stride,
            TOP_K=self.config.num_experts_per_token,
            BLOCK_SIZE=COMBINE_BLOCK_SIZE,
            **self.kernel_constants,
        )
        return out


def route_tokens(
    router_logits: torch.Tensor,
    config: MoeConfig,
    slot_mapping: torch.Tensor,
    tokens_per_expert: torch.Tensor,
    active_expert_count: torch.Tensor,
) -> ExpertRouting:
    """Fills `tokens_per_expert`, which must be all zeros, and adds to `active_expert_count`."""
    row_count = len(router_logits)
    top_k = config.num_experts_per_token
    topk_weights = router_logits.new_empty(row_count * top_k, dtype=torch.float32)
    routing = ExpertRouting(
        config=config,
        router_logits=router_logits,
        tokens_per_expert=tokens_per_expert,
        pair_indices=tokens_per_expert.new_empty(config.num_experts, row_count),
        topk_weights=topk_weights,
    )
    route_tokens_kernel[(row_count,)](
        router_logits,
        slot_mapping,
        tokens_per_expert,
        routing.pair_indices,
        topk_weights,
        active_expert_count,
        row_count,
        LOGITS_STRIDE=router_logits.shape[1],
        TOP_K=top_k,
        BLOCK_TOP_K=max(32, next_power_of_2(top_k)),
        RENORMALIZE=config.norm_topk_prob,
        num_warps=1,
        **routing.kernel_constants,
    )
    return routing
