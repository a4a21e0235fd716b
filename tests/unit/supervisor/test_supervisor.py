"""Restarts, and the attribution of crashes to sequences, with a fake engine."""

import asyncio
import itertools
import random
from collections import defaultdict

import pytest

from batchscope.scheduler.sequence import SamplingParams
from batchscope.supervisor import supervisor as supervisor_module
from batchscope.telemetry.curves import ServingLabels
from batchscope.telemetry.server_telemetry import ServerTelemetry
from batchscope.utils.errors import SetupError
from support.fake_engine import FakeEngineClient, NoSequencesLeftError


class SupervisorHarness:
    """Runs a supervisor against a fake engine, and records the outputs as its EngineListener."""

    def __init__(self, monkeypatch, max_batch_size):
        self.engine = FakeEngineClient(max_batch_size)
        monkeypatch.setattr(supervisor_module, "EngineClient", self.engine)
        self.supervisor = self.engine.supervisor
        self.unique_request_ids = itertools.count(1000)
        self.on_report = lambda: None
        self.closed_ids = set()  # finished, failed or aborted
        self.token_ids = defaultdict(list)  # by sequence id, as are the next two
        self.errors = {}
        self.first_token_steps = {}

    def submit_sequence(self, max_tokens=10, request_id=None):
        if request_id is None:
            request_id = next(self.unique_request_ids)
        return self.supervisor.submit_sequence(
            [0], SamplingParams(max_tokens=max_tokens), request_id
        )

    def abort_sequence(self, sequence_id):
        self.supervisor.abort_sequence(sequence_id)
        self.closed_ids.add(sequence_id)

    def run_to_completion(self):
        with pytest.raises(NoSequencesLeftError):
            asyncio.run(self.supervisor.run(self))

    def handle_report(self, report):
        self.on_report()
        for output in report.outputs:
            self._record_finish(output)
            self.token_ids[output.sequence_id].append(output.token_id)
            self.first_token_steps.setdefault(output.sequence_id, self.engine.step_count)

    def handle_failures(self, outputs):
        for output in outputs:
            self._record_finish(output)
            self.errors[output.sequence_id] = output.error

    def _record_finish(self, output):
        assert output.sequence_id not in self.closed_ids
        if output.finish_reason:
            self.closed_ids.add(output.sequence_id)


def get_expected_tokens(token_count):
    return list(range(1, token_count + 1))


@pytest.mark.parametrize("crash_steps", [[], [5], [5, 8], [1, 15, 25, 35, 45]], ids=str)
def test_crash_that_no_sequence_caused_adds_few_steps(monkeypatch, crash_steps):
    harness = SupervisorHarness(monkeypatch, max_batch_size=80)
    sequence_ids = [harness.submit_sequence(request_id=index // 100) for index in range(400)]
    harness.engine.crash_steps = list(crash_steps)
    harness.run_to_completion()
    assert harness.token_ids == dict.fromkeys(sequence_ids, get_expected_tokens(10))
    assert 50 <= harness.engine.step_count <= 55
    assert harness.supervisor.restart_count == len(crash_steps)


def test_only_running_sequences_are_quarantined_and_a_new_request_is_interleaved(monkeypatch):
    harness = SupervisorHarness(monkeypatch, max_batch_size=40)
    engine = harness.engine
    running_ids = [harness.submit_sequence(max_tokens=500, request_id=1) for _ in range(40)]
    waiting_ids = [harness.submit_sequence(request_id=1) for _ in range(200)]
    quarantined_ids = set()
    new_sequence_id = None

    def before_step():
        nonlocal new_sequence_id
        if engine.step_count == 5:
            for sequence in harness.supervisor.submission_queue.quarantined_sequences:
                quarantined_ids.add(sequence.add_request.sequence_id)
        if engine.step_count == 20:
            new_sequence_id = harness.submit_sequence(max_tokens=5)

    engine.crash_steps = [5, 5]
    engine.before_step = before_step
    harness.run_to_completion()
    assert len(quarantined_ids) == 39  # the 40th is in its isolated retry
    assert quarantined_ids < set(running_ids)
    assert harness.first_token_steps[new_sequence_id] <= 20 + 10
    assert not harness.errors
    for sequence_id in running_ids:
        assert harness.token_ids[sequence_id] == get_expected_tokens(500)
    for sequence_id in waiting_ids:
        assert harness.token_ids[sequence_id] == get_expected_tokens(10)


def test_crashing_sequence_in_a_large_batch_is_found_without_retrying_the_rest(monkeypatch):
    harness = SupervisorHarness(monkeypatch, max_batch_size=300)
    engine = harness.engine
    sequence_ids = [harness.submit_sequence(max_tokens=50) for _ in range(256)]

    def before_step():
        if engine.step_count == 5 and not engine.crash_length_by_id:
            engine.crash_length_by_id[harness.submit_sequence()] = 1

    engine.before_step = before_step
    harness.run_to_completion()
    assert list(harness.errors) == list(engine.crash_length_by_id)
    assert harness.supervisor.restart_count == 3
    assert harness.token_ids == dict.fromkeys(sequence_ids, get_expected_tokens(50))
    assert engine.step_count <= 50 + 3


@pytest.mark.parametrize("seed", range(200))
def test_only_the_sequences_that_crash_the_engine_fail(monkeypatch, seed):
    rng = random.Random(seed)
    harness = SupervisorHarness(monkeypatch, max_batch_size=rng.choice([1, 3, 16]))
    crashing_ids = rng.sample(range(30), 2)
    expected_lengths = {}

    def submit_random_sequence():
        max_tokens = rng.randint(1, 12)
        sequence_id = harness.submit_sequence(max_tokens, request_id=rng.randrange(6))
        expected_lengths[sequence_id] = max_tokens
        if sequence_id == crashing_ids[0]:
            harness.engine.crash_length_by_id[sequence_id] = rng.randint(1, max_tokens)
        elif sequence_id == crashing_ids[1]:
            harness.engine.crash_length_by_id[sequence_id] = 1

    def submit_and_abort_randomly():
        while len(expected_lengths) < 30 and (
            rng.random() < 0.5 or len(harness.supervisor.sequences) < 20
        ):
            submit_random_sequence()
        if rng.random() < 0.1:
            sequence_id = rng.choice(list(expected_lengths))
            if sequence_id not in crashing_ids:
                harness.abort_sequence(sequence_id)
                expected_lengths[sequence_id] = len(harness.token_ids[sequence_id])

    harness.engine.before_step = submit_and_abort_randomly
    submit_and_abort_randomly()
    harness.run_to_completion()
    assert harness.errors == dict.fromkeys(
        crashing_ids, "This request repeatedly crashed the engine."
    )
    # Each crashing sequence takes three restarts, and can add one to the search for the other.
    assert harness.supervisor.restart_count <= 4 * len(crashing_ids)
    for sequence_id in expected_lengths.keys() - crashing_ids:
        assert harness.token_ids[sequence_id] == get_expected_tokens(expected_lengths[sequence_id])


def test_sequence_that_crashes_the_engine_before_admission_fails_alone(monkeypatch):
    harness = SupervisorHarness(monkeypatch, max_batch_size=4)
    sequence_ids = [harness.submit_sequence() for _ in range(10)]
    crashing_id = sequence_ids.pop(3)
    harness.engine.crash_on_arrival_ids = {crashing_id}
    harness.run_to_completion()
    assert list(harness.errors) == [crashing_id]
    assert harness.token_ids == dict.fromkeys(sequence_ids, get_expected_tokens(10))


def test_restart_keeps_the_request_id_device_and_dtype(monkeypatch):
    harness = SupervisorHarness(monkeypatch, max_batch_size=2)
    engine = harness.engine
    for _ in range(5):
        harness.submit_sequence(request_id=7)
    request_ids = set()
    engine.before_step = lambda: request_ids.update(
        add_request.request_id for add_request in engine.running.values()
    )
    engine.crash_steps = [1, 1]
    harness.run_to_completion()
    assert request_ids == {7}
    assert (engine.restart_settings.device, engine.restart_settings.dtype) == ("cpu", "float32")


def test_telemetry_counts_running_and_waiting_sequences_across_restarts(monkeypatch):
    harness = SupervisorHarness(monkeypatch, max_batch_size=2)
    labels = ServingLabels(model="", weights="", kv_format="", device="", draft="")
    telemetry = ServerTelemetry(harness.supervisor, labels, usd_per_hour=1.0)
    for record_metrics in (True, True, True, True, False):
        telemetry.record_arrival(
            sequence_id=harness.submit_sequence(request_id=7),
            num_prompt_tokens=1,
            sampling_params=SamplingParams(record_metrics=record_metrics),
            arrival_time=0.0,
        )
    counts = []
    harness.on_report = lambda: counts.append(telemetry.count_running_and_waiting())
    harness.engine.crash_steps = [1, 1]
    harness.run_to_completion()
    # One step, two crashes, and then an isolated retry
    assert counts[:4] == [(2, 2), (0, 4), (0, 4), (1, 3)]


def test_restarts_are_bounded_and_the_error_names_the_last_cause(monkeypatch):
    async def fail_to_load():
        raise SetupError("The GPU is unavailable.")

    harness = SupervisorHarness(monkeypatch, max_batch_size=1)
    monkeypatch.setattr(harness.engine, "receive_during_startup", fail_to_load)
    sequence_id = harness.submit_sequence()
    harness.engine.crash_steps = [1]
    with pytest.raises(SetupError, match=r"10 restarts in a row\. The GPU is unavailable"):
        asyncio.run(harness.supervisor.run(harness))
    assert harness.supervisor.restart_count == 10
    assert list(harness.errors) == [sequence_id]
