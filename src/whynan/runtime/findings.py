"""The report's list of findings: one for each origin, the gravest first."""

from __future__ import annotations

from whynan.model.finding import LEVELS, Finding, Level
from whynan.model.options import Policy
from whynan.model.step import Step
from whynan.runtime.diagnosing import Diagnoser
from whynan.runtime.provenance import add_records
from whynan.runtime.run import WatchedRun

_MAX_FINDINGS = 20


class Findings:
    def __init__(self, run: WatchedRun, diagnoser: Diagnoser) -> None:
        self._run, self._diagnoser = run, diagnoser

    def add(self, finding: Finding, level: Level, action: Policy, count: int = 1) -> Finding:
        """Count `count` more failures from the finding's origin. Returns the report's own finding for that."""
        findings = self._run.report.findings
        earlier = self._with_origin_of(finding)
        if earlier and earlier is not finding and earlier.action == "continue" and _is_graver(level, earlier.level):
            self.remove(earlier)  # the run went past that one, so this is the fuller diagnosis
            count, earlier = count + earlier.count, None
        if earlier is None:
            finding.level, finding.action, finding.count = level, action, count
            self._begin(finding)
        else:
            _repeat(earlier, finding, level, action, count)
        findings.sort(key=lambda one: LEVELS.index(one.level))
        return earlier or finding

    def remove(self, finding: Finding) -> None:
        findings = self._run.report.findings
        findings[:] = [other for other in findings if other is not finding]

    def list_skipped(self, step: Step, finding: Finding) -> None:
        """Add the records of a step that fails like an earlier one. One of several ranks cannot replay it alone."""
        run, earlier = self._run, self._with_origin_of(finding)
        if earlier and earlier.records and run.rank is None:
            with run.guard("listing the skipped records"):
                run.provenance.list_skipped(
                    earlier, step.number, lambda: self._diagnoser.examine(step.trace, step.as_seen())
                )

    def _with_origin_of(self, finding: Finding) -> Finding | None:
        return next((other for other in self._run.report.findings if other.origin == finding.origin), None)

    def _begin(self, finding: Finding) -> None:
        run = self._run
        findings, capsule = run.report.findings, run.options.capsule
        finding.rank = run.rank if finding.rank is None else finding.rank
        finding.attempt = run.report.attempt
        is_worth_saving = finding.level != "note" or run.options.strict
        if capsule and is_worth_saving and finding.rank == run.rank and not finding.provisional:
            with run.guard("saving the capsule"):
                run.evidence.save_capsule(finding, run.history, capsule)
        if sum(other.level == finding.level for other in findings) < _MAX_FINDINGS:
            findings.append(finding)


def _is_graver(level: Level, other: Level) -> bool:
    return LEVELS.index(level) < LEVELS.index(other)


def _repeat(earlier: Finding, finding: Finding, level: Level, action: Policy, count: int) -> None:
    """Bring an earlier finding up to date with a later failure from the same origin."""
    earlier.count += count
    add_records(earlier, finding.records, finding.step)
    if _is_graver(earlier.level, level):
        return
    earlier.level, earlier.action = level, action
    earlier.state, earlier.weights = finding.state, finding.weights
    if action == "stop":  # the last note says why
        earlier.notes += [note for note in finding.notes[-1:] if note not in earlier.notes]
