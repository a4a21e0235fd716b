"""Splits a step's attention into tasks of similar length, to balance the load over the SMs."""

from typing import NamedTuple

import numpy as np

from batchscope.backends.batch import ForwardBatch, concatenate_ranges

PARTITION_TOKENS = 256
# A task is a tile's four fields, as in `ForwardBatch.sequence_table`, and then the index of its
# first partition and the index after its last.
TASK_FIELD_COUNT = 6


class SplitKvPartitioner(NamedTuple):
    """Decides which tiles have their context split over several tasks."""

    tile_tokens: int
    target_task_count: int  # enough tasks to occupy the whole GPU
    # The capacity of the buffer of partial results. A split row needs one for each partition.
    max_partial_count: int

    def get_max_task_count(self, token_count: int, sequence_count: int) -> int:
        max_tile_count = min(token_count, sequence_count + token_count // self.tile_tokens)
        return max_tile_count + self.target_task_count

    def __call__(self, batch: ForwardBatch) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tasks, longest first; and for each row the index of its first partial
        result, or -1 if its context is not split."""
        tiles = batch.split_into_tiles(self.tile_tokens)
        row_counts = tiles[:, 1]
        partition_counts = -(-(row_counts + tiles[:, 2]) // PARTITION_TOKENS)
        partitions_per_task = max(1, -(-int(partition_counts.sum()) // self.target_task_count))

        # If the buffer is too small, tiles with few rows have priority: they gain as much from a
        # split, and need fewer partial results.
        priority_order = np.lexsort((-partition_counts, row_counts))
        is_long = partition_counts > partitions_per_task
        partial_counts = np.where(is_long, row_counts * partition_counts, 0)
        partial_ends = np.empty(len(tiles), np.int64)
        partial_ends[priority_order] = np.cumsum(partial_counts[priority_order])
        is_split = (partial_counts > 0) & (partial_ends <= self.max_partial_count)

        task_counts = np.where(is_split, -(-partition_counts // partitions_per_task), 1)
        tile_indices = np.repeat(np.arange(len(tiles)), task_counts)
        split_indices = concatenate_ranges(task_counts)
        tile_partition_counts = partition_counts[tile_indices]
        tile_task_counts = task_counts[tile_indices]
        first_partitions = split_indices * tile_partition_counts // tile_task_counts
        end_partitions = (split_indices + 1) * tile_partition_counts // tile_task_counts
        tasks = np.column_stack([tiles[tile_indices], first_partitions, end_partitions])
        longest_first = np.argsort(first_partitions - end_partitions, kind="stable")

        tile_starts = np.repeat(partial_ends - partial_counts, row_counts)
        row_offsets = concatenate_ranges(row_counts) * np.repeat(partition_counts, row_counts)
        is_row_split = np.repeat(is_split, row_counts)
        return tasks[longest_first], np.where(is_row_split, tile_starts + row_offsets, -1)
