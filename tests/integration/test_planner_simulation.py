"""The planner's simulation, against the real engine, the closed form and queueing theory."""

import dataclasses
import math
import random
import statistics
from array import array
from collections import deque
from typing import NamedTuple

import pytest
from pytest import approx

from batchscope.cost_model.hardware import find_gpu
from batchscope.cost_model.step_time import AnalyticalStepTimeModel
from batchscope.engine.engine import Engine
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.parsing import BUILT_IN_CONFIGS, parse_model_config
from batchscope.model_config.workload import StepLimits, StepWorkload
from batchscope.planner.load_simulation import (
    ClosedLoopLoad,
    OpenLoopLoad,
    SyntheticWorkload,
    run_open_loop,
)
from batchscope.planner.replica import create_reference_replica
from batchscope.planner.simulation import ReplicaSimulation, RequestArrival, SimulatedRunningBatch
from batchscope.planner.steady_state import compute_steady_state, find_max_batch_state
from batchscope.protocol import AddSequenceRequest, EngineReport
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import SamplingParams
from batchscope.simulator.model_runner import SimulatedModelRunner
from batchscope_loadtest.sweep.targets import LatencyTargets
from support.simulated_engine import VirtualClock

H100 = find_gpu("h100-sxm")
NO_TARGETS = LatencyTargets()
REFERENCE_REPLICA = create_reference_replica(
    AnalyticalStepTimeModel.from_gpu(find_model_config("llama-3.1-8b"), H100), sequence_tokens=1000
)


class RunResult(NamedTuple):
    first_token_times: list[float]  # in order of arrival
    last_token_times: list[float]
    preemption_count: int

    @property
    def token_times(self):
        return self.first_token_times + self.last_token_times


class FixedBudgetEngine(Engine):
    def choose_token_budget(self):
        return self.max_step_tokens


def run_real_engine(replica, arrivals):
    """Runs every step of `Engine`, with a simulated runner on a virtual clock."""
    clock = VirtualClock()
    token_times = [[] for _ in arrivals]
    phases = []

    def record_event(event):
        if isinstance(event, EngineReport):
            phases.extend(phase for _, phase in event.phase_changes)
            for output in event.outputs:
                token_times[output.sequence_id].append(clock.now)

    step_limits = StepLimits(
        max_tokens=replica.max_step_tokens,
        max_sequences=replica.max_running_sequences,
        max_logit_rows=replica.max_running_sequences,
        max_context_tokens=10**6,
    )
    model_config = replica.step_time.cost_counter.model_config
    engine_class = Engine if replica.has_adaptive_token_budget else FixedBudgetEngine
    engine = engine_class(
        runner=SimulatedModelRunner(model_config, step_limits, replica.step_time, clock),
        scheduler=Scheduler(replica.create_block_pool(), replica.max_running_sequences),
        step_time_model=replica.step_time,
        send_event=record_event,
    )

    future_requests = deque(map(build_add_request, range(len(arrivals)), arrivals))
    while future_requests or engine.is_busy:
        if not engine.is_busy:
            clock.wait_until(future_requests[0].arrival_time)
        while future_requests and future_requests[0].arrival_time <= clock.now:
            engine.handle_command(future_requests.popleft())
        engine.step()
    return RunResult(
        first_token_times=[times[0] for times in token_times],
        last_token_times=[times[-1] for times in token_times],
        preemption_count=phases.count("preempted"),
    )


def build_add_request(sequence_id, arrival):
    prefix = arrival.prefix_token_ids
    unique_suffix = array("i", [9 + sequence_id]) * (arrival.prompt_tokens - len(prefix))
    return AddSequenceRequest(
        sequence_id=sequence_id,
        token_ids=bytearray(prefix + unique_suffix),
        num_prompt_tokens=arrival.prompt_tokens,
        sampling_params=SamplingParams(max_tokens=arrival.output_tokens),
        request_id=sequence_id,
        arrival_time=arrival.arrival_time,
    )


def run_simulation(replica, arrivals):
    requests = run_open_loop(
        ReplicaSimulation(replica),
        iter(arrivals),
        measured_ids=range(len(arrivals)),
        targets=NO_TARGETS,
        max_miss_count=math.inf,
    )
    requests.sort(key=lambda request: request.id)
    return RunResult(
        first_token_times=[request.first_token_time for request in requests],
        last_token_times=[request.last_token_time for request in requests],
        preemption_count=sum(request.preemption_count for request in requests),
    )


def simulate_sweep_row(load, replica=REFERENCE_REPLICA):
    return load.simulate(replica, replica_count=1, targets=NO_TARGETS).row


def make_workload(prompt_tokens, output_tokens, prefix_fraction=0):
    return SyntheticWorkload.from_options(str(prompt_tokens), str(output_tokens), prefix_fraction)


def make_random_arrivals(seed, count, duration_seconds):
    """The first half of each prompt is one of two shared prefixes."""
    rng = random.Random(seed)
    prompt_lengths = [rng.randint(1, 900) for _ in range(count)]
    arrival_times = sorted(rng.uniform(0, duration_seconds) for _ in range(count))
    return [
        RequestArrival(
            arrival_time=arrival_time,
            prompt_tokens=prompt_tokens,
            output_tokens=rng.randint(1, 150),
            prefix_token_ids=array("i", [rng.randint(1, 2)]) * (prompt_tokens // 2),
        )
        for prompt_tokens, arrival_time in zip(prompt_lengths, arrival_times)
    ]


def make_replica(**fields):
    """Returns a replica without overlap scheduling or request overhead, as `run_real_engine` is."""
    return dataclasses.replace(
        REFERENCE_REPLICA, has_overlap_scheduling=False, request_overhead_seconds=0, **fields
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "replica_fields",
    [{}, {"max_step_tokens": 128}, {"max_batch_size": 3}, {"has_adaptive_token_budget": True}],
    ids=str,
)
def test_token_times_match_the_real_engine(seed, replica_fields):
    replica = make_replica(**replica_fields)
    arrivals = make_random_arrivals(seed, count=40, duration_seconds=3)
    expected = run_real_engine(replica, arrivals)
    # The simulation merges decode steps at their mean duration, so an arrival may be one step off.
    assert run_simulation(replica, arrivals).token_times == approx(expected.token_times, abs=0.02)


@pytest.mark.parametrize(
    "config",
    [
        BUILT_IN_CONFIGS["qwen3.5-35b-a3b"],
        BUILT_IN_CONFIGS["qwen3-32b"] | {"model_type": "mistral", "sliding_window": 200},
    ],
    ids=["linear attention and MoE", "sliding window"],
)
def test_token_times_match_the_real_engine_for_other_architectures(config):
    step_time_model = AnalyticalStepTimeModel.from_gpu(parse_model_config(config), H100)
    replica = make_replica(step_time=step_time_model, has_adaptive_token_budget=True)
    arrivals = make_random_arrivals(seed=0, count=40, duration_seconds=6)
    expected = run_real_engine(replica, arrivals)
    assert run_simulation(replica, arrivals).token_times == approx(expected.token_times, abs=0.08)


@pytest.mark.parametrize("seed", range(6))
def test_preemptions_match_the_real_engine(seed, monkeypatch):
    replica = make_replica(kv_tokens=2048, max_step_tokens=256)
    arrivals = [
        arrival._replace(prefix_token_ids=array("i"))
        for arrival in make_random_arrivals(seed, count=40, duration_seconds=0)
    ]
    expected = run_real_engine(replica, arrivals)

    # During merged steps no request overtakes one that waits for blocks, so the order may differ.
    merged = run_simulation(replica, arrivals)
    assert sum(merged.token_times) == approx(sum(expected.token_times), rel=0.1)

    monkeypatch.setattr(SimulatedRunningBatch, "count_steps_until_event", lambda self: 1)
    stepwise = run_simulation(replica, arrivals)
    assert stepwise.preemption_count == expected.preemption_count > 0
    assert stepwise.token_times == approx(expected.token_times, rel=0.002)


def test_every_request_finishes_under_any_limits():
    for seed in range(60):
        rng = random.Random(seed)
        replica = dataclasses.replace(
            REFERENCE_REPLICA,
            kv_tokens=rng.choice([1050, 1500, 5000]),
            max_batch_size=rng.choice([1, 2, 64]),
            max_step_tokens=rng.choice([7, 64, 8192]),
            has_overlap_scheduling=rng.random() < 0.5,
            has_adaptive_token_budget=rng.random() < 0.5,
        )
        arrivals = make_random_arrivals(seed, count=12, duration_seconds=rng.choice([0, 1, 50]))
        result = run_simulation(replica, arrivals)
        for arrival, first_token_time, last_token_time in zip(
            arrivals, result.first_token_times, result.last_token_times, strict=True
        ):
            assert arrival.arrival_time < first_token_time <= last_token_time < math.inf


@pytest.mark.parametrize(
    ("user_count", "prompt_tokens", "output_tokens", "prefix_fraction"),
    [(1, 500, 50, 0), (32, 1000, 200, 0), (200, 300, 40, 0), (48, 4000, 100, 0.75)],
)
def test_closed_form_matches_the_simulation(
    user_count, prompt_tokens, output_tokens, prefix_fraction
):
    load = ClosedLoopLoad(make_workload(prompt_tokens, output_tokens, prefix_fraction), user_count)
    row = simulate_sweep_row(load)
    steady_state = compute_steady_state(REFERENCE_REPLICA, load.mean_lengths, user_count)
    assert row.tpot_ms.p50 == approx(1e3 * steady_state.tpot_seconds, rel=0.06)
    assert row.tokens_per_s == approx(steady_state.request_rate * output_tokens, rel=0.06)


def test_users_beyond_the_max_batch_size_only_raise_ttft():
    replica = make_replica(max_batch_size=8)
    workload = make_workload(prompt_tokens=100, output_tokens=20)
    light_row = simulate_sweep_row(ClosedLoopLoad(workload, user_count=16), replica)
    heavy_row = simulate_sweep_row(ClosedLoopLoad(workload, user_count=10**6), replica)
    assert heavy_row.tpot_ms.p50 == approx(light_row.tpot_ms.p50, rel=0.02)
    assert heavy_row.tokens_per_s == approx(light_row.tokens_per_s, rel=0.02)
    assert heavy_row.ttft_ms.p50 == approx(1e3 * 10**6 * 20 / heavy_row.tokens_per_s, rel=0.01)


def test_queue_time_at_batch_size_1_matches_an_md1_queue():
    """With Poisson arrivals and a fixed service time, the mean queue time is
    utilization / (2 (1 - utilization)) service times."""
    replica = make_replica(max_batch_size=1)
    arrival = RequestArrival(
        arrival_time=0.0, prompt_tokens=64, output_tokens=10, prefix_token_ids=array("i")
    )
    [prefill_seconds], [service_seconds], _ = run_simulation(replica, [arrival])

    utilization = 0.5
    rng = random.Random(0)
    arrivals = []
    arrival_time = 0.0
    for _ in range(4000):
        arrival_time += rng.expovariate(utilization / service_seconds)
        arrivals.append(arrival._replace(arrival_time=arrival_time))
    first_token_times = run_simulation(replica, arrivals).first_token_times
    mean_queue_seconds = statistics.fmean(
        first_token_time - prefill_seconds - arrival.arrival_time
        for first_token_time, arrival in zip(first_token_times, arrivals)
    )
    expected_seconds = service_seconds * utilization / (2 * (1 - utilization))
    assert mean_queue_seconds == approx(expected_seconds, rel=0.15)


def test_open_loop_is_overloaded_only_above_the_max_request_rate():
    workload = make_workload(prompt_tokens="500-1500", output_tokens=50)
    max_rate = find_max_batch_state(REFERENCE_REPLICA, workload.mean_lengths, math.inf).request_rate

    light_row = simulate_sweep_row(OpenLoopLoad(workload, 0.7 * max_rate))
    assert not light_row.is_overloaded
    assert light_row.tokens_per_s == approx(0.7 * max_rate * 50)

    heavy_row = simulate_sweep_row(OpenLoopLoad(workload, 1.2 * max_rate))
    assert heavy_row.is_overloaded
    assert heavy_row.tokens_per_s == approx(max_rate * 50, rel=0.05)


def test_sliding_window_bounds_the_time_and_memory_of_a_sequence():
    config = BUILT_IN_CONFIGS["llama-3.1-8b"] | {"model_type": "mistral", "sliding_window": 1024}
    step_time_model = AnalyticalStepTimeModel.from_gpu(parse_model_config(config), H100)
    long_context = StepWorkload.from_decode_batch(32, 20_000, sliding_window=1024)
    full_window = StepWorkload.from_decode_batch(32, 1023)
    expected_seconds = step_time_model.predict_seconds(full_window)
    assert step_time_model.predict_seconds(long_context) == approx(expected_seconds)

    replica = create_reference_replica(step_time_model, sequence_tokens=8000)
    load = ClosedLoopLoad(make_workload(prompt_tokens=8000, output_tokens=400), user_count=100)
    windowed = compute_steady_state(replica, load.mean_lengths, load.user_count)
    unwindowed = compute_steady_state(REFERENCE_REPLICA, load.mean_lengths, load.user_count)
    assert windowed.bottleneck is None
    assert unwindowed.bottleneck == "KV capacity"
    row = simulate_sweep_row(load, replica)
    assert row.tpot_ms.p50 == approx(1e3 * windowed.tpot_seconds, rel=0.03)
