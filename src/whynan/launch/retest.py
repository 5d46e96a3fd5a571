"""`whynan fix --test`: run the patched program to well past the step that failed."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from whynan.launch.trying import at_the_step, report_of, say, usual_options
from whynan.model.finding import Finding, Report
from whynan.model.options import Options

_EXTRA_STEPS = 100


class Retest(NamedTuple):
    passed: bool
    summary: str


def retest(report: Report, finding: Finding, target: Path, contents: bytes, steps: int | None) -> Retest:
    """Run `report.command` with these contents in `target`, and say whether that cured the finding."""
    options, patched = usual_options(), {target: contents}
    with _redirected(1, to=2):  # standard output is kept for the patch
        straight = at_the_step(report, options) if steps is None else None
        if straight and (result := _from_the_step(report, finding, straight, patched)):
            return result
        if straight:
            say("that did not settle it, so the patched program is run from the start")
        limit = steps or max(2 * report.steps, report.steps + _EXTRA_STEPS)
        new = report_of(report.command, dataclasses.replace(options, max_steps=limit), patched)
    return _judge(new, report, finding, limit, start=0)


def _from_the_step(report: Report, finding: Finding, options: Options, patched: dict[Path, bytes]) -> Retest | None:
    """Test from the failing step on. Only a pass counts: the saved state may undo a patch, as one to the optimizer.

    A pass says nothing unless the program fails from the same start without the patch, so that is run first.
    """
    say(f"going straight to step {report.steps}, first without the patch")
    with open(os.devnull, "w") as null, _redirected(1, to=null.fileno()), _redirected(2, to=null.fileno()):
        unpatched = report_of(report.command, dataclasses.replace(options, max_steps=report.steps + 1))
    if not unpatched.stopped:
        return None
    say("it fails there as it did. Now with the patch")
    limit = report.steps + _EXTRA_STEPS
    new = report_of(report.command, dataclasses.replace(options, max_steps=limit), patched)
    result = _judge(new, report, finding, limit, start=report.steps)
    return result if new.placed and result.passed else None


def _judge(new: Report, old: Report, finding: Finding, limit: int, start: int) -> Retest:
    from whynan.analysis.numbers import show
    from whynan.fixes.steadiness import ceiling, losses_before

    if failure := next((other for other in new.findings if _counts_against(other, finding)), None):
        step = new.steps if failure.step is None else failure.step
        return Retest(False, f"the patched program fails too, in step {step}")
    if new.exit_status and new.steps < limit:
        return Retest(False, f"the patched program ended with status {new.exit_status} after {new.steps} steps")
    if not new.watched or new.steps < old.steps:
        return Retest(False, f"the patched program got only {new.steps} steps far, and it failed after {old.steps}")
    losses, reached = losses_before(finding), "to its end" if new.steps < limit else "until it was stopped"
    found = "only notes" if new.findings else "no finding"
    ran = f"{new.steps - start} steps" + f" from step {start} on" * bool(start)
    summary = f"the patched program ran {ran}, {reached}, with {found}. It had failed after {old.steps}"
    if new.loss is None:
        return Retest(True, summary)
    if losses and not new.loss <= ceiling(losses):
        return Retest(
            False, f"the patched program stays finite, but its loss went from {show(losses[-1])} to {show(new.loss)}"
        )
    return Retest(
        True, f"{summary}. Its loss ended near {show(new.loss)}" + (f", from {show(losses[-1])}" if losses else "")
    )


def _counts_against(new: Finding, patched: Finding) -> bool:
    """Whether a finding of the patched program fails the test. A note only does if the patch was for that note."""
    return new.level != "note" or (patched.level, patched.cause, patched.op) == (new.level, new.cause, new.op)


@contextlib.contextmanager
def _redirected(stream: int, to: int) -> Iterator[None]:
    kept = os.dup(stream)
    os.dup2(to, stream)
    try:
        yield
    finally:
        os.dup2(kept, stream)
        os.close(kept)
