"""Each GPU kernel's share of a step, from torch's profiler."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import profile

from batchscope.diagnostics.step_benchmarks import list_timed_steps
from batchscope.diagnostics.timing import time_steps
from batchscope.engine.factory import LoadedModel
from batchscope.worker.model_runner import DeviceModelRunner
from gpu_report.workers.context import StageContext

PROFILED_STEP_COUNT = 2
MIN_LISTED_FRACTION = 0.005
MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class KernelTime:
    """For one step."""

    name: str
    launch_count: float
    microseconds: float
    fraction: float  # of the time of all kernels


def add_kernel_profiles(context: StageContext, model: LoadedModel[DeviceModelRunner]) -> None:
    profiles: dict[str, list[KernelTime]] = {}
    for step_name, (contexts, prompt_tokens) in list_timed_steps(model.engine_info).items():
        profiler = profile()
        time_steps(
            model, contexts, prompt_tokens, step_count=PROFILED_STEP_COUNT, profiler=profiler
        )
        kernel_times = sum_kernel_times(profiler.events(), PROFILED_STEP_COUNT)
        if not kernel_times:
            context.add_text("The profiler recorded no GPU kernels on this device.")
            return
        profiles[step_name] = kernel_times
        context.add_data(kernel_profiles=profiles)
        rows = (
            [
                kernel.name[:MAX_NAME_LENGTH],
                f"{kernel.launch_count:g}",
                kernel.microseconds,
                f"{kernel.fraction:.1%}",
            ]
            for kernel in kernel_times
            if kernel.fraction >= MIN_LISTED_FRACTION
        )
        context.add_table([f"Kernel: {step_name}", "Launches", "Microseconds", "Share"], rows)


def sum_kernel_times(events: Iterable[FunctionEvent], step_count: int) -> list[KernelTime]:
    """The longest total first."""
    durations_by_name: defaultdict[str, list[float]] = defaultdict(list)
    for event in events:
        if event.device_type == DeviceType.CUDA:
            durations_by_name[event.name].append(event.time_range.elapsed_us())
    total_microseconds = sum(map(sum, durations_by_name.values()))
    kernel_times = [
        KernelTime(
            name=name,
            launch_count=len(durations) / step_count,
            microseconds=sum(durations) / step_count,
            fraction=sum(durations) / total_microseconds,
        )
        for name, durations in durations_by_name.items()
    ]
    return sorted(kernel_times, key=lambda kernel: kernel.microseconds, reverse=True)
