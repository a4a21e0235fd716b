"""Sets up a simulated GPU for `--simulate`. It loads no weights, and imports no torch."""

from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.engine.factory import CacheBudget, LoadedModel
from batchscope.model_config.workload import StepLimits, StepWorkload
from batchscope.protocol import SIMULATED_BACKEND, DraftModelInfo, EngineInfo, LoadModelRequest
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, BlockPool
from batchscope.scheduler.kv_cache.sizing import StateCapacity
from batchscope.settings import Settings
from batchscope.simulator.deployment import SimulatedMachine, get_acceptance_rate
from batchscope.simulator.model_runner import SimulatedDeviceClock, SimulatedModelRunner
from batchscope.simulator.proposer import SimulatedProposer
from batchscope.spec_decode.draft_model_proposer import DraftModelProposer
from batchscope.spec_decode.proposer import Proposer
from batchscope.spec_decode.speculative_decoder import SpeculativeDecoder


class SimulatedModelLoader:
    """The ModelLoader for a simulated GPU."""

    device_type = "cuda"

    def __init__(
        self,
        settings: Settings,
        load_request: LoadModelRequest,
        clock: SimulatedDeviceClock | None = None,
    ) -> None:
        self.settings = settings
        self.draft_source = load_request.draft_source
        self.model_config = load_request.source.model_config
        self.clock = clock or SimulatedDeviceClock()
        self.machine = SimulatedMachine.from_settings(settings, load_request)

    def load_weights(self, step_limits: StepLimits) -> CacheBudget:
        self.step_limits = step_limits
        return CacheBudget(
            available_bytes=self.machine.available_bytes,
            kv_bytes_per_token=self.machine.kv_bytes_per_token,
            state_bytes=self.machine.step_time.cost_counter.count_kv_bytes(0),
        )

    def allocate_cache(
        self, num_blocks: int, state_capacity: StateCapacity
    ) -> LoadedModel[SimulatedModelRunner]:
        step_time = self.machine.step_time
        formats = step_time.cost_counter.formats
        largest_workload = StepWorkload().add_prefill_chunk(
            self.step_limits.max_context_tokens,
            self.step_limits.max_tokens,
            self.model_config.sliding_window,
        )
        draft_model_info = None
        if draft_step_time := self.machine.draft_step_time:
            draft_model_info = DraftModelInfo(
                formats=draft_step_time.cost_counter.formats,
                hardware=self.machine.get_total_ceilings(draft_step_time.hardware),
            )
        engine_info = EngineInfo(
            device=self.device_type,
            backend=SIMULATED_BACKEND,
            dtype=formats.activations.name,
            formats=formats,
            hardware=self.machine.get_total_ceilings(step_time.hardware),
            max_model_len=self.step_limits.max_context_tokens,
            kv_tokens=num_blocks * BLOCK_SIZE,
            max_batch_size=state_capacity.max_sequences,
            max_step_seconds=step_time.predict_seconds(largest_workload),
            draft=draft_model_info,
            gpu_count=step_time.tp_size,
        )
        return LoadedModel(
            runner=SimulatedModelRunner(self.model_config, self.step_limits, step_time, self.clock),
            engine_info=engine_info,
            num_blocks=num_blocks,
            num_initial_blocks=None,
            state_capacity=state_capacity,
            create_step_time_model=lambda: step_time,
            create_speculative_decoder=lambda: self._create_speculative_decoder(num_blocks),
        )

    def _create_speculative_decoder(self, num_blocks: int) -> SpeculativeDecoder | None:
        if not self.settings.draft:
            return None
        step_time = self.machine.step_time
        return SpeculativeDecoder(
            proposers=[self._create_proposer(num_blocks)],
            # The policy needs step times that are linear in the rows, as a real server's fit is.
            step_time_model=OnlineStepTimeModel(step_time.cost_counter, step_time.hardware),
            max_rows=min(self.step_limits.max_tokens, self.step_limits.max_logit_rows),
        )

    def _create_proposer(self, num_blocks: int) -> Proposer:
        proposer = SimulatedProposer(get_acceptance_rate(self.settings))
        draft_step_time = self.machine.draft_step_time
        if not (self.draft_source and draft_step_time):
            return proposer
        draft_config = self.draft_source.model_config
        context_tokens = min(
            self.step_limits.max_context_tokens, draft_config.max_position_embeddings
        )
        draft_runner = SimulatedModelRunner(
            model_config=draft_config,
            step_limits=self.step_limits._replace(max_context_tokens=context_tokens),
            step_time_model=draft_step_time,
            clock=self.clock,
            sample_token=proposer.sample_token,
        )
        return DraftModelProposer(draft_runner, BlockPool(num_blocks), draft_step_time)
