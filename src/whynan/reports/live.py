"""Print a run's findings as they come. A healthy run prints nothing."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO, cast

from whynan.model.finding import Finding, Report
from whynan.reports.closing import in_brief, next_step, signed, summary
from whynan.reports.github import workflow_commands


class LivePrinter:
    def __init__(self, file: TextIO | None, show: Callable[[Finding], None] | None = None) -> None:
        self._file = cast(TextIO, _LossyStream(file))
        self._display = show or self._print
        self._shown: set[object] = set()

    def update(self, report: Report) -> None:
        """Show what the run lives through. What ends it waits for `close`, so that it comes last."""
        for warning in report.warnings:
            if self._is_new(warning):
                self.say(warning)
        for alert in report.alerts:
            if self._is_new((alert.kind.endswith("spike") or alert.kind, alert.step)):
                from whynan.reports.terminal import print_alert

                print_alert(alert, self._file)
        for finding in report.findings:
            if finding.level != "warning":
                continue
            if not finding.provisional:
                self._show(finding)
            elif self._is_new(("provisional", finding.origin)):
                self.say(f"{in_brief(finding)}. The run goes on, and the finding follows when it has ended")

    def close(self, report: Report) -> None:
        self.update(report)
        # A note may be the reason that a program has failed by itself.
        wants_detail = report.failed or (bool(report.exit_status) and not report.stopped)
        for finding in reversed(report.findings):
            if finding.level == "note" and not wants_detail:
                self.say(f"note: {in_brief(finding)}")
            elif not self._show(finding) and finding.level == "error":
                self.say(f"the run has ended on the finding above: {in_brief(finding)}. {_last_words(finding)}")
        for hazard in report.hazards:
            self._display(hazard)
        if report.attempt and report.findings:
            self.say(f"the launcher started the job {report.attempt + 1} times, and the status is that of the last")
        for line in summary(report):
            self.say(line)
        if report.kept and (gravest := next((one for one in report.findings if one.level != "note"), None)):
            self.say(f"this run is kept in {os.path.relpath(report.kept)}")
            self.say(f"next: {next_step(gravest, may_rerun=bool(report.command))}")
        if report.coverage and os.environ.get("GITHUB_ACTIONS") == "true":
            for line in workflow_commands(report):
                self._file.write(line + "\n")

    def say(self, line: str) -> None:
        self._file.write(signed(line) + "\n")

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._shown
        self._shown.add(key)
        return is_new

    def _show(self, finding: Finding) -> bool:
        """Print the finding in full, unless that has been done. Returns whether it was printed now."""
        if is_new := self._is_new((finding.attempt, finding.origin)):
            self._display(finding)
        return is_new

    def _print(self, finding: Finding) -> None:
        from whynan.reports.terminal import print_finding

        print_finding(finding, self._file)


def _last_words(finding: Finding) -> str:
    """What a stop has added to a finding that was printed while the run went on."""
    clauses = [*finding.notes[-1:], finding.state or "", finding.resume or ""]
    return " ".join(f"{clause[:1].upper()}{clause[1:].rstrip('.')}." for clause in clauses if clause)


class _LossyStream:
    """Drops what cannot be written, so that a full disk or a closed pipe does not end the run."""

    def __init__(self, file: TextIO | None) -> None:
        self._file = file  # None if the process was started with stderr closed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        if self._file is None:
            return
        with contextlib.suppress(OSError, ValueError):
            self._file.flush()
            if self._file is not sys.__stderr__:
                self._file.write(text)
                self._file.flush()
                return
            # Text that stayed in stderr's own buffer would fail again at exit, and make the status 120.
            with open(self.fileno(), "w", encoding=self.encoding, errors="backslashreplace", closefd=False) as file:
                file.write(text)

    def flush(self) -> None:
        """Each write has been flushed."""
