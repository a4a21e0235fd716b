"""Resolves the configured model, adapter, draft model and tokenizer while the engine starts."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, cast

from batchscope.api.tokenization.tokenizer import SimulatedTokenizer, Tokenizer
from batchscope.model.loading.draft_source import find_draft_model
from batchscope.model.loading.hub import NotCachedError
from batchscope.model.loading.source import find_adapter, find_model
from batchscope.protocol import EngineHandshake, LoadModelRequest
from batchscope.settings import DEFAULT_MODELS, Settings
from batchscope.simulator.deployment import build_simulated_load_request
from batchscope.supervisor.engine_client import EngineClient

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # leave the CPU cores to the model


class ModelFiles(NamedTuple):
    """The request that makes the engine load a model, and that model's tokenizer."""

    load_request: LoadModelRequest
    tokenizer: Tokenizer


async def resolve_model_files(settings: Settings, engine_client: EngineClient) -> ModelFiles:
    """Finds or downloads the model's files, and receives the engine's handshake.

    Where possible the handshake is received last, so that the tokenizer loads while the engine
    process imports torch.
    """
    if settings.simulate:
        load_request = await _run_in_daemon_thread(lambda: build_simulated_load_request(settings))
        await engine_client.receive_during_startup()
        return ModelFiles(load_request, SimulatedTokenizer(load_request.source))

    if not settings.model:
        # The default model depends on the device, which the handshake reports.
        handshake = cast(EngineHandshake, await engine_client.receive_during_startup())
        default_model = DEFAULT_MODELS[handshake.device]
        return await _run_in_daemon_thread(
            lambda: _find_model_files(default_model, settings, download=True)
        )

    model = str(settings.model)
    try:
        model_files = await _run_in_daemon_thread(
            lambda: _find_model_files(model, settings, download=False)
        )
    except NotCachedError:
        # A download takes minutes, so first let the handshake confirm that the device works.
        await engine_client.receive_during_startup()
        return await _run_in_daemon_thread(
            lambda: _find_model_files(model, settings, download=True)
        )
    await engine_client.receive_during_startup()
    return model_files


def _find_model_files(model: str, settings: Settings, download: bool) -> ModelFiles:
    source = find_model(model, settings.revision, download)
    adapter_directory = settings.lora
    if settings.lora:
        adapter_directory = str(find_adapter(settings.lora, download))
    draft_source = find_draft_model(settings.draft, source, download)
    tokenizer = Tokenizer(source)
    padding_token_ids = tokenizer.find_padding_token_ids()
    load_request = LoadModelRequest(
        source=source,
        adapter_directory=adapter_directory,
        padding_token_ids=padding_token_ids,
        draft_source=draft_source,
        vocabulary=tokenizer.build_grammar_vocabulary(padding_token_ids),
    )
    return ModelFiles(load_request, tokenizer)


async def _run_in_daemon_thread[Result](function: Callable[[], Result]) -> Result:
    """Keeps the event loop free to serve the demo page while `function` runs.

    Unlike the thread of `asyncio.to_thread`, a daemon thread does not make Ctrl-C wait for a
    download to finish.
    """
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return await asyncio.wrap_future(future)
