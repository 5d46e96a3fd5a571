"""Annotations for GitHub Actions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from whynan.model.finding import Finding, Hazard, Location, Report
from whynan.reports.text import printable

_KINDS = {"error": "error", "warning": "warning", "note": "notice"}
_MAX_OF_A_KIND = 10


def workflow_commands(report: Report) -> Iterator[str]:
    """Put each finding and hazard beside its line in a pull request, the gravest first.

    GitHub drops all but the first ten annotations of each kind in a step. Where there are more, the tenth lists the
    rest.
    """
    for level, kind in _KINDS.items():
        items = [item for item in (*report.findings, *report.hazards) if item.level == level]
        room = _MAX_OF_A_KIND if len(items) <= _MAX_OF_A_KIND else _MAX_OF_A_KIND - 1
        for item in items[:room]:
            yield _command(kind, {"title": f"whynan: {item.cause}"} | _place(item.location), _message(item))
        if rest := items[room:]:
            yield _command(kind, {"title": f"whynan: {len(rest)} more"}, map(_in_a_line, rest))


def _command(kind: str, properties: dict[str, str], lines: Iterable[str]) -> str:
    named = (f"{name}={_escaped(text).replace(':', '%3A').replace(',', '%2C')}" for name, text in properties.items())
    return f"::{kind} {','.join(named)}::{'%0A'.join(map(_escaped, lines))}"


def _place(location: Location | None) -> dict[str, str]:
    if location is None:
        return {}
    file = os.path.relpath(location.file, os.environ.get("GITHUB_WORKSPACE") or ".").replace(os.sep, "/")
    return {"file": file, "line": str(location.line), "endLine": str(location.end_line or location.line)}


def _in_a_line(item: Finding) -> str:
    return f"{item.cause} at {item.location.file}:{item.location.line}" if item.location else item.cause


def _message(item: Finding) -> Iterator[str]:
    if isinstance(item, Hazard):
        yield f"{item.title} in a changed step."
        yield f"When: {item.witness.condition}."
        yield f"Proof: {item.witness.change}."
    else:
        yield f"{item.title}."
    if fix := next((fix for fix in item.fixes if not fix.failed), None):
        yield f"{'Tested fix' if fix.verified else 'Suggestion'}: {fix.title}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
