"""Make one report from those of several processes."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from whynan.finding import Finding, Report


def merge(reports: Sequence[Report]) -> Report:
    actions: Counter[str] = Counter()
    for report in reports:
        actions |= Counter(report.actions)  # ranks act together, so their counts do not add up
    statuses = [report.exit_status for report in reports if report.exit_status is not None]
    return Report(
        steps=max((report.steps for report in reports), default=0),
        findings=_merge_findings([finding for report in reports for finding in report.findings]),
        watched=list(dict.fromkeys(name for report in reports for name in report.watched)),
        stopped=any(report.stopped for report in reports),
        actions=dict(actions),
        warnings=list(dict.fromkeys(warning for report in reports for warning in report.warnings)),
        command=next((report.command for report in reports if report.command), []),
        exit_status=max(statuses, key=abs, default=None),
    )


def _merge_findings(findings: list[Finding]) -> list[Finding]:
    merged: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.step or 0, finding.rank or 0)):
        origin = (finding.cause, finding.op, finding.location)
        first = merged.setdefault(origin, finding)
        if first is not finding:
            action = "stop" if finding.action == "stop" else first.action
            merged[origin] = dataclasses.replace(first, count=first.count + finding.count, action=action)
    return list(merged.values())
