"""Call a worker in another process, and notice when it crashes or hangs."""

from __future__ import annotations

import math
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from whynan.kernels.probe.worker import ALIVE, Order, Worker, serve

T = TypeVar("T")

START_UP_S = 180.0  # importing a framework from a cold network disk


class Died(Exception):
    """The worker crashed or hung. The message says which."""


class Hung(Died):
    pass


class Overran(Exception):
    """An experiment, such as a first compilation, ran on well past the end of the sweep's time."""


class Child:
    """A worker's process, which is started when it is needed, and again after it has died."""

    def __init__(self, order: Order, log: Path) -> None:
        self._order, self._log = order, log
        self._process: BaseProcess | None = None

    def call(self, method: Callable[..., T], *arguments: Any, patience: float, cut_off: float = math.inf) -> T:
        """Call a method of `Worker`. It may be silent for `patience` seconds, and must end by the time `cut_off`."""
        if self._process is None:
            self._start()
        try:
            self._pipe.send((method, arguments))
            answer: Any = ALIVE
            while answer is ALIVE:
                if not self._pipe.poll(min(patience, cut_off - time.time())):
                    self.end()
                    raise Overran if time.time() >= cut_off else Hung(f"hung: no answer in {patience:g} s")
                answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Died(self._cause_of_death()) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
        self._process = None

    def _start(self) -> None:
        self._log.write_bytes(b"")
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(
            target=serve, args=(self._order, theirs, str(self._log))
        )
        with theirs:
            self._process.start()
        self.call(Worker.run, "", patience=START_UP_S)  # so that the imports do not count against a kernel's time

    def _cause_of_death(self) -> str:
        process, self._process = self._process, None
        assert process is not None
        process.join()
        status = process.exitcode or 0
        if status < 0:
            return f"crashed: {signal.strsignal(-status) or f'signal {-status}'}"
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"crashed with exit status {status}" + (f": {last_line[:300]}" if last_line else "")
