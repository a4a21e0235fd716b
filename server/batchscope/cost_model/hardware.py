"""The roofline ceilings of a device, and the datasheets of known GPUs (gpus.toml)."""

import re
import tomllib
from importlib.resources import files

import msgspec
from msgspec.structs import replace

from batchscope.model_config.formats import FLOAT_FORMATS, FP8, ModelFormats
from batchscope.utils.errors import SetupError

_GPU_TABLE = tomllib.loads(files(__package__).joinpath("gpus.toml").read_text())
# Default prices, for when the user gives none. Output always labels them as assumed.
ASSUMED_USD_PER_HOUR = {"cpu": 0.10, "cuda": 3.00}
GIB = 1 << 30
MIN_UNCACHEABLE_BYTES = 200e6  # data of this size does not fit in a processor's caches


class HardwareCeilings(msgspec.Struct, frozen=True, omit_defaults=True):
    """A device's peak compute rate, memory bandwidth and memory capacity."""

    name: str
    flops: float  # FLOP/s
    bandwidth: float  # bytes per second
    memory: float  # bytes
    # FLOP/s in attention, if attention computes in a different format than the linear layers.
    attention_flops: float | None = None

    @property
    def ridge_point(self) -> float:
        """The arithmetic intensity, in FLOPs per byte, above which an op is compute-bound."""
        return self.flops / self.bandwidth

    def with_observed_bandwidth(self, weight_bytes: int, seconds: float) -> "HardwareCeilings":
        """Raise `bandwidth` if a step that read `weight_bytes` in `seconds` exceeded it.

        Reading weights that do not fit in a cache measures bandwidth as well as the startup probe
        does, and on a shared machine the probe may have run under contention."""
        if weight_bytes >= MIN_UNCACHEABLE_BYTES and weight_bytes / seconds > self.bandwidth:
            return replace(self, bandwidth=weight_bytes / seconds)
        return self

    def __str__(self) -> str:
        rates = f"{self.bandwidth / 1e9:,.0f} GB/s, {self.flops / 1e12:,.4g} TFLOP/s"
        if self.attention_flops:
            rates += f" ({self.attention_flops / 1e12:,.4g} in attention)"
        return f"{rates}, ridge at {self.ridge_point:.0f} FLOPs per byte"


class GpuDatasheet(msgspec.Struct, frozen=True):
    """The published specifications of a GPU."""

    name: str
    flops_by_dtype: dict[str, float]  # FLOP/s in each number format that the GPU supports
    bandwidth: float  # bytes per second
    memory_bytes: float
    link_bandwidth: float  # bytes per second to a peer GPU, in each direction
    usd_per_hour: float  # an assumed price

    def resolve_dtype(self, requested_dtype: str = "auto") -> str:
        """The dtype that `serve` would use on this GPU. Raises SetupError if the GPU does not
        support `requested_dtype`."""
        if requested_dtype == "auto":
            return "bfloat16" if "bfloat16" in self.flops_by_dtype else "float16"
        if requested_dtype not in self.flops_by_dtype:
            raise SetupError(
                f"The {self.name} has no {requested_dtype}. Use --dtype {self.resolve_dtype()}."
            )
        return requested_dtype

    def get_ceilings(self, dtype: str = "auto") -> HardwareCeilings:
        return HardwareCeilings(
            name=self.name,
            flops=self.flops_by_dtype[self.resolve_dtype(dtype)],
            bandwidth=self.bandwidth,
            memory=self.memory_bytes,
        )

    def get_ceilings_for_formats(self, formats: ModelFormats) -> HardwareCeilings:
        """Matmuls with FP8 weights run at the FP8 rate if the GPU has one. All other weights are
        first converted to the activation format, and run at that format's rate."""
        ceilings = self.get_ceilings(formats.activations.name)
        if formats.weights != FP8 or FP8.name not in self.flops_by_dtype:
            return ceilings
        return replace(
            ceilings, flops=self.flops_by_dtype[FP8.name], attention_flops=ceilings.flops
        )

    def with_overrides(
        self, tflops: float | None, gbps: float | None, memory_gb: float | None
    ) -> "GpuDatasheet":
        """A copy in which each argument that is set replaces the datasheet's value."""
        datasheet = self
        if tflops or gbps or memory_gb:
            datasheet = replace(datasheet, name=f"{self.name} (changed)")
        if tflops:
            flops_by_dtype = dict.fromkeys(FLOAT_FORMATS, tflops * 1e12)
            datasheet = replace(datasheet, flops_by_dtype=flops_by_dtype)
        if gbps:
            datasheet = replace(datasheet, bandwidth=gbps * 1e9)
        if memory_gb:
            datasheet = replace(datasheet, memory_bytes=memory_gb * 1e9)
        return datasheet


def find_gpu(name: str) -> GpuDatasheet:
    """Look up a key of gpus.toml, ignoring case. Raises SetupError if `name` is unknown."""
    entry = _GPU_TABLE.get(name.lower())
    if not entry:
        raise SetupError(f"Unknown GPU {name!r}. Known: {', '.join(GPU_CEILINGS)}.")
    return GpuDatasheet(
        name=name.lower(),
        flops_by_dtype={dtype: tflops * 1e12 for dtype, tflops in entry["tflops"].items()},
        bandwidth=entry["gbps"] * 1e9,
        memory_bytes=entry["gib"] * GIB,
        link_bandwidth=entry["link_gbps"] * 1e9,
        usd_per_hour=entry["usd_per_hour"],
    )


GPU_CEILINGS = {name: find_gpu(name).get_ceilings() for name in _GPU_TABLE}


def find_datasheet_ceilings(device_name: str, dtype: str = "auto") -> HardwareCeilings | None:
    """The ceilings of the GPU that the CUDA driver calls `device_name`, or None if unknown."""
    for name, entry in _GPU_TABLE.items():
        if re.search(entry["device"], device_name):
            return find_gpu(name).get_ceilings(dtype)
    return None
