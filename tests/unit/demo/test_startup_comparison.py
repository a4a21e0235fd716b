"""The comparison of 1 user with 64 that `batchscope demo` prints at startup."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import msgspec

from batchscope.cli.commands.demo import compare_user_counts
from batchscope_loadtest.load_generator import LoadStatus
from batchscope_loadtest.sweep.results import load_sweep_run
from support.servers import REPOSITORY_ROOT


def test_measurement_without_tokens_returns_its_error_and_prints_no_table(capsys):
    error_note = "9 errors, most often: 500"
    sweep_run = load_sweep_run(REPOSITORY_ROOT / "tests/data/sweep-format-1.json")
    sweep_run.rows = [
        msgspec.structs.replace(sweep_run.rows[0], tokens_per_s=0, errors=9, notes=[error_note])
    ]

    class FakeController:
        async def measure_load(self, user_count, duration_seconds):
            return LoadStatus(sweep_run=sweep_run)

    comparison = compare_user_counts(FakeController(), is_price_assumed=True)
    # In another thread, because Playwright may be running an event loop in this one.
    with ThreadPoolExecutor() as pool:
        assert pool.submit(asyncio.run, comparison).result() == error_note
    assert not capsys.readouterr().out
