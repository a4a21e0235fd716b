"""EngineClient with real engine processes that hang or exit while loading."""

import asyncio
import signal
import tracemalloc

import pytest

from batchscope.scheduler.sequence import SamplingParams
from batchscope.settings import Settings
from batchscope.supervisor.engine_client import EngineClient
from batchscope.supervisor.supervisor import EngineSupervisor
from batchscope.utils import crash_causes
from batchscope.utils.errors import SetupError
from support.fake_engine import ENGINE_INFO, LOAD_REQUEST
from support.servers import FAULT_INJECTION_ENV

DISABLE_CORE_DUMPS = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "


def inject_loading_fault(monkeypatch, statement):
    """Makes engine processes execute `statement` instead of opening the device."""
    for name, value in (FAULT_INJECTION_ENV | {"INJECTED_LOADING_FAULT": statement}).items():
        monkeypatch.setenv(name, value)


def get_startup_error_message():
    async def start_engine():
        engine_client = await EngineClient.start(Settings())
        try:
            await engine_client.receive_during_startup()
        finally:
            await engine_client.close()

    with pytest.raises(SetupError, match="stopped while loading") as error_info:
        asyncio.run(start_engine())
    return str(error_info.value)


@pytest.mark.parametrize(("prompt_count", "choice_count"), [(256, 1), (64, 8)])
def test_queued_prompts_take_four_bytes_per_token(monkeypatch, prompt_count, choice_count):
    num_prompt_tokens = 8000

    async def measure_peak_bytes():
        engine_client = await EngineClient.start(Settings())
        supervisor = EngineSupervisor(
            Settings(), engine_client, LOAD_REQUEST, ENGINE_INFO, weights_fingerprint=None
        )
        tracemalloc.start()
        try:
            for request_id in range(prompt_count):
                prompt_token_ids = [1000 + request_id] * num_prompt_tokens
                for _ in range(choice_count):
                    supervisor.submit_sequence(prompt_token_ids, SamplingParams(), request_id)
            _, peak_bytes = tracemalloc.get_traced_memory()
            return peak_bytes
        finally:
            tracemalloc.stop()
            await engine_client.close()

    inject_loading_fault(monkeypatch, "time.sleep(600)")
    assert asyncio.run(measure_peak_bytes()) < 4.1 * num_prompt_tokens * prompt_count + 1e6


@pytest.mark.parametrize(
    ("statement", "expected_cause"),
    [
        ("import pickle; pickle.loads(b'')", "EOFError: Ran out of input"),
        ("raise ConnectionError('two\\nlines')", "ConnectionError: two lines"),
        ("import torhc", "No module named 'torhc'"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "Free some disk space"),
        ("os._exit(3)", "exited with status 3"),
        (DISABLE_CORE_DUMPS + "os.abort()", "crashed with SIGABRT"),
        ("os.kill(os.getpid(), 1)", "killed by SIGHUP"),
        ("bytearray(1 << 60)", "memory ran out"),
        ("import mmap; mmap.mmap(-1, 1 << 60)", "memory ran out"),
        ("import torch; torch.empty(1 << 58)", "memory ran out"),
    ],
)
def test_exit_while_loading_reports_its_cause(monkeypatch, capfd, statement, expected_cause):
    inject_loading_fault(monkeypatch, statement)
    message = get_startup_error_message()
    assert expected_cause in message
    assert ("memory" in message) == ("memory" in expected_cause)
    assert "\n" not in message
    assert not capfd.readouterr().err


@pytest.mark.parametrize("is_oom_kill", [False, True])
def test_sigkill_is_attributed_to_memory_only_if_the_oom_kill_count_rose(
    monkeypatch, tmp_path, is_oom_kill
):
    vmstat_path = tmp_path / "vmstat"
    vmstat_path.write_text("pgfault 1\noom_kill 4\n")
    monkeypatch.setattr(crash_causes, "VMSTAT_PATH", vmstat_path)
    oom_kill_count = 5 if is_oom_kill else 4
    write_vmstat = f"open('{vmstat_path}', 'wb', 0).write(b'oom_kill {oom_kill_count}')"
    kill_process = f"os.kill(os.getpid(), {int(signal.SIGKILL)})"
    inject_loading_fault(monkeypatch, f"{write_vmstat}; {kill_process}")
    message = get_startup_error_message()
    assert ("memory" in message) == is_oom_kill
    assert ("SIGKILL" in message) != is_oom_kill
