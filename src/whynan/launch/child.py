"""The watched process's side of `whynan run`. It leaves its report in the supervisor's spool folder."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from pathlib import Path
from types import TracebackType

from whynan.launch import pools
from whynan.model.finding import Report
from whynan.model.framework import FRAMEWORKS
from whynan.model.options import Options
from whynan.reports.live import LivePrinter
from whynan.reports.storage import write_json
from whynan.runtime.imports import when_imported
from whynan.runtime.session import Session
from whynan.runtime.watcher import Watcher
from whynan.source.stacks import hide_own_frames

_SPOOL_WAIT_S = 5.0
_LAST_STEPS = 5


def start() -> None:
    if scratch := os.environ.get("WHYNAN_OVERLAY"):
        from whynan.launch import file_calls, overlay

        file_calls.install(overlay.Overlay(scratch, exempt=(os.environ["WHYNAN_SPOOL"],)))
    _Child(Path(os.environ["WHYNAN_SPOOL"]), Options.from_json(os.environ["WHYNAN_OPTIONS"]))


class _Child:
    def __init__(self, spool: Path, options: Options) -> None:
        self._spool = spool
        self._name_report()
        self._finished = False
        self._own_printer: LivePrinter | None = None  # once the supervisor has been out of reach
        self._session = Session(options, self._publish, exits=True)
        if options.pdb:
            from whynan.launch.debugger import debug

            self._session.evidence.debugger = debug
        if options.check_steps:
            from whynan.runtime.checking import Checker

            self._session.checker = Checker(self._session)
        self._watcher = Watcher(self._session)
        self._watcher.start()
        if options.follows_data:
            when_imported("numpy", self._watch_preparation)
            when_imported("datasets", lambda: sys.modules["datasets"].disable_caching())  # so that each map is run
        if options.keep_nans:
            from whynan.kernels.keeping import keep_nans

            self._keeping = keep_nans()
            self._keeping.__enter__()
        self._print_exception, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)
        pools.listen()
        for framework in FRAMEWORKS.values():
            if framework.module and framework.differentiates:
                when_imported(framework.module, self._prepare_for_exit)
        when_imported("multiprocessing.process", self._follow_workers)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._on_fork)

    def _watch_preparation(self) -> None:
        with self._session.guard("watching the preparation of the data"):
            from whynan.records.following.preparing import Preparation

            self._session.provenance.preparation = Preparation(lambda: self._session.busy)

    def _prepare_for_exit(self) -> None:
        """A replay at exit makes the framework import more of itself, which its own exit handlers would prevent."""
        atexit.register(self._on_exit)  # the last to be registered runs first

    def _name_report(self) -> None:
        self._path = self._spool / f"{time.time_ns()}-{os.getpid()}.json"

    def _publish(self, report: Report) -> None:
        session = self._session
        if session.options.max_steps:
            losses = [stats.loss for stats in session.history.entries[-_LAST_STEPS:] if stats.loss is not None]
            report.loss = float(sorted(losses)[len(losses) // 2]) if losses else None
        if (report.watched or report.warnings or report.findings) and not self._deliver(report):
            self._own_printer = self._own_printer or LivePrinter(sys.stderr)
            with self._session.guard("printing a finding"):
                (self._own_printer.close if report.stopped else self._own_printer.update)(report)
        if report.stopped or (report.unwatched and self._session.options.strict):
            pools.tell_owner()

    def _deliver(self, report: Report) -> bool:
        """If the temporary folder has been cleaned, the supervisor makes the spool again in a moment."""
        deadline = time.monotonic() + (0 if self._own_printer else _SPOOL_WAIT_S)
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(FileNotFoundError):
                    write_json(self._path, report)
                    return True
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.05)
        return False

    def _on_fork(self) -> None:
        self._name_report()
        parents = self._session.report
        self._session.report = Report(steps=parents.steps, watched=parents.watched, attempt=parents.attempt)

    def _follow_workers(self) -> None:
        """A worker of `multiprocessing` calls no excepthook, and one that was forked runs no exit handlers."""
        process = sys.modules["multiprocessing.process"].BaseProcess
        original = process.run

        @functools.wraps(original)
        def run(worker: object) -> None:
            steps = self._session.steps
            try:
                original(worker)
            except BaseException as error:
                hide_own_frames(error)
                self._finish(error.__context__ or error if isinstance(error, SystemExit) else error)
                raise
            if self._session.steps != steps:  # a data loader's worker has nothing to report
                self._finish(None)

        process.run = run

    def _on_exception(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self._print_exception(kind, error, hide_own_frames(error))
        self._finish(error)

    def _on_exit(self) -> None:
        self._finish(getattr(sys, "last_value", None))  # set when the program replaced our excepthook
        if self._session.options.follows_data:
            sys.settrace(None)
        self._watcher.remove()  # a hook or a finalizer that ran while Python shuts down would find its modules empty

    def _finish(self, error: BaseException | None) -> None:
        if not self._finished:
            self._finished = True
            self._watcher.finish(error)
