"""Everything after a trip: replay, blame, diagnose, fix. It is only imported then."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from whynan.analysis import deadline
from whynan.diagnosis import diagnose, remedies, without_replay
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding
from whynan.model.history import History
from whynan.model.options import DEFAULT_TIME_LIMIT_S
from whynan.model.trace import ReplayError, Trace
from whynan.reports.live import LivePrinter


class _ThisThread:
    """Takes the place of a warning filter's pattern, and matches whatever the thread that made it warns of."""

    pattern = ""  # libraries that copy the filters for their workers read this

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Drop this thread's warnings while a step is run again, as the user has seen them once already.

    `warnings.catch_warnings` would drop those of other threads too, and make each earlier one come a second time.
    """
    filters: Any = warnings.filters
    entry = ("ignore", _ThisThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        lists: list[Any] = [filters, warnings.filters]
        for current in lists:  # another thread may have taken a copy since
            if entry in current:
                current.remove(entry)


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
