"""Reads request traces: the arrival time, prompt length and output length of each request."""

import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from batchscope_client import ClientError
from batchscope_loadtest.workloads import columns
from batchscope_loadtest.workloads.records import RecordReader, normalize_column_name
from batchscope_loadtest.workloads.workload import SYNTHETIC_TOKEN_IDS

TOKENS_PER_HASH_ID = 512  # in Mooncake's traces, each hash id identifies a prompt block this long
# description -> the normalized column names in Azure, BurstGPT, Mooncake and `sweep`
COLUMN_ALIASES = {
    "a timestamp": ("timestamp", "timestampms"),
    "a prompt's tokens": (
        "contexttokens requesttokens inputlength prompttokens inputtokens".split()
    ),
    "a reply's tokens": (
        "generatedtokens responsetokens outputlength outputtokens completiontokens".split()
    ),
}
# A trace with one of these columns has its numeric timestamps in milliseconds.
MILLISECOND_TRACE_COLUMNS = {"inputlength", "timestampms"}
TRACE_FORMAT_HINT = (
    "Give a trace with the columns of Azure (TIMESTAMP, ContextTokens, GeneratedTokens), BurstGPT "
    "(Timestamp, Request tokens, Response tokens) or Mooncake (timestamp, input_length, "
    "output_length)."
)
ROWS_PER_BATCH = 512
SPREADSHEET_DATE_RANGE = (43_831, 54_789)  # serial day numbers of the years 2020 to 2049
MAX_UNIX_SECONDS = 1e11  # a larger timestamp is Unix time in milliseconds or a smaller unit


@dataclass(frozen=True, eq=False)
class RequestTrace:
    """Parallel arrays with one row for each request, sorted by arrival time."""

    name: str
    arrival_times: np.ndarray  # seconds from the first request
    prompt_tokens: np.ndarray
    output_tokens: np.ndarray
    hash_ids: np.ndarray | None = None  # the prompt block ids of all rows, concatenated
    hash_spans: np.ndarray | None = None  # each row's (start, end) indices in `hash_ids`
    skipped_row_count: int = 0  # failed requests in the file, with 0 prompt or output tokens
    start_offset_seconds: float = 0.0  # the time of the first row in the file, before scaling
    busiest_minutes: float | None = None  # set by `select_busiest_window`
    time_scale: float = 1.0

    def __len__(self) -> int:
        return len(self.arrival_times)

    @property
    def duration_seconds(self) -> float:
        """The time from the first arrival to the last."""
        return float(self.arrival_times[-1])

    @property
    def request_rate(self) -> float:
        """Mean requests per second. A trace of zero duration counts as one second long."""
        if not self.duration_seconds:
            return float(len(self))
        return (len(self) - 1) / self.duration_seconds

    def scale_time(self, time_scale: float) -> Self:
        """Multiply the arrival times by `time_scale`: 0.5 doubles the request rate."""
        return replace(
            self,
            arrival_times=self.arrival_times * time_scale,
            time_scale=self.time_scale * time_scale,
        )

    def select_busiest_window(self, minutes: float) -> Self:
        """Return the window with the most requests. `minutes` is in the file's unscaled time."""
        window_seconds = 60 * minutes * self.time_scale
        end_indices = np.searchsorted(self.arrival_times, self.arrival_times + window_seconds)
        request_counts = end_indices - np.arange(len(self))
        start_index = int(np.argmax(request_counts))
        end_index = max(end_indices[start_index], start_index + 1)
        window = self.select_rows(slice(start_index, end_index))
        return replace(window, busiest_minutes=minutes) if len(window) < len(self) else self

    def select_rows(self, rows: slice | np.ndarray) -> Self:
        """Return the trace of `rows`, with arrival times shifted to start at 0."""
        arrival_times = self.arrival_times[rows]
        skipped_seconds = float(arrival_times[0]) / self.time_scale
        return replace(
            self,
            arrival_times=arrival_times - arrival_times[0],
            prompt_tokens=self.prompt_tokens[rows],
            output_tokens=self.output_tokens[rows],
            hash_spans=None if self.hash_spans is None else self.hash_spans[rows],
            start_offset_seconds=self.start_offset_seconds + skipped_seconds,
        )

    def generate_token_ids(self, row_index: int, seed: int = 0) -> np.ndarray:
        """Return a row's synthetic prompt, as int32. Only blocks with equal hash ids are equal."""
        prompt_length = int(self.prompt_tokens[row_index])
        block_indices = np.arange(math.ceil(prompt_length / TOKENS_PER_HASH_ID), dtype=np.uint64)
        # A block without a hash id gets a key that is unique to its row and its position.
        block_keys = block_indices + np.uint64(1 << 63 | int(row_index) << 20)
        if self.hash_ids is not None and self.hash_spans is not None:
            start_index, end_index = self.hash_spans[row_index]
            row_hash_ids = self.hash_ids[start_index:end_index][: len(block_keys)]
            block_keys[: len(row_hash_ids)] = row_hash_ids

        block_seeds = _mix_bits(_mix_bits(block_keys) + np.uint64(seed))
        token_offsets = np.arange(min(prompt_length, TOKENS_PER_HASH_ID), dtype=np.uint64)
        token_hashes = _mix_bits(block_seeds[:, None] + token_offsets).ravel()[:prompt_length]
        token_indices = token_hashes % np.uint64(len(SYNTHETIC_TOKEN_IDS))
        return token_indices.astype(np.int32) + SYNTHETIC_TOKEN_IDS.start

    def __str__(self) -> str:
        title = self.name
        if self.busiest_minutes:
            start_text = format_timestamp(self.start_offset_seconds)
            title += f", its busiest {self.busiest_minutes:g} min (from {start_text})"
        if self.time_scale != 1:
            title += f", times multiplied by {self.time_scale:g}"
        noun = "requests" if len(self) > 1 else "request"
        return (
            f"{title}: {len(self):,} {noun} in {format_duration(self.duration_seconds)}, of "
            f"{self.prompt_tokens.mean():,.0f} prompt + {self.output_tokens.mean():,.0f} output "
            "tokens on average"
        )


def format_timestamp(seconds: float) -> str:
    """Format an offset into a trace, like 0:07 or 25:03:07."""
    total_minutes, second = divmod(round(seconds), 60)
    if total_minutes < 60:
        return f"{total_minutes}:{second:02}"
    hours, minute = divmod(total_minutes, 60)
    return f"{hours}:{minute:02}:{second:02}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 2."""
    for unit, unit_seconds in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{round(seconds / unit_seconds, 1):,g} {unit}"
    decimal_places = 1 if seconds >= 1 else 3
    return f"{round(seconds, decimal_places):,g} s"


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer, which maps distinct uint64 values to uncorrelated ones."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


def load_trace_from_options(
    path: Path | None,
    time_scale: float | None,
    busiest_minutes: float | None,
    **conflicting_options: object,
) -> RequestTrace | None:
    """Read the trace for --trace, or return None if `path` is None. Raises `ClientError`.

    `conflicting_options` are the options that a trace replaces, by name. With a trace, each must
    be None.
    """
    if path is None:
        if time_scale or busiest_minutes:
            flag = "--time-scale" if time_scale else "--busiest-minutes"
            raise ClientError(f"{flag} is for a trace. Give --trace FILE, or leave it out.")
        return None
    conflicting_flags = [
        "--" + name.replace("_", "-")
        for name, value in conflicting_options.items()
        if value is not None
    ]
    if conflicting_flags:
        raise ClientError(
            f"Leave out {' and '.join(conflicting_flags)}: a trace sets when requests come and how "
            "long they are. --time-scale changes its rate, and --busiest-minutes takes a part of "
            "it."
        )
    trace = read_trace(path)
    if busiest_minutes:
        trace = trace.select_busiest_window(busiest_minutes)
    return trace.scale_time(time_scale or 1)


def read_trace(path: Path) -> RequestTrace:
    """Read an Azure, BurstGPT or Mooncake trace. Raises `ClientError` for an invalid file."""
    record_reader = RecordReader(
        path,
        is_header=lambda column_names: not _find_missing_columns(column_names),
        format_hint=TRACE_FORMAT_HINT,
        encoding_errors="replace",  # only numbers are read, so other columns may have any encoding
    )
    numbered_records = iter(record_reader)
    builder = None
    while batch := list(itertools.islice(numbered_records, ROWS_PER_BATCH)):
        record_numbers, records = zip(*batch)
        if builder is None:
            keys = _find_record_keys(record_reader, record_numbers[0], records[0])
            builder = _TraceBuilder(record_reader, keys)
        builder.add_records(record_numbers, records)
    if builder is None:
        raise ClientError(f"{path} holds no requests. {TRACE_FORMAT_HINT}")
    return builder.build_trace()


def _find_missing_columns(column_names: Iterable[str]) -> list[str]:
    """Return the keys of `COLUMN_ALIASES` that have no alias in `column_names`."""
    normalized_names = set(map(normalize_column_name, column_names))
    return [
        description
        for description, aliases in COLUMN_ALIASES.items()
        if normalized_names.isdisjoint(aliases)
    ]


class _RecordKeys(NamedTuple):
    """The keys under which a record stores each field."""

    timestamp: str
    prompt_tokens: str
    output_tokens: str
    hash_ids: str


def _find_record_keys(record_reader: RecordReader, record_number: int, record: Any) -> _RecordKeys:
    missing_columns = _find_missing_columns(record if isinstance(record, dict) else ())
    if missing_columns:
        cause = f"lacks {' and '.join(missing_columns)}. {TRACE_FORMAT_HINT}"
        raise record_reader.make_error(record_number, cause)
    keys_by_alias = {normalize_column_name(key): key for key in record}
    timestamp_key, prompt_key, output_key = (
        next(keys_by_alias[alias] for alias in aliases if alias in keys_by_alias)
        for aliases in COLUMN_ALIASES.values()
    )
    return _RecordKeys(
        timestamp=timestamp_key,
        prompt_tokens=prompt_key,
        output_tokens=output_key,
        hash_ids=keys_by_alias.get("hashids", "hash_ids"),
    )


class _TraceBuilder:
    """Accumulates a trace's columns from batches of records. `keys` are the first record's."""

    def __init__(self, record_reader: RecordReader, keys: _RecordKeys) -> None:
        self.record_reader = record_reader
        self.keys = keys
        self.time_column = columns.make_time_column(record_reader, keys.timestamp)
        self.prompt_column = columns.make_count_column(record_reader, keys.prompt_tokens)
        self.output_column = columns.make_count_column(record_reader, keys.output_tokens)
        self.hash_ids = array("Q")
        # Row i has the ids from hash_offsets[i] to hash_offsets[i + 1].
        self.hash_offsets = array("q", [0])

    def add_records(self, record_numbers: Sequence[int], records: Sequence[Any]) -> None:
        time_cells, prompt_cells, output_cells, hash_cells = self._extract_columns(
            record_numbers, records
        )
        self.time_column.add_cells(time_cells, record_numbers)
        self.prompt_column.add_cells(prompt_cells, record_numbers)
        self.output_column.add_cells(output_cells, record_numbers)
        if not any(hash_cells):
            self.hash_offsets.extend([len(self.hash_ids)] * len(records))
            return
        all_prompt_lengths = next(iter(self.prompt_column.values_by_parser.values()))
        prompt_lengths = all_prompt_lengths[-len(records) :]
        for record_number, cell, prompt_length in zip(record_numbers, hash_cells, prompt_lengths):
            self._add_hash_ids(record_number, cell or [], prompt_length)

    def _extract_columns(
        self, record_numbers: Sequence[int], records: Sequence[Any]
    ) -> list[Sequence[object]]:
        """Return the cells of `records` for each field of `_RecordKeys`."""
        timestamp_key, prompt_key, output_key, hash_key = self.keys
        try:
            return [
                [record[timestamp_key] for record in records],
                [record[prompt_key] for record in records],
                [record[output_key] for record in records],
                [record.get(hash_key) for record in records],
            ]
        except (KeyError, TypeError):  # slow path: a record's keys differ from the first record's
            rows = []
            for record_number, record in zip(record_numbers, records):
                keys = _find_record_keys(self.record_reader, record_number, record)
                rows.append([record.get(key) for key in keys])
            return list(zip(*rows))

    def _add_hash_ids(self, record_number: int, hash_ids: Any, prompt_length: float) -> None:
        try:
            self.hash_ids.fromlist(hash_ids)
        except (TypeError, OverflowError):  # not already a list of uint64 values
            hash_ids = self._parse_hash_ids(record_number, hash_ids)
            self.hash_ids.fromlist(hash_ids)
        if prompt_length and len(hash_ids) > prompt_length / TOKENS_PER_HASH_ID + 2:
            raise self.record_reader.make_error(
                record_number,
                f"{len(hash_ids)} hash_ids for {prompt_length:.0f} tokens. "
                f"Give one for each {TOKENS_PER_HASH_ID}",
            )
        self.hash_offsets.append(len(self.hash_ids))

    def _parse_hash_ids(self, record_number: int, cell: object) -> list[int]:
        """Convert `cell`, a list or its JSON text, to integers in the uint64 range."""
        try:
            json_value = msgspec.json.decode(cell) if isinstance(cell, str) else cell
            hash_ids = msgspec.convert(json_value, list[int], strict=False)
        except ValueError:
            cause = f"hash_ids is {cell!r:.60}. Give whole numbers, like [0, 1]"
            raise self.record_reader.make_error(record_number, cause) from None
        return [hash_id % 2**64 for hash_id in hash_ids]

    def build_trace(self) -> RequestTrace:
        """Return the trace, sorted by arrival time and without the failed requests."""
        path = self.record_reader.path
        arrival_times = self._compute_arrival_times()
        prompt_tokens = self.prompt_column.resolve_values().astype(np.int64)
        output_tokens = self.output_column.resolve_values().astype(np.int64)
        valid_indices = np.flatnonzero((prompt_tokens > 0) & (output_tokens > 0))
        if not len(valid_indices):
            raise ClientError(
                f"No request in {path} has both a prompt and a reply. Check the file."
            )
        unsorted_trace = RequestTrace(
            name=path.name,
            arrival_times=arrival_times,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            skipped_row_count=len(prompt_tokens) - len(valid_indices),
        )
        if self.hash_ids:
            hash_offsets = np.frombuffer(self.hash_offsets, np.int64)
            unsorted_trace = replace(
                unsorted_trace,
                hash_ids=np.frombuffer(self.hash_ids, np.uint64),
                hash_spans=np.column_stack([hash_offsets[:-1], hash_offsets[1:]]),
            )
        arrival_order = np.argsort(arrival_times[valid_indices], kind="stable")
        return unsorted_trace.select_rows(valid_indices[arrival_order])

    def _compute_arrival_times(self) -> np.ndarray:
        """Infer the timestamps' unit, and return seconds from the earliest timestamp."""
        column_names = set(map(normalize_column_name, self.keys))
        timestamps = self.time_column.resolve_values(relative=True)
        earliest = timestamps.min()
        latest = timestamps.max()
        units_per_second = 1.0
        if not self.time_column.has_dates and column_names & MILLISECOND_TRACE_COLUMNS:
            units_per_second = 1e3
        while earliest / units_per_second > MAX_UNIX_SECONDS:
            units_per_second *= 1e3

        # A spreadsheet may have converted the dates of an Azure trace to serial day numbers.
        min_day, max_day = SPREADSHEET_DATE_RANGE
        is_azure_trace = "contexttokens" in column_names
        if is_azure_trace and min_day < earliest < latest < min(max_day, earliest + 31):
            raise ClientError(
                f"The times in {self.record_reader.path}, such as {earliest}, may be a "
                "spreadsheet's days. Give dates and times like 2024-01-31 18:17:03.5, or seconds "
                "from 0."
            )
        return (timestamps - earliest) / units_per_second
