"""How ranks agree: through the job's key-value store, and never through one of the program's process groups.

A collective of whynan's could pair with one of the program's. Gloo aborts then, and NCCL hangs.
"""

from __future__ import annotations

import json
from datetime import timedelta
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """It is the same for every rank, including one that came too late."""

    present: int
    said: dict[int, Any]  # by rank, for those that had something to say


class Meetings:
    """A series among the same ranks. One with nothing to say makes three requests, however many there are."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.held = 0
        self._latest: str | None = None

    def _key(self, step: int) -> str:
        return f"{step}.{self.held}"

    def has_begun(self, step: int) -> bool:
        """Whether another rank is waiting at the next one."""
        return self._store.check([f"{self._key(step)}/count"])

    def hold(self, step: int, item: Any, seconds: float) -> Outcome:
        """Say `item` unless it is None, and wait for the others. Raises RuntimeError if the store has gone."""
        store, key = self._store, self._key(step)
        earlier, self._latest, self.held = self._latest, key, self.held + 1
        if item is not None:
            store.append(f"{key}/said", json.dumps([self._rank, item]) + "\n")
        if store.add(f"{key}/count", 1) == self._size:
            text = self._close(key, self._size)
            for part in ("said", "count", "outcome") if earlier else ():  # all are here, so all have read those
                store.delete_key(f"{earlier}/{part}")
        else:
            try:
                store.wait([f"{key}/outcome"], timedelta(seconds=seconds))
                text = store.get(f"{key}/outcome")
            except RuntimeError:
                text = self._close(key, store.add(f"{key}/count", 0))
        present, *lines = text.splitlines()
        return Outcome(int(present), dict(sorted(map(json.loads, lines))))

    def _close(self, key: str, present: int) -> bytes:
        """The first rank to do this decides for all."""
        store = self._store
        said = store.get(f"{key}/said").decode() if store.check([f"{key}/said"]) else ""
        return store.compare_set(f"{key}/outcome", "", f"{present}\n{said}")
