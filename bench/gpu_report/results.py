"""What a stage leaves behind."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self


@dataclass
class StageResult:
    """A worker saves this whenever it has more to report, so a crash keeps the earlier part."""

    status: Literal["incomplete", "passed", "failed", "skipped"] = "incomplete"
    reason: str = ""  # why it failed or was skipped
    seconds: float = 0.0
    markdown: list[str] = field(default_factory=list)  # blocks for the summary
    data: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        """A missing or truncated file is a stage that has not finished."""
        try:
            return cls(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return cls()

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self), indent=2))


def write_atomically(path: Path, text: str) -> None:
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.write_text(text + "\n", encoding="utf-8")
    temporary_path.replace(path)
