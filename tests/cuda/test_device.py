"""The device code: on a GPU if there is one, and otherwise with a fake `torch.cuda`."""

import gc
import os
import weakref

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GenerationMixin

from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cuda import tuning
from batchscope.backends.cuda.device import CudaDevice
from batchscope.backends.cuda.matmul import TritonMatmul
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.diagnostics import timing
from batchscope.engine import warm_up
from batchscope.engine.factory import LoadedModel
from batchscope.model.loading.source import find_model
from batchscope.protocol import EngineInfo
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE
from batchscope.scheduler.kv_cache.sizing import StateCapacity
from batchscope.structured_output import constraint
from batchscope.worker.model_runner import DeviceModelRunner
from support.checkpoints import ARCHITECTURE_CONFIGS, BASE_CONFIG, save_checkpoint
from support.cuda_backends import HAS_GPU
from support.engines import EngineHarness, make_decoder, make_random_token_ids
from support.gpu_probe import probe_gpu
from support.grammars import BYTE_VOCABULARY, make_json_schema_params
from support.proposers import attach_proposers, count_draft_and_accepted_tokens, make_draft_model
from support.servers import REPOSITORY_ROOT, ServerProcess

SAMPLING_OPTIONS = {"logprobs": 2, "presence_penalty": 1.0, "logit_bias": {1: 1.0}, "top_p": 0.9}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 320}
    return save_checkpoint(tmp_path_factory.mktemp("small"), **config)


@pytest.fixture(autouse=True)
def skip_tuning(monkeypatch):
    """One large tile is fastest to interpret. On a GPU it would not fit in the registers."""
    if HAS_GPU:
        tiling = TritonMatmul(block_m=16, block_n=32, block_k=32, num_warps=4, num_stages=2)
    else:
        tiling = TritonMatmul(block_m=64, block_n=256, block_k=128, num_warps=1, num_stages=1)
    monkeypatch.setattr(tuning, "select_kernels", lambda *_: [tiling] * 20)


def run_mixed_requests(model, backend_name):
    """Covers chunked prefill, a mixed step, a request that stops early, and every kind of output.
    Returns each request's token ids, and all the logprobs and probabilities in one list."""
    decoder = make_decoder(model, backend_name, max_step_tokens=8, max_sequences=3)
    harness = EngineHarness(decoder, overlap=backend_name == "cuda")
    harness.submit(0, make_random_token_ids(2), max_tokens=4, seed=1, **SAMPLING_OPTIONS)
    harness.submit(
        1, make_random_token_ids(9), max_tokens=2, top_k=5, logprobs=1, return_prompt_logprobs=True
    )
    harness.submit(
        2, [7], return_probabilities=True, logit_bias={9: 99.0}, stop_token_ids=frozenset([9])
    )
    harness.run_until_idle()
    token_ids = []
    values = []
    for sequence_id in range(3):
        token_ids.append(harness.get_token_ids(sequence_id))
        for output in harness.get_outputs(sequence_id):
            values += [entry.logprob for entry in output.logprobs]
            if output.probabilities:
                values += output.probabilities.raw_probabilities
    return token_ids, values


@pytest.fixture(scope="module")
def reference_outputs(model):
    token_ids, values = run_mixed_requests(model, "reference")
    return token_ids, pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize("device_is_behind", [True, False], ids=["device behind", "device ahead"])
def test_overlapped_steps_match_the_reference(model, reference_outputs, device_is_behind):
    with probe_gpu(device_is_behind):
        assert run_mixed_requests(model, "cuda") == reference_outputs


def test_speculative_steps_replay_graphs_and_do_not_change_the_outputs(model):
    def generate(harness):
        return (
            harness.submit(0, [1, 2], max_tokens=7, **SAMPLING_OPTIONS)
            .run_until_idle()
            .get_outputs(0)
        )

    with probe_gpu() as probe:
        decoder = make_decoder(model, "cuda", max_step_tokens=4, max_sequences=2)
        expected = generate(EngineHarness(decoder, overlap=True))
        draft_model = make_draft_model(model, "cuda", max_step_tokens=4, max_sequences=2)
        harness = attach_proposers(EngineHarness(decoder, overlap=True), draft_model)
        replay_count_before = probe.replay_count
        assert generate(harness) == expected
        assert count_draft_and_accepted_tokens(harness) == (4, 4)
        forward_pass_count = sum(1 + len(report.step.draft_passes) for report in harness.reports)
        assert probe.replay_count - replay_count_before == forward_pass_count


def test_a_bitmask_is_built_between_a_forward_pass_and_its_sampling(model, monkeypatch):
    monkeypatch.setattr(constraint, "SLOW_MASK_THRESHOLD_SECONDS", 9)

    def generate(harness):
        params = make_json_schema_params({"type": "string", "minLength": 2, "maxLength": 2})
        harness.submit(
            0, [1, 2], max_tokens=4, vocabulary=BYTE_VOCABULARY, **params | SAMPLING_OPTIONS
        )
        return harness.submit(1, [3], max_tokens=2).run_until_idle().get_token_ids(0)

    expected = generate(EngineHarness(make_decoder(model, "reference")))
    with probe_gpu() as probe:
        decoder = make_decoder(model, "cuda", max_step_tokens=4, max_sequences=2)
        decoder.backend.warm_up(decoder.forward)
        harness = EngineHarness(decoder, overlap=True)
        original_launch_step = harness.runner.launch_step
        is_deferred_by_step = []

        def record_launch(chunks, shared_context_tokens):
            pending_step = original_launch_step(chunks, shared_context_tokens)
            is_deferred_by_step.append(pending_step.sampler_output is None)
            return pending_step

        monkeypatch.setattr(harness.runner, "launch_step", record_launch)
        wait_count_before = probe.wait_count
        assert generate(harness) == expected
        assert sum(is_deferred_by_step) == 3
        assert 0 < probe.wait_count - wait_count_before <= len(is_deferred_by_step)


def test_overlapped_hybrid_moe_steps_match_the_references_tokens_and_expert_counts(tmp_path):
    config = ARCHITECTURE_CONFIGS["linear with experts"] | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_value_head_dim": 20,
    }
    model = save_checkpoint(tmp_path, **config)

    def generate(backend_name):
        decoder = make_decoder(model, backend_name, max_step_tokens=4, max_sequences=2)
        harness = EngineHarness(decoder, overlap=True)
        harness.submit(0, [1, 2], max_tokens=3).submit(1, [3], max_tokens=2).run_until_idle()
        expert_counts = [report.step.workload.active_expert_count for report in harness.reports]
        return [harness.get_token_ids(0), harness.get_token_ids(1)], expert_counts

    expected_token_ids, expected_counts = generate("reference")
    assert len(set(expected_counts)) > 1
    with probe_gpu():
        assert generate("cuda") == (expected_token_ids, expected_counts)


def wait_for_the_wrong_event(device, start, end):
    start.synchronize()
    return 1e-3


def reuse_one_pinned_buffer(device, array, buffers={}):  # noqa: B006
    values = torch.from_numpy(array)
    pinned = buffers.setdefault((values.shape, values.dtype), values.pin_memory())
    return pinned.copy_(values).to("cuda", non_blocking=True)


RACES = [("get_elapsed_seconds", wait_for_the_wrong_event), ("upload", reuse_one_pinned_buffer)]


@pytest.mark.parametrize(("method_name", "faulty_method"), [(None, None), *RACES])
def test_copies_are_intact_while_the_device_is_behind_unless_a_race_is_injected(
    monkeypatch, method_name, faulty_method
):
    def copy_to_device_and_back(first_value):
        start = device.record_event()
        probe.delay_device()
        uploads = [device.upload(np.full(7, first_value + offset, np.int32)) for offset in (0, 1)]
        downloads = list(map(device.download, uploads))
        device.get_elapsed_seconds(start, device.record_event())
        values = [int(download[0]) for download in downloads]
        device.synchronize()
        return values

    if faulty_method:
        monkeypatch.setattr(CudaDevice, method_name, faulty_method)
    with probe_gpu() as probe:
        device = CudaDevice(torch.float32)
        copy_to_device_and_back(10)  # allocating pinned memory may wait for the device
        assert (copy_to_device_and_back(20) == [20, 21]) == (faulty_method is None)


@pytest.mark.skipif(HAS_GPU, reason="it tests the fake; the test above injects races on a GPU")
@pytest.mark.parametrize(("method_name", "faulty_method"), RACES)
def test_the_fake_gpu_detects_a_race(
    model, reference_outputs, monkeypatch, method_name, faulty_method
):
    monkeypatch.setattr(CudaDevice, method_name, faulty_method)
    with probe_gpu(device_is_behind=False):  # a device that is never behind hides the race
        assert run_mixed_requests(model, "cuda") == reference_outputs
    # An IndexError comes from using the poison value as a token id.
    with probe_gpu(), pytest.raises((AssertionError, IndexError)):
        assert run_mixed_requests(model, "cuda") == reference_outputs


@pytest.mark.parametrize(("weight_format", "kv_format"), [("auto", "auto"), ("int4", "int8")])
def test_every_step_is_one_graph_of_nine_launches_per_layer_and_never_synchronizes(
    model, monkeypatch, weight_format, kv_format
):
    model_config = find_model(str(model)).model_config
    formats = model_config.resolve_formats("cuda", "float32", weight_format, kv_format)
    with probe_gpu() as probe:
        decoder = make_decoder(model, "cuda", max_step_tokens=4, max_sequences=2, formats=formats)
        decoder.backend.warm_up(decoder.forward)
        harness = EngineHarness(decoder, overlap=True)
        original_launch_step = harness.runner.launch_step
        decode_flags_by_step = []

        def check_launch(chunks, shared_context_tokens):
            wait_count = probe.wait_count
            replay_count = probe.replay_count
            pending_step = original_launch_step(chunks, shared_context_tokens)
            assert (probe.wait_count, probe.replay_count) == (wait_count, replay_count + 1)
            decode_flags_by_step.append({chunk.is_decode for chunk in chunks})
            return pending_step

        monkeypatch.setattr(harness.runner, "launch_step", check_launch)
        harness.submit(0, [1, 2], max_tokens=3, **SAMPLING_OPTIONS)
        harness.submit(1, [3] * 4, max_tokens=1)
        harness.run_until_idle()
        assert decode_flags_by_step == [{False}, {False, True}, {True}]
        assert len(harness.get_token_ids(0)) == 3
        graph_runner = decoder.backend.graph_runner
        launch_counts = set()
        for size, replay in graph_runner.replay_by_size.items():
            graph_runner.upload_batch(ForwardBatch.from_chunks([], []), size)
            launch_counts.add(probe.count_launches(replay))
        # Outside the layers: the embedding, the final norm, and two for the LM head.
        assert launch_counts == {9 * BASE_CONFIG["num_hidden_layers"] + 4}


def test_warm_up_runs_each_matmul_kernel_once_and_captures_every_size(model, monkeypatch):
    eager_row_counts = []
    original_call = TritonMatmul.__call__

    def record_row_count(tiling, x, *arguments):
        if gc.isenabled():  # it is disabled during a capture
            eager_row_counts.append(len(x))
        return original_call(tiling, x, *arguments)

    monkeypatch.setattr(TritonMatmul, "__call__", record_row_count)
    with probe_gpu():
        decoder = make_decoder(model, "cuda", max_step_tokens=4, max_sequences=2)
        decoder.backend.warm_up(decoder.forward)
        graph_sizes = decoder.backend.graph_runner.replay_by_size
        assert [size.token_count for size in graph_sizes] == [4, 2, 1]
        assert eager_row_counts == [4] * len(decoder.backend.matmul_dispatcher.kernels)


def test_the_watchdog_allows_for_kernels_far_slower_than_the_ceilings(model, monkeypatch):
    monkeypatch.setattr(warm_up, "TIMED_PROMPT_TOKENS", 2)
    monkeypatch.setattr(CudaDevice, "get_elapsed_seconds", report_ten_seconds)
    with probe_gpu():
        decoder = make_decoder(model, "cuda", max_step_tokens=8, max_sequences=1)
        backend = decoder.backend
        counter = StepCostCounter(backend.model_config, backend.formats)
        hardware = HardwareCeilings("fast", flops=1e15, bandwidth=1e13, memory=1e10)
        engine_info = EngineInfo(
            device="cuda",
            backend="cuda",
            dtype="float32",
            formats=backend.formats,
            hardware=hardware,
            max_model_len=backend.step_limits.max_context_tokens,
            kv_tokens=BLOCK_SIZE,
            max_batch_size=1,
            max_step_seconds=0.0,
        )
        loaded_model = LoadedModel(
            runner=DeviceModelRunner(decoder),
            engine_info=engine_info,
            num_blocks=1,
            num_initial_blocks=None,
            state_capacity=StateCapacity(max_sequences=1),
            create_step_time_model=lambda: OnlineStepTimeModel(counter, hardware),
            create_speculative_decoder=lambda: None,
        )
        seconds = warm_up.estimate_max_step_seconds(loaded_model, counter)
    # The largest step has four times the tokens of the timed one, and a longer context.
    assert 3 * 10 < seconds < 40 * 10


def report_ten_seconds(device, start, end):
    end.synchronize()
    return 10.0


@pytest.mark.parametrize("weight_format", ["int8", "int4"])
def test_loading_leaves_only_quantized_weights_on_the_gpu(tmp_path, weight_format):
    model = save_checkpoint(tmp_path, hidden_size=120)  # 4-bit groups come in pairs
    model_config = find_model(str(model)).model_config
    formats = model_config.resolve_formats("cuda", "float32", weight_format)
    with probe_gpu(device_is_behind=False) as probe:
        allocated_before = probe.get_allocated_bytes()
        decoder = make_decoder(
            model, "cuda", max_step_tokens=1, max_sequences=1, block_count=0, formats=formats
        )
        allocated_bytes = probe.get_allocated_bytes() - allocated_before
        backend = decoder.backend
        attention_layer, _ = decoder.layers[0]
        buffers = (attention_layer.rope_table, backend.logits_buffer, backend.attention_partials)
        buffer_bytes = sum(buffer.nbytes for buffer in buffers)
        weight_bytes = sum(linear.count_weight_bytes(formats) for linear in model_config.linears)
        # The remainder is norms and a step's inputs, and is less than any matrix in 16 bits.
        remaining_bytes = allocated_bytes - buffer_bytes - weight_bytes
        assert 0 < remaining_bytes < 2 * min(linear.weight_count for linear in model_config.linears)


@pytest.mark.skipif(not HAS_GPU, reason="torch's sync debug mode needs a real GPU")
def test_a_launch_never_synchronizes_with_a_real_gpu(model):
    decoder = make_decoder(model, "cuda")
    decoder.backend.warm_up(decoder.forward)
    harness = EngineHarness(decoder, overlap=True).submit(
        0, [1, 2, 3], max_tokens=3, **SAMPLING_OPTIONS
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        harness.run_until_idle()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(harness.get_token_ids(0)) == 3


def test_graphs_are_freed_with_their_decoder_and_never_during_a_capture(model):
    with probe_gpu():
        decoder = make_decoder(model, "cuda", max_step_tokens=1, max_sequences=1)
        decoder.backend.warm_up(decoder.forward)
        device = decoder.backend.device
        backend_reference = weakref.ref(decoder.backend)
        gc.disable()
        try:
            del decoder
            assert backend_reference() is None
            assert not device.graphs
        finally:
            gc.enable()

        x = torch.ones(4, device="cuda")
        gc_enabled_by_call = []

        def negate_in_place():
            gc_enabled_by_call.append(gc.isenabled())
            x.neg_()

        device.capture_graph(negate_in_place)
        assert gc_enabled_by_call == [True, False]
        assert gc.isenabled()


def test_transformers_is_timed_with_torchs_default_blas_settings(model, monkeypatch):
    def is_split_k_allowed():
        return torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k

    split_k_by_call = []
    original_generate = GenerationMixin.generate

    def record_split_k(*arguments, **keywords):
        split_k_by_call.append(is_split_k_allowed())
        return original_generate(*arguments, **keywords)

    monkeypatch.setattr(timing, "DECODE_STEP_COUNT", 2)
    monkeypatch.setattr(GenerationMixin, "generate", record_split_k)
    with probe_gpu():
        device = CudaDevice(torch.float32)
        timing.time_transformers_generate(find_model(str(model)), device, context_tokens=2)
    assert split_k_by_call == [True]
    assert not is_split_k_allowed()


def test_float32_matmuls_are_not_rounded_to_tf32():
    torch.set_float32_matmul_precision("high")  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 does
    with probe_gpu():
        CudaDevice(torch.float32)
    assert not torch.backends.cuda.matmul.allow_tf32


def build_server_environment(cache_directory):
    environment = {"XDG_CACHE_HOME": str(cache_directory)}
    if HAS_GPU:
        return environment | {"BATCHSCOPE_THREADS": "8"}
    python_path = f"{REPOSITORY_ROOT / 'tests/support/fake_gpu'}:{os.environ.get('PYTHONPATH', '')}"
    return environment | {"BATCHSCOPE_THREADS": "1", "PYTHONPATH": python_path.rstrip(":")}


def test_the_first_start_tunes_the_kernels_and_a_restart_uses_the_cache(model, tmp_path):
    prompt = make_random_token_ids(2)
    sampling_options = {"max_tokens": 4, "temperature": 0, "logprobs": 1}
    reference = EngineHarness(make_decoder(model, "reference"))
    token_ids = reference.submit(0, prompt, **sampling_options).run_until_idle().get_token_ids(0)
    expected_text = AutoTokenizer.from_pretrained(model).decode(token_ids)

    flags = ("--max-step-tokens", 4, "--max-batch-size", 2, "--dtype", "float32")
    with ServerProcess(model, *flags, env=build_server_environment(tmp_path)) as server:
        tuned_matmul_count = server.log.count("Choosing kernels")
        assert tuned_matmul_count >= 5
        assert "cannot run" not in server.log
        assert server.get_first_choice(prompt=prompt, **sampling_options)["text"] == expected_text
        server.engine_process.kill()
        assert server.get_first_choice(prompt=prompt, **sampling_options)["text"] == expected_text
        assert server.log.count("Choosing kernels") == tuned_matmul_count
