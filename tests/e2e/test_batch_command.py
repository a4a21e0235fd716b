"""`batchscope batch` as a process: a real server, terminal encodings, signals and a full disk."""

import json
import signal
import subprocess

import pytest

from batchscope_client import ClientError
from support.batch_jobs import BatchFiles, FaultyServer, make_line, make_lines
from support.servers import BATCHSCOPE_SCRIPT, BIN_DIRECTORY, run_cli, wait_until


@pytest.fixture
def files(tmp_path):
    return BatchFiles(tmp_path)


def build_arguments(files, server):
    return ["batch", files.input_path, "--out", files.output_path, "--url", server.url]


def test_a_real_server(smol, files):
    messages = [{"role": "user", "content": "Name a bird."}]
    chat_body = {"messages": messages, "max_tokens": 4, "temperature": 0}
    chat_line = json.dumps({"custom_id": "chat", "url": "/v1/chat/completions", "body": chat_body})
    files.write_input(
        [chat_line, make_line("text", ignore_eos=True), make_line("invalid", temperature=-1)]
    )
    process = run_cli(*build_arguments(files, smol))

    responses = {result["custom_id"]: result["response"] for result in files.read_results()}
    assert responses["chat"]["body"]["choices"][0] == smol.get_first_choice(**chat_body)
    assert responses["invalid"]["status_code"] == 400
    assert "Line 3: HTTP 400: temperature" in process.stdout
    output_tokens = 5 + responses["chat"]["body"]["usage"]["completion_tokens"]
    assert f"and {output_tokens} output tokens" in process.stdout
    assert "assumed" in process.stdout and "simulated" not in process.stdout
    assert process.returncode == 3
    assert "288 at a time, to fill its batch of 256" in process.stderr
    assert "\r" not in process.stderr


def test_a_failure_is_printed_in_an_ascii_terminal(files):
    files.write_input([make_line("é"), make_line("é")])
    with FaultyServer(ttft=0, tpot=0) as mock:
        process = run_cli(*build_arguments(files, mock), env={"PYTHONIOENCODING": "ascii"})
    assert process.returncode == 3
    assert r"already has the custom_id '\xe9'" in process.stdout


def test_signals_and_a_full_disk_neither_lose_nor_duplicate_results(files):
    files.write_input(make_lines(12))
    files.output_path.touch()
    with FaultyServer(ttft=0, tpot=0) as mock:
        arguments = [*build_arguments(files, mock), "--concurrency", "2"]

        def interrupt_run(result_count, signal_number):
            """Signal a run once the file has `result_count` results, and return its exit status."""

            def select_fault(body):
                return "hang" if body and len(mock.requests) >= result_count else None

            mock.select_fault = select_fault
            with subprocess.Popen([BATCHSCOPE_SCRIPT, *arguments]) as process:
                try:
                    wait_until(lambda: files.output_path.read_text().count("\n") == result_count)
                    with pytest.raises(ClientError, match="Another run is writing"):
                        files.run_job(FaultyServer())
                finally:
                    process.send_signal(signal_number)
            return process.returncode

        assert interrupt_run(2, signal.SIGINT) == 130
        assert interrupt_run(4, signal.SIGTERM) == 143
        assert interrupt_run(6, signal.SIGKILL) == -9

        mock.select_fault = lambda body: None
        max_file_bytes = files.output_path.stat().st_size + 500
        script = (
            "import resource; from batchscope.cli.main import main; "
            f"resource.setrlimit(resource.RLIMIT_FSIZE, {(max_file_bytes, max_file_bytes)}); "
            "main()"
        )
        command = [BIN_DIRECTORY / "python", "-Bc", script, *arguments]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 1 and "Cannot write" in process.stderr
        assert len(files.read_results()) == 7
    files.run_job(FaultyServer())
    files.assert_all_succeeded(12)
