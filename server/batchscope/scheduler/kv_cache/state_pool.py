"""The block pool of a model with linear attention, which also allocates its recurrent states.

A running sequence advances its state in place, at its own state index. A state cannot be rolled
back to an earlier token, so cached KV blocks are usable only up to a snapshot: a copy of the state
at a block boundary. A prefill saves one snapshot near the end of the prompt, for the chat's next
turn, and one at the fork from an earlier prompt, for other requests with the same system prompt.
"""

from collections import OrderedDict
from collections.abc import Iterator

from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, BlockPool, get_block_hash
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX, StateIndices
from batchscope.scheduler.sequence import Sequence, SequenceChunk

# Qwen's chat templates end a prompt with the start of a reasoning block, which later turns omit.
TEMPLATE_SUFFIX_TOKENS = 8
MIN_SHARED_PREFIX_TOKENS = 2 * BLOCK_SIZE  # a snapshot at a fork must save at least this many
INITIAL_MAX_SNAPSHOTS = 16


class HybridBlockPool(BlockPool):
    """Has `max_sequences + num_reserved_states` state indices. Each running sequence holds one, and
    snapshots use the rest. If `num_initial_blocks` is set, as on a CPU, `max_snapshots` grows only
    with demand, since a state takes physical memory only once it is touched."""

    def __init__(
        self,
        num_blocks: int,
        num_initial_blocks: int | None,
        max_sequences: int,
        num_reserved_states: int,
    ) -> None:
        super().__init__(num_blocks, num_initial_blocks)
        num_states = max_sequences + num_reserved_states
        self.num_reserved_states = num_reserved_states
        self.free_state_indices = list(reversed(range(num_states)))
        self.max_snapshots = INITIAL_MAX_SNAPSHOTS if num_initial_blocks else num_states
        self.state_index_by_sequence: dict[Sequence, int] = {}
        # State indices by block hash, least recently used first.
        self.snapshots: OrderedDict[bytes, int] = OrderedDict()
        # Snapshots whose step has not finished, and the sequence that computes each.
        self.pending_snapshots: dict[bytes, Sequence] = {}
        # Snapshots at a fork, which serve more than one chat's next turn.
        self.shared_snapshot_hashes: set[bytes] = set()
        # The position at which each sequence diverges from the cached blocks.
        self.fork_positions: dict[Sequence, int] = {}
        # The initial state of each sequence admitted to the step that is being scheduled.
        self.source_state_indices: dict[Sequence, int] = {}

    def get_cached_blocks(self, sequence: Sequence) -> list[int]:
        """The blocks of the sequence's longest cached prefix that ends at a snapshot."""
        cached_blocks = super().get_cached_blocks(sequence)
        position, state_index = self._find_last_snapshot(sequence, BLOCK_SIZE * len(cached_blocks))
        # A snapshot that the step reads cannot be evicted for a running sequence's state.
        pinned_indices = {*self.source_state_indices.values(), state_index} - {NO_STATE_INDEX}
        if len(pinned_indices) > self.num_reserved_states:
            return []
        return cached_blocks[: position // BLOCK_SIZE]

    def allocate_sequence(self, sequence: Sequence, cached_blocks: list[int]) -> None:
        """Also records the snapshot that the sequence starts from, and its fork position."""
        start = BLOCK_SIZE * len(cached_blocks)
        fork_position = BLOCK_SIZE * len(super().get_cached_blocks(sequence))
        if fork_position - start >= MIN_SHARED_PREFIX_TOKENS:
            self.fork_positions[sequence] = fork_position
            self.max_snapshots += 1
        position, state_index = self._find_last_snapshot(sequence, start)
        self.source_state_indices[sequence] = state_index
        if position:
            block_hash = _get_prefix_hash(sequence, position)
            if block_hash in self.shared_snapshot_hashes:
                self.snapshots.move_to_end(block_hash)
        super().allocate_sequence(sequence, cached_blocks)

    def assign_state_indices(self, chunks: dict[Sequence, SequenceChunk]) -> None:
        pinned_indices = set(self.source_state_indices.values())
        for sequence in chunks:
            if sequence in self.state_index_by_sequence:
                continue
            if self.free_state_indices:
                self.state_index_by_sequence[sequence] = self.free_state_indices.pop()
            else:
                self.state_index_by_sequence[sequence] = self._evict_snapshot(pinned_indices)
        self.max_snapshots = max(
            self.max_snapshots, INITIAL_MAX_SNAPSHOTS + 2 * len(self.state_index_by_sequence)
        )
        for sequence, chunk in chunks.items():
            target = self.state_index_by_sequence[sequence]
            source = self.source_state_indices.pop(sequence, target)
            snapshots = () if chunk.is_decode else self._allocate_snapshots(chunk, pinned_indices)
            chunks[sequence] = chunk._replace(state_indices=StateIndices(source, target, snapshots))

    def commit_state_snapshots(self, chunk: SequenceChunk) -> None:
        if not chunk.state_indices:
            return
        for position, _ in chunk.state_indices.snapshots:
            block_hash = _get_prefix_hash(chunk.sequence, position)
            if self.pending_snapshots.get(block_hash) is chunk.sequence:
                del self.pending_snapshots[block_hash]

    def iter_retry_chunks(
        self, chunk: SequenceChunk, max_chunk_tokens: int
    ) -> Iterator[SequenceChunk]:
        """The failed step may have advanced the state in place, so the first chunks recompute the
        state from the last snapshot."""
        sequence = chunk.sequence
        indices = chunk.state_indices
        if indices and indices.source == indices.target and not sequence.is_finished:
            position, source = self._find_last_snapshot(sequence, chunk.start)
            for start in range(position, chunk.start, max_chunk_tokens):
                yield SequenceChunk(
                    sequence,
                    start=start,
                    end=min(start + max_chunk_tokens, chunk.start),
                    should_sample=False,
                    state_indices=StateIndices(source, indices.target),
                )
                source = indices.target
            chunk = chunk._replace(state_indices=indices._replace(source=source))
        yield chunk

    def free_sequence(self, sequence: Sequence, invalidate_cache: bool = False) -> None:
        """Also frees the sequence's state index and its pending snapshots. With `invalidate_cache`,
        removes every snapshot of a prefix of the sequence."""
        super().free_sequence(sequence, invalidate_cache)
        self.fork_positions.pop(sequence, None)
        self.source_state_indices.pop(sequence, None)
        if sequence in self.state_index_by_sequence:
            self.free_state_indices.append(self.state_index_by_sequence.pop(sequence))
        invalid_hashes = {
            block_hash for block_hash, owner in self.pending_snapshots.items() if owner is sequence
        }
        if invalidate_cache:
            invalid_hashes |= self.snapshots.keys() & sequence.block_hashes
        self.free_state_indices += map(self._remove_snapshot, invalid_hashes)

    def _allocate_snapshots(
        self, chunk: SequenceChunk, pinned_indices: set[int]
    ) -> tuple[tuple[int, int], ...]:
        """Returns the position and state index of each new snapshot within a prefill chunk, and
        adds those state indices to `pinned_indices`."""
        sequence = chunk.sequence
        fork_position = self.fork_positions.get(sequence, 0)
        num_reusable_blocks = (sequence.num_prompt_tokens - TEMPLATE_SUFFIX_TOKENS) // BLOCK_SIZE
        new_snapshots = []
        for position in {fork_position, num_reusable_blocks * BLOCK_SIZE}:
            if not max(1, chunk.start) <= position < chunk.end:
                continue
            block_hash = _get_prefix_hash(sequence, position)
            if block_hash not in self.snapshots:
                if self.free_state_indices and len(self.snapshots) < self.max_snapshots:
                    state_index = self.free_state_indices.pop()
                else:
                    state_index = self._evict_snapshot(pinned_indices)
                if state_index == NO_STATE_INDEX:
                    continue
                self.snapshots[block_hash] = state_index
                self.pending_snapshots[block_hash] = sequence
                pinned_indices.add(state_index)
                new_snapshots.append((position, state_index))
            self.snapshots.move_to_end(block_hash)
            if position == fork_position:
                self.shared_snapshot_hashes.add(block_hash)
        return tuple(new_snapshots)

    def _find_last_snapshot(self, sequence: Sequence, max_position: int) -> tuple[int, int]:
        """Returns the position and state index of the sequence's last committed snapshot at or
        before `max_position`, or (0, NO_STATE_INDEX)."""
        for position in range(max_position - max_position % BLOCK_SIZE, 0, -BLOCK_SIZE):
            block_hash = _get_prefix_hash(sequence, position)
            if block_hash in self.snapshots and block_hash not in self.pending_snapshots:
                return position, self.snapshots[block_hash]
        return 0, NO_STATE_INDEX

    def _evict_snapshot(self, pinned_indices: set[int]) -> int:
        """Removes the least recently used snapshot outside `pinned_indices`, and returns its state
        index, or NO_STATE_INDEX if there is none. An in-flight step may still use that state, but
        finishes before the next step writes to it."""
        for block_hash, state_index in self.snapshots.items():
            if state_index not in pinned_indices:
                return self._remove_snapshot(block_hash)
        return NO_STATE_INDEX

    def _remove_snapshot(self, block_hash: bytes) -> int:
        """Returns the state index that the snapshot held."""
        self.pending_snapshots.pop(block_hash, None)
        self.shared_snapshot_hashes.discard(block_hash)
        return self.snapshots.pop(block_hash)


def _get_prefix_hash(sequence: Sequence, position: int) -> bytes:
    """The hash of the block that ends at `position`, a positive multiple of BLOCK_SIZE."""
    return get_block_hash(sequence, position // BLOCK_SIZE - 1)
