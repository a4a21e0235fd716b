"""The simulated deployment: a model on one or more GPUs, its memory use and its step times."""

from typing import NamedTuple

import msgspec

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings, find_gpu
from batchscope.cost_model.memory import compute_available_bytes, find_min_tp_size
from batchscope.cost_model.step_time import AnalyticalStepTimeModel, resolve_planned_formats
from batchscope.model.loading.draft_source import reject_linear_attention
from batchscope.model.loading.source import ModelSource, find_model_config
from batchscope.protocol import LoadModelRequest
from batchscope.scheduler.kv_cache.sizing import MIN_NUM_STATES
from batchscope.settings import DEFAULT_SIMULATED_MODEL, Settings
from batchscope.simulator.tokens import EOS_TOKEN_ID
from batchscope.utils.errors import SetupError

MIN_KV_TOKENS = 4096  # the KV cache that must fit, unless --kv-cache-tokens is set
NGRAM_ACCEPTANCE_RATE = 0.3
DRAFT_MODEL_ACCEPTANCE_RATE = 0.7


def build_simulated_load_request(settings: Settings) -> LoadModelRequest:
    """Resolves the configurations of the model and of any draft model, without their weights."""
    find_gpu(str(settings.simulate))  # reports an unknown GPU before any config.json is fetched

    def find_source(name: str) -> ModelSource:
        return ModelSource(name, find_model_config(name), eos_token_ids=(EOS_TOKEN_ID,))

    source = find_source(settings.model or DEFAULT_SIMULATED_MODEL)
    draft_source = find_source(settings.draft_model) if settings.draft_model else None
    if settings.draft:
        reject_linear_attention(source, draft_source)
    return LoadModelRequest(source, draft_source=draft_source)


def get_acceptance_rate(settings: Settings) -> float:
    if settings.acceptance is not None:
        return settings.acceptance
    return DRAFT_MODEL_ACCEPTANCE_RATE if settings.draft_model else NGRAM_ACCEPTANCE_RATE


class SimulatedMachine(NamedTuple):
    """The step-time models of the target model and of any draft model."""

    step_time: AnalyticalStepTimeModel
    draft_step_time: AnalyticalStepTimeModel | None  # a draft model runs unsharded, on one GPU

    @classmethod
    def from_settings(
        cls, settings: Settings, load_request: LoadModelRequest
    ) -> "SimulatedMachine":
        """Uses `--tp` GPUs, or else the minimum number that holds the models and the KV cache.
        Raises SetupError if those do not fit."""
        gpu = find_gpu(str(settings.simulate))
        model_config = load_request.source.model_config
        kv_tokens = settings.kv_cache_tokens or MIN_KV_TOKENS
        draft_step_time = None
        draft_bytes = 0
        if load_request.draft_source:
            draft_step_time = AnalyticalStepTimeModel.from_gpu(
                load_request.draft_source.model_config,
                gpu,
                tp_size=1,
                weight_format="int8",
                kv_format=settings.kv_format,
                dtype=settings.dtype,
            )
            draft_counter = draft_step_time.cost_counter
            draft_bytes = draft_counter.weight_bytes + kv_tokens * draft_counter.kv_bytes_per_token

        def compute_required_bytes(shard_counter: StepCostCounter) -> int:
            """Bytes on one GPU, besides the target's weights. Unlike `plan`, `serve` also keeps the
            KV outside a sliding window."""
            kv_bytes = kv_tokens * shard_counter.kv_bytes_per_token
            state_bytes = MIN_NUM_STATES * shard_counter.count_kv_bytes(0)
            return kv_bytes + state_bytes + draft_bytes

        formats = resolve_planned_formats(
            model_config, gpu, settings.weights, settings.kv_format, settings.dtype
        )
        min_tp_size = find_min_tp_size(
            model_config, formats, gpu.memory_bytes, compute_required_bytes
        )
        if tp_size := settings.tp or min_tp_size:
            step_time = AnalyticalStepTimeModel.from_gpu(
                model_config, gpu, tp_size, settings.weights, settings.kv_format, settings.dtype
            )
            available_bytes = compute_available_bytes(step_time.cost_counter, gpu.memory_bytes)
            if compute_required_bytes(step_time.cost_counter) <= available_bytes:
                return cls(step_time, draft_step_time)

        gpus = f"{settings.tp} x {gpu.name}" if settings.tp else f"any number of {gpu.name}"
        remedy = (
            f"It needs {min_tp_size} of them (--tp {min_tp_size}), or" if min_tp_size else "Use"
        )
        raise SetupError(
            f"{load_request.source.name} and a KV cache of {kv_tokens:,} tokens do not fit in "
            f"{gpus}. {remedy} fewer bits or a larger GPU."
        )

    @property
    def available_bytes(self) -> int:
        """The memory left by the weights, on the GPU that also holds any draft model."""
        available_bytes = compute_available_bytes(
            self.step_time.cost_counter, self.step_time.hardware.memory
        )
        if self.draft_step_time:
            available_bytes -= self.draft_step_time.cost_counter.weight_bytes
        return available_bytes

    @property
    def kv_bytes_per_token(self) -> int:
        """For the target model and any draft model together, on one GPU."""
        kv_bytes = self.step_time.cost_counter.kv_bytes_per_token
        if self.draft_step_time:
            kv_bytes += self.draft_step_time.cost_counter.kv_bytes_per_token
        return kv_bytes

    def get_total_ceilings(self, per_gpu_ceilings: HardwareCeilings) -> HardwareCeilings:
        """Sums `per_gpu_ceilings` over the tensor-parallel GPUs."""
        tp_size = self.step_time.tp_size
        count_prefix = f"{tp_size} x " if tp_size > 1 else ""
        attention_flops = per_gpu_ceilings.attention_flops
        return msgspec.structs.replace(
            per_gpu_ceilings,
            name=f"simulated {count_prefix}{per_gpu_ceilings.name}",
            flops=tp_size * per_gpu_ceilings.flops,
            bandwidth=tp_size * per_gpu_ceilings.bandwidth,
            memory=tp_size * per_gpu_ceilings.memory,
            attention_flops=None if attention_flops is None else tp_size * attention_flops,
        )
