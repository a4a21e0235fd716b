"""The real engine and scheduler on a virtual H100, whose step times the engine has to learn."""

from collections import defaultdict

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import GPU_CEILINGS
from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.engine.engine import Engine
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepLimits
from batchscope.protocol import AddSequenceRequest, EngineReport
from batchscope.scheduler.kv_cache.block_pool import BlockPool
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import SamplingParams
from batchscope.simulator.model_runner import SimulatedModelRunner
from support.simulated_engine import VirtualClock, make_prompt

H100 = GPU_CEILINGS["h100-sxm"]
ACHIEVED_FLOPS = 0.6 * H100.flops
ACHIEVED_BANDWIDTH = 0.8 * H100.bandwidth
SMALL_KERNEL_SECONDS = 8e-4  # in every step


class RooflineStepTimeModel:
    """The virtual GPU's true step times. A step with prefill takes `prefill_overhead_seconds` more.
    It has only the method that SimulatedModelRunner calls."""

    def __init__(self, cost_counter, prefill_overhead_seconds):
        self.cost_counter = cost_counter
        self.prefill_overhead_seconds = prefill_overhead_seconds

    def predict_seconds(self, workload):
        seconds = SMALL_KERNEL_SECONDS
        for cost in self.cost_counter(workload):
            seconds += max(cost.flops / ACHIEVED_FLOPS, cost.total_bytes / ACHIEVED_BANDWIDTH)
        if workload.prefill_tokens:
            seconds += self.prefill_overhead_seconds
        return seconds


class VirtualGpuHarness:
    """Runs requests with overlap scheduling, and records the steps and each token's time."""

    def __init__(
        self,
        model="qwen2.5-1.5b",
        prefill_overhead_seconds=0.0,
        max_step_tokens=4096,
        max_batch_size=256,
        block_count=20_000,
    ):
        model_config = find_model_config(model)
        self.cost_counter = StepCostCounter(model_config, ModelFormats.from_dtype("bfloat16"))
        self.clock = VirtualClock()
        runner = SimulatedModelRunner(
            model_config=model_config,
            step_limits=StepLimits(
                max_tokens=max_step_tokens,
                max_sequences=max_batch_size,
                max_logit_rows=max_batch_size,
                max_context_tokens=32_768,
            ),
            step_time_model=RooflineStepTimeModel(self.cost_counter, prefill_overhead_seconds),
            clock=self.clock,
        )
        self.engine = Engine(
            runner=runner,
            scheduler=Scheduler(BlockPool(block_count), max_batch_size),
            step_time_model=OnlineStepTimeModel(self.cost_counter, H100),
            send_event=self._record_event,
            enable_overlap=True,
        )
        self.steps = []
        self.request_id_by_sequence = {}
        self.token_times = defaultdict(list)  # by request id
        self.unfinished_counts = defaultdict(int)  # of sequences, by request id

    def submit_request(
        self, request_id, prompt_tokens, output_tokens, sequence_count=1, shared_prefix_tokens=0
    ):
        """Submits one HTTP request. All prompts differ after their first `shared_prefix_tokens`."""
        for _ in range(sequence_count):
            sequence_id = len(self.request_id_by_sequence)
            request = AddSequenceRequest(
                sequence_id=sequence_id,
                token_ids=make_prompt(sequence_id, prompt_tokens, shared_prefix_tokens),
                num_prompt_tokens=prompt_tokens,
                sampling_params=SamplingParams(max_tokens=output_tokens),
                request_id=request_id,
            )
            self.engine.handle_command(request)
            self.request_id_by_sequence[sequence_id] = request_id
            self.unfinished_counts[request_id] += 1

    def run_steps(self, until=lambda: False):
        """Runs until the engine is idle, or `until` returns a true value."""
        while self.engine.is_busy and not until():
            self.engine.step()

    def _record_event(self, event):
        if not isinstance(event, EngineReport):
            return
        if event.step:
            self.steps.append(event.step)
        for output in event.outputs:
            request_id = self.request_id_by_sequence[output.sequence_id]
            self.token_times[request_id].append(self.clock.now)
            if output.finish_reason:
                self.unfinished_counts[request_id] -= 1
