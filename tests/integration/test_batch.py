"""Batch jobs against a fault-injecting mock server, mostly in virtual time."""

import gc
import gzip
import json
import random
import re
import time
import tracemalloc

import pytest

from batchscope.cli.commands.batch import run_batch
from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from batchscope_loadtest.batch.input_file import BatchRequestStore
from batchscope_loadtest.batch.output_file import BatchResultFile
from batchscope_loadtest.batch.runner import BatchJob
from support.batch_jobs import BatchFiles, FaultyServer, make_line, make_lines


@pytest.fixture
def files(tmp_path):
    return BatchFiles(tmp_path)


def make_model_response(model):
    """Return a raw HTTP 200 response whose body names only `model`."""
    return b'HTTP/1.1 200 OK\r\n\r\n{"model": "%b"}' % model.encode()


def fail_prompts(faults_by_prompt):
    """Return a `select_fault` function that injects a fault for the given prompts only."""
    return lambda body: faults_by_prompt.get(body["prompt"]) if body else None


def fail_completions(fault):
    """Return a `select_fault` function that injects `fault` for every request with a body."""
    return lambda body: fault if body else None


def test_an_invalid_line_does_not_affect_the_others(files):
    invalid_urls = ["http://127.0.0.1:2/v1/completions", "//127.0.0.1:2", "/v1/../demo", None]
    lines_by_cause = {
        "not one JSON value": ["oops", make_line("cut")[:-9], "[" * 100_000],
        "not UTF-8": [make_line("latin").replace("about", "caf\udce9")],
        "not a JSON object": ["[1]", "null"],
        "custom_id is missing": ['{"body": {}}'],
        "custom_id is 7": [make_line(7)],
        "already has the custom_id 'r0'": [make_line("r0"), make_line("r0"), make_line("r0", n=2)],
        "url is": [make_line(f"to {url}", url) for url in invalid_urls],
        "method is": [make_line("get").replace("POST", "GET")],
        "body is missing": ['{"custom_id": "empty", "url": "/v1/completions"}'],
        "stream is true": [make_line("streamed", stream=True)],
    }
    cases = [(cause, text) for cause, texts in lines_by_cause.items() for text in texts]
    invalid_lines = [text for _, text in cases]
    files.write_input([invalid_lines[0], *make_lines(3), *invalid_lines[1:]])
    mock = FaultyServer()
    files.run_job(mock, concurrency=1)

    results = files.read_results()
    failures = [result for result in results if result["error"]]
    assert len(failures) == len(cases) == len({result["id"] for result in failures})
    for line_number, (cause, _), result in zip([1, *range(5, 99)], cases, failures):
        assert re.match(f"Line {line_number}: .*{cause}", result["error"]["message"])
    custom_ids = [result["custom_id"] for result in results if result["custom_id"]]
    assert len(custom_ids) == len(set(custom_ids))
    assert len(mock.requests) == 3
    requested_paths = {headers.split()[1] for headers in mock.request_headers}
    assert requested_paths == {"/v1/models", "/metrics", "/v1/completions"}
    assert files.run_job(FaultyServer()) is None


def test_input_encodings_and_formats(files):
    def read_requests(path):
        requests = BatchRequestStore(path).iter_pending_requests()
        return [request._replace(location="") for request in requests]

    input_lines = [make_line("é\u2028"), *make_lines(2)]
    files.write_input(input_lines)
    expected = read_requests(files.input_path)
    text = "\r\n\r\n".join(json.dumps(json.loads(line), ensure_ascii=False) for line in input_lines)
    for name, data in {
        "bom.jsonl": text.encode("utf-8-sig"),
        "utf16.jsonl": text.encode("utf-16"),
        "compressed.jsonl.gz": gzip.compress(text.encode()),
        "array.json": ("[\n" + ",\n".join(input_lines) + "\n]").encode(),
    }.items():
        path = files.input_path.with_name(name)
        path.write_bytes(data)
        assert read_requests(path) == expected
    for unsupported_content in ("", '{"prompt": "Hi"}', "prompt\nHi"):
        files.write_input([unsupported_content])
        with pytest.raises(ClientError, match="Give JSON Lines like"):
            BatchRequestStore(files.input_path)


def test_the_model_comes_from_the_option_then_the_line_then_the_server(files):
    files.write_input([make_line("a", model="own"), make_line("b")])
    for model_option, expected_models in ((None, ["own", "mock"]), ("mine", ["mine", "mine"])):
        mock = FaultyServer()
        files.run_job(mock, concurrency=1, model=model_option)
        assert [body["model"] for body in mock.requests] == expected_models
        files.output_path.unlink()


@pytest.mark.parametrize(
    ("metrics_text", "concurrency_option", "expected"),
    [
        ("batchscope_max_batch_size 8", None, 9),
        ("batchscope_max_batch_size 8", 3, 3),
        ("", None, 64),
    ],
)
def test_the_concurrency(files, metrics_text, concurrency_option, expected):
    files.write_input(make_lines(70))
    mock = FaultyServer(metrics_text=metrics_text)
    files.run_job(mock, concurrency=concurrency_option)
    assert mock.peak_concurrency == expected


def test_transient_failures_do_not_appear_in_the_results(files):
    rng = random.Random(0)

    def select_fault(body):
        if 1 < time.perf_counter() < 80:
            return "cut"
        return rng.choice([None, None, 429, 502, 503, "cut"]) if body else None

    files.write_input(make_lines(30))
    totals = files.run_job(FaultyServer(select_fault=select_fault))
    files.assert_all_succeeded(30)
    assert totals.elapsed_seconds > 80 and totals.output_tokens == 150


@pytest.mark.parametrize("fault", ["cut", 503, "hang", 401])
def test_a_persistent_outage_ends_the_run_and_a_second_run_resumes(files, fault):
    files.write_input(make_lines(20))
    with pytest.raises(ClientError, match="--api-key" if fault == 401 else "no result for 100 s"):
        files.run_job(
            FaultyServer(select_fault=lambda body: fault if time.perf_counter() > 0.5 else None)
        )
    assert len(files.read_results()) == 8
    mock = FaultyServer()
    totals = files.run_job(mock)
    files.assert_all_succeeded(20)
    assert (len(mock.requests), totals.output_tokens, totals.prompt_tokens) == (12, 60, 84)
    assert totals.elapsed_seconds == pytest.approx(3 * 0.28)


def test_requests_that_the_server_never_answers_are_retried(files):
    files.write_input(make_lines(12))
    files.run_job(
        FaultyServer(select_fault=lambda body: "hang" if 0.2 < time.perf_counter() < 70 else None)
    )
    files.assert_all_succeeded(12)


def test_a_slow_response_is_awaited_while_other_requests_get_429(files):
    mock = FaultyServer(
        ttft=700, select_fault=lambda body: 429 if body and mock.open_request_count else None
    )
    files.write_input(make_lines(2))
    files.run_job(mock)
    files.assert_all_succeeded(2)
    assert len(mock.requests) == 2


@pytest.mark.parametrize("fault", [504, "cut"])
def test_a_line_that_a_proxy_always_fails_does_not_stop_the_others(files, fault):
    files.write_input([make_line("long"), *make_lines(20)])
    files.run_job(
        FaultyServer(ttft=10, select_fault=fail_prompts({"about long": fault})), concurrency=2
    )
    [failure] = [result for result in files.read_results() if result["error"]]
    assert (failure["custom_id"], failure["error"]["code"]) == ("long", "no_response")
    assert len(files.read_results()) == 21


def test_lines_may_be_added_and_reordered_between_runs(files):
    input_lines = [*make_lines(2), make_line("r0"), make_line("r0"), "oops"]
    files.write_input(input_lines)
    files.run_job(FaultyServer())
    files.write_input([make_line("new"), *reversed(input_lines)])
    mock = FaultyServer()
    files.run_job(mock)
    assert [body["prompt"] for body in mock.requests] == ["about new"]
    assert len(files.read_results()) == 6


def test_no_redirect_is_followed(files):
    redirect = b"HTTP/1.1 307 X\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n"
    mock = FaultyServer(select_fault=fail_completions(redirect))
    files.write_input(make_lines(1))
    with pytest.raises(ClientError, match="HTTP 307"):
        files.run_job(mock)
    assert not files.read_results()
    assert not any("elsewhere" in headers for headers in mock.request_headers)


def test_an_output_file_truncated_at_any_byte_resumes(files):
    files.write_input([make_line("a"), "oops"])
    files.run_job(FaultyServer())
    full_output = files.output_path.read_bytes()
    all_requests = BatchRequestStore(files.input_path).iter_pending_requests()
    all_ids = {request.result_id for request in all_requests}
    for size in range(len(full_output) + 1):
        files.output_path.write_bytes(full_output[:size])
        request_store = BatchRequestStore(files.input_path)
        with BatchResultFile(files.output_path, request_store):
            pending_ids = [request.result_id for request in request_store.iter_pending_requests()]
        complete_lines_end = full_output.rfind(b"\n", 0, size + 1) + 1
        assert files.output_path.read_bytes() == full_output[:complete_lines_end]
        completed_ids = [result["id"] for result in files.read_results()]
        assert sorted(pending_ids + completed_ids) == sorted(all_ids)


def test_a_mismatched_output_file_is_rejected_and_left_unchanged(files):
    files.write_input(make_lines(2))
    files.run_job(FaultyServer())
    valid_output = files.output_path.read_bytes()
    for input_lines, data, message in (
        (
            [make_line("r0", max_tokens=6), make_line("r1")],
            valid_output + b'{"id',
            "in another form",
        ),
        (
            [make_line("r1", n=2), *make_lines(2)],
            valid_output,
            "line 1 of .* now has that custom_id too",
        ),
        (make_lines(2), valid_output + valid_output, "a second result"),
        (make_lines(2), b"my notes", "is not a result"),
        (make_lines(2), files.input_path.read_bytes(), "is not a result"),
    ):
        files.write_input(input_lines)
        files.output_path.write_bytes(data)
        with pytest.raises(ClientError, match=message):
            files.run_job(FaultyServer(), retry_failed=True)
        assert files.output_path.read_bytes() == data
    files.output_path.unlink()
    files.output_path.hardlink_to(files.input_path)
    with pytest.raises(ClientError, match="overwrite the input"):
        files.run_job(FaultyServer())


def test_responses_of_two_models_are_not_mixed(files):
    def select_fault(body):
        if not body:
            return None
        if time.perf_counter() >= 1:
            return make_model_response("large")
        return make_model_response("small") if body["prompt"] == "about r0" else 503

    files.write_input(make_lines(2))
    with pytest.raises(ClientError, match="from 'small', but the server now runs 'large'"):
        files.run_job(
            FaultyServer(select_fault=select_fault, metrics_text='batchscope_info{model="small"} 1')
        )
    files.assert_all_succeeded(1)


def test_simulated_results_of_an_earlier_run_are_not_mixed_with_real_ones(files, capsys):
    def make_server(model):
        return FaultyServer(select_fault=fail_completions(make_model_response(model)))

    files.write_input(make_lines(1))
    files.run_job(make_server("m (simulated l4)"))
    resumed_job = BatchJob(CompletionClient("127.0.0.1:1"), concurrency=1, retry_timeout_seconds=1)
    assert run_batch(resumed_job, files.input_path, files.output_path, retry_failed=False) == 0
    assert "are filler text" in capsys.readouterr().out
    files.write_input(make_lines(2))
    with pytest.raises(ClientError, match="the server now runs 'm'"):
        files.run_job(make_server("m"))


def test_failed_lines_are_retried_only_with_retry_failed(files):
    faults = {"about r1": 500, "about r2": b"HTTP/1.1 200 OK\r\n\r\n<html>Sign in</html>"}
    files.write_input([*make_lines(3), "oops"])
    files.run_job(FaultyServer(select_fault=fail_prompts(faults)))
    assert len(files.read_results()) == 4
    assert files.run_job(FaultyServer()) is None
    files.write_input(make_lines(5))
    with pytest.raises(ClientError, match="--retry-failed if you corrected it"):
        files.run_job(FaultyServer())
    mock = FaultyServer()
    files.run_job(mock, retry_failed=True)
    files.assert_all_succeeded(5)
    assert len(mock.requests) == 4
    assert len(list(files.output_path.parent.iterdir())) == 2


def test_the_final_summary(files, capsys):
    def run_and_capture(mock, usd_per_hour=None):
        files.output_path.unlink(missing_ok=True)
        batch_job = BatchJob(
            CompletionClient(mock.url),
            concurrency=2,
            retry_timeout_seconds=100,
            usd_per_hour=usd_per_hour,
        )
        assert run_batch(batch_job, files.input_path, files.output_path, retry_failed=False) == 0
        return batch_job.totals.elapsed_seconds, capsys.readouterr().out

    files.write_input(make_lines(4))
    with FaultyServer(ttft=0, tpot=0) as mock:
        seconds, summary = run_and_capture(mock, usd_per_hour=36.0)
        pattern = r"([\d,.]+) output tokens/s.*\$(\S+), or \$(\S+) per million output tokens"
        matches = re.search(pattern, summary, re.DOTALL).groups()
        metrics = [float(text.replace(",", "")) for text in matches]
        assert metrics == pytest.approx([20 / seconds, seconds / 100, seconds * 500], rel=0.02)
        assert "$36.00 an hour (given)" in summary and "simulated" not in summary

        mock.metrics_text = 'batchscope_info{device="simulated H100"} 1'
        _, summary = run_and_capture(mock)
        assert summary.count("(simulated)") == 2 and "$1.00 an hour (assumed)" in summary

        mock.select_fault = fail_completions(b'HTTP/1.1 200 OK\r\n\r\n{"choices": []}')
        _, summary = run_and_capture(mock)
        assert "usage was missing from 4 of" in summary and "tokens/s" not in summary


def test_memory_does_not_grow_with_the_file(files):
    def measure_peak_bytes(count):
        files.write_input(make_lines(count))
        gc.collect()  # empties Python's free lists, which take 2,000 lines to fill again
        tracemalloc.start()
        try:
            assert (
                sum(1 for _ in BatchRequestStore(files.input_path).iter_pending_requests()) == count
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(4000) < measure_peak_bytes(2100) + 50_000
