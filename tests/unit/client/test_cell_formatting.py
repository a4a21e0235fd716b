"""Formatting numbers for table cells."""

from batchscope_client.formatting import format_cell


def test_a_small_value_keeps_two_significant_digits():
    values = [0.0, 0.00042, 0.0061, 0.013, 2.5, 1234.5]
    expected = ["0.000", "0.00042", "0.0061", "0.013", "2.50", "1,234"]
    assert list(map(format_cell, values)) == expected
