"""Keeps a diagnosis within its time limit, and lets the user see that a long one is still going."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_QUIET_S = 15.0


class OutOfTime(BaseException):
    """It is no Exception, so that no rule takes it for a failed op."""


class _Deadline:
    def __init__(self, seconds: float, say: Callable[[str], None]) -> None:
        self._seconds, self._say = seconds, say
        self._start = self._said_at = time.monotonic()
        self._runs = 0

    def check(self) -> None:
        now, self._runs = time.monotonic(), self._runs + 1
        if now - self._said_at > _QUIET_S:
            self._said_at = now
            self._say(f"{self._runs} runs of the step in {now - self._start:.0f} s, of at most {self._seconds:g} s")
        if now - self._start >= self._seconds:
            raise OutOfTime


_current: ContextVar[_Deadline | None] = ContextVar("deadline", default=None)


@contextlib.contextmanager
def limited(seconds: float, say: Callable[[str], None]) -> Iterator[None]:
    token = _current.set(_Deadline(seconds, say))
    try:
        yield
    finally:
        _current.reset(token)


def check() -> None:
    """Raise `OutOfTime` if there is no time for another run of the step.

    Call it between runs only: a run that was cut short would look like one in which the fault did not come back.
    """
    if deadline := _current.get():
        deadline.check()
