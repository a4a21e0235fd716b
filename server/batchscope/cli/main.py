"""The `batchscope` command. To start quickly, each subcommand imports only what it needs.

A subcommand's docstring is its `--help` text, and its parameter names are its flag names.
"""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from batchscope.cli.options import (
    DEFAULT_SERVER_URL,
    ApiKeyOption,
    GbpsOption,
    JsonOption,
    ServedModelOption,
    TflopsOption,
    UrlOption,
    UsdPerHourOption,
    create_positive_option,
    expand_dataclass_options,
    expand_settings_options,
    parse_number_list,
)
from batchscope.cli.plan_options import PlanOptions
from batchscope.cli.sweep_options import SweepOptions
from batchscope.settings import KvFormat, Settings, WeightFormat
from batchscope.utils.errors import SetupError
from batchscope_client import ClientError

app = typer.Typer(
    help="A small, fast LLM server that shows the economics of batching. Start with `demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

ModelArgument = Annotated[
    str, Argument(help="A built-in model, Hugging Face id, directory or config.json.")
]
GpuOption = Annotated[
    str, Option(help="A listed GPU: h100-sxm, h200, b200, a100-80gb, l40s, l4, ...")
]
MaxTokensOption = Annotated[int, create_positive_option("Maximum output tokens in a response.")]
TemperatureOption = Annotated[float, Option(help="0 is greedy decoding.")]


@app.command("demo")
@expand_settings_options()
def start_demo(
    settings: Settings,
    no_browser: Annotated[bool, Option("--no-browser", help="Do not open the page.")] = False,
) -> None:
    """Serve, compare 1 user against 64, and open the live page.

    The page gains a load generator, scenarios and setting overrides. The options are those of
    `serve`.
    """
    from batchscope.cli.commands.demo import run_demo

    run_demo(settings, open_browser=not no_browser)


@app.command("serve")
@expand_settings_options()
def serve_model(settings: Settings) -> None:
    """Serve a model through the OpenAI API.

    Each option is also an environment variable (BATCHSCOPE_MAX_BATCH_SIZE) and a TOML key
    (max_batch_size).
    """
    from batchscope.cli.commands.serve import run_server

    run_server(settings)


@app.command("plan")
@expand_dataclass_options(PlanOptions)
def plan_deployment(options: PlanOptions) -> None:
    """Estimate speed, memory fit and cost, without a GPU or weights.

    Without a workload, `plan` gives ceilings. With `sweep`'s workload options it also gives the
    expected speed, and with a rate, a trace or a target, the GPUs needed. MODEL, --gpu, --weights
    and --tp take comma-separated lists.
    """
    from batchscope.cli.commands.plan import run_plan

    run_plan(options)


@app.command("inspect")
def inspect_model(
    model: ModelArgument,
    gpu: GpuOption = "h100-sxm",
    rows: Annotated[str, Option(help="Rows in a step, a column for each.")] = "1,8,64,512,4096",
    text: Annotated[
        str | None, Option(help="Measure the SwiGLU nonlinearity on this text.")
    ] = None,
    tflops: TflopsOption = None,
    gbps: GbpsOption = None,
    weights: Annotated[
        WeightFormat, Option(case_sensitive=False, help="As for `serve`: the weights' format.")
    ] = "auto",
    kv_format: Annotated[
        KvFormat, Option(case_sensitive=False, help="As for `serve`: the KV cache's format.")
    ] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Show a model's weights, and each matrix's FLOPs per byte."""
    from batchscope.cli.commands.inspect import run_inspect
    from batchscope.cost_model.hardware import find_gpu

    run_inspect(
        model_name=model,
        gpu=find_gpu(gpu).with_overrides(tflops, gbps, memory_gb=None),
        row_counts=parse_number_list(rows, "--rows", int),
        text=text,
        weight_format=weights,
        kv_format=kv_format,
        as_json=as_json,
    )


@app.command("sweep")
@expand_dataclass_options(SweepOptions)
def sweep_server(options: SweepOptions) -> None:
    """Measure a server at several loads, or replay a trace of real traffic against it.

    With a latency target, find the maximum users that meet the target, or the intervals of the
    trace that missed it.
    """
    from batchscope.cli.commands.sweep import run_sweep

    run_sweep(options)


@app.command("report")
def compare_sweeps(
    runs: Annotated[list[Path], Argument(help="JSON files saved by `sweep`.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
) -> None:
    """Compare saved sweeps in one self-contained HTML page."""
    from batchscope_loadtest.report.sweep_report import write_report
    from batchscope_loadtest.sweep.results import load_sweep_run
    from batchscope_loadtest.utils.output_files import validate_report_path

    sweep_runs = [load_sweep_run(path) for path in runs]
    validate_report_path(out, runs)
    write_report(sweep_runs, out, runs)
    print(f"Wrote {out}")


@app.command("batch")
def process_batch_file(
    input_path: Annotated[
        Path, Argument(metavar="IN", help="An OpenAI batch file: one request on each line.")
    ],
    out: Annotated[Path, Option(help="The result file. An existing one is resumed.")],
    url: UrlOption = DEFAULT_SERVER_URL,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            max=10_000,
            metavar="N",
            help="Requests at a time. Default: what fills a Batchscope server's batch, or 64.",
        ),
    ] = None,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Remove the failed results, and run those lines again.")
    ] = False,
    wait_seconds: Annotated[
        float, create_positive_option("How long to retry an unreachable or busy server.")
    ] = 300,
    usd_per_hour: UsdPerHourOption = None,
    model: Annotated[
        str | None, Option(help="Default: each line's own, or the first that the server lists.")
    ] = None,
    api_key: ApiKeyOption = None,
) -> None:
    """Run a file of requests against a server, and write OpenAI's result lines.

    The same command resumes after an interruption. The exit status is 0 if every line succeeded,
    and 3 if all have a result but some failed.
    """
    from batchscope.cli.commands.batch import run_batch
    from batchscope_client.client import CompletionClient
    from batchscope_loadtest.batch.runner import BatchJob

    job = BatchJob(
        client=CompletionClient(url, api_key, model),
        concurrency=concurrency,
        retry_timeout_seconds=wait_seconds,
        usd_per_hour=usd_per_hour,
    )
    exit_status = run_batch(job, input_path, output_path=out, retry_failed=retry_failed)
    raise typer.Exit(exit_status)


@app.command("chat")
def start_chat(
    message: Annotated[str | None, Argument(help="One message. Default: a conversation.")] = None,
    url: UrlOption = DEFAULT_SERVER_URL,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: MaxTokensOption = 512,
    temperature: TemperatureOption = 0.7,
    model: ServedModelOption = None,
    api_key: ApiKeyOption = None,
) -> None:
    """Chat with a running server."""
    from batchscope_client.client import CompletionClient
    from batchscope_client.terminal import run_chat

    run_chat(
        CompletionClient(url, api_key, model),
        system,
        message,
        max_tokens=max_tokens,
        temperature=temperature,
    )


@app.command("complete")
def complete_prompt(
    prompt: Annotated[str, Argument(help="Text to continue.")],
    url: UrlOption = DEFAULT_SERVER_URL,
    max_tokens: MaxTokensOption = 128,
    temperature: TemperatureOption = 0.7,
    model: ServedModelOption = None,
    api_key: ApiKeyOption = None,
) -> None:
    """Stream a completion from a running server."""
    from batchscope_client.client import CompletionClient
    from batchscope_client.terminal import run_completion

    run_completion(
        CompletionClient(url, api_key, model),
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
    )


@app.command("check")
@expand_settings_options(
    "model", "revision", "device", "backend", "dtype", "weights", "kv_format", "draft", "threads"
)
def check_backend(
    settings: Settings,
    no_compare: Annotated[
        bool, Option("--no-compare", help="Leave out the table that compares number formats.")
    ] = False,
    save: Annotated[
        Path | None,
        Option(help="Write this machine's profile, for `plan --profile`, instead of comparing."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Verify and time this machine's kernels. The default model needs no network."""
    from batchscope.cli.commands.check import run_check

    has_passed = run_check(
        settings, should_compare_formats=not no_compare, as_json=as_json, profile_path=save
    )
    if not has_passed:
        raise typer.Exit(1)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a user's text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (SetupError, ClientError) as error:
        single_line_message = " ".join(str(error).split())
        sys.exit(f"batchscope: {single_line_message}")
