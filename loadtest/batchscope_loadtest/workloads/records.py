"""Reads the records of a JSON Lines, JSON array or CSV file, detecting the format and encoding."""

import csv
import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchscope_client import ClientError

# A separator that does not occur in text, so that the cells of a single column may contain commas
SINGLE_COLUMN_SEPARATOR = "\x1f"
SEPARATORS = (SINGLE_COLUMN_SEPARATOR, ",", ";", "\t", "|")
MAX_PREAMBLE_LINES = 50
CODE_FENCE = "```"  # surrounds text that was copied from a chat or a README
# An array that starts with a digit is not a list of records, but one record's token ids.
RECORD_ARRAY_START_PATTERN = re.compile(r"\[(?!\s*\d)")
JSON_STRING_PATTERN = re.compile(r'"(\\.|[^"\\])*+"')

NumberedRecord = tuple[int, Any]  # the line or item number, from 1, and any JSON value

csv.field_size_limit(2**31 - 1)  # a prompt may be as long as a book


@functools.lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """Lowercase `name`, and remove whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", name).lower()


class InvalidLine(NamedTuple):
    """A line that could not be parsed as JSON."""

    text: str
    cause: str


class RecordReader:
    """Iterates over (record number, record). A CSV record is a dict from header to cell text.

    Iteration raises `ClientError` if the file is unreadable or malformed.
    """

    def __init__(
        self,
        path: Path,
        is_header: Callable[[list[str]], object],
        format_hint: str,
        encoding_errors: str = "strict",
        allow_invalid_lines: bool = False,
    ) -> None:
        """`is_header` receives a line's normalized cells, and recognizes the CSV header.

        `format_hint` is appended to error messages, and `encoding_errors` is `open`'s `errors`.
        With `allow_invalid_lines`, a line that is not JSON is yielded as an `InvalidLine`.
        """
        self.path = path
        self.is_header = is_header
        self.format_hint = format_hint
        self.encoding_errors = encoding_errors
        self.allow_invalid_lines = allow_invalid_lines
        self.separator: str | None = None  # set when a CSV header is found
        self.record_label = "line"  # what a record number counts: "line" or "item"
        self._column_names: list[str] = []
        self._skip_initial_space = False

    def make_error(self, record_number: int, cause: object) -> ClientError:
        return ClientError(
            f"{self.path}, {self.record_label} {record_number}: {str(cause).rstrip('.')}."
        )

    def __iter__(self) -> Iterator[NumberedRecord]:
        try:
            with self._open_binary() as file:
                encoding = json.detect_encoding(file.peek(4)[:4])
                text_file = io.TextIOWrapper(file, encoding=encoding, errors=self.encoding_errors)
                yield from self._read_records(text_file)
        except UnicodeError:
            raise ClientError(f"{self.path} is not UTF-8 text. Save it as that.") from None
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise ClientError(f"Cannot read {self.path}: {cause}. {self.format_hint}") from None

    def _open_binary(self) -> gzip.GzipFile | io.BufferedReader:
        if self.path.suffix.lower() == ".gz":
            return gzip.open(self.path, "rb")
        return self.path.open("rb")

    def _read_records(self, file: Iterable[str]) -> Iterator[NumberedRecord]:
        """Detect the format from the first `MAX_PREAMBLE_LINES` lines, and parse `file`."""
        leading_lines = list(itertools.islice(file, MAX_PREAMBLE_LINES))
        lines = itertools.chain(leading_lines, file)
        # A code fence becomes a blank line, which preserves line numbers.
        unfenced_lines = ("\n" if line.startswith(CODE_FENCE) else line for line in lines)
        content_lines = (
            line.strip() for line in leading_lines if line.strip() and line[:3] != CODE_FENCE
        )
        first_line = next(content_lines, "{")  # an empty file is JSON Lines without records

        if self.allow_invalid_lines:  # the first line may be invalid, so also inspect the others
            has_object_line = any(line.startswith("{") for line in leading_lines)
            opens_multiline_array = first_line.startswith("[") and not first_line.endswith("]")
            if has_object_line and not opens_multiline_array:
                return self._read_json_lines(unfenced_lines)
        if RECORD_ARRAY_START_PATTERN.match(first_line):
            return self._read_json_array("".join(unfenced_lines))
        if first_line[0] in "{[":
            return self._read_json_lines(unfenced_lines)

        # A single quoted CSV cell is also a JSON string. Only the file suffix distinguishes them.
        is_json_string = JSON_STRING_PATTERN.fullmatch(first_line)
        has_csv_suffix = self.path.suffix.lower() in (".csv", ".tsv")
        if has_csv_suffix or not is_json_string:
            header_line_number = self._detect_csv_header(leading_lines)
            if header_line_number:
                data_lines = itertools.islice(lines, header_line_number, None)
                return self._read_csv_rows(data_lines, header_line_number)
        if is_json_string:
            return self._read_json_lines(unfenced_lines)
        raise ClientError(
            f"{self.path} starts with {first_line[:80]!r}, which is neither JSON nor a known "
            f"header. {self.format_hint}"
        )

    def _read_json_lines(self, lines: Iterable[str]) -> Iterator[NumberedRecord]:
        for line_number, line in enumerate(lines, start=1):
            if line.isspace():
                continue
            try:
                record = _decode_json(line)
            except (ValueError, RecursionError) as error:
                cause = f"not one JSON value ({getattr(error, 'msg', error)})"
                if not self.allow_invalid_lines:
                    remedy = "It starts as JSON Lines, not CSV or an array, so put one on each line"
                    raise self.make_error(line_number, f"{cause}. {remedy}") from None
                if isinstance(error, UnicodeError):
                    cause = "not UTF-8"
                record = InvalidLine(text=line.strip(), cause=cause)
            yield line_number, record

    def _read_json_array(self, text: str) -> Iterator[NumberedRecord]:
        try:
            items = _decode_json(text)
        except (ValueError, RecursionError) as error:
            cause = f"not one JSON array ({getattr(error, 'msg', error)}). {self.format_hint}"
            raise self.make_error(getattr(error, "lineno", 1), cause) from None
        self.record_label = "item"
        return enumerate(items, start=1)

    def _detect_csv_header(self, leading_lines: list[str]) -> int | None:
        """Store the CSV dialect and column names, and return the header's line number.

        Title lines may precede the header. Returns None if `is_header` accepts no line.
        """
        for line_number, line in enumerate(leading_lines, start=1):
            for separator in SEPARATORS:
                skip_initial_space = f"{separator} " in line
                cells = next(
                    csv.reader([line], delimiter=separator, skipinitialspace=skip_initial_space)
                )
                if self.is_header([normalize_column_name(cell) for cell in cells]):
                    self.separator = separator
                    self._skip_initial_space = skip_initial_space
                    self._column_names = [cell.strip() for cell in cells]
                    self._validate_unique_column_names(line_number)
                    return line_number
        return None

    def _validate_unique_column_names(self, line_number: int) -> None:
        normalized_names = [normalize_column_name(name) for name in self._column_names if name]
        for name in self._column_names:
            if normalized_names.count(normalize_column_name(name)) > 1:
                raise self.make_error(line_number, f"two columns are called {name!r}. Keep one")

    def _read_csv_rows(
        self, lines: Iterable[str], header_line_number: int
    ) -> Iterator[NumberedRecord]:
        column_count = len(self._column_names)
        line_number = header_line_number + 1
        reader = csv.reader(
            lines,
            delimiter=self.separator or ",",
            skipinitialspace=self._skip_initial_space,
            strict=True,
        )
        try:
            for cells in reader:
                if len(cells) != column_count:
                    if "".join(cells[column_count:]).strip():
                        raise csv.Error(f"{len(cells)} cells under a header of {column_count}")
                    cells += [""] * (column_count - len(cells))
                if "".join(cells).strip() not in ("", CODE_FENCE):
                    yield line_number, dict(zip(self._column_names, cells))
                line_number = header_line_number + reader.line_num + 1  # a cell may span lines
        except csv.Error as error:
            special_text = f"{self.separator!r} or a quote"
            if self.separator == SINGLE_COLUMN_SEPARATOR:
                special_text = "a quote"
            remedy = (
                f"Put quotes around a cell that holds {special_text}, and double the quotes in it"
            )
            raise self.make_error(line_number, f"{error}. {remedy}") from None


def _decode_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # the slower `json` accepts NaN, and its errors have a line number
        return json.loads(text)
