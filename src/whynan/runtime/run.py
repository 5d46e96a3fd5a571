"""The state of one watched process, and the few things that every part does with it: warn, publish, stop."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from whynan.model.finding import OWN_FAILURE, Finding, NonFiniteError, Report
from whynan.model.history import History
from whynan.model.options import Options
from whynan.model.step import SoundSteps
from whynan.runtime.evidence import Evidence
from whynan.runtime.guard import Busy, Guard, belongs_to_program
from whynan.runtime.provenance import Provenance
from whynan.runtime.trackers import Trackers

FOUND = 3
_MAX_WARNINGS = 20
_PUBLISH_EVERY_S = 2.0


class Stop(SystemExit):
    """Ends a program under `whynan run`. It is no `Exception`, so the user's retry loop lets it pass."""


class WatchedRun:
    """`publish` is called with the report whenever that has changed in a way that matters."""

    def __init__(self, options: Options, publish: Callable[[Report], None], *, exits: bool) -> None:
        self.options = options
        self.publish = publish
        self.exits = exits  # it stops by ending the process, rather than with NonFiniteError
        self.sees_the_end = exits  # the program does not go on after it, as it does after a `watch` block
        self.is_ending = False  # the program, or the watched block, is over
        self.report = Report(attempt=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
        self.history = History()
        self.rank: int | None = None
        self.checker: SoundSteps | None = None  # where there is one, adapters offer it each sound step
        self.evidence = Evidence(self.warn)
        self.provenance = Provenance()
        self._trackers = Trackers(self.warn)
        self._published_at = 0.0
        self._busy = Busy()

    @property
    def steps(self) -> int:
        """The updates completed so far."""
        return self.report.steps

    @property
    def busy(self) -> bool:
        """Whether this thread is running whynan's own work, which no adapter should record."""
        return self._busy.now

    def warn(self, message: str) -> None:
        if message not in self.report.warnings and len(self.report.warnings) < _MAX_WARNINGS:
            self.report.warnings.append(message)
            self.flush()

    def guard(self, doing: str) -> Guard:
        """Run whynan's own work. A failure in it becomes a warning, and never reaches the user's program."""
        return Guard(self._busy, self.internal_error, doing)

    def internal_error(self, doing: str, error: Exception) -> None:
        if belongs_to_program(error) or os.environ.get("WHYNAN_DEBUG"):
            raise error
        self.warn(f"{OWN_FAILURE} {doing}, and the program went on: {type(error).__name__}: {error}")

    def flush(self) -> None:
        self._published_at = time.monotonic()
        with contextlib.suppress(OSError):  # a full disk must not end the run
            self.publish(self.report)
        if self.options.send_to:
            with self.guard("sending to a tracker"):
                self._trackers.send_new(self.report, self.options.send_to)

    def flush_if_due(self) -> None:
        """Publish the report now and then, so that that of a killed run is nearly up to date."""
        if time.monotonic() - self._published_at > _PUBLISH_EVERY_S:
            self.flush()

    def end_program(self) -> NoReturn:
        """End a program that was only being tried out. Nothing is raised, so none of its `finally` blocks runs."""
        self.flush()
        if multiprocessing := sys.modules.get("multiprocessing"):
            for worker in multiprocessing.active_children():
                worker.terminate()
        exit_now(0)

    def report_early(self, seen: Finding) -> None:
        """Publish what was seen of a step before it is diagnosed, in case the process is killed meanwhile."""
        seen.provisional, seen.rank = True, self.rank
        seen.notes.append("the process ended before whynan had diagnosed this step.")
        with contextlib.suppress(OSError):
            self.publish(dataclasses.replace(self.report, findings=[seen, *self.report.findings]))

    def stop(self, finding: Finding, *, raises: bool) -> None:
        """Record that the finding has ended the run. With `raises`, end the program unless it is over already."""
        swallowed, self.report.stopped = self.report.stopped, True
        self.flush()
        with self.guard("debugging"):
            self.evidence.debug()
        if self.is_ending or not raises:
            return
        if not self.exits:
            raise NonFiniteError(finding)
        if swallowed:  # a bare `except` caught the first Stop, and would catch this one
            exit_now(FOUND)
        raise Stop(FOUND)


def exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
