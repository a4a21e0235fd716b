"""RequestGeneration with a real InferenceService and supervisor, and hand-written reports."""

import asyncio
import time

import pytest

from batchscope.api.openai.generation import RequestGeneration, SequenceInput
from batchscope.api.service import InferenceService
from batchscope.api.tokenization.tokenizer import SimulatedTokenizer
from batchscope.protocol import EngineReport, SequenceOutput
from batchscope.scheduler.sequence import SamplingParams
from batchscope.settings import Settings
from batchscope.simulator.tokens import TEXT_BY_TOKEN_ID, WORD_TOKEN_ID
from batchscope.telemetry.prometheus import OUTCOMES
from support.fake_engine import LOAD_REQUEST, FakeEngineClient

WORD = TEXT_BY_TOKEN_ID[WORD_TOKEN_ID]
TIMEOUT_SECONDS = 10


class ServiceHarness:
    def __init__(self):
        self.engine = FakeEngineClient()
        tokenizer = SimulatedTokenizer(LOAD_REQUEST.source)
        self.service = InferenceService(Settings(), tokenizer, self.engine.supervisor)
        self.telemetry = self.service.telemetry

    def submit_request(self, choice_count, stop_strings=(), **sampling_options):
        generation = RequestGeneration(self.service)
        sequence_input = SequenceInput([5, 6], SamplingParams(**sampling_options), stop_strings)
        generation.submit([sequence_input] * choice_count, arrival_time=time.monotonic())
        return generation

    def send_report(self, *outputs):
        """Runs the supervisor for one report that holds `outputs`."""
        report = EngineReport(timestamp=time.monotonic(), outputs=list(outputs))
        self.engine.supervisor._handle_event(report, self.service)

    def get_outcome_counts(self):
        registry = self.telemetry.metrics.registry
        counts = {
            outcome: registry.get_sample_value("batchscope_requests_total", {"outcome": outcome})
            for outcome in OUTCOMES
        }
        return {outcome: count for outcome, count in counts.items() if count}

    def assert_nothing_is_open(self):
        assert not self.service.output_handlers
        assert not self.engine.supervisor.sequences
        assert self.telemetry.count_running_and_waiting() == (0, 0)
        assert self.telemetry.live_feed.load_tracker.open_request_count == 0
        assert self.service.sequence_quota.used_count == 0
        assert self.service.prompt_token_quota.used_count == 0


def build_token(sequence_id, finish_reason=None):
    return SequenceOutput(sequence_id, token_id=WORD_TOKEN_ID, finish_reason=finish_reason)


def build_error(sequence_id, message="The step failed."):
    return SequenceOutput(sequence_id, finish_reason="error", error=message)


async def collect_deltas(generation):
    """Returns each delta's choice index, text and finish reason, and releases the resources."""
    deltas = []
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while new_deltas := await generation.wait_for_deltas(max_count=100):
            deltas += new_deltas
    generation.release_resources()
    return [(delta.choice_index, delta.text, delta.finish_reason) for delta in deltas]


@pytest.fixture
def harness():
    return ServiceHarness()


def run_generation(harness, generation, *reports):
    """Sends each list of outputs in `reports` as one report, and returns `collect_deltas`."""

    async def send_and_collect():
        for outputs in reports:
            harness.send_report(*outputs)
        return await collect_deltas(generation)

    return asyncio.run(send_and_collect())


def test_each_finish_is_recorded_once(harness):
    generation = harness.submit_request(choice_count=2)
    first_id, second_id = generation.sequence_ids
    deltas = run_generation(
        harness,
        generation,
        [build_token(first_id, "length"), build_token(second_id)],
        [build_token(second_id, "stop")],
    )
    assert deltas == [(0, WORD, "length"), (1, WORD, None), (1, "", "stop")]
    assert harness.get_outcome_counts() == {"length": 1, "stop": 1}
    assert harness.engine.aborted_ids == []
    harness.assert_nothing_is_open()


def test_error_aborts_the_siblings_but_not_other_requests(harness):
    generation = harness.submit_request(choice_count=5)
    other_generation = harness.submit_request(choice_count=1, max_tokens=2)
    finished_id, running_id, failed_id, later_id, waiting_id = generation.sequence_ids
    [other_id] = other_generation.sequence_ids
    outputs = [
        build_token(finished_id, "length"),
        build_token(running_id),
        build_error(failed_id),
        build_token(later_id),
        build_token(other_id),
    ]
    assert run_generation(harness, generation, outputs) == [(0, WORD, "length"), (1, WORD, None)]
    assert (generation.error.status_code, generation.error.detail) == (500, "The step failed.")
    assert sorted(harness.engine.aborted_ids) == [running_id, later_id, waiting_id]
    assert harness.get_outcome_counts() == {"length": 1, "error": 1, "abort": 3}

    other_deltas = run_generation(harness, other_generation, [build_token(other_id, "length")])
    assert other_deltas == [(0, WORD, None), (0, WORD, "length")]
    assert other_generation.error is None
    harness.assert_nothing_is_open()


def test_first_of_several_errors_is_kept(harness):
    generation = harness.submit_request(choice_count=2)
    first_id, second_id = generation.sequence_ids
    run_generation(harness, generation, [build_error(first_id, "1"), build_error(second_id, "2")])
    assert generation.error.detail == "1"
    assert harness.get_outcome_counts() == {"error": 1, "abort": 1}
    harness.assert_nothing_is_open()


def test_exception_in_output_processing_fails_the_request(harness, monkeypatch):
    def raise_error(output):
        raise ValueError("invalid token id")

    generation = harness.submit_request(choice_count=2)
    monkeypatch.setattr(generation.choices[0], "process_output", raise_error)
    assert run_generation(harness, generation, [build_token(generation.sequence_ids[0])]) == []
    assert generation.error.status_code == 500
    assert harness.engine.aborted_ids == generation.sequence_ids
    assert harness.get_outcome_counts() == {"error": 1, "abort": 1}
    harness.assert_nothing_is_open()


def test_stop_string_aborts_the_sequence_and_later_tokens_are_not_counted(harness):
    generation = harness.submit_request(choice_count=1, stop_strings=[WORD * 3])
    [sequence_id] = generation.sequence_ids
    token = build_token(sequence_id)
    deltas = run_generation(harness, generation, [token], [token] * 4, [token])
    assert deltas == [(0, "", None), (0, "", None), (0, "", "stop")]
    assert harness.engine.aborted_ids == [sequence_id]
    assert harness.get_outcome_counts() == {"stop": 1}
    totals = harness.telemetry.aggregator.totals
    assert (totals.generated_tokens, totals.accepted_token_count) == (3, 1)
    harness.assert_nothing_is_open()


def test_repeated_abort_is_recorded_once_and_drops_later_outputs(harness):
    generation = harness.submit_request(choice_count=2)
    generation.abort()
    generation.abort()
    assert run_generation(harness, generation, [build_token(generation.sequence_ids[0])]) == []
    assert harness.engine.aborted_ids == generation.sequence_ids
    assert harness.get_outcome_counts() == {"abort": 2}
    harness.assert_nothing_is_open()


def test_rejecting_all_sequences_fails_the_request_with_503(harness):
    generation = harness.submit_request(choice_count=3)

    async def reject_and_collect():
        harness.service.reject_all_sequences("Shutting down.")
        return await collect_deltas(generation)

    assert asyncio.run(reject_and_collect()) == []
    assert (generation.error.status_code, generation.error.detail) == (503, "Shutting down.")
    assert harness.get_outcome_counts() == {"error": 1, "abort": 2}
    harness.assert_nothing_is_open()


def test_request_without_record_metrics_is_not_counted(harness):
    generation = harness.submit_request(choice_count=1, record_metrics=False)
    deltas = run_generation(harness, generation, [build_token(*generation.sequence_ids, "length")])
    assert deltas == [(0, WORD, "length")]
    assert harness.get_outcome_counts() == {}
    assert harness.telemetry.aggregator.totals.generated_tokens == 0
    harness.assert_nothing_is_open()


def test_latency_metrics_start_at_the_arrival_time_and_not_at_submission(harness):
    preprocessing_seconds = 1000
    generation = RequestGeneration(harness.service)
    sequence_input = SequenceInput([5, 6], SamplingParams(), ())
    generation.submit([sequence_input], arrival_time=time.monotonic() - preprocessing_seconds)
    run_generation(harness, generation, [build_token(0, "length")])

    registry = harness.telemetry.metrics.registry
    for name in ("time_to_first_token_seconds", "e2e_request_latency_seconds"):
        assert registry.get_sample_value(f"batchscope_{name}_sum") >= preprocessing_seconds


def test_a_failed_submission_releases_its_quota_and_sequences(harness, monkeypatch):
    submit_sequence = harness.service.submit_sequence

    def fail_on_second_sequence(**arguments):
        if harness.service.output_handlers:
            raise MemoryError
        return submit_sequence(**arguments)

    monkeypatch.setattr(harness.service, "submit_sequence", fail_on_second_sequence)
    generation = RequestGeneration(harness.service)
    with pytest.raises(MemoryError):
        generation.submit([SequenceInput([5, 6], SamplingParams(), ())] * 3, arrival_time=0.0)
    generation.release_resources()
    harness.assert_nothing_is_open()
