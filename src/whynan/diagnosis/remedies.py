"""The fixes of a finding: its cause's patches, once they are tried, and its advice."""

from __future__ import annotations

from whynan import causes
from whynan.fixes import entries, libraries, try_patches
from whynan.fixes.advice import Deeper, Facts
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Fix

_MAX_ADVICE = 2  # before a patch, which should be on the first screen


def propose(diagnosis: Diagnosis) -> list[Fix]:
    """The best first. Where the data is at fault, the advice leads."""
    patches = entries.candidates if _came_from_outside(diagnosis) else causes.named(diagnosis.finding.cause).patches
    tried = try_patches(diagnosis, patches) if patches else []
    failed = [attempt.fix for attempt in tried if attempt.fix.failed]
    finite = [attempt for attempt in tried if not attempt.fix.failed]
    best = min(finite, key=lambda attempt: (not attempt.fix.verified, attempt.excess), default=None)
    if best is None or not best.fix.verified:
        return [
            *(diagnosis.finding.fixes or advise(diagnosis))[: _MAX_ADVICE if best else None],
            *([best.fix] if best else []),
            *failed,
        ]
    if _came_from_outside(diagnosis) and causes.named(diagnosis.finding.cause).came_with_data and not best.exact:
        return [*advise(diagnosis)[:1], best.fix, *failed]
    return [best.fix, *([] if best.exact else advise(diagnosis, patched=True)), *failed]


def _came_from_outside(diagnosis: Diagnosis) -> bool:
    """Whether the value was handed to the step, and the cause has nothing better to offer than replacing it."""
    cause = causes.named(diagnosis.finding.cause)
    says_more = cause.has_deliberate_infinity or cause.is_growth or not cause.is_in_mathematics
    return diagnosis.born is not None and diagnosis.born.producer is None and not says_more


def advise(diagnosis: Diagnosis, patched: bool = False) -> list[Fix]:
    advice = causes.named(diagnosis.finding.cause).advice
    facts = Facts(diagnosis)
    titles = list(libraries.advice(facts)) or (advice(facts) if advice else ())
    return [Fix(str(title)) for title in titles if not patched or isinstance(title, Deeper)]
