"""Formats numbers and text for display."""

import math
import re

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_control_characters(text: str) -> str:
    """Keep text from a server from injecting terminal escape sequences."""
    return CONTROL_CHARACTERS.sub("", text)


def format_cell(value: object) -> str:
    """Format `value` for a table. A float gets fewer decimal places as its magnitude grows."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.{_choose_decimal_places(abs(value))}f}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


def _choose_decimal_places(magnitude: float) -> int:
    if magnitude >= 1000:
        return 0
    if magnitude >= 10:
        return 1
    if magnitude >= 0.1:
        return 2
    if 0 < magnitude < 0.01:  # two significant digits, so that a small cost does not print as 0
        return min(6, 1 - math.floor(math.log10(magnitude)))
    return 3
