"""Attributes a choice's tokens to its chunks. A chunk may carry one token, several, or none."""

import itertools
from typing import NamedTuple


class ChunkRecord(NamedTuple):
    """What one chunk added to a choice."""

    receive_time: float
    character_count: int
    cumulative_tokens: int  # output tokens so far if the chunk has `usage`, otherwise 0
    finish_reason: str | None
    has_tool_call: bool = False


class TokenTimeline(NamedTuple):
    """When the tokens of one choice arrived."""

    chunk_times: list[float]
    token_counts: list[float]  # for each of `chunk_times`
    # Tokens that usage counts but that have no text, such as EOS. Some servers end the stream one
    # step later and some immediately, so these tokens are excluded from TPOT.
    untimed_tokens: int
    end_time: float


class _TokenAttribution(NamedTuple):
    """The chunks that carried tokens, and the token count of each."""

    records: list[ChunkRecord]
    token_counts: list[float]
    untimed_tokens: int


def build_token_timeline(
    chunk_records: list[ChunkRecord], output_tokens: int | None, hidden_tokens: int = 0
) -> TokenTimeline:
    """`output_tokens` is from usage, and `hidden_tokens` of them are known to precede any text."""
    last_record = chunk_records[-1]
    has_finish_only_chunk = bool(last_record.finish_reason and not last_record.character_count)
    records = chunk_records[:-1] if has_finish_only_chunk else chunk_records

    leading_empty_count = next(
        (index for index, record in enumerate(records) if record.character_count), 0
    )
    # A server may buffer a tool call until it is complete, and send an empty chunk for each token.
    if records and records[leading_empty_count].has_tool_call:
        leading_empty_count = 0
    records = records[leading_empty_count:]
    if not records or output_tokens == 0:
        return TokenTimeline(
            chunk_times=[last_record.receive_time],
            token_counts=[output_tokens or 0],
            untimed_tokens=0,
            end_time=last_record.receive_time,
        )

    if output_tokens is None:
        attribution = _TokenAttribution(records, [1.0] * len(records), untimed_tokens=0)
    elif _has_usage_in_every_chunk(records):
        attribution = _attribute_from_cumulative_usage(records, output_tokens)
    else:
        attribution = _attribute_from_total_usage(
            records,
            output_tokens=output_tokens,
            hidden_tokens=hidden_tokens,
            leading_empty_count=leading_empty_count,
            has_finish_only_chunk=has_finish_only_chunk,
            may_end_with_eos=last_record.finish_reason != "length",
        )
    end_record = last_record if attribution.untimed_tokens else attribution.records[-1]
    return TokenTimeline(
        chunk_times=[record.receive_time for record in attribution.records],
        token_counts=attribution.token_counts,
        untimed_tokens=attribution.untimed_tokens,
        end_time=end_record.receive_time,
    )


def _has_usage_in_every_chunk(records: list[ChunkRecord]) -> bool:
    is_increasing = records[0].cumulative_tokens < records[-1].cumulative_tokens
    return is_increasing and all(record.cumulative_tokens for record in records)


def _attribute_from_cumulative_usage(
    records: list[ChunkRecord], output_tokens: int
) -> _TokenAttribution:
    """Compute exact token counts, and drop the chunks that did not increase the usage."""
    groups = itertools.groupby(records, key=lambda record: record.cumulative_tokens)
    token_records = [next(group) for _, group in groups]
    cumulative_counts = [0, *(record.cumulative_tokens for record in token_records)]
    return _TokenAttribution(
        records=token_records,
        token_counts=[later - earlier for earlier, later in itertools.pairwise(cumulative_counts)],
        untimed_tokens=output_tokens - cumulative_counts[-1],
    )


def _attribute_from_total_usage(
    records: list[ChunkRecord],
    output_tokens: int,
    hidden_tokens: int,
    leading_empty_count: int,
    has_finish_only_chunk: bool,
    may_end_with_eos: bool,
) -> _TokenAttribution:
    """Estimate token counts from the final usage alone.

    `records` excludes the `leading_empty_count` empty chunks before the first text, and a final
    chunk that has only a finish reason.
    """
    text_records = [record for record in records if record.character_count]
    empty_records = [record for record in records if not record.character_count]

    # Each text chunk has at least one token. The first surplus token is taken to be EOS, unless
    # the empty chunks (of which one then has the finish reason) can account for all the surplus.
    surplus_tokens = output_tokens - hidden_tokens - len(text_records)
    eos_threshold = 0 if has_finish_only_chunk else len(empty_records)
    untimed_tokens = 1 if may_end_with_eos and surplus_tokens > eos_threshold else 0

    # An empty chunk may be a keep-alive, so it counts as a token only while a surplus remains.
    empty_token_records = empty_records[: max(0, surplus_tokens - untimed_tokens)]
    token_records = sorted(
        text_records + empty_token_records, key=lambda record: record.receive_time
    )
    if not token_records:
        token_records = records[:1]

    # If the excluded chunks can account for the remaining surplus, assign one token to each.
    surplus_tokens = output_tokens - hidden_tokens - untimed_tokens - len(token_records)
    excluded_chunk_count = leading_empty_count
    if has_finish_only_chunk and not untimed_tokens:
        excluded_chunk_count += 1
    if 0 < surplus_tokens <= excluded_chunk_count:
        hidden_tokens += min(surplus_tokens, leading_empty_count)
        untimed_tokens += max(0, surplus_tokens - leading_empty_count)

    token_counts = _distribute_tokens(output_tokens - hidden_tokens - untimed_tokens, token_records)
    token_counts[0] += hidden_tokens
    return _TokenAttribution(token_records, token_counts, untimed_tokens)


def _distribute_tokens(token_count: int, records: list[ChunkRecord]) -> list[float]:
    """Divide `token_count` evenly among `records`, except for the first.

    TPOT depends only on the first chunk's count. That count often differs from the others, so it
    is estimated from the first chunk's fraction of the characters.
    """
    later_chunk_count = len(records) - 1
    character_count = sum(record.character_count for record in records)
    if not later_chunk_count or not character_count or token_count <= len(records):
        return [token_count / len(records)] * len(records)
    proportional_tokens = round(token_count * records[0].character_count / character_count)
    first_chunk_tokens = min(max(1, proportional_tokens), token_count - later_chunk_count)
    later_chunk_tokens = (token_count - first_chunk_tokens) / later_chunk_count
    return [first_chunk_tokens] + [later_chunk_tokens] * later_chunk_count
