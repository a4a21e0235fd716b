"""The engine: batch invariance, sampling options against transformers, overlap, and failures."""

import pytest
import torch
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from batchscope.model.loading.source import find_model_config
from batchscope.protocol import AbortSequenceRequest
from batchscope.worker.model_runner import DeviceModelRunner, DevicePendingStep
from support.checkpoints import VOCAB_SIZE, compute_reference_logits, make_model, save_checkpoint
from support.engines import EngineHarness, make_decoder, make_random_token_ids
from support.proposers import make_fixed_predictor
from support.servers import SMOLLM2_MODEL_ID

SEEDED_OPTIONS = {"max_tokens": 40, "seed": 11, "temperature": 0.9, "top_k": 50, "top_p": 0.95}
ALL_OPTIONS = SEEDED_OPTIONS | {
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "repetition_penalty": 1.2,
    "logit_bias": {5: 2.0},
    "min_p": 0.01,
    "logprobs": 3,
}


@pytest.fixture(scope="module")
def shallow_decoder(tmp_path_factory):
    """SmolLM2's first three layers, which take every code path that the whole model does."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2_MODEL_ID, num_hidden_layers=3)
    directory = save_checkpoint(tmp_path_factory.mktemp("shallow"), model=model)
    return make_decoder(directory, "cpu", torch.bfloat16, max_sequences=64, block_count=260)


def submit_background_load(harness, sequence_count, min_prompt_tokens, max_tokens):
    """Submits sequences with ids from 1. Every second one asks for logprobs."""
    for sequence_id in range(1, sequence_count + 1):
        prompt = make_random_token_ids(min_prompt_tokens + sequence_id % 9, seed=sequence_id)
        logprobs = 1 if sequence_id % 2 else None
        harness.submit(
            sequence_id, prompt, max_tokens=max_tokens, seed=sequence_id, logprobs=logprobs
        )


def get_logprobs(harness, sequence_id):
    return [output.logprobs for output in harness.get_outputs(sequence_id)]


@pytest.mark.parametrize("options", [SEEDED_OPTIONS, ALL_OPTIONS], ids=["seeded", "all options"])
def test_seeded_request_is_bit_identical_under_any_schedule(shallow_decoder, options):
    prompt = make_random_token_ids(96, vocab_size=30_000)
    baseline = EngineHarness(shallow_decoder).submit(0, prompt, **options).run_until_idle()

    def assert_matches_baseline(harness, sequence_id=0):
        harness.submit(sequence_id, prompt, **options).run_until_idle()
        assert harness.get_token_ids(sequence_id) == baseline.get_token_ids(0)
        assert torch.stack(harness.logits[sequence_id]).equal(torch.stack(baseline.logits[0]))
        assert get_logprobs(harness, sequence_id) == get_logprobs(baseline, 0)

    # First, while the decoder's KV cache still holds the baseline's blocks.
    assert_matches_baseline(baseline, sequence_id=1)
    assert baseline.get_outputs(1)[0].num_cached_tokens == 64

    batched = EngineHarness(shallow_decoder)
    submit_background_load(batched, sequence_count=63, min_prompt_tokens=3, max_tokens=12)
    assert_matches_baseline(batched)
    assert max(report.step.workload.decode_row_count for report in batched.reports) == 64

    for max_step_tokens in (1, 7, 33):
        assert_matches_baseline(EngineHarness(shallow_decoder, max_step_tokens))

    for overlap in (False, True):
        harness = EngineHarness(shallow_decoder, block_count=8, overlap=overlap)
        submit_background_load(harness, sequence_count=2, min_prompt_tokens=50, max_tokens=50)
        assert_matches_baseline(harness)
        assert harness.was_preempted(0)


@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_for_fairness_leaves_logits_bit_identical(tiny, overlap):
    decoder = make_decoder(tiny, "cpu")
    sequence_ids = range(6)

    def run_large_request(new_request_steps):
        harness = EngineHarness(decoder, max_step_tokens=40, overlap=overlap)
        for sequence_id in sequence_ids:
            prompt = make_random_token_ids(70, seed=sequence_id)
            harness.submit(sequence_id, prompt, request_id=1000, seed=sequence_id, max_tokens=30)
        for step_index in range(20):
            harness.engine.step()
            if step_index in new_request_steps:
                harness.submit(100 + step_index, [step_index] * 9, max_tokens=20)
        return harness.run_until_idle()

    baseline = run_large_request(new_request_steps=[])
    contended = run_large_request(new_request_steps=[1, 12, 15])
    assert not any(map(baseline.was_preempted, sequence_ids))
    assert any(map(contended.was_preempted, sequence_ids))
    for sequence_id in sequence_ids:
        expected_logits = torch.stack(baseline.logits[sequence_id])
        assert torch.stack(contended.logits[sequence_id]).equal(expected_logits)


@pytest.mark.parametrize("backend_name", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("overlap", [False, True])
def test_sampling_options_and_logprobs_match_transformers(tiny, backend_name, overlap):
    prompt = make_random_token_ids(70, vocab_size=40)
    output_tokens = 8
    stop_token_id = 9
    logit_bias = {stop_token_id: 100.0, 3: 6.0, 200: 7.0}
    decoder = make_decoder(tiny, backend_name, max_sequences=2)
    harness = EngineHarness(decoder, max_step_tokens=50, overlap=overlap)
    harness.submit(1, [1, 2], max_tokens=5)
    harness.submit(
        0,
        prompt,
        max_tokens=output_tokens + 5,
        min_tokens=output_tokens - 1,
        stop_token_ids=frozenset([stop_token_id]),
        temperature=0,
        logit_bias=logit_bias,
        repetition_penalty=1.3,
        presence_penalty=0.7,
        frequency_penalty=0.9,
        logprobs=4,
        return_prompt_logprobs=True,
    )
    output_token_ids = harness.run_until_idle().get_token_ids(0)
    assert len(output_token_ids) == output_tokens
    assert harness.get_outputs(0)[-1].finish_reason == "stop"

    token_ids = prompt + output_token_ids
    reference_logits = compute_reference_logits(tiny, token_ids)
    for index, token_id in enumerate(output_token_ids):
        logits = reference_logits[len(prompt) + index - 1].clone()
        logits[list(logit_bias)] += torch.tensor(list(logit_bias.values()))
        if index < output_tokens - 1:  # before min_tokens
            logits[stop_token_id] = -torch.inf
        history = torch.tensor([token_ids[: len(prompt) + index]])
        logits = RepetitionPenaltyLogitsProcessor(1.3)(history, logits[None])[0]
        output_counts = torch.bincount(history[0, len(prompt) :], minlength=VOCAB_SIZE)
        logits -= 0.9 * output_counts
        logits[output_counts > 0] -= 0.7
        assert token_id == logits.argmax()
    assert len(set(output_token_ids)) < output_tokens  # a repeat exercises the penalties

    entries = [entry for output in harness.get_outputs(0) for entry in output.logprobs]
    assert [entry.token_id for entry in entries] == token_ids[1:]
    for entry, expected_logprobs in zip(entries, reference_logits.log_softmax(1)):
        assert entry.logprob == pytest.approx(float(expected_logprobs[entry.token_id]), abs=1e-4)
        assert entry.top_token_ids == expected_logprobs.topk(4).indices.tolist()


def test_overlap_launches_a_step_before_waiting_for_the_previous_one(tiny, monkeypatch):
    calls = []

    def record_calls(owner, method_name, label):
        method = getattr(owner, method_name)

        def wrapper(*arguments):
            calls.append(label)
            return method(*arguments)

        monkeypatch.setattr(owner, method_name, wrapper)

    record_calls(DeviceModelRunner, "launch_step", "launch")
    record_calls(DevicePendingStep, "wait_for_result", "wait")
    harness = EngineHarness(make_decoder(tiny, "cpu"), overlap=True)
    harness.submit(0, [1, 2, 3], max_tokens=3).run_until_idle()
    assert calls == ["launch", "launch", "wait", "launch", "wait", "wait"]


def test_padding_token_ids_are_never_sampled(tmp_path):
    padding_token_ids = range(248_077, 248_320)
    model = make_model(vocab_size=padding_token_ids.stop, hidden_size=24)
    model.lm_head.weight.data[padding_token_ids.start :] *= 30  # now nearly always sampled
    decoder = make_decoder(save_checkpoint(tmp_path, model=model), "cpu")

    def sample_max_token_id(harness):
        harness.submit(0, [1], max_tokens=40)
        harness.submit(1, [2], max_tokens=20, temperature=0).run_until_idle()
        return max(harness.get_token_ids(0) + harness.get_token_ids(1))

    assert sample_max_token_id(EngineHarness(decoder)) in padding_token_ids
    masking_harness = EngineHarness(decoder, padding_token_ids=padding_token_ids)
    assert sample_max_token_id(masking_harness) < padding_token_ids.start


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fault", ["NaN", "exception"])
def test_fault_fails_one_request_and_invalidates_its_cached_blocks(tmp_path, fault, overlap):
    nan_token_id = 255
    model = make_model()
    model.model.embed_tokens.weight.data[nan_token_id] = torch.nan
    decoder = make_decoder(save_checkpoint(tmp_path, model=model), "cpu")
    healthy_options = {"max_tokens": 20, "seed": 3, "logit_bias": {nan_token_id: -100.0}}
    baseline = EngineHarness(decoder).submit(0, [1, 2], **healthy_options).run_until_idle()

    harness = EngineHarness(decoder, max_step_tokens=40, overlap=overlap)
    harness.submit(0, [1, 2], **healthy_options)
    if fault == "NaN":
        harness.submit(1, [7] * 100 + [nan_token_id])
    else:
        harness.submit(1, [7] * 100, logit_bias={10**9: 1.0})
    harness.run_until_idle()
    assert [output.finish_reason for output in harness.get_outputs(1)] == ["error"]
    assert harness.get_token_ids(0) == baseline.get_token_ids(0)
    assert not harness.pool.hash_to_block_id


@pytest.mark.parametrize("overlap", [False, True])
def test_abort_frees_blocks_immediately(tiny, overlap):
    harness = EngineHarness(make_decoder(tiny, "cpu", max_sequences=1), overlap=overlap)
    harness.submit(0, [1] * 50, max_tokens=400)
    harness.submit(1, [2], max_tokens=400)
    harness.engine.step()
    assert harness.pool.num_used_blocks == 2

    for sequence_id in (1, 0, 0):
        harness.engine.handle_command(AbortSequenceRequest(sequence_id))
    assert not harness.pool.num_used_blocks
    assert not harness.run_until_idle().get_outputs(1)


def test_long_prompt_gets_small_chunks_only_while_others_decode(shallow_decoder):
    # The token budget is that of the whole SmolLM2, and does not depend on measured times.
    step_time_model = make_fixed_predictor(
        find_model_config("smollm2-135m"), flops=1e12, bandwidth=5e10
    )

    def get_max_chunk_tokens(decoding_count):
        harness = EngineHarness(shallow_decoder)
        harness.engine.step_time_model = step_time_model
        for sequence_id in range(1, decoding_count + 1):
            harness.submit(sequence_id, [sequence_id], max_tokens=12)
        harness.engine.step()
        harness.submit(0, make_random_token_ids(600), max_tokens=1).run_until_idle()
        workloads = [report.step.workload for report in harness.reports]
        return max(
            workload.prefill_tokens
            for workload in workloads
            if workload.decode_row_count == decoding_count
        )

    assert get_max_chunk_tokens(decoding_count=0) == 512
    assert 16 <= get_max_chunk_tokens(decoding_count=16) < 128
