"""The `batchscope` command with short measurement windows, for tests of `batchscope demo`.

Pass FAST_DEMO_LAUNCHER as the `launcher` of a ServerProcess.
"""

import math
import sys
from unittest import mock

# -P keeps this directory off sys.path, where its modules could shadow installed ones.
FAST_DEMO_LAUNCHER = [sys.executable, "-P", __file__]
PATCHED_CONSTANTS = {
    "batchscope.cli.commands.demo.MEASUREMENT_SECONDS": 0.2,
    "batchscope.telemetry.steady_state.INITIAL_ARRIVAL_SECONDS": 0.25,
    "batchscope.telemetry.steady_state.MIN_STEADY_SECONDS": 0.25,
    # A simulation that lags records no throughput points, and tests share their cores.
    "batchscope.telemetry.simulation_lag.MAX_LAG_RATIO": math.inf,
    "batchscope.telemetry.simulation_lag.MAX_SEND_DELAY_SECONDS": math.inf,
}

if __name__ == "__main__":
    from batchscope.cli.main import main

    for target, value in PATCHED_CONSTANTS.items():
        mock.patch(target, value).start()  # raises if the constant does not exist
    main()
