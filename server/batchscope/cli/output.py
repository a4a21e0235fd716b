"""Prints text, tables and JSON. Text and cells are never interpreted as rich markup."""

from collections.abc import Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from batchscope_client.formatting import format_cell

print_text = Console(markup=False, highlight=False, emoji=False, soft_wrap=True).print


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right" if table.columns else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(format_cell, row))
    # With a fixed width, a narrow terminal wraps the lines instead of truncating digits.
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def print_json(document: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(document)).decode())
