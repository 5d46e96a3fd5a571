"""The range that each value can take as the batch and the weights change, rounded as its dtype rounds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from whynan.analysis.graph import nearest
from whynan.analysis.numbers import is_float, limits
from whynan.hazards.baseline import Baseline
from whynan.model.trace import Op, Value
from whynan.ops.spec import NON_NEGATIVE, REALS, SIGNED_UNIT, UNIT, Interval, OpSpec
from whynan.ops.table import power, spec_of

_WITHIN_OPERAND = ("cast", "mean", "max", "min", "nan_to_num", "index")
_POWERS: dict[str, float] = {"abs": 1, "square": 2}
_POWERS_IF_POSITIVE = _POWERS | {"rsqrt": -0.5, "reciprocal": -1}
_RISING: dict[str, Callable[[float], float]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "relu": lambda x: max(x, 0.0),
}


def spec_for(op: Op) -> OpSpec:
    if op.name != "pow":
        return spec_of(op.name)
    exponent = op.inputs[1]
    return power(exponent if isinstance(exponent, float) else 0.5)  # a tensor can hold a fraction


def rounded(number: float, dtype: str) -> float:
    """The number as the dtype holds it, so that an epsilon which the dtype loses is lost here too."""
    if not is_float(dtype) or not math.isfinite(number):
        return number
    format = limits(dtype)
    if abs(number) < float(format.smallest_subnormal) / 2:
        return 0.0
    mantissa, exponent = math.frexp(number)
    return math.ldexp(round(mantissa * 2 / float(format.eps)) * float(format.eps) / 2, exponent)


def range_of_data(seen: Interval) -> Interval:
    """Data keeps its sign, and data that is scaled to 1 stays so."""
    if max(map(abs, seen)) <= 1:
        return UNIT if seen.low >= 0 else SIGNED_UNIT
    return NON_NEGATIVE if seen.low >= 0 else REALS


class Ranges:
    """Interval arithmetic over the forward pass.

    A value that depends on neither the batch nor the weights keeps the range that it was seen to have.
    """

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._ranges = {value: range_of_data(baseline.ranges.get(value, REALS)) for value in baseline.batch}
        # Each row has had its largest element taken from it, as in a softmax. With the number of such rows.
        self.shifted: dict[Value, int] = {}
        self._holds_one: dict[Value, int] = {}  # the exponential of such a value
        with np.errstate(all="ignore"):
            for op in baseline.ops:
                if op.outputs and baseline.varies(result := op.outputs[0]) and result not in self._ranges:
                    low, high = (rounded(float(end), result.dtype) for end in self._result(op))
                    found = REALS if math.isnan(low) or math.isnan(high) else Interval(low, high)
                    self._ranges[result] = _hull([found, baseline.ranges.get(result, found)])

    def of(self, operand: Value | float) -> Interval:
        if not isinstance(operand, Value):
            return Interval(operand, operand)
        if operand.dtype == "bool":
            return UNIT
        known = self._ranges if self._baseline.varies(operand) else self._baseline.ranges
        return known.get(operand, REALS)

    def _result(self, op: Op) -> tuple[float, float]:
        """The range of the op's result, from those of its operands."""
        name, given = op.name, [self.of(operand) for operand in op.inputs]
        if not given:
            return REALS
        first = given[0]
        if len(given) == 1:
            self._follow_softmax(op)
        if name in _RISING:
            return _RISING[name](first.low), _RISING[name](first.high)
        if name in _WITHIN_OPERAND:
            return first
        if name in ("move", "where"):
            return _hull(given[name == "where" :])
        if name == "sum":
            sums = max(math.prod(op.outputs[0].shape), 1)
            low = 1.0 if self._holds_one.get(op.operands[0], 0) >= sums else first.low
            count = math.prod(op.operands[0].shape) / sums
            return min(low, low * count), max(first.high, first.high * count)
        if name == "clamp":
            return self._clamped(op, given)
        if name == "neg":
            return -first.high, -first.low
        if (exponent := _exponent_of_magnitude(op, first)) is not None:
            return _power(_magnitude(first), exponent)
        if name in ("matmul", "conv", "prod") and all(operand.low >= 0 for operand in given):
            return NON_NEGATIVE
        return self._of_two(op, *given) if len(given) == 2 else spec_for(op).image

    def _follow_softmax(self, op: Op) -> None:
        """Keep track of a softmax that is written out. Each row of its exponentials holds a 1, so no sum is 0."""
        operand, result = op.operands[0], op.outputs[0]
        if op.name == "exp" and operand in self.shifted:
            self._holds_one[result] = self.shifted[operand]
        for marked in (self.shifted, self._holds_one):
            if op.name in ("move", "cast") and operand in marked:
                marked[result] = marked[operand]

    def _of_two(self, op: Op, left: Interval, right: Interval) -> tuple[float, float]:
        if op.name == "add":
            return left.low + right.low, left.high + right.high
        largest = nearest(op.inputs[1], ["max"], {"maximum", "where"})
        if op.name == "sub" and largest and op.inputs[0] in largest.operands:
            self.shifted[op.outputs[0]] = math.prod(largest.outputs[0].shape)
            return -math.inf, 0.0
        if op.name == "sub":
            return left.low - right.high, left.high - right.low
        if op.name == "mul":
            return _product(left, right)
        if op.name == "div" and right.low >= 0:
            return _product(left, _power(right, -1))
        if op.name in ("maximum", "minimum"):
            choose = max if op.name == "maximum" else min
            return choose(left.low, right.low), choose(left.high, right.high)
        return REALS if op.name == "pow" else spec_of(op.name).image

    def _clamped(self, op: Op, given: list[Interval]) -> tuple[float, float]:
        operand, *bounds = given
        if len(bounds) == 1:  # only the results tell which of the two it is
            bound, seen = bounds[0], self._baseline.ranges.get(op.outputs[0], REALS)
            is_lower = seen.high > rounded(bound.high, op.outputs[0].dtype) or seen.low == seen.high
            bounds = [bound, Interval(math.inf)] if is_lower else [Interval(high=-math.inf), bound]
        if len(bounds) != 2:
            return REALS
        low, high = bounds
        return min(max(operand.low, low.low), high.low), min(max(operand.high, low.high), high.high)


def _exponent_of_magnitude(op: Op, operand: Interval) -> float | None:
    """The p for which the op gives |x| ** p throughout the operand's range, if there is one."""
    if op.name == "mul" and op.inputs[:1] == op.inputs[1:]:
        return 2
    if op.name == "pow" and isinstance(exponent := op.inputs[1], float):
        return exponent if operand.low >= 0 or exponent % 2 == 0 else None
    return (_POWERS_IF_POSITIVE if operand.low > 0 else _POWERS).get(op.name)


def _hull(parts: list[Interval]) -> Interval:
    return Interval(min(part.low for part in parts), max(part.high for part in parts))


def _magnitude(given: Interval) -> Interval:
    return Interval(0.0 if given.holds(0) else min(map(abs, given)), max(map(abs, given)))


def _power(base: Interval, exponent: float) -> Interval:
    return Interval(*sorted(float(np.float64(abs(end)) ** exponent) for end in base))


def _product(left: Interval, right: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a, b in itertools.product(left, right)]
    return Interval(min(corners), max(corners))
