"""A sequence, its sampling parameters, and the chunk of it that one step computes."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

import msgspec

from batchscope.scheduler.kv_cache.state_indices import StateIndices

FAILED_TOKEN_ID = -1  # what the sampler returns for logits that are not finite


class SamplingParams(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to continue a prompt. The defaults leave the model's distribution unchanged."""

    max_tokens: int = 16
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None  # the number of top logprobs to return with each token
    return_prompt_logprobs: bool = False
    prompt_only: bool = False  # the engine always samples a token; the API then discards it
    return_probabilities: bool = False  # the next token's distribution, for the playground
    record_metrics: bool = True  # False for the playground, which no metric includes
    cache_salt: str = ""
    grammar: str = ""  # for structured output, in llguidance's Lark syntax


class SequenceStatus(Enum):
    WAITING = auto()  # holds no KV blocks: not yet admitted, or preempted
    PREFILLING = auto()  # admitted, with prompt tokens left to schedule
    DECODING = auto()  # needs one token in each step
    FINISHED = auto()  # stopped, aborted or failed


class TokenConstraint(Protocol):
    """Restricts which tokens a sequence may sample. Structured output implements it."""

    error: str  # if not empty, the constraint could not be enforced, and the sequence must fail

    def get_mask(self, sequence: "Sequence", draft_token_ids: tuple[int, ...] = ()) -> bytearray:
        """Returns a bit for each token that may follow `sequence` and `draft_token_ids`."""


@dataclass(eq=False, slots=True)
class Sequence:
    """One prompt and its output, which vLLM calls a `Request`. An HTTP request has one for each of
    its prompts and choices."""

    id: int
    token_ids: array  # the prompt, then the output so far
    num_prompt_tokens: int
    sampling_params: SamplingParams
    request_id: int = 0
    arrival_time: float = 0.0
    status: SequenceStatus = SequenceStatus.WAITING

    num_computed_tokens: int = 0  # tokens whose KV is in the cache, or will be after this step
    num_in_flight_tokens: int = 0  # scheduled for sampling, but not yet in `token_ids`
    num_prompt_logprobs: int = 0  # prompt tokens whose logprobs have been scheduled

    block_table: array = field(default_factory=lambda: array("i"))
    block_hashes: list[bytes] = field(default_factory=list)
    num_cached_blocks: int = 0  # leading blocks that have been added to the prefix cache
    num_cache_hit_tokens_at_arrival: int = 0
    num_cache_hit_tokens: int | None = None  # at its first admission; None until that is reported

    can_speculate: bool = True
    constraint: TokenConstraint | None = None
    is_waiting_for_grammar: bool = False

    @property
    def is_running(self) -> bool:
        return self.status is SequenceStatus.DECODING or self.status is SequenceStatus.PREFILLING

    @property
    def is_finished(self) -> bool:
        return self.status is SequenceStatus.FINISHED

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_in_flight_tokens

    @property
    def max_total_tokens(self) -> int:
        return self.num_prompt_tokens + self.sampling_params.max_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        """Tokens to compute before the next can be sampled; 0 once the last one is in flight."""
        num_tokens = self.num_tokens
        if num_tokens >= self.max_total_tokens:
            return 0
        return num_tokens - self.num_computed_tokens

    @property
    def num_remaining_prompt_logprobs(self) -> int:
        """Prompt tokens that still need a logprob. The first prompt token has none."""
        if not self.sampling_params.return_prompt_logprobs:
            return 0
        return self.num_prompt_tokens - 1 - self.num_prompt_logprobs

    @property
    def max_cache_hit_tokens(self) -> int:
        """A token cannot come from the prefix cache if its logits are needed: the last token's
        always are, and so are those that prompt logprobs depend on."""
        if self.num_remaining_prompt_logprobs:
            return self.num_prompt_logprobs
        return self.num_tokens - 1


class SequenceChunk(NamedTuple):
    """The positions `start` to `end` (exclusive) of one sequence, which one step computes."""

    sequence: Sequence
    start: int
    end: int
    should_sample: bool  # the chunk reaches the sequence's last token
    prompt_logprob_positions: range = range(0)  # their logits give the next prompt token's logprob
    draft_token_ids: tuple[int, ...] = ()  # the tokens at the chunk's last positions
    state_indices: StateIndices | None = None  # only for linear attention

    @property
    def is_decode(self) -> bool:
        end_without_drafts = self.end - len(self.draft_token_ids)
        return (
            self.should_sample
            and end_without_drafts - self.start == 1
            and end_without_drafts > self.sequence.num_prompt_tokens
        )


def split_at_draft_tokens(chunks: list[SequenceChunk]) -> list[SequenceChunk]:
    """Returns a chunk for each token that is sampled. A chunk with n draft tokens becomes n + 1
    chunks, which end after 0, 1, ... n of them."""
    if not any(chunk.draft_token_ids for chunk in chunks):
        return chunks
    split_chunks = []
    for chunk in chunks:
        end_without_drafts = chunk.end - len(chunk.draft_token_ids)
        for draft_count in range(len(chunk.draft_token_ids)):
            prefix = chunk._replace(
                end=end_without_drafts + draft_count,
                draft_token_ids=chunk.draft_token_ids[:draft_count],
            )
            split_chunks.append(prefix)
        split_chunks.append(chunk)
    return split_chunks
