"""How a server names its model and hardware, and the price that it assumes for them."""

from batchscope.cost_model.hardware import ASSUMED_USD_PER_HOUR, find_gpu
from batchscope.model.loading.source import ModelSource
from batchscope.protocol import EngineInfo, LoadModelRequest
from batchscope.settings import Settings
from batchscope.simulator.deployment import get_acceptance_rate
from batchscope.telemetry.curves import ServingLabels


def build_serving_labels(
    settings: Settings, load_request: LoadModelRequest, engine_info: EngineInfo
) -> ServingLabels:
    def get_model_label(source: ModelSource) -> str:
        # `display_name` says that weights are random, but a simulated model has none.
        return source.name if engine_info.is_simulated else source.display_name

    draft_label = "lookup" if settings.draft else ""
    if load_request.draft_source:
        draft_label = get_model_label(load_request.draft_source)
    if draft_label and engine_info.is_simulated:
        draft_label += f" ({100 * get_acceptance_rate(settings):g}% assumed right)"
    return ServingLabels(
        model=get_model_label(load_request.source),
        weights=engine_info.formats.weights.name,
        kv_format=engine_info.formats.kv.name,
        device=engine_info.hardware.name,
        draft=draft_label,
    )


def get_model_id(source: ModelSource, engine_info: EngineInfo) -> str:
    """The name in API responses. Clients recognize a simulated server by its suffix."""
    if engine_info.is_simulated:
        return f"{source.name} ({engine_info.hardware.name})"
    return source.name


def get_usd_per_hour(settings: Settings, engine_info: EngineInfo) -> float:
    if settings.usd_per_hour is not None:
        return settings.usd_per_hour
    if settings.simulate:
        return engine_info.gpu_count * find_gpu(settings.simulate).usd_per_hour
    return ASSUMED_USD_PER_HOUR[engine_info.device]
