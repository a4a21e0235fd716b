"""What a worker is given: the options, and the result that it fills."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from gpu_report.markdown import escape_text, format_table
from gpu_report.options import Options
from gpu_report.results import StageResult


class StageFailedError(Exception):
    """The stage ran, and found a fault."""


class StageContext:
    """Every addition is saved at once."""

    def __init__(self, options: Options, result_path: Path) -> None:
        self.options = options
        self.result_path = result_path
        self.result = StageResult()

    def add_data(self, **values: object) -> None:
        self.result.data |= msgspec.to_builtins(values)
        self.result.save(self.result_path)

    def add_text(self, text: str) -> None:
        self.result.markdown.append(escape_text(text))
        self.result.save(self.result_path)

    def add_table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.result.markdown.append(format_table(headers, rows))
        self.result.save(self.result_path)

    def finish(self, failure: str | None = None) -> None:
        self.result.status = "passed" if failure is None else "failed"
        self.result.reason = failure or ""
        self.result.save(self.result_path)
