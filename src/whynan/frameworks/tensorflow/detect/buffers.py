"""Which variables a step has made non-finite, and which of those are state that the model needs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from whynan.frameworks.tensorflow import kernels
from whynan.frameworks.tensorflow.detect.steps import Steps
from whynan.frameworks.tensorflow.record.recording import Recording
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.frameworks.tensorflow.replay.nodes import Slot
from whynan.frameworks.tensorflow.replay.unroll import Unroller, unobserved
from whynan.model.trace import ReplayError

_MAX_QUIET_DIAGNOSES = 5
_ADDS = ("Add", "AddV2", "Sub", "Cast", "Reshape")
_SCALES = ("Mul", "RealDiv")
_MAX_DEPTH = 6  # an average is a few ops


def spoiled(norms: Mapping[Variable, float], before: Mapping[Variable, Any]) -> list[Variable]:
    """Those that have a new non-finite element. One that is finite again loses its origin."""
    found = []
    for variable, norm in norms.items():
        if math.isfinite(norm):
            variable.origin = None
        elif variable.spoiled_since(before.get(variable)):
            found.append(variable)
    return found


class BufferCheck:
    """Variables that are neither trained nor an optimizer's: moving averages, but also metrics and accumulators."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._diagnoses = 0

    def averages(self, variables: list[Variable], recording: Callable[[], Recording]) -> list[Variable]:
        """Those that are moving averages, and so lasting state.

        A scalar is taken for a metric. Of any other, a replay shows once how it is computed.
        """
        unknown = [v for v in variables if v.is_average is None and kernels.as_array(v.current()).ndim]
        cells = {}
        if unknown:
            with unobserved(), contextlib.suppress(ReplayError):
                cells = Unroller(recording()).interpreter.cells
        for variable in unknown:
            variable.is_average = variable in cells and _decays(cells[variable].content, cells[variable].replaced)
        return [variable for variable in variables if variable.is_average]

    def keep_origin(self, variables: list[Variable], recording: Callable[[], Recording]) -> None:
        """Diagnose the step without reporting it, and keep the finding with the variables.

        An accumulator may pass its NaN on in a later step, or be reset first.
        """
        fresh = [v for v in variables if v.origin is None and kernels.as_array(v.current()).ndim]
        if fresh and self._diagnoses < _MAX_QUIET_DIAGNOSES:
            self._diagnoses += 1
            symptom = f"`{fresh[0].name or 'a variable'}` is not finite"
            steps = self._steps
            step = steps.describe(symptom, replace(recording(), also=fresh))
            diagnosis = steps.session.diagnoser.examine(step.trace, step.as_seen(), with_fixes=True)
            origin = steps.pipelines.follow(diagnosis, step, may_read_again=False).finding
            for variable in fresh:
                variable.origin = origin


def _decays(new: Any, old: Any, is_scaled: bool = False, depth: int = _MAX_DEPTH) -> bool:
    """Whether `new` is a sum in which `old` is multiplied by a number, as in a moving average."""
    if new is old or not isinstance(new, Slot) or new.node is None or not depth:
        return new is old and is_scaled
    node = new.node
    if node.type.startswith("FusedBatchNorm"):
        return old in node.inputs[3:]
    scales = node.type in _SCALES and any(slot.tensor.shape.rank == 0 for slot in node.inputs)
    return (scales or node.type in _ADDS) and any(
        _decays(slot, old, is_scaled or scales, depth - 1) for slot in node.inputs
    )
