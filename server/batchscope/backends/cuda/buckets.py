"""A CUDA graph has static shapes, so a step's row count is padded up to the next bucket size."""


def round_up_to_bucket(row_count: int) -> int:
    """The sizes are 1, 2, 4, 8, multiples of 16 up to 256, and then eight per power of two."""
    next_power_of_2 = 1 << max(0, row_count - 1).bit_length()
    granularity = next_power_of_2 if next_power_of_2 <= 16 else max(16, next_power_of_2 // 16)
    return max(1, -(-row_count // granularity) * granularity)


def list_bucket_sizes(max_row_count: int) -> list[int]:
    return sorted({round_up_to_bucket(row_count) for row_count in range(1, max_row_count + 1)})
