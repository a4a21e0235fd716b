"""Two real replicas on Ray Serve. test_ray.py runs this file in its own network namespace."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from support.checkpoints import save_checkpoint
from support.prometheus import load_dashboard_queries, run_prometheus
from support.servers import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    ServerClient,
    join_chunk_text,
    wait_until,
)

PROXY = ServerClient("http://127.0.0.1:8000")
SHORT_REQUEST = {"prompt": "Once", "seed": 5, "max_tokens": 12, "ignore_eos": True}
ENDLESS_REQUEST = SHORT_REQUEST | {"max_tokens": 60_000}
# Each streamed token costs CPU time in Ray's proxy, so the engines are slowed to 20 steps a second.
SLOW_ENGINE_SCRIPT = """
import sys
import time

if "batchscope.engine.process" in sys.orig_argv:
    from batchscope.worker.model_runner import DeviceModelRunner

    launch_step = DeviceModelRunner.launch_step

    def launch_step_slowly(*args, **kwargs):
        time.sleep(0.05)
        return launch_step(*args, **kwargs)

    DeviceModelRunner.launch_step = launch_step_slowly
"""


def list_replicas():
    """Returns a client for each replica's own port, or [] while the proxy is not serving."""
    try:
        [target_group] = PROXY.get("/replicas").json()
    except requests.RequestException:
        return []
    return [ServerClient(f"http://{address}") for address in target_group["targets"]]


def has_two_replicas():
    time.sleep(0.5)  # frequent polling would take CPU time from the replicas that are loading
    return len(list_replicas()) == 2


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    interfaces = [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]
    assert interfaces == ["lo"]
    checkpoint = save_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=65536)
    script_directory = tmp_path_factory.mktemp("slow-engine")
    (script_directory / "sitecustomize.py").write_text(SLOW_ENGINE_SCRIPT)
    process = subprocess.Popen(
        [BIN_DIRECTORY / "serve", "run", "configs/ray-serve.yaml"],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"BATCHSCOPE_MODEL": str(checkpoint), "PYTHONPATH": str(script_directory)},
    )
    try:
        wait_until(lambda: process.poll() is not None or has_two_replicas(), timeout_seconds=240)
        assert process.poll() is None
        yield list_replicas()
    finally:
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()


def get_running_counts(replicas):
    return [replica.get_metric("num_requests_running") for replica in replicas]


def count_aborted_requests(replicas):
    return sum(replica.get_metric("requests_total", outcome="abort") for replica in replicas)


def test_seeded_request_gives_the_same_text_on_each_replica(replicas):
    texts = {client.get_first_choice(**SHORT_REQUEST)["text"] for client in (PROXY, *replicas)}
    assert len(texts) == 1
    response = PROXY.post_completion(**SHORT_REQUEST, temperature=-1)
    assert response.json()["error"]["param"] == "temperature"


def test_proxy_streams_the_first_token_before_generation_ends(replicas):
    stream = PROXY.stream_completion(**ENDLESS_REQUEST)
    assert next(stream)["choices"]
    assert sum(get_running_counts(replicas)) == 1
    stream.close()
    del stream
    wait_until(lambda: not any(get_running_counts(replicas)))


@pytest.mark.parametrize("stream", [True, False])
def test_burst_is_balanced_and_disconnects_abort_requests(replicas, stream):
    initial_abort_count = count_aborted_requests(replicas)
    connections = [PROXY.open_socket(**ENDLESS_REQUEST, stream=stream) for _ in range(40)]
    wait_until(lambda: sum(get_running_counts(replicas)) == 40)
    # Ray's default limit is 5 a replica. The router may still count a request that has just ended.
    assert min(get_running_counts(replicas)) >= 19
    for connection in connections:
        connection.close()
    for replica in replicas:
        replica.wait_until_idle()
    assert count_aborted_requests(replicas) == initial_abort_count + 40


def test_new_requests_go_to_the_least_loaded_replica(replicas):
    def start_request():
        """Returns the connection, and whether the request went to the first replica."""
        previous_counts = get_running_counts(replicas)
        connection = PROXY.open_socket(**ENDLESS_REQUEST)
        wait_until(lambda: sum(get_running_counts(replicas)) > sum(previous_counts))
        return connection, get_running_counts(replicas)[0] > previous_counts[0]

    started_requests = [start_request() for _ in range(8)]
    for connection, is_on_first_replica in started_requests:
        if is_on_first_replica:
            connection.close()
    replicas[0].wait_until_idle()
    started_requests += [start_request() for _ in range(4)]
    assert get_running_counts(replicas)[0] >= 3
    for connection, _ in started_requests:
        connection.close()
    for replica in replicas:
        replica.wait_until_idle()


def test_dashboard_has_data_for_all_replicas_and_for_each(replicas, tmp_path):
    instance_filters = [".*", *(replica.url.removeprefix("http://") for replica in replicas)]
    queries_by_filter = [load_dashboard_queries(instance) for instance in instance_filters]
    # The replicas have no draft, so their acceptance rate is undefined.
    expressions = [
        expression
        for queries in queries_by_filter
        for name, expression in queries.items()
        if not name.startswith("Draft acceptance rate")
    ]
    with run_prometheus(tmp_path, "ray.yml", replacements={}) as run_query:

        def has_data_in_every_panel():
            for replica in replicas:
                replica.get_completion(**SHORT_REQUEST)
            return all(run_query(expression) for expression in expressions)

        wait_until(has_data_in_every_panel, timeout_seconds=90)
        name = "Tokens/s by replica: {{instance}}"
        assert [len(run_query(queries[name])) for queries in queries_by_filter] == [2, 1, 1]


def test_after_a_replica_is_killed_new_requests_succeed_and_none_hangs(replicas):
    def get_last_event(_request_index):
        """Returns None if the stream fails."""
        with contextlib.suppress(requests.exceptions.ChunkedEncodingError, AssertionError):
            return list(PROXY.stream_completion(**SHORT_REQUEST | {"max_tokens": 150}))[-1]

    def get_streamed_text(_request_index):
        return join_chunk_text(PROXY.stream_completion(**SHORT_REQUEST))

    expected_text = PROXY.get_first_choice(**SHORT_REQUEST)["text"]
    replica_port = int(replicas[0].url.rpartition(":")[2])
    [replica_pid] = {
        connection.pid
        for connection in psutil.net_connections()
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == replica_port
    }
    with ThreadPoolExecutor(max_workers=12) as pool:
        last_events = pool.map(get_last_event, range(12), timeout=120)
        wait_until(lambda: sum(get_running_counts(replicas)) == 12)
        os.kill(replica_pid, signal.SIGKILL)
        assert "[DONE]" in list(last_events)
    assert set(map(get_streamed_text, range(10))) == {expected_text}
    wait_until(has_two_replicas, timeout_seconds=120)
