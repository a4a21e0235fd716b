"""The states of linear attention: their indices, their snapshots, and retried steps."""

import itertools
from array import array
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.backends.device import Device
from batchscope.diagnostics import timing
from batchscope.engine.device_loader import DeviceModelLoader
from batchscope.engine.factory import load_model
from batchscope.model.loading.draft_source import find_draft_model
from batchscope.model.loading.source import find_model
from batchscope.protocol import LoadModelRequest
from batchscope.scheduler.kv_cache.sizing import StateCapacity, compute_state_capacity
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import SamplingParams, Sequence
from batchscope.settings import Settings
from batchscope.simulator.deployment import build_simulated_load_request
from batchscope.utils.errors import SetupError
from support.checkpoints import ARCHITECTURE_CONFIGS, save_checkpoint
from support.engines import EngineHarness, make_decoder, make_random_token_ids

SAMPLED_TOKEN_ID = 7
MAX_STEP_COUNT = 3000


@pytest.fixture(scope="module")
def hybrid_checkpoint(tmp_path_factory):
    config = ARCHITECTURE_CONFIGS["linear with experts"]
    return save_checkpoint(tmp_path_factory.mktemp("hybrid"), **config)


@pytest.fixture(scope="module")
def decoder(hybrid_checkpoint):
    return make_decoder(hybrid_checkpoint, "cpu", max_sequences=4, block_count=64)


def run_and_count_hits(harness, sequence_id, prompt):
    harness.submit(sequence_id, prompt, max_tokens=2).run_until_idle()
    return harness.get_outputs(sequence_id)[0].num_cached_tokens


class SequenceSpec(NamedTuple):
    arrival_step: int
    request_id: int
    prefix_token_id: int
    prefix_tokens: int
    prompt_tokens: int
    max_tokens: int
    return_prompt_logprobs: bool
    abort_after_steps: int | None

    def create_sequence(self, sequence_id):
        prompt = [
            self.prefix_token_id if position < self.prefix_tokens else -sequence_id
            for position in range(self.prompt_tokens)
        ]
        return Sequence(
            id=sequence_id,
            token_ids=array("i", prompt),
            num_prompt_tokens=self.prompt_tokens,
            sampling_params=SamplingParams(
                max_tokens=self.max_tokens, return_prompt_logprobs=self.return_prompt_logprobs
            ),
            request_id=self.request_id,
        )


SEQUENCE_SPECS = st.builds(
    SequenceSpec,
    arrival_step=st.integers(0, 25),
    request_id=st.integers(0, 3),
    prefix_token_id=st.integers(1, 2),
    prefix_tokens=st.sampled_from([0, 40, 70, 100, 200]),
    prompt_tokens=st.integers(1, 150) | st.sampled_from([40, 72, 104]),
    max_tokens=st.integers(1, 40),
    return_prompt_logprobs=st.sampled_from([False, False, True]),
    abort_after_steps=st.none() | st.integers(0, 20),
)


class FakeStateCache:
    """Stores at each state index the token ids that the state was computed from."""

    def __init__(self, num_states):
        self.num_states = num_states
        self.token_ids_by_index = {NO_STATE_INDEX: []}

    def compute_step(self, chunks):
        """Asserts that each chunk starts from the state of its own prefix, and that no chunk writes
        a state that another chunk uses."""
        written_indices = self._list_written_indices(chunks)
        read_only_indices = {
            chunk.state_indices.source
            for chunk in chunks
            if chunk.state_indices.source != chunk.state_indices.target
        }
        assert len(set(written_indices)) == len(written_indices)
        assert read_only_indices.isdisjoint(written_indices)
        assert all(0 <= index < self.num_states for index in written_indices)

        for chunk in chunks:
            token_ids = [*chunk.sequence.token_ids, SAMPLED_TOKEN_ID]
            assert self.token_ids_by_index[chunk.state_indices.source] == token_ids[: chunk.start]
            for position, index in chunk.state_indices.snapshots:
                self.token_ids_by_index[index] = token_ids[:position]
            self.token_ids_by_index[chunk.state_indices.target] = token_ids[: chunk.end]

    def fail_step(self, chunks):
        for index in self._list_written_indices(chunks):
            self.token_ids_by_index[index] = "corrupted"

    def _list_written_indices(self, chunks):
        indices = []
        for chunk in chunks:
            indices.append(chunk.state_indices.target)
            indices += [index for _, index in chunk.state_indices.snapshots]
        return indices


@settings(max_examples=150)
@given(
    specs=st.lists(SEQUENCE_SPECS, min_size=1, max_size=14),
    num_blocks=st.integers(6, 40),
    token_budget=st.integers(6, 300),
    capacity=st.builds(
        StateCapacity, max_sequences=st.integers(1, 6), num_reserved_states=st.integers(1, 5)
    ),
    enable_overlap=st.booleans(),
    failing_steps=st.sets(st.integers(0, 40), max_size=6),
)
def test_every_step_starts_from_the_correct_state_and_no_index_leaks(
    specs, num_blocks, token_budget, capacity, enable_overlap, failing_steps
):
    pool = capacity.create_block_pool(num_blocks)
    scheduler = Scheduler(pool, capacity.max_sequences)
    state_cache = FakeStateCache(capacity.num_states)
    specs = sorted(specs, key=lambda spec: spec.arrival_step)
    sequences = [spec.create_sequence(sequence_id) for sequence_id, spec in enumerate(specs)]

    def commit_chunks(chunks):
        for chunk in chunks:
            if not chunk.sequence.is_finished:
                scheduler.commit_chunk(chunk, SAMPLED_TOKEN_ID if chunk.should_sample else None)

    def retry_chunks(failed_chunks):
        for failed_chunk in failed_chunks:
            for chunk in pool.iter_retry_chunks(failed_chunk, token_budget):
                if not chunk.sequence.is_finished:
                    state_cache.compute_step([chunk])
                    commit_chunks([chunk])

    in_flight_chunks = []
    for step_index in range(MAX_STEP_COUNT):
        for sequence, spec in zip(sequences, specs):
            age_steps = step_index - spec.arrival_step
            if age_steps == 0:
                scheduler.add_sequence(sequence)
            elif age_steps == spec.abort_after_steps and not sequence.is_finished:
                scheduler.finish_sequence(sequence)

        chunks = scheduler.schedule(token_budget).chunks
        if step_index in failing_steps:
            state_cache.fail_step(chunks)
            commit_chunks(in_flight_chunks)
            in_flight_chunks = []
            retry_chunks(chunks)
        elif enable_overlap:
            state_cache.compute_step(chunks)
            commit_chunks(in_flight_chunks)
            in_flight_chunks = chunks
        else:
            state_cache.compute_step(chunks)
            commit_chunks(chunks)

        state_indices = [
            *pool.free_state_indices,
            *pool.state_index_by_sequence.values(),
            *pool.snapshots.values(),
        ]
        assert sorted(state_indices) == list(range(capacity.num_states))
        if all(sequence.is_finished for sequence in sequences):
            break

    assert all(sequence.is_finished for sequence in sequences)
    assert not pool.state_index_by_sequence
    assert not pool.pending_snapshots
    assert not pool.fork_positions
    assert not pool.source_state_indices


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("failing_step", [0, 1, 6])
def test_retried_step_advances_no_state_twice(decoder, failing_step, overlap, monkeypatch, caplog):
    def compute_logits(failing_step):
        harness = EngineHarness(decoder, max_step_tokens=70, overlap=overlap)
        sampler = harness.runner.sampler
        step_indices = itertools.count()

        def sample_or_fail(*arguments):  # after the forward pass, which has advanced the states
            if next(step_indices) == failing_step:
                raise MemoryError
            return sampler(*arguments)

        monkeypatch.setattr(harness.runner, "sampler", sample_or_fail)
        for sequence_id, prompt_tokens in enumerate([100, 5, 45]):
            prompt = make_random_token_ids(prompt_tokens, seed=sequence_id)
            harness.submit(sequence_id, prompt, max_tokens=12, seed=sequence_id)
        harness.run_until_idle()
        return [torch.stack(harness.logits[sequence_id]) for sequence_id in range(3)]

    assert all(map(torch.equal, compute_logits(failing_step), compute_logits(None)))
    assert "MemoryError" in caplog.text


def test_requests_with_one_system_prompt_share_its_snapshot(decoder):
    harness = EngineHarness(decoder)
    system_prompt = make_random_token_ids(140)
    hit_counts = [
        run_and_count_hits(harness, user, system_prompt + make_random_token_ids(70, seed=1 + user))
        for user in range(14)  # more prompts than there are state indices
    ]
    assert hit_counts == [0, 0] + [128] * 12


def test_full_batch_of_chats_keeps_its_snapshots(hybrid_checkpoint):
    user_count = 6
    decoder = make_decoder(hybrid_checkpoint, "cpu", max_sequences=user_count, block_count=100)
    capacity = compute_state_capacity(
        available_bytes=1e9, kv_bytes=0, state_bytes=1, max_sequences=user_count
    )
    decoder.allocate_cache(100, capacity.num_states)
    harness = EngineHarness(decoder)
    histories = [make_random_token_ids(50, seed=user) for user in range(user_count)]
    for turn in range(4):
        sequence_ids = range(turn * user_count, (turn + 1) * user_count)
        for sequence_id, history in zip(sequence_ids, histories):
            harness.submit(sequence_id, [*history, 1, 2, 3], max_tokens=3)
            history += make_random_token_ids(64, seed=turn)
        harness.run_until_idle()
        for sequence_id in sequence_ids:
            assert harness.get_outputs(sequence_id)[0].num_cached_tokens == max(0, 64 * turn - 32)


def test_snapshots_of_a_failed_request_are_dropped(decoder):
    prompt = [7] * 100
    harness = EngineHarness(decoder, max_step_tokens=40)
    harness.submit(0, prompt, logit_bias={10**9: 1.0}).run_until_idle()
    assert [output.finish_reason for output in harness.get_outputs(0)] == ["error"]
    assert not harness.pool.snapshots
    assert run_and_count_hits(harness, 1, prompt) == 0


def test_timed_steps_report_the_experts_that_the_routers_selected(hybrid_checkpoint):
    source = find_model(str(hybrid_checkpoint))
    device = Device(torch.bfloat16)
    server_settings = Settings(max_batch_size=9)
    loader = DeviceModelLoader(server_settings, device, LoadModelRequest(source))
    model = load_model(server_settings, loader)
    assert timing.can_fit_step([100] * 8, prompt_tokens=50, engine_info=model.engine_info)
    assert not timing.can_fit_step([100] * 9, prompt_tokens=50, engine_info=model.engine_info)

    decode = timing.time_steps(model, [100] * 8, shared_prefix_tokens=64, step_count=3).workload
    prefill = timing.time_steps(model, prompt_tokens=200, step_count=3).workload
    assert decode.decode_row_count == 8
    assert prefill.decode_row_count == 0
    for workload in (decode, prefill):
        assert 3 * 3 < workload.active_expert_count <= 3 * 7
    assert timing.time_transformers_generate(source, device, context_tokens=8) > 0


def assert_draft_is_rejected(model, draft):
    with pytest.raises(SetupError, match="cannot be rolled back"):
        find_draft_model(draft, find_model(model))
    with pytest.raises(SetupError, match="cannot be rolled back"):
        build_simulated_load_request(Settings(model=model, draft=draft, simulate="h100-sxm"))


def test_speculation_with_linear_attention_is_rejected_before_loading(tiny, hybrid_checkpoint):
    assert_draft_is_rejected(model="qwen3.5-0.8b", draft="lookup")
    assert_draft_is_rejected(model="qwen3.5-35b-a3b", draft="qwen3.5-0.8b")
    assert_draft_is_rejected(model=str(tiny), draft=str(hybrid_checkpoint))
