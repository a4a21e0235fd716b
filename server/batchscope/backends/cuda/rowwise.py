"""Fused elementwise ops and norms. A program handles one row, so no row can affect another."""

import triton
import triton.language as tl

from batchscope.backends.cuda.quantized import Tensor, apply_hadamard, quantize
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

PAGE_SIZE = tl.constexpr(BLOCK_SIZE)
KEY_BIAS_SCALE = tl.constexpr(1024.0)  # a query times a large key bias would overflow float16


@triton.jit
def embed_kernel(
    token_ids_ptr: Tensor,
    weight_ptr: Tensor,
    scales_ptr: Tensor,
    out_ptr: Tensor,
    HIDDEN_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Looks up and dequantizes one row of an 8-bit embedding table."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_SIZE)
    first_group = tl.load(token_ids_ptr + row).to(tl.int64) * tl.cdiv(HIDDEN_SIZE, GROUP_SIZE)
    mask = columns < HIDDEN_SIZE
    packed = tl.load(weight_ptr + first_group * GROUP_SIZE + columns, mask=mask, other=0)
    x = packed.to(tl.float32) - 128
    scales = tl.load(scales_ptr + first_group + columns // GROUP_SIZE, mask=mask, other=0.0)
    x *= scales.to(tl.float32)
    tl.store(out_ptr + row * HIDDEN_SIZE + columns, x, mask=mask)


@triton.jit
def add_rms_norm_kernel(
    residual_ptr: Tensor,
    hidden_states_ptr: Tensor,
    weight_ptr: Tensor,
    out_ptr: Tensor,
    EPS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HAS_HIDDEN_STATES: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + columns
    x = tl.load(residual_ptr + offsets, mask=mask, other=0.0)
    if HAS_HIDDEN_STATES:
        x += tl.load(hidden_states_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + EPS)
    if HAS_HIDDEN_STATES:
        tl.store(residual_ptr + offsets, x, mask=mask)
    out_ptrs = out_ptr + offsets
    output = x * inverse_rms * tl.load(weight_ptr + columns, mask=mask, other=0.0)
    tl.store(out_ptrs, output, mask=mask)


@triton.jit
def apply_silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up, computed in float32."""
    gate_float32 = gate.to(tl.float32)
    return (gate_float32 * tl.sigmoid(gate_float32) * up.to(tl.float32)).to(up.dtype)


@triton.jit
def silu_and_mul_kernel(
    gate_up_ptr: Tensor, out_ptr: Tensor, INTERMEDIATE_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < INTERMEDIATE_SIZE
    gate = tl.load(gate_up_ptr + 2 * row * INTERMEDIATE_SIZE + columns, mask=mask, other=0.0)
    up = tl.load(gate_up_ptr + (2 * row + 1) * INTERMEDIATE_SIZE + columns, mask=mask, other=0.0)
    tl.store(out_ptr + row * INTERMEDIATE_SIZE + columns, apply_silu_gate(gate, up), mask=mask)


@triton.jit
def get_quantized_page_pointers(
    kv_cache_ptr: Tensor, page_index: Tensor, STORED_HEAD_DIM: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Returns pointers to an 8-bit page's values, one row per token, and to the scales that follow
    them. `kv_cache_ptr` points to 16-bit elements."""
    page_ptr = kv_cache_ptr + page_index * (PAGE_SIZE * (STORED_HEAD_DIM // 2 + 1))
    return page_ptr.to(tl.pointer_type(tl.int8)), page_ptr + PAGE_SIZE * STORED_HEAD_DIM // 2


@triton.jit
def join_head_halves(x1: Tensor, x2: Tensor, HALF_DIM: tl.constexpr) -> Tensor:
    """Concatenates the first HALF_DIM columns of `x1` and of `x2`. The remaining columns are copied
    from the padding of `x2`, which must be zero."""
    PADDED_HEAD_DIM: tl.constexpr = 2 * x1.shape[1]
    heads = tl.reshape(tl.permute(tl.join(x1, x2), 0, 2, 1), (x1.shape[0], PADDED_HEAD_DIM))
    if PADDED_HEAD_DIM > 2 * HALF_DIM:
        columns = tl.arange(0, PADDED_HEAD_DIM)[None, :]
        source_columns = tl.where(
            columns < HALF_DIM,
            columns,
            tl.minimum(columns - HALF_DIM + PADDED_HEAD_DIM // 2, PADDED_HEAD_DIM - 1),
        )
        heads = tl.gather(heads, tl.broadcast_to(source_columns, heads.shape), 1)
    return heads


@triton.jit
def rope_and_cache_kernel(
    qkv_ptr: Tensor,
    positions_ptr: Tensor,
    slot_mapping_ptr: Tensor,
    cos_sin_cache_ptr: Tensor,
    query_norm_ptr: Tensor,
    key_norm_ptr: Tensor,
    kv_cache_ptr: Tensor,
    key_bias_ptr: Tensor,
    rotated_ptr: Tensor,
    bias_coefficients_ptr: Tensor,
    EPS: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
    HEADS_PER_ROW: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV_HEAD: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STORED_HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Grid: (rows, KV heads). Applies RoPE to the queries in place, and caches the key and value.

    For an 8-bit cache, every head is also padded to STORED_HEAD_DIM and Hadamard-transformed, and
    the queries are written to `rotated_ptr`. With `key_bias_ptr`, the key is cached without its
    bias. The bias's contribution to a score is linear in the key's row of the RoPE table, with
    coefficients that depend on the query and are written to `bias_coefficients_ptr`.
    """
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    slot = tl.load(slot_mapping_ptr + row).to(tl.int64)  # negative for CUDA graph padding
    HALF_DIM: tl.constexpr = HEAD_DIM // 2
    # The tile's rows are this KV head's queries, then its key, then its value.
    KEY_ROW: tl.constexpr = QUERIES_PER_KV_HEAD
    tile_rows = tl.arange(0, BLOCK_HEADS)[:, None]
    half_offsets = tl.arange(0, PADDED_HEAD_DIM // 2)[None, :]
    is_query = tile_rows < KEY_ROW
    half_mask = half_offsets < HALF_DIM
    mask = (tile_rows < KEY_ROW + 2) & half_mask
    heads = tl.where(
        is_query, kv_head * QUERIES_PER_KV_HEAD + tile_rows, tile_rows * NUM_KV_HEADS + kv_head
    )
    qkv_ptrs = qkv_ptr + (row * HEADS_PER_ROW + heads) * HEAD_DIM + half_offsets
    raw_x1 = tl.load(qkv_ptrs, mask=mask, other=0.0).to(tl.float32)
    raw_x2 = tl.load(qkv_ptrs + HALF_DIM, mask=mask, other=0.0).to(tl.float32)

    x1 = raw_x1
    x2 = raw_x2
    if HAS_QK_NORM:
        sum_of_squares = tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True)
        inverse_rms = tl.rsqrt(sum_of_squares / HEAD_DIM + EPS)
        x1 *= inverse_rms * tl.where(
            is_query,
            tl.load(query_norm_ptr + half_offsets, mask=half_mask, other=0.0),
            tl.load(key_norm_ptr + half_offsets, mask=half_mask, other=0.0),
        )
        x2 *= inverse_rms * tl.where(
            is_query,
            tl.load(query_norm_ptr + HALF_DIM + half_offsets, mask=half_mask, other=0.0),
            tl.load(key_norm_ptr + HALF_DIM + half_offsets, mask=half_mask, other=0.0),
        )
    if key_bias_ptr is not None:
        head_bias_ptr = key_bias_ptr + kv_head * HEAD_DIM
        bias1 = tl.load(head_bias_ptr + half_offsets, mask=half_mask, other=0.0)
        bias2 = tl.load(head_bias_ptr + HALF_DIM + half_offsets, mask=half_mask, other=0.0)
        x1 = tl.where(is_query, x1, x1 - bias1)
        x2 = tl.where(is_query, x2, x2 - bias2)
    cos_ptrs = cos_sin_cache_ptr + tl.load(positions_ptr + row) * HEAD_DIM + half_offsets
    cos = tl.load(cos_ptrs, mask=half_mask, other=0.0)
    sin = tl.load(cos_ptrs + HALF_DIM, mask=half_mask, other=0.0)
    out1 = tl.where(tile_rows <= KEY_ROW, x1 * cos - x2 * sin, raw_x1)
    out2 = tl.where(tile_rows <= KEY_ROW, x2 * cos + x1 * sin, raw_x2)

    if rotated_ptr is None:
        tl.store(qkv_ptrs, out1, mask=is_query & half_mask)
        tl.store(qkv_ptrs + HALF_DIM, out2, mask=is_query & half_mask)
    pages = (slot // PAGE_SIZE * NUM_KV_HEADS + kv_head) * 2 + tile_rows - KEY_ROW
    query_offsets = (row * NUM_KV_HEADS * QUERIES_PER_KV_HEAD + heads) * STORED_HEAD_DIM
    if rotated_ptr is None:
        cache_ptrs = kv_cache_ptr + (pages * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_DIM + half_offsets
        cache_mask = mask & (tile_rows >= tl.where(slot >= 0, KEY_ROW, BLOCK_HEADS))
        tl.store(cache_ptrs, out1, mask=cache_mask)
        tl.store(cache_ptrs + HALF_DIM, out2, mask=cache_mask)
    else:
        rotated = apply_hadamard(join_head_halves(out1, out2, HALF_DIM))
        dim_offsets = tl.arange(0, PADDED_HEAD_DIM)[None, :]
        dim_mask = dim_offsets < STORED_HEAD_DIM
        cache_mask = (slot >= 0) & (tile_rows >= KEY_ROW) & (tile_rows < KEY_ROW + 2)
        tl.store(rotated_ptr + query_offsets + dim_offsets, rotated, mask=is_query & dim_mask)
        quantized_values, scales = quantize(rotated)
        value_ptrs, scale_ptrs = get_quantized_page_pointers(kv_cache_ptr, pages, STORED_HEAD_DIM)
        value_ptrs = value_ptrs + slot % PAGE_SIZE * STORED_HEAD_DIM + dim_offsets
        tl.store(value_ptrs, quantized_values, mask=cache_mask & dim_mask)
        tl.store(scale_ptrs + slot % PAGE_SIZE, scales, mask=cache_mask)
    if key_bias_ptr is not None:
        cos_coefficients = out1 * bias1 + out2 * bias2
        sin_coefficients = out2 * bias1 - out1 * bias2
        coefficient_ptrs = bias_coefficients_ptr + query_offsets
        tl.store(
            coefficient_ptrs + half_offsets,
            cos_coefficients / KEY_BIAS_SCALE,
            mask=is_query & half_mask,
        )
        tl.store(
            coefficient_ptrs + HALF_DIM + half_offsets,
            sin_coefficients / KEY_BIAS_SCALE,
            mask=is_query & half_mask,
        )
