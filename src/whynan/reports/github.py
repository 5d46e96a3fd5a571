"""Annotations for GitHub Actions."""

from __future__ import annotations

import os
from collections.abc import Iterator

from whynan.model.finding import Finding, Hazard, Report
from whynan.reports.text import printable

_KINDS = {"error": "error", "warning": "warning", "note": "notice"}


def workflow_commands(report: Report) -> Iterator[str]:
    """They put each hazard and finding beside its line in a pull request."""
    for item in (*report.findings, *report.hazards):
        properties = {"title": f"whynan: {item.cause}"}
        if location := item.location:
            root = os.environ.get("GITHUB_WORKSPACE") or os.getcwd()
            properties["file"] = os.path.relpath(os.path.abspath(location.file), root).replace(os.sep, "/")
            properties |= {"line": str(location.line), "endLine": str(location.end_line or location.line)}
        escaped = (_escaped(text).replace(":", "%3A").replace(",", "%2C") for text in properties.values())
        named = ",".join(f"{name}={text}" for name, text in zip(properties, escaped, strict=True))
        yield f"::{_KINDS[item.level]} {named}::{'%0A'.join(map(_escaped, _message(item)))}"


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
