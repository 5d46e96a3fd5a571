"""What an adapter is given: the run, the place to report its events, and the few questions that it may ask."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from whynan.model.errors import InputError
from whynan.model.finding import Report
from whynan.model.framework import Framework
from whynan.model.options import POLICIES, Options, Policy
from whynan.model.step import Action
from whynan.runtime import exemptions, policy
from whynan.runtime.alerting import Alerts
from whynan.runtime.diagnosing import Diagnoser
from whynan.runtime.events import Events
from whynan.runtime.guard import Guard
from whynan.runtime.run import WatchedRun, exit_now


class Session(WatchedRun):
    """One a process. Adapters report to its `events`."""

    def __init__(self, options: Options, publish: Callable[[Report], None], *, exits: bool) -> None:
        super().__init__(options, publish, exits=exits)
        self.diagnoser = Diagnoser(self)
        self.alerts = Alerts(self)
        self.events = Events(self, self.diagnoser, self.alerts)

    @functools.cached_property
    def mends_steps(self) -> bool:
        """Whether the run goes on from a failed step that whynan has changed, so that no check may be read late."""
        return Action(self.options.on_nan) in policy.FALLBACKS

    @functools.cached_property
    def may_undo_steps(self) -> bool:
        """Whether a step may have to be taken back, so that its buffers must be copied first."""
        return self.mends_steps or self.alerts.drops_spikes or self.saves_on_stop

    @property
    def may_roll_back(self) -> bool:
        return self.options.on_nan == "rollback"

    @property
    def saves_on_stop(self) -> bool:
        return self.options.save_on_stop is not None

    @property
    def may_check_late(self) -> bool:
        """Whether it is enough to hear of a failed step during the next, as long as its update was held back."""
        stops = self.options.on_nan == "stop" and not self.may_undo_steps
        return stops and not (self.checker or self.options.max_steps or self.options.start_from) and self.rank is None

    @property
    def is_exempt(self) -> bool:
        """Whether the user has asked to leave alone the code that is running now."""
        return exemptions.covers_this_call(self.options)

    @property
    def protects_weights(self) -> bool:
        """Whether a non-finite value would be kept from the weights here. Ask where it cannot wait for an event."""
        return self.options.on_nan != "continue" and not self.is_exempt

    def watching(self, framework: str, policies: tuple[Policy, ...] = POLICIES) -> None:
        """Note that `framework` is doing the work, and refuse a policy that it cannot honour."""
        if self.options.on_nan not in policies:
            self._refuse(
                f"on-nan {self.options.on_nan} is not available for {framework}, where whynan cannot redo or undo a "
                f"step in that way. Choose from: {', '.join(policies)}"
            )
        if framework not in self.report.watched:
            self.report.watched.append(framework)
            self.flush()

    def attaching(self, framework: Framework) -> Guard:
        """Like `guard`, but a failure leaves the framework unwatched."""
        return Guard(self._busy, functools.partial(self._cannot_attach, framework), f"attach to {framework.title}")

    def _cannot_attach(self, framework: Framework, doing: str, error: Exception) -> None:
        if os.environ.get("WHYNAN_DEBUG"):
            raise error
        version = getattr(sys.modules.get(framework.module or ""), "__version__", "of this version")
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        message = f"cannot {doing} {version} ({reason}). whynan supports {framework.title} {framework.versions}"
        if framework.name not in self.report.unwatched:
            self.report.unwatched.append(framework.name)
        if self.options.strict:
            self._refuse(message)
        self.warn(message)

    def absorb(self, inner: Report) -> None:
        """Count the work of a `watch` block that ran inside this session. Its findings are the block's own."""
        self.report.steps += inner.steps
        self.report.watched += [name for name in inner.watched if name not in self.report.watched]

    def _refuse(self, message: str) -> NoReturn:
        if not self.exits:
            raise InputError(message)
        self.warn(message)
        exit_now(2)
