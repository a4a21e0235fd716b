"""The options of `sweep`. `--help` loads this module, so it must have no slow imports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from batchscope.cli import workload_options
from batchscope.cli.options import (
    DEFAULT_SERVER_URL,
    ApiKeyOption,
    JsonOption,
    ServedModelOption,
    UrlOption,
    UsdPerHourOption,
    create_positive_option,
)


@dataclass(frozen=True)
class SweepOptions:
    """The parsed command line. Each field's name is the name of its flag."""

    url: UrlOption = DEFAULT_SERVER_URL
    users: Annotated[
        str | None, Option(help="Closed loop: concurrent users. Default: 1,4,16,64.")
    ] = None
    rates: Annotated[str | None, Option(help="Open loop: requests per second, like 1,2,4.")] = None
    trace: workload_options.TraceOption = None
    time_scale: workload_options.TimeScaleOption = None
    busiest_minutes: workload_options.BusiestMinutesOption = None
    prompt_tokens: workload_options.LengthRangeOption = None
    output_tokens: workload_options.LengthRangeOption = None
    prompts: Annotated[
        Path | None, Option(help="Your own prompts: JSON Lines, CSV, ShareGPT or OpenAI batch.")
    ] = None
    prefix_share: workload_options.PrefixFractionOption = 0.0
    seconds: Annotated[
        float | None, create_positive_option("Measured time per load, after warm-up. Default: 10.")
    ] = None
    ttft_ms: workload_options.TtftMsOption = None
    tpot_ms: workload_options.TpotMsOption = None
    attainment: workload_options.AttainmentOption = None
    max_users: Annotated[
        int | None,
        create_positive_option("Upper limit of the search for the maximum users. Default: 1024."),
    ] = None
    usd_per_hour: UsdPerHourOption = None
    extra_body: Annotated[str, Option(help="JSON to add to requests; null removes a field.")] = "{}"
    model: ServedModelOption = None
    api_key: ApiKeyOption = None
    label: Annotated[str | None, Option(help="This run's name in reports.")] = None
    out: Annotated[
        Path | None, Option(help="Save as OUT.json, .csv and .html. Default: sweep-DATE-TIME.")
    ] = None
    as_json: JsonOption = False
