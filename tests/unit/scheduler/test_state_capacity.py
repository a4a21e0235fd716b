"""How much memory the states of linear attention get."""

import pytest

from batchscope.protocol import SetLimitsRequest
from batchscope.scheduler.kv_cache.sizing import StateCapacity, compute_state_capacity
from batchscope.settings import Settings
from batchscope.utils.errors import SetupError
from support.simulated_engine import SimulatedEngineHarness


@pytest.mark.parametrize(
    ("kv_bytes", "state_bytes", "max_sequences", "expected"),
    [
        (10**12, 0, 256, StateCapacity(max_sequences=256, num_reserved_states=0)),
        (10**12, 50_000_000, 16, StateCapacity(max_sequences=16, num_reserved_states=32)),
        (10**12, 50_000_000, 256, StateCapacity(max_sequences=75, num_reserved_states=25)),
        (10**9, 50_000_000, 256, StateCapacity(max_sequences=135, num_reserved_states=45)),
    ],
)
def test_batch_size_is_lowered_to_fit_the_states(kv_bytes, state_bytes, max_sequences, expected):
    available_bytes = 10e9
    assert compute_state_capacity(available_bytes, kv_bytes, state_bytes, max_sequences) == expected


def test_too_little_memory_for_states_is_rejected():
    with pytest.raises(SetupError, match="50 MB for each user"):
        compute_state_capacity(
            available_bytes=1e8, kv_bytes=10**9, state_bytes=50_000_000, max_sequences=256
        )


def test_simulated_gpu_holds_states_beside_its_kv_cache():
    harness = SimulatedEngineHarness(Settings(model="qwen3.5-35b-a3b", simulate="h100-sxm", tp=1))
    engine_info = harness.engine_info
    scheduler = harness.engine.scheduler
    harness.engine.handle_command(SetLimitsRequest())
    assert scheduler.running.max_batch_size == engine_info.max_batch_size < 64

    weight_bytes = 69.3e9
    bytes_per_state = 30 * 32 * 128 * 128 * 4  # layers, heads, key and value dims, float32
    kv_bytes_per_token = 10 * 2 * 2 * 256 * 2  # layers, K and V, heads, head_dim, bfloat16
    state_bytes = len(scheduler.block_pool.free_state_indices) * bytes_per_state
    used_bytes = weight_bytes + state_bytes + engine_info.kv_tokens * kv_bytes_per_token
    assert 0.9 < used_bytes / engine_info.hardware.memory < 0.93
