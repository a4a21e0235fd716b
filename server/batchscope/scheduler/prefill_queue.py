"""The waiting and prefilling sequences, grouped by HTTP request."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from batchscope.scheduler.sequence import Sequence


class PrefillQueue:
    """Requests are in round-robin order. A request's sequences are prefilled one after another, so
    only its first can be running. A preempted sequence prefills its prompt and output again."""

    def __init__(self) -> None:
        self.sequences_by_request: OrderedDict[int, deque[Sequence]] = OrderedDict()

    def __iter__(self) -> Iterator[Sequence]:
        for sequences in self.sequences_by_request.values():
            yield from sequences

    @property
    def prefill_start_position(self) -> int:
        """The position at which the next prefill chunk starts. A waiting sequence may hit the
        prefix cache, so its whole length is assumed, which is the most expensive case."""
        sequence = next(iter(self))
        return sequence.num_computed_tokens if sequence.is_running else sequence.num_tokens

    def append(self, sequence: Sequence) -> None:
        self.sequences_by_request.setdefault(sequence.request_id, deque()).append(sequence)

    def get_first_sequence(self, request_id: int) -> Sequence | None:
        sequences = self.sequences_by_request.get(request_id)
        return sequences[0] if sequences else None

    def requeue_preempted(self, sequence: Sequence) -> None:
        """Moves the sequence to the front, but not ahead of one that its request is prefilling."""
        first_sequence = self.get_first_sequence(sequence.request_id)
        if first_sequence is not sequence:
            index = 1 if first_sequence and first_sequence.is_running else 0
            sequences = self.sequences_by_request.setdefault(sequence.request_id, deque())
            sequences.insert(index, sequence)
        self.sequences_by_request.move_to_end(sequence.request_id, last=False)

    def finish_prefill(self, sequence: Sequence) -> None:
        """Removes the sequence, and moves its request to the back of the queue."""
        self.sequences_by_request.move_to_end(sequence.request_id)
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequences = self.sequences_by_request[sequence.request_id]
        sequences.remove(sequence)
        if not sequences:
            del self.sequences_by_request[sequence.request_id]
