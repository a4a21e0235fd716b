"""Times each feature through the interface that users call: `make bench [ARGS="options scale"]`."""

import asyncio
import json
import operator
import random
import selectors
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from huggingface_hub.constants import HF_HOME
from playwright.sync_api import sync_playwright

from batchscope.cli.output import print_table
from batchscope.diagnostics.quality import (
    EVALUATION_TEXTS,
    compute_divergence,
    compute_logprobs,
    tokenize_texts,
)
from batchscope.model.loading.source import find_model
from batchscope.utils.open_files import raise_open_file_limit
from batchscope_client.client import CompletionClient
from batchscope_loadtest.workloads.workload import DEFAULT_SAMPLING_PARAMS
from chats import CHAT_PROMPTS, measure_chat_throughput
from load import (
    BodyFactory,
    RequestBody,
    make_body_factory,
    make_random_token_ids,
    measure_throughput,
    run_request_burst,
)
from support.engines import make_decoder
from support.gguf_quantization import compute_logprobs_by_format
from support.servers import SMOLLM2_MODEL_ID, ServerProcess, run_cli, wait_until

Rows = Iterator[list[object]]
JsonSchema = dict[str, object]

SMOLLM2_WEIGHT_MB = 269
SMOLLM2_KV_MB_PER_TOKEN = 0.02304
INT8_FLAGS = ["--weights", "int8", "--kv-format", "int8"]
INT4_FLAGS = ["--weights", "int4", "--kv-format", "int8"]
REQUEST_OPTIONS: dict[str, RequestBody] = {
    "completion, streamed": {},
    "completion, whole": {"stream": False},
    "chat, streamed": {"chat": True},
    "chat, whole": {"chat": True, "stream": False},
    "greedy": {"temperature": 0},
    "top_k": {"top_k": 40},
    "top_p": {"top_p": 0.9},
    "min_p": {"min_p": 0.05},
    "three penalties": {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2},
    "300 biases": {"logit_bias": dict.fromkeys(range(1000, 1300), -1)},
    "32 stop strings": {"stop": [f"e{index} never" for index in range(32)]},
    "logprobs 1": {"logprobs": 1},
    "logprobs 20": {"logprobs": 20},
    "echo, logprobs 1": {"echo": True, "logprobs": 1},
}


class BenchmarkSection(NamedTuple):
    measure_rows: Callable[[], Rows]
    headers: list[str]


SECTIONS: dict[str, BenchmarkSection] = {}


def register_section(
    name: str, headers: list[str]
) -> Callable[[Callable[[], Rows]], Callable[[], Rows]]:
    """Registers a generator of table rows under `name`, which selects it on the command line."""

    def register(measure_rows: Callable[[], Rows]) -> Callable[[], Rows]:
        SECTIONS[name] = BenchmarkSection(measure_rows, headers)
        return measure_rows

    return register


def time_call(function: Callable[..., object], *args: object, **kwargs: object) -> float:
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def get_server_processes(server: ServerProcess) -> list[psutil.Process]:
    """The HTTP process and the engine process."""
    return [psutil.Process(server.process.pid), server.engine_process]


def get_resident_mb(server: ServerProcess) -> float:
    return sum(process.memory_info().rss for process in get_server_processes(server)) / 1e6


def get_cpu_seconds(process: psutil.Process) -> float:
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


@register_section("options", ["Tokens/s, 32 + 64 tokens", "1 user", "64 users"])
def measure_request_options() -> Rows:
    with ServerProcess(SMOLLM2_MODEL_ID) as server:
        run_request_burst(server.url, 64, make_body_factory(32, 64))  # warm-up
        for name, options in REQUEST_OPTIONS.items():
            make_body = make_body_factory(32, 64, **options)
            yield [name, *(measure_throughput(server.url, count, make_body) for count in (1, 64))]
        throughput = measure_throughput(server.url, 1, make_body_factory(32, 64, n=64))
        yield ["n = 64, one request", None, throughput]


@register_section("scale", ["Users x (prompt + output)", "Tokens/s", "Seconds", "Resident MB"])
def measure_scaling() -> Rows:
    make_repeated_body = make_body_factory(1, 16, prompt=make_random_token_ids(4000))
    echo_options = {"echo": True, "logprobs": 1}
    loads = (
        ("1 x (800 + 64)", 1, make_body_factory(800, 64)),
        ("1 x (8,000 + 64)", 1, make_body_factory(8000, 64)),
        ("1 x (800 + 1), echo with logprobs", 1, make_body_factory(800, 1, **echo_options)),
        ("1 x (8,000 + 1), echo with logprobs", 1, make_body_factory(8000, 1, **echo_options)),
        ("1 x (4,000 + 16), not cached", 1, make_repeated_body),
        ("1 x (4,000 + 16), cached", 1, make_repeated_body),
        ("1 x (1,000 + 16), n = 16", 1, make_body_factory(1000, 16, n=16)),
        ("64 x (32 + 64)", 64, make_body_factory(32, 64)),
        ("256 x (32 + 64)", 256, make_body_factory(32, 64)),
        ("640 x (32 + 64)", 640, make_body_factory(32, 64)),
    )
    with ServerProcess(SMOLLM2_MODEL_ID) as server:
        for name, user_count, make_body in loads:
            result = run_request_burst(server.url, user_count, make_body)
            yield [name, result.tokens_per_second, result.seconds, get_resident_mb(server)]


@register_section("models", ["Tokens/s, 32 + 32 tokens", "1 user", "8 users", "64 users"])
def measure_models() -> Rows:
    avx2_env = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    make_body = make_body_factory(32, 32, top_p=0.9)
    for name, arguments, env in (
        ("SmolLM2-135M", [SMOLLM2_MODEL_ID], {}),
        ("SmolLM2-135M, portable path (AVX2)", [SMOLLM2_MODEL_ID], avx2_env),
        ("SmolLM2-135M, int8, 8-bit KV", [SMOLLM2_MODEL_ID, *INT8_FLAGS], {}),
        ("SmolLM2-135M, int4, 8-bit KV", [SMOLLM2_MODEL_ID, *INT4_FLAGS], {}),
        ("SmolLM2-135M, float32", [SMOLLM2_MODEL_ID, "--dtype", "float32"], {}),
        ("SmolLM2-360M", ["HuggingFaceTB/SmolLM2-360M-Instruct"], {}),
        ("qwen2.5-1.5b shape", ["qwen2.5-1.5b"], {}),
        ("qwen2.5-1.5b shape, int8, 8-bit KV", ["qwen2.5-1.5b", *INT8_FLAGS], {}),
        ("moe-1b shape", ["moe-1b"], {}),
        ("qwen3.5-0.8b shape", ["qwen3.5-0.8b"], {}),
    ):
        with ServerProcess(*arguments, env=env) as server:
            throughputs = [measure_throughput(server.url, count, make_body) for count in (1, 8, 64)]
        yield [name, *throughputs]


@register_section(
    "prefix", ["Tokens/s, 64 x (16 + 64)", "Alone", "Behind 2,048 common tokens", "Share"]
)
def measure_shared_prefix() -> Rows:
    make_unprefixed_body = make_body_factory(16, 64, **DEFAULT_SAMPLING_PARAMS)
    prefix_token_ids = make_random_token_ids(2048)

    def make_prefixed_body() -> RequestBody:
        body = make_unprefixed_body()
        return body | {"prompt": prefix_token_ids + body["prompt"]}

    for name, flags in (("BF16", []), ("int8, 8-bit KV", INT8_FLAGS)):
        unprefixed_runs = []
        prefixed_runs = []
        with ServerProcess(SMOLLM2_MODEL_ID, *flags) as server:
            run_request_burst(server.url, 1, make_prefixed_body)  # fills the prefix cache
            for _ in range(3):
                unprefixed_runs.append(measure_throughput(server.url, 64, make_unprefixed_body))
                prefixed_runs.append(measure_throughput(server.url, 64, make_prefixed_body))
        unprefixed = statistics.median(unprefixed_runs)
        prefixed = statistics.median(prefixed_runs)
        yield [name, unprefixed, prefixed, prefixed / unprefixed]


@register_section("schemas", ["Tokens/s in int8, 64 x (32 + 128)", "Free", "Constrained", "Share"])
def measure_structured_output() -> Rows:
    """No schema can complete within `max_tokens`, so all responses have the same length. int8 makes
    the steps short, which maximizes the masks' relative cost. The machine's speed drifts, so each
    constrained run is compared with the mean of the unconstrained runs before and after it."""
    make_unconstrained_body = make_body_factory(32, 128, **DEFAULT_SAMPLING_PARAMS)

    def make_schema(property_name: str, **string_keywords: int) -> JsonSchema:
        properties = {
            property_name: {"type": "string", **string_keywords},
            "age": {"type": "integer"},
            "kind": {"enum": ["person", "company"]},
        }
        item_schema = {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }
        return {"type": "array", "items": item_schema, "minItems": 99}

    def make_constrained_body(get_schema: Callable[[], JsonSchema]) -> RequestBody:
        response_format = {"type": "json_schema", "json_schema": {"schema": get_schema()}}
        return make_unconstrained_body() | {"response_format": response_format}

    def measure_full_burst(url: str, make_body: BodyFactory) -> float:
        result = run_request_burst(url, 64, make_body)
        assert round(result.tokens_per_second * result.seconds) == 64 * 128
        return result.tokens_per_second

    with ServerProcess(SMOLLM2_MODEL_ID, *INT8_FLAGS) as server:
        for name, get_schema in (
            ("one schema", lambda: make_schema("name")),
            ("strings with maxLength", lambda: make_schema("name", maxLength=40)),
            ("a new schema for each user", lambda: make_schema(f"name{random.getrandbits(32)}")),
        ):
            make_body = partial(make_constrained_body, get_schema)
            run_request_burst(server.url, 64, make_body)  # warm-up
            unconstrained_runs = [measure_full_burst(server.url, make_unconstrained_body)]
            constrained_runs = []
            ratios = []
            for _ in range(5):
                constrained_runs.append(measure_full_burst(server.url, make_body))
                unconstrained_runs.append(measure_full_burst(server.url, make_unconstrained_body))
                ratios.append(constrained_runs[-1] / statistics.mean(unconstrained_runs[-2:]))
            yield [name, *map(statistics.median, (unconstrained_runs, constrained_runs, ratios))]


@register_section(
    "batch", ["Tokens/s, 32 + 32 tokens", "Sent directly", "`batch`, its start included", "Share"]
)
def measure_batch_command() -> Rows:
    make_body = make_body_factory(32, 32, stream=False, stream_options=None)
    with ServerProcess(SMOLLM2_MODEL_ID) as server, tempfile.TemporaryDirectory() as directory:
        run_request_burst(server.url, 64, make_body)  # warm-up
        for request_count in (8, 320):
            input_path = Path(directory, f"{request_count}.jsonl")
            output_path = Path(directory, f"{request_count}.out.jsonl")
            route = {"method": "POST", "url": "/v1/completions"}
            lines = [
                json.dumps(route | {"custom_id": str(index), "body": make_body()})
                for index in range(request_count)
            ]
            input_path.write_text("\n".join(lines))
            direct_throughput = measure_throughput(server.url, request_count, make_body)
            seconds = time_call(
                run_cli, "batch", input_path, "--out", output_path, "--url", server.url, check=True
            )
            batch_throughput = 32 * request_count / seconds
            ratio = batch_throughput / direct_throughput
            yield [f"{request_count} requests", direct_throughput, batch_throughput, ratio]


QUALITY_COLUMNS = ["Q8_0", "int8", "Q4_0", "int4", "BF16", "8-bit KV"]


@register_section("quality", ["Mean KL from float32", "Text", *QUALITY_COLUMNS])
def measure_quantization_quality() -> Rows:
    for model_size in ("135M", "360M", "1.7B"):
        model_id = f"HuggingFaceTB/SmolLM2-{model_size}-Instruct"
        source = find_model(model_id)
        tokenized_texts = tokenize_texts(source, max_context_tokens=512)
        logprobs_by_format = compute_logprobs_by_format(model_id, tokenized_texts)
        for column, weight_format, kv_format in (
            ("int8", "int8", "auto"),
            ("int4", "int4", "auto"),
            ("BF16", "auto", "auto"),
            ("8-bit KV", "auto", "int8"),
        ):
            formats = source.model_config.resolve_formats(
                "cpu", "bfloat16", weight_format, kv_format
            )
            decoder = make_decoder(model_id, "cpu", torch.bfloat16, formats=formats)
            logprobs_by_format[column] = [
                compute_logprobs(decoder, token_ids) for token_ids in tokenized_texts
            ]
        for index, text_name in enumerate(EVALUATION_TEXTS):
            reference_logprobs = logprobs_by_format["float32"][index]
            divergences = [
                compute_divergence(reference_logprobs, logprobs_by_format[column][index])
                for column in QUALITY_COLUMNS
            ]
            yield [model_size, text_name, *(f"{divergence.kl:.4f}" for divergence in divergences)]


@register_section(
    "drafts", ["SmolLM2-1.7B in int8, tokens/s", "Users", "No draft", "lookup", "135M"]
)
def measure_speculative_decoding() -> Rows:
    """Each load runs on the three servers in turn, so that machine drift affects them equally."""
    model_id = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    common_flags = ["--weights", "int8", "--kv-cache-tokens", 16384]
    mixed_prompts = [prompt for prompts in zip(*CHAT_PROMPTS.values()) for prompt in prompts]
    loads = [(name, 1, prompts) for name, prompts in CHAT_PROMPTS.items()]
    loads += [("all three", user_count, mixed_prompts) for user_count in (2, 4, 8, 16, 64)]
    with ExitStack() as stack:
        urls = [
            stack.enter_context(ServerProcess(model_id, *common_flags, *draft_flags)).url
            for draft_flags in ([], ["--draft", "lookup"], ["--draft", SMOLLM2_MODEL_ID])
        ]
        for url in urls:
            run_request_burst(url, 64, make_body_factory(100, 2))  # touches the KV cache's pages
        for name, user_count, prompts in loads:
            throughputs = [measure_chat_throughput(url, user_count, prompts) for url in urls]
            yield [name, user_count, *throughputs]


@register_section("commands", ["Seconds", "Time"])
def measure_commands() -> Rows:
    for arguments in (["--help"], ["plan", "llama-3.1-8b"]):
        yield [" ".join(arguments), min(time_call(run_cli, *arguments) for _ in range(3))]
    with tempfile.TemporaryDirectory() as directory:
        env = {"XDG_CACHE_HOME": directory, "HF_HOME": HF_HOME}
        for name in ("first start", "warm start"):
            start_time = time.perf_counter()
            with ServerProcess(SMOLLM2_MODEL_ID, env=env) as server:
                server.get("/health")
                yield [name, time.perf_counter() - start_time]
        with ServerProcess(SMOLLM2_MODEL_ID) as server:
            durations = [time_call(server.get, "/metrics") for _ in range(50)]
            yield ["/metrics", statistics.median(durations)]
            seconds = time_call(run_cli, "sweep", "--url", server.url, cwd=directory, check=True)
            yield ["sweep", seconds]


@register_section("overhead", ["At 64 x (128 + 128)", "Found"])
def measure_overhead() -> Rows:
    make_body = make_body_factory(128, 128, top_k=40, top_p=0.95)
    with ServerProcess(SMOLLM2_MODEL_ID) as server:
        run_request_burst(server.url, 64, make_body)
        model_mb = SMOLLM2_WEIGHT_MB + 64 * 256 * SMOLLM2_KV_MB_PER_TOKEN
        yield ["MB resident beyond weights and KV", get_resident_mb(server) - model_mb]

        http_process = psutil.Process(server.process.pid)
        initial_host_seconds = server.get_metric("host_seconds_total")
        initial_cpu_seconds = get_cpu_seconds(http_process)
        seconds = run_request_burst(server.url, 64, make_body).seconds
        host_seconds = server.get_metric("host_seconds_total") - initial_host_seconds
        cpu_seconds = get_cpu_seconds(http_process) - initial_cpu_seconds
        yield ["% of the time between steps", 100 * host_seconds / seconds]
        yield ["% of one core for HTTP", 100 * cpu_seconds / seconds]

        slowdown = measure_live_page_slowdown(server.url)
        yield ["% of tokens/s lost to a page open on the same cores", 100 * slowdown]


def measure_live_page_slowdown(url: str) -> float:
    """Returns the fraction of throughput that is lost while a browser shows the live page."""
    make_body = make_body_factory(128, 128)
    with sync_playwright() as playwright, ThreadPoolExecutor(max_workers=1) as executor:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 900})

        def measure_with_page(page_url: str) -> float:
            page.goto(page_url)
            time.sleep(1)
            # Playwright's event loop occupies this thread.
            return executor.submit(measure_throughput, url, 64, make_body).result()

        ratios = []
        for _ in range(7):
            baseline_throughput = measure_with_page("about:blank")
            ratios.append(measure_with_page(url) / baseline_throughput)
    return 1 - statistics.median(ratios)


@register_section("stall", ["Among 16 streams", "Usual gap ms", "Worst gap ms", "Ratio"])
def measure_decode_stalls() -> Rows:
    """The inter-token latency of running streams, before and during a new request's prefill."""

    async def run_trial(url: str, new_body: RequestBody) -> list[float]:
        make_body = make_body_factory(64, 450)
        async with CompletionClient(url) as client:
            tasks = [asyncio.create_task(client.stream_completion(make_body())) for _ in range(16)]
            await asyncio.sleep(4)
            new_stream = await client.stream_completion(new_body)
            streams = await asyncio.gather(*tasks)
        prefill_end_time = new_stream.chunk_times[0] + 0.1
        latencies_before = []
        latencies_during = []
        for stream in streams:
            for chunk_time, latency in zip(stream.chunk_times[1:], stream.inter_chunk_latencies):
                if chunk_time < new_stream.arrival_time:
                    latencies_before.append(latency)
                elif chunk_time < prefill_end_time:
                    latencies_during.append(latency)
        median_latency = statistics.median(latencies_before)
        max_latency = max(latencies_during)
        return [1e3 * median_latency, 1e3 * max_latency, max_latency / median_latency]

    make_json_body = make_body_factory(4, 1, response_format={"type": "json_object"})
    with ServerProcess(SMOLLM2_MODEL_ID) as server:
        for name, make_new_body in (
            ("a short prompt", make_body_factory(4, 1)),
            ("that with the server's first schema", make_json_body),
            *[("a 4,000-token prompt", make_body_factory(4000, 1))] * 3,
        ):
            yield [name, *asyncio.run(run_trial(server.url, make_new_body()))]


@register_section(
    "fairness", ["A newcomer, 0.5 s after one request of", "Its first token, s", "The large one, s"]
)
def measure_fairness() -> Rows:
    with ServerProcess(SMOLLM2_MODEL_ID) as server, ThreadPoolExecutor(max_workers=1) as executor:
        for name, prompt_count, prompt_tokens, output_tokens in (
            ("1 x (8,000 + 1)", 1, 8000, 1),
            ("256 x (100 + 1)", 256, 100, 1),
            ("256 x (4 + 64), which takes every slot", 256, 4, 64),
        ):
            large_request = executor.submit(
                time_call,
                server.get_completion,
                prompt=[make_random_token_ids(prompt_tokens) for _ in range(prompt_count)],
                max_tokens=output_tokens,
                ignore_eos=True,
            )
            time.sleep(0.5)
            ttft_seconds = time_call(
                server.get_completion, prompt=make_random_token_ids(16), max_tokens=1
            )
            yield [name, ttft_seconds, large_request.result()]


@register_section(
    "prediction", ["Median error of predicted steps, %", "1 user", "8 users", "64 users"]
)
def measure_prediction_error() -> Rows:
    with ServerProcess(SMOLLM2_MODEL_ID) as server:
        for context_tokens in (64, 512, 2048):
            error_percentages = []
            for user_count, output_tokens in ((1, 500), (8, 500), (64, 200)):
                make_body = make_body_factory(context_tokens, output_tokens)
                run_request_burst(server.url, user_count, make_body)
                error_percentages.append(100 * server.get_metric("prediction_error_ratio"))
            yield [f"context {context_tokens:,}", *error_percentages]


class SimulationCounters(NamedTuple):
    output_tokens: float
    simulated_step_seconds: float
    busy_seconds: float
    late_seconds: float
    cpu_seconds: float  # of the HTTP and engine processes
    wall_seconds: float


def read_simulation_counters(server: ServerProcess) -> SimulationCounters:
    return SimulationCounters(
        cpu_seconds=sum(map(get_cpu_seconds, get_server_processes(server))),
        output_tokens=server.get_metric("generation_tokens_total"),
        simulated_step_seconds=server.get_metric("step_seconds_sum"),
        busy_seconds=server.get_metric("limit_seconds_total"),
        late_seconds=server.get_metric("simulation_late_seconds_total"),
        wall_seconds=time.perf_counter(),
    )


@register_section(
    "simulation",
    [
        "Simulated H100",
        "Start, s",
        "Tokens/s",
        "Running",
        "Steps late, %",
        "Late s",
        "CPU us/token",
    ],
)
def measure_simulation() -> Rows:
    """The load comes from the demo's load generator, through HTTP."""
    for arguments in (["llama-3.1-8b"], ["llama-3.1-8b", "--draft", "llama-3.2-1b"]):
        start_time = time.perf_counter()
        with ServerProcess(
            *arguments, "--simulate", "h100-sxm", "--no-browser", command="demo"
        ) as demo:
            wait_until(lambda: demo.get("/health").ok)
            yield [" ".join(arguments), time.perf_counter() - start_time, *[None] * 5]
            demo.wait_for_log("The live page is at")
            for user_count in (1, 64, 256):
                demo.post("/demo", {"users": user_count})
                time.sleep(3)
                initial_counters = read_simulation_counters(demo)
                time.sleep(10)
                final_counters = read_simulation_counters(demo)
                delta = SimulationCounters(*map(operator.sub, final_counters, initial_counters))
                yield [
                    user_count,
                    None,
                    delta.output_tokens / delta.wall_seconds,
                    round(demo.get_metric("num_requests_running")),
                    100 * (delta.busy_seconds / delta.simulated_step_seconds - 1),
                    delta.late_seconds,
                    1e6 * delta.cpu_seconds / delta.output_tokens,
                ]


@register_section(
    "streaming", ["256 clients, fake runner", "Tokens/s", "HTTP process, % of a core"]
)
def measure_streaming() -> Rows:
    env = {"PYTHONPATH": str(Path(__file__).with_name("fake_runner"))}
    make_body = make_body_factory(4, 1500)
    with ServerProcess(SMOLLM2_MODEL_ID, env=env) as server:
        http_process = psutil.Process(server.process.pid)
        selector = selectors.DefaultSelector()
        for _ in range(256):
            selector.register(server.open_socket(**make_body()), selectors.EVENT_READ)
        event_count = 0  # one server-sent event for each token
        start_time = time.perf_counter()
        initial_cpu_seconds = get_cpu_seconds(http_process)
        while (seconds := time.perf_counter() - start_time) < 10:
            for key, _ in selector.select(timeout=1):
                event_count += key.fileobj.recv(1 << 16).count(b"\n\n")
        cpu_seconds = get_cpu_seconds(http_process) - initial_cpu_seconds
        yield ["received", event_count / seconds, 100 * cpu_seconds / seconds]


def main(section_names: list[str]) -> None:
    raise_open_file_limit()
    random.seed(0)
    if unknown_names := set(section_names) - SECTIONS.keys():
        sys.exit(f"Unknown: {', '.join(unknown_names)}. Sections: {', '.join(SECTIONS)}.")
    for name in section_names or SECTIONS:
        section = SECTIONS[name]
        print_table(section.headers, list(section.measure_rows()))


if __name__ == "__main__":
    main(sys.argv[1:])
