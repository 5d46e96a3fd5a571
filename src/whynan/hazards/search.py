"""Look for a witness for each suspect: a plausible change with which the step does fail there."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from whynan import causes
from whynan.analysis.numbers import is_float
from whynan.analysis.runs import collect
from whynan.causes import overflow
from whynan.diagnosis import diagnose, remedies
from whynan.hazards.baseline import FINITE, Baseline, fingerprint, replacing, severity
from whynan.hazards.batches import Batches, DataFacts
from whynan.hazards.conditions import Measurement
from whynan.hazards.perturbation import Perturbation
from whynan.hazards.ranges import Ranges
from whynan.hazards.suspects import Risk, RiskyOp, find_suspects, site_of
from whynan.hazards.weights import Weights
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import UNKNOWN, Finding, Hazard, Witness
from whynan.model.history import History
from whynan.model.step import Changing
from whynan.model.trace import ReplayError, Tensor, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_PRECISION = 1.03  # of the smallest amount that fails
_FURTHER = (1.0, 1.2, 1.5)
_PYTHON_LEFT_OUT = (
    "your Python was not run again. If it tests for this case and leaves the line or the step out, the run is safe."
)


class SearchTimedOut(Exception):
    """The time of `--search-seconds` is spent."""


@dataclass
class _Result:
    """What a cheap run of a changed step showed."""

    births: set[Hashable]  # the site of each op that made a new non-finite value
    fails: bool  # a symptom is not finite, or the run broke off
    broke_off: bool = False  # as when a selection has another size than it had


def as_hazard(finding: Finding, condition: str, change: str, distance: float = 0.0) -> Hazard:
    """The finding of a changed step with its witness. A distance of 0 is for what the program holds already."""
    return Hazard(**vars(finding), witness=Witness(condition, f"the step was run with {change}", distance))


class WitnessSearch:
    """Runs one sound step with one change after another.

    A cheap run first shows whether anything new is born. Only a change that fails there gets a whole diagnosis.
    """

    def __init__(self, baseline: Baseline, changing: Changing, data: DataFacts, deadline: float) -> None:
        self.baseline, self._changing, self._deadline = baseline, changing, deadline
        self._ranges = Ranges(baseline)
        self.suspects = find_suspects(baseline, self._ranges)
        self._batches, self._weights = Batches(baseline, data), Weights(baseline)
        self.runs = 0
        self.doubts: dict[RiskyOp, str | None] = {}  # when each fails, where the data speaks against that
        self._results: dict[Hashable, _Result] = {}

    def prove(self, suspect: RiskyOp) -> Hazard | None:
        """The likeliest kinds of change come first, and the first that fails is the witness."""
        for change in self._changes(suspect):
            amounts = self._failing_amounts(change, suspect)
            if amounts and change.is_doubtful:
                self.doubts[suspect] = change.condition
                continue
            for amount in amounts:
                if hazard := self._hazard(suspect, change, amount, is_last=amount == amounts[-1]):
                    return hazard
        return None

    def _changes(self, suspect: RiskyOp) -> Iterator[Perturbation]:
        yield from self._batches.degenerate(suspect)
        if suspect.risk in (Risk.EDGE, Risk.DEGENERATE) and not suspect.is_in_a_librarys_layer:
            yield from self._batches.meetings(suspect, self._weights.parameters(suspect.operand))
        if suspect.risk not in (Risk.NARROW, Risk.MASKED, Risk.MISSING):
            yield from self._weights.changes(suspect)
        if suspect.risk in (Risk.EDGE, Risk.OVERFLOW, Risk.NARROW):
            yield from self._batches.outliers(suspect)

    def _failing_amounts(self, change: Perturbation, suspect: RiskyOp) -> list[float]:
        """The amounts with which the change fails at this op: the smallest, and then larger ones.

        A run that breaks off counts too, as the trace cannot follow a selection that changes its size.
        """

        def fails_here(result: _Result) -> bool:
            return result.fails and suspect.site in result.births

        for amount in change.amounts:
            if change.reshapes or (result := self._run(change.values(amount))).broke_off:
                return [amount]
            if not result.fails:
                continue
            if suspect.risk is Risk.MISSING:
                return [amount]
            # An earlier op may fail first at this amount, and hide that this one fails at a smaller one.
            smallest = self._smallest(change, amount, fails_here if fails_here(result) else lambda one: one.fails)
            amounts = sorted({amount, *(min(factor * smallest, amount) for factor in _FURTHER)})
            if amounts := [one for one in amounts if fails_here(self._run(change.values(one)))]:
                return amounts
        return []

    def _smallest(self, change: Perturbation, high: float, fails: Callable[[_Result], bool]) -> float:
        """Bisect for the smallest amount that still fails."""
        low = change.least or high
        while high > low * _PRECISION:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if fails(self._run(change.values(middle))) else (middle, high)
        return high

    def _run(self, values: dict[Value, Array]) -> _Result:
        """Run a changed step, unless the same change has been run for another suspect."""
        key = frozenset((value, fingerprint(array)) for value, array in values.items())
        if key not in self._results:
            if time.monotonic() > self._deadline:
                raise SearchTimedOut
            self._results[key] = self._run_anew(values)
        return self._results[key]

    def _run_anew(self, values: dict[Value, Array]) -> _Result:
        """Run the step with these values, and note where it is worse than it was without them."""
        trace, before = self.baseline.trace, self.baseline.severities
        self.runs += 1
        births: set[Hashable] = set()
        worse: dict[Value, int] = {}

        def visit(value: Value, tensor: Tensor) -> Array | None:
            if value in values:
                return values[value]
            if is_float(value.dtype) and (level := severity(tensor)) > before.get(value, FINITE):
                worse[value], op = level, value.producer
                if op and all(worse.get(operand, FINITE) < level for operand in op.operands):
                    births.add(site_of(op))
            return None

        try:
            trace.run(visit)
        except ReplayError:
            return _Result(births, fails=True, broke_off=True)
        return _Result(births, any(one.value in worse and one.value not in before for one in trace.symptoms))

    def fails_with(self, values: dict[Value, Array]) -> bool:
        return self._run_anew(values).fails

    def _hazard(self, suspect: RiskyOp, change: Perturbation, amount: float, is_last: bool) -> Hazard | None:
        """Diagnose the changed step. It is a witness only if the blame falls on the risky op itself."""

        def is_at_suspect(diagnosis: Diagnosis) -> bool:
            cause = causes.named(diagnosis.finding.cause)
            if suspect.risk is Risk.MISSING:
                return cause.is_hidden_by_mask
            if change.cause not in (None, cause) or cause.came_from_outside or not cause.is_in_mathematics:
                return False
            if cause is overflow.CAUSE and diagnosis.finding.phase == "backward" and not is_last:
                return False  # the operand is only near the pole, and the pole itself says more
            return diagnosis.op is not None and diagnosis.op.location == suspect.op.location

        values = change.values(amount)
        finding = self.diagnose(values, is_at_suspect)
        if finding is None:
            return None
        condition = change.condition or self._measured_condition(suspect, values, finding)
        return as_hazard(finding, condition, change.words(amount), change.distance(amount))

    def diagnose(self, values: dict[Value, Array], accept: Callable[[Diagnosis], bool]) -> Finding | None:
        """The finding of the changed step, with its tested fixes."""
        with contextlib.suppress(ReplayError), self._changing(self.baseline.trace, values) as changed:
            diagnosis = diagnose(changed, Finding(UNKNOWN, "", step=changed.step), History())
            if diagnosis.born is not None and accept(diagnosis):
                diagnosis.finding.fixes = remedies.propose(diagnosis)
                diagnosis.finding.notes.append(_PYTHON_LEFT_OUT)
                diagnosis.finding.trend = None
                return diagnosis.finding
        return None

    def _measured_condition(self, suspect: RiskyOp, values: dict[Value, Array], finding: Finding) -> str:
        """Say how far the sound step is from the failing one, by the value that decides it."""
        measurement = Measurement(suspect, self.baseline, self._ranges)
        value = measurement.value
        then = collect(self.baseline.trace, [value], replacing(values)).get(value)
        if then is None:  # the run broke off before it
            return "once a selection keeps other elements than it does now"
        return measurement.condition(self.baseline.array(value), then, finding.elements)
