"""The engine's grammars. Slow grammar work runs in background threads, while steps continue.

A sequence is not scheduled until its grammar is compiled. Its masks are usually computed within the
step. If they are slow, each is computed in the background, and the sequence waits for it.
"""

import sys
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from batchscope.scheduler.sequence import Sequence
from batchscope.structured_output.constraint import GrammarConstraint

if TYPE_CHECKING:
    from llguidance import LLMatcher

WAIT_TIMEOUT_SECONDS = 0.02  # short, because the engine must also read commands


class GrammarManager:
    """Compiles each distinct grammar once, and gives each sequence its `GrammarConstraint`."""

    def __init__(self, max_compiled_grammars: int) -> None:
        self.compile_executor = ThreadPoolExecutor(max_workers=1)
        self.mask_executor = ThreadPoolExecutor(max_workers=1)
        self.max_compiled_grammars = max_compiled_grammars
        # Sequences without a constraint yet, because of `max_compiled_grammars`.
        self.queued_sequences: deque[Sequence] = deque()
        self.constraints: dict[Sequence, GrammarConstraint] = {}
        self.compile_futures: dict[str, Future[LLMatcher]] = {}  # by grammar, while it is in use

    def load_vocabulary(self, vocabulary: list[bytes]) -> None:
        """Call at start-up: llguidance holds the GIL while it loads, which would block steps."""
        # Imported here, because `check` and `--simulate` run without llguidance.
        from batchscope.structured_output import compiler

        self.vocab_size = len(vocabulary)
        tokenizer = compiler.make_tokenizer(vocabulary)
        self.compile_grammar = partial(compiler.compile_grammar, tokenizer)

    def add_sequence(self, sequence: Sequence) -> None:
        """Queues a new sequence for grammar compilation, if it has a grammar."""
        # Interned, so that the sequences of a request share one copy.
        grammar = sys.intern(sequence.sampling_params.grammar)
        if not grammar:
            return
        sequence.sampling_params = msgspec.structs.replace(
            sequence.sampling_params, grammar=grammar
        )
        sequence.is_waiting_for_grammar = True
        self.queued_sequences.append(sequence)

    def update_sequences(self) -> None:
        """Call before each step. Sets `is_waiting_for_grammar` on each sequence with a grammar."""
        if any(sequence.is_finished for sequence in self.constraints):
            self._remove_finished_sequences()
        while self.queued_sequences and self._can_compile(self.queued_sequences[0]):
            sequence = self.queued_sequences.popleft()
            if not sequence.is_finished:
                self._attach_constraint(sequence)
        for sequence, constraint in self.constraints.items():
            if constraint.is_slow or constraint.next_mask_future:
                self._compute_mask_in_background(sequence, constraint)
            elif sequence.is_waiting_for_grammar:
                sequence.is_waiting_for_grammar = not constraint.compile_future.done()

    def wait_for_pending_grammars(self) -> bool:
        """Call when no sequence can run. Returns whether any was waiting for its grammar."""
        futures: list[Future[Any]] = [
            constraint.next_mask_future or constraint.compile_future
            for sequence, constraint in self.constraints.items()
            if sequence.is_waiting_for_grammar
        ]
        wait(futures, timeout=WAIT_TIMEOUT_SECONDS, return_when=FIRST_COMPLETED)
        return bool(futures)

    def _can_compile(self, sequence: Sequence) -> bool:
        is_compiled = sequence.sampling_params.grammar in self.compile_futures
        return is_compiled or len(self.compile_futures) < self.max_compiled_grammars

    def _attach_constraint(self, sequence: Sequence) -> None:
        grammar = sequence.sampling_params.grammar
        if grammar not in self.compile_futures:
            future = self.compile_executor.submit(self.compile_grammar, grammar)
            self.compile_futures[grammar] = future
        constraint = GrammarConstraint(self.compile_futures[grammar], self.vocab_size)
        sequence.constraint = constraint
        self.constraints[sequence] = constraint

    def _compute_mask_in_background(
        self, sequence: Sequence, constraint: GrammarConstraint
    ) -> None:
        sequence.can_speculate = False
        if not constraint.next_mask_future and not sequence.num_in_flight_tokens:
            constraint.next_mask_future = self.mask_executor.submit(
                constraint.compute_mask, sequence
            )
        future = constraint.next_mask_future
        sequence.is_waiting_for_grammar = future is None or not future.done()

    def _remove_finished_sequences(self) -> None:
        for sequence in [sequence for sequence in self.constraints if sequence.is_finished]:
            if mask_future := self.constraints.pop(sequence).next_mask_future:
                mask_future.cancel()
        used_grammars = {sequence.sampling_params.grammar for sequence in self.constraints}
        for grammar in self.compile_futures.keys() - used_grammars:
            self.compile_futures.pop(grammar).cancel()
