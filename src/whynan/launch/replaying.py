"""Diagnose the step in a capsule."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from whynan.model.errors import InputError
from whynan.model.finding import UNKNOWN, Finding, Report
from whynan.reports.capsule.reading import history_of, read
from whynan.runtime.pipeline import examine

_OF_THE_ORIGIN = "cause title what outcome phase why location library module label related"


def replay(folder: Path) -> Report:
    """The report is `stopped` if the fault is still there and is graver than a note."""
    manifest, tensors = read(folder)
    saved = manifest.finding
    framework = saved.framework or "an unnamed framework"
    report = Report(steps=saved.step or 0, findings=[saved], watched=[framework], stopped=saved.level != "note")
    if manifest.program is None:
        report.warnings.append(
            "this capsule holds no ops, so the finding above is the saved one, and was "
            "not made again. whynan.load_capsule gives you any arrays in it"
        )
        return report
    if importlib.util.find_spec("torch") is None:
        raise InputError(f"replaying {folder} needs PyTorch, ideally version {manifest.versions.get('torch')}")
    from whynan.frameworks.torch.replay.trace import ProgramTrace

    seen = Finding(UNKNOWN, "the saved fault did not come back", step=saved.step, location=saved.location)
    seen.framework, seen.rank = framework, saved.rank
    try:
        trace = ProgramTrace.restore(manifest.program, tensors, framework)
        diagnosis = examine(lambda: trace, seen, history_of(manifest))
    except InputError as error:
        raise InputError(f"the capsule {folder} cannot be replayed: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"the capsule {folder} is damaged: {type(error).__name__}: {error}") from None
    _add_what_the_run_knew(diagnosis.finding, saved)
    report.findings, report.stopped = [diagnosis.finding], report.stopped and diagnosis.born is not None
    return report


def _add_what_the_run_knew(again: Finding, saved: Finding) -> None:
    """A capsule holds the step, and not the data code or the checkpoint that the run followed the value back to."""
    again.level, again.action = saved.level, saved.action
    if again.why and again.why in (saved.why or "") and again.step == saved.step:
        again.records, again.counters, again.changes = saved.records, saved.counters, saved.changes
        if again.why != saved.why or any(related.location == again.location for related in saved.related):
            for name in _OF_THE_ORIGIN.split():
                setattr(again, name, getattr(saved, name))
