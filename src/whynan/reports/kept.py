"""The folder `.whynan`, in which a run that has something to report leaves its evidence."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

from whynan.model.errors import InputError
from whynan.model.finding import Report
from whynan.reports.storage import write_json

HOME = ".whynan"
REPORT = "report.json"
RERUN_REPORT = "rerun.json"
STATE = "state"  # the folder with all that is large

_RUN = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_MAX_RUNS = 100
_MAX_STATES = 3


def new_folder() -> str:
    """The path for a run that starts now. Nothing is made there until there is something to keep."""
    return os.path.abspath(os.path.join(HOME, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"))


class Keeper:
    """Keeps one run's report up to date in its folder."""

    def __init__(self, folder: str | None) -> None:
        self._folder = Path(folder) if folder else None
        self._written: object = ([], 0)

    def update(self, report: Report, *, is_last: bool = False) -> None:
        """Write the report if it has something new. Where that fails, add a warning to it."""
        folder = self._folder
        contents = [(finding.origin, finding.level) for finding in report.findings], len(report.alerts)
        if folder is None or (contents == self._written and not is_last):
            return None
        self._written = contents
        if not (report.findings or report.alerts):
            return _remove_false_alarm(folder)
        try:
            make(folder)
            report.kept = str(folder)
            write_json(folder / REPORT, report)
        except OSError as error:
            report.kept = None
            warning = f"the report was not kept in {HOME}: {error.strerror}. --no-keep turns that off"
            report.warnings += [warning] * (warning not in report.warnings)


def make(folder: Path) -> None:
    """Make a run's folder, which only its owner can read and git ignores. The oldest runs make way for it."""
    if folder.is_dir():
        return
    folder.parent.mkdir(0o700, exist_ok=True)
    (folder.parent / ".gitignore").write_text("*\n")
    for old in _runs(folder.parent)[_MAX_RUNS - 1 :]:
        if not (old / STATE).exists():
            shutil.rmtree(old, ignore_errors=True)
    folder.mkdir(0o700, exist_ok=True)


def make_state(folder: Path) -> Path:
    """Make the folder for a stop's state, and return it. Only the last few runs keep theirs."""
    make(folder)
    earlier = [run / STATE for run in _runs(folder.parent) if run != folder and (run / STATE).exists()]
    for old in earlier[_MAX_STATES - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    (folder / STATE).mkdir(exist_ok=True)
    return folder / STATE


def report_path(name: Path | None, *, of_rerun: bool = True) -> Path:
    """The report that a command is to read: a file, that of a run's folder or name, or else that of the latest run.

    A rerun knows more than the run did, so its report comes first unless `of_rerun` is false.
    """
    if name is None:
        name = next((run for run in _runs(Path(HOME)) if (run / REPORT).is_file()), None)
        if name is None:
            raise InputError(f"there is no run in {HOME} here. Go to the folder where it was started, or name a report")
    elif _RUN.fullmatch(str(name)) and not name.exists():
        name = HOME / name
    if not name.is_dir():
        return name
    return name / (RERUN_REPORT if of_rerun and (name / RERUN_REPORT).is_file() else REPORT)


def _runs(home: Path) -> list[Path]:
    """The user's own runs, the one that was last heard of first."""
    found = []
    for run in home.glob("*"):
        with contextlib.suppress(OSError):  # another run may be removing it
            status = (run / REPORT if (run / REPORT).exists() else run).stat()
            is_own = not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
            if is_own and _RUN.fullmatch(run.name):
                found.append((status.st_mtime_ns, run))
    return [run for _, run in sorted(found, reverse=True)]


def _remove_false_alarm(folder: Path) -> None:
    """A report is written before its diagnosis, which may then find that there is nothing to report."""
    with contextlib.suppress(OSError):
        (folder / REPORT).unlink()
        folder.rmdir()
        if os.listdir(folder.parent) == [".gitignore"]:
            shutil.rmtree(folder.parent)
