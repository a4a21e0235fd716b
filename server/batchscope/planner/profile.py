"""The profile file, which `check --save` writes and `plan --profile` reads."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.step_time import (
    AnalyticalStepTimeModel,
    ErrorRanges,
    NonNegativeFloat,
    RatioRange,
    StepTimeConstants,
)
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.planner.replica import ReplicaConfig
from batchscope.utils.errors import SetupError

CREATE_PROFILE_HINT = "Make one with `batchscope check MODEL --save FILE`."
MAX_PROFILE_BYTES = 1 << 20
PositiveSize = Annotated[int, Meta(ge=1, le=1 << 31)]


class MachineProfile(Struct, frozen=True, kw_only=True):
    """Measurements of one model on one machine. The encoded field names are the file format."""

    profile_format: Literal[1]
    model: str
    model_dimensions: tuple[int, ...] = msgspec.field(name="sizes")  # see get_model_dimensions
    device: Literal["cpu", "cuda"]
    dtype: Literal["bfloat16", "float16", "float32"]
    weights: Literal["bfloat16", "float16", "float32", "int8", "int4"]
    kv_format: Literal["bfloat16", "float16", "float32", "int8"]
    hardware: HardwareCeilings  # as measured
    constants: StepTimeConstants
    # The ratio of measured to fitted step time, at the 10th and 90th percentile of the timed steps.
    fit_error_range: RatioRange = msgspec.field(name="spread")
    request_seconds: NonNegativeFloat  # the overhead of a request outside the engine
    # The limits that `serve` would use by default on this machine.
    max_batch_size: PositiveSize
    max_step_tokens: PositiveSize
    kv_tokens: PositiveSize

    def validate_model_and_formats(
        self, model_name: str, model_config: ModelConfig, **formats: str
    ) -> None:
        """Raise SetupError unless `model_config` and `formats` match those that were measured.

        The fitted constants are valid for no others. Each key of `formats` is a field name.
        """
        if get_model_dimensions(model_config) != self.model_dimensions:
            raise SetupError(
                f"The profile was measured with {self.model}, which has other dimensions than "
                f"{model_name}. Plan for that model, or run "
                f"`batchscope check {model_name} --save FILE`."
            )
        for field_name, requested_format in formats.items():
            measured_format = getattr(self, field_name)
            if requested_format not in ("auto", measured_format):
                flag = "--" + field_name.replace("_", "-")
                raise SetupError(
                    f"The profile was measured with {flag} {measured_format}, not "
                    f"{requested_format}. Leave {flag} out, or give it to "
                    "`batchscope check --save` for a new profile."
                )

    def get_formats(self, model_config: ModelConfig) -> ModelFormats:
        return model_config.resolve_formats(self.device, self.dtype, self.weights, self.kv_format)

    def create_replica(self, model_config: ModelConfig) -> ReplicaConfig:
        cost_counter = StepCostCounter(model_config, self.get_formats(model_config))
        low_ratio, high_ratio = self.fit_error_range
        return ReplicaConfig(
            step_time=AnalyticalStepTimeModel(cost_counter, self.hardware, self.constants),
            kv_tokens=self.kv_tokens,
            error_ranges=ErrorRanges(
                tpot=self.fit_error_range,
                ttft=self.fit_error_range,
                tokens_per_s=(1 / high_ratio, 1 / low_ratio),
            ),
            max_batch_size=self.max_batch_size,
            max_step_tokens=self.max_step_tokens,
            request_overhead_seconds=self.request_seconds,
            has_overlap_scheduling=self.device == "cuda",
            has_adaptive_token_budget=True,
        )


def get_model_dimensions(model_config: ModelConfig) -> tuple[int, ...]:
    """Return a model's fingerprint, which is equal for a checkpoint and its built-in config."""
    heads = model_config.heads
    return (
        model_config.parameter_count,
        len(model_config.layers),
        model_config.hidden_size,
        heads.num_query_heads,
        heads.num_kv_heads,
        heads.head_dim,
    )


def read_profile(path: Path) -> MachineProfile:
    """Raises SetupError if the file at `path` is unreadable or not a valid profile."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_PROFILE_BYTES).decode("utf-8-sig")
        profile = msgspec.json.decode(text, type=MachineProfile)
        hardware = profile.hardware
        min_ceiling = min(
            hardware.flops, hardware.bandwidth, hardware.memory, hardware.attention_flops or 1
        )
        if not min_ceiling >= 1:
            raise ValueError("a ceiling of its hardware is not above 0")
    except OSError as error:
        raise SetupError(
            f"Cannot read the profile {path}: {error.strerror}. {CREATE_PROFILE_HINT}"
        ) from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise SetupError(
            f"{path} is not a profile, or is damaged: {error}. {CREATE_PROFILE_HINT}"
        ) from None
    return profile


def validate_profile_path(path: Path) -> None:
    """Raise SetupError if `path` is not writable, or is a non-empty file other than a profile.

    Call this before measuring, so that no measurement is lost.
    """
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"Cannot write {path}. Give --save a file in a writable directory.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"profile_format"' not in file.read(MAX_PROFILE_BYTES):
                raise SetupError(f"{path} is not a profile. Give --save another name.")


def save_profile(profile: MachineProfile, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}. Give another --save.") from None
