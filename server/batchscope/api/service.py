"""The state that all routes share, and the hand-over of sequences to and from the supervisor."""

import asyncio
import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Self

import msgspec

from batchscope.api.chat.template import ChatTemplate
from batchscope.api.heap import HeapTrimmer
from batchscope.api.http.errors import ApiError
from batchscope.api.http.queue_limits import QueueQuota
from batchscope.api.model_files import ModelFiles, resolve_model_files
from batchscope.api.serving_labels import build_serving_labels, get_model_id, get_usd_per_hour
from batchscope.api.tokenization.tokenizer import Tokenizer
from batchscope.protocol import EngineInfo, EngineReport, SequenceOutput
from batchscope.scheduler.sequence import SamplingParams
from batchscope.settings import Settings
from batchscope.supervisor.engine_client import EngineClient
from batchscope.supervisor.supervisor import EngineSupervisor
from batchscope.telemetry.curves import ThroughputCurves
from batchscope.telemetry.server_telemetry import ServerTelemetry

# Takes one output of a sequence. Returns a finish reason to end the sequence, or None to continue.
type OutputHandler = Callable[[SequenceOutput], str | None]

GIL_SWITCH_INTERVAL_SECONDS = 0.0005  # so that streams get the GIL back quickly from a thread


class InferenceService:
    """Serves one model with one set of settings. When the demo changes a setting, it replaces the
    whole service, so that no metric or response spans two."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, supervisor: EngineSupervisor
    ) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.chat_template = ChatTemplate(tokenizer)
        self.supervisor = supervisor
        self.output_handlers: dict[int, OutputHandler] = {}  # by sequence id
        self.request_id_counter = itertools.count()
        self.probabilities_lock = asyncio.Lock()

        load_request = supervisor.load_request
        engine_info = supervisor.engine_info
        self.model_source = load_request.source
        self.model_id = get_model_id(load_request.source, engine_info)
        self.usd_per_hour = get_usd_per_hour(settings, engine_info)
        self.deployment_label = build_serving_labels(settings, load_request, engine_info)
        self.telemetry = ServerTelemetry(supervisor, self.deployment_label, self.usd_per_hour)
        self.curves = ThroughputCurves(
            self.deployment_label, engine_info.is_simulated, self.telemetry.live_feed.load_tracker
        )

        # A request holds its quota until its client has read the whole response.
        self.sequence_quota = QueueQuota(settings.max_queue, "sequences")
        self.prompt_token_quota = QueueQuota(settings.max_queue_tokens, "prompt tokens")
        self.heap_trimmer = HeapTrimmer()

    @classmethod
    async def from_settings(
        cls, settings: Settings, engine_client: EngineClient, model_files: ModelFiles | None = None
    ) -> Self:
        """Loads the model. `model_files` reuses those of an earlier service for the same model."""
        if model_files:
            await engine_client.receive_during_startup()
        else:
            model_files = await resolve_model_files(settings, engine_client)
        load_request, tokenizer = model_files
        if not settings.draft_model:
            load_request = msgspec.structs.replace(load_request, draft_source=None)
        supervisor = await EngineSupervisor.start(settings, engine_client, load_request)
        service = cls(settings, tokenizer, supervisor)
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
        gc.freeze()  # a full collection over the libraries' objects would stall every stream
        return service

    @property
    def engine_info(self) -> EngineInfo:
        return self.supervisor.engine_info

    @property
    def rejection_reason(self) -> str | None:
        return self.supervisor.rejection_reason

    def start_supervisor(self, on_fatal_error: Callable[[], None]) -> None:
        """`on_fatal_error` is called if restarts keep failing. `close` then raises the cause."""

        def handle_exit(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                on_fatal_error()

        self.on_fatal_error = on_fatal_error
        self.supervisor_task = asyncio.create_task(self.supervisor.run(self))
        self.supervisor_task.add_done_callback(handle_exit)

    async def close(self, reason: str) -> None:
        """Stops the engine. Open responses end with `reason` as their error."""
        self.reject_all_sequences(reason)
        self.supervisor_task.cancel()
        await asyncio.wait([self.supervisor_task])
        await self.supervisor.engine_client.close()
        if not self.supervisor_task.cancelled():
            self.supervisor_task.result()

    def reserve_quota(self, sequence_count: int, num_prompt_tokens: int) -> None:
        """Raises ApiError if the queue is full or the server takes no more requests."""
        if self.rejection_reason:
            raise ApiError(self.rejection_reason, status_code=503)
        self.sequence_quota.validate_capacity(sequence_count)
        self.prompt_token_quota.validate_capacity(num_prompt_tokens)
        self.sequence_quota.used_count += sequence_count
        self.prompt_token_quota.used_count += num_prompt_tokens
        self.heap_trimmer.record_tokens(num_prompt_tokens)

    def release_quota(self, sequence_count: int, num_prompt_tokens: int) -> None:
        self.sequence_quota.used_count -= sequence_count
        self.prompt_token_quota.used_count -= num_prompt_tokens
        self.heap_trimmer.record_tokens(num_prompt_tokens)

    def submit_sequence(
        self,
        prompt_token_ids: Sequence[int],
        sampling_params: SamplingParams,
        on_output: OutputHandler,
        request_id: int,
        arrival_time: float,
    ) -> int:
        """Queues a sequence for the engine, and returns its id."""
        sequence_id = self.supervisor.submit_sequence(prompt_token_ids, sampling_params, request_id)
        self.output_handlers[sequence_id] = on_output
        self.telemetry.record_arrival(
            sequence_id, len(prompt_token_ids), sampling_params, arrival_time
        )
        return sequence_id

    def abort_sequence(self, sequence_id: int) -> None:
        """Does nothing if the sequence has finished."""
        if self.output_handlers.pop(sequence_id, None):
            self._finish_sequence(sequence_id, "abort")

    def reject_all_sequences(self, reason: str) -> None:
        """Fails every open sequence and all later requests with `reason`."""
        self.handle_failures(self.supervisor.reject_all_sequences(reason))

    def handle_report(self, report: EngineReport) -> None:
        """Called by the supervisor for each report: a step's, a heartbeat, or one of a restart."""
        delivered_outputs, finish_reasons = self._deliver_outputs(report.outputs)
        self.telemetry.record_report(report, delivered_outputs)
        for sequence_id, finish_reason in finish_reasons.items():
            self._finish_sequence(sequence_id, finish_reason)

    def handle_failures(self, outputs: list[SequenceOutput]) -> None:
        """Called by the supervisor for sequences that it fails itself."""
        _, finish_reasons = self._deliver_outputs(outputs)
        for sequence_id, finish_reason in finish_reasons.items():
            self._finish_sequence(sequence_id, finish_reason)

    def _deliver_outputs(
        self, outputs: list[SequenceOutput]
    ) -> tuple[list[SequenceOutput], dict[int, str]]:
        """Returns the delivered outputs, and the finish reason of each sequence that ended."""
        delivered_outputs = []
        finish_reasons = {}
        for output in outputs:
            if on_output := self.output_handlers.get(output.sequence_id):
                delivered_outputs.append(output)
                if finish_reason := on_output(output):
                    finish_reasons[output.sequence_id] = finish_reason
                    del self.output_handlers[output.sequence_id]
        return delivered_outputs, finish_reasons

    def _finish_sequence(self, sequence_id: int, finish_reason: str) -> None:
        # After a stop string or a disconnect, the engine is still generating the sequence.
        self.supervisor.abort_sequence(sequence_id)
        self.telemetry.record_finish(sequence_id, finish_reason)
