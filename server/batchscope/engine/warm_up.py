"""Steps that run at start-up, before the engine takes requests."""

import random

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.roofline import compute_floor_by_bottleneck
from batchscope.engine.factory import LoadedModel
from batchscope.engine.in_process import InProcessEngine
from batchscope.model_config.workload import StepWorkload
from batchscope.scheduler.sequence import SamplingParams
from batchscope.worker.model_runner import DeviceModelRunner

TIMED_PROMPT_TOKENS = 512  # enough to be compute-bound on any GPU


def warm_up_model(model: LoadedModel[DeviceModelRunner]) -> None:
    """Runs every code path once, so that nothing is compiled or loaded while a user waits."""
    max_context_tokens = model.engine_info.max_model_len
    prompt_length = min(3, max_context_tokens - 1)
    sampling_params = SamplingParams(
        max_tokens=min(2, max_context_tokens - prompt_length),
        top_p=0.9,
        presence_penalty=1.0,
        logit_bias={0: 1.0},
        logprobs=1,
        return_prompt_logprobs=True,
    )
    engine = InProcessEngine(model)
    engine.add_sequence(0, [0] * prompt_length, sampling_params)
    engine.run_until_idle()


def estimate_max_step_seconds(
    model: LoadedModel[DeviceModelRunner], cost_counter: StepCostCounter
) -> float:
    """For the watchdog: a full token budget of prefill at the end of the longest context.

    The CPU's ceilings are measured with its own kernels, so the roofline floor is close. A GPU's
    are measured with tensor cores, which Triton does not use on a T4. So on a GPU a short prefill
    is timed and scaled by FLOPs; the largest step itself could take minutes there."""
    engine_info = model.engine_info
    model_config = model.runner.model_config
    max_step_tokens = model.runner.step_limits.max_tokens
    largest_workload = StepWorkload().add_prefill_chunk(
        engine_info.max_model_len, max_step_tokens, model_config.sliding_window
    )
    largest_cost = cost_counter(largest_workload)
    floor_seconds = sum(compute_floor_by_bottleneck(largest_cost, engine_info.hardware).values())
    if engine_info.device != "cuda":
        return floor_seconds

    context_tokens = min(engine_info.max_model_len, engine_info.kv_tokens)
    prompt_length = min(TIMED_PROMPT_TOKENS, max_step_tokens, context_tokens - 1)
    prompt_token_ids = random.Random(0).choices(range(model_config.vocab_size), k=prompt_length)
    engine = InProcessEngine(model)
    engine.add_sequence(0, prompt_token_ids, SamplingParams(max_tokens=1))
    steps = [report.step for report in engine.run_until_idle() if report.step]
    timed_seconds = sum(step.seconds for step in steps)
    timed_flops = sum(cost_counter(step.workload).total.flops for step in steps)
    return max(floor_seconds, timed_seconds * largest_cost.total.flops / timed_flops)
