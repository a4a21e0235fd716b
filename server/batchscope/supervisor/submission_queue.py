"""Queues sequences until the engine can take them, and finds a sequence that keeps crashing it.

A crash increments the `crash_count` of every running sequence, and new tokens reset the count. Most
crashes are not caused by a sequence, so after one crash all sequences are resubmitted at once.
After two, a sequence is quarantined and gets an isolated retry: it runs alone for two tokens. A
third crash is therefore caused by that sequence.
"""

from array import array
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from batchscope.protocol import AddSequenceRequest, SequenceOutput

ISOLATED_RETRY_TOKENS = 2  # with overlap, a step's token is lost when the next step crashes
QUARANTINE_CRASH_COUNT = 2
MAX_CRASH_COUNT = 3


@dataclass(eq=False, slots=True)
class SupervisedSequence:
    """The state that is needed to resubmit a sequence to a restarted engine."""

    add_request: AddSequenceRequest  # with empty `token_ids`
    prompt_token_ids: array  # shared by the choices of one prompt
    output_token_ids: array = field(default_factory=lambda: array("i"))
    is_sent: bool = False
    is_running: bool = False
    crash_count: int = 0
    crash_count_reset_length: int = 0  # the output length at which `crash_count` is reset

    def prepare_add_request(self, is_isolated_retry: bool) -> AddSequenceRequest:
        """Marks the sequence as sent, and returns a request that resumes from its last token."""
        self.is_sent = True
        self.crash_count_reset_length = len(self.output_token_ids) + ISOLATED_RETRY_TOKENS
        sampling_params = self.add_request.sampling_params
        if is_isolated_retry:
            max_tokens = min(sampling_params.max_tokens, self.crash_count_reset_length)
            sampling_params = replace(sampling_params, max_tokens=max_tokens)
        return replace(
            self.add_request,
            token_ids=bytearray(self.prompt_token_ids + self.output_token_ids),
            sampling_params=sampling_params,
        )

    @property
    def max_total_tokens(self) -> int:
        return len(self.prompt_token_ids) + self.add_request.sampling_params.max_tokens

    def record_output(self, output: SequenceOutput) -> None:
        """Records the sequence's progress.

        Clears `output.finish_reason` if only an isolated retry has ended, and not the sequence.
        """
        self.add_request.num_prompt_logprobs += len(output.logprobs)
        if output.token_id is not None:
            self.output_token_ids.append(output.token_id)
            self.add_request.num_prompt_logprobs = len(self.prompt_token_ids) - 1
        if len(self.output_token_ids) == self.crash_count_reset_length:
            self.crash_count = 0
            max_tokens = self.add_request.sampling_params.max_tokens
            if output.finish_reason == "length" and self.crash_count_reset_length < max_tokens:
                output.finish_reason = None
                self.mark_unsent()

    def mark_unsent(self) -> None:
        self.is_sent = False
        self.is_running = False


class SubmissionQueue:
    """The sequences that have not been sent to the engine.

    HTTP requests are served round-robin, so that a new request does not wait behind all the
    sequences of a large one.
    """

    def __init__(self) -> None:
        self.sequences_by_request: OrderedDict[int, deque[SupervisedSequence]] = OrderedDict()
        self.quarantined_sequences: deque[SupervisedSequence] = deque()
        # These have passed their isolated retry, and wait until the quarantine is empty.
        self.released_sequences: deque[SupervisedSequence] = deque()
        self.isolated_sequence: SupervisedSequence | None = None
        self.is_retrying_quarantined = False  # whether `isolated_sequence` came from the quarantine

    def add(self, sequence: SupervisedSequence) -> None:
        request_id = sequence.add_request.request_id
        self.sequences_by_request.setdefault(request_id, deque()).append(sequence)

    def discard(self, sequence: SupervisedSequence) -> None:
        if sequence is self.isolated_sequence:
            self.isolated_sequence = None
        elif not sequence.is_sent:
            request_id = sequence.add_request.request_id
            request_sequences = self.sequences_by_request.get(request_id, deque())
            for queue in (self.quarantined_sequences, self.released_sequences, request_sequences):
                if sequence in queue:
                    queue.remove(sequence)
            if not request_sequences:
                self.sequences_by_request.pop(request_id, None)

    def pop_next_add_request(self) -> AddSequenceRequest | None:
        """Returns None if the queue is empty or an isolated retry is in progress.

        While any sequence is quarantined, isolated retries alternate between quarantined sequences
        and the others, so that new requests still get their first tokens.
        """
        if self.isolated_sequence:
            if self.isolated_sequence.is_sent:
                return None
            if self.is_retrying_quarantined:
                self.released_sequences.append(self.isolated_sequence)
            else:
                self.add(self.isolated_sequence)
            self.isolated_sequence = None

        if self.quarantined_sequences:
            if self.is_retrying_quarantined and self.sequences_by_request:
                self.is_retrying_quarantined = False
                self.isolated_sequence = self._pop_round_robin()
            else:
                self.is_retrying_quarantined = True
                self.isolated_sequence = self.quarantined_sequences.popleft()
            return self.isolated_sequence.prepare_add_request(is_isolated_retry=True)
        if self.released_sequences:
            return self.released_sequences.popleft().prepare_add_request(is_isolated_retry=False)
        if self.sequences_by_request:
            return self._pop_round_robin().prepare_add_request(is_isolated_retry=False)
        return None

    def requeue_after_crash(
        self, sequences: list[SupervisedSequence], should_count_waiting: bool
    ) -> SupervisedSequence | None:
        """Rebuilds the queue from `sequences`, which are all the unfinished sequences.

        Returns the sequence that causes the crashes, once one reaches MAX_CRASH_COUNT. With
        `should_count_waiting`, the crash also counts against sequences in the engine's own queue.
        """
        for sequence in sequences:
            if sequence.is_running or (sequence.is_sent and should_count_waiting):
                sequence.crash_count += 1
        crashing_sequence = next(
            (sequence for sequence in sequences if sequence.crash_count >= MAX_CRASH_COUNT), None
        )

        self.sequences_by_request = OrderedDict()
        self.released_sequences = deque()
        quarantined_sequences = []
        for sequence in sorted(sequences, key=lambda sequence: not sequence.is_running):
            sequence.mark_unsent()
            if crashing_sequence and sequence.output_token_ids:
                # The cause is known, and this sequence has produced tokens without a crash.
                sequence.crash_count = min(sequence.crash_count, QUARANTINE_CRASH_COUNT - 1)
            if sequence.crash_count >= QUARANTINE_CRASH_COUNT:
                quarantined_sequences.append(sequence)
            else:
                self.add(sequence)

        # The likeliest causes are retried first: the shortest outputs, then the newest sequences.
        quarantined_sequences.sort(
            key=lambda sequence: (len(sequence.output_token_ids), -sequence.add_request.sequence_id)
        )
        self.quarantined_sequences = deque(quarantined_sequences)
        self.isolated_sequence = None
        self.is_retrying_quarantined = False
        return crashing_sequence

    def _pop_round_robin(self) -> SupervisedSequence:
        request_id, sequences = self.sequences_by_request.popitem(last=False)
        if len(sequences) > 1:
            self.sequences_by_request[request_id] = sequences
        return sequences.popleft()
