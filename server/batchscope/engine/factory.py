"""Builds an engine from settings, in the same way for a real device and a simulated one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from batchscope.cost_model.interface import StepTimeModel
from batchscope.engine.engine import Engine
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.workload import StepLimits
from batchscope.protocol import EngineInfo, EngineReport, SequencesAdmitted
from batchscope.scheduler.kv_cache.sizing import StateCapacity, compute_cache_capacity
from batchscope.scheduler.output import MAX_PROMPT_LOGPROB_ROWS
from batchscope.scheduler.scheduler import Scheduler
from batchscope.settings import Settings
from batchscope.spec_decode.speculative_decoder import SpeculativeDecoder
from batchscope.utils.errors import SetupError
from batchscope.worker.interface import ModelRunner


class CacheBudget(NamedTuple):
    """The memory that is left for the KV cache once the weights are loaded."""

    available_bytes: int
    kv_bytes_per_token: int  # of the model and any draft model together
    state_bytes: int  # for each sequence, if the model has linear attention
    memory_fraction: float = 1  # of `available_bytes`, unless --kv-cache-tokens is given


@dataclass
class LoadedModel[Runner: ModelRunner]:
    """A model with its caches allocated. Engines can be created on it, one after another."""

    runner: Runner
    engine_info: EngineInfo
    num_blocks: int
    num_initial_blocks: int | None
    state_capacity: StateCapacity
    create_step_time_model: Callable[[], StepTimeModel]
    create_speculative_decoder: Callable[[], SpeculativeDecoder | None]


class ModelLoader[Runner: ModelRunner](Protocol):
    """What differs between a real device and a simulated one. Methods may raise SetupError."""

    device_type: str
    model_config: ModelConfig

    def load_weights(self, step_limits: StepLimits) -> CacheBudget: ...

    def allocate_cache(self, num_blocks: int, state_capacity: StateCapacity) -> LoadedModel[Runner]:
        """Called once, after `load_weights`. Returns a model that is ready to serve."""


def load_model[Runner: ModelRunner](
    settings: Settings, loader: ModelLoader[Runner]
) -> LoadedModel[Runner]:
    """Loads the weights, and gives the KV cache the memory that is left."""
    step_limits = compute_step_limits(settings, loader.device_type, loader.model_config)
    budget = loader.load_weights(step_limits)
    num_blocks, state_capacity = compute_cache_capacity(
        available_bytes=budget.available_bytes,
        kv_bytes_per_token=budget.kv_bytes_per_token,
        state_bytes=budget.state_bytes,
        step_limits=step_limits,
        requested_kv_tokens=settings.kv_cache_tokens,
        memory_fraction=budget.memory_fraction,
    )
    return loader.allocate_cache(num_blocks, state_capacity)


def create_engine[Runner: ModelRunner](
    model: LoadedModel[Runner], send_event: Callable[[EngineReport | SequencesAdmitted], None]
) -> Engine:
    """Returns an engine with an empty queue and an empty prefix cache."""
    block_pool = model.state_capacity.create_block_pool(model.num_blocks, model.num_initial_blocks)
    return Engine(
        runner=model.runner,
        scheduler=Scheduler(block_pool, max_batch_size=model.state_capacity.max_sequences),
        step_time_model=model.create_step_time_model(),
        send_event=send_event,
        enable_overlap=model.engine_info.device == "cuda",
        speculative_decoder=model.create_speculative_decoder(),
    )


def compute_step_limits(
    settings: Settings, device_type: str, model_config: ModelConfig
) -> StepLimits:
    context_tokens = settings.max_context or model_config.max_position_embeddings
    if reason := model_config.get_context_rejection_reason(context_tokens):
        raise SetupError(reason)
    max_tokens, max_sequences = settings.get_max_step_size(device_type)
    return StepLimits(
        max_tokens=max_tokens,
        max_sequences=max_sequences,
        max_logit_rows=max_sequences + MAX_PROMPT_LOGPROB_ROWS,
        max_context_tokens=context_tokens,
    )
