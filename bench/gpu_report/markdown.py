"""Formats the blocks of the summary."""

import re
from collections.abc import Iterable, Sequence

from batchscope_client.formatting import format_cell, strip_control_characters


def escape_text(text: str) -> str:
    """Kernel names and error messages contain characters that Markdown would interpret."""
    return re.sub(r"[\\`*|<\[]|\b_", r"\\\g<0>", " ".join(strip_control_characters(text).split()))


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [_format_row(headers), "|---" * len(headers) + "|"]
    lines += map(_format_row, rows)
    return "\n".join(lines)


def _format_row(values: Sequence[object]) -> str:
    return "| " + " | ".join(escape_text(format_cell(value)) for value in values) + " |"
