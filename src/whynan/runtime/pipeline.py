"""Everything after a trip: replay, blame, diagnose, fix. It is only imported then."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable

from whynan.analysis import deadline
from whynan.diagnosis import diagnose, remedies, without_replay
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding
from whynan.model.history import History
from whynan.model.options import DEFAULT_TIME_LIMIT_S
from whynan.model.trace import ReplayError, Trace
from whynan.reports.live import LivePrinter
from whynan.runtime.quiet import unnoticed


def examine(
    build: Callable[[], Trace],
    seen: Finding,
    history: History,
    *,
    with_fixes: bool = True,
    seconds: float = DEFAULT_TIME_LIMIT_S,
    annotators: Iterable[Callable[[Diagnosis], None]] = (),
    guard: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> Diagnosis:
    """`annotators` add what is known from outside the step. `guard` keeps an error from costing the diagnosis."""

    def say(progress: str) -> None:
        LivePrinter(sys.stderr).say(f"still diagnosing step {seen.step}: {progress}")

    with unnoticed(), deadline.limited(seconds, say):
        try:
            diagnosis = diagnose(build(), seen, history)
        except (ReplayError, MemoryError) as error:
            reason = "there was not enough memory" if isinstance(error, MemoryError) else error
            seen.notes.append(f"the step could not be run again, so whynan cannot name the origin: {reason}")
            diagnosis = Diagnosis(without_replay(seen, history))
        for annotate in annotators:
            with guard("adding detail to a finding"):
                annotate(diagnosis)
        with guard("looking for a fix"):
            diagnosis.finding.fixes = remedies.propose(diagnosis) if with_fixes else remedies.advise(diagnosis)
    return diagnosis
