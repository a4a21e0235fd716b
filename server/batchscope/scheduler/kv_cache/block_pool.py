"""The paged KV cache's block allocator, with reference counts and the prefix cache."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

from batchscope.scheduler.sequence import Sequence, SequenceChunk

BLOCK_SIZE = 32  # tokens


def get_num_required_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def get_block_hash(sequence: Sequence, block_index: int) -> bytes:
    """A hash of the cache salt and of every token up to the end of this block."""
    block_hashes = sequence.block_hashes
    while len(block_hashes) <= block_index:
        if block_hashes:
            parent_hash = block_hashes[-1]
        else:
            parent_hash = b"salt " + sequence.sampling_params.cache_salt.encode()
        start = len(block_hashes) * BLOCK_SIZE
        token_bytes = sequence.token_ids[start : start + BLOCK_SIZE].tobytes()
        block_hashes.append(hashlib.sha256(parent_hash + token_bytes).digest())
    return block_hashes[block_index]


class BlockPool:
    """A block is used (referenced by a sequence), evictable (unreferenced, but in the prefix
    cache), free, or not yet resident.

    On a CPU, a block takes physical memory, or is resident, only from its first use. So beyond
    `num_initial_blocks`, the prefix cache grows only by as many blocks as were evicted and then
    requested again.
    """

    def __init__(self, num_blocks: int, num_initial_blocks: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.ref_counts: dict[int, int] = {}  # of the used blocks
        self.num_shared_refs = 0  # references beyond each block's first
        self.evictable_blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.free_blocks: list[int] = []
        self.hash_to_block_id: dict[bytes, int] = {}
        self.block_id_to_hash: dict[int, bytes] = {}

        self.num_resident_blocks = 0
        self.num_initial_blocks = num_blocks if num_initial_blocks is None else num_initial_blocks
        self.min_evictable_blocks = 0  # up to this count, memory grows and nothing is evicted
        self.evicted_hashes: OrderedDict[bytes, bool] = OrderedDict()  # an ordered set

    @property
    def num_used_blocks(self) -> int:
        return len(self.ref_counts)

    def get_cached_blocks(self, sequence: Sequence) -> list[int]:
        """The blocks of the sequence's longest prefix that is in the prefix cache."""
        cached_blocks = []
        for block_index in range(sequence.max_cache_hit_tokens // BLOCK_SIZE):
            block_id = self.hash_to_block_id.get(get_block_hash(sequence, block_index))
            if block_id is None:
                break
            cached_blocks.append(block_id)
        return cached_blocks

    def get_num_blocks_to_allocate(self, sequence: Sequence, cached_blocks: list[int]) -> int:
        """By how much `num_used_blocks` would grow if the sequence were admitted."""
        num_already_used = sum(block_id in self.ref_counts for block_id in cached_blocks)
        return get_num_required_blocks(sequence.num_tokens) - num_already_used

    def get_num_sequences_to_preempt(
        self, sequences: list[Sequence], num_blocks_needed: int, pinned_blocks: list[int]
    ) -> int:
        """How many of `sequences`, in order, must be preempted to free `num_blocks_needed` blocks
        other than `pinned_blocks`. Returns len(sequences) + 1 if all of them are not enough."""
        dropped_refs = Counter(dict.fromkeys(pinned_blocks, -1))
        for count, sequence in enumerate(sequences):
            if num_blocks_needed <= 0:
                return count
            dropped_refs.update(sequence.block_table)
            for block_id in sequence.block_table:
                if dropped_refs[block_id] == self.ref_counts[block_id]:
                    num_blocks_needed -= 1
        return len(sequences) + 1 if num_blocks_needed > 0 else len(sequences)

    def allocate_sequence(self, sequence: Sequence, cached_blocks: list[int]) -> None:
        """Allocates blocks for all of `sequence`. Tokens in `cached_blocks` count as computed."""
        for block_id in cached_blocks:
            self.evictable_blocks.pop(block_id, None)
            if block_id in self.ref_counts:
                self.num_shared_refs += 1
            self.ref_counts[block_id] = self.ref_counts.get(block_id, 0) + 1
        if self.evicted_hashes:
            # A miss on a recently evicted block shows that the cache is too small, so it grows.
            num_cacheable_blocks = sequence.max_cache_hit_tokens // BLOCK_SIZE
            for block_index in range(len(cached_blocks), num_cacheable_blocks):
                if self.evicted_hashes.pop(get_block_hash(sequence, block_index), False):
                    self.min_evictable_blocks += 1
        sequence.block_table.extend(cached_blocks)
        sequence.num_cached_blocks = len(cached_blocks)
        sequence.num_computed_tokens = len(cached_blocks) * BLOCK_SIZE
        self.try_append_blocks(sequence, self.num_blocks)

    def try_append_blocks(
        self, sequence: Sequence, block_limit: int, num_draft_tokens: int = 0
    ) -> bool:
        """Extends the block table to cover the sequence and `num_draft_tokens` more. Returns False,
        and changes nothing, if `num_used_blocks` would exceed `block_limit`."""
        num_required_blocks = get_num_required_blocks(sequence.num_tokens + num_draft_tokens)
        num_new_blocks = num_required_blocks - len(sequence.block_table)
        if num_new_blocks > 0 and self.num_used_blocks + num_new_blocks > block_limit:
            return False
        for _ in range(num_new_blocks):
            block_id = self._allocate_block()
            self.ref_counts[block_id] = 1
            sequence.block_table.append(block_id)
        return True

    def cache_full_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        """Adds the full, computed blocks of the first `num_tokens` tokens to the prefix cache."""
        num_full_blocks = min(num_tokens, sequence.num_computed_tokens) // BLOCK_SIZE
        for block_index in range(sequence.num_cached_blocks, num_full_blocks):
            block_hash = get_block_hash(sequence, block_index)
            block_id = sequence.block_table[block_index]
            if self.hash_to_block_id.setdefault(block_hash, block_id) == block_id:
                self.block_id_to_hash[block_id] = block_hash
            sequence.num_cached_blocks = block_index + 1

    def free_sequence(self, sequence: Sequence, invalidate_cache: bool = False) -> None:
        """Drops the sequence's references. Its cached blocks stay in the prefix cache, unless
        `invalidate_cache` is set."""
        # Last block first, so that the start of a prompt is evicted last.
        for block_id in reversed(sequence.block_table):
            if invalidate_cache:
                self._uncache_block(block_id)
            self.ref_counts[block_id] -= 1
            if self.ref_counts[block_id]:
                self.num_shared_refs -= 1
                continue
            del self.ref_counts[block_id]
            if block_id in self.block_id_to_hash:
                self.evictable_blocks[block_id] = None
            else:
                self.free_blocks.append(block_id)
        del sequence.block_table[:]
        sequence.num_computed_tokens = 0
        sequence.num_cached_blocks = 0

    def count_shared_context_tokens(self, sequences: Collection[Sequence]) -> int:
        """The tokens in these sequences' block tables, less those in their distinct blocks."""
        if not self.num_shared_refs:
            return 0
        block_tables = [sequence.block_table for sequence in sequences]
        num_distinct_blocks = len(set().union(*block_tables))
        return BLOCK_SIZE * (sum(map(len, block_tables)) - num_distinct_blocks)

    # HybridBlockPool overrides the next three, for models with linear attention.

    def assign_state_indices(self, chunks: dict[Sequence, SequenceChunk]) -> None:
        """Sets the `state_indices` of a step's chunks."""

    def commit_state_snapshots(self, chunk: SequenceChunk) -> None:
        """Makes the state snapshots of a computed chunk available to other sequences."""

    def iter_retry_chunks(
        self, chunk: SequenceChunk, max_chunk_tokens: int
    ) -> Iterator[SequenceChunk]:
        """Yields the chunks to run, one step each, in place of a chunk whose step failed."""
        yield chunk

    def _allocate_block(self) -> int:
        if self.free_blocks:
            return self.free_blocks.pop()
        should_grow = (
            self.num_resident_blocks < self.num_initial_blocks
            or len(self.evictable_blocks) <= self.min_evictable_blocks
        )
        if should_grow and self.num_resident_blocks < self.num_blocks:
            self.num_resident_blocks += 1
            return self.num_resident_blocks - 1

        block_id, _ = self.evictable_blocks.popitem(last=False)
        self.evicted_hashes[self.block_id_to_hash[block_id]] = True
        if len(self.evicted_hashes) > self.num_blocks:
            self.evicted_hashes.popitem(last=False)
        self._uncache_block(block_id)
        return block_id

    def _uncache_block(self, block_id: int) -> None:
        if block_hash := self.block_id_to_hash.pop(block_id, None):
            del self.hash_to_block_id[block_hash]
