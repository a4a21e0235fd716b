"""The per-row parameters of the `sample` op."""

from typing import NamedTuple


class SamplingMetadata[Value](NamedTuple):
    """`sample` takes a float32 table with these columns, and one row for each row of logits."""

    inverse_temperature: Value  # 0 for greedy sampling
    top_k: Value  # 0 disables it
    top_p: Value
    min_p: Value
    uniform_sample: Value  # the random number in [0, 1) that selects among the remaining tokens


SAMPLING_COLUMN_COUNT = len(SamplingMetadata._fields)
# The column indices, for kernels: `row[SAMPLING_COLUMN.top_k]`.
SAMPLING_COLUMN = SamplingMetadata(*range(SAMPLING_COLUMN_COUNT))
