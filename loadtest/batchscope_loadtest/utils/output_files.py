"""Chooses and writes output files, without overwriting an input or an earlier measurement."""

import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path

from batchscope_client import ClientError

OUTPUT_SUFFIXES = (".json", ".csv", ".html")


def write_file_atomically(path: Path, text: str) -> None:
    """Write through a temporary file, so that a full disk or Ctrl-C leaves `path` unchanged."""
    temporary_path = path.parent / f".{path.name}.{os.getpid()}"
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
        else:
            temporary_path.write_text(text, encoding="utf-8", errors="replace")
            temporary_path.replace(path)
    except OSError as error:
        raise ClientError(f"Cannot write {path}: {error.strerror}. Check --out.") from None
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()


def validate_report_path(output_path: Path, input_paths: Sequence[Path]) -> None:
    """Raise `ClientError` if `output_path` is an input, or a non-empty file that is not HTML."""
    validate_output_paths([output_path], input_paths)
    has_content = output_path.is_file() and output_path.stat().st_size > 0
    if has_content and output_path.suffix.lower() not in (".html", ".htm"):
        raise ClientError(f"--out would overwrite {output_path}. Give a name that ends in .html.")


def validate_output_paths(output_paths: Sequence[Path], input_paths: Sequence[Path]) -> None:
    """Raise `ClientError` if any output path is the same file as an input path."""
    for output_path, input_path in itertools.product(output_paths, input_paths):
        if output_path.exists() and output_path.samefile(input_path):
            raise ClientError(f"--out would overwrite the input {input_path}. Give another name.")


def _is_saved_sweep_or_empty(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first_bytes = file.read(1 << 20)
    except OSError:
        return False
    return not first_bytes or b'"format_version"' in first_bytes


def _are_all_unused(paths: list[Path]) -> bool:
    return not any(map(os.path.lexists, paths))


class SweepFiles:
    """The paths OUT.json, OUT.csv and OUT.html of a sweep.

    If an earlier run has those names, the new run is saved as OUT.partial-N.* until it completes.
    """

    def __init__(self, output_path: Path | None, input_paths: Sequence[Path]) -> None:
        path = output_path or Path(time.strftime("sweep-%Y%m%d-%H%M%S"))
        self.stem = path.with_suffix("") if path.suffix.lower() in OUTPUT_SUFFIXES else path
        self._current_paths: list[Path] = []
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            directory = path.parent.resolve()
            raise ClientError(f"Cannot write to {directory}. Give --out in a writable directory.")
        if not path.name.strip("."):
            raise ClientError(f"--out {path} is a directory. Give a name, like {path / 'run'}.")
        final_paths = self._build_paths()
        validate_output_paths(final_paths, input_paths)
        json_path = final_paths[0]
        if json_path.exists() and not _is_saved_sweep_or_empty(json_path):
            raise ClientError(f"{json_path} is not a saved sweep. Give --out another name.")

    @property
    def paths(self) -> list[Path]:
        """Where to save. Chosen at the first save, as another sweep may take OUT before then."""
        if not self._current_paths:
            final_paths = self._build_paths()
            if _are_all_unused(final_paths):
                self._current_paths = final_paths
            else:
                self._current_paths = self._find_unused_paths("partial")
        return self._current_paths

    def move_to_final_paths(self) -> Path | None:
        """Rename a complete run to OUT.*, and return the backup path of a run that it replaced."""
        final_paths = self._build_paths()
        if self.paths == final_paths:
            return None
        backup_paths = self._find_unused_paths("old")
        for final_path, backup_path in zip(final_paths, backup_paths):
            if os.path.lexists(final_path):
                final_path.rename(backup_path)
        self._current_paths = [
            partial_path.rename(final_path)
            for partial_path, final_path in zip(self.paths, final_paths)
        ]
        return next((path for path in backup_paths if path.exists()), None)

    def _build_paths(self, infix: str = "") -> list[Path]:
        return [Path(f"{self.stem}{infix}{suffix}") for suffix in OUTPUT_SUFFIXES]

    def _find_unused_paths(self, tag: str) -> list[Path]:
        """Return OUT.`tag`-N.* for the smallest N for which none of the paths exists."""
        candidates = (self._build_paths(f".{tag}-{number}") for number in itertools.count(1))
        return next(filter(_are_all_unused, candidates))
