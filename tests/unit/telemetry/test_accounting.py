"""Token counts and latencies that RequestAccounting derives from delivered outputs."""

import pytest

from batchscope.protocol import EngineReport, FirstAdmission, Logprob, SequenceOutput
from batchscope.telemetry.accounting import IterationStats, RequestAccounting, TrackedSequence

SEQUENCE_ID = 1
OTHER_SEQUENCE_ID = 2
ARRIVAL_TIME = 10.0
NUM_PROMPT_TOKENS = 32


def track_sequence(accounting, sequence_id, is_prompt_only=False):
    accounting.sequences[sequence_id] = TrackedSequence(
        ARRIVAL_TIME, NUM_PROMPT_TOKENS, is_prompt_only
    )


def build_outputs(token_count, sequence_id=SEQUENCE_ID):
    return [SequenceOutput(sequence_id, token_id=token_id) for token_id in range(token_count)]


def deliver_outputs(accounting, timestamp, outputs):
    return accounting.compute_stats(EngineReport(timestamp, outputs=outputs), outputs)


@pytest.fixture
def accounting():
    accounting = RequestAccounting()
    track_sequence(accounting, SEQUENCE_ID)
    return accounting


def test_first_admission_gives_queue_time_and_prefix_cache_counts(accounting):
    admission = FirstAdmission(SEQUENCE_ID, timestamp=10.5, num_cached_tokens=16)
    report = EngineReport(timestamp=11.0, first_admissions=[admission])
    assert accounting.compute_stats(report, []) == IterationStats(
        report, prefix_cache_queries=NUM_PROMPT_TOKENS, prefix_cache_hits=16, queue_times=[0.5]
    )


def test_first_token_gives_ttft_and_later_tokens_give_inter_token_latency(accounting):
    stats = deliver_outputs(accounting, 12.0, build_outputs(1))
    assert stats == IterationStats(
        stats.report, num_prompt_tokens=NUM_PROMPT_TOKENS, first_token_latencies=[2.0]
    )
    for timestamp, expected_latency in ((12.25, 0.25), (12.75, 0.5)):
        stats = deliver_outputs(accounting, timestamp, build_outputs(1))
        assert stats == IterationStats(stats.report, inter_token_latencies=[expected_latency])


def test_prompt_only_sequence_counts_its_prompt_and_no_generated_token(accounting):
    track_sequence(accounting, SEQUENCE_ID, is_prompt_only=True)
    stats = deliver_outputs(accounting, 12.0, build_outputs(1))
    assert stats == IterationStats(stats.report, num_prompt_tokens=NUM_PROMPT_TOKENS)


@pytest.mark.parametrize(
    "output",
    [
        SequenceOutput(SEQUENCE_ID, logprobs=[Logprob(5, -1.0, [], [])]),
        SequenceOutput(SEQUENCE_ID, finish_reason="error", error="The step failed."),
    ],
    ids=["prompt_logprobs", "error"],
)
def test_output_without_a_token_is_not_a_first_token(accounting, output):
    stats = deliver_outputs(accounting, 11.0, [output])
    assert stats == IterationStats(stats.report)
    assert accounting.sequences[SEQUENCE_ID].last_token_time is None


def test_accepted_draft_tokens_share_the_step_latency(accounting):
    track_sequence(accounting, OTHER_SEQUENCE_ID)
    other_outputs = build_outputs(1, OTHER_SEQUENCE_ID)
    deliver_outputs(accounting, 12.0, build_outputs(1) + other_outputs)
    stats = deliver_outputs(accounting, 13.0, build_outputs(4) + other_outputs)
    assert stats == IterationStats(
        stats.report, num_accepted_tokens=3, inter_token_latencies=[0.25, 0.25, 0.25, 0.25, 1.0]
    )


@pytest.mark.parametrize(
    ("delivered_count", "expected_accepted_count", "expected_latencies"),
    [(0, 0, []), (1, 0, [1.0]), (2, 1, [0.5, 0.5])],
)
def test_undelivered_tokens_are_not_counted(
    accounting, delivered_count, expected_accepted_count, expected_latencies
):
    deliver_outputs(accounting, 12.0, build_outputs(1))
    report = EngineReport(timestamp=13.0, outputs=build_outputs(4))
    assert accounting.compute_stats(report, report.outputs[:delivered_count]) == IterationStats(
        report,
        num_accepted_tokens=expected_accepted_count,
        inter_token_latencies=expected_latencies,
    )


def test_untracked_sequence_is_ignored(accounting):
    report = EngineReport(
        timestamp=12.0,
        outputs=build_outputs(2, OTHER_SEQUENCE_ID),
        first_admissions=[FirstAdmission(OTHER_SEQUENCE_ID, timestamp=11.0, num_cached_tokens=16)],
    )
    assert accounting.compute_stats(report, report.outputs) == IterationStats(report)
    assert list(accounting.sequences) == [SEQUENCE_ID]
