"""`whynan rerun`: start a run's command again, make its failing step once more, and diagnose it in full."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from whynan import causes
from whynan.launch.trying import at_the_step, report_of, say, usual_options
from whynan.model.finding import Finding, Report
from whynan.model.framework import NUMPY

_EXTRA_STEPS = 100


def rerun(old: Report, command: Sequence[str]) -> Report:
    """Go straight to the step if that can be put in place, and otherwise run from the start."""
    finding = old.findings[0]
    may_be_data = causes.named(finding.cause).came_with_data or not finding.is_explained
    follows_data = may_be_data and finding.framework != NUMPY.name
    options = dataclasses.replace(usual_options(), follows_data=follows_data, strict=finding.level == "note")
    if straight := at_the_step(old, options):
        say(f"going straight to step {old.steps}")
        new = report_of(command, straight)
        if new.placed:
            say(
                f"the fault did not come back. Step {old.steps} was run with the same weights, batch and random state, "
                "and came out finite. If the code is the same, that points at the first run's hardware, at a race, "
                "or at memory that was never written"
            )
            return new
        if new.stopped and not _has_lost_its_data(new.findings[0], finding):
            return new
        reason = "the bad data is only made while it trains" if new.stopped else "the step could not be put in place"
        say(f"{reason}, so the program is run from the start, to step {old.steps}")
    elif old.steps:
        say(f"the program is run from the start, to step {old.steps}")
    limit = old.steps + max(_EXTRA_STEPS, old.steps // 10) if old.stopped else 0
    new = report_of(command, dataclasses.replace(options, max_steps=limit))
    if not has_come_back(new, old) and not new.exit_status:
        say(f"the fault did not come back in {new.steps} steps. They may have had other weights or data than before")
    return new


def has_come_back(new: Report, old: Report) -> bool:
    """A note only counts where the run had nothing graver."""
    return any(finding.level != "note" or old.findings[0].level == "note" for finding in new.findings)


def _has_lost_its_data(new: Finding, old: Finding) -> bool:
    """Whether the record was in a table of the run's that is still without it at the start, as a replay memory is."""
    return causes.named(new.cause).came_with_data and bool(old.records) and not new.records
