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
    explained = {finding.step for finding in findings if finding.cause != "unknown" and finding.rank is not None}
    echoes = [f for f in findings if f.cause == "unknown" and f.rank is not None and f.step in explained]
    merged: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.step or 0, finding.rank or 0, not finding.capsule)):
        if any(finding is echo for echo in echoes):
            continue
        origin = (finding.cause, finding.op, finding.location)
        first = merged.get(origin, finding)
        # Ranks that fail in the same step each count the same failures.
        same_failures = first is finding or (first.rank is not None and first.step == finding.step)
        received = {echo.rank for echo in echoes if echo.step == first.step and echo.rank is not None}
        merged[origin] = dataclasses.replace(
            first,
            count=max(first.count, finding.count) if same_failures else first.count + finding.count,
            action="stop" if finding.action == "stop" else first.action,
            received_by=sorted({*first.received_by, *received}),
        )
    return list(merged.values())
