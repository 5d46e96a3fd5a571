"""Find the birth that is guilty of the symptom, among all the harmless ones.

One run heals each non-finite element as it appears. Every op then sees finite operands, so whatever needs healing
was born there. Further runs leave births unhealed, to find the first one that brings the symptom back.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.graph import ancestors
from whynan.analysis.numbers import Taint, is_float, ordinary, taint_of
from whynan.analysis.outside import has_infinity
from whynan.analysis.runs import Survey, run_until
from whynan.model.trace import Op, Symptom, Tensor, Trace, Value
from whynan.ops.vocabulary import ELEMENTWISE, MOVES, SELECTIONS, SOFTMAXES

if TYPE_CHECKING:
    from whynan.model.trace import Array

_FINITE, _INFINITE, _NAN = range(3)
_MAY_ABSORB = MOVES | SELECTIONS | SOFTMAXES
_MEANT_TO_DROP = MOVES | {"where", "index", "nan_to_num", "nansum", "nanmean", "nanmedian", "fmax", "fmin"}

Replace = Callable[["Array", "Array"], "Array"]


@dataclass
class Blame:
    value: Value
    born: Array | None  # which elements; None where a deliberate infinity simply reached the symptom
    lost_by: Op | None = None  # the kernel that turned this value's NaN into a number on its way


def stand_in(array: Array, born: Array) -> Array:
    """Values that few ops are singular at: not 0, not 1, and with the sign of an infinity."""
    return np.where(born, np.where(array == -np.inf, -0.5, 0.5), array).astype(array.dtype)


def find_guilty(trace: Trace, seen: Survey, symptoms: list[Symptom]) -> Blame:
    targets = [symptom.value for symptom in symptoms]
    blame = Healer(trace, seen, symptoms, seen.tainted_ancestors(targets)).guilty()
    return _behind_a_lost_nan(trace, seen, symptoms, blame) or blame


def _behind_a_lost_nan(trace: Trace, seen: Survey, symptoms: list[Symptom], blame: Blame) -> Blame | None:
    """A kernel can turn NaN into a number that does harm later. Then the NaN's birth is the origin."""
    for value in ancestors([blame.value]):
        op = value.producer
        if op is None or value in seen.taints or not loses_nan(op, seen):
            continue
        lost = [operand for operand in op.operands if operand in seen.taints]
        healer = Healer(trace, seen, symptoms, seen.tainted_ancestors(lost))
        if healer.heal_all() == _FINITE and healer.births:
            born, mask = next(iter(healer.births.items()))
            return Blame(born, mask, lost_by=op)
        break  # each try costs a run, and the nearest kernel is by far the likeliest
    return None


def loses_nan(op: Op, seen: Survey) -> bool:
    return (
        op.phase in ("input", "forward")
        and op.name not in _MEANT_TO_DROP
        and any(is_float(value.dtype) for value in op.outputs[:1])
        and any(seen.taints.get(value) is Taint.NAN for value in op.operands)
        # Later outputs are statistics for the backward pass. Attention's keep the NaN that its result loses.
        and seen.taints.get(op.outputs[0]) is not Taint.NAN
    )


class Healer:
    """Runs the step with the births among `suspects` replaced."""

    def __init__(
        self,
        trace: Trace,
        seen: Survey,
        symptoms: list[Symptom],
        suspects: Collection[Value],
        replace: Replace = stand_in,
    ) -> None:
        self._trace = trace
        self._seen = seen
        self._symptoms = {symptom.value: symptom for symptom in symptoms}
        self._suspects = set(suspects)
        self._replace = replace
        self.births: dict[Value, Array] = {}
        self._born_nan: dict[Value, Array] = {}
        self._deliberate: dict[Value, Array] = {}

    def guilty(self) -> Blame:
        healed = self.heal_all()
        births = list(self.births)
        worst = max(self._severity(symptom, self._seen.taints[value]) for value, symptom in self._symptoms.items())
        if not births or healed == worst:
            if healed is None or not self._deliberate:
                return Blame(min(self._suspects, key=self._seen.order.__getitem__), None)
            return Blame(next(iter(self._deliberate)), None)

        def returns(last: int) -> bool:
            return (self._run_healing(set(births[last + 1 :])) or _FINITE) > (healed or _FINITE)

        if len(births) == 1 or healed is None or returns(0):
            guilty = births[0]
        else:
            guilty = births[bisect.bisect_left(range(len(births)), True, 1, len(births) - 1, key=returns)]
        return Blame(guilty, self.births[guilty])

    def heal_all(self) -> int | None:
        """Heal every birth, and note each. Returns how bad the symptom still is, or None if the run broke off."""
        return self._run(self.heal)

    def heal(self, value: Value, array: Array) -> Array | None:
        born = np.isnan(array) | (np.isinf(array) & ~self._meant(value, array))
        if (infinite := np.isinf(array) & ~born).any():
            self._deliberate[value] = infinite
        if not born.any():
            return None
        self.births[value], self._born_nan[value] = born, np.isnan(array)
        return self._replace(array, born)

    def _run_healing(self, births: set[Value]) -> int | None:
        read_by_births = {operand for value in births if value.producer for operand in value.producer.operands}
        spoiled: dict[Value, Array] = {}

        def heal(value: Value, array: Array) -> Array | None:
            healed = None
            if value in births:
                # Healing must not hide what an unhealed birth has passed on to the same elements.
                own = np.where(self._born_nan[value], np.isnan(array), np.isinf(array))
                own = own & ~_passed_on(value.producer, spoiled, array.shape, _MAY_ABSORB)
                healed = self._replace(array, self.births[value] & own)
            if value in read_by_births:
                bad = ~np.isfinite(array if healed is None else healed) & ~self._deliberate.get(value, np.False_)
                spoiled.update({value: bad} if bad.any() else {})
            return healed

        return self._run(heal)

    def _run(self, heal: Callable[[Value, Array], Array | None]) -> int | None:
        severity = _FINITE

        def visit(value: Value, tensor: Tensor) -> Array | None:
            nonlocal severity
            if value in self._seen.decisions:  # healing must not change a mask, or shapes change with it
                return self._seen.decisions[value]
            if (value not in self._suspects and value not in self._symptoms) or tensor.is_finite():
                return None
            array = ordinary(tensor.numpy())
            healed = heal(value, array) if value in self._suspects else None
            if value in self._symptoms:
                taint = taint_of(array if healed is None else healed)
                severity = max(severity, self._severity(self._symptoms[value], taint))
            return healed

        return severity if run_until(self._trace, self._symptoms, visit) else None

    @staticmethod
    def _severity(symptom: Symptom, taint: Taint | None) -> int:
        if taint is Taint.NAN:
            return _NAN
        return _FINITE if taint is None or symptom.kind == "output" else _INFINITE

    def _meant(self, value: Value, array: Array) -> Array:
        """Where an infinity would be deliberate: it was written as a literal, or follows from one that was."""
        op = value.producer
        if op is None:
            return np.asarray(_is_deliberate_source(value, array))
        if op.name == "empty":
            return np.asarray(False)
        if has_infinity(op):
            return np.asarray(True)
        return _passed_on(op, self._deliberate, array.shape, ())


def _passed_on(op: Op | None, marked: dict[Value, Array], shape: tuple[int, ...], absorbing: Collection[str]) -> Array:
    """The results that marked operand elements reach: for an op that mixes elements, all unless it is `absorbing`."""
    masks = [marked[operand] for operand in op.operands if operand in marked] if op else []
    if op is None or not masks:
        return np.asarray(False)
    if op.name in ELEMENTWISE:
        with contextlib.suppress(ValueError):
            return np.broadcast_to(np.logical_or.reduce(np.broadcast_arrays(*masks)), shape)
    return np.asarray(op.name not in absorbing)


def _is_deliberate_source(value: Value, array: Array) -> bool:
    source = value.source
    if source is None or source.role == "constant":
        return True
    if source.origin is not None or source.role in ("weight", "output"):
        return False
    is_additive_mask = not array[array != -np.inf].any()
    return is_additive_mask or (source.role == "buffer" and not np.isnan(array).any())
