"""The ops whose operands can reach a place where the op, or its gradient, is not finite."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from whynan.analysis.numbers import is_float, limits
from whynan.hazards.baseline import INFINITE, Baseline
from whynan.hazards.ranges import Ranges, rounded, spec_for
from whynan.model.trace import Op, Value
from whynan.ops.spec import Interval, Kind
from whynan.ops.vocabulary import ELEMENTWISE, MOVES, SOFTMAXES, names

_OF_MATRICES = Kind.NEEDS_FULL_RANK | Kind.NEEDS_DISTINCT_VALUES
_TESTS_FOR_NAN = ("isnan", "isfinite", "is_finite", "nansum")
_SELECTS_BY_MASK = ("index", "nonzero")
_PASSES_ON_INFINITY = MOVES | names("add sub mul div cast where matmul log_softmax")
_HAS_NO_ANSWER_FOR_INFINITY = SOFTMAXES | {"attention", "mul", "sub"}


class Risk(Enum):
    """The way in which an op could fail, which decides what changes are tried."""

    EDGE = auto()  # a pole, a singular point or the end of the domain
    OVERFLOW = auto()
    NARROW = auto()  # a square or a product that float16 cannot hold
    DEGENERATE = auto()  # equal values, or a matrix without full rank
    MASKED = auto()  # a mask of -inf that the batch decides
    EMPTY = auto()  # a mean of the elements that a mask selects
    MISSING = auto()  # the program tests the data for NaN, so it expects some


_RISKS = {"atan2": Risk.EDGE, "angle": Risk.EDGE, "weight_norm": Risk.DEGENERATE, "ctc_loss": Risk.DEGENERATE}


@dataclass(eq=False)
class RiskyOp:
    """An op that could fail, which the report calls a suspect. Only a witness makes it a hazard."""

    op: Op
    operand: Value
    risk: Risk

    @property
    def site(self) -> Hashable:
        return site_of(self.op)

    @property
    def nothing(self) -> float:
        """The factor that leaves nothing of a value. An angle's kernel may guard against 0, but not against this."""
        return 1e-21 if self.op.name in ("atan2", "angle") else 0.0

    @property
    def emptied(self) -> str:
        return f"multiplied by {self.nothing}" if self.nothing else "set to 0"

    @property
    def is_in_a_librarys_layer(self) -> bool:
        """Whether a library's module made the op. A function that only carries it out, such as `norm`, is no layer."""
        op = self.op
        if op.library is None or op.module is None:
            return False
        return not (op.library.function or "").endswith((op.name, *spec_for(op).synonyms))


def site_of(op: Op) -> Hashable:
    """Equal for the ops of one expression, for their gradients, and in every step."""
    op = op.forward or op
    return op.location, op.library


def find_suspects(baseline: Baseline, ranges: Ranges) -> list[RiskyOp]:
    """One for each expression. Where it runs many times, as in a loop, the last stands for all."""
    masked: set[Value] = set()
    selected: dict[Value, Value] = {}  # each value that has a row for each selected element, with the mask
    found: dict[Hashable, RiskyOp] = {}
    for op in baseline.ops:
        if _passes_on_a_mask(op, baseline, masked):
            masked.update(op.outputs)
        if not op.outputs:
            continue
        risk, mask = _risk(op, baseline, ranges, masked), _follow_selection(op, selected)
        if mask and (op.name in ("mean", "var", "std") or op.name.endswith("_loss")):
            risk = mask, Risk.EMPTY
        if risk and baseline.varies(risk[0]):
            found[site_of(op), op.name, op.phase] = RiskyOp(op, *risk)
    return list(found.values())


def _passes_on_a_mask(op: Op, baseline: Baseline, masked: set[Value]) -> bool:
    """Whether the op's result holds infinities at places that the batch decides."""
    if op.name == "where" and op.inputs and baseline.varies(op.inputs[0]):
        return any(
            baseline.severities.get(branch) == INFINITE if isinstance(branch, Value) else math.isinf(branch)
            for branch in op.inputs[1:]
        ) or not masked.isdisjoint(op.operands)
    is_given = any(value in baseline.batch and baseline.severities.get(value) == INFINITE for value in op.operands)
    return op.name in _PASSES_ON_INFINITY and (is_given or not masked.isdisjoint(op.operands))


def _risk(op: Op, baseline: Baseline, ranges: Ranges, masked: set[Value]) -> tuple[Value, Risk] | None:
    """The operand that could make the op fail and how, or None if the op is safe whatever the batch and weights."""
    if not op.operands:
        return None
    spec, first, dtype = spec_for(op), op.operands[0], op.outputs[0].dtype
    if _tests_for_nan(op):
        return (first, Risk.MISSING) if first not in baseline.from_weights else None
    if not is_float(dtype):
        return None
    if op.name in _HAS_NO_ANSWER_FOR_INFINITY and (infinite := [value for value in op.operands if value in masked]):
        return infinite[0], Risk.MASKED
    if (
        op.name == "var"
        and op.attrs.get("correction")
        and math.prod(first.shape) == baseline.size * math.prod(op.outputs[0].shape)
    ):
        return first, Risk.DEGENERATE
    if spec.kind & (_OF_MATRICES | Kind.LENGTH) or op.name in _RISKS:
        return first, _RISKS.get(op.name, Risk.DEGENERATE)
    if Kind.NORMALIZATION in spec.kind and isinstance(eps := op.attrs.get("eps"), float) and not rounded(eps, dtype):
        return first, Risk.DEGENERATE
    if op.name not in ELEMENTWISE or not isinstance(operand := op.inputs[spec.operand], Value):
        return None
    risk = _elementwise_risk(op, ranges.of(operand))
    return (operand, risk) if risk else None


def _elementwise_risk(op: Op, reach: Interval) -> Risk | None:
    """Hold the range that the operand can reach against the op's row of the op table."""
    spec, dtype = spec_for(op), op.outputs[0].dtype
    if reach.low < spec.domain.low or reach.high > spec.domain.high:
        return Risk.EDGE
    tiny = float(limits(dtype).smallest_normal)  # a back end may flush what is smaller to 0, and 1 / it can overflow
    if any(reach.low - point < tiny > point - reach.high for point in (*spec.poles, *spec.singular)):
        return Risk.EDGE
    is_square = op.name == "mul" and op.inputs[0] is op.inputs[1]
    limit = (math.sqrt if is_square else spec.overflow or (lambda _: math.inf))(float(limits(dtype).max))
    if Kind.EXPONENTIAL in spec.kind:
        return Risk.OVERFLOW if reach.high > limit else None
    return Risk.NARROW if dtype == "float16" and max(map(abs, reach)) > limit else None


def _tests_for_nan(op: Op) -> bool:
    compares_with_itself = op.name in ("eq", "ne") and len(op.inputs) == 2 and op.inputs[0] is op.inputs[1]
    return is_float(op.operands[0].dtype) and (op.name.lower() in _TESTS_FOR_NAN or compares_with_itself)


def _follow_selection(op: Op, selected: dict[Value, Value]) -> Value | None:
    """The mask that chose the op's operand, if one did. The results that still have a row for each are noted."""
    given = next((value for value in op.operands if value in selected), None)
    masks = [value for value in op.operands[op.name == "index" :] if value.dtype == "bool"]
    if masks and op.name in _SELECTS_BY_MASK:
        selected[op.outputs[0]] = masks[0]
    elif given and given.shape[:1] == op.outputs[0].shape[:1]:
        selected[op.outputs[0]] = selected[given]
    return selected[given] if given else None
