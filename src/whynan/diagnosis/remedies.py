"""The fixes of a finding: its cause's patches, once they are tried, and its advice."""

from __future__ import annotations

import functools
import re

from whynan import causes
from whynan.fixes import Patches, entries, libraries, try_patches
from whynan.fixes.advice import Facts, RootAdvice
from whynan.fixes.judging import Tried
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Fix
from whynan.source import absolute_path
from whynan.source.ownership import installed_as

_MAX_ADVICE = 2  # before a patch, which should be on the first screen
_FRAMEWORK = re.compile(r"(torch|jax|tensorflow|numpy)[/\\]")


def propose(diagnosis: Diagnosis) -> list[Fix]:
    """The fixes of a diagnosis, the best first. Where the data is at fault, the advice leads."""
    cause = causes.named(diagnosis.finding.cause)
    entering = _patches_for_entry(diagnosis, cause)
    tried = try_patches(diagnosis, entering) if entering else _try_at_birth(diagnosis, cause)
    failed = [attempt.fix for attempt in tried if attempt.fix.failed]
    finite = [attempt for attempt in tried if not attempt.fix.failed]
    best = min(finite, key=lambda attempt: (not attempt.fix.verified, attempt.excess), default=None)
    if best is None or not best.fix.verified:
        advice = diagnosis.finding.fixes or advise(diagnosis)
        return [*advice[:_MAX_ADVICE], best.fix, *failed] if best else advice + failed
    if best.fix.library_patch and diagnosis.finding.records:  # a library may be right to fail on a broken record
        return [Fix("First check the data that is named above. If it is wrong, mend or drop it"), best.fix, *failed]
    if best.exact:
        return [best.fix, *failed]
    if entering and cause.came_with_data:
        return [*advise(diagnosis)[:1], best.fix, *failed]
    return [best.fix, *advise(diagnosis, patched=True), *failed]


def _try_at_birth(diagnosis: Diagnosis, cause: causes.Cause) -> list[Tried]:
    """Try the cause's patches in the user's code, and failing that in a library that has no setting for the fault."""
    tried, place = try_patches(diagnosis, cause.patches), diagnosis.finding.library
    if not place or any(attempt.fix.verified for attempt in tried):
        return tried
    name = installed_as(absolute_path(place))
    if name and not _FRAMEWORK.match(name) and not libraries.advice(Facts(diagnosis), cause.library_advice):
        tried += try_patches(diagnosis, cause.patches, in_library=True)
    return tried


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
