"""Says in words how far a step is from a hazard, by measuring one value in the sound step and in the failing one."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.birth import place, written_operands
from whynan.analysis.graph import ancestors, makers
from whynan.analysis.numbers import peak
from whynan.hazards.baseline import Baseline
from whynan.hazards.ranges import Ranges
from whynan.hazards.suspects import Risk, RiskyOp
from whynan.model.finding import Elements
from whynan.model.trace import Op, Value
from whynan.ops.spec import Kind
from whynan.ops.vocabulary import LAYERS, of_kind

if TYPE_CHECKING:
    from whynan.model.trace import Array

_NEAR_VALUES = 16
_SATURATING = of_kind(Kind.SATURATING) | {"softmax"}


class Measurement:
    """Chooses the value that best shows how near a hazard is, and compares it in two steps.

    That `value` is the argument of the function that saturates on the way to the risky op, or else the op's own.
    """

    def __init__(self, suspect: RiskyOp, baseline: Baseline, ranges: Ranges) -> None:
        self._suspect, self._op, self.value = suspect, suspect.op, suspect.operand
        if suspect.risk is Risk.EDGE and (op := _saturating(suspect.operand, baseline)):
            self._op, self.value = op, op.operands[0]
        self._is_logits = self._op.name == "softmax" or self.value in ranges.shifted

    def condition(self, now: Array, then: Array, born: Elements | None) -> str:
        """The hazard's `when`, from the value as it is `now` and as it was `then`, in the step that failed."""
        if self._suspect.risk is Risk.EMPTY:
            return f"once the mask selects {then.sum()} elements; it now selects {now.sum()} of {now.size}"
        if self._is_logits:
            gaps = [_largest_gap(array, self._op) for array in (then, now)]
            return "once a logit is {:.3g} below its row's largest; the largest gap now is {:.3g}".format(*gaps)
        is_aligned = born and born.indices and tuple(born.shape) == then.shape
        reached = f"reaches {then[tuple(born.indices[0])]:.3g}" if born and is_aligned else f"runs {_span(then)}"
        return f"once {self._subject()} {reached}; it now runs {_span(now)}"

    def _subject(self) -> str:
        op, written = self._op, written_operands(self._op)
        if written:
            return f"`{written[op.inputs.index(self.value)]}`"
        role = "divisor" if op.name == "div" else f"argument of the {op.name}"
        return f"the {role}{place(op) if op is not self._suspect.op else ''}"


def _span(array: Array) -> str:
    return f"from {np.nanmin(array):.3g} to {np.nanmax(array):.3g}"


def _saturating(operand: Value, baseline: Baseline) -> Op | None:
    def through(value: Value) -> bool:
        return baseline.varies(value) and value.producer is not None and value.producer.name not in LAYERS

    behind = makers(itertools.islice(ancestors([operand], through), _NEAR_VALUES))
    return next((op for op in behind if op.name in _SATURATING), None)


def _largest_gap(logits: Array, op: Op) -> float:
    return peak(logits - logits.max(axis=op.attrs.get("axis", -1), keepdims=True) if op.name == "softmax" else logits)
