"""Carry a stop from a worker to its owner, which would otherwise wait for the lost task for ever."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from whynan.runtime.run import FOUND, Stop

# Programs have no use for this one. Where there are no real-time signals, the owner is simply terminated.
_STOP = signal.SIGRTMAX - 1 if hasattr(signal, "SIGRTMAX") else signal.SIGTERM
_WORKER_LOOPS = {("multiprocessing.pool", "worker"), ("concurrent.futures.process", "_process_worker")}


def listen() -> None:
    if _STOP != signal.SIGTERM:
        with contextlib.suppress(ValueError):  # a subinterpreter can have no handlers
            signal.signal(_STOP, _stop_the_owner)


def tell_owner() -> None:
    """If this code runs in a thread or in a pool's process, stop the main thread that waits for it."""
    stack = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)}
    if threading.current_thread() is not threading.main_thread():
        show = threading.excepthook
        threading.excepthook = lambda failure: None if failure.exc_type is Stop else show(failure)
        os.kill(os.getpid(), _STOP)
    elif stack & _WORKER_LOOPS:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()  # the owner ends its workers abruptly
        with contextlib.suppress(ProcessLookupError):
            os.kill(sys.modules["multiprocessing"].parent_process().pid, _STOP)


def _stop_the_owner(number: int, frame: object) -> NoReturn:
    """The workers are ended here, since the program's clean-up may wait for their tasks."""
    signal.signal(_STOP, signal.SIG_IGN)  # other workers may stop at the same time
    tell_owner()
    if pools := sys.modules.get("multiprocessing.pool"):
        for item in gc.get_objects():
            if issubclass(type(item), pools.Pool):
                item.terminate()
    if "concurrent.futures.process" in sys.modules:
        for worker in sys.modules["multiprocessing"].active_children():
            worker.terminate()
    raise Stop(FOUND)
