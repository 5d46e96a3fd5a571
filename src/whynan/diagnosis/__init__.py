"""From a trace to a finding: blame a birth, and put it to the causes that could fit."""

from __future__ import annotations

import numpy as np

from whynan.analysis.changes import changes_near
from whynan.analysis.deadline import OutOfTime
from whynan.analysis.draft import Draft
from whynan.analysis.growth import find_growth, trend
from whynan.analysis.numbers import Taint
from whynan.analysis.runs import Survey, survey
from whynan.causes import divergence, named
from whynan.diagnosis.conclusion import conclude
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding
from whynan.model.history import History
from whynan.model.trace import Trace

# A NaN in the loss explains those in the gradients, and so on.
_SYMPTOM_ORDER = ("loss", "output", "exception", "gradient", "weight")


def diagnose(trace: Trace, seen: Finding, history: History) -> Diagnosis:
    """Find where the step's non-finite value was born, and why.

    `seen` is the coarse finding that the live run gave. It stands, with a note, if the replay shows no fault or
    the time runs out.
    """
    with np.errstate(all="ignore"):
        state = survey(trace)
        shown = [symptom for symptom in trace.symptoms if state.shows(symptom)]
        if not shown:
            seen.notes += [*trace.notes, _no_fault_in_replay(state.error, trace.known_difference)]
            return Diagnosis(without_replay(seen, history), trace)
        kind = min((symptom.kind for symptom in shown), key=_SYMPTOM_ORDER.index)
        try:
            diagnosis = conclude(Draft(trace, state, [symptom for symptom in shown if symptom.kind == kind]))
        except OutOfTime:
            seen.notes.append(_first_value_seen(state))
            return Diagnosis(without_replay(seen, history), trace)
    finding = diagnosis.finding
    finding.location = finding.location or seen.location
    finding.rank = seen.rank
    finding.notes += seen.notes
    source = diagnosis.born.source if diagnosis.born else None
    cause = named(finding.cause)
    unexplained_weights = cause.came_with_weights and source is not None and source.location is None
    _add_history(finding, history, trace.step, may_be_divergence=cause.may_end_growth or unexplained_weights)
    return diagnosis


def without_replay(seen: Finding, history: History) -> Finding:
    """What the history alone can tell."""
    _add_history(seen, history, seen.step or 0, may_be_divergence=not seen.is_explained)
    return seen


def _first_value_seen(state: Survey) -> str:
    """A non-finite value that comes first may be harmless, so it is not called the origin."""
    first = next((value for value, taint in state.taints.items() if taint is Taint.NAN), next(iter(state.taints)))
    op = first.producer
    place = f" at {op.location.file}:{op.location.line}" if op and op.location else ""
    made = f"came from `{op.name}`{place}" if op else "came from outside the step"
    return (
        f"the time limit came before the origin was found; --time-limit raises it. The step's first "
        f"{state.taints[first].value} {made}, but it may be harmless."
    )


def _no_fault_in_replay(error: str | None, known_difference: str | None) -> str:
    if error:
        return f"the step could not be run again in full, so whynan cannot tell where the value was born: {error}"
    if known_difference:
        return f"the fault did not come back when the step was run again. {known_difference}"
    return (
        "the step was run again from the same inputs, and came out finite. That points at the hardware, a race, "
        "memory that was never written, the rounding of compiled code, or work that whynan could not record."
    )


def _add_history(finding: Finding, history: History, step: int, may_be_divergence: bool) -> None:
    """Add the trend. If the run was growing, that becomes the cause where it may, and otherwise a note."""
    growth, cause = find_growth(history, step), named(finding.cause)
    finding.trend = trend(history, growth)
    if growth and may_be_divergence:
        divergence.rewrite(finding, growth)
        changes = changes_near(history, growth.onset, growth.took_off)
        finding.changes = [f"in step {change.step}, {change.what}" for change in changes]
    elif growth and not (cause.came_with_data or cause.is_growth):
        finding.notes.append(f"the run was also diverging: {growth.sentence}")
