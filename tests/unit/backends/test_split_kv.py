"""Split-KV partitioning of a step's attention. No kernel runs."""

from array import array

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchscope.backends import make_backend
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cuda.split_kv import PARTITION_TOKENS, SplitKvPartitioner
from batchscope.model_config.parsing import BUILT_IN_CONFIGS, parse_model_config
from batchscope.model_config.workload import StepLimits
from support.gpus import GPU_PROPERTIES, InterpreterDevice


def make_batch(sequences):
    """Each sequence is (first position, number of new tokens)."""
    chunks = [
        (array("i", [0] * token_count), first_position, array("i"))
        for first_position, token_count in sequences
    ]
    return ForwardBatch.from_chunks(chunks, logit_indices=[])


@given(
    st.lists(st.tuples(st.integers(0, 40_000), st.sampled_from([1, 1, 1, 5, 16, 90])), min_size=1),
    st.builds(
        SplitKvPartitioner,
        tile_tokens=st.integers(1, 16),
        target_task_count=st.integers(1, 300),
        max_partial_count=st.integers(0, 5000),
    ),
)
def test_tasks_cover_every_partition_once_and_partial_results_never_overlap(sequences, partitioner):
    batch = make_batch(sequences)
    tasks, first_partial_indices = partitioner(batch)
    assert len(tasks) <= partitioner.get_max_task_count(len(batch.token_ids), len(sequences))
    # Each by the tile's first row.
    covered_counts = {}
    partition_counts = {}
    row_counts = {}
    partial_indices = []
    for row, row_count, position, _, first_partition, end_partition in sorted(tasks.tolist()):
        partition_count = -(-(position + row_count) // PARTITION_TOKENS)
        assert covered_counts.get(row, 0) == first_partition < end_partition
        covered_counts[row] = end_partition
        partition_counts[row] = partition_count
        row_counts[row] = row_count
        if first_partial_indices[row] < 0:
            assert (first_partition, end_partition) == (0, partition_count)
            continue
        row_starts = first_partial_indices[row] + partition_count * np.arange(row_count)
        assert first_partial_indices[row : row + row_count].tolist() == row_starts.tolist()
        task_indices = row_starts[:, None] + np.arange(first_partition, end_partition)
        partial_indices += task_indices.ravel().tolist()
    assert covered_counts == partition_counts
    assert sum(row_counts.values()) == len(batch.token_ids)
    assert len(set(partial_indices)) == len(partial_indices)
    assert max(partial_indices, default=-1) < partitioner.max_partial_count


@pytest.mark.parametrize("model_name", ["qwen2.5-1.5b", "llama-3.1-8b"])
@pytest.mark.parametrize(
    "sequences",
    [
        pytest.param([(32_000, 1)], id="alone"),
        pytest.param([(128, 1)] * 16 + [(32_000, 1)], id="among 17"),
        pytest.param([(128, 1)] * 255 + [(32_000, 1)], id="among 256"),
        pytest.param([(128, 1)] * 16 + [(32_000, 1), (0, 500)], id="beside a prefill"),
        pytest.param([(128, 1)] * 16 + [(32_000, 100)], id="as a prefill"),
        pytest.param([(8000, 1)] * 24, id="24 long contexts"),
    ],
)
def test_a_long_context_is_balanced_over_an_h100_in_any_batch(model_name, sequences):
    model_config = parse_model_config(BUILT_IN_CONFIGS[model_name] | {"vocab_size": 8})
    gpu = GPU_PROPERTIES["H100"]
    step_limits = StepLimits(
        max_tokens=4096, max_sequences=256, max_logit_rows=1, max_context_tokens=32_768
    )
    backend = make_backend("cuda", InterpreterDevice(torch.float16, gpu), model_config, step_limits)
    tasks, _ = backend.graph_runner.partitioner(make_batch(sequences))
    partition_counts = tasks[:, 5] - tasks[:, 4]
    partitions_per_sm = partition_counts.sum() * model_config.heads.num_kv_heads / gpu.sm_count
    assert partition_counts.max() <= max(1, partitions_per_sm / 2)
