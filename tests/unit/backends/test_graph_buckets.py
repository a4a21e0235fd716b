"""The row counts to which a step is padded for a CUDA graph."""

from batchscope.backends.cuda.buckets import list_bucket_sizes, round_up_to_bucket


def test_there_are_few_buckets():
    assert list_bucket_sizes(40) == [1, 2, 4, 8, 16, 32, 48]
    assert len(list_bucket_sizes(4096)) == 52


def test_padding_is_at_most_15_rows_or_one_eighth():
    for row_count in range(1, 9000):
        assert row_count <= round_up_to_bucket(row_count) <= max(row_count + 15, 1.125 * row_count)


def test_a_bucket_size_is_not_padded():
    assert all(round_up_to_bucket(size) == size for size in list_bucket_sizes(9000))
