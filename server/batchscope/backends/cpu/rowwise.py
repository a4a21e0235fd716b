"""The row-wise ops: embedding, RMSNorm, input quantization and row gather.

A task is up to TILE_HEIGHT rows. Buffer rows are zero-padded to whole quantization groups.
"""

import math

from batchscope.backends.cpu.matmul import get_panel_length
from batchscope.backends.cpu.operands import (
    AddRmsNormOperands,
    CopyOperands,
    QuantizeOperands,
    unpack_operands,
)
from batchscope.backends.cpu.quantized import (
    SCALES_BYTES,
    TRAILER_BYTES,
    apply_hadamard_in_place,
    get_zero_point,
    quantize_inputs,
)
from batchscope.backends.cpu.tasks import StepContext, ThreadContext, task_kernel
from batchscope.backends.cpu.tile import PANEL_WIDTH, TILE_HEIGHT, get_panel_index
from batchscope.backends.cpu.vector import (
    BF16,
    F32,
    INT32,
    LANE_COUNT,
    Pointer,
    TypeTag,
    dispatch_by_format,
    float_from_bits,
    fma,
    get_address,
    get_elements_per_word,
    jit_inline,
    load_scalar,
    load_vector,
    make_pointer,
    reduce_sum,
    splat,
    store_vector,
)
from batchscope.model_config.formats import HADAMARD_SIZE, INT4

INT4_GROUP_SIZE = INT4.group_size


@jit_inline
def get_task_rows(task_index: int, row_count: int) -> range:
    return range(task_index * TILE_HEIGHT, min(row_count, (task_index + 1) * TILE_HEIGHT))


@jit_inline
def _load_float_embedding(table: Pointer, token_id: int, row_length: int, out: Pointer) -> None:
    panel = table + token_id // PANEL_WIDTH * PANEL_WIDTH * row_length
    for dim in range(row_length):
        column = token_id % PANEL_WIDTH
        out[dim] = load_scalar(panel + get_panel_index(panel, dim, column))


@jit_inline
def _load_quantized_embedding(table: Pointer, token_id: int, row_length: int, out: Pointer) -> None:
    """Dequantize one row of an int8 `table`, and invert its Hadamard transform."""
    for first_dim in range(0, row_length, HADAMARD_SIZE):
        group_index = (token_id // PANEL_WIDTH * row_length + first_dim) // HADAMARD_SIZE
        group = table + group_index * get_panel_length(table, depth=HADAMARD_SIZE // 4)
        scale = load_scalar(make_pointer(get_address(group), BF16) + token_id % PANEL_WIDTH)
        for dim in range(HADAMARD_SIZE):
            stored_value = group[SCALES_BYTES + get_panel_index(group, dim, token_id % PANEL_WIDTH)]
            # The XOR subtracts a zero point of 128 from a byte that was loaded as signed.
            out[first_dim + dim] = scale * (stored_value ^ -get_zero_point(table))
        apply_hadamard_in_place(out + first_dim, HADAMARD_SIZE)


_load_embedding = dispatch_by_format(_load_float_embedding, _load_quantized_embedding)


@task_kernel
def embed_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Read each token's embedding from one column of a panel. The table has the layout of the LM
    head, so tied embeddings are stored only once."""
    operands = unpack_operands(encoded_op, CopyOperands)
    for row in get_task_rows(task_index, step.row_count):
        out = make_pointer(operands.out, F32) + row * operands.stride
        table = make_pointer(operands.source, storage_type)
        _load_embedding(table, step.token_ids[row], operands.stride, out)


@task_kernel
def add_rms_norm_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Add `hidden_states`, if present, to `residual` in place, and write its RMSNorm to `out`."""
    operands = unpack_operands(encoded_op, AddRmsNormOperands)
    for row in get_task_rows(task_index, step.row_count):
        row_offset = row * operands.stride
        residual = make_pointer(operands.residual, F32) + row_offset
        square_sums = splat(0.0)
        for dim in range(0, operands.stride, LANE_COUNT):
            value = load_vector(residual + dim)
            if operands.hidden_states:
                hidden_states = make_pointer(operands.hidden_states, F32) + row_offset
                value = value + load_vector(hidden_states + dim)
                store_vector(residual + dim, value)
            square_sums = fma(value, value, square_sums)
        mean_square = reduce_sum(square_sums) / operands.hidden_size
        inverse_rms = 1 / math.sqrt(mean_square + float_from_bits(operands.eps))
        out = make_pointer(operands.out, activation_type) + row_offset
        weight = make_pointer(operands.weight, F32)
        for dim in range(0, operands.stride, LANE_COUNT):
            normalized = load_vector(residual + dim) * inverse_rms
            store_vector(out + dim, normalized * load_vector(weight + dim))


@jit_inline
def get_group_size(storage_type: TypeTag) -> int:
    """Return the quantization group size of int4 or int8 weights."""
    return INT4_GROUP_SIZE if get_elements_per_word(storage_type) == 8 else HADAMARD_SIZE


@jit_inline
def quantize_row(
    out: Pointer, x: Pointer, group_count: int, input_scales: Pointer, scratch: Pointer
) -> None:
    """Quantize the row `x` for a matmul with weights of the element type of `out`.

    For int8 weights, `x` first gets a Hadamard transform. For int4 weights, `x` is first multiplied
    by `input_scales`.
    """
    group_size = get_group_size(out)
    is_int4 = get_elements_per_word(out) == 8
    for group_start in range(0, group_count * group_size, group_size):
        for offset in range(0, group_size, LANE_COUNT):
            value = load_vector(x + group_start + offset)
            if is_int4:
                value = value * load_vector(input_scales + group_start + offset)
            store_vector(scratch + group_start + offset, value)
        if not is_int4:
            apply_hadamard_in_place(scratch + group_start, HADAMARD_SIZE)
    quantize_inputs(scratch, group_size, group_count, out)


@task_kernel
def quantize_rows_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    operands = unpack_operands(encoded_op, QuantizeOperands)
    group_bytes = get_group_size(storage_type) + TRAILER_BYTES
    for row in get_task_rows(task_index, step.row_count):
        x = make_pointer(operands.x, activation_type) + row * operands.stride
        out = make_pointer(operands.out, storage_type) + row * operands.group_count * group_bytes
        input_scales = make_pointer(operands.input_scales, F32)
        quantize_row(out, x, operands.group_count, input_scales, thread.scratch)


@task_kernel
def gather_rows_kernel(
    encoded_op: Pointer,
    step: StepContext,
    task_index: int,
    thread: ThreadContext,
    activation_type: TypeTag,
    storage_type: TypeTag,
) -> None:
    """Copy the rows at `step.logit_indices`, as `stride` 32-bit words of any number format."""
    operands = unpack_operands(encoded_op, CopyOperands)
    for row in get_task_rows(task_index, len(step.logit_indices)):
        source = make_pointer(operands.source, INT32) + step.logit_indices[row] * operands.stride
        out = make_pointer(operands.out, INT32) + row * operands.stride
        for word_index in range(operands.stride):
            out[word_index] = source[word_index]
