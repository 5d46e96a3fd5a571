"""Redo a step with its non-finite values replaced where they are born."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.blame import Healer, stand_in
from whynan.analysis.numbers import ordinary
from whynan.analysis.runs import collect, survey
from whynan.model.trace import Tensor, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array


@dataclass
class Sanitized:
    """A step that was redone, and ended finite."""

    arrays: dict[Value, Array]  # each symptom's value in the redone step
    replaced: int


def _nearest_sound(array: Array, born: Array) -> Array:
    """NaN becomes 0, and an infinity the tensor's largest or smallest finite value, which the next op can bear."""
    sound = array[np.isfinite(array)].real
    low, high = (sound.min(), sound.max()) if sound.size else (0, 0)
    return np.where(born, np.nan_to_num(array, posinf=high, neginf=low), array)


def sanitize(trace: Trace) -> Sanitized | None:
    """Redo the step with every birth healed. None if no replacement makes it end finite."""

    def heal(value: Value, tensor: Tensor) -> Array | None:
        if value in suspects and not tensor.is_finite():
            return healer.heal(value, ordinary(tensor.numpy()))
        return seen.decisions.get(value)

    with np.errstate(all="ignore"):
        seen, wanted = survey(trace), {symptom.value for symptom in trace.symptoms}
        failing = [symptom.value for symptom in trace.symptoms if seen.shows(symptom)]
        suspects = set(seen.tainted_ancestors(failing))
        for replace in (_nearest_sound, stand_in) if failing else ():
            healer = Healer(trace, seen, trace.symptoms, suspects, replace)
            arrays = collect(trace, wanted, heal)
            if all(value in arrays and np.isfinite(arrays[value]).all() for value in wanted):
                return Sanitized(arrays, sum(int(born.sum()) for born in healer.births.values()))
    return None
