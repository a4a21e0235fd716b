"""The output directory: a result and a log for each stage, and the summary."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import os
import subprocess
from pathlib import Path

from gpu_report.markdown import escape_text, format_table
from gpu_report.options import REPOSITORY_ROOT, Options
from gpu_report.results import StageResult, write_atomically
from gpu_report.stages import STAGES

MEASURED_DIRECTORIES = ("server", "client", "loadtest")


class ReportDirectoryError(Exception):
    pass


class ReportDirectory:
    """Holds the results of one configuration, and is locked for as long as this object lives."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path = path.expanduser()
        self.summary_path = self.path / "summary.md"
        self.options = options
        fingerprint_path = self.path / "fingerprint.txt"
        self.path.mkdir(parents=True, exist_ok=True)
        if not fingerprint_path.exists() and any(self.path.iterdir()):
            raise ReportDirectoryError(f"{self.path} holds other files. Give another --output.")

        self.fingerprint_file = fingerprint_path.open("a")
        try:
            fcntl.flock(self.fingerprint_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReportDirectoryError(f"Another run is writing to {self.path}.") from None

        fingerprint = compute_fingerprint(options)
        results = map(self.load_result, STAGES)
        has_results = any(result.status == "passed" or result.data for result in results)
        if has_results and fingerprint_path.read_text() != fingerprint:
            raise ReportDirectoryError(
                f"{self.path} holds results for other code, options, libraries or another GPU. "
                "Move it away, or give another --output."
            )
        fingerprint_path.write_text(fingerprint)

    def get_result_path(self, stage_name: str) -> Path:
        return self.path / f"{stage_name}.json"

    def get_log_path(self, stage_name: str) -> Path:
        return self.path / f"{stage_name}.log"

    def load_result(self, stage_name: str) -> StageResult:
        return StageResult.load(self.get_result_path(stage_name))

    def redact_paths(self, stage_name: str) -> None:
        """The directory is sent to others, and paths often contain the user's name."""
        for path in (self.get_log_path(stage_name), self.get_result_path(stage_name)):
            if path.exists():
                text = path.read_text(encoding="utf-8", errors="replace").rstrip("\n")
                text = text.replace(f"{REPOSITORY_ROOT}/", "").replace(f"{Path.home()}/", "~/")
                write_atomically(path, text)

    def write_summary(self) -> None:
        results = {
            name: self.load_result(name) for name in STAGES if self.get_result_path(name).exists()
        }
        blocks = ["# Batchscope GPU report"]
        if self.options.smoke_test:
            blocks.append("**A smoke test: its loads are too small for the figures to be of use.**")
        rows = [[name, result.status, round(result.seconds)] for name, result in results.items()]
        rows += [[name, "not run", None] for name in STAGES if name not in results]
        blocks.append(format_table(["Stage", "Status", "Seconds"], rows))
        for name, result in results.items():
            blocks.append(f"## {STAGES[name].title}")
            if result.reason:
                blocks.append(f"**{result.status.capitalize()}:** {escape_text(result.reason)}")
            blocks += result.markdown
        write_atomically(self.summary_path, "\n\n".join(blocks))


def compute_fingerprint(options: Options) -> str:
    """A hash of everything that must be equal for two runs' results to share a report."""
    parts = [repr(options), os.environ.get("CUDA_VISIBLE_DEVICES", "all")]
    for package in ("torch", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(importlib.metadata.version(package))
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        parts.append(subprocess.run(query, capture_output=True, text=True, timeout=30).stdout)
    for directory in MEASURED_DIRECTORIES:
        source_paths = sorted((REPOSITORY_ROOT / directory).rglob("*.py"))
        parts += [path.read_text(encoding="utf-8") for path in source_paths]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
