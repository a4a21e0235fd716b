"""The options of `plan`. `--help` loads this module, so it must have no slow imports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from batchscope.cli import workload_options
from batchscope.cli.options import GbpsOption, JsonOption, TflopsOption, create_positive_option
from batchscope.settings import Dtype


@dataclass(frozen=True)
class PlanOptions:
    """The parsed command line. Each field's name is the name of its flag."""

    model: Annotated[
        str,
        Argument(help="A built-in model, Hugging Face id, directory or config.json; or several."),
    ]
    gpu: Annotated[
        str | None,
        Option(help="Listed GPUs: h100-sxm (the default), h200, b200, a100-80gb, l40s, l4, ..."),
    ] = None
    profile: Annotated[
        Path | None, Option(help="Plan for your own machine, from `check --save`'s file.")
    ] = None
    weights: Annotated[
        str, Option(help="Formats of the weights: auto (as saved), bfloat16, fp8, int8, int4.")
    ] = "auto"
    kv_format: Annotated[
        Literal["auto", "bfloat16", "fp8", "int8"],
        Option(case_sensitive=False, help="auto is --dtype, or fp8 with --weights fp8."),
    ] = "auto"
    tp: Annotated[
        str | None,
        Option(help="GPUs in a replica. Default: 1, or the best up to 8 when counting GPUs."),
    ] = None
    users: Annotated[
        str | None, Option(help="Concurrent users, a row for each. Default: 1,8,64,256.")
    ] = None
    rates: Annotated[
        str | None, Option(help="Requests per second. GPUs are counted for the highest.")
    ] = None
    trace: workload_options.TraceOption = None
    time_scale: workload_options.TimeScaleOption = None
    busiest_minutes: workload_options.BusiestMinutesOption = None
    prompt_tokens: workload_options.LengthRangeOption = None
    output_tokens: workload_options.LengthRangeOption = None
    prefix_share: workload_options.PrefixFractionOption = 0.0
    context: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Cached tokens per user, for ceilings. Default: 1024."),
    ] = None
    ttft_ms: workload_options.TtftMsOption = None
    tpot_ms: workload_options.TpotMsOption = None
    attainment: workload_options.AttainmentOption = None
    usd_per_hour: Annotated[
        str | None,
        Option(help="The price of one GPU, or of each: h100-sxm=2.5,h200=3.2. Default: assumed."),
    ] = None
    api_price: Annotated[
        str | None,
        Option(metavar="IN,OUT", help="An API's dollars per million prompt and output tokens."),
    ] = None
    max_batch_size: Annotated[
        int | None,
        create_positive_option("Maximum sequences in a step. Default: 1024, or the profile's."),
    ] = None
    max_step_tokens: Annotated[
        int | None,
        create_positive_option("Maximum tokens in a step. Default: 8192, or the profile's."),
    ] = None
    kv_cache_tokens: Annotated[
        int | None,
        create_positive_option("Size of the KV cache. Default: from the memory, or the profile's."),
    ] = None
    tflops: TflopsOption = None
    gbps: GbpsOption = None
    memory_gb: Annotated[
        float | None, create_positive_option("Memory in GB, in place of the GPU's.")
    ] = None
    dtype: Annotated[
        Dtype,
        Option(
            case_sensitive=False,
            help="Of unquantized tensors; auto is bfloat16 where the GPU has it.",
        ),
    ] = "auto"
    out: Annotated[Path | None, Option(help="Save a report as OUT.html.")] = None
    as_json: JsonOption = False
