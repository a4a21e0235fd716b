"""On the CPU, sequences with a common cached prefix read it together, with bit-identical logits."""

import random
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cpu import backend
from batchscope.backends.cpu.shared_prefix import MAX_GROUP_TILES, find_shared_prefix_groups
from batchscope.model.loading.source import find_model_config
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE
from batchscope.scheduler.output import MAX_PROMPT_LOGPROB_ROWS
from support.checkpoints import make_model, save_checkpoint
from support.engines import EngineHarness, make_decoder, make_random_token_ids

PREFIX_BLOCK_COUNT = 6
MAX_SEQUENCES = 24
MAX_LOGIT_ROWS = MAX_SEQUENCES + MAX_PROMPT_LOGPROB_ROWS


@pytest.fixture(
    scope="module",
    params=[("bfloat16", "auto", 2), ("float32", "auto", 6), ("bfloat16", "int8", 1)],
    ids=str,
)
def decoder(request, tmp_path_factory):
    dtype_name, kv_format, num_kv_heads = request.param
    model = make_model("qwen2", num_key_value_heads=num_kv_heads)
    # An outlier in the key bias, which an int8 KV cache handles separately from the keys.
    model.model.layers[0].self_attn.k_proj.bias.data[5] = 30
    checkpoint = save_checkpoint(tmp_path_factory.mktemp("shared"), model=model)
    model_config = find_model_config(str(checkpoint))
    return make_decoder(
        checkpoint,
        "cpu",
        getattr(torch, dtype_name),
        max_sequences=MAX_SEQUENCES,
        block_count=90,
        formats=model_config.resolve_formats("cpu", dtype_name, kv_format=kv_format),
    )


def prefill(decoder, token_ids, position, block_table):
    decoder(ForwardBatch.from_chunks([(token_ids, position, block_table)], logit_indices=[0]))


def compute_logits(decoder, chunks):
    """Return the logits of the rows of `chunks` in one step, up to MAX_LOGIT_ROWS rows."""
    row_count = sum(len(token_ids) for token_ids, _, _ in chunks)
    logit_indices = range(min(row_count, MAX_LOGIT_ROWS))
    return decoder(ForwardBatch.from_chunks(chunks, logit_indices)).clone()


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_sequence_has_the_same_logits_in_a_shared_prefix_group_as_alone(decoder, seed):
    rng = random.Random(seed)
    for kv_cache in decoder.kv_caches:
        kv_cache.fill_(torch.nan)
    prefix = array("i", make_random_token_ids(PREFIX_BLOCK_COUNT * BLOCK_SIZE, seed))
    prefill(decoder, prefix, position=0, block_table=array("i", range(PREFIX_BLOCK_COUNT)))
    chunks = []
    for sequence_index in range(rng.randint(2, 20)):
        shared_block_count = rng.choice([0, 1, 2, 5, 6, 6, 6, 6])
        shared_token_count = shared_block_count * BLOCK_SIZE
        unshared_token_count = rng.randrange(40)
        new_token_count = rng.choice([1, 1, 3, 11])
        first_block_id = PREFIX_BLOCK_COUNT + 2 * sequence_index
        block_table = array("i", [*range(shared_block_count), first_block_id, first_block_id + 1])
        token_count = unshared_token_count + new_token_count
        token_ids = array("i", make_random_token_ids(token_count, rng.random()))
        if unshared_token_count:
            prefill(decoder, token_ids[:unshared_token_count], shared_token_count, block_table)
        position = shared_token_count + unshared_token_count
        chunks.append((token_ids[unshared_token_count:], position, block_table))
    batched_logits = compute_logits(decoder, chunks)
    unbatched_logits = torch.cat([compute_logits(decoder, [chunk]) for chunk in chunks])
    assert batched_logits.equal(unbatched_logits[: len(batched_logits)])


def test_the_engine_groups_sequences_by_prefix_in_any_arrival_order(tiny, monkeypatch):
    groups_by_step = []

    def record_groups(batch, tiles, sliding_window):
        groups = find_shared_prefix_groups(batch, tiles, sliding_window)
        groups_by_step.append(groups)
        return groups

    monkeypatch.setattr(backend, "find_shared_prefix_groups", record_groups)
    harness = EngineHarness(make_decoder(tiny, "cpu", max_sequences=MAX_SEQUENCES, block_count=64))
    prefixes = [
        make_random_token_ids(3 * BLOCK_SIZE, seed=1),
        make_random_token_ids(4 * BLOCK_SIZE, seed=2),
    ]
    harness.submit(100, prefixes[0] + [0], max_tokens=1)
    harness.submit(101, prefixes[1] + [0], max_tokens=1)
    harness.run_until_idle()
    for sequence_id in range(20):
        harness.submit(sequence_id, prefixes[sequence_id % 2] + [sequence_id], max_tokens=3)
    harness.submit(20, [5] * 100, max_tokens=3)
    harness.run_until_idle()
    group_sizes = sorted(
        (tile_count, shared_page_count)
        for _, tile_count, shared_page_count in groups_by_step[-1].tolist()
    )
    assert group_sizes == [(1, 0), (2, 3), (2, 4), (MAX_GROUP_TILES, 3), (MAX_GROUP_TILES, 4)]
