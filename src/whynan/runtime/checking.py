"""The watched process's side of `whynan check`: it has the first sound steps examined, and ends the program."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from whynan.model.finding import Coverage, Hazard, Location
from whynan.model.step import Changing, Loaded
from whynan.model.trace import Trace
from whynan.runtime import exemptions
from whynan.runtime.quiet import unnoticed
from whynan.runtime.session import Session

if TYPE_CHECKING:
    from whynan.hazards.inspection import Inspection

_RECENT_BATCHES = 4  # a trainer may fetch ahead of the step


class Checker:
    def __init__(self, session: Session) -> None:
        self._session, self._options = session, session.options
        self._offered = 0
        self.loaded: deque[Loaded] = deque(maxlen=_RECENT_BATCHES)
        self.fallback: tuple[Callable[[], Trace], Changing] | None = None

    def step_done(self) -> None:
        """One call can make many updates, and it takes two steps to tell the batch from the program's constants."""
        wanted = self._options.check_steps
        if self._session.steps >= wanted and (self._offered != 1 or wanted == 1):
            self.finish()
            self._session.end_program()

    def finish(self) -> None:
        if self.fallback and self._inspection.lacks_a_loss:
            self._examine(*self.fallback, is_last=True)

    def offer(self, build: Callable[[], Trace], changing: Changing) -> None:
        if self._offered < self._options.check_steps and not self._session.is_exempt:
            self._offered += 1
            self._examine(build, changing, is_last=self._offered == self._options.check_steps)

    def _examine(self, build: Callable[[], Trace], changing: Changing, is_last: bool) -> None:
        with self._session.guard("checking a step for hazards"), unnoticed():
            for hazard in self._inspection.examine(build, changing, list(self.loaded), is_last):
                self._add(hazard)
        self._session.flush()

    @functools.cached_property
    def _inspection(self) -> Inspection:
        from whynan.hazards.inspection import Inspection  # and NumPy with it, which the program must import first

        coverage = self._session.report.coverage = Coverage()
        return Inspection(self._options, coverage, self._is_settled)

    def _is_settled(self, location: Location | None) -> bool:
        is_listed = location is not None and any(one.location == location for one in self._session.report.hazards)
        return is_listed or exemptions.covers_location(location, self._options)

    def _add(self, hazard: Hazard) -> None:
        hazards = self._session.report.hazards
        if not exemptions.covers_finding(hazard, self._options) and all(h.origin != hazard.origin for h in hazards):
            hazard.exemption, hazard.rank = exemptions.advice(hazard), self._session.rank
            hazards.append(hazard)
            hazards.sort(key=lambda one: one.witness.distance)
