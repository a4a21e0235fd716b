"""The engine process: `python -m batchscope.engine.process FD`, started by the supervisor."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import traceback
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from batchscope.engine.engine import Engine
from batchscope.engine.factory import ModelLoader, create_engine, load_model
from batchscope.engine.simulated_loader import SimulatedModelLoader
from batchscope.protocol import (
    EngineCrashed,
    EngineEvent,
    EngineHandshake,
    EngineStartFailed,
    LoadModelRequest,
    decode_command,
    decode_load_request,
    decode_start_request,
    encode_message,
)
from batchscope.settings import Settings
from batchscope.utils.crash_causes import describe_error
from batchscope.utils.errors import SetupError

HEARTBEAT_SECONDS = 0.25
M_ARENA_MAX = -8  # an option of glibc's mallopt


def send_event(connection: Connection, event: EngineEvent) -> None:
    connection.send_bytes(encode_message(event))


def create_model_loader(
    connection: Connection, settings: Settings
) -> tuple[ModelLoader[Any], LoadModelRequest]:
    """Opens the device, and waits for the HTTP process to name the model. torch is imported only
    here, so that a simulation never loads it and a failed import is reported."""

    def exchange_handshake(device_type: str) -> LoadModelRequest:
        send_event(connection, EngineHandshake(device_type))
        return decode_load_request(connection.recv_bytes())

    if settings.simulate:
        load_request = exchange_handshake(SimulatedModelLoader.device_type)
        return SimulatedModelLoader(settings, load_request), load_request

    from batchscope.backends.device import open_device
    from batchscope.engine.device_loader import DeviceModelLoader

    device = open_device(settings.device, settings.dtype, settings.threads, settings.backend)
    load_request = exchange_handshake(device.device_type)
    return DeviceModelLoader(settings, device, load_request), load_request


def initialize_engine(connection: Connection) -> Engine:
    """Loads the model, and sends EngineInfo once the engine is ready."""
    sys.modules["scipy"] = None  # type: ignore[assignment]  # or Numba loads its BLAS, unused
    with contextlib.suppress(AttributeError):  # or glibc keeps a heap for each loading thread
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)

    settings = decode_start_request(connection.recv_bytes()).settings
    loader, load_request = create_model_loader(connection, settings)
    model = load_model(settings, loader)
    engine = create_engine(model, send_event=partial(send_event, connection))
    if load_request.vocabulary:
        engine.grammar_manager.load_vocabulary(load_request.vocabulary)
        load_request.vocabulary = []  # freed now, so that malloc_trim can return it
    gc.collect()
    gc.freeze()  # a full collection over torch's objects would stall a step
    with contextlib.suppress(AttributeError):  # glibc keeps the memory that loading has freed
        ctypes.CDLL(None).malloc_trim(0)
    send_event(connection, model.engine_info)
    return engine


def run_engine_loop(engine: Engine, connection: Connection) -> None:
    """Alternates between steps and commands, until an exception ends it."""
    while True:
        if engine.is_busy:
            engine.step()
        else:
            engine.reporter.send_report()
            connection.poll(HEARTBEAT_SECONDS)
        while connection.poll():
            engine.handle_command(decode_command(connection.recv_bytes()))


def main(connection: Connection) -> None:
    """Returns once it has told the parent why it stopped, or the parent has gone."""
    engine = None
    with contextlib.suppress(ConnectionError):
        try:
            engine = initialize_engine(connection)
            run_engine_loop(engine, connection)
        except SetupError as error:
            message = str(error)
            send_event(connection, EngineCrashed(message) if engine else EngineStartFailed(message))
        except Exception as error:
            if engine and not isinstance(error, EOFError | ConnectionError):
                traceback.print_exc()
            send_event(connection, EngineCrashed(describe_error(error)))


def exit_with_parent() -> None:
    """Standard input is a pipe from the parent, so it closes however the parent ends."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the parent drains first, then ends this process
    threading.Thread(target=exit_with_parent, daemon=True).start()
    parent_connection = Connection(int(sys.argv[1]))
    main(parent_connection)
    # The parent ends this process. If the socket closed first, its last message could be lost.
    threading.Event().wait()
