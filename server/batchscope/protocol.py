"""The messages between the HTTP process and the engine process. Imports no torch.

Start-up is StartEngineRequest, EngineHandshake, LoadModelRequest and EngineInfo, in that order.
After that the HTTP process sends commands, and the engine sends a report for each step.
Timestamps are from `time.monotonic`, which the two processes share.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.interface import StepTimePrediction
from batchscope.model.loading.source import ModelSource
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepWorkload
from batchscope.scheduler.sequence import SamplingParams
from batchscope.settings import Settings

MAX_LOGPROBS = 20
SIMULATED_BACKEND = "simulated"
SequencePhase = Literal["prefill", "decode", "preempted"]


# To the engine


class StartEngineRequest(Struct, tag=True):
    settings: Settings


class LoadModelRequest(Struct, tag=True):
    source: ModelSource
    adapter_directory: str | None = None  # of a LoRA adapter
    padding_token_ids: list[int] = []  # rows of the LM head that are no token, and never sampled
    draft_source: ModelSource | None = None
    vocabulary: list[bytes] = []  # each token's bytes, for structured output


class AddSequenceRequest(Struct, tag=True):
    sequence_id: int
    token_ids: bytearray  # int32: the prompt, and after a restart the output so far
    num_prompt_tokens: int
    sampling_params: SamplingParams
    request_id: int = 0  # the same for all sequences of one HTTP request
    arrival_time: float = 0.0  # when it was submitted; a simulated step cannot start earlier
    num_prompt_logprobs: int = 0  # prompt logprobs that were returned before a restart


class AbortSequenceRequest(Struct, tag=True):
    sequence_id: int


class SetLimitsRequest(Struct, tag=True):
    """Lowers the scheduler's limits, for the demo. None restores a limit."""

    max_batch_size: int | None = None
    kv_tokens: int | None = None


EngineCommand = AddSequenceRequest | AbortSequenceRequest | SetLimitsRequest


# From the engine


class EngineHandshake(Struct, tag=True):
    """The device is open. The default model depends on its type."""

    device: str


class DraftModelInfo(Struct):
    formats: ModelFormats
    hardware: HardwareCeilings


class EngineInfo(Struct, tag="Ready"):
    """The loaded engine's configuration. Its keys and tag are public in `check --json`."""

    device: str
    backend: str
    dtype: str
    formats: ModelFormats
    hardware: HardwareCeilings  # measured, or the sum of the simulated GPUs' datasheets
    max_model_len: int = msgspec.field(name="context")
    kv_tokens: int
    max_batch_size: int
    max_step_seconds: float = msgspec.field(name="longest_step")  # an estimate, for the watchdog
    draft: DraftModelInfo | None = None
    gpu_count: int = msgspec.field(name="gpus", default=1)

    @property
    def is_simulated(self) -> bool:
        """Whether step times and ceilings are modelled, and must be labelled as simulated."""
        return self.backend == SIMULATED_BACKEND

    @property
    def has_logits(self) -> bool:
        """Whether the engine can return logprobs and enforce grammars."""
        return not self.is_simulated


class EngineStartFailed(Struct, tag=True):
    """The settings or the model were rejected. `message` is for the user."""

    message: str


class EngineCrashed(Struct, tag=True):
    cause: str


class SequencesAdmitted(Struct, tag=True):
    """Sent before these sequences' first step, so that a crash can be attributed to them."""

    sequence_ids: list[int]


class FirstAdmission(Struct, array_like=True):
    """A sequence left the queue for the first time."""

    sequence_id: int
    timestamp: float
    num_cached_tokens: int  # prefix cache hits


class Logprob(Struct, array_like=True):
    token_id: int
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


class TokenProbabilities(Struct):
    """For the playground: the likeliest next tokens, before and after temperature and filters."""

    token_ids: list[int]
    raw_probabilities: list[float]
    processed_probabilities: list[float]
    candidate_count: int  # tokens that top-k, top-p and min-p leave
    sampled_token_ids: list[int]  # repeated samples from the processed distribution


class SequenceOutput(Struct, array_like=True, omit_defaults=True):
    """One token, some prompt logprobs, or an error."""

    sequence_id: int
    token_id: int | None = None
    finish_reason: str | None = None  # stop, length or error
    num_cached_tokens: int = 0  # set with the first token
    logprobs: list[Logprob] = []  # of prompt tokens, and then of `token_id`
    probabilities: TokenProbabilities | None = None
    error: str | None = None


class DraftPassRecord(Struct, array_like=True):
    """One forward pass of a draft model. The fields are as in StepRecord."""

    workload: StepWorkload
    seconds: float
    attention_seconds: float | None
    predicted: StepTimePrediction


class StepRecord(Struct, array_like=True):
    """What one step computed, and how long it took."""

    workload: StepWorkload
    seconds: float  # of the forward pass and sampling
    host_seconds: float  # before the step, in which the device waited for the host
    attention_seconds: float | None
    predicted: StepTimePrediction  # from before the step-time model observed this step
    is_out_of_blocks: bool  # a sequence waited for KV blocks
    is_batch_full: bool = False  # a sequence waited because max_batch_size was reached
    draft_passes: list[DraftPassRecord] = []  # their time is not in `seconds`

    @property
    def total_device_seconds(self) -> float:
        return self.seconds + sum(draft_pass.seconds for draft_pass in self.draft_passes)


class EngineReport(Struct, tag=True, omit_defaults=True):
    """What happened since the last report. Sent after each step, and as a heartbeat while idle."""

    timestamp: float = 0.0
    step: StepRecord | None = None
    outputs: list[SequenceOutput] = []  # several for a sequence whose draft tokens were accepted
    kv_cache_usage: float = 0.0
    phase_changes: list[tuple[int, SequencePhase]] = []  # by sequence id
    first_admissions: list[FirstAdmission] = []


EngineEvent = (
    EngineHandshake
    | EngineInfo
    | EngineStartFailed
    | EngineCrashed
    | SequencesAdmitted
    | EngineReport
)

encode_message = msgspec.msgpack.Encoder().encode
decode_start_request = msgspec.msgpack.Decoder(StartEngineRequest).decode
decode_load_request = msgspec.msgpack.Decoder(LoadModelRequest).decode
decode_command = msgspec.msgpack.Decoder(EngineCommand).decode
decode_event = msgspec.msgpack.Decoder(EngineEvent).decode
