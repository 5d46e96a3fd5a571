"""Start the command, gather its processes' reports, and keep the user's report files up to date."""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from whynan.errors import InputError
from whynan.finding import Report
from whynan.launch import native, process
from whynan.launch.merge import merge
from whynan.render.live import LivePrinter
from whynan.render.text import printable
from whynan.session import FOUND, Options
from whynan.storage import read_report, write_atomically, write_json

_BOOT_FOLDER = Path(__file__).with_name("boot")
_NOTHING_WATCHED = (
    "nothing was watched: no work of PyTorch, libtorch, TensorFlow, Keras, JAX or NumPy was seen, "
    "so this run says nothing about NaN"
)


class Supervisor:
    def __init__(self, command: Sequence[str], options: Options, json_path: Path | None, html_path: Path | None):
        self._command = list(command)
        self._options = options
        self._json_path = json_path
        self._html_path = html_path
        self._printer = LivePrinter(sys.stderr)
        self._reports: dict[Path, tuple[int, Report]] = {}
        self._saved_findings = 0

    def run(self) -> int:
        """Returns the status to exit with; minus a signal's number if that killed the program."""
        with tempfile.TemporaryDirectory(prefix="whynan-", ignore_cleanup_errors=True) as folder:
            spool = Path(folder)
            prepared = native.prepare(self._command, self._options, spool)
            if prepared.warning:  # now, as the run may take hours
                print(f"whynan: {printable(prepared.warning)}", file=sys.stderr, flush=True)
            environment = self._environment(spool) | prepared.environment
            status = process.run(self._command, environment, lambda: self._poll(spool))
            report = self._gather(spool)
        report.warnings += filter(None, [prepared.warning])
        report.exit_status = status
        if status < 0 and not report.stopped:
            report.warnings.append(_describe_signal(-status))
        elif not report.watched and not report.warnings:
            report.warnings.append(_NOTHING_WATCHED)
        self._save(report)
        self._printer.close(report)
        return FOUND if report.stopped else status

    def _environment(self, spool: Path) -> dict[str, str]:
        search_path = [str(_BOOT_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            "WHYNAN_SPOOL": str(spool),
            "WHYNAN_FOLDER": os.getcwd(),
            "WHYNAN_OPTIONS": json.dumps(dataclasses.asdict(self._options)),
        }

    def _poll(self, spool: Path) -> None:
        report = self._gather(spool)
        self._printer.update(report)
        if len(report.findings) > self._saved_findings:
            self._save(report)

    def _gather(self, spool: Path) -> Report:
        for path in spool.glob("[0-9]*.json"):
            try:
                changed = path.stat().st_mtime_ns ^ path.stat().st_ino
                if path not in self._reports or self._reports[path][0] != changed:
                    self._reports[path] = changed, read_report(path)
            except (OSError, InputError):
                continue  # the program cleaned the temporary folder; what was read before still stands
        report = merge([report for _, (_, report) in sorted(self._reports.items())])
        report.command = self._command
        return report

    def _save(self, report: Report) -> None:
        self._saved_findings = len(report.findings)
        try:
            if self._json_path:
                write_json(self._json_path, report)
            if self._html_path:
                from whynan.render.html import render

                write_atomically(self._html_path, render(report))
        except OSError as error:
            report.warnings.append(f"the report could not be saved: {error.strerror}")


def _describe_signal(number: int) -> str:
    if number == signal.SIGINT:
        return "the run was interrupted"
    return f"the program was ended by signal {number} ({signal.strsignal(number)})"
