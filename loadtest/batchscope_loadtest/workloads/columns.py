"""Parses columns of numbers and timestamps in the locale formats that spreadsheets export.

"1.234" and "01/02/2024" each have two interpretations. A column is parsed with every candidate
parser, and a parser is discarded when it fails on a cell. If the remaining parsers disagree, the
column is ambiguous.
"""

import functools
import math
import re
from array import array
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from batchscope_loadtest.workloads.records import RecordReader

# Takes CSV text or any JSON value. Raises ValueError, TypeError or OverflowError to reject it.
CellParser = Callable[[Any], float]
MAX_TOKEN_COUNT = 10_000_000
MONTH_ABBREVIATIONS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
# Groups: three date fields, hour, minute, second, fraction of a second, AM or PM, time zone
DATETIME_PATTERN = re.compile(
    r"(\w+)[-./ ]+(\w+)[-./, ]+(\d+)[T, ]+(\d\d?):(\d\d):(\d\d)(?:[.,](\d+))?"
    r"\s*([AP]M)?\s*(Z|UTC|[-+][\d:]+)?",
    re.IGNORECASE,
)


class NumericColumn:
    """The values of one column, under each parser that has accepted all cells so far."""

    def __init__(
        self,
        record_reader: RecordReader,
        name: str,
        parsers: list[CellParser],
        expected_format: str,
    ) -> None:
        self.record_reader = record_reader
        self.name = name
        self.expected_format = expected_format
        self.values_by_parser = {parser: array("d") for parser in parsers}
        self.has_dates = False
        # (record number, cell) of the first cell on which the parsers disagree
        self.first_ambiguous_cell: tuple[int, object] | None = None

    def add_cells(self, cells: Sequence[object], record_numbers: Sequence[int]) -> None:
        """Parse `cells`. Raises `ClientError` if no parser remains."""
        last_failure_index = 0
        for parser, values in list(self.values_by_parser.items()):
            previous_length = len(values)
            try:
                values.extend(map(parser, cells))
            except (ValueError, TypeError, OverflowError):
                last_failure_index = max(last_failure_index, len(values) - previous_length)
                del self.values_by_parser[parser]
        if not self.values_by_parser:
            cause = f"{self.name} is {cells[last_failure_index]!r:.60}. Give {self.expected_format}"
            raise self.record_reader.make_error(record_numbers[last_failure_index], cause)

        self.has_dates = ":" in str(cells[0])
        if not self.first_ambiguous_cell:
            new_values = [
                np.array(values[-len(cells) :]) for values in self.values_by_parser.values()
            ]
            ambiguous_indices = np.flatnonzero(np.ptp(new_values, axis=0))
            if len(ambiguous_indices):
                index = ambiguous_indices[0]
                self.first_ambiguous_cell = (record_numbers[index], cells[index])

    def resolve_values(self, relative: bool = False) -> np.ndarray:
        """Return the values. Raises `ClientError` if the remaining parsers disagree.

        With `relative`, only differences between values matter, so a constant offset between
        parsers is allowed. Timestamps that all fall on one ambiguous date have such an offset.
        """
        values, *alternatives = map(np.frombuffer, self.values_by_parser.values())
        if not self.first_ambiguous_cell:
            return values
        for alternative in alternatives:
            if relative:
                is_ambiguous = np.ptp(values - alternative) > 1e-5
            else:
                is_ambiguous = (values != alternative).any()
            if is_ambiguous:
                record_number, cell = self.first_ambiguous_cell
                remedy = (
                    "dates like 2024-01-31" if self.has_dates else "numbers like 1234 or 1.2340"
                )
                cause = f"{self.name} is {cell!r}, which can be read in two ways. Write {remedy}"
                raise self.record_reader.make_error(record_number, cause)
        return values


def make_count_column(record_reader: RecordReader, name: str) -> NumericColumn:
    """Create a column of token counts."""
    parsers: list[CellParser] = [
        functools.lru_cache(maxsize=1 << 16, typed=True)(_make_count_parser(number_parser))
        for number_parser in _make_number_parsers(record_reader)
    ]
    expected_format = f"a whole number from 0 to {MAX_TOKEN_COUNT:,}"
    return NumericColumn(record_reader, name, parsers, expected_format)


def make_time_column(record_reader: RecordReader, name: str) -> NumericColumn:
    """Create a column that keeps numbers unchanged, and converts dates to Unix time."""
    # Naive and aware datetimes cannot be subtracted, so all cells have a time zone or none has.
    epochs = (datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC))
    datetime_parsers = [
        _make_datetime_parser(field_order, epoch)
        for field_order in ("ymd", "dmy", "mdy")
        for epoch in epochs
    ]
    parsers = _make_number_parsers(record_reader) + datetime_parsers
    expected_format = (
        "a number, or a date and a time with its seconds like 2024-01-31 18:17:03.5, in the same "
        "form on every line"
    )
    return NumericColumn(record_reader, name, parsers, expected_format)


def _make_number_parsers(record_reader: RecordReader) -> list[CellParser]:
    """Return a decimal-point parser and a decimal-comma parser."""
    # In JSON and in comma-separated files, "." never separates thousands.
    allows_point_grouping = record_reader.separator not in (",", None)
    return [
        _make_number_parser(decimal_mark=".", thousands_mark=","),
        _make_number_parser(decimal_mark=",", thousands_mark="." if allows_point_grouping else ""),
    ]


def _make_number_parser(decimal_mark: str, thousands_mark: str) -> CellParser:
    grouping_pattern = rf"[{thousands_mark}\s'\u2019]"
    integer_pattern = rf"[-+]?(?:[1-9]\d{{0,2}}(?:{grouping_pattern}\d{{3}})+|\d*)"
    number_pattern = re.compile(rf"({integer_pattern})(?:[{decimal_mark}](\d*))?([eE][-+]?\d+)?")

    def parse_number(cell: Any) -> float:
        if type(cell) is not str:
            value = math.nan if type(cell) is bool else float(cell)
        elif cell.replace(decimal_mark, "", 1).isdecimal():
            value = float(cell.replace(decimal_mark, "."))
        elif match := number_pattern.fullmatch(cell.strip()):
            integer_part, fraction_digits, exponent = match.groups(default="")
            integer_part = re.sub(grouping_pattern, "", integer_part)
            value = float(f"{integer_part}.{fraction_digits}{exponent}")
        else:
            value = math.nan
        if not math.isfinite(value):
            raise ValueError
        return value

    return parse_number


def _make_count_parser(parse_number: CellParser) -> CellParser:
    def parse_count(cell: object) -> float:
        value = parse_number(cell)
        if not value.is_integer() or not 0 <= value <= MAX_TOKEN_COUNT:
            raise ValueError
        return value

    return parse_count


def _make_datetime_parser(field_order: str, epoch: datetime) -> CellParser:
    """`field_order` is the order of year, month and day, such as "dmy"."""

    def parse_datetime(cell: str) -> float:
        # Fast path for ISO 8601, which most files use. Its colons are at indices 13 and 16.
        if field_order == "ymd" and cell[13:17:3] == "::":
            try:
                return (datetime.fromisoformat(cell) - epoch).total_seconds()
            except ValueError:
                pass
        match = DATETIME_PATTERN.fullmatch(str(cell).strip())
        if not match:
            raise ValueError
        *date_fields, hour, minute, second, fraction, meridiem, zone = match.groups(default="")
        if meridiem:
            hour_offset = 12 if meridiem.upper() == "PM" else 0
            hour = str(int(hour) % 12 + hour_offset)
        if zone.isalpha():
            zone = "Z"
        iso_date = _format_iso_date(field_order, *date_fields)
        iso_time = f"{hour:0>2}:{minute}:{second}.{fraction}0{zone}"
        return (datetime.fromisoformat(f"{iso_date}T{iso_time}") - epoch).total_seconds()

    return parse_datetime


@functools.lru_cache
def _format_iso_date(field_order: str, *date_fields: str) -> str:
    year, month, day = (date_fields[field_order.index(letter)] for letter in "ymd")
    if field_order == "ymd" and len(year) != 4:
        raise ValueError
    if len(year) == 2:
        year = f"20{year}"
    if month.isdecimal():
        month_number = int(month)
    else:
        month_number = MONTH_ABBREVIATIONS.index(month[:3].lower()) + 1
    return f"{year}-{month_number:02}-{day:0>2}"
