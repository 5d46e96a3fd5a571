"""`whynan.watch()`: watching from inside the program."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from whynan.model.finding import Alert, Finding, NonFiniteError, Report
from whynan.model.options import Destination, Policy, SpikePolicy
from whynan.reports.kept import Keeper
from whynan.runtime import exemptions, pending, settings, watcher
from whynan.runtime.session import Session


class Run:
    """What a `watch` block has seen so far."""

    def __init__(self, report: Report) -> None:
        self._report = report

    @property
    def findings(self) -> list[Finding]:
        """One for each distinct origin, in the order in which they were found."""
        return self._report.findings

    @property
    def alerts(self) -> list[Alert]:
        """Warnings about steps that were still finite."""
        return self._report.alerts

    @property
    def steps(self) -> int:
        """The optimizer updates completed."""
        return self._report.steps


@contextlib.contextmanager
def watch(
    on_nan: Policy | None = None,
    *,
    max_failures: int | None = None,
    capsule: str | os.PathLike[str] | None = None,
    on_spike: SpikePolicy | None = None,
    send_to: Destination | Sequence[Destination] | None = None,
    save_on_stop: str | os.PathLike[str] | None = None,
    keep: bool | None = None,
    light: bool | None = None,
) -> Iterator[Run]:
    """Watch the block for NaN and Inf, print each finding to stderr, and apply `on_nan`.

    What is not given comes from `[tool.whynan]` in pyproject.toml; failing that, `on_nan` is "stop".

    A stop raises `NonFiniteError`, and nothing else does. The program's own exception passes through unchanged, and
    its finding is in `run.findings`, as are warnings and notes. Inside `whynan run` or another `watch`, this block
    takes over until it ends.
    """
    outer = watcher.active and watcher.active.session
    if outer and "WHYNAN_OVERLAY" in os.environ:  # the program is only being tried out, and the command wants to know
        yield Run(outer.report)
        return
    options = settings.options(
        on_nan=on_nan,
        max_failures=max_failures,
        capsule=capsule,
        on_spike=on_spike,
        send_to=send_to,
        save_on_stop=save_on_stop,
        light=light,
        keep=bool(outer.options.keep) if outer and keep is None else keep,
    )
    from whynan.reports.live import LivePrinter

    def publish(report: Report) -> None:
        keeper.update(report)
        printer.update(report)

    printer, keeper = LivePrinter(sys.stderr), Keeper(options.keep)
    session = Session(options, publish, exits=False)
    if getattr(sys.modules["__main__"], "__file__", None):  # a notebook or a prompt cannot be started again
        session.report.command = [sys.executable, *sys.orig_argv[1:]]
    try:
        with watched(session):
            yield Run(session.report)
    finally:
        keeper.update(session.report, is_last=True)
        printer.close(session.report)


@contextlib.contextmanager
def ignore() -> Iterator[None]:
    """Give no finding for what happens in the block, and never stop it. It does nothing in an unwatched run."""
    pending.settle_this_thread()
    with exemptions.block():
        try:
            yield
        finally:
            pending.settle_this_thread()


@contextlib.contextmanager
def watched(session: Session) -> Iterator[None]:
    """Attach `session` for the block, in place of any that is active."""
    outer, inner = watcher.active, watcher.Watcher(session)
    if outer:
        pending.settle_this_thread()
        outer.remove()
    try:
        inner.start()
        yield
    except BaseException as error:
        if not isinstance(error, NonFiniteError):
            _finish(inner, error)
        raise
    else:
        _finish(inner, None)
    finally:
        inner.remove()
        if outer:
            outer.session.absorb(session.report)
            outer.start()


def _finish(block: watcher.Watcher, error: BaseException | None) -> None:
    """Make the last checks, and raise if one that was read late has stopped the run."""
    report = block.session.report
    has_heard = report.stopped
    block.finish(error)
    claims_success = error is None or (isinstance(error, SystemExit) and not error.code)
    if claims_success and report.stopped and not has_heard:
        raise NonFiniteError(report.findings[0]) from None
