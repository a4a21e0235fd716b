"""Fault injection for engine processes that have this directory on PYTHONPATH.

Each step is delayed by 2 ms, and the process exits on any step that has a sequence with seed 666.
If INJECTED_LOADING_FAULT is set, the process executes that statement in place of `open_device`.
"""

import os
import sys
import time
import types

CRASH_SEED = 666
STEP_DELAY_SECONDS = 0.002


def inject_loading_fault(statement):
    """Replace the two modules that load a model, so that torch is never imported."""
    fake_module = types.SimpleNamespace(
        open_device=lambda *args, **kwargs: exec(statement), DeviceModelLoader=None
    )
    sys.modules["batchscope.backends.device"] = fake_module
    sys.modules["batchscope.engine.device_loader"] = fake_module


def inject_step_faults():
    from batchscope.worker.model_runner import DeviceModelRunner

    original_launch_step = DeviceModelRunner.launch_step

    def launch_step_with_faults(self, chunks, shared_context_tokens):
        if any(chunk.sequence.sampling_params.seed == CRASH_SEED for chunk in chunks):
            os._exit(1)
        time.sleep(STEP_DELAY_SECONDS)
        return original_launch_step(self, chunks, shared_context_tokens)

    DeviceModelRunner.launch_step = launch_step_with_faults


if "batchscope.engine.process" in sys.orig_argv:
    if "INJECTED_LOADING_FAULT" in os.environ:
        inject_loading_fault(os.environ["INJECTED_LOADING_FAULT"])
    else:
        inject_step_faults()
