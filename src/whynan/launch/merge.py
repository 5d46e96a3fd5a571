"""Make one report from those of several processes."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from whynan.model.finding import LEVELS, Alert, Coverage, Finding, Hazard, Report


def merge(reports: Sequence[Report]) -> Report:
    def each(name: str) -> list[Any]:
        return [value for report in reports if (value := getattr(report, name)) is not None]

    def joined(name: str) -> list[Any]:
        return list(itertools.chain(*each(name)))

    actions: Counter[str] = Counter()
    for report in reports:
        actions |= Counter(report.actions)  # ranks act together, so their counts do not add up
    attempt = max(each("attempt"), default=0)
    return Report(
        attempt=attempt,
        steps=max(each("steps"), default=0),
        findings=_merge_findings(joined("findings")),
        watched=list(dict.fromkeys(joined("watched"))),
        stopped=any(report.stopped for report in reports if report.attempt == attempt),
        failed=any(each("failed")),
        unwatched=list(dict.fromkeys(joined("unwatched"))),
        alerts=_merge_alerts(joined("alerts")),
        hazards=_merge_hazards(joined("hazards")),
        coverage=_merge_coverage(each("coverage")),
        actions=dict(actions),
        warnings=list(dict.fromkeys(joined("warnings"))),
        loss=next(iter(each("loss")), None),
        placed=next(iter(each("placed")), None),
        command=next(filter(None, each("command")), []),
        exit_status=max(each("exit_status"), key=abs, default=None),
    )


def _merge_hazards(hazards: list[Hazard]) -> list[Hazard]:
    """Ranks run the same code, so the nearest witness speaks for all."""
    nearest: dict[object, Hazard] = {}
    for hazard in sorted(hazards, key=lambda hazard: hazard.witness.distance):
        nearest.setdefault((hazard.origin, hazard.location or hazard.title), hazard)
    return list(nearest.values())


def _merge_coverage(parts: list[Coverage]) -> Coverage | None:
    if not parts:
        return None
    texts: dict[str, Any] = {
        name: [*dict.fromkeys(text for part in parts for text in getattr(part, name))]
        for name in ("gaps", "notes", "unproven")
    }
    return dataclasses.replace(max(parts, key=lambda part: (part.ops, part.steps)), **texts)


def _merge_alerts(alerts: list[Alert]) -> list[Alert]:
    """Ranks share their gradients, so one spike shows on all. The rank that can say most about it speaks."""
    first: dict[object, Alert] = {}
    for alert in sorted(alerts, key=lambda alert: (alert.step, not alert.samples, alert.kind != "loss-spike")):
        first.setdefault((alert.kind.endswith("spike") or alert.kind, alert.step), alert)
    return list(first.values())


def _merge_findings(findings: list[Finding]) -> list[Finding]:
    """Ranks that could not confer each tell their own story. One that found nothing only echoes another's."""
    explained = {(one.attempt, one.step) for one in findings if one.is_explained and one.rank is not None}
    echoes, by_origin = [], dict[object, list[Finding]]()
    for finding in sorted(findings, key=lambda finding: (finding.step or 0, finding.rank or 0, not finding.capsule)):
        is_blank = not finding.is_explained and finding.op is None and finding.rank is not None
        if is_blank and (finding.attempt, finding.step) in explained:
            echoes.append(finding)
        else:
            by_origin.setdefault((finding.attempt, finding.origin), []).append(finding)
    combined = [_combine(same, echoes) for same in by_origin.values()]
    return sorted(combined, key=lambda finding: (-finding.attempt, LEVELS.index(finding.level)))


def _combine(same: list[Finding], echoes: list[Finding]) -> Finding:
    first = min(same, key=lambda finding: LEVELS.index(finding.level))
    counts: dict[object, int] = {}
    for position, finding in enumerate(same):
        # Ranks that fail in the same step each count the same failures.
        failures = position if finding.rank is None else ("step", finding.step)
        counts[failures] = max(counts.get(failures, 0), finding.count)
    received = {echo.rank for echo in echoes if echo.step == first.step and echo.rank is not None}
    ranks = sorted({finding.rank for finding in same if finding.rank is not None})
    seen_by = [f"ranks {', '.join(map(str, ranks))} each reported it."] if len(ranks) > 1 else []
    for other in same:  # what only one rank knows, such as where it saved the state
        known = {name: value for name, value in vars(other).items() if vars(first)[name] in (None, [], {})}
        first = dataclasses.replace(first, **known)
    return dataclasses.replace(
        first,
        rank=None if seen_by and first.op is None else first.rank,
        count=sum(counts.values()),
        action="stop" if any(finding.action == "stop" for finding in same) else first.action,
        received_by=sorted({*first.received_by, *received}),
        notes=first.notes + seen_by,
        records=first.records + [r for other in same if other.rank != first.rank for r in other.records],
    )
