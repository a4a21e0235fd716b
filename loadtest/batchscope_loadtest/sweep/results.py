"""Saves a sweep as versioned JSON and as CSV, and loads the JSON."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from batchscope_client import ClientError
from batchscope_loadtest.sweep.capacity import CapacityResult, compute_capacity
from batchscope_loadtest.sweep.intervals import TraceInterval
from batchscope_loadtest.sweep.stats import SweepRow
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.utils.output_files import write_file_atomically

FORMAT_VERSION = 2
SIMULATED_NOTICE = (
    "These figures are simulated: the server ran no model, and only waited for each step."
)


class TraceReplayResult(msgspec.Struct, frozen=True):
    """A trace replay's results over time. The totals are in the single row of the `SweepRun`."""

    start: float  # the offset of the replayed part in the trace file, in seconds
    time_scale: float
    intervals: list[TraceInterval]


class SweepRun(msgspec.Struct, kw_only=True):
    """The settings and results of one sweep. The field names are the keys of the saved JSON."""

    format_version: int = FORMAT_VERSION
    label: str
    started: str  # ISO 8601
    url: str
    model: str
    workload: str  # a description for display
    targets: LatencyTargets
    usd_per_hour: float
    price_source: str
    simulated: bool = False  # the server ran no model, and only slept for each step's duration
    rows: list[SweepRow] = []  # sorted by load
    replay: TraceReplayResult | None = None
    capacity: CapacityResult | None = None
    complete: bool = False
    failure: str | None = None  # why the run is incomplete; None if the user interrupted it

    @property
    def price_text(self) -> str:
        return format_hourly_price(self.usd_per_hour)

    @property
    def pass_criterion(self) -> str:
        if self.replay:
            return f"A trace passes if {self.targets}"
        if self.is_open_loop:
            return f"A load passes if {self.targets}, and the server keeps up"
        return f"A load passes if {self.targets}"

    @property
    def is_open_loop(self) -> bool:
        return any(row.rate for row in self.rows)


def load_sweep_run(path: Path) -> SweepRun:
    """Read a saved run, and migrate it to `FORMAT_VERSION`. Raises `ClientError`."""
    try:
        document = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict)
        version = document.get("format_version")
        if version not in (1, FORMAT_VERSION):
            raise ValueError(
                f"its format is {version!r}, and this release reads 1 to {FORMAT_VERSION}"
            )
        run = msgspec.convert(document, SweepRun, strict=False)
    except (OSError, ValueError) as error:
        raise ClientError(
            f"Cannot read {path}: {error}. Give a JSON file that `sweep` saved."
        ) from None
    run.rows.sort(key=lambda row: row.load)
    if version == 1:
        _migrate_format_1_run(run)
    return run


def _migrate_format_1_run(run: SweepRun) -> None:
    """Update `run` in place. In format 1, an open-loop run had no `capacity`."""
    run.format_version = FORMAT_VERSION
    run.rows = [_migrate_format_1_row(row) for row in run.rows]
    if run.is_open_loop and run.complete and run.targets.has_thresholds:
        run.capacity = compute_capacity(run.rows, run.targets)


def _migrate_format_1_row(row: SweepRow) -> SweepRow:
    """In format 1, `tokens_per_s_per_user` held what is now `decode_tokens_per_s`."""
    notes = list(row.notes)
    # An open loop's `users` was rounded to 0.1, which is too coarse a divisor below 1.
    if row.users >= 1:
        tokens_per_s_per_user = row.tokens_per_s / row.users
    else:
        tokens_per_s_per_user = None
        notes.append("format 1 does not tell each user's speed")
    return msgspec.structs.replace(
        row,
        tokens_per_s_per_user=tokens_per_s_per_user,
        decode_tokens_per_s=row.tokens_per_s_per_user,
        mean_prompt_tokens=row.mean_prompt_tokens or None,
        notes=notes,
    )


def format_hourly_price(usd_per_hour: float) -> str:
    is_whole_cents = round(usd_per_hour, 2) == usd_per_hour
    format_spec = ".2f" if is_whole_cents else "g"
    return f"${usd_per_hour:{format_spec}} an hour"


def save_json(run: SweepRun, path: Path) -> None:
    write_file_atomically(path, msgspec.json.format(msgspec.json.encode(run)).decode() + "\n")


def save_csv(run: SweepRun, path: Path) -> None:
    rows = [{"label": run.label, **_flatten_fields(msgspec.to_builtins(row))} for row in run.rows]
    write_file_atomically(path, format_csv(rows))


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Format `rows` as CSV, with a column for every key that occurs in any row."""
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, column_names)
    writer.writeheader()
    for row in rows:
        writer.writerow({name: _escape_formula(value) for name, value in row.items()})
    return buffer.getvalue()


def _flatten_fields(fields: dict[str, Any]) -> dict[str, object]:
    """Expand each nested JSON object into `outer_inner` keys, and join each list of strings."""
    flat_fields: dict[str, object] = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            for inner_name, inner_value in value.items():
                flat_fields[f"{name}_{inner_name}"] = inner_value
        elif isinstance(value, list):
            flat_fields[name] = "; ".join(value)
        else:
            flat_fields[name] = value
    return flat_fields


def _escape_formula(value: object) -> object:
    """Prevent CSV injection: a spreadsheet evaluates a cell that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
