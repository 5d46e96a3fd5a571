"""What the user has asked to keep of a failing step: a capsule, a look in the debugger, the weights before it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path

from whynan import causes
from whynan.model.diagnosis import Diagnosis
from whynan.model.errors import InputError
from whynan.model.finding import Finding
from whynan.model.history import History
from whynan.model.options import Options
from whynan.model.state import State, WeightState
from whynan.model.step import Step
from whynan.model.trace import Trace
from whynan.reports.files import replacing
from whynan.source import display_path

_WORTH_SAVING_STEPS = 100


class Evidence:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.debugger: Callable[[Diagnosis], None] | None = None
        self._latest: Diagnosis | None = None
        self._latest_step: tuple[Trace | None, History] | None = None
        self._in_capsule: Finding | None = None

    def keep(self, diagnosis: Diagnosis, history: History, options: Options) -> None:
        """Hold on to the latest diagnosis, where a debugger or a capsule may want it."""
        if self.debugger:
            self._latest = diagnosis
        if options.capsule and not self._has_last_capsule:
            self._latest_step = diagnosis.trace, copy.deepcopy(history)

    def save_capsule(self, finding: Finding, history: History, folder: str) -> None:
        """Save the step that was diagnosed last. That is a run's first finding, or the error that ends it."""
        if self._in_capsule and (self._has_last_capsule or finding.level != "error"):
            return
        from whynan.reports import capsule

        (trace, history), self._latest_step = self._latest_step or (None, history), None
        try:
            capsule.save(folder, finding, trace, history)
        except (OSError, InputError) as error:
            self._warn(f"the capsule was not saved: {getattr(error, 'strerror', None) or error}")
        else:
            if self._in_capsule:
                self._in_capsule.capsule = None
            finding.capsule, self._in_capsule = display_path(folder), finding

    @property
    def _has_last_capsule(self) -> bool:
        """Whether the capsule holds a step that whynan acted on. One that the run went past gives way to an error."""
        held = self._in_capsule
        return held is not None and (held.level == "error" or held.action != "continue")

    def debug(self) -> None:
        if self.debugger and self._latest:
            self.debugger(self._latest)

    def save_state(self, step: Step, state: State, finding: Finding, path: str | None) -> None:
        """Save the weights from before a stop. With no `path`, say in the finding that they could have been saved."""
        is_spoiled = state.weights in (WeightState.SPOILED, WeightState.UNKNOWN)
        problem = None
        if is_spoiled or causes.named(finding.cause).spoils_weights:
            problem = "they are not sound"
        elif step.save is None:
            problem = "whynan cannot save them in this kind of program"
        elif path:
            problem = _save(step.save, path, finding)
        elif (step.number or 0) >= _WORTH_SAVING_STEPS:
            finding.set_note("with --save-on-stop PATH,", "whynan saves the weights here, to resume from.")
        if path and problem:
            self._warn(f"the weights were not saved: {problem}")


def _save(save: Callable[[str], str | None], path: str, finding: Finding) -> str | None:
    """Have the adapter write the file, and name it in the finding. Returns what went wrong, if anything did."""
    try:
        with replacing(Path(path)) as scratch:
            how_to_load = save(str(scratch))
    except (OSError, RuntimeError) as error:  # PyTorch reports a full disk as a RuntimeError
        return getattr(error, "strerror", None) or str(error)[:200]
    if how_to_load:
        finding.saved_state = display_path(path)
        finding.set_note("the weights and the optimizer's state are in", f"{finding.saved_state}: {how_to_load}.")
    return None
