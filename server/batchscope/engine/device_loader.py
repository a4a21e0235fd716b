"""Loads a model on a real device: its backend, weights, draft model and KV cache."""

from pathlib import Path

import torch

from batchscope.backends import make_backend
from batchscope.backends.base import Backend
from batchscope.backends.device import Device
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.engine.factory import CacheBudget, LoadedModel
from batchscope.engine.warm_up import estimate_max_step_seconds, warm_up_model
from batchscope.model.decoder import Decoder
from batchscope.model.loading.checkpoint import open_weights
from batchscope.model.loading.lora import LoraMergedWeights
from batchscope.model.loading.progress import track_loading_progress
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepLimits
from batchscope.protocol import EngineInfo, LoadModelRequest
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE, BlockPool, get_num_required_blocks
from batchscope.scheduler.kv_cache.sizing import StateCapacity
from batchscope.settings import Settings
from batchscope.spec_decode.loading import DraftLoader
from batchscope.utils.errors import SetupError
from batchscope.worker.hardware_probe import measure_ceilings
from batchscope.worker.kernel_check import validate_kernels
from batchscope.worker.model_runner import DeviceModelRunner

KV_FRACTION_OF_FREE_MEMORY = {"cpu": 0.5, "cuda": 0.95}


class DeviceModelLoader:
    """The ModelLoader for a CPU or a GPU. With `is_check_run`, the hardware is probed afresh, and
    wrong kernels do not stop the load, because `batchscope check` reports them itself."""

    def __init__(
        self,
        settings: Settings,
        device: Device,
        load_request: LoadModelRequest,
        is_check_run: bool = False,
    ) -> None:
        self.settings = settings
        self.device = device
        self.load_request = load_request
        self.is_check_run = is_check_run
        self.device_type = device.device_type
        self.model_config = load_request.source.model_config
        self.formats = self.model_config.resolve_formats(
            device.device_type, device.dtype_name, settings.weights, settings.kv_format
        )
        self.cost_counter = StepCostCounter(self.model_config, self.formats)

    def load_weights(self, step_limits: StepLimits) -> CacheBudget:
        self._validate_model(step_limits)
        weights = open_weights(self.load_request.source, self.device.dtype)
        if adapter_directory := self.load_request.adapter_directory:
            weights = LoraMergedWeights(weights, Path(adapter_directory))

        backend = open_backend(
            self.settings, self.device, self.model_config, self.formats, step_limits
        )
        self.hardware = measure_ceilings(backend, ignore_cache=self.is_check_run)
        if backend.name == "cuda" and not self.is_check_run:
            validate_kernels(backend)
        with track_loading_progress(weights, backend) as tracked_weights:
            self.decoder = Decoder(backend, tracked_weights)
        self.draft_loader = DraftLoader(
            self.settings, backend, self.load_request, self.is_check_run
        )
        return CacheBudget(
            available_bytes=self.device.get_available_bytes() - backend.estimate_workspace_bytes(),
            kv_bytes_per_token=(
                self.cost_counter.kv_bytes_per_token + self.draft_loader.kv_bytes_per_token
            ),
            state_bytes=self.cost_counter.count_kv_bytes(0),
            memory_fraction=KV_FRACTION_OF_FREE_MEMORY[self.device_type],
        )

    def allocate_cache(
        self, num_blocks: int, state_capacity: StateCapacity
    ) -> LoadedModel[DeviceModelRunner]:
        backend = self.decoder.backend
        max_context_tokens = backend.step_limits.max_context_tokens
        self.draft_loader.allocate_cache(num_blocks)
        self.decoder.allocate_cache(num_blocks, state_capacity.num_states)
        backend.warm_up(self.decoder.forward)

        num_initial_blocks = None
        if self.device_type == "cpu" and not self.settings.kv_cache_tokens:
            num_initial_blocks = get_num_required_blocks(max_context_tokens)
        engine_info = EngineInfo(
            device=self.device_type,
            backend=backend.name,
            dtype=self.device.dtype_name,
            formats=self.formats,
            hardware=self.hardware,
            max_model_len=max_context_tokens,
            kv_tokens=num_blocks * BLOCK_SIZE,
            max_batch_size=state_capacity.max_sequences,
            max_step_seconds=0.0,
            draft=self.draft_loader.draft_model_info,
        )
        model = LoadedModel(
            runner=DeviceModelRunner(self.decoder, self.load_request.padding_token_ids),
            engine_info=engine_info,
            num_blocks=num_blocks,
            num_initial_blocks=num_initial_blocks,
            state_capacity=state_capacity,
            create_step_time_model=self._create_step_time_model,
            create_speculative_decoder=lambda: self.draft_loader.create_speculative_decoder(
                self._create_step_time_model(), BlockPool(num_blocks, num_initial_blocks)
            ),
        )
        warm_up_model(model)
        engine_info.max_step_seconds = estimate_max_step_seconds(model, self.cost_counter)
        return model

    def _create_step_time_model(self) -> OnlineStepTimeModel:
        return OnlineStepTimeModel(self.cost_counter, self.hardware)

    def _validate_model(self, step_limits: StepLimits) -> None:
        if reason := self.model_config.get_rejection_reason(step_limits.max_context_tokens):
            raise SetupError(reason)
        weight_bytes = self.cost_counter.weight_bytes
        available_bytes = self.device.get_available_bytes()
        if weight_bytes > available_bytes:
            raise SetupError(
                f"Too little memory: the weights need {weight_bytes / 1e9:.1f} GB and "
                f"{available_bytes / 1e9:.1f} GB is free. Use a smaller model or a larger machine."
            )


def open_backend(
    settings: Settings,
    device: Device,
    model_config: ModelConfig,
    formats: ModelFormats,
    step_limits: StepLimits,
) -> Backend:
    name = device.device_type if settings.backend == "auto" else settings.backend
    # The cpu backend has its own thread pool, and torch's threads would only spin beside it.
    torch.set_num_threads(1 if name == "cpu" else device.thread_count)
    return make_backend(name, device, model_config, step_limits, formats)
