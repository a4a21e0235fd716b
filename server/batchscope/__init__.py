"""A small, fast LLM inference server that shows the economics of batching."""

import os

# Not read from package metadata, because `make gpu-report` runs from a checkout with no install.
__version__ = "0.2.0"

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
