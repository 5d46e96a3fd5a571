"""The ways in which the analysis runs a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from whynan.analysis import deadline
from whynan.analysis.graph import ancestors
from whynan.analysis.numbers import Taint, is_float, ordinary, taint_of
from whynan.model.trace import ReplayError, Symptom, Tensor, Trace, Value, Visitor

if TYPE_CHECKING:
    from whynan.model.trace import Array


class _Enough(BaseException):
    """Ends a run early. It is no Exception, so that no adapter takes it for a failed op."""


@dataclass
class Survey:
    """The step as it happened."""

    order: dict[Value, int] = field(default_factory=dict)
    taints: dict[Value, Taint] = field(default_factory=dict)
    decisions: dict[Value, Array] = field(default_factory=dict)  # booleans computed from non-finite values
    error: str | None = None  # why the run ended early

    def tainted_ancestors(self, values: Iterable[Value]) -> list[Value]:
        """The values, and the non-finite ones that lead to them, nearest first."""
        return list(ancestors(values, self.taints.__contains__))

    def shows(self, symptom: Symptom) -> bool:
        taint = self.taints.get(symptom.value)
        return taint is Taint.NAN if symptom.kind == "output" else taint is not None


def survey(trace: Trace, replace: Visitor = lambda *_: None) -> Survey:
    """Run the step, and note which values are not finite. `replace` may change any value on the way."""
    seen = Survey()

    def visit(value: Value, tensor: Tensor) -> Array | None:
        seen.order[value] = len(seen.order)
        if is_float(value.dtype):
            if not tensor.is_finite() and (taint := taint_of(ordinary(tensor.numpy()))):
                seen.taints[value] = taint
        elif value.dtype == "bool" and value.producer and any(v in seen.taints for v in value.producer.operands):
            seen.decisions[value] = tensor.numpy()
        return replace(value, tensor)

    try:
        trace.run(visit)
    except ReplayError as error:
        seen.error = str(error)
    return seen


def run_until(trace: Trace, wanted: Collection[Value], visit: Visitor, *, precise: bool = False) -> bool:
    """Run only until every wanted value has been visited. Returns whether it got that far."""
    deadline.check()
    waiting = set(wanted)

    def visit_and_count(value: Value, tensor: Tensor) -> Array | None:
        replacement = visit(value, tensor)
        waiting.discard(value)
        if not waiting:
            raise _Enough
        return replacement

    with contextlib.suppress(_Enough, ReplayError):
        trace.run(visit_and_count, precise=precise)
    return not waiting


def collect(
    trace: Trace, wanted: Collection[Value], replace: Visitor = lambda *_: None, *, precise: bool = False
) -> dict[Value, Array]:
    """The contents of the wanted values, as far as the run gets. `replace` may change any value on the way."""
    arrays: dict[Value, Array] = {}
    wanted = set(wanted)

    def visit(value: Value, tensor: Tensor) -> Array | None:
        replacement = replace(value, tensor)
        if value in wanted:
            arrays[value] = ordinary(tensor.numpy()) if replacement is None else replacement
        return replacement

    run_until(trace, wanted, visit, precise=precise)
    return arrays
