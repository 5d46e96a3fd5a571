"""What the callbacks share: watch one call of a trainer, and tell its logger what happened."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

from whynan.model.finding import Finding, Report
from whynan.model.options import Policy
from whynan.runtime import api, settings, watcher
from whynan.runtime.session import Session

Log = Callable[[dict[str, float], str | None], None]  # running totals, and new findings as Markdown

_TOTALS = {"skip": "skipped", "sanitize": "sanitized", "rollback": "rolled_back", "continue": "continued"}


class Following:
    """The base of both callbacks."""

    def __init__(
        self,
        on_nan: Policy | None = None,
        *,
        max_failures: int | None = None,
        capsule: str | os.PathLike[str] | None = None,
    ) -> None:
        given = {"on_nan": on_nan, "max_failures": max_failures, "capsule": capsule and os.path.abspath(capsule)}
        self._options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        settings.options(**self._options)
        self.findings: list[Finding] = []
        self._block: contextlib.ExitStack | None = None
        self._journal: _Journal | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_block": None, "_journal": None}  # trainers pickle their callbacks for new processes

    def _begin(self, log: Log) -> contextlib.ExitStack:
        self._end(None)
        self._block = contextlib.ExitStack()
        self._journal = self._block.enter_context(_followed(self._options, log))
        self.findings = self._journal.findings
        return self._block

    def _step_done(self) -> None:
        if self._journal:
            self._journal.update()

    def _end(self, error: BaseException | None) -> None:
        block, self._block, self._journal = self._block, None, None
        if block and error:
            block.__exit__(type(error), error, error.__traceback__)
        elif block:
            block.close()


class _Journal:
    """Logs only when something has happened, so the logs of a healthy run are as they would be without it."""

    def __init__(self, session: Session, log: Log) -> None:
        self.findings: list[Finding] = []
        self._session = session
        self._log = log
        self._counts_before = {id(finding): finding.count for finding in session.report.findings}
        self._totals = self._count()

    def _count(self) -> dict[str, float]:
        report = self._session.report
        totals = {f"whynan/{_TOTALS[action]}_steps": float(count) for action, count in report.actions.items()}
        return {"whynan/findings": float(len(report.findings)), **totals}

    def update(self) -> None:
        findings, totals = self._session.report.findings, self._count()
        logged = set(map(id, self.findings))
        new = [f for f in findings if id(f) not in logged and f.count != self._counts_before.get(id(f))]
        if not new and totals == self._totals:
            return
        self._totals = totals
        self.findings += new
        with self._session.guard("writing to the trainer's logger"):
            from whynan.reports.private import for_tracker
            from whynan.reports.terminal import as_markdown

            self._log(totals, "\n".join(as_markdown(for_tracker(finding)) for finding in new) or None)


@contextlib.contextmanager
def _followed(options: dict[str, Any], log: Log) -> Iterator[_Journal]:
    """Join the session that is active, so that its report stays whole, or else start one."""
    watching = _with_options(watcher.active, options) if watcher.active else api.watch(**options)
    with contextlib.ExitStack() as afterwards, watching:  # the end of a watch may yet explain a crash
        assert watcher.active is not None
        session = watcher.active.session
        journal, publish = _Journal(session, log), session.publish

        def publish_and_log(report: Report) -> None:
            publish(report)
            journal.update()  # a stop ends the step, so the trainer's next hook never comes

        afterwards.callback(setattr, session, "publish", publish)
        session.publish = publish_and_log
        yield journal


@contextlib.contextmanager
def _with_options(active: watcher.Watcher, options: dict[str, Any]) -> Iterator[None]:
    session, usual = active.session, active.session.options

    def switch(new: Any) -> None:
        if new != session.options:
            active.remove()  # adapters read the options when they attach
            session.options = new
            active.start()

    given = {name: value for name, value in settings.resolve(**options).items() if name in options}
    switch(usual if "WHYNAN_OVERLAY" in os.environ else dataclasses.replace(usual, **given))
    yield  # after an exception they stay, as the adapters' record of the step must explain it
    switch(usual)
