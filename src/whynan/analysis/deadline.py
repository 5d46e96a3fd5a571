"""Keeps a diagnosis within its time limit, and lets the user see that a long one is still going."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_QUIET_S = 15.0


class OutOfTime(BaseException):
    """It is no Exception, so that no rule takes it for a failed op."""


_current: ContextVar[Callable[[], None]] = ContextVar("deadline", default=lambda: None)


@contextlib.contextmanager
def limited(seconds: float, say: Callable[[str], None]) -> Iterator[None]:
    """Make `check` raise once the block has taken this long, and have it `say` how far it has come."""
    start = said_at = time.monotonic()
    runs = 0

    def count_run() -> None:
        nonlocal runs, said_at
        now, runs = time.monotonic(), runs + 1
        if now - said_at > _QUIET_S:
            said_at = now
            say(f"{runs} runs of the step in {now - start:.0f} s, of at most {seconds:g} s")
        if now - start >= seconds:
            raise OutOfTime

    token = _current.set(count_run)
    try:
        yield
    finally:
        _current.reset(token)


def check() -> None:
    """Raise `OutOfTime` if there is no time for another run of the step.

    Call it between runs only: a run that was cut short would look like one in which the fault did not come back.
    """
    _current.get()()
