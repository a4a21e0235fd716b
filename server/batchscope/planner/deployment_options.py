"""The candidates that `plan` compares: a model, on a GPU, in a number format, at a price."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

from msgspec import Struct

from batchscope.cost_model.hardware import GpuDatasheet
from batchscope.cost_model.memory import find_min_tp_size
from batchscope.cost_model.step_time import AnalyticalStepTimeModel, resolve_planned_formats
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import FP8, ModelFormats
from batchscope.planner.ceilings import CeilingPlanner
from batchscope.planner.profile import MachineProfile
from batchscope.planner.replica import ReplicaConfig, create_reference_replica
from batchscope.utils.errors import SetupError

GPUS_PER_NODE = 8


class ReplicaLimitOverrides(TypedDict, total=False):
    """The fields of `ReplicaConfig` that command-line flags set."""

    max_batch_size: int
    max_step_tokens: int
    kv_tokens: int


@dataclass(frozen=True)
class DeploymentOption:
    """One way to host a model, before the tensor-parallel size and replica count are chosen."""

    model_name: str
    model_config: ModelConfig
    hardware_source: GpuDatasheet | MachineProfile
    weight_format: str
    kv_format: str
    dtype: str
    usd_per_gpu_hour: float
    is_price_assumed: bool
    limit_overrides: ReplicaLimitOverrides = field(default_factory=ReplicaLimitOverrides)

    @property
    def gpu_name(self) -> str:
        if isinstance(self.hardware_source, MachineProfile):
            return self.hardware_source.hardware.name
        return self.hardware_source.name

    @property
    def formats(self) -> ModelFormats:
        if isinstance(self.hardware_source, MachineProfile):
            return self.hardware_source.get_formats(self.model_config)
        return resolve_planned_formats(
            self.model_config, self.hardware_source, self.weight_format, self.kv_format, self.dtype
        )

    @property
    def default_tp_sizes(self) -> list[int]:
        """The valid tensor-parallel sizes within one node. A profile describes a single device."""
        max_tp_size = GPUS_PER_NODE if isinstance(self.hardware_source, GpuDatasheet) else 1
        return [tp_size for tp_size in self.model_config.valid_tp_sizes if tp_size <= max_tp_size]

    def filter_tp_sizes(self, tp_sizes: Sequence[int]) -> list[int]:
        """Return the `tp_sizes` that can shard the model's heads. Raise SetupError if none can."""
        valid_tp_sizes = list(filter(self.model_config.can_shard, tp_sizes))
        if not valid_tp_sizes:
            # Raises an error that lists the valid sizes.
            self.model_config.shard(tp_sizes[0], self.model_name)
        return valid_tp_sizes

    def create_replica(
        self, tp_size: int, sequence_tokens: int, shared_prefix_tokens: int = 0
    ) -> ReplicaConfig:
        """Return a replica whose KV capacity is counted for sequences of about `sequence_tokens`,
        of which `shared_prefix_tokens` are common to all."""
        if isinstance(self.hardware_source, MachineProfile):
            replica = self.hardware_source.create_replica(self.model_config)
            return replace(replica, **self.limit_overrides)
        step_time = AnalyticalStepTimeModel.from_gpu(
            model_config=self.model_config,
            gpu=self.hardware_source,
            tp_size=tp_size,
            weight_format=self.weight_format,
            kv_format=self.kv_format,
            dtype=self.dtype,
        )
        replica = create_reference_replica(step_time, sequence_tokens, shared_prefix_tokens)
        overrides = self.limit_overrides.copy()
        if "kv_tokens" in overrides:  # an override cannot exceed the GPU's memory
            overrides["kv_tokens"] = min(overrides["kv_tokens"], replica.kv_tokens)
        return replace(replica, **overrides)

    def create_ceiling_planner(
        self,
        tp_size: int,
        context_tokens: int,
        tpot_ms: float | None,
        shared_prefix_tokens: int = 0,
    ) -> CeilingPlanner:
        step_time = self.create_replica(tp_size, context_tokens + 1).step_time
        return CeilingPlanner(
            cost_counter=step_time.cost_counter,
            hardware=step_time.hardware,
            context_tokens=context_tokens,
            usd_per_hour=tp_size * self.usd_per_gpu_hour,
            target_tpot_ms=tpot_ms or math.inf,
            all_reduce_seconds_per_user=step_time.compute_all_reduce_seconds(1),
            shared_prefix_tokens=shared_prefix_tokens,
        )

    def find_min_gpu_count(self, sequence_tokens: int) -> int | None:
        """Return the minimum GPU count that holds the weights and one sequence of
        `sequence_tokens`, or None if no valid count does."""
        if isinstance(self.hardware_source, MachineProfile):
            memory_bytes = self.hardware_source.hardware.memory
        else:
            memory_bytes = self.hardware_source.memory_bytes
        gpu_count = find_min_tp_size(
            self.model_config,
            self.formats,
            memory_bytes,
            get_required_bytes=lambda cost_counter: cost_counter.count_kv_bytes(sequence_tokens),
        )
        if isinstance(self.hardware_source, MachineProfile) and gpu_count != 1:
            return None  # a profile describes a single device
        return gpu_count

    def describe_memory_shortage(self, tp_size: int, sequence_tokens: int) -> str | None:
        """Return why `tp_size` GPUs cannot hold one sequence of `sequence_tokens`, or None if the
        sequence fits."""
        kv_tokens = self.create_replica(tp_size, sequence_tokens).kv_tokens
        if kv_tokens >= sequence_tokens:
            return None
        min_gpu_count = self.find_min_gpu_count(sequence_tokens)
        if min_gpu_count and min_gpu_count <= tp_size:
            return (
                f"the KV cache holds {kv_tokens:,} tokens, "
                f"and one request needs {sequence_tokens:,}"
            )
        weight_bytes = self.create_replica(1, sequence_tokens).step_time.cost_counter.weight_bytes
        if min_gpu_count:
            requirement = f"{min_gpu_count} GPUs; give --tp {min_gpu_count}"
        else:
            requirement = "more memory; try fewer bits"
        return f"the weights ({weight_bytes / 1e9:,.1f} GB) and one request need {requirement}"

    def list_unsupported_features(self, tp_size: int) -> list[str]:
        """Return the features of this deployment that `batchscope serve` lacks for any model."""
        features = []
        if tp_size > 1:
            features.append("several GPUs in a replica")
        if FP8.name in (self.weight_format, self.kv_format):
            features.append("FP8")
        return features

    def describe_unsupported_features(self, tp_size: int) -> str | None:
        features = self.list_unsupported_features(tp_size)
        if not features:
            return None
        return f"`batchscope serve` cannot run {' or '.join(features)}: use another engine."

    def get_serve_rejection_reason(self, tp_size: int, context_tokens: int) -> str | None:
        """Return why `batchscope serve` cannot run this deployment, or None if it can.

        An FP8 checkpoint is not a reason: `serve` loads it into another 8-bit format.
        """
        max_context_tokens = max(context_tokens, self.model_config.max_position_embeddings)
        if reason := self.model_config.get_rejection_reason(max_context_tokens):
            return reason
        return self.describe_unsupported_features(tp_size)


class RejectedOption(Struct, frozen=True):
    """A deployment that cannot serve the load. The field names are keys of `plan --json`."""

    model: str
    gpu: str
    weights: str
    reason: str


def partition_deployments(
    deployments: Sequence[DeploymentOption],
    tp_sizes: Sequence[int],
    sequence_tokens: int,
    length_flag_names: str,
) -> tuple[list[DeploymentOption], list[RejectedOption]]:
    """Split `deployments` into those that support sequences of `sequence_tokens` and the rejected.

    `length_flag_names` are the flags that set `sequence_tokens`, for the rejection reason. Raises
    SetupError if every deployment is rejected.
    """
    # Deduplicated by resolved formats, because `auto` can equal a format that is also listed.
    accepted: dict[tuple[str, str, ModelFormats], DeploymentOption] = {}
    rejected_options = []
    for deployment in deployments:
        weight_format = deployment.weight_format  # reported if the formats cannot be resolved
        try:
            weight_format = deployment.formats.weights.name
            deployment.filter_tp_sizes(tp_sizes or [1])
            max_context_tokens = deployment.model_config.max_context_tokens
            if sequence_tokens > max_context_tokens:
                raise SetupError(
                    f"{deployment.model_name}'s context is {max_context_tokens} tokens. "
                    f"Lower {length_flag_names}."
                )
            key = (deployment.model_name, deployment.gpu_name, deployment.formats)
            accepted.setdefault(key, deployment)
        except SetupError as error:
            rejected_options.append(
                RejectedOption(
                    model=deployment.model_name,
                    gpu=deployment.gpu_name,
                    weights=weight_format,
                    reason=str(error).rstrip("."),
                )
            )
    if not accepted:
        raise SetupError(f"{rejected_options[0].reason}.")
    return list(accepted.values()), rejected_options
