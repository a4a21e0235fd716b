"""Replaces the demo's `InferenceService` with one that has other settings."""

import asyncio
import gc
import logging

from fastapi import FastAPI
from msgspec.structs import replace

from batchscope.api.model_files import ModelFiles
from batchscope.api.server import load_service
from batchscope.api.service import InferenceService
from batchscope.demo.overrides import OverrideValues, SettingOverrides
from batchscope.model.loading.draft_source import reject_linear_attention
from batchscope.utils.crash_causes import describe_error
from batchscope.utils.errors import SetupError

logger = logging.getLogger(__name__)

SETTINGS_CHANGED_MESSAGE = (
    "The demo's page has changed the server's setting. Send the request again."
)
WEIGHTS_CHANGED_MESSAGE = (
    "The weights on disk have changed. Start the demo again to serve the new ones."
)
NO_ENGINE_MESSAGE = (
    "No engine is running. Choose another setting on the page, or start the demo again."
)


class ServiceSwitcher:
    """Runs one switch at a time. Of the switches requested meanwhile, only the latest runs next.

    A switch ends the open responses of the old service with an error.
    """

    def __init__(self, app: FastAPI) -> None:
        self.app = app
        # `tp` is pinned because --usd-per-hour is the price of the initial number of GPUs, even if
        # quantized weights would fit in fewer.
        initial_settings = replace(self.service.settings, tp=self.service.engine_info.gpu_count)
        self.setting_overrides = SettingOverrides(initial_settings)
        self.requested_values = self.setting_overrides.initial_values
        # None while no engine is running
        self.loaded_values: OverrideValues | None = self.requested_values
        # The real model's files, kept so that they are resolved only once
        self.model_files: ModelFiles | None = None
        self.failure_message = ""
        self.switch_requested_event = asyncio.Event()
        self.idle_event = asyncio.Event()
        self.idle_event.set()

    @property
    def service(self) -> InferenceService:
        return self.app.state.service

    @property
    def is_switching(self) -> bool:
        return not self.idle_event.is_set()

    def request_switch(self, override_values: OverrideValues) -> None:
        """Schedules a switch if `override_values` are new, or no engine is running or loading."""
        needs_engine = not self.loaded_values and not self.is_switching
        if override_values != self.requested_values or needs_engine:
            self.requested_values = override_values
            self.failure_message = ""
            self.idle_event.clear()
            self.switch_requested_event.set()

    async def run(self) -> None:
        """Performs the requested switches until cancelled."""
        while True:
            await self.switch_requested_event.wait()
            while self.switch_requested_event.is_set():
                self.switch_requested_event.clear()
                await self._switch_or_roll_back(self.requested_values)
            self.idle_event.set()

    async def _switch_or_roll_back(self, override_values: OverrideValues) -> None:
        """If the switch fails, sets `failure_message` and restores the previous settings."""
        previous_values = self.loaded_values
        if override_values == previous_values:
            return
        switch_error = await self._replace_service(override_values)
        if not switch_error:
            return

        self.failure_message = f"That setting could not be loaded. {switch_error}"
        if previous_values and not self.loaded_values:  # the previous engine was already closed
            rollback_error = await self._replace_service(previous_values)
            if rollback_error:
                self.failure_message += " Nor could the one before it."
                if rollback_error != switch_error:
                    self.failure_message += f" {rollback_error}"
        if not self.loaded_values:
            self.service.reject_all_sequences(NO_ENGINE_MESSAGE)
        logger.warning("%s", self.failure_message)
        if not self.switch_requested_event.is_set():
            self.requested_values = self.loaded_values or override_values

    async def _replace_service(self, override_values: OverrideValues) -> str:
        """Returns an error message, or "" on success.

        After a failure, `loaded_values` is None if the old service had to be closed first.
        """
        old_service = self.service
        settings = self.setting_overrides.build_settings(override_values)
        if not old_service.engine_info.is_simulated and not self.model_files:
            self.model_files = ModelFiles(
                load_request=old_service.supervisor.load_request, tokenizer=old_service.tokenizer
            )
        model_files = None if settings.simulate else self.model_files
        try:
            if settings.draft and model_files:
                reject_linear_attention(model_files.load_request.source)
            # Two real engines may not fit in the device's memory. A simulated engine uses none.
            if (
                self.loaded_values
                and not old_service.engine_info.is_simulated
                and not settings.simulate
            ):
                fingerprint = old_service.supervisor.weights_fingerprint
                if not await asyncio.to_thread(fingerprint.has_same_content):
                    raise SetupError(WEIGHTS_CHANGED_MESSAGE)
                self.loaded_values = None
                await old_service.close(SETTINGS_CHANGED_MESSAGE)
            new_service = await load_service(settings, model_files)
        except SetupError as error:
            return str(error)
        except Exception as error:
            return describe_error(error)

        new_service.curves = old_service.curves
        new_service.curves.switch_curve(
            new_service.deployment_label,
            new_service.engine_info.is_simulated,
            new_service.telemetry.live_feed.load_tracker,
        )
        new_service.start_supervisor(old_service.on_fatal_error)
        self.app.state.service = new_service
        self.loaded_values = override_values
        await old_service.close(SETTINGS_CHANGED_MESSAGE)
        # Loading a service calls gc.freeze(), which would keep every earlier service alive.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        return ""
