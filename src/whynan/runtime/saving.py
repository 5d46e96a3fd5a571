"""Writes the state from before a stop: to resume from, and for `whynan rerun`."""

from __future__ import annotations

import shutil
from pathlib import Path

from whynan import causes
from whynan.model.finding import Finding
from whynan.model.state import State, WeightState
from whynan.model.step import Saver, Step
from whynan.reports import kept
from whynan.reports.files import replacing
from whynan.runtime.guard import belongs_to_program
from whynan.runtime.run import WatchedRun
from whynan.source import display_path

_SPARE_BYTES = 2**30  # left free on the disk, or a tenth of a small one


def save_state(run: WatchedRun, step: Step, state: State, finding: Finding) -> None:
    """Save what the options ask for, and tell the finding where it is and how to load it."""
    asked, folder = run.options.save_on_stop, run.options.keep
    is_spoiled = state.weights in (WeightState.SPOILED, WeightState.UNKNOWN)
    is_sound = not (is_spoiled or causes.named(finding.cause).spoils_weights)
    savers = step.savers() if step.savers and is_sound and (asked or folder) else []
    if not savers:
        reason = "whynan cannot save them in this kind of program" if is_sound else "they are not sound"
        if asked:
            run.warn(f"the weights were not saved: {reason}")
        return
    to_resume, *for_rerun = savers
    if to_resume.write is None:  # another rank's
        return
    path, how = _write(run, to_resume, asked, "the weights were not saved")
    if how:
        finding.saved_state = display_path(str(path))
        finding.resume = how.replace("PATH", repr(finding.saved_state))
    for saver in for_rerun if folder else ():
        is_there = saver is to_resume and not asked
        if not (how if is_there else _write(run, saver, None, "`whynan rerun` will have to run from the start")[1]):
            break


def _write(run: WatchedRun, saver: Saver, asked: str | None, loss: str) -> tuple[Path | None, str | None]:
    """Write to the path that was asked for, or else into the run's folder. Returns the path, and how to load it."""
    assert saver.write is not None
    try:
        path = Path(asked) if asked else kept.make_state(Path(run.options.keep or "")) / saver.name
        disk = shutil.disk_usage(path.parent)
        if not asked and saver.bytes > disk.free - min(_SPARE_BYTES, disk.total // 10):
            raise OSError(f"that takes {saver.bytes / 1e9:.2g} GB, and would fill the disk")
        with replacing(path) as scratch:
            return path, saver.write(str(scratch))
    except Exception as error:  # a library's saver can fail in any way
        if belongs_to_program(error):
            raise
        run.warn(f"{loss}: {getattr(error, 'strerror', None) or str(error)[:200]}")
        return None, None
