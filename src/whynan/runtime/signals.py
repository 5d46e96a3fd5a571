"""Holds the program's signal handlers back while a step is run again."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Call the handlers of the signals that come in the block only after it.

    During a replay, buffers and generators are rewound and PyTorch is intercepted. A handler that saved a checkpoint
    then would save the wrong one. A mask cannot prevent that, since Python runs the handler in the main thread
    whichever thread took the signal. Ctrl-C still interrupts at once.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    installed: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals()}
    handlers = {n: one for n, one in installed.items() if callable(one) and one is not signal.default_int_handler}
    received: dict[int, None] = {}
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(lambda: [handlers[number](number, sys._getframe()) for number in received])
        for number, handler in handlers.items():
            afterwards.callback(signal.signal, number, handler)
            signal.signal(number, lambda number, frame: received.setdefault(number))
        yield
