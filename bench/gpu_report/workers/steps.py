"""One model in one number format: its checks, its step times, and each kernel's share of them."""

from batchscope.diagnostics.step_benchmarks import (
    load_model_for_timing,
    measure_step_speeds,
    verify_backend,
)
from batchscope.model.loading.source import find_model
from batchscope.protocol import LoadModelRequest
from batchscope.settings import KvFormat, Settings, WeightFormat
from gpu_report.workers.context import StageContext
from gpu_report.workers.device import open_default_device, select_model
from gpu_report.workers.kernel_profile import add_kernel_profiles
from gpu_report.workers.tables import add_check_table, add_speed_table, require_checks_passed


def run(
    context: StageContext,
    weights: WeightFormat = "auto",
    kv_format: KvFormat = "auto",
    model_option: str | None = None,
) -> None:
    """`model_option` is the field of `Options` that names the model, if it is not the main one."""
    device = open_default_device()
    if model_option:
        source = find_model(getattr(context.options, model_option))
    else:
        source = select_model(context.options, device)
    settings = Settings(weights=weights, kv_format=kv_format)

    checks, _ = verify_backend(settings, device, source.model_config)
    context.add_data(model=source.display_name, checks=checks)
    add_check_table(context, "Check", checks)

    model = load_model_for_timing(settings, device, LoadModelRequest(source))
    speeds, hardware = measure_step_speeds(model)
    context.add_data(formats=model.engine_info.formats, hardware=hardware, rows=speeds)
    context.add_text(f"{source.display_name}, {model.engine_info.formats}, on {hardware.name}.")
    add_speed_table(context, speeds)

    add_kernel_profiles(context, model)
    require_checks_passed(checks)
