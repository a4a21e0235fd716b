"""The options that affect a report's results."""

from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Options:
    model: str | None = None  # None selects one by the device's memory
    experts_model: str = "moe-1b"
    linear_attention_model: str = "qwen3.5-0.8b"
    smoke_test: bool = False
