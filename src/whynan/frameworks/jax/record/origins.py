"""Remember which calls made a non-finite array, for as long as the array lives."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from whynan.frameworks.jax import arrays
from whynan.frameworks.jax.tape import Ref, Tape
from whynan.model.finding import Finding

_FIRST, _LATEST = 4, 4  # how many tapes to keep: those of the set-up, and the most recent ones


@dataclass(eq=False)
class Origin:
    """The calls that made a non-finite array, which is result `ref` of `tape`."""

    tape: Tape
    ref: Ref
    step: int
    weights: frozenset[int]  # the ids of the trained weights that the tape holds
    has_nan: bool
    # These two are worked out when first needed.
    finding: Finding | None = None
    is_deliberate: bool = False

    @property
    def is_iteration(self) -> bool:
        return self.tape.calls[self.ref.call].is_users


class Origins:
    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Origin]] = {}
        # A call across processes has made a non-finite array from what was finite here. NumPy may have passed it on.
        self.has_received = False

    def of(self, array: Any) -> Origin | None:
        weak, origin = self._entries.get(id(array), (None, None))
        return origin if weak is not None and weak() is array else None

    def add(self, array: Any, tape: Tape, ref: Ref, step: int, weights: frozenset[int]) -> None:
        """An array that only passes on an older one's values takes over its origin, so that no chain builds up."""
        has_nan, sources = arrays.has_nan(array), tape.sources_of(ref)
        if arrays.spans_processes(array) and not (tape.has_gradient or arrays.looks_deliberate(array)):
            self.has_received |= all(arrays.is_gone(source) or arrays.is_finite(source) for source in sources)
        older = [origin for source in sources if (origin := self.of(source))]
        origin = next((origin for origin in older if origin.has_nan >= has_nan), None)
        entries = {key: entry for key, entry in self._entries.items() if entry[0]() is not None}
        entries[id(array)] = weakref.ref(array), origin or Origin(tape, ref, step, weights, has_nan)
        tapes = list(dict.fromkeys(entry[1].tape for entry in entries.values()))
        kept = {*tapes[:_FIRST], *tapes[-_LATEST:]}
        self._entries = dict([item for item in entries.items() if item[1][1].tape in kept][-256:])
