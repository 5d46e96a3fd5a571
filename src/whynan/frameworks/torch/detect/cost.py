"""Tells the user, once, if recording takes much of a run's time."""

from __future__ import annotations

import time

import torch

from whynan.frameworks.torch.record.recorders import Recorders
from whynan.runtime.session import Session

_WINDOW_S = 30.0
_MUCH = 0.25
_TRIAL_CALLS = 200


class RecordingCost:
    """To time each call would cost too much itself. So calls are counted, and what one costs is measured once."""

    def __init__(self, session: Session, recorders: Recorders) -> None:
        self._session, self._recorders = session, recorders
        self._start: float | None = None
        self._is_settled = False

    def step_ended(self) -> None:
        recorder, now = self._recorders.current(), time.monotonic()
        if self._start is None:
            self._start, recorder.calls_made = now, 0
        elif now - self._start > _WINDOW_S and not self._is_settled:
            self._is_settled = True
            share = recorder.calls_made * self._cost_of_a_call() / (now - self._start)
            if share > _MUCH:
                self._session.warn(
                    f"recording takes about {share:.0%} of this run's time, or more, as its ops are many and small. "
                    "With --light no op is recorded, and `whynan rerun` finds the line after a stop"
                )

    def _cost_of_a_call(self) -> float:
        plain = _seconds_for_an_op()
        with self._recorders.substitute():
            return _seconds_for_an_op() - plain


def _seconds_for_an_op() -> float:
    tensor, start = torch.ones(1, device="cpu"), time.thread_time()
    for _ in range(_TRIAL_CALLS):
        tensor = tensor.neg()
    return (time.thread_time() - start) / _TRIAL_CALLS
