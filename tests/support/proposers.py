"""Speculative decoding for engines in the test's own process."""

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.model_config.formats import ModelFormats
from batchscope.scheduler.kv_cache.block_pool import BlockPool
from batchscope.spec_decode.draft_model_proposer import DraftModelProposer
from batchscope.spec_decode.speculative_decoder import SpeculativeDecoder
from batchscope.worker.model_runner import DeviceModelRunner
from support.engines import make_decoder
from support.reports import count_accepted_tokens


class FrozenStepTimeModel(OnlineStepTimeModel):
    """Ignores measured steps, so that its predictions do not depend on this machine's speed."""

    def observe_step(self, workload, measured_seconds):
        pass


def make_fixed_predictor(model_config, flops=1e18, bandwidth=1e9):
    """Returns a FrozenStepTimeModel. With the default ceilings, draft tokens are nearly free."""
    cost_counter = StepCostCounter(model_config, ModelFormats.from_dtype("bfloat16"))
    hardware = HardwareCeilings("fixed", flops=flops, bandwidth=bandwidth, memory=0)
    return FrozenStepTimeModel(cost_counter, hardware)


def attach_proposers(harness, *proposers):
    """Enables speculative decoding with `proposers` in an EngineHarness, and returns `harness`."""
    runner = harness.runner
    harness.engine.speculative_decoder = SpeculativeDecoder(
        proposers=proposers,
        step_time_model=make_fixed_predictor(runner.model_config),
        max_rows=min(harness.engine.max_step_tokens, runner.step_limits.max_logit_rows),
    )
    return harness


def count_draft_and_accepted_tokens(harness):
    steps = [report.step for report in harness.reports if report.step]
    draft_token_count = sum(step.workload.draft_token_count for step in steps)
    accepted_token_count = sum(map(count_accepted_tokens, harness.reports))
    return draft_token_count, accepted_token_count


def make_draft_model(directory, backend_name="cpu", block_count=64, max_sequences=6, **options):
    """Returns a proposer whose passes are predicted to be nearly free. `options` are passed to
    `make_decoder`."""
    decoder = make_decoder(
        directory, backend_name, max_sequences=max_sequences, block_count=block_count, **options
    )
    step_time_model = make_fixed_predictor(decoder.backend.model_config, bandwidth=1e12)
    return DraftModelProposer(DeviceModelRunner(decoder), BlockPool(block_count), step_time_model)
