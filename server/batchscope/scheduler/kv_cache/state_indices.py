"""Where a step reads and writes one sequence's linear-attention state."""

from typing import NamedTuple

NO_STATE_INDEX = -1


class StateIndices(NamedTuple):
    """Indices into the state cache. One index holds a sequence's state for every layer."""

    source: int  # the state before the step; NO_STATE_INDEX at position 0, where it is all zeros
    target: int  # receives the state after the step
    # Pairs of a position and the index that receives a copy of the state before that position.
    snapshots: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_state_index(cls, state_index: int, position: int) -> "StateIndices":
        """For a chunk that starts at `position` and advances `state_index` in place."""
        return cls(source=state_index if position else NO_STATE_INDEX, target=state_index)
