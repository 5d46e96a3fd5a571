"""Says in words how far a step is from a hazard, by measuring one value in the sound step and in the failing one."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.birth import place, written_operands
from whynan.analysis.graph import ancestors, makers
from whynan.analysis.numbers import limits, peak
from whynan.hazards.baseline import Baseline
from whynan.hazards.ranges import Ranges, spec_for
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
        guilty = float(then[tuple(born.indices[0])]) if born and is_aligned else math.nan
        now, then = (array[np.isfinite(array)].astype(np.float64) for array in (now, then))
        if self._suspect.risk is Risk.NARROW or not then.size or not now.size:
            return f"once {self._subject()} reaches {peak(then):.3g}; its largest size now is {peak(now):.3g}"
        if guilty < now.min() or (not guilty > now.max() and self._falls(now, then)):
            return f"once {self._subject()} falls to {then.min():.3g}; its lowest value now is {now.min():.3g}"
        return f"once {self._subject()} reaches {then.max():.3g}; its highest value now is {now.max():.3g}"

    def _falls(self, now: Array, then: Array) -> bool:
        """Both ends move when a layer grows, so the function tells which of them does the harm."""
        spec, lowest = spec_for(self._op), float(then.min())
        if self._op is self._suspect.op and math.isfinite(spec.domain.low):
            return lowest - spec.domain.low < spec.domain.high - then.max()
        if self._op is self._suspect.op and self._suspect.risk is Risk.OVERFLOW:
            return False
        if self._op.name in ("exp", "sigmoid"):
            return lowest < min(now.min(), math.log(float(limits(self.value.dtype).smallest_normal)) / 4)
        return self._op.name == "softplus" or bool(now.min() - lowest > then.max() - now.max())

    def _subject(self) -> str:
        op, written = self._op, written_operands(self._op)
        if written:
            return f"`{written[op.inputs.index(self.value)]}`"
        role = "divisor" if op.name == "div" else f"argument of the {op.name}"
        return f"the {role}{place(op) if op is not self._suspect.op else ''}"


def _saturating(operand: Value, baseline: Baseline) -> Op | None:
    def through(value: Value) -> bool:
        return baseline.varies(value) and value.producer is not None and value.producer.name not in LAYERS

    behind = makers(itertools.islice(ancestors([operand], through), _NEAR_VALUES))
    return next((op for op in behind if op.name in _SATURATING), None)


def _largest_gap(logits: Array, op: Op) -> float:
    return peak(logits - logits.max(axis=op.attrs.get("axis", -1), keepdims=True) if op.name == "softmax" else logits)
