"""Compute the failing expression again, with changed code."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from whynan.frameworks.numpy.compat import silence
from whynan.frameworks.numpy.replay.trace import NumpyTrace
from whynan.model.trace import Op, Value
from whynan.model.trial import Changes, GraphTrial, Outcome, TrialError


class NumpyTrial(GraphTrial):
    backend = "numpy"

    def __init__(self, trace: NumpyTrace, in_update: bool) -> None:
        super().__init__(trace, in_update)
        self._trace = trace

    def run(self, changes: Changes, keep: Collection[Value] = ()) -> Outcome:
        if changes.numbers:
            raise TrialError("an op's numbers are part of its code")
        with silence():
            return super().run(changes, keep)

    def source(self, value: Value) -> Any:
        return self._trace.sources[value]

    def compute(self, op: Op, given: dict[Value, Any], changes: Changes) -> list[Any]:
        return self._trace.compute(op, given, precise=False)


def prepare(trace: NumpyTrace, in_update: bool) -> NumpyTrial | None:
    return NumpyTrial(trace, in_update) if trace.can_try_patches else None
