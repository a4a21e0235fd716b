"""The interface of a source of draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from batchscope.protocol import DraftPassRecord
from batchscope.scheduler.sequence import Sequence

MAX_DRAFT_TOKENS = 15  # for one sequence in one step


class DraftEstimate(NamedTuple):
    """The expected benefit and cost of one proposer's draft for one sequence."""

    # For each draft token, given that all the draft tokens before it were accepted.
    acceptance_probabilities: list[float]
    seconds_per_token: float = 0.0  # paid for each draft token in the batch
    seconds_per_pass: float = 0.0  # paid for each token of the batch's longest draft


class Proposer(ABC):
    """A source of draft tokens. Draft tokens affect only the speed, never the output."""

    @abstractmethod
    def estimate_draft(self, sequence: Sequence) -> DraftEstimate | None:
        """Returns None if there is no draft for `sequence`. May create or update state for the
        sequence, which `remove_sequence` frees."""

    @abstractmethod
    def propose_tokens(
        self, draft_lengths: Mapping[Sequence, int], step_seconds: float
    ) -> tuple[dict[Sequence, list[int]], list[DraftPassRecord]]:
        """Returns up to `draft_lengths[sequence]` token ids to follow each sequence, and a record
        of each forward pass. `step_seconds` is the target model's predicted step time."""

    def record_acceptance(  # noqa: B027
        self, sequence: Sequence, num_draft_tokens: int, num_accepted_tokens: int
    ) -> None:
        """Receives the result of verifying the sequence's latest draft."""

    @abstractmethod
    def remove_sequence(self, sequence: Sequence) -> None:
        """Frees any state of a finished or preempted sequence, which may be unknown here."""


class AcceptanceEstimator:
    """The acceptance rate of recent draft tokens, smoothed toward a prior while there are few."""

    PRIOR_TRIAL_COUNT = 4

    def __init__(self) -> None:
        self.accepted_count = 0.0
        self.trial_count = 0.0

    def estimate_probability(self, prior: float) -> float:
        smoothed_accepted_count = self.accepted_count + self.PRIOR_TRIAL_COUNT * prior
        return smoothed_accepted_count / (self.trial_count + self.PRIOR_TRIAL_COUNT)

    def record_trials(self, accepted_count: float, trial_count: float, decay: float) -> None:
        """Multiplies the earlier counts by `decay`, and adds the new counts."""
        self.accepted_count = decay * self.accepted_count + accepted_count
        self.trial_count = decay * self.trial_count + trial_count
