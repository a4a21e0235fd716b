import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from support.servers import REPOSITORY_ROOT, SMOLLM2_MODEL_ID, ServerProcess, require_executable

# The tests, and every process that they start, use a separate cache directory. Only downloaded
# models stay in the user's cache.
USER_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
TEST_CACHE_DIRECTORY = REPOSITORY_ROOT / ".pytest_cache/home"
os.environ.setdefault("HF_HOME", str(USER_CACHE_DIRECTORY / "huggingface"))
os.environ |= {
    "XDG_CACHE_HOME": str(TEST_CACHE_DIRECTORY),
    "TRITON_CACHE_DIR": str(TEST_CACHE_DIRECTORY / "triton"),
    "CUDA_CACHE_PATH": str(TEST_CACHE_DIRECTORY / "cuda"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The directory of a tiny Llama checkpoint."""
    # transformers may import Triton, which must not happen before TRITON_INTERPRET is set.
    from support.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def smol():
    """A server process with the default model, SmolLM2, shared by the whole session."""
    with ServerProcess(SMOLLM2_MODEL_ID) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium, driven by Playwright."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=require_executable("chromium"), args=["--disable-gpu"]
        )
        yield chromium
        chromium.close()
