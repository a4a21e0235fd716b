"""The kinds of op in an op list, and the operands of each.

The backend fills the operand tuples with tensors and numbers. `encode_op` turns each operand into
an int64 (a tensor into its address, None into 0, a float into its float32 bits), and kernels get
those int64 values back from `unpack_operands`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from torch import Tensor

from batchscope.backends.cpu.vector import I64

# An op's kind determines how it is split into tasks: see `op_list.count_tasks`.
OP_ROWWISE = 0
OP_GATHER_ROWS = 1
OP_ROPE_AND_CACHE = 2
OP_ATTENTION = 3
OP_SAMPLE = 4
OP_PEAK_FLOPS = 5
OP_LINEAR = 6
OP_LM_HEAD = 7
OP_SINGLE_TASK = 8
OP_EXPERT_MATMUL = 9
OP_DELTA_NET = 10

# The columns of an encoded op.
OP_KIND_COLUMN = 0
KERNEL_ADDRESS_COLUMN = 1
FIRST_OPERAND_COLUMN = 2

Address = Any  # a tensor, an int or None in the backend; an int64 in kernels
NO_WINDOW = 1 << 40  # a sliding window longer than any context


class CopyOperands(NamedTuple):
    """For `embed_kernel` and `gather_rows_kernel`."""

    source: Address
    out: Address
    stride: int


class AddRmsNormOperands(NamedTuple):
    """For `add_rms_norm_kernel`."""

    residual: Address
    hidden_states: Address  # optional
    weight: Address
    out: Address
    stride: int
    hidden_size: int
    eps: float


class QuantizeOperands(NamedTuple):
    """For `quantize_rows_kernel`."""

    x: Address
    stride: int
    input_scales: Address
    group_count: int
    out: Address


class MatmulOperands(NamedTuple):
    """For OP_LINEAR, OP_LM_HEAD (over the gathered rows), OP_EXPERT_MATMUL and OP_PEAK_FLOPS."""

    weight: Address
    panel_count: int
    panel_bytes: int
    group_count: int  # quantization groups per panel; 1 for float weights
    depth: int  # words per column in one group
    x: Address
    bias: Address
    out: Address
    out_stride: int = 0
    gated: bool = False
    expert_count: int = 1  # stacked matrices of `panel_count` panels each
    top_k: int = 1  # experts per row
    expert_segments: Address = None  # as in `RoutingOperands`


class RoutingOperands(NamedTuple):
    """For the MoE routing, sort and combine kernels.

    A pair is a row and one of its `top_k` experts. A pair's sorted index is its index after all
    pairs are sorted by expert.
    """

    router_logits: Address
    router_logits_stride: int
    expert_count: int
    top_k: int
    renormalize: bool
    topk_ids: Address  # per pair: the expert index
    topk_weights: Address  # per pair: the routing weight
    sorted_indices: Address  # per pair: the sorted index
    # The number of active experts; then (first sorted index, expert index) for each active expert;
    # then the number of pairs.
    expert_segments: Address
    active_expert_count: Address
    expert_outputs: Address  # one row per sorted index
    shared_output: Address  # optional
    out: Address
    stride: int


class PermuteOperands(NamedTuple):
    """For `permute_inputs_kernel`."""

    x: Address
    stride: int
    is_input_sorted: bool  # `x` has one row per sorted index, instead of one per token
    top_k: int
    topk_ids: Address
    sorted_indices: Address
    input_scales: Address  # per expert
    group_count: int
    out: Address


class DeltaNetOperands(NamedTuple):
    """For `delta_net_kernel`."""

    x: Address
    stride: int
    # The two results of `ForwardBatch.build_recurrence_tables`.
    recurrence_table: Address
    snapshot_indices: Address
    conv_weight: Address
    decay_rates: Address
    decay_biases: Address
    norm_weight: Address
    eps: float
    recurrent_states: Address
    conv_states: Address
    recurrent_state_stride: int  # elements per state index
    conv_state_stride: int
    out: Address
    out_stride: int
    num_key_heads: int
    values_per_key_head: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int


class AttentionOperands(NamedTuple):
    """For OP_ROPE_AND_CACHE and OP_ATTENTION."""

    qkv: Address
    qkv_stride: int
    query_norm: Address
    key_norm: Address
    eps: float
    cos_sin_cache: Address
    queries: Address
    # Optional. `key_bias` is subtracted from the keys before they are cached, and the matmul of
    # `bias_queries` and `rope_panels` adds its contribution back to the scores.
    key_bias: Address
    bias_queries: Address
    rope_panels: Address
    kv_cache: Address
    block_bytes: int
    page_bytes: int  # one KV head's keys and values in one block
    out: Address
    out_stride: int
    num_kv_heads: int
    queries_per_kv_head: int
    head_dim: int
    padded_head_dim: int
    gated: bool
    sliding_window: int = NO_WINDOW


class SamplingOperands(NamedTuple):
    """For `sample_kernel`."""

    logits: Address
    stride: int
    vocab_size: int
    sampling_metadata: Address
    mask_addresses: Address  # optional; per row, the address of its token bitmask, or 0
    out: Address


MAX_OPERANDS = max(len(AttentionOperands._fields), len(DeltaNetOperands._fields))


def _encode_operand(operand: Tensor | float | None) -> int:
    if isinstance(operand, float):
        return int(np.float32(operand).view(np.int32))
    if isinstance(operand, Tensor):
        return operand.data_ptr()
    return operand or 0


def encode_op(op_kind: int, kernel_address: int, operands: tuple) -> list[int]:
    """Return one row of an op list, padded with zeros to MAX_OPERANDS operands."""
    padding = [0] * (MAX_OPERANDS - len(operands))
    return [op_kind, kernel_address, *map(_encode_operand, operands), *padding]


@intrinsic
def unpack_operands(
    typing_context: Context, encoded_op: types.CPointer, operands_class: types.NamedTupleClass
) -> tuple[Signature, Callable]:
    """Load the operands from the op list row at `encoded_op`, as an `operands_class` of int64."""
    operand_count = len(operands_class.instance_class._fields)
    tuple_type = types.NamedUniTuple(types.int64, operand_count, operands_class.instance_class)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        operands = [
            builder.load(builder.gep(arguments[0], [I64(FIRST_OPERAND_COLUMN + index)]))
            for index in range(operand_count)
        ]
        return context.make_tuple(builder, tuple_type, operands)

    return tuple_type(encoded_op, operands_class), generate_code
