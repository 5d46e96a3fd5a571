"""What the causes write their advice from. Advice is never run, so it is never `verified`."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from whynan.analysis.graph import ancestors, plain_numbers, role_of
from whynan.analysis.numbers import peak
from whynan.fixes import sizes
from whynan.fixes.script import EditableFile
from whynan.fixes.spelling import example
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding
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
        """Whether the operand comes straight from a tiny bound or an added epsilon, which has not been enough."""
        nearest = next((op for op in self.diagnosis.upstream if op.name not in MOVES), None)
        if nearest is None or nearest.name not in ("add", "clamp", "maximum"):
            return False
        return any(0 < number <= 1e-3 for number in plain_numbers(nearest))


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


def points(finding: Finding, name: str) -> list[tuple[int, float]]:
    """The finite values of one series of the finding's trend, such as "loss", each with its step."""
    pairs = zip(finding.trend.steps, getattr(finding.trend, name), strict=False) if finding.trend else ()
    return [(step, value) for step, value in pairs if value is not None and math.isfinite(value)]


def rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def scale_inputs(facts: Facts) -> Iterator[str]:
    """Advise standardising the data, if the step holds a large value of it."""
    data = (array for value, array in facts.diagnosis.arrays.items() if role_of(value) == "data")
    large = [array for array in data if array.dtype.kind == "f" and array.size > 1 and peak(array) > _UNUSUAL_INPUT]
    if large:
        largest = max(large, key=peak)
        sound = largest[np.isfinite(largest)].astype(np.float64)
        with np.errstate(all="ignore"):
            spread = f"a mean of {rounded(sound.mean(), 3):g} and a deviation of {rounded(sound.std(), 3):g}"
        yield RootAdvice(f"Standardise the inputs and targets: one of them has {spread} in this step")
