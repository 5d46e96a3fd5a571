"""Choose, among the recorded births, the one that a symptom is owed to, and describe it to the core as a `Step`."""

from __future__ import annotations

import ast
from typing import Any

import numpy as np

from whynan.analysis.growth import Growth
from whynan.causes import divergence
from whynan.diagnosis import remedies
from whynan.frameworks.numpy.record.births import Birth, Place, Sighting, current_pass
from whynan.frameworks.numpy.record.reading import MAX_ELEMENTS, Graph
from whynan.frameworks.numpy.replay.flow import Flow, reads
from whynan.frameworks.numpy.replay.trace import NumpyTrace, trace_of
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, Related
from whynan.model.framework import NUMPY
from whynan.model.state import State
from whynan.model.step import Step
from whynan.model.trace import ReplayError, Source, Value
from whynan.ops.vocabulary import EXPONENTIALS

_HUGE = 1e10  # no sound activation or weight is this large throughout
_ERRORS = {"divide": "a division by 0", "over": "an overflow", "invalid": "an invalid value"}


class Origin:
    """Where a sighted value came from: a birth, or data that NumPy did not spoil, or neither if that is not known.

    `births` are all that came before the sighting, oldest first. No frame of `stack` is kept.
    """

    def __init__(self, sighting: Sighting, stack: list[Place], births: list[Birth]) -> None:
        self.sighting, self.births = sighting, births
        self.birth: Birth | None = None
        self.later: list[Birth] = []  # those that the value went through after `birth`
        self.data: tuple[Graph, Value] | None = None
        self.location = stack[0].location
        self.times = 0  # that it has been printed
        self.number = now.number if (now := current_pass(stack)) else None
        self._flow = Flow({place.file for place in stack}.union(*(birth.files for birth in births)))
        self._search([place.statement for place in stack])
        # If NumPy did make a NaN, an array with gaps may have it from there, by a way that the source does not show.
        if self.birth is None and all(birth.graph.spoiled or not birth.is_nan for birth in births):
            self._find_data(stack)

    def _behind(self, nodes: Any) -> set[str]:
        return self._flow.behind(set().union(*map(reads, nodes)))

    def _search(self, running: list[ast.stmt]) -> None:
        """Go back from birth to birth, to one whose operands were finite, or infinite on purpose.

        Once a NaN has spread, NumPy has nothing more to report. So of the births that can have reached a value, the
        one that began last is taken.
        """
        sighting = self.sighting
        birth = sighting.birth or self._latest(self.births, sighting.reads, sighting.is_nan, running)
        while birth is not None:
            spoiled, is_nan = birth.graph.spoiled, birth.graph.has_read_a_nan
            operands = [birth.node] if birth.is_example else [node for node, _ in spoiled]
            may_be_passed_on = spoiled or (birth.is_example and birth.error == "invalid")  # inf / inf, or 0 / 0
            earlier = self.births[: self.births.index(birth)]
            parent = self._latest(earlier, operands, is_nan, [birth.statement]) if may_be_passed_on else None
            is_deliberate = not is_nan and not birth.is_example and "inf" in self._behind(operands)
            if parent is None and (is_deliberate or not spoiled):
                self.birth = birth
                return
            self.later.append(birth)
            birth = parent

    def _latest(self, births: list[Birth], nodes: Any, is_nan: bool, running: list[Any]) -> Birth | None:
        behind = self._behind(nodes)
        for birth in reversed(births):
            arrives = birth.statement in running or self._flow.stores[birth.statement] & behind
            if arrives and birth.is_nan == is_nan:
                return birth
        return None

    def _find_data(self, stack: list[Place]) -> None:
        """Look for an array with gaps that feeds the value, and that owes nothing to a birth or to the weights."""
        flow, behind = self._flow, self._behind(self.sighting.reads)
        made = flow.carried.union(*(flow.stores[birth.statement] for birth in self.births))
        for variables in (stack[0].frame.f_globals, *(place.frame.f_locals for place in reversed(stack))):
            for name, array in list(variables.items()):
                if name in behind and not flow.behind([name]) & made and _has_gaps(array, may_be_inf=bool(self.later)):
                    graph = Graph(MAX_ELEMENTS)
                    value = graph.hold(array)
                    value.source = Source("data", name)
                    self.data = graph, value
                    return

    @property
    def is_harmless(self) -> bool:
        """An infinity that no arithmetic made is taken to be meant, as a best score or a distance is."""
        if any(birth and birth.is_exempt for birth in (self.birth, *self.later)):
            return True
        return not self.sighting.is_nan and self.birth is None

    def as_step(self) -> Step:
        return Step(
            framework=NUMPY.name,
            number=self.number,
            symptom=self.sighting.description,
            non_finite={"new state"},
            repeats=self.times or 1,
            location=self.location,
            stack=(),  # its exemptions were looked up while the frames were there
            is_late=True,
            state=State(self.sighting.weights),
            trace=self._trace,
            refine=self._refine,
        )

    def _trace(self) -> NumpyTrace:
        birth = self.birth
        if self.data:
            return trace_of(*self.data, self.number, can_try_patches=False)
        if birth is None:
            raise ReplayError(
                "NumPy reported no error that explains the value. It reports none for a NaN that came with the data, "
                "from Python's own floats, or from a library that answers with NaN."
            )
        # A patch is tried on this expression alone, which proves little if another statement went wrong after it.
        is_whole = not birth.is_example and self.births[-1].statement is birth.statement
        return trace_of(birth.graph, birth.end, birth.step and birth.step.number, can_try_patches=is_whole)

    def _refine(self, diagnosis: Diagnosis) -> Diagnosis:
        finding, birth = diagnosis.finding, self.birth
        finding.symptom = self.sighting.description
        if birth is None and self.data is None:
            lines = {other.location.line: other.location for other in self.births[-3:]}
            finding.related += [Related("NumPy reported an error", location) for location in lines.values()]
            return diagnosis
        if birth is None:
            finding.step = None
            finding.notes.append("NumPy reported no error for it. The line is where it showed, not where it came in.")
        else:
            self._describe(birth, diagnosis)
        finding.set_title(finding.what or finding.title, self.sighting.outcome)
        return diagnosis

    def _describe(self, birth: Birth, diagnosis: Diagnosis) -> None:
        finding, step = diagnosis.finding, birth.step
        if birth.is_example:
            _drop_the_examples_numbers(birth, finding)
        if carried := self._grown(birth):
            sentence = f"the loop computes `{carried}` from its own last value, and this line's operands from that."
            divergence.rewrite(finding, Growth(0, f"{sentence} They had grown to the end of their range.", None, 0))
            finding.set_title("growth over the loop's passes", "")
        if carried or birth.is_example:
            finding.fixes = remedies.advise(diagnosis)
        finding.step = step and step.number
        if step:
            finding.notes.append(f"the step is the value of `{step.counter}`, in the loop on line {step.line}.")
        if finding.location is None or finding.location.line != self.location.line:
            finding.related.append(Related("it shows", self.location))
        if self.later or not self.sighting.birth:
            finding.notes.append("NumPy does not report where a value goes, so the link is inferred from the source.")

    def _grown(self, birth: Birth) -> str | None:
        """The variable whose growth an overflow is the end of, if there is one.

        A sum or a product only overflows on enormous operands. One outlier in a batch is enormous too, so most of an
        operand must be, and it must come from a variable that a loop carries along.
        """
        is_late = birth.is_in_a_loop and not (birth.step and birth.step.number == 0)
        overflowed = {other.op for other in self.births if other.statement is birth.statement and other.error == "over"}
        if not overflowed or overflowed & {*EXPONENTIALS, "cast"} or not is_late:
            return None
        operands = (array for value, array in birth.graph.arrays.items() if value.source and array.size)
        if not any(np.median(np.abs(array.astype(float))) > _HUGE for array in operands):
            return None
        return min(self._behind([birth.node]) & self._flow.carried, default=None)


def _has_gaps(array: Any, may_be_inf: bool) -> bool:
    """Whether an array is partly NaN, or with `may_be_inf` partly infinite.

    One that is large or lies in a file is not read.
    """
    if type(array) is not np.ndarray or array.dtype.kind != "f" or array.size > MAX_ELEMENTS:
        return False
    owner = array
    while type(owner) is np.ndarray and owner.base is not None:
        owner = owner.base
    if type(owner) is not np.ndarray:
        return False
    gaps = ~np.isfinite(array) if may_be_inf else np.isnan(array)
    return bool(gaps.any() and not gaps.all())


def _drop_the_examples_numbers(birth: Birth, finding: Finding) -> None:
    """Leave only the cause, which is all that the example has in common with what happened."""
    error = f"{_ERRORS[birth.error]} in {birth.op}"
    finding.set_title(error, "")
    finding.why = (
        f"NumPy reported {error}. Its operands could not be read: they were overwritten, are too large, "
        "are no plain arrays, or come from a call."
    )
    finding.op, finding.label, finding.elements = birth.op, None, None
    finding.operands, finding.path = [], []
