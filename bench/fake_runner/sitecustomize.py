"""With this directory on PYTHONPATH, each step is an 8 ms sleep, as if on a fast GPU."""

import sys
import time

STEP_SECONDS = 0.008

if "batchscope.engine.process" in sys.orig_argv:
    import torch

    from batchscope.worker.model_runner import DevicePendingStep
    from batchscope.worker.sampling.sampler import SamplerOutput

    def sleep_instead_of_forward_pass(step: DevicePendingStep) -> None:
        step.start_event = step.runner.device.record_event()
        step.attention_seconds = None
        time.sleep(STEP_SECONDS)

    def sample_random_tokens(step: DevicePendingStep) -> None:
        step.sampler_output = SamplerOutput(torch.randint(1000, 30000, (len(step.chunks),)))
        step.end_event = step.runner.device.record_event()

    DevicePendingStep.launch_forward_pass = sleep_instead_of_forward_pass
    DevicePendingStep.launch_sampling = sample_random_tokens
