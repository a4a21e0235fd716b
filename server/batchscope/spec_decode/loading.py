"""Loads the proposers that `--draft` selects, on the target model's device."""

import logging
from array import array

from batchscope.backends import make_backend
from batchscope.backends.base import Backend
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.model.decoder import Decoder
from batchscope.model.loading.checkpoint import open_weights
from batchscope.model.loading.draft_source import DRAFT_ERROR_PREFIX, reject_linear_attention
from batchscope.model.loading.progress import track_loading_progress
from batchscope.model.loading.source import ModelSource
from batchscope.protocol import DraftModelInfo, LoadModelRequest
from batchscope.scheduler.kv_cache.block_pool import BlockPool
from batchscope.scheduler.sequence import SamplingParams, Sequence, SequenceChunk
from batchscope.settings import Settings
from batchscope.spec_decode.draft_model_proposer import DraftModelProposer
from batchscope.spec_decode.ngram_proposer import NgramProposer
from batchscope.spec_decode.proposer import Proposer
from batchscope.spec_decode.speculative_decoder import SpeculativeDecoder
from batchscope.utils.errors import SetupError
from batchscope.worker.hardware_probe import measure_ceilings
from batchscope.worker.model_runner import DeviceModelRunner

log = logging.getLogger(__name__)


class DraftLoader:
    """Construct before sizing the KV cache, since a draft model needs part of that memory."""

    def __init__(
        self,
        settings: Settings,
        target_backend: Backend,
        load_request: LoadModelRequest,
        is_check_run: bool,
    ) -> None:
        self.is_enabled = settings.draft is not None
        self.target_backend = target_backend
        self.kv_bytes_per_token = 0
        self.draft_model_info: DraftModelInfo | None = None
        self.runner: DeviceModelRunner | None = None
        draft_source = load_request.draft_source
        if self.is_enabled:
            reject_linear_attention(load_request.source, draft_source)
            if target_backend.name == "reference":
                log.warning(
                    "The reference backend is not batch-invariant: a draft can change its text."
                )
        if draft_source:
            try:
                self._load_draft_model(
                    draft_source, settings, load_request.padding_token_ids, is_check_run
                )
            except SetupError as error:
                raise SetupError(f"{DRAFT_ERROR_PREFIX} {draft_source.name}: {error}") from None

    def _load_draft_model(
        self,
        source: ModelSource,
        settings: Settings,
        target_padding_token_ids: list[int],
        is_check_run: bool,
    ) -> None:
        model_config = source.model_config
        target_backend = self.target_backend
        device = target_backend.device
        formats = model_config.resolve_formats(
            device.device_type, device.dtype_name, "int8", settings.kv_format
        )
        self.cost_counter = StepCostCounter(model_config, formats)
        weight_bytes = self.cost_counter.weight_bytes
        if weight_bytes > device.get_available_bytes():
            raise SetupError(
                f"Too little memory: it needs another {weight_bytes / 1e9:.1f} GB. "
                "Use a smaller one, or --draft lookup."
            )
        target_cost_counter = StepCostCounter(target_backend.model_config, target_backend.formats)
        if 2 * weight_bytes > target_cost_counter.weight_bytes:
            log.warning("The draft is more than half the model's size, so a speedup is unlikely.")

        target_limits = target_backend.step_limits
        step_limits = target_limits._replace(
            max_logit_rows=target_limits.max_sequences,
            max_context_tokens=min(
                target_limits.max_context_tokens, model_config.max_position_embeddings
            ),
        )
        backend = make_backend(target_backend.name, device, model_config, step_limits, formats)
        hardware = measure_ceilings(backend, ignore_cache=is_check_run)
        self.draft_model_info = DraftModelInfo(formats, hardware)
        self.kv_bytes_per_token = self.cost_counter.kv_bytes_per_token
        with track_loading_progress(open_weights(source, device.dtype), backend) as weights:
            decoder = Decoder(backend, weights)

        # The draft model must propose only tokens that the target model can sample.
        padding_token_ids = [
            token_id for token_id in target_padding_token_ids if token_id < model_config.vocab_size
        ]
        padding_token_ids += range(target_backend.model_config.vocab_size, model_config.vocab_size)
        self.runner = DeviceModelRunner(decoder, padding_token_ids)

    def allocate_cache(self, num_blocks: int) -> None:
        """Allocates the draft model's KV cache, if there is a draft model, and warms it up."""
        if not self.runner:
            return
        self.runner.decoder.allocate_cache(num_blocks)
        self.runner.backend.warm_up(self.runner.decoder.forward)
        sequence = Sequence(
            id=0,
            token_ids=array("i", [0]),
            num_prompt_tokens=1,
            sampling_params=SamplingParams(),
            block_table=array("i", [0]),
        )
        chunk = SequenceChunk(sequence, start=0, end=1, should_sample=True)
        self.runner.launch_step([chunk], shared_context_tokens=0).wait_for_result()

    def create_speculative_decoder(
        self, step_time_model: OnlineStepTimeModel, block_pool: BlockPool
    ) -> SpeculativeDecoder | None:
        """Returns None without `--draft`. `step_time_model` is the target model's. `block_pool` is
        a new pool for the draft model, with the `num_blocks` passed to `allocate_cache`."""
        if not self.is_enabled:
            return None
        proposers: list[Proposer] = [NgramProposer()]
        if self.runner and self.draft_model_info:
            draft_time_model = OnlineStepTimeModel(
                self.cost_counter, self.draft_model_info.hardware
            )
            proposers.append(DraftModelProposer(self.runner, block_pool, draft_time_model))
        step_limits = self.target_backend.step_limits
        max_rows = min(step_limits.max_tokens, step_limits.max_logit_rows)
        return SpeculativeDecoder(proposers, step_time_model, max_rows)
