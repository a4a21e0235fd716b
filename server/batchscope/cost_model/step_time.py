"""An analytical model of step time: the counted FLOPs and bytes, and a few fitted constants."""

import functools
import math
import operator
import tomllib
from importlib.resources import files
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, astuple, replace

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import GpuDatasheet, HardwareCeilings
from batchscope.cost_model.interface import StepTimePrediction
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import OpCost, StepWorkload
from batchscope.utils.errors import SetupError

PositiveFloat = Annotated[float, Meta(ge=1e-6, le=1e6)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]
RatioRange = tuple[PositiveFloat, PositiveFloat]
NVLINK_BANDWIDTH_THRESHOLD = 100e9  # any slower link is PCIe
PCIE_LATENCY_FACTOR = 3  # times NVLink's. Assumed: no published run used PCIe.


class StepTimeConstants(Struct, frozen=True, forbid_unknown_fields=True):
    """How close an engine comes to a device's ceilings. The names are the keys of a profile."""

    # The fractions of the peak bandwidth and the peak FLOP/s that matmuls reach.
    bandwidth: PositiveFloat
    flops: PositiveFloat
    # The p of the p-norm that combines memory and compute time: 1 adds them, high takes the larger.
    overlap: Annotated[float, Meta(ge=0.5, le=16)]
    # The same two fractions, for attention.
    kv_bandwidth: PositiveFloat
    attention_flops: PositiveFloat
    # The time to launch one layer's kernels, whatever their size.
    layer_seconds: NonNegativeFloat
    # How often a layer reads or writes each token's hidden state, outside its matmuls.
    residual_passes: NonNegativeFloat
    # For each output token: sampling, and the host's work.
    output_token_seconds: NonNegativeFloat = msgspec.field(name="reply_seconds")
    # For each prefill chunk, whatever its length.
    prompt_seconds: NonNegativeFloat = 0
    # The fraction of a shared prefix that each further sequence reads again.
    shared_reads: NonNegativeFloat = 1
    # An all-reduce's latency for each doubling of the GPUs, and its fraction of the link's rate.
    all_reduce_seconds: NonNegativeFloat = 0
    link: PositiveFloat = 1
    # The efficiency of the experts' many small matmuls, relative to dense ones.
    expert_bandwidth: PositiveFloat = 1
    expert_flops: PositiveFloat = 1
    # For each MoE layer: selecting the experts, and grouping the rows by expert.
    routing_seconds: NonNegativeFloat = 0


class ErrorRanges(Struct, frozen=True):
    """The 10th and 90th percentiles of measured / predicted, on runs held out of the fit."""

    tpot: RatioRange
    ttft: RatioRange
    tokens_per_s: RatioRange


class FittedParameters(Struct, frozen=True):
    constants: StepTimeConstants
    dense: ErrorRanges
    experts: ErrorRanges


PUBLISHED_FIT = msgspec.convert(
    tomllib.loads(files(__package__).joinpath("fitted.toml").read_text()), FittedParameters
)


class AnalyticalStepTimeModel:
    """A StepTimeModel with fixed constants. `cost_counter` counts one GPU's shard of the model."""

    def __init__(
        self,
        cost_counter: StepCostCounter,
        hardware: HardwareCeilings,
        constants: StepTimeConstants,
        tp_size: int = 1,
        link_bandwidth: float = math.inf,
    ) -> None:
        self.cost_counter = cost_counter
        self.hardware = hardware
        self.constants = constants
        self.tp_size = tp_size
        self.link_bandwidth = link_bandwidth
        # A step's time is a sum of three terms: for its tokens, its logit rows and its contexts.
        self._get_layer_seconds = functools.cache(self._compute_layer_seconds)
        self._get_lm_head_seconds = functools.cache(self._compute_lm_head_seconds)
        self._attention_rates_within_window = self._compute_attention_rates(is_past_window=False)
        self._attention_rates_past_window = self._compute_attention_rates(is_past_window=True)

    @classmethod
    def from_gpu(
        cls,
        model_config: ModelConfig,
        gpu: GpuDatasheet,
        tp_size: int = 1,
        weight_format: str = "auto",
        kv_format: str = "auto",
        dtype: str = "auto",
    ) -> "AnalyticalStepTimeModel":
        """A reference engine on `tp_size` of these GPUs, by the fit to published benchmarks."""
        formats = resolve_planned_formats(model_config, gpu, weight_format, kv_format, dtype)
        return cls(
            cost_counter=StepCostCounter(model_config.shard(tp_size), formats),
            hardware=gpu.get_ceilings_for_formats(formats),
            constants=PUBLISHED_FIT.constants,
            tp_size=tp_size,
            link_bandwidth=gpu.link_bandwidth,
        )

    def predict_seconds(self, workload: StepWorkload) -> float:
        attention_rates = self._attention_rates_within_window
        if workload.out_of_window_pair_count > 0:
            attention_rates = self._attention_rates_past_window
        attention_seconds = sum(map(operator.mul, attention_rates, astuple(workload)))
        layer_seconds = self._get_layer_seconds(workload.token_count)
        lm_head_seconds = self._get_lm_head_seconds(workload.logit_row_count)
        return layer_seconds + lm_head_seconds + attention_seconds

    def predict_breakdown(self, workload: StepWorkload) -> StepTimePrediction:
        """The model is not linear, so each part is what it adds to the parts before it."""
        total_seconds = self.predict_seconds(workload)
        one_row = StepWorkload(decode_row_count=1, logit_row_count=1)
        fixed_seconds = min(total_seconds, self.predict_seconds(one_row))
        row_count = workload.decode_row_count + workload.draft_token_count
        if not row_count:
            prefill_seconds = total_seconds - fixed_seconds
            return StepTimePrediction(fixed=fixed_seconds, rows=0.0, kv=0.0, prompt=prefill_seconds)

        rows_without_context = StepWorkload(
            decode_row_count=workload.decode_row_count,
            draft_token_count=workload.draft_token_count,
            logit_row_count=row_count,
        )
        seconds_with_rows = min(total_seconds, self.predict_seconds(rows_without_context))
        decode_seconds = total_seconds
        if workload.prefill_tokens:
            decode_seconds = min(total_seconds, self.predict_seconds(workload.decode_workload))
        return StepTimePrediction(
            fixed=fixed_seconds,
            rows=seconds_with_rows - fixed_seconds,
            kv=decode_seconds - seconds_with_rows,
            prompt=total_seconds - decode_seconds,
        )

    def observe_step(self, workload: StepWorkload, measured_seconds: float) -> None:
        """Does nothing: the constants are fixed."""

    def compute_all_reduce_seconds(self, token_count: int) -> float:
        """At the link's full rate. Attention and the MLP each end in an all-reduce of the hidden
        states, in which a GPU sends all but its own part of them twice."""
        reduced_bytes = 2 * self._count_hidden_state_bytes(token_count)
        sent_bytes = reduced_bytes * 2 * (self.tp_size - 1) / self.tp_size
        return sent_bytes / self.link_bandwidth

    def _count_hidden_state_bytes(self, token_count: int) -> int:
        """Summed over the layers."""
        model_config = self.cost_counter.model_config
        row_count = len(model_config.layers) * token_count
        return self.cost_counter.formats.activations.count_bytes(
            row_count, model_config.hidden_size
        )

    def _compute_matmul_seconds(
        self, cost: OpCost, peak_flops: float, is_expert: bool = False
    ) -> float:
        constants = self.constants
        compute_seconds = cost.flops / (peak_flops * constants.flops)
        memory_seconds = cost.total_bytes / (self.hardware.bandwidth * constants.bandwidth)
        if is_expert:
            compute_seconds /= constants.expert_flops
            memory_seconds /= constants.expert_bandwidth
        exponent = constants.overlap
        return (compute_seconds**exponent + memory_seconds**exponent) ** (1 / exponent)

    def _compute_layer_seconds(self, token_count: int) -> float:
        """Everything in the decoder layers except attention."""
        cost_counter = self.cost_counter
        constants = self.constants
        seconds = 0.0
        for linear, count in cost_counter.linear_counts.items():
            cost = linear.compute_cost(token_count, cost_counter.formats)
            is_expert = linear.num_experts > 1
            seconds += count * self._compute_matmul_seconds(cost, self.hardware.flops, is_expert)
            if is_expert and linear.is_gated:  # an MoE layer has one such matrix
                seconds += count * constants.routing_seconds

        layer_count = len(cost_counter.model_config.layers)
        seconds += layer_count * constants.layer_seconds
        hidden_state_bytes = self._count_hidden_state_bytes(token_count)
        seconds += constants.residual_passes * hidden_state_bytes / self.hardware.bandwidth

        all_reduce_latency = constants.all_reduce_seconds
        if self.link_bandwidth <= NVLINK_BANDWIDTH_THRESHOLD:
            all_reduce_latency *= PCIE_LATENCY_FACTOR
        seconds += 2 * layer_count * all_reduce_latency * math.log2(self.tp_size)
        return seconds + self.compute_all_reduce_seconds(token_count) / constants.link

    def _compute_lm_head_seconds(self, row_count: int) -> float:
        lm_head = self.cost_counter.lm_head
        formats = self.cost_counter.formats
        peak_flops = self.hardware.flops
        # With FP8 weights the LM head stays in 16 bits, so it has attention's peak.
        if (
            self.hardware.attention_flops
            and lm_head.get_weight_format(formats) == formats.activations
        ):
            peak_flops = self.hardware.attention_flops
        cost = lm_head.compute_cost(row_count, formats)
        matmul_seconds = self._compute_matmul_seconds(cost, peak_flops)
        return matmul_seconds + row_count * self.constants.output_token_seconds

    def _compute_attention_rates(self, is_past_window: bool) -> list[float]:
        """The seconds that one unit of each StepWorkload field adds, in the order of `astuple`.
        Attention's cost is linear in the fields, with other rates once a context has outgrown a
        sliding window."""
        constants = self.constants
        hardware = self.hardware
        flops_per_second = (hardware.attention_flops or hardware.flops) * constants.attention_flops
        bytes_per_second = hardware.bandwidth * constants.kv_bandwidth

        def compute_seconds(workload: StepWorkload) -> float:
            cost = self.cost_counter.compute_attention_cost(workload)
            return cost.flops / flops_per_second + cost.total_bytes / bytes_per_second

        baseline = StepWorkload(out_of_window_pair_count=int(is_past_window))
        rates = []
        for field_name, value in asdict(baseline).items():
            increased = replace(baseline, **{field_name: value + 1})
            rate = compute_seconds(increased) - compute_seconds(baseline)
            if increased.shared_context_tokens:
                rate *= 1 - min(1, constants.shared_reads)
            if increased.prefill_sequence_count:
                rate += constants.prompt_seconds
            rates.append(rate)
        return rates


def resolve_planned_formats(
    model_config: ModelConfig, gpu: GpuDatasheet, weight_format: str, kv_format: str, dtype: str
) -> ModelFormats:
    """`auto` weights keep the checkpoint's format. Asking for FP8 weights also makes an `auto` KV
    cache FP8, as in the published benchmarks."""
    if weight_format == "fp8" and kv_format == "auto":
        kv_format = "fp8"
    if weight_format == "auto" and model_config.checkpoint_format:
        weight_format = model_config.checkpoint_format
    for flag, format_name in (("--weights", weight_format), ("--kv-format", kv_format)):
        if format_name == "bfloat16" and format_name not in gpu.flops_by_dtype:
            raise SetupError(f"The {gpu.name} has no bfloat16. Give {flag} auto for its 16 bits.")
    return model_config.resolve_formats("cuda", gpu.resolve_dtype(dtype), weight_format, kv_format)
