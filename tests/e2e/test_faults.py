"""Engine crashes, restarts, shutdowns and startup errors of real server processes."""

import json
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice

import psutil
import pytest
import torch

from support.checkpoints import make_model, save_checkpoint
from support.servers import (
    FAULT_INJECTION_ENV,
    SMOLLM2_MODEL_ID,
    ServerProcess,
    find_free_port,
    join_chunk_text,
    run_cli,
    wait_until,
)

NAN_TOKEN_ID = 255  # in the `server` fixture's model, the embedding of this token is NaN
CRASH_SEED = 666  # with FAULT_INJECTION_ENV, a sequence with this seed kills the engine
LONG_BODY = {
    "prompt": "Once",
    "max_tokens": 400,
    "ignore_eos": True,
    "seed": 1,
    "frequency_penalty": 0.1,
    "logit_bias": {str(NAN_TOKEN_ID): -100},
}
ENDLESS_BODY = LONG_BODY | {"max_tokens": 4000}  # outlasts every test that sends it
SIMULATED_MODEL_ARGUMENTS = ("llama-3.1-8b", "--simulate", "h100-sxm")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = make_model(max_position_embeddings=4096)
    model.model.embed_tokens.weight.data[NAN_TOKEN_ID] = torch.nan
    directory = save_checkpoint(tmp_path_factory.mktemp("nan_embedding"), model=model)
    flags = ("--engine-timeout", 2, "--max-batch-size", 4, "--max-queue", 6)
    with ServerProcess(directory, *flags, env=FAULT_INJECTION_ENV) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def expected_text(server):
    """The output for `LONG_BODY` when no fault occurs."""
    return server.get_first_choice(**LONG_BODY)["text"]


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def extract_choices(chunks):
    """Return the `choices` of each chunk, omitting the final "[DONE]"."""
    return [chunk["choices"] for chunk in list(chunks)[:-1]]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_requests_resume_after_a_restart_with_the_same_text(server, signal_number):
    bodies = [LONG_BODY, LONG_BODY | {"seed": 2, "echo": True, "logprobs": 1}]
    expected = [extract_choices(server.stream_completion(**body)) for body in bodies]
    streams = [server.stream_completion(**body) for body in bodies]
    engine = server.engine_process
    initial_chunks = [list(islice(stream, 5)) for stream in streams]
    engine.send_signal(signal_number)
    wait_until(lambda: server.get("/health").status_code == 503)
    assert server.get_metric("engine_up") == 0
    # A new request waits for the restart.
    assert server.get_first_choice(**LONG_BODY | {"max_tokens": 2})["finish_reason"] == "length"
    for chunks, stream, expected_choices in zip(initial_chunks, streams, expected):
        assert extract_choices([*chunks, *stream]) == expected_choices
    assert server.get("/health").ok
    assert has_exited(engine)


def test_a_request_that_repeatedly_crashes_the_engine_fails_alone(server, expected_text):
    restarts_before = server.get_metric("engine_restarts_total")
    stream = server.stream_completion(**LONG_BODY)
    first_chunk = next(stream)
    response = server.post_completion(prompt="Hi", seed=CRASH_SEED)
    assert response.status_code == 500 and "repeatedly crashed the engine" in response.text
    assert join_chunk_text([first_chunk, *stream]) == expected_text
    assert server.get_metric("engine_restarts_total") - restarts_before <= 3


def test_an_isolated_retry_does_not_change_the_output(server):
    """The crashing request is older, so the valid one is retried, paused and resumed first."""
    body = LONG_BODY | {"max_tokens": 20, "min_tokens": 10, "echo": True, "logprobs": 1}
    expected = server.get_first_choice(**body)
    server.wait_until_idle()
    server.engine_process.kill()
    with ThreadPoolExecutor() as pool:
        wait_until(lambda: not server.get_metric("engine_up"))
        crashing_request = pool.submit(server.post_completion, prompt="Hi", seed=CRASH_SEED)
        wait_until(lambda: server.get_metric("num_requests_waiting"))
        assert server.get_first_choice(**body) == expected
        assert crashing_request.result().status_code == 500


def test_a_restart_waits_for_file_descriptors(server, expected_text):
    stream = server.stream_completion(**LONG_BODY)
    first_chunk = next(stream)
    engine = server.engine_process
    api_process = psutil.Process(server.process.pid)
    soft_limit, hard_limit = api_process.rlimit(psutil.RLIMIT_NOFILE)
    api_process.rlimit(psutil.RLIMIT_NOFILE, (3, hard_limit))
    try:
        engine.kill()
        server.wait_for_log("Too many open files")
    finally:
        api_process.rlimit(psutil.RLIMIT_NOFILE, (soft_limit, hard_limit))
    assert join_chunk_text([first_chunk, *stream]) == expected_text
    assert server.get_first_choice(**LONG_BODY)["text"] == expected_text


def test_a_restart_with_a_long_queue_and_then_with_changed_weights(tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    body = LONG_BODY | {"prompt": ["Once", "upon", "a", "time"], "n": 100, "max_tokens": 60}

    def generate_texts(kill_engine):
        """Return the text of each choice, and the number of engine steps that were run."""
        steps_before = server.get_metric("step_seconds_count")
        engine = server.engine_process
        stream = server.stream_completion(**body)
        first_chunk = next(stream)
        if kill_engine:
            engine.kill()
            wait_until(
                lambda: (
                    server.get_metric("num_requests_waiting") and not server.get_metric("engine_up")
                )
            )
        texts = [""] * 400
        for choices in extract_choices([first_chunk, *stream]):
            for choice in choices:
                texts[choice["index"]] += choice["text"]
        return texts, server.get_metric("step_seconds_count") - steps_before

    with ServerProcess(directory, "--max-batch-size", 32, env=FAULT_INJECTION_ENV) as server:
        expected_texts, baseline_steps = generate_texts(kill_engine=False)
        # Rewrite identical weights, and break the config, which only a new server would read.
        shutil.copy(tiny / "model.safetensors", directory)
        (directory / "config.json").write_text("{}")
        texts, step_count = generate_texts(kill_engine=True)
        assert texts == expected_texts
        assert step_count < 1.2 * baseline_steps

        engine = server.engine_process
        stream = server.stream_completion(**ENDLESS_BODY)
        next(stream)
        with (directory / "model.safetensors").open("r+b") as weights_file:
            weights_file.seek(-4, os.SEEK_END)
            weights_file.write(bytes(4))
        engine.kill()
        assert "weights on disk have changed" in list(stream)[-2]["error"]["message"]
        assert server.process.wait(30) == 1
        assert "weights on disk have changed" in server.log.splitlines()[-1]


def test_nan_logits_fail_only_their_request(server, expected_text):
    stream = server.stream_completion(**LONG_BODY)
    first_chunk = next(stream)
    prefix = [9] * 70
    response = server.post_completion(prompt=[*prefix, NAN_TOKEN_ID])
    assert response.status_code == 500 and "not finite" in response.text
    error_chunk = next(server.stream_completion(prompt=[NAN_TOKEN_ID]))
    assert "not finite" in error_chunk["error"]["message"]
    usage = server.get_completion(prompt=prefix, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert join_chunk_text([first_chunk, *stream]) == expected_text


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_returns_429_and_disconnects_free_everything(server, stream):
    server.wait_until_idle()
    aborts_before = server.get_metric("requests_total", outcome="abort")
    tokens_before = server.get_metric("generation_tokens_total")
    clients = [server.open_socket(**ENDLESS_BODY, stream=stream) for _ in range(6)]
    wait_until(lambda: server.get_metric("num_requests_waiting") == 2)
    rejection = server.post_completion(**LONG_BODY, stream=True)
    assert (rejection.status_code, rejection.headers["Retry-After"]) == (429, "1")
    for client in clients:
        client.close()
    server.wait_until_idle()
    assert server.get_metric("requests_total", outcome="abort") - aborts_before == 6
    assert server.get_metric("generation_tokens_total") - tokens_before < 4 * 4000


def test_a_client_that_stops_reading_blocks_no_other_and_loses_nothing(tiny):
    # The stream has 8 MB, more than the socket buffers can hold.
    body = {
        "prompt": "Hi",
        "max_tokens": 1200,
        "ignore_eos": True,
        "seed": 1,
        "n": 8,
        "logprobs": 20,
    }
    with ServerProcess(tiny) as server:
        unread_stream = server.stream_completion(**body)
        expected_choices = server.get_completion(**body)["choices"]
        server.wait_until_idle()
        chunks = list(unread_stream)[:-1]
    for index, choice in enumerate(expected_choices):
        choice_chunks = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert join_chunk_text(choice_chunks) == choice["text"]


def test_sigterm_lets_requests_finish_until_the_deadline():
    with (
        ServerProcess(*SIMULATED_MODEL_ARGUMENTS, "--drain-seconds", 4) as server,
        ThreadPoolExecutor() as pool,
    ):
        engine = server.engine_process
        endless_stream = server.stream_completion(**ENDLESS_BODY)
        non_streaming_request = pool.submit(server.post_completion, **ENDLESS_BODY)
        wait_until(lambda: server.get_metric("num_requests_running") == 2)
        short_stream = server.stream_completion(**LONG_BODY | {"max_tokens": 100})
        next(short_stream)
        for process in (server.process, engine):  # a service manager signals every process
            process.terminate()
        assert list(short_stream)[-2]["choices"][0]["finish_reason"] == "length"
        assert "shutting down" in list(endless_stream)[-2]["error"]["message"]
        assert non_streaming_request.result().status_code == 503
        assert server.process.wait(30) == 0
        assert has_exited(engine)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_the_engine_does_not_outlive_its_parent(signal_number):
    with (
        ServerProcess(*SIMULATED_MODEL_ARGUMENTS, "--drain-seconds", 1000) as server,
        server.open_socket(**LONG_BODY | {"max_tokens": 30_000}, n=8, stream=True),
    ):
        wait_until(lambda: server.get_metric("num_requests_running"))
        engine = server.engine_process
        server.process.send_signal(signal_number)
        server.process.wait(30)
        wait_until(lambda: has_exited(engine))
        assert "Traceback" not in server.log


def assert_one_line_error(result, *phrases):
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr
    assert all(phrase in result.stderr for phrase in phrases), result.stderr


def test_an_error_while_loading_is_reported(tiny):
    env = FAULT_INJECTION_ENV | {"INJECTED_LOADING_FAULT": "raise EOFError('Ran out of input')"}
    assert_one_line_error(
        run_cli("serve", tiny, "--port", 0, env=env), "EOFError: Ran out of input"
    )


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert_one_line_error(
            run_cli("serve", "--port", listener.getsockname()[1]), "in use", "--port"
        )


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (["--host", "0.0.0.0"], ["--api-key", "--allow-unauthenticated"]),
        (["--kv-cache-tokens", 10**13], ["Too little memory", "--kv-cache-tokens"]),
        (["--dtype", "float16", "--device", "cpu"], ["float16", "bfloat16"]),
        (["--max-batch-size", 0], ["max_batch_size", ">= 1"]),
        (["--max-context", 5000], ["4096", "--max-context"]),
        (["--lora", "."], ["adapter_config.json"]),
        pytest.param(
            ["--device", "cuda"],
            ["No CUDA GPU", "--device cpu"],
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a CUDA GPU is present"),
        ),
    ],
    ids=str,
)
def test_invalid_settings(tiny, flags, phrases):
    assert_one_line_error(run_cli("serve", tiny, "--port", 0, *flags), *phrases)


def test_weights_that_do_not_fit(tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "huge")
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"intermediate_size": 10**10}))
    assert_one_line_error(
        run_cli("serve", directory, "--port", 0), "Too little memory", "smaller model"
    )


def test_truncated_weights(tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    weights_path = directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    assert_one_line_error(
        run_cli("serve", directory, "--port", 0), "truncated", "Download it again"
    )


@pytest.mark.parametrize(
    ("code", "remedy"), [("RepoNotFound", "Check the name"), ("GatedRepo", "licence")]
)
def test_a_missing_or_gated_model(code, remedy):
    class FakeHubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), FakeHubHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        result = run_cli("serve", "some/model", "--port", 0, env=env)
        hub.shutdown()
    assert_one_line_error(result, "some/model", remedy)


def test_without_a_network_only_a_cached_model_works(smol):
    """The `smol` fixture ensures that the model is in the cache."""
    offline_env = {"HF_ENDPOINT": f"http://127.0.0.1:{find_free_port()}"}
    with ServerProcess(SMOLLM2_MODEL_ID, env=offline_env) as server:
        choice = server.get_first_choice(prompt="The capital of France is", top_k=1)
    assert choice["text"].startswith(" Paris")
    result = run_cli("serve", "some/model", "--port", 0, env=offline_env)
    assert_one_line_error(result, "not cached", "network")
