"""The workload and latency target options that `sweep` and `plan` share."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from batchscope.cli.options import create_positive_option, validate_positive

TraceOption = Annotated[
    Path | None, Option(help="Real traffic: an Azure, BurstGPT or Mooncake file, with timestamps.")
]
TimeScaleOption = Annotated[
    float | None,
    create_positive_option(
        "Multiplies the trace's times: 0.5 is twice as fast, 2 half as fast. Default: 1."
    ),
]
BusiestMinutesOption = Annotated[
    float | None,
    create_positive_option("Take only the N minutes of the trace with the most requests."),
]
LengthRangeOption = Annotated[
    str | None, Option(help="A length, or a range like 64-512. Default: 128.")
]
PrefixFractionOption = Annotated[
    float, Option(min=0, max=1, metavar="N", help="Fraction of each prompt common to all, 0 to 1.")
]
TtftMsOption = Annotated[float | None, create_positive_option("Target for the first token.")]
TpotMsOption = Annotated[float | None, create_positive_option("Target for the time per token.")]
AttainmentOption = Annotated[
    float | None,
    Option(
        min=0.01,
        max=1,
        metavar="N",
        callback=validate_positive,
        help="Fraction of requests that must meet the targets. Default: 0.9.",
    ),
]


def validate_workload_options(
    users: str | None, rates: str | None, attainment: float | None, target_ms: float | None
) -> None:
    """Reject conflicting flags. `target_ms` is `--ttft-ms` or `--tpot-ms`, whichever is set."""
    if users is not None and rates is not None:
        raise typer.BadParameter("give this or --rates, not both.", param_hint="--users")
    if attainment is not None and not target_ms:
        raise typer.BadParameter("needs --ttft-ms or --tpot-ms.", param_hint="--attainment")
