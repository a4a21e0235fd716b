"""Mixtures of experts and linear attention on the cuda backend."""

from array import array

import numpy as np
import pytest
import torch

from batchscope.backends.base import DeltaNetWeights
from batchscope.backends.batch import ForwardBatch
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX, StateIndices
from support.checkpoints import ARCHITECTURE_CONFIGS, compute_reference_logits, save_checkpoint
from support.cuda_backends import (
    HALF_DTYPE,
    HAS_GPU,
    make_cuda_backend,
    make_random_tensor,
    make_reference_backend,
    make_step_limits,
)
from support.engines import compute_all_logits, make_decoder, make_random_token_ids
from support.fake_cuda import matmul_in_fixed_order


def make_architecture_backend(architecture, dtype, weight_format="auto", **overrides):
    config = ARCHITECTURE_CONFIGS[architecture] | overrides
    step_limits = make_step_limits(max_tokens=80, max_sequences=4)
    return make_cuda_backend(dtype, weight_format, step_limits=step_limits, **config)


def make_inputs(backend, chunk_lengths, state_indices=()):
    """Returns a batch with chunks of these lengths, in the form that the backend's ops take."""
    chunks = [(array("i", [0] * length), 0, array("i", [0] * 3)) for length in chunk_lengths]
    batch = ForwardBatch.from_chunks(chunks, logit_indices=[0], state_indices=state_indices)
    if backend.name != "cuda":
        return batch
    graph_size = backend.graph_runner.get_graph_size(len(batch.token_ids), logit_row_count=1)
    backend.graph_runner.upload_batch(batch, graph_size)
    return backend.graph_runner.get_inputs(graph_size)


def upload_padded_rows(backend, inputs, x):
    """Copies `x` to the device, with NaN in the rows that pad `inputs` to a graph's size."""
    padding = x.new_full((len(inputs.token_ids) - len(x), x.shape[1]), torch.nan)
    return torch.cat([x, padding]).to(backend.device.device_type, backend.device.dtype)


@pytest.mark.parametrize(
    "architecture", ARCHITECTURE_CONFIGS if HAS_GPU else ["linear with experts"]
)
def test_logits_match_transformers(tmp_path, architecture):
    token_ids = make_random_token_ids(150 if HAS_GPU else 6)
    chunk_sizes = (41, 1, 30) if HAS_GPU else (4, 1)
    save_checkpoint(tmp_path, **ARCHITECTURE_CONFIGS[architecture])
    expected = compute_reference_logits(tmp_path, token_ids)
    decoder = make_decoder(tmp_path, "cuda", max_sequences=1)
    logits = compute_all_logits(decoder, token_ids, chunk_sizes)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def make_moe_runner(backend):
    """Returns a function from (x, router_logits) to (output, active expert count)."""
    config = backend.model_config.moe_config

    def load_random_experts(linear):
        weights = make_random_tensor(config.num_experts, linear.out_features, linear.in_features)
        return backend.load_expert_matrices(
            weights * torch.linspace(0.05, 0.2, linear.in_features),
            expert_count=config.num_experts,
            format=linear.get_weight_format(backend.formats),
            gated=linear.is_gated,
        )

    gate_up, down = map(load_random_experts, config.linears[1:3])

    def run_moe(x, router_logits):
        row_count = len(x)
        inputs = make_inputs(backend, [row_count])
        x = upload_padded_rows(backend, inputs, x)
        router_logits = upload_padded_rows(backend, inputs, router_logits)
        backend.active_expert_count.zero_()
        output = backend.fused_moe(
            x, router_logits, config, gate_up, down, shared_output=x, inputs=inputs
        )
        return output[:row_count].cpu().float(), int(backend.active_expert_count)

    return run_moe


@pytest.mark.parametrize(
    ("dtype", "weight_format"), [(HALF_DTYPE, "int4"), (torch.float32, "int8")], ids=str
)
def test_moe_is_correct_and_independent_of_the_other_rows_routing(
    monkeypatch, dtype, weight_format
):
    monkeypatch.setattr(np, "matmul", matmul_in_fixed_order)
    backend = make_architecture_backend(
        "linear with experts", dtype, weight_format, num_experts=5, num_experts_per_tok=2
    )
    x = make_random_tensor(35, 72)
    router_logits = make_random_tensor(35, 6, seed=1)
    router_logits[:, 1] = 4  # this expert has several tiles
    router_logits[:, 3] = -9  # this expert has none
    router_logits[0, [0, 2, 4]] = 1  # a tie
    run_moe = make_moe_runner(backend)
    output, active_count = run_moe(x, router_logits)
    expected, expected_count = make_moe_runner(make_reference_backend(backend))(x, router_logits)
    assert active_count == expected_count == 4
    row_errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
    assert row_errors.max() < max(1e-5, 2 * torch.finfo(dtype).eps)

    x[33] = torch.nan
    router_logits[33] = torch.nan
    subset_output, _ = run_moe(x[32:], router_logits[32:])
    assert subset_output[::2].equal(output[32::2])
    assert subset_output[1].isnan().all()
    _, active_count = run_moe(x[:1], router_logits[:1])
    assert active_count == 2


def make_delta_net_runner(backend):
    """Returns a function that runs chunks of (rows, StateIndices), and the states that it uses."""
    config = backend.model_config.layers[0].mixer
    load_vector = backend.load_vector
    weights = DeltaNetWeights(
        conv_weight=load_vector(make_random_tensor(config.conv_kernel_size * config.conv_dim) / 2),
        decay_rates=load_vector(-make_random_tensor(config.num_value_heads).exp() / 9),
        decay_biases=load_vector(make_random_tensor(config.num_value_heads)),
        norm_weight=load_vector(1 + make_random_tensor(config.value_head_dim)),
    )
    states = backend.allocate_state_cache(config, state_count=5)
    for tensor in states:
        tensor.fill_(torch.nan)

    def run_delta_net(*chunks):
        chunk_rows, state_indices = zip(*chunks)
        chunk_lengths = [len(rows) for rows in chunk_rows]
        inputs = make_inputs(backend, chunk_lengths, state_indices)
        x = upload_padded_rows(backend, inputs, torch.cat(chunk_rows))
        output = backend.delta_net(x, config, weights, states, inputs)
        return output[: sum(chunk_lengths)].cpu().float()

    return run_delta_net, states


@pytest.mark.parametrize("dtype", [torch.float32, HALF_DTYPE], ids=str)
def test_linear_attention_is_correct_and_bit_identical_in_any_chunks_and_from_a_snapshot(dtype):
    backend = make_architecture_backend(
        "linear", dtype, linear_num_key_heads=1, linear_num_value_heads=2
    )
    x = make_random_tensor(6, backend.model_config.layers[0].mixer.linears[0].out_features)
    run_delta_net, states = make_delta_net_runner(backend)
    run_reference, _ = make_delta_net_runner(make_reference_backend(backend))
    from_zeros = StateIndices(source=NO_STATE_INDEX, target=0)
    full_output = run_delta_net((x, from_zeros._replace(snapshots=((1, 1), (4, 2)))))
    expected = run_reference((x, from_zeros))
    assert (full_output - expected).norm() < max(1e-5, torch.finfo(dtype).eps) * expected.norm()
    # Two sequences start from the same snapshot, and the third updates the other one in place.
    output = run_delta_net(
        (x[1:3], StateIndices(source=1, target=3)),
        (x[4:5], StateIndices(source=2, target=2)),
        (x[1:2], StateIndices(source=1, target=0)),
    )
    assert output.equal(full_output[[1, 2, 4, 1]])
    output = run_delta_net(
        (x[3:4], StateIndices(source=3, target=3)), (x[5:], StateIndices(source=2, target=2))
    )
    assert output.equal(full_output[[3, 5]])
    assert all(tensor[4].isnan().all() for tensor in states)
