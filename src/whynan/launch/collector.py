"""Gather the reports of a command's processes, print them, and keep the user's report files up to date."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path

from whynan.launch.merge import merge
from whynan.model.errors import InputError
from whynan.model.finding import OWN_FAILURE, Coverage, Report
from whynan.model.framework import FRAMEWORKS
from whynan.reports.kept import Keeper
from whynan.reports.live import LivePrinter
from whynan.reports.storage import read_report, save_report
from whynan.runtime.run import FOUND

_NOT_WATCHED = 2
_NOTHING_WATCHED = (
    f"nothing was watched: none of {', '.join(row.title for row in FRAMEWORKS.values())} was seen at work, "
    "so this run says nothing about NaN"
)


class Collector:
    """Each watched process keeps its report in the `spool` folder. This merges them, again and again."""

    def __init__(
        self,
        command: list[str],
        spool: Path,
        json_path: Path | None,
        html_path: Path | None,
        is_check: bool = False,
        keep: str | None = None,
    ) -> None:
        self._command = command
        self._spool = spool
        self._json_path = json_path
        self._html_path = html_path
        self._keeper = Keeper(keep)
        self._printer = LivePrinter(sys.stderr)
        self._reports: dict[Path, tuple[int, Report]] = {}
        self._own = Report(coverage=Coverage() if is_check else None)  # what the supervisor itself has to say
        self._saved_items = 0
        self._spool_is_gone = False

    def cannot_watch(self, framework: str, warning: str) -> None:
        self._own.unwatched.append(framework)
        self._own.warnings.append(warning)
        self._printer.update(self._own)

    def close(self, status: int, *, strict: bool) -> int:
        """Takes the command's exit status, and returns whynan's."""
        report = self._gather()
        report.exit_status = status
        if status < 0 and not report.stopped:
            report.warnings.append(_describe_signal(-status))
        elif not report.watched and not report.warnings:
            report.warnings.append(_NOTHING_WATCHED)
        if report.coverage:  # a check looks for faults, and a value that the program swallows is none
            report.failed = not report.stopped and any(finding.level != "note" for finding in report.findings)
        else:
            report.failed = not report.stopped and strict and bool(report.findings)
        self._keeper.update(report, is_last=True)
        self._save(report)
        self._printer.close(report)
        if report.ends_in_failure:
            return FOUND
        if status >= 0 and report.coverage and not _has_looked(report, report.coverage):
            return _NOT_WATCHED
        return _NOT_WATCHED if strict and (report.unwatched or not (report.watched or status)) else status

    def poll(self) -> None:
        """The program does not outlive the supervisor, so nothing that goes wrong here may be raised."""
        was_gone, self._spool_is_gone = self._spool_is_gone, not os.path.isdir(self._spool)
        if was_gone and self._spool_is_gone:  # not at once, as whoever cleans the temporary folder may still be at it
            with contextlib.suppress(OSError):
                self._spool.mkdir(0o700, parents=True)
        try:
            report = self._gather()
            self._keeper.update(report)
            self._printer.update(report)
            if len(report.findings) + len(report.alerts) > self._saved_items:
                self._save(report)
        except Exception as error:
            if os.environ.get("WHYNAN_DEBUG"):
                raise
            warning = f"{OWN_FAILURE} showing a finding: {type(error).__name__}: {error}"
            self._own.warnings = list(dict.fromkeys([*self._own.warnings, warning]))

    def _gather(self) -> Report:
        for path in self._spool.glob("[0-9]*.json"):
            try:
                changed = path.stat().st_mtime_ns ^ path.stat().st_ino
                if path not in self._reports or self._reports[path][0] != changed:
                    self._reports[path] = changed, read_report(path)
            except (OSError, InputError):
                continue  # the temporary folder was cleaned; what was read before still stands
        report = merge([self._own, *(report for _, (_, report) in sorted(self._reports.items()))])
        report.command = self._command
        return report

    def _save(self, report: Report) -> None:
        self._saved_items = len(report.findings) + len(report.alerts)
        try:
            save_report(report, self._json_path, self._html_path)
        except InputError as error:
            report.warnings.append(str(error))


def _has_looked(report: Report, coverage: Coverage) -> bool:
    """Whether a check has searched a step, and nothing in whynan has failed."""
    has_failed = any(warning.startswith(OWN_FAILURE) for warning in report.warnings)
    return bool(coverage.steps) and not (has_failed or report.unwatched)


def _describe_signal(number: int) -> str:
    if number == signal.SIGINT:
        return "the run was interrupted"
    return f"the program was ended by signal {number} ({signal.strsignal(number)})"
