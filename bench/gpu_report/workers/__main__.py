"""A stage's process: `python -m gpu_report.workers STAGE RESULT_PATH OPTIONS_JSON`."""

import importlib
import json
import logging
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from batchscope.utils.errors import SetupError
from gpu_report.options import Options
from gpu_report.stages import STAGES
from gpu_report.workers.context import StageContext, StageFailedError


def exit_with_runner() -> None:
    """Standard input is a pipe from the runner, which made this process a group leader."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(stage_name: str, result_path: str, options_json: str) -> None:
    threading.Thread(target=exit_with_runner, daemon=True).start()
    logging.basicConfig(format="%(relativeCreated)7d ms %(message)s")
    stage = STAGES[stage_name]
    context = StageContext(Options(**json.loads(options_json)), Path(result_path))
    try:
        worker = importlib.import_module(f"gpu_report.workers.{stage.worker}")
        worker.run(context, **stage.worker_arguments)
    except (StageFailedError, SetupError) as error:
        context.finish(failure=str(error))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        context.finish(failure=f"{type(error).__name__}: {first_line}")
    else:
        context.finish()


main(*sys.argv[1:])
