"""A fake engine process for a real EngineSupervisor. It can crash thousands of times a second."""

from array import array

from batchscope.cost_model.hardware import GPU_CEILINGS
from batchscope.model.loading.fingerprint import CheckpointFingerprint
from batchscope.model.loading.source import ModelSource, find_model_config
from batchscope.model_config.formats import ModelFormats
from batchscope.protocol import (
    AbortSequenceRequest,
    AddSequenceRequest,
    EngineInfo,
    EngineReport,
    LoadModelRequest,
    SequenceOutput,
    SequencesAdmitted,
)
from batchscope.settings import Settings
from batchscope.supervisor.engine_client import EngineDeadError
from batchscope.supervisor.supervisor import EngineSupervisor

LOAD_REQUEST = LoadModelRequest(ModelSource("smollm2-135m", find_model_config("smollm2-135m")))
ENGINE_INFO = EngineInfo(
    device="cpu",
    backend="cpu",
    dtype="float32",
    formats=ModelFormats.from_dtype("float32"),
    hardware=GPU_CEILINGS["h100-sxm"],
    max_model_len=10**6,
    kv_tokens=10**6,
    max_batch_size=1,
    max_step_seconds=0.0,
)


class NoSequencesLeftError(Exception):
    """Ends `EngineSupervisor.run`, which otherwise runs until it is cancelled."""


class FakeEngineClient:
    """Replaces EngineClient, and runs the engine's steps inside `receive`.

    Each token id is the length of its sequence so far, so a missing or repeated token is visible.
    """

    can_send = True

    def __init__(self, max_batch_size=1):
        self.supervisor = EngineSupervisor(
            settings=Settings(),
            engine_client=self,
            load_request=LOAD_REQUEST,
            engine_info=ENGINE_INFO,
            weights_fingerprint=CheckpointFingerprint(None, None),
        )
        self.max_batch_size = max_batch_size
        self.restart_settings = None
        self.running = {}  # AddSequenceRequest by sequence id
        self.waiting = {}
        self.aborted_ids = []
        self.step_count = 0
        self.was_busy = True
        self.before_step = lambda: None

        self.crash_steps = []  # one crash per entry, regardless of the running sequences
        self.crash_length_by_id = {}  # a sequence crashes the engine at this length
        self.crash_on_arrival_ids = set()

    async def start(self, settings):
        self.restart_settings = settings
        self.running = {}
        self.waiting = {}
        return self

    async def receive_during_startup(self):
        return ENGINE_INFO

    async def close(self):
        pass

    def send(self, message):
        if isinstance(message, AddSequenceRequest):
            self.waiting[message.sequence_id] = message
        elif isinstance(message, AbortSequenceRequest):
            self.aborted_ids.append(message.sequence_id)
            self.waiting.pop(message.sequence_id, None)
            self.running.pop(message.sequence_id, None)

    async def receive(self):
        if not self.supervisor.sequences:
            raise NoSequencesLeftError
        if self.crash_on_arrival_ids & self.waiting.keys():
            raise EngineDeadError("crashed by a waiting sequence")
        admitted_ids = list(self.waiting)[: self.max_batch_size - len(self.running)]
        if admitted_ids:
            for sequence_id in admitted_ids:
                self.running[sequence_id] = self.waiting.pop(sequence_id)
            return SequencesAdmitted(admitted_ids)

        assert self.running or self.was_busy, "sequences are queued while the engine is idle"
        self.was_busy = bool(self.running)
        if self.step_count in self.crash_steps:
            self.crash_steps.remove(self.step_count)
            raise EngineDeadError("killed")
        self.before_step()
        return self._run_step()

    def _run_step(self):
        self.step_count += 1
        outputs = []
        for sequence_id, add_request in list(self.running.items()):
            length = len(add_request.token_ids) // array("i").itemsize
            if self.crash_length_by_id.get(sequence_id) == length:
                raise EngineDeadError("crashed by a running sequence")
            add_request.token_ids += array("i", [length])
            output = SequenceOutput(sequence_id, token_id=length)
            if length == add_request.sampling_params.max_tokens:
                output.finish_reason = "length"
                del self.running[sequence_id]
            outputs.append(output)
        return EngineReport(outputs=outputs)
