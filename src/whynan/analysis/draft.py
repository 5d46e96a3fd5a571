"""The guilty birth with its operands gathered, and the finding that is being written about it."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis import evidence, outside, upstream
from whynan.analysis.birth import Birth, Reason
from whynan.analysis.blame import find_guilty
from whynan.analysis.graph import Readers, affordable, ancestors, makers, role_of
from whynan.analysis.numbers import Taint, is_float, ordinary, scalar, show
from whynan.analysis.runs import Survey, collect
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import UNKNOWN, Finding, Phase, Related
from whynan.model.trace import Op, Symptom, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_MAX_KEPT_VALUES = 40
_MAX_KEPT_ELEMENTS = 2**25
# How a device or a kernel refuses float64: Apple's MPS has none at all. That may cost a detail, but never the finding.
# A LookupError is for a value that the run did not reach, or that was not kept.
_NO_FLOAT64 = (TypeError, ValueError, RuntimeError, MemoryError, LookupError)


class Draft:
    """A finding in the making. Creating one finds the guilty birth and gathers the arrays round it.

    `whynan.diagnosis` then chooses the cause, and fills in `finding` through the methods here. `symptoms` are the
    ones to explain, and `path` leads from the birth to one of them.
    """

    def __init__(self, trace: Trace, seen: Survey, symptoms: list[Symptom]) -> None:
        self.trace = trace
        self.seen = seen
        self.symptoms = symptoms
        self.readers = Readers(trace)
        self.blame = find_guilty(trace, seen, symptoms)
        self.spoiled_data = self._literal_in_the_data()
        self.path = self._path_from(self.spoiled_data or self.blame.value)
        self.arrays = collect(trace, self._worth_keeping())
        self.finding = Finding(UNKNOWN, "", step=trace.step, framework=trace.framework, notes=list(trace.notes))
        self.diagnosis = Diagnosis(self.finding, trace, self.blame.value, arrays=self.arrays)

    def _data(self) -> list[Value]:
        """The first few inputs, from which the advice tells whether the data needs scaling."""
        sources = (value for value in self.seen.order if role_of(value) == "data")
        return [value for value in sources if is_float(value.dtype) and 1 < math.prod(value.shape) <= 2**22][:4]

    def _path_from(self, value: Value) -> list[Value]:
        """The way to a symptom. It passes finite values only if it must, as when a kernel lost the NaN."""
        targets = {symptom.value for symptom in self.symptoms}
        tainted = self.readers.path(value, targets, self.seen.taints.__contains__)
        return tainted or self.readers.path(value, targets, lambda _: True) or [value]

    def _worth_keeping(self) -> list[Value]:
        """The ops that may get the blame with their operands, then as much of what came before as is cheap."""
        ops = [
            self.blame.value.producer,
            self.first_nan().producer,
            outside.first_use(self.path[1:]),
            self.way_back(),
        ]
        suspects = [op for op in ops if op] + [op.forward for op in ops if op and op.forward]
        needed = [self.blame.value, self.path[0], *(value for op in suspects for value in (*op.outputs, *op.operands))]
        born = self.blame.value.producer
        lead = (born.forward or born).operands if born else []
        optional = [
            *itertools.islice(ancestors(lead), _MAX_KEPT_VALUES),
            evidence.image_batch(self.trace),
            *self._data(),
        ]
        needed += affordable(list(filter(None, optional)), _MAX_KEPT_ELEMENTS)
        return [value for value in needed if value in self.seen.order]

    def first_nan(self) -> Value:
        """The first value on the path that holds NaN, or the path's start if there are only infinities."""
        return next((value for value in self.path if self.seen.taints.get(value) is Taint.NAN), self.path[0])

    def way_back(self) -> Op | None:
        """The first backward op on the path."""
        return next((op for op in makers(self.path) if op.phase == "backward"), None)

    def non_finite(self, value: Value) -> Array:
        """A mask of the value's elements that are not finite in the step as it happened."""
        return ~np.isfinite(self.arrays[value])

    def birth(self, value: Value, born: Array) -> Birth:
        """The birth of those of the `born` elements that are not finite in the step as it happened."""
        bad = self.non_finite(value)
        confirmed = born & bad if born.shape == bad.shape else bad
        return self.element_of(value, confirmed if confirmed.any() else bad)

    def element_of(self, value: Value, chosen: Array) -> Birth:
        """The chosen elements with their operands, whether or not they are finite."""
        assert value.producer is not None
        return Birth(value.producer, value, chosen, self.arrays, lambda: self._reference(value))

    def point_at(self, op: Op, phase: Phase | None = None, during: Op | None = None) -> None:
        """Blame this op's line. For a fault in its gradient, `during` is the backward op that was running."""
        finding = self.finding
        self.diagnosis.op = op
        finding.op, finding.phase = op.name, phase or op.phase
        finding.location, finding.library, finding.module = op.location, op.library, op.module
        step = (during or op).step if during or finding.phase == op.phase else None
        finding.step = self.trace.step if step is None else step
        if "iteration" in op.attrs:
            finding.notes.append(f"this is iteration {op.attrs['iteration']} of the loop, counting from 0.")

    def show_elements(self, value: Value, born: Array, where: str | None = None) -> None:
        """Say which elements and samples are bad. `where` is needed if they are not the underlined expression's."""
        label = evidence.label(self.arrays[value], born)
        self.finding.label = f"{where}, {label.replace('this is', 'the value is')}" if where else label
        self.finding.elements = evidence.elements(value, born)
        self.finding.samples = evidence.samples(self.trace, value, born)

    def relate(self, label: str, op: Op, is_origin: bool = False) -> None:
        """Mention the op's line, unless it is the one that gets the blame."""
        own = self.finding.location
        if op.location and not (own and (own.file, own.line) == (op.location.file, op.location.line)):
            self.finding.related.append(Related(label, op.location, is_origin))

    def with_upstream(self, birth: Birth, reason: Reason) -> Reason:
        """Add to the reason how the bad operand got its value, and what it would be in float64."""
        self.finding.operands = evidence.operands(birth)
        if reason.culprit is None:
            return reason
        sentences, self.diagnosis.upstream = upstream.follow(birth, reason.culprit)
        rounding = self._in_float64(birth, reason.culprit) if reason.may_be_rounding else None
        reason.why = " ".join(filter(None, [reason.why, *sentences, rounding]))
        return reason

    def _in_float64(self, birth: Birth, culprit: int) -> str | None:
        """Whether the operand's value is owed to rounding or to the mathematics."""
        operand, index, actual = birth.op.inputs[culprit], birth.index_in(culprit), birth.at(culprit)
        if (
            not isinstance(operand, Value)
            or not operand.producer
            or operand.dtype == "float64"
            or not is_float(operand.dtype)
        ):
            return None
        try:
            exact = collect(self.trace, [operand], precise=True)[operand]
        except _NO_FLOAT64:
            return None
        if index is None or actual is None or exact.shape != self.arrays[operand].shape:
            return None
        value = self.diagnosis.in_float64 = scalar(exact[index])
        if value == actual:
            return f"In float64 it is {show(value)} too."
        return None if show(value) == show(actual) or math.isnan(value) else f"In float64 it is {show(value)}."

    def _reference(self, result: Value) -> Array | None:
        """The result as its op alone gives it in float64, if the operands were kept and the framework can tell."""
        op = result.producer
        assert op is not None
        with contextlib.suppress(*_NO_FLOAT64):
            if results := self.trace.reference(op, [self.arrays[value] for value in op.operands]):
                return ordinary(results[op.outputs.index(result)])
        return None

    def _literal_in_the_data(self) -> Value | None:
        """A NaN or an infinity that was written out as a number, but into data rather than into a mask."""
        guilty, taints = self.blame.value, self.seen.taints
        for root in self.seen.tainted_ancestors([guilty]):
            if op := root.producer:
                is_literal = op.phase == "input" and outside.has_literal(op)
            else:
                # Data that holds nothing but 0 and -inf has been taken for a mask so far.
                passed_over = root is not guilty or self.blame.born is None
                roles = ("constant", "data") if passed_over else ("constant",)
                is_literal = role_of(root) in roles and taints[root] is not Taint.NAN
            if is_literal and (root is guilty or taints[root] is not Taint.NAN):
                path = self._path_from(root)
                use = outside.first_use(path[1:])
                if use and outside.computes_as_with_data(use, taints[root], path):
                    return root
        return None
