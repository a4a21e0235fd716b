"""The command line of `make gpu-report`."""

import argparse
import signal
import sys
from pathlib import Path

from gpu_report.options import Options
from gpu_report.runner import run_stages
from gpu_report.stages import STAGES
from gpu_report.storage import ReportDirectory, ReportDirectoryError

INTERRUPTED_EXIT_STATUS = 130


def parse_stage_names(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if not names or not set(names) <= STAGES.keys():
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of these: {', '.join(STAGES)}")
    return names


def parse_timeout_seconds(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1,000,000")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='make gpu-report ARGS="..."',
        description="Verify and time Batchscope on this machine's GPU. A second run resumes.",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("gpu-report"), help="default: %(default)s"
    )
    parser.add_argument(
        "--stages",
        type=parse_stage_names,
        default=list(STAGES),
        help=f"run only some of these: {', '.join(STAGES)}",
    )
    parser.add_argument("--model", help="default: llama-3.1-8b, or a smaller one that fits")
    parser.add_argument("--experts-model", default=Options.experts_model)
    parser.add_argument("--linear-attention-model", default=Options.linear_attention_model)
    parser.add_argument(
        "--timeout-seconds",
        type=parse_timeout_seconds,
        default=1800,
        help="for each stage; default: %(default)s",
    )
    parser.add_argument(
        "--smoke-test", action="store_true", help="tiny loads, to test the command itself"
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    options = Options(
        model=arguments.model,
        experts_model=arguments.experts_model,
        linear_attention_model=arguments.linear_attention_model,
        smoke_test=arguments.smoke_test,
    )
    stage_names = [name for name in STAGES if name in arguments.stages]
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, signal.default_int_handler)
    try:
        directory = ReportDirectory(arguments.output, options)
        all_passed = run_stages(stage_names, options, directory, arguments.timeout_seconds)
    except (ReportDirectoryError, OSError) as error:
        sys.exit(f"gpu-report: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to resume.")
        return INTERRUPTED_EXIT_STATUS
    print(f"Read {directory.summary_path}, and send us the directory {directory.path}.")
    return 0 if all_passed else 1


sys.exit(main())
