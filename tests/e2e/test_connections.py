"""Clients that stall, send nothing or send large requests do not block other clients."""

import contextlib
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.checkpoints import save_checkpoint
from support.servers import BATCHSCOPE_SCRIPT, TIMEOUT_SECONDS, ServerProcess, wait_until

CLIENT_TIMEOUT_SECONDS = 3
MAX_OPEN_FILES = 200
SMALL_BODY = {"prompt": "Hi", "max_tokens": 1}
# The response has about 30 KB for each choice.
LOGPROBS_BODY = {"prompt": "Hi", "max_tokens": 150, "ignore_eos": True, "logprobs": 20}
PARTIAL_HEADERS = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # The end-of-turn token is not an EOS id, and most ids are outside Python's small-int cache.
    config = {"max_position_embeddings": 4096, "eos_token_id": 0, "vocab_size": 1000}
    directory = save_checkpoint(tmp_path_factory.mktemp("model"), **config)
    flags = ("--client-timeout", CLIENT_TIMEOUT_SECONDS, "--max-batch-size", 16)
    flags += ("--max-queue", 2048, "--max-queue-tokens", 4_000_000)
    launcher = ["sh", "-c", f'ulimit -n {MAX_OPEN_FILES} && exec "$@"', "sh", BATCHSCOPE_SCRIPT]
    with ServerProcess(directory, *flags, launcher=launcher) as server:
        yield server
        assert "Traceback" not in server.log


def open_connection(server):
    port = int(server.url.rpartition(":")[2])
    return socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)


def is_open(server, client):
    """Check the server's end of the connection, since a client that does not read cannot tell."""
    client_port = client.getsockname()[1]
    connections = psutil.Process(server.process.pid).net_connections()
    return any(
        connection.raddr and connection.raddr.port == client_port for connection in connections
    )


def count_accepted_requests(server):
    return server.get_metric("num_requests_running") + server.get_metric("num_requests_waiting")


def test_a_chat_stops_at_the_templates_end_of_turn(server):
    body = {"logit_bias": {"257": 100}, "max_tokens": 3}
    messages = [{"role": "user", "content": "Hi"}]
    assert server.get_first_choice(messages=messages, **body)["finish_reason"] == "stop"
    assert (
        server.get_first_choice(messages=messages, ignore_eos=True, **body)["finish_reason"]
        == "length"
    )
    assert server.get_first_choice(prompt="Hi", **body)["finish_reason"] == "length"


def test_stalled_readers_are_dropped_and_their_queue_capacity_is_freed(server):
    non_keep_alive_client = open_connection(server)
    non_keep_alive_client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    body = b'{"prompt": "Hi", "max_tokens": 150, "ignore_eos": true, "logprobs": 20, "n": 32}'
    non_keep_alive_client.sendall(
        PARTIAL_HEADERS + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    )
    clients = [non_keep_alive_client, server.open_socket(**LOGPROBS_BODY, n=32)]
    streaming_body = LOGPROBS_BODY | {
        "prompt": ["Hi"] * 8,
        "n": 128,
        "max_tokens": 40,
        "stream": True,
    }
    clients.append(server.open_socket(**streaming_body))
    assert all(client.recv(12) == b"HTTP/1.1 200" for client in clients)
    wait_until(lambda: not any(is_open(server, client) for client in clients))
    server.wait_until_idle()
    # This request fits in the queue only if the dropped requests were removed.
    assert server.post_completion(prompt=["a"] * 8, max_tokens=1, n=128).ok
    for client in clients:
        client.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_slow_reader_loses_nothing(server, stream):
    with server.open_socket(**LOGPROBS_BODY, n=48, stream=stream) as client:
        reader = client.makefile("rb")
        for _ in range(10):  # in total, longer than the client timeout
            assert len(reader.read(100_000)) == 100_000
            time.sleep(CLIENT_TIMEOUT_SECONDS / 6)
        end_marker = b"[DONE]" if stream else b"cached_tokens"
        tail = b""
        while end_marker not in tail:
            data = reader.read1()
            assert data
            tail = tail[-20:] + data


def test_silent_and_slow_senders_time_out(server):
    # (bytes sent at once, bytes then sent repeatedly)
    payloads = [
        (b"", b""),
        (PARTIAL_HEADERS, b"a"),
        (PARTIAL_HEADERS + b"Content-Length: 9999\r\n\r\n", b" "),
        (HEALTH_REQUEST + PARTIAL_HEADERS, b"a"),
        (HEALTH_REQUEST, b"\r\n"),
    ]
    clients = [open_connection(server) for _ in payloads]
    idle_client = open_connection(server)
    for client, (initial_bytes, _) in zip(clients, payloads):
        client.sendall(initial_bytes)
    idle_client.sendall(HEALTH_REQUEST)
    wait_until(lambda: select.select([idle_client], [], [], 0)[0])

    def send_and_check_all_closed():
        for client, (_, repeated_bytes) in zip(clients, payloads):
            with contextlib.suppress(ConnectionError):
                client.sendall(repeated_bytes)
        return not any(is_open(server, client) for client in clients)

    wait_until(send_and_check_all_closed)
    assert is_open(server, idle_client)  # the keep-alive timeout between requests is longer
    for client in (*clients, idle_client):
        client.close()


def test_connections_beyond_the_file_limit_block_neither_new_clients_nor_a_restart(server):
    stream = server.stream_completion(prompt="Hi", max_tokens=2000, ignore_eos=True)
    next(stream)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as clients:
        chunks_future = pool.submit(list, stream)
        for _ in range(MAX_OPEN_FILES + 50):
            client = clients.enter_context(open_connection(server))
            with contextlib.suppress(ConnectionError):
                # Send a request, so that eviction frees the descriptors, not the timeout.
                client.sendall(HEALTH_REQUEST)
        assert server.post_completion(**SMALL_BODY).ok
        server.engine_process.kill()
        assert server.post_completion(**SMALL_BODY).ok
    assert chunks_future.result()[-2]["choices"][0]["finish_reason"] == "length"


def test_large_requests_leave_queue_capacity_for_small_ones(server):
    large_body = {"prompt": ["Hi"] * 8, "n": 128, "max_tokens": 4000, "ignore_eos": True}
    with server.open_socket(**large_body):
        wait_until(lambda: count_accepted_requests(server) == 1024)
        assert server.post_completion(**large_body | {"max_tokens": 1}).status_code == 429
        stream = server.post_completion(**SMALL_BODY, n=64, stream=True)
        assert stream.ok
        stream.close()
    server.wait_until_idle()


def test_queued_prompts_cost_about_four_bytes_a_token_under_a_limit(server):
    def post_prompts(prompt_count, prompt_tokens=3000, max_tokens=1000, **fields):
        prompts = [[900] * prompt_tokens] * prompt_count
        return server.post_completion(
            prompt=prompts, max_tokens=max_tokens, ignore_eos=True, **fields
        )

    rejection = post_prompts(8, prompt_tokens=4000, max_tokens=1, n=128)
    assert rejection.status_code == 400 and "4096000 prompt tokens" in rejection.text

    process = psutil.Process(server.process.pid)
    rss_before = process.memory_info().rss
    with ThreadPoolExecutor(24) as pool:
        streams = list(pool.map(lambda _: post_prompts(50, stream=True), range(24)))
    assert all(stream.ok for stream in streams)
    bytes_per_token = (process.memory_info().rss - rss_before) / (24 * 50 * 3000)
    rejection = post_prompts(200)
    for stream in streams:
        stream.close()
    assert rejection.status_code == 429 and "prompt tokens" in rejection.text
    assert bytes_per_token < 11  # includes each sequence's own state, and one parsed body
    server.wait_until_idle()
