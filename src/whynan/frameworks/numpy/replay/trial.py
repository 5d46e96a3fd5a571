"""Compute the failing expression again, with changed code."""

from __future__ import annotations

from typing import Any

from whynan.analysis.graph_trial import GraphTrial
from whynan.frameworks.numpy.replay.trace import NumpyTrace
from whynan.model.trace import Op, Value
from whynan.model.trial import Changes, TrialError


class NumpyTrial(GraphTrial):
    backend = "numpy"

    def compute(self, op: Op, given: dict[Value, Any], changes: Changes) -> list[Any]:
        if op in changes.numbers:
            raise TrialError("an op's numbers are part of its code")
        return self.trace.compute(op, given, precise=False)


def prepare(trace: NumpyTrace, in_update: bool) -> NumpyTrial | None:
    return NumpyTrial(trace, in_update) if trace.can_try_patches else None
