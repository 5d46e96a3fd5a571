"""Runs the user's program so that it leaves nothing behind, for `check`, `rerun` and `fix --test`."""

from __future__ import annotations

import dataclasses
import os
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from whynan.launch.overlay import Overlay
from whynan.launch.supervisor import supervise
from whynan.model.errors import InputError
from whynan.model.finding import Report
from whynan.model.options import STEP_FILE, Options
from whynan.reports import kept, private
from whynan.reports.live import LivePrinter
from whynan.reports.storage import read_report
from whynan.runtime import settings

_FROM_THE_TABLE = {"ignore_paths", "ignore_causes", "project", "keep_nans", "max_failures", "time_limit"}
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_FEW_STEPS = 3  # these are as quickly run from the start


def try_out(
    command: Sequence[str],
    options: Options,
    json_path: Path | None,
    html_path: Path | None = None,
    patched: Mapping[Path, bytes] = {},
) -> int:
    """Like `supervise`. The program finds the `patched` contents in those files."""
    with tempfile.TemporaryDirectory(prefix="whynan-files-", ignore_cleanup_errors=True) as scratch:
        overlay = Overlay(scratch)
        for path, contents in patched.items():
            Path(overlay.for_writing(str(path))).write_bytes(contents)
        environment = {"WHYNAN_OVERLAY": scratch, "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db"}
        try:
            return supervise(command, options, json_path, html_path, environment | _TRACKERS_OFF)
        finally:
            for folder in overlay.remove_new()[-1:]:
                say(f"{folder} is new, and was left there: it holds files that whynan did not see the program make")


def report_of(command: Sequence[str], options: Options, patched: Mapping[Path, bytes] = {}) -> Report:
    """Try the program out, and return its report. An interrupt ends whynan too."""
    with tempfile.TemporaryDirectory(prefix="whynan-") as scratch:
        path = Path(scratch, kept.REPORT)
        try_out(command, options, path, patched=patched)
        report = read_report(path)
    if report.exit_status in (-2, 130):
        raise KeyboardInterrupt
    return report


def usual_options() -> Options:
    """Those of the project's settings that bear on a diagnosis."""
    chosen = settings.resolve()
    return settings.options_from({name: chosen[name] for name in chosen.keys() & _FROM_THE_TABLE})


def at_the_step(report: Report, options: Options) -> Options | None:
    """The options that go straight to the report's failing step. None if its run did not keep that."""
    folder = os.path.join(report.kept or "", kept.STATE)
    is_kept = report.kept and os.path.isfile(os.path.join(folder, STEP_FILE))
    return dataclasses.replace(options, start_from=folder) if is_kept and report.steps > _FEW_STEPS else None


def stored_command(report: Report, again: str) -> list[str]:
    """The report's command, if it can be run as it stands. `again` is whynan's own, to which one can be added."""
    if not report.command:
        raise InputError(f"this report names no command to run. Give one: {again} -- python train.py")
    if any(private.MASK in word for word in report.command):
        raise InputError(
            f"a secret in this report's command was masked, so it cannot be run. Give the command, with the secret "
            f"in the place of the stars: {again} -- {shlex.join(report.command)}"
        )
    return report.command


def say(line: str) -> None:
    LivePrinter(sys.stderr).say(line)
