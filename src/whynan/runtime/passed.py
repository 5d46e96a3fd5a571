"""The findings that a run goes on past: warnings and notes.

While the program runs, whynan only reads it. So a step that cannot be diagnosed in full without calling the program
gets a provisional finding, and is kept until the program has ended.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from whynan import causes
from whynan.model.finding import UNKNOWN, Finding, Level
from whynan.model.state import WeightState
from whynan.model.step import Step
from whynan.reports.state import after_passing
from whynan.runtime import exemptions
from whynan.runtime.diagnosing import Diagnoser
from whynan.runtime.findings import Findings
from whynan.runtime.policy import Event
from whynan.runtime.provenance import add_records
from whynan.runtime.run import WatchedRun

_MAX_PLACES = 32
_FIRST_FEW = 8  # at one place. After those, only the 16th, the 32nd and so on are diagnosed


@dataclass
class _Place:
    """A line at which non-finite values are seen."""

    times: int = 0
    finding: Finding | None = None  # of the latest step that was diagnosed; None for a false alarm
    last_seen: int = 0  # the count of updates then
    waiting: Step | None = None  # the latest step, while the finding is provisional
    first: tuple[Step, AbstractContextManager[bool]] | None = None  # the first such step, and its weights


def _may_be_of_spoiled_weights(finding: Finding) -> bool:
    return not finding.is_explained or causes.named(finding.cause).spoils_weights


class PassedSteps:
    def __init__(self, run: WatchedRun, diagnoser: Diagnoser, findings: Findings) -> None:
        self._run, self._diagnoser, self._findings = run, diagnoser, findings
        self._places: dict[Hashable, _Place] = {}
        self.has_let_through = False  # the user has allowed a non-finite value to reach the weights

    def add(self, event: Event, step: Step, level: Level) -> None:
        """Count the step, and diagnose it if it is among the first few at its place.

        A program may meet a NaN in every step, so the cost must not grow with their number.
        """
        key = event, level, step.location
        if key not in self._places and len(self._places) >= _MAX_PLACES and level == "note":
            return
        place = self._places.setdefault(key, _Place())
        place.times, place.last_seen = place.times + 1, self._run.steps
        if place.times <= _FIRST_FEW or place.times.bit_count() == 1:
            place.finding = self._diagnose(event, step, level, is_new=place.finding is None)
        elif place.finding:
            place.finding.count += step.repeats
            if place.finding.records:
                place.finding.set_note("the records are those of", "only some of these steps.")
        if place.finding and place.finding.provisional:
            if place.waiting is None and step.copy_weights:
                with self._run.guard("copying the weights"):
                    weights = step.copy_weights()
                    place.first = (step, weights) if weights else None
            place.waiting = step
        if place.times == 1:
            self._run.flush()

    def _diagnose(self, event: Event, step: Step, level: Level, is_new: bool) -> Finding | None:
        run = self._run
        wants_fixes = is_new and (self._is_shown_in_full(level) or run.is_ending)
        finding = self._diagnoser.passively(step, with_fixes=wants_fixes)
        if finding is None or exemptions.covers_finding(finding, run.options):
            return None
        if self.has_let_through and level == "note" and _may_be_of_spoiled_weights(finding):
            return None
        if not finding.is_explained:
            finding.label = None  # it would stand at the line where the value was only seen
        wants_more = not finding.is_explained or self._is_shown_in_full(level)
        finding.provisional = step.passive_trace is not None and wants_more and run.sees_the_end
        finding.weights = step.state.weights
        with run.guard("reading the program's counters"):
            run.provenance.add_counters(finding, step)
        is_sound = step.state.weights is not WeightState.UNKNOWN and not step.state.holds_the_value
        if is_sound and event is not Event.MISUSE:
            finding.state = after_passing(made_update=event is Event.UPDATE)
        if step.passive_trace and not finding.is_explained and not run.sees_the_end:
            finding.notes.append(
                "under `whynan run`, the model is run again once the program has ended, to find the line."
            )
        return self._findings.add(finding, level, "continue", step.repeats)

    def _is_shown_in_full(self, level: Level) -> bool:
        return level != "note" or self._run.options.strict

    def give_way_to(self, error: Finding, step: Step) -> None:
        """Drop the findings that were only the first signs of the failure that whynan is acting on."""
        for place in self._places.values():
            finding = place.finding
            is_recent = place.last_seen >= (step.number or 0) - 1
            if (
                finding
                and finding is not error
                and is_recent
                and finding.action == "continue"
                and finding.cause in (UNKNOWN, error.cause)
            ):
                self._findings.remove(finding)
                place.finding = place.waiting = place.first = None

    def abandon(self) -> None:
        """Let the provisional findings stand. After a stop, the weights may be unfit to run a step with."""
        for place in self._places.values():
            place.waiting = place.first = None

    def complete(self) -> None:
        """Diagnose in full what had to wait. The program has ended, so its model may be called again."""
        for place in self._places.values():
            step, early, place.waiting = place.waiting, place.finding, None
            if step and early and early.provisional:
                early.provisional = False
                if not self._complete_with_its_weights(early, place):
                    self._complete(early, step, updates_since=self._run.steps - (step.number or 0))

    def _complete_with_its_weights(self, early: Finding, place: _Place) -> bool:
        if place.first is None:
            return False
        (step, weights), place.first = place.first, None
        with weights as are_in_place:
            return are_in_place and self._complete(early, step, updates_since=0)

    def _complete(self, early: Finding, step: Step, updates_since: int) -> bool:
        """Put the full diagnosis in the place of the early one. Returns whether it has explained the step."""
        run = self._run
        late = self._diagnoser.in_full(step)
        if late is None or not late.is_explained:
            return False
        if updates_since and early.is_explained:  # the early diagnosis has the step's own numbers
            early.fixes = late.fixes if late.origin == early.origin else early.fixes
            return True
        self._findings.remove(early)
        with run.guard("following the value back"):
            run.provenance.before_report(late)
        if exemptions.covers_finding(late, run.options):
            return True
        if updates_since:
            late.notes.append(f"it was diagnosed once the program had ended, with the weights of step {run.steps}.")
        records, late.records = late.records, early.records
        add_records(late, records, None if late.step == early.step else late.step)
        if late.step == step.number:  # or else the value was born in an earlier step
            late.step = early.step
        late.state, late.weights, late.counters = early.state, early.weights, early.counters
        self._findings.add(late, early.level, "continue", early.count)
        return True
