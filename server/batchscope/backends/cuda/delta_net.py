"""Gated DeltaNet in three launches: the convolution, the recurrence, and the gated RMSNorm.

Only the recurrence is sequential over a sequence's rows. The columns of a state are independent, so
a warp keeps a tile of BLOCK_V columns in registers for all of those rows. Each such tile is
contiguous in the state cache.
"""

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from batchscope.backends import base
from batchscope.backends.base import DeltaNetStates, DeltaNetWeights
from batchscope.backends.cuda.graphs import RECURRENCE_FIELD_COUNT, GraphInputs
from batchscope.backends.cuda.quantized import Tensor
from batchscope.model_config.layers import DeltaNetConfig

L2_EPS = tl.constexpr(base.L2_EPS)
RECURRENCE_STRIDE = tl.constexpr(RECURRENCE_FIELD_COUNT)
STATE_TILE_ELEMENTS = 1024  # 32 registers for each thread of a warp


@triton.jit
def load_conv_inputs(
    sequence_ptr: Tensor,
    conv_state_ptr: Tensor,
    token_offsets: Tensor,
    channels: Tensor,
    mask: Tensor,
    has_initial_state: Tensor,
    X_STRIDE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
) -> Tensor:
    """Loads the convolution's inputs at `token_offsets` from the sequence's first row in this step.
    A negative offset reads from `conv_state_ptr`, or gives zero without `has_initial_state`."""
    input_ptrs = sequence_ptr + token_offsets * X_STRIDE + channels
    new_inputs = tl.load(input_ptrs, mask=mask & (token_offsets >= 0), other=0.0)
    state_ptrs = conv_state_ptr + (token_offsets + CONV_KERNEL_SIZE - 1) * CONV_DIM + channels
    state_mask = mask & (token_offsets < 0) & has_initial_state
    return tl.where(token_offsets >= 0, new_inputs, tl.load(state_ptrs, mask=state_mask, other=0.0))


@triton.jit
def causal_conv_kernel(
    x_ptr: Tensor,
    conv_weight_ptr: Tensor,
    decay_rates_ptr: Tensor,
    decay_biases_ptr: Tensor,
    conv_states_ptr: Tensor,
    sequence_indices_ptr: Tensor,
    recurrence_table_ptr: Tensor,
    conv_output_ptr: Tensor,
    gates_ptr: Tensor,
    X_STRIDE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_HEAD_DIM: tl.constexpr,
    VALUE_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows, query heads + key heads + value heads). A value head's program also writes that
    head's two gates: the decay of the state, and beta, the weight of the delta rule's update."""
    row = tl.program_id(0)
    head = tl.program_id(1) - 2 * NUM_KEY_HEADS  # negative for query and key heads
    recurrence_ptr = recurrence_table_ptr + RECURRENCE_STRIDE * tl.load(sequence_indices_ptr + row)
    first_row = tl.load(recurrence_ptr)
    source_index = tl.load(recurrence_ptr + 2).to(tl.int64)
    if row >= first_row + tl.load(recurrence_ptr + 1):  # CUDA graph padding
        return
    dim_offsets = tl.arange(0, BLOCK_SIZE)
    head_dim = tl.where(head < 0, KEY_HEAD_DIM, VALUE_HEAD_DIM)
    channels = 2 * NUM_KEY_HEADS * KEY_HEAD_DIM + head * head_dim + dim_offsets
    mask = dim_offsets < head_dim
    sequence_ptr = x_ptr + first_row.to(tl.int64) * X_STRIDE
    conv_state_ptr = conv_states_ptr + source_index * (CONV_KERNEL_SIZE - 1) * CONV_DIM
    output = tl.zeros((BLOCK_SIZE,), tl.float32)
    for tap in tl.static_range(CONV_KERNEL_SIZE):
        token_offset = row - first_row + tap - (CONV_KERNEL_SIZE - 1)
        has_initial_state = source_index >= 0
        inputs = load_conv_inputs(
            sequence_ptr,
            conv_state_ptr,
            token_offset,
            channels,
            mask,
            has_initial_state,
            X_STRIDE,
            CONV_DIM,
            CONV_KERNEL_SIZE,
        ).to(tl.float32)
        output += inputs * tl.load(
            conv_weight_ptr + tap * CONV_DIM + channels, mask=mask, other=0.0
        )
    output *= tl.sigmoid(output)
    if head < 0:
        output *= tl.rsqrt(tl.sum(output * output) + L2_EPS)
        output *= tl.where(head < -NUM_KEY_HEADS, KEY_HEAD_DIM**-0.5, 1.0)  # scales only queries
    else:
        b_ptr = x_ptr + row.to(tl.int64) * X_STRIDE + X_STRIDE - 2 * NUM_VALUE_HEADS + head
        a = tl.load(b_ptr + NUM_VALUE_HEADS).to(tl.float32) + tl.load(decay_biases_ptr + head)
        softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
        gates_ptr += 2 * (row * NUM_VALUE_HEADS + head)
        tl.store(gates_ptr, tl.exp(tl.load(decay_rates_ptr + head) * softplus))
        tl.store(gates_ptr + 1, tl.sigmoid(tl.load(b_ptr).to(tl.float32)))
    tl.store(conv_output_ptr + row.to(tl.int64) * CONV_DIM + channels, output, mask=mask)


@triton.jit
def store_conv_state(
    sequence_ptr: Tensor,
    conv_states_ptr: Tensor,
    source_index: Tensor,
    target_index: Tensor,
    end_offset: Tensor,
    X_STRIDE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Stores, as state `target_index`, this program's channels of the convolution's inputs that
    precede the sequence's row `end_offset`."""
    taps = tl.arange(0, BLOCK_TAPS)[:, None]
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    mask = (taps < CONV_KERNEL_SIZE - 1) & (channels < CONV_DIM)[None, :]
    source_ptr = conv_states_ptr + source_index * (CONV_KERNEL_SIZE - 1) * CONV_DIM
    token_offsets = end_offset + taps - (CONV_KERNEL_SIZE - 1)
    inputs = load_conv_inputs(
        sequence_ptr,
        source_ptr,
        token_offsets,
        channels[None, :],
        mask,
        source_index >= 0,
        X_STRIDE,
        CONV_DIM,
        CONV_KERNEL_SIZE,
    )
    tl.debug_barrier()  # the target state is usually the source state
    target_rows = target_index * (CONV_KERNEL_SIZE - 1) + taps
    tl.store(conv_states_ptr + target_rows * CONV_DIM + channels[None, :], inputs, mask=mask)


@triton.jit
def delta_rule_kernel(
    x_ptr: Tensor,
    conv_output_ptr: Tensor,
    gates_ptr: Tensor,
    recurrent_states_ptr: Tensor,
    conv_states_ptr: Tensor,
    snapshot_indices_ptr: Tensor,
    recurrence_table_ptr: Tensor,
    out_ptr: Tensor,
    X_STRIDE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_HEAD_DIM: tl.constexpr,
    VALUE_HEAD_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Grid: (state tiles of all value heads, sequences). Runs the recurrence for one tile."""
    recurrence_ptr = recurrence_table_ptr + RECURRENCE_STRIDE * tl.program_id(1)
    first_row = tl.load(recurrence_ptr).to(tl.int64)
    row_count = tl.load(recurrence_ptr + 1)
    if row_count == 0:  # CUDA graph padding
        return
    source_index = tl.load(recurrence_ptr + 2).to(tl.int64)
    target_index = tl.load(recurrence_ptr + 3).to(tl.int64)
    TILES_PER_HEAD: tl.constexpr = (VALUE_HEAD_DIM + BLOCK_V - 1) // BLOCK_V
    STATE_STRIDE: tl.constexpr = NUM_VALUE_HEADS * KEY_HEAD_DIM * VALUE_HEAD_DIM
    KEY_DIM: tl.constexpr = NUM_KEY_HEADS * KEY_HEAD_DIM
    head = tl.program_id(0) // TILES_PER_HEAD
    v_start = tl.program_id(0) % TILES_PER_HEAD * BLOCK_V
    if VALUE_HEAD_DIM % BLOCK_V == 0:
        column_count = BLOCK_V
    else:
        column_count = tl.minimum(VALUE_HEAD_DIM - v_start, BLOCK_V)
    k_offsets = tl.arange(0, BLOCK_K)[:, None]
    v_offsets = tl.arange(0, BLOCK_V)[None, :]
    k_mask = k_offsets < KEY_HEAD_DIM
    v_mask = v_offsets < column_count
    tile_ptr = recurrent_states_ptr + (head * VALUE_HEAD_DIM + v_start) * KEY_HEAD_DIM
    state_ptrs = tile_ptr + k_offsets * column_count + v_offsets
    source_ptrs = state_ptrs + source_index * STATE_STRIDE
    state = tl.load(source_ptrs, mask=k_mask & v_mask & (source_index >= 0), other=0.0)

    sequence_ptr = x_ptr + first_row * X_STRIDE
    conv_output_ptr += first_row * CONV_DIM
    snapshot_indices_ptr += first_row
    key_head = head // (NUM_VALUE_HEADS // NUM_KEY_HEADS)
    q_ptrs = conv_output_ptr + key_head * KEY_HEAD_DIM + k_offsets
    v_ptrs = conv_output_ptr + 2 * KEY_DIM + head * VALUE_HEAD_DIM + v_start + v_offsets
    gates_ptr += 2 * (first_row * NUM_VALUE_HEADS + head)
    out_offsets = (first_row * NUM_VALUE_HEADS + head) * VALUE_HEAD_DIM + v_start + v_offsets
    out_ptrs = out_ptr + out_offsets
    for row in tl.range(row_count, num_stages=4):
        q = tl.load(q_ptrs + row * CONV_DIM, mask=k_mask, other=0.0)
        k = tl.load(q_ptrs + row * CONV_DIM + KEY_DIM, mask=k_mask, other=0.0)
        v = tl.load(v_ptrs + row * CONV_DIM, mask=v_mask, other=0.0)
        decay = tl.load(gates_ptr + 2 * NUM_VALUE_HEADS * row)
        beta = tl.load(gates_ptr + 2 * NUM_VALUE_HEADS * row + 1)
        snapshot_index = tl.load(snapshot_indices_ptr + row).to(tl.int64)
        if snapshot_index >= 0:
            tl.store(state_ptrs + snapshot_index * STATE_STRIDE, state, mask=k_mask & v_mask)
            store_conv_state(
                sequence_ptr,
                conv_states_ptr,
                source_index,
                snapshot_index,
                row,
                X_STRIDE,
                CONV_DIM,
                CONV_KERNEL_SIZE,
                BLOCK_TAPS,
                BLOCK_CHANNELS,
            )
        state *= decay
        state += k * (beta * (v - tl.sum(k * state, 0, keep_dims=True)))
        row_out_ptrs = out_ptrs + row * NUM_VALUE_HEADS * VALUE_HEAD_DIM
        tl.store(row_out_ptrs, tl.sum(q * state, 0, keep_dims=True), mask=v_mask)
    tl.store(state_ptrs + target_index * STATE_STRIDE, state, mask=k_mask & v_mask)
    store_conv_state(
        sequence_ptr,
        conv_states_ptr,
        source_index,
        target_index,
        row_count,
        X_STRIDE,
        CONV_DIM,
        CONV_KERNEL_SIZE,
        BLOCK_TAPS,
        BLOCK_CHANNELS,
    )


@triton.jit
def gated_rms_norm_kernel(
    x_ptr: Tensor,
    recurrence_output_ptr: Tensor,
    weight_ptr: Tensor,
    out_ptr: Tensor,
    EPS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    VALUE_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows, value heads). Writes RMSNorm(recurrence output) * silu(z)."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dim_offsets = tl.arange(0, BLOCK_SIZE)
    offsets = (row * NUM_VALUE_HEADS + head) * VALUE_HEAD_DIM + dim_offsets
    mask = dim_offsets < VALUE_HEAD_DIM
    values = tl.load(recurrence_output_ptr + offsets, mask=mask, other=0.0)
    inverse_rms = tl.rsqrt(tl.sum(values * values) / VALUE_HEAD_DIM + EPS)
    values *= inverse_rms * tl.load(weight_ptr + dim_offsets, mask=mask, other=0.0)
    z_ptrs = x_ptr + row * X_STRIDE + CONV_DIM + head * VALUE_HEAD_DIM + dim_offsets
    z = tl.load(z_ptrs, mask=mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + offsets, values * z * tl.sigmoid(z), mask=mask)


def run_delta_net(
    x: torch.Tensor,
    config: DeltaNetConfig,
    weights: DeltaNetWeights,
    states: DeltaNetStates,
    inputs: GraphInputs,
    eps: float,
) -> torch.Tensor:
    """Launches the three kernels. See `Backend.delta_net` for the arguments."""
    row_count, x_stride = x.shape
    num_value_heads = config.num_value_heads
    value_head_dim = config.value_head_dim
    common_constants = {
        "X_STRIDE": x_stride,
        "CONV_DIM": config.conv_dim,
        "NUM_VALUE_HEADS": num_value_heads,
        "VALUE_HEAD_DIM": value_head_dim,
    }
    conv_and_key_constants = {
        "CONV_KERNEL_SIZE": config.conv_kernel_size,
        "NUM_KEY_HEADS": config.num_key_heads,
        "KEY_HEAD_DIM": config.key_head_dim,
    }
    conv_output = x.new_empty(row_count, config.conv_dim, dtype=torch.float32)
    gates = x.new_empty(row_count, 2 * num_value_heads, dtype=torch.float32)
    recurrence_output = x.new_empty(
        row_count, num_value_heads * value_head_dim, dtype=torch.float32
    )
    causal_conv_kernel[row_count, 2 * config.num_key_heads + num_value_heads](
        x,
        weights.conv_weight,
        weights.decay_rates,
        weights.decay_biases,
        states.conv_states,
        inputs.sequence_indices,
        inputs.recurrence_table,
        conv_output,
        gates,
        BLOCK_SIZE=next_power_of_2(max(config.key_head_dim, value_head_dim)),
        num_warps=1,
        **common_constants,
        **conv_and_key_constants,
    )
    block_k = next_power_of_2(config.key_head_dim)
    block_v = max(2, STATE_TILE_ELEMENTS // block_k)
    tile_count = num_value_heads * cdiv(value_head_dim, block_v)
    sequence_count = len(inputs.recurrence_table) // RECURRENCE_FIELD_COUNT
    delta_rule_kernel[tile_count, sequence_count](
        x,
        conv_output,
        gates,
        states.recurrent_states,
        states.conv_states,
        inputs.snapshot_indices,
        inputs.recurrence_table,
        recurrence_output,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        BLOCK_TAPS=next_power_of_2(config.conv_kernel_size),
        BLOCK_CHANNELS=next_power_of_2(cdiv(config.conv_dim, tile_count)),
        num_warps=1,
        **common_constants,
        **conv_and_key_constants,
    )
    out = torch.empty_like(recurrence_output, dtype=x.dtype)
    gated_rms_norm_kernel[row_count, num_value_heads](
        x,
        recurrence_output,
        weights.norm_weight,
        out,
        EPS=eps,
        BLOCK_SIZE=next_power_of_2(value_head_dim),
        num_warps=1,
        **common_constants,
    )
    return out
