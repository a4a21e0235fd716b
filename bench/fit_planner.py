"""Fits the planner's constants to published serving runs, and reports the held-out error.

    python bench/fit_planner.py RUNS.csv [--write]

The file has closed-loop runs, in the columns model, gpu, tp, precision, engine, prompt_tokens,
output_tokens, users, ttft_ms and tpot_ms. The fit uses the closed form, for speed. Every printed
error is that of the simulation, as `batchscope plan` runs it.
"""

import argparse
import csv
import dataclasses
import functools
import math
import statistics
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from batchscope.cost_model import step_time
from batchscope.cost_model.fitting import fit_constants
from batchscope.cost_model.hardware import find_gpu
from batchscope.cost_model.step_time import AnalyticalStepTimeModel, StepTimeConstants
from batchscope.model.loading.source import find_model_config
from batchscope.planner.deployment_options import DeploymentOption
from batchscope.planner.load_simulation import ClosedLoopLoad, SyntheticWorkload
from batchscope.planner.replica import ReplicaConfig
from batchscope.planner.steady_state import compute_steady_state
from batchscope_loadtest.sweep.targets import LatencyTargets
from batchscope_loadtest.workloads.workload import LengthRange

# Round values of what such kernels typically achieve.
PRIOR_CONSTANTS = StepTimeConstants(
    bandwidth=0.85,
    flops=0.7,
    overlap=3,
    kv_bandwidth=0.85,
    attention_flops=0.6,
    layer_seconds=40e-6,
    residual_passes=8,
    output_token_seconds=10e-6,
    all_reduce_seconds=4e-6,
    link=0.7,
    expert_bandwidth=0.85,
    expert_flops=0.6,
    routing_seconds=20e-6,
)
# The constants to fit, each with the prior standard deviation of its logarithm.
DENSE_PRIOR_STDDEVS = {
    "bandwidth": 0.1,
    "flops": 0.2,
    "overlap": 0.4,
    "kv_bandwidth": 0.15,
    "attention_flops": 0.25,
    "layer_seconds": 0.7,
    "residual_passes": 0.5,
    "output_token_seconds": 1,
    "all_reduce_seconds": 0.7,
    "link": 0.25,
}
MOE_PRIOR_STDDEVS = {"expert_bandwidth": 0.15, "expert_flops": 0.4, "routing_seconds": 0.7}
# The published runs start all users at once. With more users, TTFT is mostly that initial queue.
MAX_USERS_FOR_TTFT = 8
NOISE_STDDEV = 0.1  # the typical relative difference between two engines on the same run

get_model_config = functools.cache(find_model_config)


class ReplicaKey(NamedTuple):
    """The columns of a run that determine its replica."""

    model: str
    gpu: str
    tp_size: int
    precision: str


class PublishedRun(NamedTuple):
    """One row of the CSV file. The field names are its column names."""

    model: str
    gpu: str
    tp: int
    precision: str
    engine: str
    prompt_tokens: int
    output_tokens: int
    users: int
    ttft_ms: float
    tpot_ms: float

    @property
    def replica_key(self) -> ReplicaKey:
        return ReplicaKey(self.model, self.gpu, self.tp, self.precision)

    @property
    def is_moe(self) -> bool:
        return get_model_config(self.model).moe_config is not None

    @property
    def load(self) -> ClosedLoopLoad:
        workload = SyntheticWorkload(
            prompt_lengths=LengthRange(self.prompt_tokens, self.prompt_tokens),
            output_lengths=LengthRange(self.output_tokens, self.output_tokens),
        )
        return ClosedLoopLoad(workload, self.users)

    @property
    def tokens_per_s(self) -> float:
        request_ms = self.ttft_ms + self.tpot_ms * (self.output_tokens - 1)
        return 1e3 * self.users * self.output_tokens / request_ms


class ErrorRatios(NamedTuple):
    """One run's measured values over the predicted ones. The field names are fitted.toml's keys."""

    tpot: float
    ttft: float  # NaN for a run with more than MAX_USERS_FOR_TTFT users
    tokens_per_s: float


@functools.cache
def create_default_replica(key: ReplicaKey) -> ReplicaConfig:
    """Return the replica that `plan` uses, with the current constants."""
    deployment = DeploymentOption(
        model_name=key.model,
        model_config=get_model_config(key.model),
        hardware_source=find_gpu(key.gpu),
        weight_format=key.precision,
        kv_format="auto",
        dtype="auto",
        usd_per_gpu_hour=0,
        is_price_assumed=True,
    )
    return deployment.create_replica(key.tp_size, sequence_tokens=1024)


@functools.lru_cache(maxsize=64)
def create_replica(key: ReplicaKey, constants: StepTimeConstants) -> ReplicaConfig:
    default_replica = create_default_replica(key)
    default_model = default_replica.step_time
    step_time_model = AnalyticalStepTimeModel(
        cost_counter=default_model.cost_counter,
        hardware=default_model.hardware,
        constants=constants,
        tp_size=default_model.tp_size,
        link_bandwidth=default_model.link_bandwidth,
    )
    return dataclasses.replace(default_replica, step_time=step_time_model)


def fit_all_constants(runs: list[PublishedRun]) -> StepTimeConstants:
    """Fit to the dense runs first, and then fit only the MoE constants to the MoE runs."""
    constants = PRIOR_CONSTANTS
    if dense_runs := [run for run in runs if not run.is_moe]:
        constants = fit_to_tpot(dense_runs, constants, DENSE_PRIOR_STDDEVS)
    if moe_runs := [run for run in runs if run.is_moe]:
        constants = fit_to_tpot(moe_runs, constants, MOE_PRIOR_STDDEVS)
    return constants


def fit_to_tpot(
    runs: list[PublishedRun], prior: StepTimeConstants, prior_stddevs: dict[str, float]
) -> StepTimeConstants:
    """Fit the constants named in `prior_stddevs` so that the closed form predicts each TPOT."""
    mean_lengths_by_run = [run.load.mean_lengths for run in runs]

    def compute_residuals(constants: StepTimeConstants) -> list[float]:
        residuals = []
        for run, mean_lengths in zip(runs, mean_lengths_by_run):
            replica = create_replica(run.replica_key, constants)
            state = compute_steady_state(replica, mean_lengths, run.users)
            residuals.append(math.log(1e3 * state.tpot_seconds / run.tpot_ms))
        return residuals

    # The runs of one engine on one model and GPU have correlated errors, so they are downweighted.
    group_keys = [(run.model, run.gpu, run.engine) for run in runs]
    group_sizes = Counter(group_keys)
    sample_weights = [group_sizes[key] ** -0.5 for key in group_keys]
    return fit_constants(compute_residuals, prior, prior_stddevs, NOISE_STDDEV, sample_weights)


def compute_error_ratios(run: PublishedRun, constants: StepTimeConstants) -> ErrorRatios:
    replica = create_replica(run.replica_key, constants)
    row = run.load.simulate(replica, replica_count=1, targets=LatencyTargets()).row
    assert row.tpot_ms.p50 and row.ttft_ms.p50
    return ErrorRatios(
        tpot=run.tpot_ms / row.tpot_ms.p50,
        ttft=run.ttft_ms / row.ttft_ms.p50 if run.users <= MAX_USERS_FOR_TTFT else math.nan,
        tokens_per_s=run.tokens_per_s / row.tokens_per_s,
    )


def print_error_row(label: str, error_ratios: list[ErrorRatios]) -> None:
    """Print one Markdown row: the median relative errors, and the TPOT's bias and p90 error."""
    relative_errors = np.abs(1 / np.array(error_ratios) - 1)
    tpot_error, ttft_error, throughput_error = np.nanmedian(relative_errors, axis=0)
    tpot_bias = statistics.median(1 / ratios.tpot for ratios in error_ratios) - 1
    tpot_p90_error = np.percentile(relative_errors[:, 0], 90)
    print(
        f"| {label} | {len(error_ratios)} | {tpot_error:.1%} | {tpot_bias:+.1%} | "
        f"{tpot_p90_error:.0%} | {throughput_error:.0%} | {ttft_error:.0%} |",
        flush=True,
    )


def cross_validate(runs: list[PublishedRun], is_moe: bool, column: str) -> list[ErrorRatios]:
    """Hold out each value of `column` in turn, among the dense or the MoE runs.

    Prints a row for each value, and returns the error ratios of all held-out runs.
    """
    architecture = "Experts" if is_moe else "Dense"
    evaluated_runs = [run for run in runs if run.is_moe == is_moe]
    # The MoE constants are fitted after the dense ones, so they need the dense runs too.
    usable_runs = runs if is_moe else evaluated_runs
    all_ratios = []
    for value in sorted({getattr(run, column) for run in evaluated_runs}):
        held_out_runs = [run for run in evaluated_runs if getattr(run, column) == value]
        constants = fit_all_constants([run for run in usable_runs if run not in held_out_runs])
        held_out_ratios = [compute_error_ratios(run, constants) for run in held_out_runs]
        print_error_row(f"{architecture}: {column} {value}", held_out_ratios)
        all_ratios += held_out_ratios
        if is_moe and column == "model":  # the engines differ widely on MoE models
            for engine in sorted({run.engine for run in held_out_runs}):
                engine_ratios = [
                    ratios
                    for ratios, run in zip(held_out_ratios, held_out_runs)
                    if run.engine == engine
                ]
                print_error_row(f"... of {engine}", engine_ratios)
    print_error_row(f"**{architecture}: each {column} in turn**", all_ratios)
    return all_ratios


def format_toml(constants: StepTimeConstants, ratios_by_table: dict[str, list[ErrorRatios]]) -> str:
    """Return fitted.toml: `constants`, and the 10th to 90th percentile of each error ratio."""
    lines = ["# Written by bench/fit_planner.py. step_time.py says what each means.", ""]
    lines.append("[constants]")
    lines += [f"{name} = {value:.3g}" for name, value in msgspec.to_builtins(constants).items()]
    for table_name, error_ratios in ratios_by_table.items():
        lines += ["", f"[{table_name}]"]
        for metric_name, ratios in zip(ErrorRatios._fields, zip(*error_ratios)):
            low, high = np.nanpercentile(ratios, [10, 90])
            lines.append(f"{metric_name} = [{min(low, 1):.2f}, {max(high, 1):.2f}]")
    return "\n".join(lines) + "\n"


def read_runs(path: Path) -> list[PublishedRun]:
    """Return the runs whose model fits in GPU memory. Exit if the file is unusable."""
    columns = PublishedRun._fields
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [[row[column] for column in columns] for row in csv.DictReader(file)]
        runs = msgspec.convert(rows, list[PublishedRun], strict=False)
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error!r}. Give the columns {','.join(columns)}.")
    feasible_runs = [
        run
        for run in runs
        if create_default_replica(run.replica_key).kv_tokens >= run.load.max_sequence_tokens
    ]
    excluded_count = len(runs) - len(feasible_runs)
    print(f"{excluded_count} of {len(runs)} runs are left out: their weights do not fit.")
    if len({run.is_moe for run in feasible_runs}) < 2:
        sys.exit("The fit needs runs of both a dense model and one with experts.")
    return feasible_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the planner's constants")
    options = parser.parse_args()
    runs = read_runs(options.runs)

    print("| Left out | Runs | TPOT | Its bias | Its p90 | Tokens/s | TTFT |")
    print("|---|---|---|---|---|---|---|")
    constants = fit_all_constants(runs)
    for architecture, is_moe in (("Dense", False), ("Experts", True)):
        ratios = [compute_error_ratios(run, constants) for run in runs if run.is_moe == is_moe]
        print_error_row(f"{architecture}: nothing", ratios)
    dense_ratios = cross_validate(runs, is_moe=False, column="model")
    dense_ratios += cross_validate(runs, is_moe=False, column="gpu")
    moe_ratios = cross_validate(runs, is_moe=True, column="model")
    moe_ratios += cross_validate(runs, is_moe=True, column="engine")

    toml_text = format_toml(constants, {"dense": dense_ratios, "experts": moe_ratios})
    print(toml_text)
    if options.write:
        Path(step_time.__file__).with_name("fitted.toml").write_text(toml_text)


if __name__ == "__main__":
    main()
