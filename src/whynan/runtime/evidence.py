"""What the user has asked to keep of a failing step: a capsule, or a look in the debugger."""

from __future__ import annotations

import copy
from collections.abc import Callable

from whynan.model.diagnosis import Diagnosis
from whynan.model.errors import InputError
from whynan.model.finding import Finding
from whynan.model.history import History
from whynan.model.options import Options
from whynan.model.trace import Trace
from whynan.source import display_path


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
