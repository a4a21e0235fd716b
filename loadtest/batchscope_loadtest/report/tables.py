"""The tables and notes of a sweep, for both the terminal and the HTML report."""

from collections.abc import Callable, Mapping

from batchscope_loadtest.sweep.intervals import ColumnTable, describe_misses
from batchscope_loadtest.sweep.results import SweepRun
from batchscope_loadtest.sweep.stats import SweepRow, format_load

# column header -> function that returns a row's cell
ColumnGetters = Mapping[str, Callable[[SweepRow], object]]
NumericColumnGetters = dict[str, Callable[[SweepRow], float | None]]

LOAD_COLUMNS: NumericColumnGetters = {
    "Rate /s": lambda row: row.rate,
    "Users": lambda row: row.users,
}
THROUGHPUT_COLUMNS: NumericColumnGetters = {
    "Total tok/s": lambda row: row.tokens_per_s,
    "User tok/s": lambda row: row.tokens_per_s_per_user,
    "Decode tok/s": lambda row: row.decode_tokens_per_s,
    "Prompt tokens": lambda row: row.mean_prompt_tokens,
    "Output tokens": lambda row: row.mean_output_tokens,
    "Errors": lambda row: row.errors,
    "$/M tokens": lambda row: row.usd_per_million_tokens,
}
LATENCY_COLUMNS: NumericColumnGetters = {
    "TTFT p50": lambda row: row.ttft_ms.p50,
    "TTFT p90": lambda row: row.ttft_ms.p90,
    "TPOT p50": lambda row: row.tpot_ms.p50,
    "TPOT p90": lambda row: row.tpot_ms.p90,
    "ITL p50": lambda row: row.itl_ms.p50,
    "ITL p99": lambda row: row.itl_ms.p99,
    "Good req/s": lambda row: row.goodput,
    "Good %": lambda row: 100 * row.attainment,
}
SERVER_COLUMNS: ColumnGetters = {
    "Step ms": lambda row: row.server.step_ms if row.server else None,
    "FLOPs /byte": lambda row: row.server.flops_per_byte if row.server else None,
    "MBU": lambda row: f"{row.server.mbu:.0%}" if row.server else None,
    "MFU": lambda row: f"{row.server.mfu:.0%}" if row.server else None,
    "Limit": lambda row: row.server.bottleneck if row.server else None,
}
CLIENT_COLUMNS = LOAD_COLUMNS | THROUGHPUT_COLUMNS | LATENCY_COLUMNS


def build_tables(run: SweepRun) -> list[ColumnTable]:
    """Return the throughput, latency and server tables, without empty columns or tables."""
    tables = []
    for column_getters in (THROUGHPUT_COLUMNS, LATENCY_COLUMNS, SERVER_COLUMNS):
        if columns := _build_nonempty_columns(run.rows, column_getters):
            tables.append(_build_nonempty_columns(run.rows, LOAD_COLUMNS) | columns)
    return tables


def _build_nonempty_columns(rows: list[SweepRow], column_getters: ColumnGetters) -> ColumnTable:
    columns = {}
    for header, get_cell in column_getters.items():
        cells = [get_cell(row) for row in rows]
        if any(cell is not None for cell in cells):
            columns[header] = cells
    return columns


def format_notes(run: SweepRun) -> list[str]:
    """Return each distinct note as a sentence that names the loads to which it applies."""
    if run.replay:
        return [f"{note[:1].upper()}{note[1:]}." for row in run.rows for note in row.notes]
    rows_by_note: dict[str, list[SweepRow]] = {}
    for row in run.rows:
        for note in row.notes:
            rows_by_note.setdefault(note, []).append(row)
    return [f"At {_format_loads(rows)}: {note}." for note, rows in rows_by_note.items()]


def _format_loads(rows: list[SweepRow]) -> str:
    """Format the loads of `rows` like "1, 4, 16 users"."""
    *earlier_rows, last_row = rows
    load_texts = [f"{row.load:g}" for row in earlier_rows]
    load_texts.append(format_load(last_row.users, last_row.rate))
    return ", ".join(load_texts)


def describe_trace_misses(run: SweepRun) -> tuple[str, ColumnTable] | None:
    """Return `describe_misses` for a trace replay that has targets or errors, otherwise None."""
    has_errors = any(row.errors for row in run.rows)
    if not run.replay or not (run.targets.has_thresholds or has_errors):
        return None
    return describe_misses(
        run.replay.intervals,
        run.targets,
        start_offset_seconds=run.replay.start,
        time_scale=run.replay.time_scale,
    )


def describe_outcome(run: SweepRun) -> str | None:
    """Return why `run` is incomplete, or its capacity summary if it has one."""
    if not run.complete:
        return f"Stopped early, so this is incomplete. {run.failure or 'The rows so far are kept.'}"
    return run.capacity.summary if run.capacity else None
