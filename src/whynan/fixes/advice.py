"""What the causes write their advice from. Advice is never run, so it is never `verified`."""

from __future__ import annotations

import ast
import itertools
import math
import re
import statistics
from collections.abc import Iterator

import numpy as np

from whynan.analysis.graph import ancestors
from whynan.fixes import sizes
from whynan.fixes.script import EditableFile
from whynan.fixes.spelling import example
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, Trend
from whynan.model.trace import Op, Value
from whynan.ops.table import spec_of
from whynan.ops.vocabulary import MOVES

_UNUSUAL_INPUT = 100.0
_REACH = 40
_DENSITY = re.compile("exp|p[dm]f|prod")


class Facts:
    """A diagnosis, with the few things that advice asks of it."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        finding = diagnosis.finding
        self.diagnosis, self.finding, self.op = diagnosis, finding, finding.op or ""
        self.spec = spec_of(self.op)
        self.upstream = {op.name for op in diagnosis.upstream}
        self.dtype = finding.elements.dtype if finding.elements else "float32"
        self.floor = sizes.floor(self.dtype)

    def code(self, name: str, operand: str = "x", **settings: object) -> str:
        """An example of the form `name`, in the finding's framework."""
        return example(self.finding.framework, name, operand, **settings)

    def code_has(self, pattern: str) -> bool:
        """Whether the user's files that had a part in the step do something already."""
        ops = self.diagnosis.trace.ops if self.diagnosis.trace else []
        places = {place.file: place for place in (self.finding.location, *(op.location for op in ops)) if place}
        scripts = filter(None, map(EditableFile.load, places.values()))
        return any(re.search(pattern, ast.unparse(script.tree)) for script in scripts)

    @property
    def is_guarded(self) -> bool:
        """Whether the operand comes straight from a clamp or an added epsilon, which has not been enough."""
        nearest = next((op for op in self.diagnosis.upstream if op.name not in MOVES), None)
        if nearest is None:
            return False
        is_epsilon = nearest.name == "add" and any(isinstance(x, float) and 0 < x <= 1e-3 for x in nearest.inputs)
        is_bound = nearest.name in ("clamp", "maximum") and any(isinstance(x, float) and x > 0 for x in nearest.inputs)
        return is_epsilon or is_bound


class RootAdvice(str):
    """Advice that goes to the root, and so still holds once the line has been patched."""


def underflowed(diagnosis: Diagnosis) -> Op | None:
    """The exponential or density whose result rounded to 0, and so made the blamed op's argument 0."""
    op, arrays = diagnosis.op, diagnosis.arrays
    argument = op.inputs[spec_of(op.name).operand] if op and op.inputs else None

    def passes_on_zero(value: Value) -> bool:
        return value in arrays and arrays[value].dtype.kind == "f" and not arrays[value].all()

    for value in itertools.islice(ancestors([argument] if isinstance(argument, Value) else [], passes_on_zero), _REACH):
        maker = value.producer
        if maker and _DENSITY.fullmatch(maker.name) and passes_on_zero(value):
            given = [arrays[operand] for operand in maker.operands if operand in arrays]
            is_meant = any(np.isinf(array).any() or (maker.name == "prod" and not array.all()) for array in given)
            return None if is_meant else maker
    return None


def inside_range(facts: Facts) -> Iterator[str]:
    low, high = sizes.inside(facts.spec, facts.dtype)
    yield f"Keep the argument of {facts.op} strictly inside its range: {facts.code('between', low=low, high=high)}"


def away_from_zero(facts: Facts, subject: str, operand: str = "x") -> str:
    bound = facts.code("at_least", operand, low=facts.floor)
    if facts.is_guarded:
        return f"The guard on {subject} is lost to rounding in {facts.dtype}. Use one that it can hold: {bound}"
    return f"Keep {subject} away from 0: {bound}"


def usual_gradient_norm(finding: Finding) -> float | None:
    """The median gradient norm over the steps before the trouble began."""
    trend = finding.trend
    if trend is None:
        return None
    last = (finding.step or 0) - 1 if trend.onset is None else trend.onset
    norms = [norm for step, norm in points(trend, trend.gradient_norm) if step <= last]
    return statistics.median(norms) if norms else None


def points(trend: Trend, series: list[float | None]) -> list[tuple[int, float]]:
    """The finite values of one of a trend's series, each with its step."""
    pairs = zip(trend.steps, series, strict=False)
    return [(step, value) for step, value in pairs if value is not None and math.isfinite(value)]


def rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def scale_inputs(facts: Facts) -> Iterator[str]:
    """Advise standardising the data, if the step holds a large value of it."""
    arrays = facts.diagnosis.arrays.items()
    data = [a for v, a in arrays if v.source and v.source.role == "data" and a.dtype.kind == "f" and a.size > 1]
    sound = [array[np.isfinite(array)].astype(np.float64) for array in data]
    largest = max((array for array in sound if array.size), key=lambda array: np.abs(array).max(), default=None)
    if largest is not None and np.abs(largest).max() > _UNUSUAL_INPUT:
        with np.errstate(all="ignore"):
            spread = f"a mean of {rounded(largest.mean(), 3):g} and a deviation of {rounded(largest.std(), 3):g}"
        yield RootAdvice(f"Standardise the inputs and targets: one of them has {spread} in this step")
