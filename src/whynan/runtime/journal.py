"""When to copy the training state, in a framework whose steps overwrite it and can be run again.

A replay or an undo needs the state from before a step. A copy in every step would cost a pass over all of it, and the
room for it on the device. So it is copied to the host now and then, and the calls since are kept with their batches.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

_SHARE = 0.002  # of the run's time that may go into copies
_MAX_S = 120.0  # between two copies, which is how long it may take to run the calls again
_MIN_ROOM = 2**24  # bytes. A small model may have batches that are larger than itself
_REST = 32  # steps


class Journal:
    """The calls since the last copy. What one looks like, and how it is run again, is up to the adapter."""

    def __init__(self) -> None:
        self.calls: list[Any] = []
        self._room = self._rest = 0
        self._ends = 0.0

    def has_room(self, size: int) -> bool:
        """Whether to add a call that brings `size` bytes. All together may take no more than a second copy would."""
        self._room -= size
        return self._room > 0 and time.perf_counter() < self._ends

    def is_resting(self) -> bool:
        """Whether this step had better keep its own inputs, since those of a recent one were needed."""
        self._rest = max(self._rest - 1, 0)
        return self._rest > 0

    @contextlib.contextmanager
    def copying(self, size: int) -> Iterator[None]:
        """Begin anew with the copy of `size` bytes that the block makes. Its cost decides when the next is due."""
        self.end()
        start = time.perf_counter()
        yield
        now = time.perf_counter()
        self._room, self._ends = max(size, _MIN_ROOM), now + min((now - start) / _SHARE, _MAX_S)

    def end(self) -> None:
        self.calls, self._room = [], 0

    def was_needed(self) -> None:
        """Note that a step's inputs were asked for. A program that needs them all the time must not run twice."""
        self.end()
        self._rest = _REST
