"""Prefix cache hits, and how much memory the prefix cache touches."""

from array import array

from batchscope.scheduler.kv_cache.block_pool import BlockPool, get_num_required_blocks
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import SamplingParams, Sequence


def prefill_and_count_hits(block_pool, prompt, cache_salt=""):
    """Runs `prompt` alone to its end, and returns the number of tokens from the prefix cache."""
    scheduler = Scheduler(block_pool, max_batch_size=1)
    sequence = Sequence(
        id=0,
        token_ids=array("i", prompt),
        num_prompt_tokens=len(prompt),
        sampling_params=SamplingParams(max_tokens=1, cache_salt=cache_salt),
    )
    scheduler.add_sequence(sequence)
    scheduler_output = scheduler.schedule(token_budget=10**6)
    scheduler.commit_chunk(scheduler_output.chunks[0], token_id=1)
    [(_, num_cached_tokens)] = scheduler_output.admitted
    return num_cached_tokens


def test_hit_requires_the_same_prefix_and_salt():
    block_pool = BlockPool(100)
    prompt = list(range(100))
    assert prefill_and_count_hits(block_pool, prompt) == 0
    assert prefill_and_count_hits(block_pool, prompt) == 96
    assert prefill_and_count_hits(block_pool, prompt[:96]) == 64  # the last token is computed
    assert prefill_and_count_hits(block_pool, prompt[:40] + prompt) == 32
    assert prefill_and_count_hits(block_pool, prompt, cache_salt="other") == 0


def test_cache_touches_new_blocks_only_for_repeated_prefixes():
    block_pool = BlockPool(1000, num_initial_blocks=8)
    prompts = [[user] * 129 for user in range(20)]
    assert not any(prefill_and_count_hits(block_pool, prompt) for prompt in prompts)
    assert block_pool.num_resident_blocks == 8

    hit_counts = [prefill_and_count_hits(block_pool, prompt) for prompt in 3 * prompts]
    assert hit_counts[-1] == 128
    assert block_pool.num_resident_blocks >= 20 * (get_num_required_blocks(129) - 1)
