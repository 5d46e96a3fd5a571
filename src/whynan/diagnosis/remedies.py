"""The fixes of a finding: its cause's patches, once they are tried, and its advice."""

from __future__ import annotations

import functools

from whynan import causes
from whynan.fixes import Patches, entries, libraries, try_patches
from whynan.fixes.advice import Facts, RootAdvice
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Fix

_MAX_ADVICE = 2  # before a patch, which should be on the first screen


def propose(diagnosis: Diagnosis) -> list[Fix]:
    """The fixes of a diagnosis, the best first. Where the data is at fault, the advice leads."""
    cause = causes.named(diagnosis.finding.cause)
    entering = _patches_for_entry(diagnosis, cause)
    patches = entering or cause.patches
    tried = try_patches(diagnosis, patches) if patches else []
    failed = [attempt.fix for attempt in tried if attempt.fix.failed]
    finite = [attempt for attempt in tried if not attempt.fix.failed]
    best = min(finite, key=lambda attempt: (not attempt.fix.verified, attempt.excess), default=None)
    if best is None or not best.fix.verified:
        advice = diagnosis.finding.fixes or advise(diagnosis)
        return [*advice[:_MAX_ADVICE], best.fix, *failed] if best else advice + failed
    if best.exact:
        return [best.fix, *failed]
    if entering and cause.came_with_data:
        return [*advise(diagnosis)[:1], best.fix, *failed]
    return [best.fix, *advise(diagnosis, patched=True), *failed]


def _patches_for_entry(diagnosis: Diagnosis, cause: causes.Cause) -> Patches | None:
    """The patches for a value that was handed to the step. None if it was not, or if the cause knows better."""
    born = diagnosis.born
    knows_better = cause.has_deliberate_infinity or cause.is_growth or not cause.is_in_mathematics
    if born is None or born.source is None or knows_better:
        return None
    origin = born.source.origin
    was_made = origin is not None and not causes.named(origin.cause).came_from_outside
    return functools.partial(entries.candidates, is_masked=cause.is_hidden_by_mask, was_made=was_made)


def advise(diagnosis: Diagnosis, patched: bool = False) -> list[Fix]:
    """The cause's advice. Beside a patch, only that which still holds once the patch is applied."""
    cause, facts = causes.named(diagnosis.finding.cause), Facts(diagnosis)
    titles = libraries.advice(facts, cause.library_advice) or (cause.advice(facts) if cause.advice else ())
    return [Fix(str(title)) for title in titles if not patched or isinstance(title, RootAdvice)]
