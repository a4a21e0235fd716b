"""How accepted draft tokens enter the latency and acceptance metrics."""

from batchscope.protocol import EngineReport, SequenceOutput
from batchscope.telemetry.accounting import RequestAccounting, TrackedSequence


def make_outputs(sequence_ids):
    return [SequenceOutput(sequence_id, token_id=0) for sequence_id in sequence_ids]


def compute_step_stats(delivered_sequence_ids):
    """For a step of 4 s, which gives sequence 1 four tokens, sequence 2 one, and sequence 3 two."""
    accounting = RequestAccounting()
    for sequence_id in (1, 2, 3):
        accounting.sequences[sequence_id] = TrackedSequence(
            arrival_time=0.0, num_prompt_tokens=5, is_prompt_only=False, last_token_time=10.0
        )
    report = EngineReport(timestamp=14.0, outputs=make_outputs([1, 1, 1, 1, 2, 3, 3]))
    return accounting.compute_stats(report, make_outputs(delivered_sequence_ids))


def test_accepted_tokens_share_the_latency_of_their_step():
    stats = compute_step_stats(delivered_sequence_ids=[1, 1, 1, 1, 2, 3, 3])
    assert stats.inter_token_latencies == [1.0, 1.0, 1.0, 1.0, 4.0, 2.0, 2.0]
    assert stats.num_accepted_tokens == 4


def test_undelivered_tokens_are_not_counted_and_leave_the_total_latency_unchanged():
    stats = compute_step_stats(delivered_sequence_ids=[1, 1, 2, 3])
    assert stats.inter_token_latencies == [2.0, 2.0, 4.0, 4.0]
    assert stats.num_accepted_tokens == 1


def test_sequence_with_no_delivered_token_adds_no_latency():
    stats = compute_step_stats(delivered_sequence_ids=[1, 1, 2])
    assert stats.inter_token_latencies == [2.0, 2.0, 4.0]
    assert stats.num_accepted_tokens == 1
