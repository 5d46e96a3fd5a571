"""The lines that whynan says in its own name at the end of a run."""

from __future__ import annotations

from collections.abc import Iterator

from whynan.model.finding import Coverage, Finding, Report
from whynan.model.framework import FRAMEWORKS
from whynan.reports.records import list_indices
from whynan.reports.text import printable

_DONE = {"skip": "skipped", "sanitize": "sanitized", "rollback": "rolled back from", "continue": "went on past"}


def closing_lines(report: Report) -> list[str]:
    """whynan's own warnings, and what was done to keep the run alive."""
    return [signed(line) for line in (*report.warnings, *summary(report))]


def summary(report: Report) -> Iterator[str]:
    for name in report.unwatched:
        title = FRAMEWORKS[name].title if name in FRAMEWORKS else name
        yield f"{title} was not watched, so a NaN there would have been missed"
    if dropped := sum(alert.count for alert in report.alerts if alert.skipped):
        yield f"skipped {_count(dropped, 'step')} for a spike"
    yield from _of_a_check(report)
    if report.failed and not report.stopped:
        yield f"the run was not stopped, but it has failed on {_count(len(report.findings), 'finding')}"
    if report.actions:
        origins = "; ".join(_origin(finding) for finding in report.findings if finding.level != "note")
        done = [f"{_DONE.get(name, name)} {_count(count, 'step')}" for name, count in report.actions.items()]
        yield f"{' and '.join(done)}; {_count(report.steps, 'update')} made. From: {origins}"
        for finding in report.findings:
            if finding.action == "skip" and finding.records:
                yield f"the skipped steps failed on {list_indices(finding.records)}"


def _of_a_check(report: Report) -> Iterator[str]:
    """Nothing for the report of a run."""
    coverage = report.coverage
    if coverage is None:
        return
    yield from coverage.notes
    for suspect in coverage.unproven:
        yield f"no witness for {suspect}"
    yield from _outcome(report, coverage)
    if coverage.steps and not report.steps:
        yield "not covered: training, as the program made no update. Its first results were searched as one step"
    for gap in coverage.gaps:
        yield f"not covered: {gap}"
    if coverage.steps and not report.ends_in_failure:
        yield "this is no proof that the run will stay finite: only some changes were tried, and only on these steps"


def _outcome(report: Report, coverage: Coverage) -> Iterator[str]:
    """What a check found, and in how much."""
    found = _count(len(report.hazards), "hazard") if report.hazards else "no hazard"
    if coverage.steps:
        work = f"{_count(coverage.ops, 'op')} in a step, {_count(coverage.suspects, 'suspect')}"
        total = f" of {coverage.all_records}" if coverage.all_records else ""
        read = f", {coverage.records}{total} records read" if coverage.records or total else ""
        steps = _count(report.steps or 1, "step")
        yield f"{found} found in {steps}: {work}, {_count(coverage.runs, 'change')} tried{read}"
    elif coverage.tensors and coverage.gaps and not report.hazards:
        yield f"the check is incomplete: {_count(coverage.tensors, 'tensor')} read and sound, and the rest unknown"
    elif coverage.tensors:
        yield f"{found} found in {_count(coverage.tensors, 'tensor')}"
    elif not report.stopped:
        reason = ", as whynan saw the program make none" if report.watched and not report.steps else ""
        yield f"no step was searched for hazards{reason}"


def in_brief(finding: Finding) -> str:
    """A finding in one sentence: what, where, how often, and the cause and the records if they are known."""
    place = f" at {finding.location.file}:{finding.location.line}" if finding.location else ""
    when = "once" if finding.count == 1 else f"{finding.count} times"
    if finding.step is not None:
        when += f", {'in' if finding.count == 1 else 'from'} step {finding.step}"
    details = [when]
    if finding.is_explained:
        details.insert(0, finding.cause)
    if finding.records:
        details.append(list_indices(finding.records))
    return f"{finding.title}{place} ({'; '.join(details)})"


def next_step(finding: Finding, *, may_rerun: bool) -> str:
    """The command that gets the user furthest from here."""
    from whynan import causes

    lacks_a_line = not finding.is_explained or causes.named(finding.cause).came_with_data
    if lacks_a_line and may_rerun:
        return "whynan rerun"
    if any(fix.verified and fix.patch for fix in finding.fixes):
        return "whynan fix --test --apply"
    return f"whynan explain {finding.cause}"


def _origin(finding: Finding) -> str:
    place = f" at {finding.location.file}:{finding.location.line}" if finding.location else ""
    return f"{finding.cause}{place} ({_count(finding.count, 'time')})"


def signed(line: str) -> str:
    return f"whynan: {printable(line)}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
