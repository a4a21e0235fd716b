"""Real server processes on loopback, and a minimal HTTP client for them."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

SMOLLM2_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPOSITORY_ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
# `make gpu-report` runs tests/cuda from the source tree, where no script is installed.
BATCHSCOPE_SCRIPT = BIN_DIRECTORY / "batchscope"
BATCHSCOPE_COMMAND = (
    [BATCHSCOPE_SCRIPT] if BATCHSCOPE_SCRIPT.exists() else [sys.executable, "-m", "batchscope"]
)
TIMEOUT_SECONDS = 180
FAULT_INJECTION_ENV = {"PYTHONPATH": str(REPOSITORY_ROOT / "tests/support/fault_injection")}
# Tests share the cores. Benchmarks use these helpers too, with every core.
SINGLE_THREAD_ENV = {"BATCHSCOPE_THREADS": "1"} if "PYTEST_VERSION" in os.environ else {}


def run_cli(*arguments, env=None, **options):
    """Run `batchscope` to completion and capture its output. `env` extends the environment."""
    return subprocess.run(
        [*BATCHSCOPE_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        env=os.environ | SINGLE_THREAD_ENV | (env or {}),
        **options,
    )


def require_executable(name):
    """Return the path of the program `name`. If it is missing, skip the test, or fail it in CI."""
    path = shutil.which(name)
    if not path:
        if os.environ.get("CI"):
            pytest.fail(f"{name} is not installed")
        pytest.skip(f"{name} is not installed")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def iter_sse_events(response):
    """Yield the parsed JSON of each server-sent event, and "[DONE]" for the terminator."""
    for line in response.iter_lines(chunk_size=None, delimiter=b"\n"):
        if line.startswith(b"data: "):
            yield "[DONE]" if line == b"data: [DONE]" else json.loads(line[6:])


def join_chunk_text(chunks):
    choices = [choice for chunk in chunks if chunk != "[DONE]" for choice in chunk["choices"]]
    return "".join(
        choice["delta"]["content"] if "delta" in choice else choice["text"] for choice in choices
    )


class ServerClient:
    """A synchronous HTTP client for a running server."""

    def __init__(self, url, api_key=None):
        self.url = url
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def get(self, path, headers=None):
        return requests.get(
            self.url + path, headers=self.headers | (headers or {}), timeout=TIMEOUT_SECONDS
        )

    def post(self, path, body, headers=None, stream=False):
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = self.headers | (headers or {})
        return requests.post(
            self.url + path, data, headers=headers, stream=stream, timeout=TIMEOUT_SECONDS
        )

    def post_completion(self, **body):
        """POST to the chat or text completion route, and return the response unchecked."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.post(path, body, stream=body.get("stream") is True)

    def get_completion(self, **body):
        response = self.post_completion(**body)
        assert response.status_code == 200, response.text
        return response.json()

    def get_first_choice(self, **body):
        return self.get_completion(**body)["choices"][0]

    def stream_completion(self, **body):
        response = self.post_completion(**body, stream=True)
        assert response.status_code == 200, response.text
        return iter_sse_events(response)

    def get_metric(self, name, **labels):
        """Return the sum of the samples of `batchscope_{name}` whose labels include `labels`."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"batchscope_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric {name}"
        return sum(values)

    def wait_until_idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_ratio")
        wait_until(lambda: not any(map(self.get_metric, names)))

    def open_socket(self, **body):
        """Send a completion request, and return the socket with the response unread."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(TIMEOUT_SECONDS)
        connection.connect(("127.0.0.1", int(self.url.rpartition(":")[2])))
        payload = json.dumps(body)
        headers = (
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}"
        )
        connection.sendall(f"{headers}\r\n\r\n{payload}".encode())
        return connection


class ServerProcess(ServerClient):
    """Starts a server on a free port and waits until it is ready. Use as a context manager."""

    def __init__(
        self, model, *flags, command="serve", env=None, api_key=None, launcher=None, cwd=None
    ):
        self.log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = [command, model, "--port", 0, *flags]
        if api_key:
            arguments += ["--api-key", api_key]
        self.process = subprocess.Popen(
            [*(launcher or BATCHSCOPE_COMMAND), *map(str, arguments)],
            stdout=self.log_file,
            stderr=subprocess.STDOUT,
            env=os.environ | SINGLE_THREAD_ENV | (env or {}),
            cwd=cwd,
        )
        try:
            url = self.wait_for_log(r"Serving .* at (http\S+)")[1]
        except BaseException:
            self.process.kill()
            raise
        super().__init__(url, api_key)

    @property
    def log(self):
        return Path(self.log_file.name).read_text()

    def wait_for_log(self, pattern):
        """Return the first match of `pattern` in the log. Fails if the server exits without one."""
        wait_until(
            lambda: re.search(pattern, self.log) or self.process.poll() is not None,
            timeout_seconds=900,
        )
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    @property
    def engine_process(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "batchscope.engine.process" in child.cmdline())

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
