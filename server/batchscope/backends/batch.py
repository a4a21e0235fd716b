"""One step's input, as flat arrays on the host."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX, StateIndices


class ForwardBatch(NamedTuple):
    """The tokens of all scheduled sequences, concatenated, with one row for each token."""

    token_ids: np.ndarray  # per row; -1 - i stands for the previous step's i-th sampled token
    # Per sequence: first row, row count, first position, and offset into `block_tables`.
    sequence_table: np.ndarray
    block_tables: np.ndarray  # every sequence's block table, concatenated
    logit_indices: np.ndarray  # the rows that need logits
    state_indices: Sequence[StateIndices] = ()  # per sequence; if empty, sequence i uses state i

    @classmethod
    def from_chunks(
        cls,
        chunks: Iterable[tuple[array, int, array]],
        logit_indices: Sequence[int],
        state_indices: Sequence[StateIndices] = (),
    ) -> "ForwardBatch":
        """Each chunk is a sequence's new token ids, their first position, and its block table."""
        token_ids = array("i")
        sequence_table = array("i")
        block_tables = array("i")
        for new_token_ids, first_position, block_table in chunks:
            sequence_table.extend(
                (len(token_ids), len(new_token_ids), first_position, len(block_tables))
            )
            token_ids.extend(new_token_ids)
            block_tables.extend(block_table)
        return cls(
            token_ids=np.asarray(token_ids, np.int32),
            sequence_table=np.asarray(sequence_table, np.int32).reshape(-1, 4),
            block_tables=np.asarray(block_tables, np.int32),
            logit_indices=np.asarray(logit_indices, np.int32),
            state_indices=state_indices,
        )

    def split_into_tiles(self, tile_tokens: int) -> np.ndarray:
        """Returns `sequence_table` with each sequence split into tiles of <= `tile_tokens` rows."""
        if len(self.sequence_table) == len(self.token_ids):
            return self.sequence_table
        tile_counts = -(-self.sequence_table[:, 1] // tile_tokens)
        tiles = np.repeat(self.sequence_table, tile_counts, axis=0)
        offsets = tile_tokens * concatenate_ranges(tile_counts)
        tiles[:, 0] += offsets
        tiles[:, 1] = np.minimum(tiles[:, 1] - offsets, tile_tokens)
        tiles[:, 2] += offsets
        return tiles

    def get_positions_and_slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's position in its sequence, and its slot in the KV cache."""
        _, _, positions, table_offsets = self.split_into_tiles(1).T
        block_ids = self.block_tables[table_offsets + positions // BLOCK_SIZE]
        return positions, block_ids * BLOCK_SIZE + positions % BLOCK_SIZE

    def build_recurrence_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two int32 arrays for linear attention.

        Per sequence: first row, row count, source state index and target state index. Per row: the
        index that receives a snapshot of the state before that row, or NO_STATE_INDEX."""
        recurrence_table = self.sequence_table.copy()
        snapshot_indices = np.full(len(self.token_ids), NO_STATE_INDEX, np.int32)
        for batch_index, entry in enumerate(self.sequence_table.tolist()):
            first_row, _, first_position, _ = entry
            if self.state_indices:
                state_indices = self.state_indices[batch_index]
            else:
                state_indices = StateIndices.from_state_index(batch_index, first_position)
            recurrence_table[batch_index, 2:] = state_indices.source, state_indices.target
            for position, state_index in state_indices.snapshots:
                snapshot_indices[first_row + position - first_position] = state_index
        return recurrence_table, snapshot_indices


def concatenate_ranges(counts: np.ndarray) -> np.ndarray:
    """Returns the concatenation of range(count) for each count in `counts`."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
