"""A step as the recorder sends it, and what a diagnosis needs from it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from whynan.frameworks.libtorch.lines import CallPlace, Lines
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding
from whynan.model.framework import LIBTORCH
from whynan.model.history import History, StepStats
from whynan.model.step import Step
from whynan.model.trace import ReplayError, Trace

if TYPE_CHECKING:
    from whynan.frameworks.torch.replay.failure import Failure


class SentStep:
    """Its tensors are in a file that the recorder removes once it has its answer."""

    def __init__(self, data: dict[str, Any], lines: Lines) -> None:
        self._data, self._lines = data, lines
        # By the number of the site. A call that has none is at no place.
        self._places: dict[int | None, CallPlace] = dict(enumerate(lines.places(data["tables"]["sites"])))
        self._places[None] = CallPlace()
        self.place = self._places[data["site"]]

    def history(self) -> History:
        history = History()
        history.layers = [name or f"parameter {position}" for position, name in enumerate(self._data["layers"])]
        for stats in filter(None, self._data["history"]):
            history.add(StepStats(**stats))
        return history

    def signature(self) -> Hashable:
        try:
            return self._failure(with_births=False).signature()
        except ReplayError:
            return None

    def trace(self) -> Trace:
        trace = self._failure(with_births=True).trace()
        own, theirs = sys.modules["torch"].__version__.partition("+")[0], self._data["version"]
        if own.split(".")[:2] != theirs.split(".")[:2]:
            trace.notes.append(f"the program uses libtorch {theirs}, and the step was run again with torch {own}.")
        if any(storage["device"] != "cpu" for storage in self._data["tables"]["storages"]):
            trace.notes.append("the step was run again on the CPU, with other kernels and other random numbers.")
        if self._data["tape"]["truncated"]:
            trace.notes.append("the step was too long to record whole, so the value may have been born earlier.")
        return trace

    def notes_on_lines(self, diagnosis: Diagnosis) -> list[str]:
        if not self._lines.has_addr2line:
            return ["there is no addr2line to find the line with. Install binutils."]
        if diagnosis.finding.location:
            return []
        function = diagnosis.op.attrs.get("function") if diagnosis.op else None
        where = f"it happened in `{function}`. " if function else ""
        has_lines = not function and any(place.location for place in self._places.values())
        return [] if has_lines else [f"{where}There is no debug information to give the line: compile with -g."]

    def _failure(self, *, with_births: bool) -> Failure:
        if self._data["symptom"] == "unrecorded-update":
            raise ReplayError("no copy of the weights was kept, as nothing had pointed to a fault in the update")
        if importlib.util.find_spec("torch") is None:
            raise ReplayError(f"{sys.executable} has no torch. Install torch=={self._data['version']} beside whynan")
        from whynan.frameworks.libtorch.replay.rebuild import RebuiltStep

        step = RebuiltStep(self._data, self._places, _diagnose_birth)
        if with_births:
            step.explain_births()
        return step.failure("exception" if self._data["symptom"] == "crash" else "loss")


def _diagnose_birth(failure: Failure) -> Finding:
    from whynan.runtime.pipeline import examine

    step = Step(framework=LIBTORCH.name, number=failure.tape.step, symptom="a value is not finite", trace=failure.trace)
    return examine(step.trace, step.as_seen(), History(), with_fixes=False).finding
