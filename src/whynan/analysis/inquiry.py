"""From the guilty birth to a finding: gather its operands, name the cause, and choose the line."""

from __future__ import annotations

import copy
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from whynan import known_faults
from whynan.analysis import causes, evidence, gradients, outside, upstream
from whynan.analysis.birth import Birth, place
from whynan.analysis.blame import Blame, find_guilty, loses_nan
from whynan.analysis.causes import Verdict
from whynan.analysis.graph import Readers, ancestors
from whynan.analysis.numbers import Taint, is_float, ordinary, peak, scalar, show
from whynan.analysis.runs import Survey, collect
from whynan.diagnosis import Diagnosis
from whynan.finding import Finding, Phase, Related
from whynan.trace import Op, Symptom, Trace, Value
from whynan.vocabulary import ELEMENTWISE, MOVES, SELECTIONS, SOFTMAXES

if TYPE_CHECKING:
    from whynan.trace import Array

_MAX_KEPT_VALUES = 40
_MAX_KEPT_ELEMENTS = 2**25
_UNUSUAL_INPUT = 100.0


class Inquiry:
    def __init__(self, trace: Trace, seen: Survey, symptoms: list[Symptom]) -> None:
        self.trace = trace
        self.seen = seen
        self.symptoms = symptoms
        self.readers = Readers(trace)
        self.blame = find_guilty(trace, seen, symptoms)
        self.path = self._path_from(self.blame.value)
        self.arrays = collect(trace, self._worth_keeping())
        self.finding = Finding("unknown", "", step=trace.step, framework=trace.framework, notes=list(trace.notes))
        self.diagnosis = Diagnosis(self.finding, trace, self.blame.value, arrays=self.arrays)

    def conclude(self) -> Diagnosis:
        value = self.blame.value
        if self.blame.born is None and value.producer is not None and not self._is_deliberate(value):
            self.blame = Blame(value, ~np.isfinite(self.arrays[value]))
        if self.blame.born is None:
            verdict = self._reached_unchanged()
        elif value.producer is None:
            verdict = self._from_outside()
        else:
            verdict = self._from_op(self._birth(value, self.blame.born))
        finding = self.finding
        symptom = next((s for s in self.symptoms if s.value is self.path[-1]), self.symptoms[0])
        finding.cause, finding.why = verdict.cause, verdict.why
        finding.title = f"{verdict.what} {evidence.outcome(symptom, self.seen)}"
        finding.path = finding.path + evidence.hops(self.path, self.seen)
        finding.symptom = evidence.reached(self.trace, self.seen)
        self._note_lossy_kernel()
        images = evidence.image_batch(self.trace)
        if images in self.arrays and finding.samples:
            finding.pictures = evidence.pictures(self.arrays[images], finding.samples)
        return self.diagnosis

    def input_scale(self) -> float | None:
        """The largest magnitude in the data, if that is far from what networks expect."""
        largest = max((peak(self.arrays[value]) for value in self._data() if value in self.arrays), default=0.0)
        return largest if largest > _UNUSUAL_INPUT else None

    def _data(self) -> list[Value]:
        sources = (value for value in self.seen.order if value.source and value.source.role == "data")
        return [value for value in sources if is_float(value.dtype) and 1 < math.prod(value.shape) <= 2**22][:4]

    def _path_from(self, value: Value) -> list[Value]:
        targets = {symptom.value for symptom in self.symptoms}
        tainted = self.readers.path(value, targets, self.seen.taints.__contains__)
        return tainted or self.readers.path(value, targets, lambda _: True) or [value]

    def _worth_keeping(self) -> list[Value]:
        """The ops that may get the blame with their operands, then as much of what came before as is cheap."""
        ops = [self.blame.value.producer, self._first_nan().producer, outside.first_use(self.path), self._way_back()]
        suspects = [op for op in ops if op] + [op.forward for op in ops if op and op.forward]
        needed = [self.blame.value, *(value for op in suspects for value in (*op.outputs, *op.operands))]
        born = self.blame.value.producer
        lead = (born.forward or born).operands if born else []
        optional = [
            *itertools.islice(ancestors(lead), _MAX_KEPT_VALUES),
            evidence.image_batch(self.trace),
            *self._data(),
        ]
        sizes = itertools.accumulate(math.prod(value.shape) if value else 0 for value in optional)
        needed += [value for value, size in zip(optional, sizes, strict=True) if value and size <= _MAX_KEPT_ELEMENTS]
        return [value for value in needed if value in self.seen.order]

    def _first_nan(self) -> Value:
        return next((value for value in self.path if self.seen.taints.get(value) is Taint.NAN), self.path[0])

    def _way_back(self) -> Op | None:
        """The first backward op on the path."""
        return next((v.producer for v in self.path if v.producer and v.producer.phase == "backward"), None)

    def _is_deliberate(self, value: Value) -> bool:
        assert value.producer is not None
        return any(isinstance(operand, float) and math.isinf(operand) for operand in value.producer.inputs)

    def _birth(self, value: Value, born: Array) -> Birth:
        assert value.producer is not None
        bad = ~np.isfinite(self.arrays[value])
        confirmed = born & bad if born.shape == bad.shape else bad
        return Birth(value.producer, value, confirmed if confirmed.any() else bad, self.arrays)

    def _point_at(self, op: Op, phase: Phase | None = None, during: Op | None = None) -> None:
        finding = self.finding
        self.diagnosis.op = op
        finding.op, finding.phase = op.name, phase or op.phase
        finding.location, finding.library, finding.module = op.location, op.library, op.module
        step = (during or op).step if during or finding.phase == op.phase else None
        finding.step = self.trace.step if step is None else step
        if "iteration" in op.attrs:
            finding.notes.append(f"this is iteration {op.attrs['iteration']} of the loop, counting from 0.")

    def _show_elements(self, value: Value, born: Array) -> None:
        self.finding.label = evidence.label(self.arrays[value], born)
        self.finding.elements = evidence.elements(value, born)
        self.finding.samples = evidence.samples(self.trace, value, born)

    def _relate(self, label: str, op: Op) -> None:
        own = self.finding.location
        if op.location and not (own and (own.file, own.line) == (op.location.file, op.location.line)):
            self.finding.related.append(Related(label, op.location))

    def _reached_unchanged(self) -> Verdict:
        """A deliberate infinity is fine until something adds it up, so that op gets the blame."""
        ops = [value.producer for value in self.path if value.producer]
        passive = MOVES | ELEMENTWISE | SELECTIONS | (SOFTMAXES - {"logsumexp"})
        op = next((op for op in ops if op.name not in passive), ops[-1] if ops else None)
        if op is None:
            return Verdict("unknown", "an infinity from outside the step", "no op of this step computed it.")
        self._point_at(op.forward or op, op.phase)
        if op.name == "logsumexp":
            why = "every score in a row is -inf, so its logsumexp is too."
            verdict = Verdict("fully-masked", "a logsumexp over a row that is all -inf", why)
        else:
            why = f"an infinity was put there on purpose, as a mask does, and {op.name} counted it in."
            verdict = Verdict("inf-arithmetic", "a deliberate infinity", why)
        self._relate("the infinity is set", ops[0])
        return verdict

    def _from_outside(self) -> Verdict:
        value, born = self.blame.value, self.blame.born
        source = value.source
        assert source is not None and born is not None
        made_nan = self._first_nan()
        if self.seen.taints[value] is Taint.MINUS and made_nan.producer and made_nan in self.arrays:
            birth = self._birth(made_nan, np.isnan(self.arrays[made_nan]))
            if causes.fully_masked(birth):
                return self._from_op(birth)
        verdict = outside.came_from_outside(value, self.arrays[value], born)
        if masked := self._masked_branch(value, verdict.why):
            return masked
        use = outside.first_use(self.path)
        ops = itertools.takewhile(lambda op: op is not use, (v.producer for v in self.path if v.producer))
        setter = next((op for op in ops if "sets" in op.attrs), None)
        if setter and not source.origin:
            self._point_at(setter, "input")
            self._show_elements(value, born)
            self._relate("it is first used", use or setter)
            return outside.loaded_into_weights(setter.attrs["sets"], self.arrays[value], born)
        if use:
            self._point_at(use.forward or use, "input")
        self.finding.phase = "input"
        self._show_elements(value, born)
        self.finding.label = f"in what it reads, {self.finding.label}".replace("this is", "the value is")
        batch = next((v for v in self.path if use and v in use.operands and v in self.arrays), value)
        self.finding.samples = evidence.samples(self.trace, batch, ~np.isfinite(self.arrays[batch]))
        if source.origin:
            return self._adopt(source.origin, use)
        if source.set_at and source.set_at != self.finding.location:
            self.finding.related.append(Related("it is already in the data", source.set_at))
        if source.location:
            self.finding.location, self.finding.library = source.location, None
            self.finding.label = evidence.label(self.arrays[value], born)
            if use:
                self._relate("it is first used", use)
        return verdict

    def _adopt(self, origin: Finding, use: Op | None) -> Verdict:
        """Take over the diagnosis that was made when the value was born, before this step."""
        origin = copy.deepcopy(origin)
        for name in ("phase", "op", "location", "library", "module", "label", "operands", "elements", "related"):
            setattr(self.finding, name, getattr(origin, name))
        if origin.cause not in ("bad-input", "bad-weights") and origin.step is not None:
            self.finding.step = origin.step
        if use:
            self._relate(f"it is used in step {self.trace.step}", use)
        self.finding.path = origin.path[:1]
        return Verdict(origin.cause, origin.title.partition(" made ")[0], origin.why or "")

    def _masked_branch(self, hidden: Value, description: str) -> Verdict | None:
        """A value that is not finite going forward, is dropped before the loss, and comes back in the gradient."""
        back = self._way_back()
        if back is None or self.symptoms[0].kind == "loss":
            return None
        hider = gradients.hiding_op(hidden, self.seen, self.readers)
        if hider is None:
            return None
        before = [hider, *(value.producer for value in ancestors(hider.operands, self.seen.taints.__contains__))]
        if lossy := next((op for op in before if op and loses_nan(op, self.seen)), None):
            self.blame.lost_by = lossy  # a kernel hid it, and no mask of the user's
            return None
        self._point_at(back.forward or back, "backward", during=back)
        result = back.outputs[0]
        if result in self.arrays and result in self.seen.taints:
            self._show_elements(result, ~np.isfinite(self.arrays[result]))
            self.finding.label = f"in its gradient, {self.finding.label}".replace("this is", "the value is")
        if hidden.producer:
            self._relate("the value is made", hidden.producer)
        self._relate("it is dropped", hider)
        return gradients.masked_branch(back.forward or back, description, hider)

    def _from_op(self, birth: Birth) -> Verdict:
        op = birth.op
        verdict = causes.judge(birth, lambda: self._reference(birth))
        if op.phase == "backward" and op.forward is not None:
            return self._from_gradient(birth, op.forward, verdict)
        if op.phase != "backward" and (masked := self._masked_branch(birth.value, self._described(birth, verdict))):
            return masked
        self._point_at(op)
        self._show_elements(birth.value, birth.born)
        if verdict.cause == "overflow" and (unwritten := causes.leftovers(birth)):
            self._point_at(unwritten)
            self._relate("it overflows", op)
            largest = show(peak(self.arrays[unwritten.outputs[0]]))
            self.finding.label = f"it holds values up to {largest}"
            why = f"this memory was allocated and never written. Later, {verdict.why}"
            return Verdict("uninitialized", "memory that was never written", why)
        if verdict.cause == "backend-fault":
            self.finding.notes += known_faults.about(self.trace.framework, op.attrs.get("kernel", op.name))
        if verdict.cause == "inf-arithmetic":
            self._relate_infinity(op)
        return self._with_story(birth, verdict)

    def _relate_infinity(self, op: Op) -> None:
        made = [value.producer for value in ancestors(op.operands, self.seen.taints.__contains__) if value.producer]
        literal = next((op for op in made if op.outputs and self._is_deliberate(op.outputs[0])), None)
        if literal:
            self._relate("the infinity is set", literal)

    def _described(self, birth: Birth, verdict: Verdict) -> str:
        return f"{verdict.what}{place(birth.op)} is {show(birth.result)}: {verdict.why}"

    def _from_gradient(self, birth: Birth, forward: Op, verdict: Verdict) -> Verdict:
        spoiled = next((value for value in forward.outputs if value in self.seen.taints and value in self.arrays), None)
        point = gradients.at_forward_op(birth, forward, self.arrays)
        if (
            spoiled is not None
            and verdict.cause != "fully-masked"
            and (point is None or not math.isfinite(point.result))
        ):
            hidden = point or self._birth(spoiled, ~np.isfinite(self.arrays[spoiled]))
            going_forward = causes.judge(hidden, lambda: self._reference(hidden))
            if masked := self._masked_branch(spoiled, self._described(hidden, going_forward)):
                self.finding.operands = evidence.operands(hidden)
                return masked
            if going_forward.cause != "unknown":  # arithmetic hid it, as exp(-inf) and 1 / inf do
                self._point_at(forward)
                self._show_elements(spoiled, hidden.born)
                return self._with_story(hidden, going_forward)
        self._point_at(forward, "backward", during=birth.op)
        self._show_elements(birth.value, birth.born)
        self.finding.label = f"in its gradient, {self.finding.label}".replace("this is", "the value is")
        if verdict.cause in ("overflow", "fully-masked", "inf-arithmetic"):
            verdict.why = f"in the gradient of {forward.name}, {verdict.why}"
            return verdict
        if verdict.cause == "backend-fault" and forward.name in ("conv", "matmul", "attention"):
            return verdict
        verdict = gradients.singular_gradient(forward, point, birth)
        return self._with_story(point, verdict) if point else verdict

    def _with_story(self, birth: Birth, verdict: Verdict) -> Verdict:
        self.finding.operands = evidence.operands(birth)
        if verdict.culprit is None:
            return verdict
        story = upstream.tell(birth, verdict.culprit)
        self.diagnosis.upstream = story.ops
        rounding = self._in_float64(birth, verdict.culprit) if verdict.cause != "overflow" else None
        verdict.why = " ".join([verdict.why, *story.sentences, *filter(None, [rounding])])
        return verdict

    def _in_float64(self, birth: Birth, culprit: int) -> str | None:
        """Whether the operand's value is owed to rounding or to the mathematics."""
        operand, index, actual = birth.op.inputs[culprit], birth.index_in(culprit), birth.at(culprit)
        if not isinstance(operand, Value) or operand.producer is None or operand.dtype == "float64":
            return None
        exact = collect(self.trace, [operand], precise=True).get(operand) if is_float(operand.dtype) else None
        if exact is None or index is None or actual is None or exact.shape != self.arrays[operand].shape:
            return None
        value = scalar(exact[index])
        if value == actual:
            return f"In float64 it is {show(value)} too."
        return None if show(value) == show(actual) or math.isnan(value) else f"In float64 it is {show(value)}."

    def _reference(self, birth: Birth) -> Array | None:
        op = birth.op
        if not all(value in self.arrays for value in op.operands):
            return None
        results = self.trace.reference(op, [self.arrays[value] for value in op.operands])
        position = op.outputs.index(birth.value)
        return ordinary(results[position]) if results and position < len(results) else None

    def _note_lossy_kernel(self) -> None:
        changed = (v.producer for v in self.path if v.producer and v in self.seen.taints)
        op = self.blame.lost_by or next((op for op in changed if loses_nan(op, self.seen)), None)
        if op is not None:
            kernel = op.attrs.get("kernel", op.name)
            became = self.seen.taints[op.outputs[0]].value if op.outputs[0] in self.seen.taints else "a finite number"
            self.finding.notes.append(
                f"on its way, {kernel}{place(op, self.diagnosis.op)} turned the NaN into {became}. "
                "`whynan probe` lists the kernels that do that."
            )
            self.finding.notes += known_faults.about(self.trace.framework, kernel)
