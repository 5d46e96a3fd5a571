"""Carries out the user's policy for a step that has already written its variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from whynan.frameworks.tensorflow import kernels
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.model.state import OtherState, State, WeightState


def undo(before: Mapping[Variable, Any], detail: str | None = None) -> State:
    """Put the earlier values back. None stands for one that was not seen."""
    for variable, earlier in before.items():
        if (value := kernels.known(earlier)) is not None:
            variable.restore(value)
        elif variable.floating:
            detail = "some variables were left as they are, because their earlier values were not seen"
    roles = {variable.role for variable in before}
    with_nan = {variable.role for variable in before if variable.role != "buffer" and kernels.has_nan(variable.peek())}
    weights = WeightState.RESTORED if "weight" in roles else WeightState.INTACT
    others: tuple[OtherState, ...] = ("the optimizer's state",) if "state" in with_nan else ()
    return State(WeightState.SPOILED if "weight" in with_nan else weights, others, detail)
