"""Pins the key names of every public output, so that an internal rename cannot change them.

The tests use only the CLI, HTTP and saved files, and import nothing from the product packages.
Each file in tests/data/public_formats/ has one sorted entry a line. In a key path, `.` separates
object keys, `[]` is an array element, and `*` is a key that is data (a token or a row count).

After an intended format change, rewrite the files and review their diff:

    UPDATE_PUBLIC_FORMATS=1 pytest tests/e2e/test_public_formats.py
"""

import json
import os
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.checkpoints import save_checkpoint
from support.servers import ServerProcess, iter_sse_events, run_cli, wait_until

EXPECTED_DIRECTORY = Path(__file__).parents[1] / "data/public_formats"
UPDATE_VARIABLE = "UPDATE_PUBLIC_FORMATS"
# The reference backend compiles no kernels, and has the same output formats.
REFERENCE_BACKEND = ("--device", "cpu", "--backend", "reference", "--threads", 1)
MESSAGES = [{"role": "user", "content": "Hi"}]
WORKLOAD = "--prompt-tokens 32 --output-tokens 8"
# Every request misses these targets, so the keys of `misses` do not depend on timing.
UNREACHABLE_TARGETS = ("--ttft-ms", 0.001, "--tpot-ms", 0.001)


def collect_key_paths(value, data_keyed_paths=(), path=""):
    """Return the path of every object key in `value`, merged over array elements.

    The keys of an object whose path is in `data_keyed_paths` are replaced by `*`. Scalars add no
    path, so a number and a null are equivalent.
    """
    paths = set()
    if isinstance(value, list):
        for element in value:
            paths |= collect_key_paths(element, data_keyed_paths, f"{path}[]")
    elif isinstance(value, dict):
        for key, child in value.items():
            name = "*" if path in data_keyed_paths else key
            child_path = f"{path}.{name}" if path else name
            paths |= {child_path} | collect_key_paths(child, data_keyed_paths, child_path)
    return paths


def assert_entries_match(name, entries):
    path = EXPECTED_DIRECTORY / f"{name}.txt"
    actual = set(entries)
    assert actual, f"the output for {path.name} has no entries"
    if os.environ.get(UPDATE_VARIABLE) == "1":
        path.write_text("".join(f"{entry}\n" for entry in sorted(actual)))
    expected = set(path.read_text().splitlines())
    assert actual == expected, (
        f"{path.name}: removed {sorted(expected - actual)}, added {sorted(actual - expected)}. "
        f"If the format change is intended, run with {UPDATE_VARIABLE}=1."
    )


def assert_keys_match(name, *documents, data_keyed_paths=()):
    """Compare the union of the key paths of `documents` with the expected file `name`."""
    paths = [collect_key_paths(document, data_keyed_paths) for document in documents]
    assert_entries_match(name, set().union(*paths))


def assert_csv_header_matches(name, csv_text):
    """Each column is prefixed with its index, since column order is part of the format."""
    columns = csv_text.splitlines()[0].split(",")
    assert_entries_match(name, [f"{index:02} {column}" for index, column in enumerate(columns)])


def run_command(*arguments, expected_status=0):
    result = run_cli(*arguments)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def run_json_command(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


def parse_response(response, expected_status=200):
    assert response.status_code == expected_status, response.text
    return response.json()


def parse_chunks(response):
    assert response.status_code == 200, response.text
    return [event for event in iter_sse_events(response) if event != "[DONE]"]


@pytest.fixture(scope="module")
def simulated_server():
    with ServerProcess("llama-3.1-8b", "--simulate", "h100-sxm", "--max-context", 512) as server:
        yield server


@pytest.fixture(scope="module")
def tiny_server(tiny):
    with ServerProcess(tiny, *REFERENCE_BACKEND) as server:
        yield server


@pytest.fixture(scope="module")
def short_context_model(tmp_path_factory):
    """Like `tiny`, but with a context of 96 tokens, which shortens the steps that `check` times."""
    return save_checkpoint(tmp_path_factory.mktemp("short_context"), max_position_embeddings=96)


@pytest.fixture
def trace_path(tmp_path):
    """The last request exceeds the context of `simulated_server`."""
    path = tmp_path / "trace.csv"
    path.write_text("timestamp,prompt_tokens,output_tokens\n0,16,16\n0.1,16,16\n0.2,600,16\n")
    return path


def test_check_json(short_context_model):
    model = short_context_model
    report = run_json_command("check", model, *REFERENCE_BACKEND, "--draft", model)
    assert_keys_match("check", report)
    assert report["engine"]["type"] == "Ready"  # a msgspec tag, which defaults to the class name


def test_saved_profile_and_plan_from_it(short_context_model, tmp_path):
    model = short_context_model
    profile_path = tmp_path / "profile.json"
    report = run_json_command("check", model, *REFERENCE_BACKEND, "--save", profile_path)
    assert_keys_match("check_save", report)
    assert_keys_match("profile", json.loads(profile_path.read_text()))
    plan = run_json_command(
        "plan", model, "--profile", profile_path, "--users", 1, *WORKLOAD.split()
    )
    assert_keys_match("plan_profile", plan)


# The context of smollm2-135m is 8,192 tokens, so the longer requests populate `ruled_out`.
# `hardware.attention_flops` is omitted unless the weights are fp8.
PLAN_ARGUMENTS = {
    "ceilings": "llama-3.1-8b --tpot-ms 40 --weights fp8",
    "ceilings_comparison": "llama-3.1-8b,smollm2-135m --gpu h100-sxm,h200 --context 9000",
    "workload": f"llama-3.1-8b {WORKLOAD} --users 1,2",
    "rates": "llama-3.1-8b,smollm2-135m --prompt-tokens 9000 --output-tokens 8 --tp 1 --rates 1 "
    "--ttft-ms 2000 --tpot-ms 100",
    "api_price": f"llama-3.1-8b {WORKLOAD} --tp 1 --rates 1 --api-price 0.15,0.6",
}


@pytest.mark.parametrize("mode", PLAN_ARGUMENTS)
def test_plan_json(mode):
    assert_keys_match(f"plan_{mode}", run_json_command("plan", *PLAN_ARGUMENTS[mode].split()))


def test_plan_json_for_trace(trace_path):
    options = ("--trace", trace_path, "--tp", 1, "--ttft-ms", 500)
    assert_keys_match("plan_trace", run_json_command("plan", "llama-3.1-8b", *options))


def test_inspect_json(tiny):
    row_count_keys = ["matrices[].flops_per_byte"]
    tied_model = run_json_command("inspect", "smollm2-135m")
    assert_keys_match("inspect", tied_model, data_keyed_paths=row_count_keys)
    untied_model = run_json_command("inspect", tiny, "--text", "Hello there")
    assert_keys_match("inspect_text", untied_model, data_keyed_paths=row_count_keys)


def run_sweep(server, output_stem, *options):
    """Return the saved JSON document and the saved CSV text."""
    printed = run_json_command("sweep", "--url", server.url, "--out", output_stem, *options)
    saved = json.loads(output_stem.with_suffix(".json").read_text())
    assert printed == saved
    return saved, output_stem.with_suffix(".csv").read_text()


def test_sweep_files_for_closed_loop(simulated_server, tmp_path):
    options = ("--users", 2, "--seconds", 0.5, "--prompt-tokens", 16, "--output-tokens", 16)
    saved, csv_text = run_sweep(simulated_server, tmp_path / "run", *options, *UNREACHABLE_TARGETS)
    assert_keys_match("sweep_closed_loop", saved)
    assert_csv_header_matches("sweep_closed_loop_csv", csv_text)


def test_sweep_files_for_trace(simulated_server, trace_path, tmp_path):
    missed, _ = run_sweep(
        simulated_server, tmp_path / "missed", "--trace", trace_path, *UNREACHABLE_TARGETS
    )
    no_targets, csv_text = run_sweep(simulated_server, tmp_path / "plain", "--trace", trace_path)
    assert_keys_match("sweep_trace", missed, no_targets)
    assert_csv_header_matches("sweep_trace_csv", csv_text)


def test_batch_results_and_summary(simulated_server, tmp_path):
    bodies = {
        "completion": ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}),
        "chat": ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 2}),
        "rejected": ("/v1/completions", {"prompt": "Hi", "max_tokens": -1}),
        "invalid": ("/v1/unknown", {}),
    }
    input_path = tmp_path / "requests.jsonl"
    output_path = tmp_path / "results.jsonl"
    input_path.write_text(
        "".join(
            json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}) + "\n"
            for custom_id, (url, body) in bodies.items()
        )
    )
    options = ("--out", output_path, "--url", simulated_server.url)
    summary = run_command("batch", input_path, *options, expected_status=3).stdout
    results = [json.loads(line) for line in output_path.read_text().splitlines()]
    assert_keys_match("batch_results", {result["custom_id"]: result for result in results})

    # The summary is text. Only its lines of counts, throughput and cost are pinned.
    summary = re.sub(r"\d+([.,]\d+)*", "N", summary.replace(str(output_path), "OUT"))
    assert_entries_match("batch_summary", re.findall(r"(?m)^.*(?:N succeeded|\$N).*$", summary))


def test_demo_routes():
    # Curve points require a simulation that is on time. The long steps of a 32B model allow that
    # on a busy machine.
    options = ("--simulate", "h100-sxm", "--no-browser", "--max-context", 4096)
    with ServerProcess("qwen3-32b", *options, command="demo") as server:

        def get_live_feed():
            return parse_response(server.get("/live"))

        wait_until(lambda: get_live_feed()["demo"]["steerable"], timeout_seconds=180)
        parse_response(server.post("/demo", {"users": 1}))
        wait_until(lambda: get_live_feed()["curves"][0]["points"], timeout_seconds=180)
        assert_keys_match("live_demo", get_live_feed())
        assert_csv_header_matches("demo_curves_csv", server.get("/demo/curves.csv").text)

        request = {"experiment": "fewer-bits", "levers": {"kv_format": "int8"}}
        assert_keys_match("demo_state", parse_response(server.post("/demo", request)))
        assert_keys_match("demo_state", parse_response(server.post("/demo/clear", {})))


def test_live_feed(tiny_server):
    tiny_server.get_completion(prompt="Hi", max_tokens=2)  # populates `time_to_first_token`
    wait_until(lambda: tiny_server.get("/live").json()["time_to_first_token"])
    assert_keys_match("live", parse_response(tiny_server.get("/live")))


def test_playground_routes(tiny_server):
    request = {"prompt": "Hi", "temperature": 0}
    probabilities = parse_response(tiny_server.post("/playground/odds", request))
    assert_keys_match("playground_odds", probabilities)
    chunks = parse_chunks(tiny_server.post("/playground/generate", request, stream=True))
    assert_keys_match("playground_generate", *chunks)


def test_health_models_and_tokenizer_routes(tiny_server):
    responses = {
        "health": tiny_server.get("/health"),
        "models": tiny_server.get("/v1/models"),
        "model": tiny_server.get("/v1/models/tiny"),
        "tokenize": tiny_server.post("/tokenize", {"prompt": "Hi"}),
        "detokenize": tiny_server.post("/detokenize", {"tokens": [1, 2]}),
    }
    for name, response in responses.items():
        assert_keys_match(name, parse_response(response))


GENERATION_REQUESTS = {
    "completion": {"prompt": "Hi", "logprobs": 2},
    "chat": {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2},
}


@pytest.mark.parametrize("name", GENERATION_REQUESTS)
def test_generation_responses(tiny_server, name):
    request = GENERATION_REQUESTS[name] | {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    token_keys = ["choices[].logprobs.top_logprobs[]"]
    assert_keys_match(name, tiny_server.get_completion(**request), data_keyed_paths=token_keys)
    response = tiny_server.post_completion(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert_keys_match(f"{name}_stream", *parse_chunks(response), data_keyed_paths=token_keys)


def test_error_body(simulated_server):
    response = simulated_server.post_completion(prompt="Hi", max_tokens=-1)
    assert_keys_match("error", parse_response(response, expected_status=400))


def test_metric_names_and_labels(simulated_server):
    """A simulated server exports the metrics of a real one, and two `simulation_` metrics."""
    entries = set()
    for family in text_string_to_metric_families(simulated_server.get("/metrics").text):
        for sample in family.samples:
            labels = [
                name if name == "le" or sample.name == "batchscope_info" else f'{name}="{value}"'
                for name, value in sorted(sample.labels.items())
            ]
            selector = f"{{{','.join(labels)}}}" if labels else ""
            entries.add(f"{sample.name}{selector} {family.type}")
    assert_entries_match("metrics", entries)


def test_command_flags():
    command_list = run_command("--help").stdout.partition("Commands:")[2]
    entries = set()
    for command in re.findall(r"(?m)^  (\S+)", command_list):
        option_list = run_command(command, "--help").stdout.partition("Options:")[2]
        for declaration in re.findall(r"(?m)^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", option_list):
            entries |= {f"{command} {flag}" for flag in re.findall(r"-[\w-]+", declaration)}
    assert_entries_match("command_flags", entries)


def test_toml_setting_keys(tmp_path):
    config_path = tmp_path / "settings.toml"
    unknown_key = "zzzzzz"

    def get_config_error(keys):
        config_path.write_text("".join(f"{key} = []\n" for key in keys))
        return run_command("serve", "--config", config_path, expected_status=1).stderr

    # The error for an unknown key ends with the list of valid keys.
    listed_keys = re.findall(r"\w+", get_config_error([unknown_key]).rpartition(":")[2])
    assert_entries_match("toml_settings", listed_keys)
    # Only the first unknown key in sorted order is reported, so all listed keys are accepted.
    assert unknown_key in get_config_error([*listed_keys, unknown_key])
