"""Captures and replays the CUDA graphs, and fills their static input buffers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cuda.buckets import list_bucket_sizes, round_up_to_bucket
from batchscope.backends.cuda.split_kv import TASK_FIELD_COUNT, SplitKvPartitioner
from batchscope.backends.device import ContextFactory, Device
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import get_num_required_blocks

# The LM head is as large as several layers, and most prompt rows do not need it. So steps of up to
# SMALL_HEAD_MAX_TOKENS tokens have a second graph, with only SMALL_HEAD_LOGIT_ROWS logit rows.
SMALL_HEAD_LOGIT_ROWS = 64
SMALL_HEAD_MAX_TOKENS = 1024
RECURRENCE_FIELD_COUNT = 4


class GraphInputs(NamedTuple):
    """A padded batch, as flat int32 views of the static input buffers."""

    token_ids: Tensor
    positions: Tensor
    slot_mapping: Tensor  # -1 for padding
    first_partial_indices: Tensor  # this and `attention_tasks` are from `SplitKvPartitioner`
    logit_indices: Tensor
    attention_tasks: Tensor
    # The next three are empty without linear attention. See `ForwardBatch.build_recurrence_tables`.
    snapshot_indices: Tensor
    sequence_indices: Tensor  # each row's index into `recurrence_table`
    recurrence_table: Tensor
    block_tables: Tensor


class GraphSize(NamedTuple):
    token_count: int
    logit_row_count: int


class CudaGraphRunner:
    """Keeps one graph for each `GraphSize`, which serves any mix of prefill and decode rows."""

    def __init__(
        self,
        device: Device,
        step_limits: StepLimits,
        partitioner: SplitKvPartitioner,
        has_recurrent_layers: bool,
        warm_up_context: ContextFactory,
    ) -> None:
        self.device = device
        self.step_limits = step_limits
        self.partitioner = partitioner
        self.has_recurrent_layers = has_recurrent_layers
        self.warm_up_context = warm_up_context
        max_size = self.get_graph_size(step_limits.max_tokens, step_limits.max_logit_rows)
        max_blocks_per_sequence = get_num_required_blocks(step_limits.max_context_tokens)
        block_tables_length = step_limits.max_sequences * max_blocks_per_sequence
        packed_length = self._get_field_offsets(max_size)[-1] + block_tables_length
        allocate_zeros = partial(torch.zeros, dtype=torch.int32, device=device.device_type)
        self.token_ids = allocate_zeros(max_size.token_count)
        self.packed_inputs = allocate_zeros(packed_length)  # the other fields of `GraphInputs`
        self.replay_by_size: dict[GraphSize, Callable[[], object]] = {}

    def get_graph_size(self, token_count: int, logit_row_count: int) -> GraphSize:
        """Returns the size of the graph that runs a step with these counts."""
        token_count = round_up_to_bucket(token_count)
        max_logit_rows = min(token_count, round_up_to_bucket(self.step_limits.max_logit_rows))
        if logit_row_count <= SMALL_HEAD_LOGIT_ROWS and token_count <= SMALL_HEAD_MAX_TOKENS:
            max_logit_rows = min(max_logit_rows, SMALL_HEAD_LOGIT_ROWS)
        return GraphSize(token_count=token_count, logit_row_count=max_logit_rows)

    def capture_all(self, forward: Callable[[GraphInputs], object]) -> None:
        sizes = {
            self.get_graph_size(token_count, logit_row_count)
            for token_count in list_bucket_sizes(self.step_limits.max_tokens)
            for logit_row_count in (1, self.step_limits.max_logit_rows)
        }
        for size in sorted(sizes, reverse=True):  # the largest first: the rest reuse its memory
            self._capture_graph(forward, size)

    def run_forward(
        self, forward: Callable[[GraphInputs], object], token_ids: Tensor, batch: ForwardBatch
    ) -> None:
        """Replays the graph for `batch`, after capturing it if necessary."""
        size = self.get_graph_size(len(token_ids), len(batch.logit_indices))
        if size not in self.replay_by_size:
            self._capture_graph(forward, size)
        self.upload_batch(batch, size)
        self.token_ids[: len(token_ids)] = token_ids
        self.replay_by_size[size]()

    def upload_batch(self, batch: ForwardBatch, size: GraphSize) -> None:
        """Uploads everything but the token ids in one copy. A padding row has no slot, partial
        result, task or recurrence, so it neither reads nor writes the KV cache or any state."""
        tasks, first_partial_indices = self.partitioner(batch)
        positions, slot_mapping = batch.get_positions_and_slots()
        fields = [
            positions,
            slot_mapping,
            first_partial_indices,
            batch.logit_indices,
            tasks.ravel(),
        ]
        if self.has_recurrent_layers:
            recurrence_table, snapshot_indices = batch.build_recurrence_tables()
            sequence_indices = np.repeat(np.arange(len(recurrence_table)), recurrence_table[:, 1])
            fields += [snapshot_indices, sequence_indices, recurrence_table.ravel()]
        offsets = self._get_field_offsets(size)
        packed = np.zeros(offsets[-1] + len(batch.block_tables), np.int32)
        packed[offsets[1] : offsets[3]] = -1  # pads `slot_mapping` and `first_partial_indices`
        packed[offsets[-1] :] = batch.block_tables
        for field, offset in zip(fields, offsets):
            packed[offset : offset + len(field)] = field
        self.packed_inputs[: len(packed)] = self.device.upload(packed)

    def get_inputs(self, size: GraphSize) -> GraphInputs:
        *offsets, block_tables_offset = self._get_field_offsets(size)
        fields = [self.token_ids[: size.token_count]]
        for offset, length in zip(offsets, self._get_field_lengths(size)):
            fields.append(self.packed_inputs[offset : offset + length])
        fields.append(self.packed_inputs[block_tables_offset:])
        return GraphInputs(*fields)

    def _capture_graph(self, forward: Callable[[GraphInputs], object], size: GraphSize) -> None:
        self.upload_batch(ForwardBatch.from_chunks([], logit_indices=[]), size)
        run_forward = partial(forward, self.get_inputs(size))
        self.replay_by_size[size] = self.device.capture_graph(run_forward, self.warm_up_context)

    def _get_field_lengths(self, size: GraphSize) -> list[int]:
        max_sequences = self.step_limits.max_sequences
        max_task_count = self.partitioner.get_max_task_count(size.token_count, max_sequences)
        recurrent_row_count = size.token_count if self.has_recurrent_layers else 0
        return [
            size.token_count,  # positions
            size.token_count,  # slot_mapping
            size.token_count,  # first_partial_indices
            size.logit_row_count,  # logit_indices
            TASK_FIELD_COUNT * max_task_count,  # attention_tasks
            recurrent_row_count,  # snapshot_indices
            recurrent_row_count,  # sequence_indices
            RECURRENCE_FIELD_COUNT * min(recurrent_row_count, max_sequences),  # recurrence_table
        ]

    def _get_field_offsets(self, size: GraphSize) -> list[int]:
        """Returns each field's offset in `packed_inputs`. The last is that of `block_tables`."""
        # Fields are 16-byte aligned, or Triton would compile each kernel once per alignment.
        aligned_lengths = [-(-length // 4) * 4 for length in self._get_field_lengths(size)]
        return [0, *np.cumsum(aligned_lengths).tolist()]
