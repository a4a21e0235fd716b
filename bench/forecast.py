"""Compares `plan --profile` with `sweep`, on loads that the profile was not fitted to.

    python bench/forecast.py [MODEL] [--seconds N] [--profile FILE] [flags of both check and serve]

The script saves a profile, starts a server with the same flags, and measures each load. Keep the
machine otherwise idle.
"""

import argparse
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

BATCHSCOPE_COMMAND = [sys.executable, "-m", "batchscope"]
SATURATING_USER_COUNT = 64
OPEN_LOOP_DURATION_MULTIPLIER = 3  # random arrivals need a longer run to average out


class BenchmarkLoad(NamedTuple):
    """A closed loop of `user_count` users or, if that is None, an open loop at `utilization`."""

    prompt_lengths: str
    output_lengths: str
    prefix_fraction: float = 0
    user_count: int | None = None
    utilization: float = 0  # the fraction of the request rate that the server can sustain

    @property
    def workload_flags(self) -> list[object]:
        return [
            *("--prompt-tokens", self.prompt_lengths),
            *("--output-tokens", self.output_lengths),
            *("--prefix-share", self.prefix_fraction),
        ]


LOADS = (
    BenchmarkLoad("200", "100", user_count=1),
    BenchmarkLoad("400", "120", user_count=6),
    BenchmarkLoad("50-600", "50-200", user_count=12),
    BenchmarkLoad("700", "100", prefix_fraction=0.8, user_count=24),
    BenchmarkLoad("100", "150", user_count=40),
    BenchmarkLoad("100-300", "40-80", utilization=0.5),
)


def run_json_command(*arguments: object) -> dict[str, Any]:
    """Run `batchscope` with `arguments` and `--json`. Exit with its output if it fails."""
    command = [*BATCHSCOPE_COMMAND, *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr or result.stdout)
    return json.loads(result.stdout)


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until_serving(server: subprocess.Popen, url: str) -> None:
    while server.poll() is None:
        try:
            urllib.request.urlopen(f"{url}/v1/models", timeout=5).close()
            return
        except OSError:
            time.sleep(0.5)
    sys.exit("The server did not start.")


def predict_performance(model: str, profile_path: Path, *flags: object) -> dict[str, Any]:
    [row] = run_json_command("plan", model, "--profile", profile_path, *flags)["rows"]
    return row["expected"]


def compute_request_rate(model: str, profile_path: Path, load: BenchmarkLoad) -> float:
    """Return `load.utilization` times the predicted request rate of a saturated server."""
    saturated = predict_performance(
        model, profile_path, "--users", SATURATING_USER_COUNT, *load.workload_flags
    )
    mean_output_tokens = statistics.fmean(map(int, re.findall(r"\d+", load.output_lengths)))
    return load.utilization * saturated["tokens_per_s"] / mean_output_tokens


def compare_loads(
    model: str, profile_path: Path, url: str, window_seconds: float, output_directory: Path
) -> None:
    """Print a Markdown table of the predicted and measured metrics of each of LOADS."""
    print("| Load | Tokens/s: plan, sweep | TPOT ms | TTFT p90 ms |\n|---|---|---|---|")
    errors_by_load = []
    for load in LOADS:
        if load.user_count is None:
            flag_name = "rates"
            flag_value = f"{compute_request_rate(model, profile_path, load):.2g}"
            duration_seconds = window_seconds * OPEN_LOOP_DURATION_MULTIPLIER
        else:
            flag_name = "users"
            flag_value = str(load.user_count)
            duration_seconds = window_seconds
        load_flags = [f"--{flag_name}", flag_value, *load.workload_flags]
        prediction = predict_performance(model, profile_path, *load_flags)
        sweep_flags = [
            "--url",
            url,
            "--seconds",
            duration_seconds,
            "--out",
            output_directory / "run",
        ]
        [row] = run_json_command("sweep", *load_flags, *sweep_flags)["rows"]
        comparisons = (
            (prediction["tokens_per_s"], row["tokens_per_s"]),
            (prediction["tpot_ms"], row["tpot_ms"]["p50"]),
            (prediction["ttft_p90_ms"], row["ttft_ms"]["p90"] or row["ttft_ms"]["p50"]),
        )
        errors_by_load.append(
            [abs(predicted / measured - 1) for predicted, measured in comparisons]
        )

        label = f"{flag_value} {flag_name}, {load.prompt_lengths} + {load.output_lengths}"
        if load.prefix_fraction:
            label += f", {load.prefix_fraction:.0%} shared"
        cells = (
            f"{predicted:,.1f}, {measured:,.1f} ({predicted / measured - 1:+.0%})"
            for predicted, measured in comparisons
        )
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
    for label, aggregate in (("Median", statistics.median), ("Largest", max)):
        cells = (f"{aggregate(metric_errors):.0%}" for metric_errors in zip(*errors_by_load))
        print(f"| {label} error | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=20, help="measured time for each load")
    parser.add_argument("--profile", type=Path, help="an existing profile to use")
    options, engine_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory_name:
        output_directory = Path(directory_name)
        profile_path = options.profile
        if not profile_path:
            profile_path = output_directory / "profile.json"
            run_json_command("check", options.model, "--save", profile_path, *engine_flags)
        port = find_free_port()
        url = f"http://127.0.0.1:{port}"
        command = [*BATCHSCOPE_COMMAND, "serve", options.model, "--port", str(port), *engine_flags]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        try:
            wait_until_serving(server, url)
            compare_loads(options.model, profile_path, url, options.seconds, output_directory)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
