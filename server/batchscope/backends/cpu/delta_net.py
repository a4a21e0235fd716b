"""Gated DeltaNet. A task is one key head of one sequence, with the value heads that share it.

Prefill also runs token by token, so results are bit-identical for any chunking. The columns of a
recurrent state are independent of each other. The state is stored as strips of columns,
[strip, key_head_dim, STRIP_WIDTH], and a strip stays in L1 while several tokens update it.
"""

import math
from typing import NamedTuple

import numpy as np

from batchscope.backends.base import L2_EPS
from batchscope.backends.cpu.matmul import CACHE_LINE_BYTES, sigmoid
from batchscope.backends.cpu.operands import DeltaNetOperands, unpack_operands
from batchscope.backends.cpu.tasks import StepContext, ThreadContext, task_kernel
from batchscope.backends.cpu.vector import (
    F32,
    INT32,
    LANE_COUNT,
    Pointer,
    TypeTag,
    Vector,
    float_from_bits,
    fma,
    get_address,
    jit_inline,
    load_partial,
    load_vector,
    make_pointer,
    prefetch,
    reduce_sum,
    splat,
    store_partial,
    store_vector,
)
from batchscope.model_config.layers import DeltaNetConfig
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX

STRIP_WIDTH = 4 * LANE_COUNT
CHUNK_TOKENS = 16  # the maximum number of tokens that update one strip before the next is loaded


class KeyHeadLayout(NamedTuple):
    """The padded sizes of one key head. Its `conv_dim` channels are one query and one key of
    `padded_key_dim` each, then each of its values of `padded_value_dim`."""

    head_index: int
    padded_key_dim: int
    padded_value_dim: int
    conv_dim: int
    state_element_count: int  # float32 elements in the recurrent states of all its value heads


def get_head_layout(config: DeltaNetConfig | DeltaNetOperands, head_index: int) -> KeyHeadLayout:
    padded_key_dim = config.key_head_dim + -config.key_head_dim % LANE_COUNT
    padded_value_dim = config.value_head_dim + -config.value_head_dim % STRIP_WIDTH
    return KeyHeadLayout(
        head_index=head_index,
        padded_key_dim=padded_key_dim,
        padded_value_dim=padded_value_dim,
        conv_dim=2 * padded_key_dim + config.values_per_key_head * padded_value_dim,
        state_element_count=config.values_per_key_head * config.key_head_dim * padded_value_dim,
    )


_get_head_layout_in_kernel = jit_inline(get_head_layout)


def count_scratch_floats(config: DeltaNetConfig) -> int:
    """Return the size of a thread's scratch memory, which holds for one chunk of tokens: the
    convolution's outputs, the decays, the betas, and the convolution's inputs."""
    conv_dim = get_head_layout(config, head_index=0).conv_dim
    conv_output_floats = CHUNK_TOKENS * conv_dim
    decay_and_beta_floats = 2 * CHUNK_TOKENS
    conv_input_floats = (CHUNK_TOKENS + config.conv_kernel_size) * conv_dim
    return conv_output_floats + decay_and_beta_floats + conv_input_floats


@jit_inline
def _copy_or_zero(destination: Pointer, source: Pointer, length: int, has_source: bool) -> None:
    for offset in range(0, length, LANE_COUNT):
        value = load_vector(source + offset) if has_source else splat(0.0)
        store_vector(destination + offset, value)


@jit_inline
def _get_state_pointers(
    operands: DeltaNetOperands, layout: KeyHeadLayout, state_index: int, storage_type: TypeTag
) -> tuple[Pointer, Pointer]:
    """Return the key head's recurrent state and convolution state at `state_index`."""
    conv_offset = (
        state_index * operands.conv_state_stride
        + layout.head_index * (operands.conv_kernel_size - 1) * layout.conv_dim
    )
    recurrent_offset = (
        state_index * operands.recurrent_state_stride
        + layout.head_index * layout.state_element_count
    )
    recurrent_state = make_pointer(operands.recurrent_states, F32) + recurrent_offset
    conv_state = make_pointer(operands.conv_states, storage_type) + conv_offset
    return recurrent_state, conv_state


@jit_inline
def _copy_state(
    operands: DeltaNetOperands,
    layout: KeyHeadLayout,
    source_index: int,
    target_index: int,
    storage_type: TypeTag,
) -> None:
    """Copy the key head's states. A `source_index` of NO_STATE_INDEX zeroes the target."""
    source_recurrent, source_conv = _get_state_pointers(
        operands, layout, source_index, storage_type
    )
    target_recurrent, target_conv = _get_state_pointers(
        operands, layout, target_index, storage_type
    )
    has_source = source_index != NO_STATE_INDEX
    _copy_or_zero(target_recurrent, source_recurrent, layout.state_element_count, has_source)
    conv_state_length = (operands.conv_kernel_size - 1) * layout.conv_dim
    _copy_or_zero(target_conv, source_conv, conv_state_length, has_source)


@jit_inline
def _apply_causal_conv(
    operands: DeltaNetOperands,
    layout: KeyHeadLayout,
    x: Pointer,
    token_count: int,
    conv_inputs: Pointer,
    conv_outputs: Pointer,
) -> None:
    """Apply the convolution and SiLU to `token_count` rows of `x`, and L2-normalize the query and
    the key. The query is also scaled by key_head_dim ** -0.5.

    `conv_inputs` must begin with the channels of the previous `conv_kernel_size - 1` tokens. The
    new tokens' channels are appended to it.
    """
    conv_dim = layout.conv_dim
    values_per_key_head = operands.values_per_key_head
    total_key_dim = operands.num_key_heads * operands.key_head_dim
    total_conv_dim = (
        2 * total_key_dim + operands.num_key_heads * values_per_key_head * operands.value_head_dim
    )
    # Part 0 is the query, part 1 is the key, and the other parts are the values.
    for part in range(2 + values_per_key_head):
        head_dim = operands.key_head_dim
        padded_dim = layout.padded_key_dim
        first_channel = part * layout.padded_key_dim
        x_column = part * total_key_dim + layout.head_index * head_dim
        if part >= 2:
            head_dim = operands.value_head_dim
            padded_dim = layout.padded_value_dim
            first_channel = 2 * layout.padded_key_dim + (part - 2) * padded_dim
            value_head_index = layout.head_index * values_per_key_head + part - 2
            x_column = 2 * total_key_dim + value_head_index * head_dim
        conv_weight = make_pointer(operands.conv_weight, F32) + x_column
        for token in range(token_count):
            window = conv_inputs + token * conv_dim + first_channel
            out = conv_outputs + token * conv_dim + first_channel
            square_sums = splat(0.0)
            for dim in range(0, padded_dim, LANE_COUNT):
                new_input = load_partial(x + token * operands.stride + x_column, dim, head_dim, 0.0)
                store_vector(window + (operands.conv_kernel_size - 1) * conv_dim + dim, new_input)
                accumulator = splat(0.0)
                for tap in range(operands.conv_kernel_size):
                    weight = load_partial(conv_weight + tap * total_conv_dim, dim, head_dim, 0.0)
                    tap_input = load_vector(window + tap * conv_dim + dim)
                    accumulator = fma(tap_input, weight, accumulator)
                activation = accumulator * sigmoid(accumulator)
                store_vector(out + dim, activation)
                square_sums = fma(activation, activation, square_sums)
            if part < 2:
                squared_norm = reduce_sum(square_sums) + L2_EPS
                scale = 1 / math.sqrt(squared_norm * (1 if part else head_dim))
                for dim in range(0, padded_dim, LANE_COUNT):
                    store_vector(out + dim, load_vector(out + dim) * scale)


@jit_inline
def _apply_delta_rule(
    strip: Pointer,
    key_head_dim: int,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    decay: float,
    beta: float,
    prefetch_address: int,
    prefetch_stride: int,
) -> None:
    """Update one `strip` of the state with one token, and overwrite `value` with the output:

        delta = beta * (value - decay * key @ strip)
        strip = decay * strip + outer(key, delta)
        value = query @ strip

    Meanwhile, prefetch `prefetch_stride` bytes per state row, starting at `prefetch_address`.
    """
    # One accumulator for each of the four vectors in a row of the strip.
    sum0 = sum1 = sum2 = sum3 = splat(0.0)
    for dim in range(key_head_dim):
        state_row = strip + dim * STRIP_WIDTH
        key_element = key[dim]
        for offset in range(0, 2 * STRIP_WIDTH, CACHE_LINE_BYTES):
            prefetch(prefetch_address + dim * (prefetch_stride // 2) + offset)
        sum0 = fma(load_vector(state_row), key_element, sum0)
        sum1 = fma(load_vector(state_row + LANE_COUNT), key_element, sum1)
        sum2 = fma(load_vector(state_row + 2 * LANE_COUNT), key_element, sum2)
        sum3 = fma(load_vector(state_row + 3 * LANE_COUNT), key_element, sum3)
    delta0 = fma(sum0, -decay, load_vector(value)) * beta
    delta1 = fma(sum1, -decay, load_vector(value + LANE_COUNT)) * beta
    delta2 = fma(sum2, -decay, load_vector(value + 2 * LANE_COUNT)) * beta
    delta3 = fma(sum3, -decay, load_vector(value + 3 * LANE_COUNT)) * beta

    out0 = out1 = out2 = out3 = splat(0.0)
    for dim in range(key_head_dim):
        state_row = strip + dim * STRIP_WIDTH
        key_element = key[dim]
        query_element = query[dim]
        for offset in range(0, 2 * STRIP_WIDTH, CACHE_LINE_BYTES):
            prefetch(prefetch_address + (key_head_dim + dim) * (prefetch_stride // 2) + offset)
        state0 = _update_state(state_row, decay, key_element, delta0)
        out0 = fma(state0, query_element, out0)
        state1 = _update_state(state_row + LANE_COUNT, decay, key_element, delta1)
        out1 = fma(state1, query_element, out1)
        state2 = _update_state(state_row + 2 * LANE_COUNT, decay, key_element, delta2)
        out2 = fma(state2, query_element, out2)
        state3 = _update_state(state_row + 3 * LANE_COUNT, decay, key_element, delta3)
        out3 = fma(state3, query_element, out3)
    store_vector(value, out0)
    store_vector(value + LANE_COUNT, out1)
    store_vector(value + 2 * LANE_COUNT, out2)
    store_vector(value + 3 * LANE_COUNT, out3)


@jit_inline
def _update_state(state: Pointer, decay: float, key_element: float, delta: Vector) -> Vector:
    """Update one vector of `state` in place, and return its new value."""
    new_state = fma(delta, key_element, load_vector(state) * decay)
    store_vector(state, new_state)
    return new_state


@jit_inline
def _run_value_head(
    operands: DeltaNetOperands,
    layout: KeyHeadLayout,
    head_offset: int,
    recurrent_state: Pointer,
    first_row: int,
    token_count: int,
    conv_outputs: Pointer,
    activation_type: TypeTag,
) -> None:
    """Run `token_count` tokens through value head `head_offset` of the key head, and write its
    output after the gated RMSNorm."""
    conv_dim = layout.conv_dim
    key_head_dim = operands.key_head_dim
    num_value_heads = operands.num_key_heads * operands.values_per_key_head
    value_head_index = layout.head_index * operands.values_per_key_head + head_offset
    value_head_dim = operands.value_head_dim
    # A row of `x` holds the queries, keys and values, then the output gates (z), the beta logits
    # (b) and the decay logits (a).
    gates = (
        make_pointer(operands.x, F32)
        + first_row * operands.stride
        + 2 * operands.num_key_heads * key_head_dim
        + num_value_heads * value_head_dim
    )
    decays = conv_outputs + CHUNK_TOKENS * conv_dim
    betas = conv_outputs + CHUNK_TOKENS * (conv_dim + 1)
    decay_biases = make_pointer(operands.decay_biases, F32)
    decay_rates = make_pointer(operands.decay_rates, F32)
    for token in range(token_count):
        token_gates = gates + token * operands.stride
        head_logits = token_gates + num_value_heads * value_head_dim + value_head_index
        decay_logit = head_logits[num_value_heads] + decay_biases[value_head_index]
        softplus = decay_logit if decay_logit > 20 else math.log1p(math.exp(decay_logit))
        decays[token] = math.exp(decay_rates[value_head_index] * softplus)
        betas[token] = 1 / (1 + math.exp(-head_logits[0]))

    values = conv_outputs + 2 * layout.padded_key_dim + head_offset * layout.padded_value_dim
    # Each token prefetches an equal part of the next strip.
    prefetch_stride = 4 * STRIP_WIDTH // token_count
    for first_dim in range(0, layout.padded_value_dim, STRIP_WIDTH):
        strip = recurrent_state + (head_offset * layout.padded_value_dim + first_dim) * key_head_dim
        for token in range(token_count):
            query = conv_outputs + token * conv_dim
            value = values + token * conv_dim + first_dim
            next_strip_address = get_address(strip + STRIP_WIDTH * key_head_dim)
            prefetch_address = next_strip_address + token * prefetch_stride * key_head_dim
            _apply_delta_rule(
                strip,
                key_head_dim,
                query=query,
                key=query + layout.padded_key_dim,
                value=value,
                decay=decays[token],
                beta=betas[token],
                prefetch_address=prefetch_address,
                prefetch_stride=prefetch_stride,
            )

    norm_weight = make_pointer(operands.norm_weight, F32)
    for token in range(token_count):
        head_output = values + token * conv_dim
        square_sums = splat(0.0)
        for dim in range(0, value_head_dim, LANE_COUNT):
            output = load_vector(head_output + dim)
            square_sums = fma(output, output, square_sums)
        mean_square = reduce_sum(square_sums) / value_head_dim
        inverse_rms = 1 / math.sqrt(mean_square + float_from_bits(operands.eps))
        row_offset = (first_row + token) * operands.out_stride
        column = value_head_index * value_head_dim
        out = make_pointer(operands.out, activation_type) + row_offset + column
        for dim in range(0, value_head_dim, LANE_COUNT):
            gate = load_vector(gates + token * operands.stride + column + dim)
            normed = load_vector(head_output + dim) * inverse_rms * load_vector(norm_weight + dim)
            result = normed * gate * sigmoid(gate)
            store_partial(out, dim, value_head_dim, result, scratch=head_output + dim)


@task_kernel
def delta_net_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Run one key head over one sequence's rows, in chunks that end at each state snapshot."""
    operands = unpack_operands(encoded_op, DeltaNetOperands)
    # Tasks are head-major, so that each thread's task range has a part of every long prefill.
    head_index, sequence_index = divmod(task_index, step.sequence_count)
    layout = _get_head_layout_in_kernel(operands, head_index)
    # The columns: first row, row count, source state index, target state index.
    recurrence = make_pointer(operands.recurrence_table, INT32) + 4 * sequence_index
    snapshot_indices = make_pointer(operands.snapshot_indices, INT32)
    row = np.int64(recurrence[0])
    end_row = recurrence[0] + recurrence[1]
    source_index = recurrence[2]
    target_index = recurrence[3]
    if source_index != target_index:
        _copy_state(operands, layout, source_index, target_index, storage_type)
    recurrent_state, conv_state = _get_state_pointers(operands, layout, target_index, storage_type)
    conv_outputs = thread.scratch
    conv_state_length = (operands.conv_kernel_size - 1) * layout.conv_dim
    conv_inputs_address = get_address(conv_outputs + CHUNK_TOKENS * (layout.conv_dim + 2))
    conv_inputs = make_pointer(conv_inputs_address, storage_type)
    while row < end_row:
        if snapshot_indices[row] != NO_STATE_INDEX:
            _copy_state(operands, layout, target_index, snapshot_indices[row], storage_type)
        token_count = 1
        while (
            token_count < min(CHUNK_TOKENS, end_row - row)
            and snapshot_indices[row + token_count] == NO_STATE_INDEX
        ):
            token_count += 1
        _copy_or_zero(conv_inputs, conv_state, conv_state_length, has_source=True)
        x = make_pointer(operands.x, F32) + row * operands.stride
        _apply_causal_conv(operands, layout, x, token_count, conv_inputs, conv_outputs)
        latest_inputs = conv_inputs + token_count * layout.conv_dim
        _copy_or_zero(conv_state, latest_inputs, conv_state_length, has_source=True)
        for head_offset in range(operands.values_per_key_head):
            _run_value_head(
                operands,
                layout,
                head_offset,
                recurrent_state,
                row,
                token_count,
                conv_outputs,
                activation_type,
            )
        row += token_count
