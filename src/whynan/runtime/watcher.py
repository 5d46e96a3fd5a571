"""Attach a session to every framework that the program imports, whenever it does."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable

from whynan.model.framework import FRAMEWORKS, Framework
from whynan.runtime.adapter import Adapter, all_or_nothing
from whynan.runtime.imports import when_imported
from whynan.runtime.run import Stop
from whynan.runtime.session import Session
from whynan.source import ownership
from whynan.source.stacks import redirect_warnings

active: Watcher | None = None


def _after_fork() -> None:
    if active:
        active.session.events.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Watcher:
    """At most one is active in a process."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._adapters: list[Adapter] = []
        self._cancels: list[Callable[[], None]] = []

    def start(self) -> None:
        global active
        active = self
        ownership.set_project(self.session.options.project)
        self._cancels = [redirect_warnings()]
        for framework in FRAMEWORKS.values():
            if framework.module:
                self._cancels.append(when_imported(framework.module, functools.partial(self._attach, framework)))

    def finish(self, error: BaseException | None) -> None:
        """Let the adapters make their last checks. The latest to load goes first, as it builds on the others."""
        self.session.is_ending = True
        if not isinstance(error, KeyboardInterrupt | Stop):
            for adapter in reversed(self._adapters):
                if not self.session.report.stopped:
                    with self.session.guard("checking the end of the run"):
                        adapter.finish(error)
            with self.session.guard("checking the end of the run"):
                self.session.events.end()
                if self.session.checker and error is None:
                    self.session.checker.finish()
        self.session.flush()

    def remove(self) -> None:
        global active
        active = None
        for cancel in self._cancels:
            cancel()
        while self._adapters:
            with self.session.guard("removing its hooks"):
                self._adapters.pop().remove()

    def _attach(self, framework: Framework) -> None:
        with self.session.attaching(framework), all_or_nothing():
            module = importlib.import_module(f"whynan.frameworks.{framework.name}.adapter")
            self._adapters.append(module.install(self.session))
