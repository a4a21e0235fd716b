"""Keeps an engine process running, and resubmits the open sequences when it restarts.

A sequence resumes from its last token, and batch invariance makes the rest of its output the same.
"""

import asyncio
import itertools
import logging
import time
from array import array
from collections.abc import Sequence
from typing import Protocol, Self, cast

from msgspec.structs import replace

from batchscope.model.loading.draft_source import DRAFT_ERROR_PREFIX
from batchscope.model.loading.fingerprint import CheckpointFingerprint
from batchscope.protocol import (
    AbortSequenceRequest,
    AddSequenceRequest,
    EngineInfo,
    EngineReport,
    LoadModelRequest,
    SequenceOutput,
    SequencesAdmitted,
    SetLimitsRequest,
)
from batchscope.scheduler.sequence import SamplingParams
from batchscope.settings import Settings
from batchscope.supervisor.engine_client import EngineClient, EngineDeadError
from batchscope.supervisor.submission_queue import (
    MAX_CRASH_COUNT,
    SubmissionQueue,
    SupervisedSequence,
)
from batchscope.utils.errors import SetupError

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_RESTARTS = 10  # with no sequence finishing in between
RESTART_TIMEOUT_SECONDS = 600
SPAWN_RETRY_INTERVAL_SECONDS = 0.5
WATCHDOG_INTERVAL_SECONDS = 0.25
WATCHDOG_TIMEOUT_STEPS = 4  # of the longest step, if that is more than --engine-timeout
MAX_EVENT_LOOP_DELAY_SECONDS = 1
WEIGHTS_REPLACED_MESSAGE = (
    "The engine stopped, and cannot continue because the weights on disk have changed. "
    "Start the server again to serve the new ones."
)
WEIGHTS_CHANGED_DURING_LOAD_MESSAGE = (
    "The weights on disk changed while they were loaded. Let the copy finish first."
)


class EngineListener(Protocol):
    """Receives the engine's results. The supervisor has updated its own state before each call."""

    def handle_report(self, report: EngineReport) -> None: ...

    def handle_failures(self, outputs: list[SequenceOutput]) -> None:
        """Takes an error output for each sequence that the supervisor has given up on."""


class EngineSupervisor:
    def __init__(
        self,
        settings: Settings,
        engine_client: EngineClient,
        load_request: LoadModelRequest,
        engine_info: EngineInfo,
        weights_fingerprint: CheckpointFingerprint,
    ) -> None:
        # With "auto", an engine whose GPU has failed would restart on the CPU, with other output.
        self.settings = replace(settings, device=engine_info.device, dtype=engine_info.dtype)
        self.engine_client = engine_client
        self.load_request = load_request
        self.engine_info = engine_info
        self.weights_fingerprint = weights_fingerprint
        self.limits = SetLimitsRequest()

        self.sequence_id_counter = itertools.count()
        self.sequences: dict[int, SupervisedSequence] = {}
        self.submission_queue = SubmissionQueue()
        self.last_prompt_token_ids = array("i")

        self.is_alive = True
        self.rejection_reason: str | None = None  # set once no sequence will ever run again
        self.restart_count = 0
        self.consecutive_restart_count = 0
        self.unattributed_crash_count = 0
        self.last_message_time = time.monotonic()
        self.max_step_seconds = engine_info.max_step_seconds

    @classmethod
    async def start(
        cls, settings: Settings, engine_client: EngineClient, load_request: LoadModelRequest
    ) -> Self:
        """Loads the model in an engine that has sent its handshake."""
        fingerprint = CheckpointFingerprint(
            load_request.source.directory, load_request.adapter_directory
        )
        engine_info = await _load_model(engine_client, load_request, fingerprint)
        fingerprint.start_checksum_thread()
        return cls(settings, engine_client, load_request, engine_info, fingerprint)

    def submit_sequence(
        self, prompt_token_ids: Sequence[int], sampling_params: SamplingParams, request_id: int
    ) -> int:
        """Queues a sequence for the engine, and returns its id."""
        # A prompt's choices are submitted one after another, and share one array.
        packed_prompt = array("i", prompt_token_ids)
        if packed_prompt != self.last_prompt_token_ids:
            self.last_prompt_token_ids = packed_prompt
        add_request = AddSequenceRequest(
            sequence_id=next(self.sequence_id_counter),
            token_ids=bytearray(),  # filled in by SupervisedSequence.prepare_add_request
            num_prompt_tokens=len(packed_prompt),
            sampling_params=sampling_params,
            request_id=request_id,
            arrival_time=time.monotonic(),
        )
        sequence = SupervisedSequence(add_request, self.last_prompt_token_ids)
        self.sequences[add_request.sequence_id] = sequence
        self.submission_queue.add(sequence)
        self._send_queued_sequences()
        return add_request.sequence_id

    def abort_sequence(self, sequence_id: int) -> None:
        """Does nothing if the sequence has finished."""
        sequence = self._remove_sequence(sequence_id)
        if sequence and sequence.is_sent:
            self.engine_client.send(AbortSequenceRequest(sequence_id))

    def is_sequence_running(self, sequence_id: int) -> bool:
        sequence = self.sequences.get(sequence_id)
        return sequence is not None and sequence.is_running

    def set_limits(self, limits: SetLimitsRequest) -> None:
        self.limits = limits
        if self.is_alive:
            self.engine_client.send(limits)

    def reject_all_sequences(self, reason: str) -> list[SequenceOutput]:
        """Removes every sequence, and returns their error outputs for the caller to deliver."""
        self.rejection_reason = reason
        return self._fail_sequences(list(self.sequences), reason)

    async def run(self, listener: EngineListener) -> None:
        """Relays reports until cancelled. Raises SetupError if the engine cannot be kept alive."""
        watchdog_task = asyncio.create_task(self._run_watchdog(listener))
        try:
            while True:
                try:
                    self._handle_event(await self.engine_client.receive(), listener)
                except EngineDeadError as error:
                    await self._restart_engine(f"The engine stopped: {error}", listener)
        finally:
            watchdog_task.cancel()
            self.is_alive = False
            reason = self.rejection_reason or "The engine has stopped. See the server's log."
            listener.handle_failures(self.reject_all_sequences(reason))

    def _handle_event(
        self, event: SequencesAdmitted | EngineReport, listener: EngineListener
    ) -> None:
        self.last_message_time = time.monotonic()
        if isinstance(event, SequencesAdmitted):
            for sequence_id in event.sequence_ids:
                self._set_running(sequence_id, True)
            return
        self._apply_report(event)
        listener.handle_report(event)
        self._send_queued_sequences()

    def _apply_report(self, report: EngineReport) -> None:
        for sequence_id, phase in report.phase_changes:
            self._set_running(sequence_id, phase != "preempted")
        if report.step:
            self.max_step_seconds = max(self.max_step_seconds, report.step.total_device_seconds)
        for output in report.outputs:
            if sequence := self.sequences.get(output.sequence_id):
                sequence.record_output(output)
                if output.finish_reason:
                    self._remove_sequence(output.sequence_id)
                    self.consecutive_restart_count = 0
                    self.unattributed_crash_count = 0

    def _set_running(self, sequence_id: int, is_running: bool) -> None:
        if sequence := self.sequences.get(sequence_id):
            sequence.is_running = is_running

    def _send_queued_sequences(self) -> None:
        """Stops when the socket's buffer is full, and is called again after each report."""
        while self.is_alive and self.engine_client.can_send:
            add_request = self.submission_queue.pop_next_add_request()
            if add_request is None:
                return
            self.engine_client.send(add_request)

    async def _run_watchdog(self, listener: EngineListener) -> None:
        """Kills an engine that stays silent. While none is alive, it sends the heartbeats."""
        while True:
            sleep_start_time = time.monotonic()
            await asyncio.sleep(WATCHDOG_INTERVAL_SECONDS)
            now = time.monotonic()
            if now - sleep_start_time > MAX_EVENT_LOOP_DELAY_SECONDS:
                self.last_message_time = now  # this process was suspended, and not the engine
            timeout_seconds = max(
                self.settings.engine_timeout, WATCHDOG_TIMEOUT_STEPS * self.max_step_seconds
            )
            if not self.is_alive:
                listener.handle_report(EngineReport(timestamp=now))
            elif now - self.last_message_time > timeout_seconds:
                self.engine_client.kill(
                    f"it was silent for {timeout_seconds:.0f} s. If it was only slow, "
                    "raise --engine-timeout."
                )

    async def _restart_engine(self, cause: str, listener: EngineListener) -> None:
        self.is_alive = False
        listener.handle_failures(self._requeue_after_crash())
        listener.handle_report(EngineReport(timestamp=time.monotonic()))
        while not self.is_alive:
            await self.engine_client.close()
            if self.consecutive_restart_count == MAX_CONSECUTIVE_RESTARTS:
                raise SetupError(
                    f"Giving up after {MAX_CONSECUTIVE_RESTARTS} restarts in a row. {cause}"
                )
            self.restart_count += 1
            self.consecutive_restart_count += 1
            log.warning("%s Restarting.", cause)
            self.engine_client = await self._spawn_engine()
            cause = await self._try_reload_model() or cause

        self.engine_client.send(self.limits)
        oversized_ids = [
            sequence_id
            for sequence_id, sequence in self.sequences.items()
            if sequence.max_total_tokens > self.engine_info.kv_tokens
        ]
        error = "The engine restarted with too small a KV cache."
        listener.handle_failures(self._fail_sequences(oversized_ids, error))
        self._send_queued_sequences()

    async def _try_reload_model(self) -> str | None:
        """Sets `is_alive`, or returns why the load failed. Raises SetupError if the weights have
        changed, since the open sequences must not continue on other weights."""
        try:
            async with asyncio.timeout(RESTART_TIMEOUT_SECONDS):
                await self.engine_client.receive_during_startup()
                if await asyncio.to_thread(self.weights_fingerprint.has_same_content):
                    self.engine_info = await _load_model(
                        self.engine_client, self.load_request, self.weights_fingerprint
                    )
                    self.is_alive = True
                    self.last_message_time = time.monotonic()
                    return None
        except TimeoutError:
            return (
                f"The engine did not load in {RESTART_TIMEOUT_SECONDS} s. Run `batchscope check`."
            )
        except OSError as error:
            return f"Cannot read the weights again: {error}. Make them readable."
        except SetupError as error:
            if not str(error).startswith(DRAFT_ERROR_PREFIX):
                return str(error)
            # The output does not depend on the draft model, so the engine can do without it.
            self.load_request = replace(self.load_request, draft_source=None)
            return f"{error} From here on, draft tokens come only from n-gram lookup."
        self.rejection_reason = WEIGHTS_REPLACED_MESSAGE
        raise SetupError(WEIGHTS_REPLACED_MESSAGE)

    async def _spawn_engine(self) -> EngineClient:
        """Retries without limit: running out of file descriptors or processes is temporary."""
        has_warned = False
        while True:
            try:
                return await EngineClient.start(self.settings)
            except SetupError as error:
                if not has_warned:
                    log.warning("%s Trying again until it starts.", error)
                has_warned = True
                await asyncio.sleep(SPAWN_RETRY_INTERVAL_SECONDS)

    def _requeue_after_crash(self) -> list[SequenceOutput]:
        """Returns an error output for the sequence that causes the crashes, once that is known."""
        # Crashes that go on after the running sequences' retries may come from a waiting one.
        self.unattributed_crash_count += 1
        should_count_waiting = self.unattributed_crash_count > MAX_CRASH_COUNT
        crashing_sequence = self.submission_queue.requeue_after_crash(
            list(self.sequences.values()), should_count_waiting
        )
        if crashing_sequence is None:
            return []
        self.unattributed_crash_count = 0
        sequence_id = crashing_sequence.add_request.sequence_id
        return self._fail_sequences([sequence_id], "This request repeatedly crashed the engine.")

    def _remove_sequence(self, sequence_id: int) -> SupervisedSequence | None:
        sequence = self.sequences.pop(sequence_id, None)
        if sequence:
            self.submission_queue.discard(sequence)
        return sequence

    def _fail_sequences(self, sequence_ids: list[int], error: str) -> list[SequenceOutput]:
        outputs = []
        for sequence_id in sequence_ids:
            self._remove_sequence(sequence_id)
            outputs.append(SequenceOutput(sequence_id, finish_reason="error", error=error))
        return outputs


async def _load_model(
    engine_client: EngineClient, load_request: LoadModelRequest, fingerprint: CheckpointFingerprint
) -> EngineInfo:
    engine_client.send(load_request)
    engine_info = cast(EngineInfo, await engine_client.receive_during_startup())
    if not fingerprint.has_same_file_stats():  # the engine may hold a mix of old and new weights
        raise SetupError(WEIGHTS_CHANGED_DURING_LOAD_MESSAGE)
    return engine_info
