"""The calls since the last update, and the values that their writes replaced."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record.recording import Input, Marks, Record, Recording
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.model.trace import SymptomKind

_IDLE_RECORDS = 2_000
_IDLE_ELEMENTS = 1 << 24
_MAX_RECORDS = 200_000
_MAX_IDLE_LENGTHS = 16
_MAX_WRITES = 8  # to one variable in one step


class Window:
    """A tensor is held only if no record since the last `cut` made it, so the records after a cut stand alone."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.writes: list[tuple[int, Variable, Any]] = []  # the position of the record, and the value before it
        self.position = 0  # how many records there have ever been
        self.last_cut = 0
        self.start = 0  # where the current step began
        self.complete = True
        self._known: set[int] = set()
        self._written: set[Variable] = set()  # since the last cut and the start
        self._write_counts: Counter[int] = Counter()
        self.is_repeating = False
        self._held = 0

    def inputs(self, tensors: Iterable[Tensor]) -> list[Input]:
        """Each tensor as a record holds it: only its identity if the window knows it already."""
        inputs, known = [], self._known
        for tensor in tensors:
            key = compat.identity(tensor)
            if key in known:
                inputs.append(key)
            else:
                known.add(key)
                self._held += math.prod(compat.shape(tensor))
                inputs.append(tensor)
        return inputs

    def outputs(self, tensors: Iterable[Tensor]) -> list[int]:
        keys = list(map(compat.identity, tensors))
        self._known.update(keys)
        return keys

    def add(self, record: Record) -> None:
        self.records.append(record)
        self.position += 1

    def mark(self, kind: SymptomKind, named: Sequence[tuple[Tensor, str | None]]) -> None:
        """Record that these tensors must be finite."""
        self.add(Marks(kind, [(self.inputs([tensor])[0], name) for tensor, name in named]))

    def computed(self) -> set[int]:
        """The identities of the tensors that the recorded calls made."""
        return {key for record in self.records for key in getattr(record, "outputs", ())}

    def wrote(self, variable: Variable, before: Any) -> None:
        """Note a write by the latest record. Only the first of several values is kept, as each is a whole copy."""
        if variable not in self._written:
            self._written.add(variable)
            self.writes.append((self.position, variable, before))
            self._write_counts[variable.number] += 1
            self.is_repeating |= self._write_counts[variable.number] > _MAX_WRITES

    def begin_step(self, position: int) -> None:
        self._written.clear()
        self._write_counts.clear()
        self.start, self.is_repeating = position, False

    def cut(self) -> None:
        """Make the records that follow independent of the earlier ones, which can then be dropped."""
        self._known.clear()
        self._written.clear()
        self._held = 0
        self.last_cut = self.position

    def forget_before_cut(self) -> None:
        del self.records[: len(self.records) - (self.position - self.last_cut)]
        self.writes = [write for write in self.writes if write[0] > self.last_cut]
        self._write_counts.clear()
        self.complete = True

    def shorten(self) -> None:
        """Drop the older records. Those of a long stretch go one call later, so that its end can be replayed."""
        self.forget_before_cut()
        if self.is_long:
            self.cut()

    def clear(self) -> None:
        self.cut()
        self.forget_before_cut()

    @property
    def is_long(self) -> bool:
        return self.position - self.last_cut > _IDLE_RECORDS or self._held > _IDLE_ELEMENTS

    @property
    def is_very_long(self) -> bool:
        return len(self.records) > _MAX_IDLE_LENGTHS * _IDLE_RECORDS or self._held > _MAX_IDLE_LENGTHS * _IDLE_ELEMENTS

    def give_up_if_endless(self) -> None:
        if len(self.records) > _MAX_RECORDS:
            self.clear()
            self.complete = False

    def before(self, start: int = 0, end: float = math.inf) -> dict[Variable, Any]:
        """Each variable written between two positions, with the value that it had before."""
        return {variable: value for at, variable, value in reversed(self.writes) if start < at <= end}

    def recording(self) -> Recording:
        """A recording of the current step."""
        start = max(len(self.records) - (self.position - self.start), 0)
        return Recording(list(self.records), self.before(), start, complete=self.complete)

    def recording_of(self, kind: SymptomKind, tensors: Iterable[Tensor]) -> Recording:
        """A recording in which these tensors are the only symptom."""
        marks = Marks(kind, [(key if (key := compat.identity(t)) in self._known else t, None) for t in tensors])
        return Recording([*self.records, marks], self.before(), len(self.records), complete=self.complete)
