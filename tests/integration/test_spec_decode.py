"""Speculative decoding gives the same output, whatever draft tokens are proposed."""

import random
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.backends.device import Device
from batchscope.cost_model.counting import StepCostCounter
from batchscope.engine.device_loader import DeviceModelLoader
from batchscope.engine.factory import create_engine, load_model
from batchscope.model.loading.draft_source import find_draft_model
from batchscope.model.loading.source import find_model, find_model_config
from batchscope.model_config.workload import StepWorkload
from batchscope.protocol import LoadModelRequest
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, get_block_hash
from batchscope.scheduler.sequence import SamplingParams, Sequence
from batchscope.settings import Settings
from batchscope.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftEstimate, Proposer
from batchscope.utils.errors import SetupError
from support.checkpoints import make_byte_tokenizer, make_model, save_checkpoint
from support.engines import EngineHarness, make_decoder, make_random_token_ids
from support.proposers import (
    attach_proposers,
    count_draft_and_accepted_tokens,
    make_draft_model,
    make_fixed_predictor,
)
from support.reports import compute_iteration_stats

SAMPLING_OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "logprobs": 3},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3, "logprobs": 0},
    {"logit_bias": {7: 6.0, 9: -3.0}, "stop_token_ids": frozenset({7}), "min_tokens": 11},
    {"return_prompt_logprobs": True, "logprobs": 1, "min_p": 0.05},
]


class RandomProposer(Proposer):
    """Proposes drafts of random length. A draft token is taken from `target_token_ids`, which is
    indexed by sequence id and position, with probability 0.7, or else from `wrong_token_ids`."""

    def __init__(self, target_token_ids, seed, wrong_token_ids=range(256)):
        self.target_token_ids = target_token_ids
        self.rng = random.Random(seed)
        self.wrong_token_ids = wrong_token_ids

    def estimate_draft(self, sequence):
        draft_length = self.rng.randrange(12)
        return DraftEstimate([1.0] * draft_length) if draft_length else None

    def propose_tokens(self, draft_lengths, step_seconds):
        drafts = {}
        for sequence, draft_length in draft_lengths.items():
            start = len(sequence.token_ids)
            positions = range(start, start + draft_length)
            drafts[sequence] = [self._choose_token(sequence, position) for position in positions]
        return drafts, []

    def remove_sequence(self, sequence):
        pass

    def _choose_token(self, sequence, position):
        token_ids = self.target_token_ids[sequence.id]
        if position < len(token_ids) and self.rng.random() < 0.7:
            return token_ids[position]
        return self.rng.choice(self.wrong_token_ids)


def run_requests(harness, requests):
    """Runs (prompt, sampling options) pairs, whose indices are their sequence ids."""
    for sequence_id, (prompt, sampling_options) in enumerate(requests):
        harness.submit(sequence_id, prompt, **sampling_options)
    return harness.run_until_idle()


def run_with_proposer(harness, proposer, requests):
    return run_requests(attach_proposers(harness, proposer), requests)


def get_results(harness, requests):
    """Returns the token ids, logprobs and finish reason of each request."""
    results = []
    for sequence_id in range(len(requests)):
        outputs = harness.get_outputs(sequence_id)
        logprobs = [entry for output in outputs for entry in output.logprobs]
        results.append((harness.get_token_ids(sequence_id), logprobs, outputs[-1].finish_reason))
    return results


def get_full_token_ids(harness, requests):
    """Returns the prompt and the output of each request, concatenated."""
    return [
        prompt + harness.get_token_ids(sequence_id)
        for sequence_id, (prompt, _) in enumerate(requests)
    ]


def make_random_requests(rng):
    shared_prefix = make_random_token_ids(70, seed=rng.random())
    requests = []
    for seed in range(rng.randint(1, 6)):
        prefix = shared_prefix[: rng.choice([0, 40, 70])]
        suffix = make_random_token_ids(rng.randint(1, 30), seed=rng.random())
        options = rng.choice(SAMPLING_OPTIONS) | {"seed": seed, "max_tokens": rng.randint(1, 60)}
        requests.append((prefix + suffix, options))
    return requests


def compute_block_hashes(token_ids):
    sequence = make_sequence(token_ids)
    return {get_block_hash(sequence, index) for index in range(len(token_ids) // BLOCK_SIZE)}


def make_sequence(token_ids):
    return Sequence(0, array("i", token_ids), num_prompt_tokens=1, sampling_params=SamplingParams())


@pytest.fixture(scope="module")
def decoder(tiny):
    return make_decoder(tiny, "cpu", max_sequences=6, block_count=64)


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6), overlap=st.booleans(), block_count=st.sampled_from([6, 9, 64]))
def test_random_drafts_change_no_output_and_no_cached_block(decoder, seed, overlap, block_count):
    rng = random.Random(seed)
    requests = make_random_requests(rng)
    baseline = run_requests(EngineHarness(decoder), requests)
    target_token_ids = get_full_token_ids(baseline, requests)
    # A follow-up starts from whatever its first turn left in the prefix cache.
    follow_ups = [
        (token_ids + [1], {"max_tokens": 2, "logprobs": 2}) for token_ids in target_token_ids
    ]
    follow_up_baseline = run_requests(EngineHarness(decoder), follow_ups)

    max_step_tokens = rng.choice([8, 50, 512])
    harness = EngineHarness(decoder, max_step_tokens, block_count, overlap)
    run_with_proposer(harness, RandomProposer(target_token_ids, seed), requests)
    assert get_results(harness, requests) == get_results(baseline, requests)

    prompt_lengths = [len(prompt) for prompt, _ in requests]
    latency_count = sum(
        len(stats.first_token_latencies) + len(stats.inter_token_latencies)
        for stats in compute_iteration_stats(harness.reports, prompt_lengths)
    )
    assert latency_count == sum(map(len, target_token_ids)) - sum(prompt_lengths)

    valid_hashes = set().union(*map(compute_block_hashes, target_token_ids))
    assert harness.pool.hash_to_block_id.keys() <= valid_hashes
    harness.reports.clear()
    run_requests(harness, follow_ups)
    assert get_results(harness, follow_ups) == get_results(follow_up_baseline, follow_ups)


@pytest.mark.parametrize("overlap", [False, True])
def test_accounting_of_steps_with_draft_tokens(decoder, overlap):
    prompt = make_random_token_ids(20)
    requests = [(prompt, {"max_tokens": 100})]
    baseline = run_requests(EngineHarness(decoder), requests)
    proposer = RandomProposer(get_full_token_ids(baseline, requests), seed=0)
    harness = run_with_proposer(EngineHarness(decoder, overlap=overlap), proposer, requests)

    step_reports = [report for report in harness.reports if report.step]
    step_stats = compute_iteration_stats(step_reports, prompt_lengths=[len(prompt)])
    draft_count, accepted_count = count_draft_and_accepted_tokens(harness)
    assert draft_count > accepted_count > 20
    assert sum(stats.num_accepted_tokens for stats in step_stats) == accepted_count
    assert len(step_reports) + accepted_count == 100

    cost_counter = StepCostCounter(decoder.backend.model_config, decoder.backend.formats)
    num_computed_tokens = len(prompt)
    for stats in step_stats[1:]:
        report = stats.report
        # A decode row and its draft tokens cost as much as a prefill chunk of as many rows.
        row_count = 1 + report.step.workload.draft_token_count
        prefill = StepWorkload(logit_row_count=row_count)
        prefill.add_prefill_chunk(num_computed_tokens, row_count)
        assert cost_counter(report.step.workload) == cost_counter(prefill)
        assert len(stats.inter_token_latencies) == len(report.outputs)
        assert len(set(stats.inter_token_latencies)) == 1
        num_computed_tokens += len(report.outputs)


def test_nan_at_a_rejected_draft_token_fails_no_request(tmp_path):
    nan_token_id = 99
    model = make_model()
    model.model.embed_tokens.weight.data[nan_token_id] = torch.nan
    decoder = make_decoder(save_checkpoint(tmp_path, model=model), "cpu")
    requests = [([1, 2, 3], {"max_tokens": 40, "logit_bias": {nan_token_id: -100.0}})]
    baseline = run_requests(EngineHarness(decoder), requests)
    target_token_ids = get_full_token_ids(baseline, requests)
    for seed in range(4):
        proposer = RandomProposer(target_token_ids, seed, wrong_token_ids=[nan_token_id])
        harness = run_with_proposer(EngineHarness(decoder), proposer, requests)
        assert get_results(harness, requests) == get_results(baseline, requests)
        draft_count, _ = count_draft_and_accepted_tokens(harness)
        assert draft_count

    # A request that samples the token itself still fails.
    requests = [([1], {"logit_bias": {nan_token_id: 100.0}})]
    harness = run_with_proposer(EngineHarness(decoder), proposer, requests)
    assert harness.get_outputs(0)[-1].error


def test_step_that_fails_on_its_draft_tokens_is_retried_without_them(decoder):
    requests = [([1, 2, 3], {"max_tokens": 20})]
    baseline = run_requests(EngineHarness(decoder), requests)
    invalid_proposer = RandomProposer([[]], seed=0, wrong_token_ids=[None])
    harness = run_with_proposer(EngineHarness(decoder), invalid_proposer, requests)
    assert get_results(harness, requests) == get_results(baseline, requests)


def test_proposer_that_raises_is_removed(decoder, caplog):
    requests = [([1, 2, 3], {"max_tokens": 20})]
    baseline = run_requests(EngineHarness(decoder), requests)
    raising_proposer = RandomProposer(target_token_ids=None, seed=0)
    harness = run_with_proposer(EngineHarness(decoder), raising_proposer, requests)
    assert get_results(harness, requests) == get_results(baseline, requests)
    assert caplog.text.count("The draft failed") == 1


@pytest.mark.parametrize(("overlap", "block_count"), [(False, 64), (True, 64), (False, 7)])
def test_draft_model_with_the_target_weights_is_always_accepted(
    tiny, decoder, overlap, block_count
):
    """Its KV cache, seeds and penalties must follow the target sequence, across preemptions too."""
    requests = [
        (
            make_random_token_ids(64) + [index] * (9 * index),
            options | {"seed": index, "max_tokens": 70},
        )
        for index, options in enumerate(SAMPLING_OPTIONS)
    ]
    baseline = run_requests(EngineHarness(decoder), requests)
    proposer = make_draft_model(tiny, max_step_tokens=40)
    harness = EngineHarness(decoder, block_count=block_count, overlap=overlap)
    run_with_proposer(harness, proposer, requests)
    assert get_results(harness, requests) == get_results(baseline, requests)

    draft_count, accepted_count = count_draft_and_accepted_tokens(harness)
    assert accepted_count > 180
    assert draft_count - accepted_count <= MAX_DRAFT_TOKENS  # those after the one stop token
    assert any(map(harness.was_preempted, range(len(requests)))) == (block_count == 7)

    # The proposer is told of finished sequences in the next step.
    harness.submit(9, [1], max_tokens=1).run_until_idle()
    assert not proposer.block_pool.num_used_blocks
    assert not proposer.draft_states


def test_draft_model_recovers_after_rejections(tiny, decoder):
    int8_formats = find_model_config(str(tiny)).resolve_formats("cpu", "float32", "int8")
    proposer = make_draft_model(tiny, formats=int8_formats)
    requests = [(make_random_token_ids(30), {"max_tokens": 300, "temperature": 0})]
    baseline = run_requests(EngineHarness(decoder), requests)
    harness = run_with_proposer(EngineHarness(decoder), proposer, requests)
    draft_count, accepted_count = count_draft_and_accepted_tokens(harness)
    assert draft_count > accepted_count > 200
    assert harness.get_token_ids(0) == baseline.get_token_ids(0)


def test_unrelated_draft_model_with_a_smaller_vocabulary_is_seldom_used(tmp_path, monkeypatch):
    decoder = make_decoder(save_checkpoint(tmp_path / "target", vocab_size=300), "cpu")
    proposer = make_draft_model(save_checkpoint(tmp_path / "draft", hidden_size=48))
    step_time_model = make_fixed_predictor(decoder.backend.model_config, bandwidth=5e9)
    monkeypatch.setattr(proposer, "step_time_model", step_time_model)
    requests = [([299, 1], {"max_tokens": 400, "logit_bias": {290: 2.0}})]
    harness = run_with_proposer(EngineHarness(decoder), proposer, requests)
    draft_count, _ = count_draft_and_accepted_tokens(harness)
    assert 0 < draft_count < 120
    assert len(harness.get_token_ids(0)) == 400


def test_draft_model_with_another_tokenizer_is_rejected(tiny, tmp_path):
    tokenizer = make_byte_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    directory = save_checkpoint(tmp_path, tokenizer=tokenizer, vocab_size=300)
    target_source = find_model(str(tiny))
    message = rf"draft {directory}: .*token 258 is '<tool>' in the draft"
    with pytest.raises(SetupError, match=message):
        find_draft_model(str(directory), target_source)
    with pytest.raises(SetupError, match="its tokenizer is not"):
        find_draft_model("smollm2-135m", target_source)
    with pytest.raises(SetupError, match="--draft lookup"):
        find_draft_model("lookups", target_source)
    assert find_draft_model("Lookup", target_source) is None
    assert find_draft_model("llama-3.2-1b", find_model("llama-3.1-8b")).name == "llama-3.2-1b"


def test_draft_model_is_loaded_in_int8_and_only_on_request(tiny):
    def load_on_cpu(server_settings, load_request):
        loader = DeviceModelLoader(server_settings, Device(torch.float32), load_request)
        return load_model(server_settings, loader)

    source = find_model(str(tiny))
    model = load_on_cpu(Settings(), LoadModelRequest(source))
    assert create_engine(model, send_event=lambda event: None).speculative_decoder is None
    assert model.engine_info.draft is None

    model = load_on_cpu(Settings(draft="x"), LoadModelRequest(source, draft_source=source))
    assert model.engine_info.formats.weights.name == "float32"
    assert model.engine_info.draft.formats.weights.name == "int8"
