"""What follows from a non-finite value, for every framework.

Only what was observed decides. No name in the program and no reading of its source plays a part.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from whynan.model.finding import Level
from whynan.model.options import Options
from whynan.model.step import Action, Step

# What is tried next, where an adapter cannot carry out a policy.
FALLBACKS = {Action.SANITIZE: Action.SKIP, Action.ROLLBACK: Action.SKIP, Action.SKIP: Action.STOP}

_OVERFLOWS_AT_THE_END = 3  # a scaler tries a larger scale now and then, and a run may end on that


class Event(Enum):
    """What the program did while a value was not finite."""

    UPDATE = auto()  # it is about to make an update, or has just made one
    NO_UPDATE = auto()  # it threw a training step away
    READ = auto()  # it took the value out of the framework, or computed it as a result
    MISUSE = auto()  # it made an update that is finite, and that a loss scaler has made wrong
    DEATH = auto()  # it died


class Verdict(NamedTuple):
    level: Level | None  # None for no finding
    action: Action


NOTHING = Verdict(None, Action.IGNORE)
NOTE = Verdict("note", Action.REPORT)
WARNING = Verdict("warning", Action.REPORT)
STOP = Verdict("error", Action.STOP)
EXPLAIN = Verdict("error", Action.EXPLAIN)


@dataclass
class Tally:
    """How the run has been going. The step that is being decided has been counted in `dropped`."""

    updates: int = 0
    mended: int = 0  # steps in a row that whynan had to mend
    dropped: int = 0  # steps in a row that the program threw away


def decide(event: Event, step: Step, options: Options, tally: Tally) -> Verdict:
    """The level of the finding, and what to do. A run is stopped only where that saves something."""
    if event is Event.DEATH:
        return EXPLAIN
    if event is Event.READ:
        return NOTE
    if event is Event.MISUSE:
        return WARNING
    if step.state.holds_the_value:
        return _by_users_policy(options, tally)
    if event is Event.NO_UPDATE:
        return _of_dropped_step(step, options, tally)
    if set(step.non_finite) == {"loss"} and not (step.is_alone and Action(options.on_nan) in FALLBACKS):
        return WARNING
    return _by_users_policy(options, tally)


def is_stuck(options: Options, tally: Tally) -> bool:
    """Whether this step is one too many of those that whynan has mended in a row."""
    return Action(options.on_nan) in FALLBACKS and tally.mended + 1 >= options.max_failures


def has_not_recovered(tally: Tally) -> bool:
    """Whether the overflows that a run ends on are more than a loss scaler's routine."""
    return tally.dropped >= _OVERFLOWS_AT_THE_END or not tally.updates


def _by_users_policy(options: Options, tally: Tally) -> Verdict:
    if options.on_nan == "stop" or is_stuck(options, tally):
        return STOP
    return Verdict("warning", Action(options.on_nan))


def _of_dropped_step(step: Step, options: Options, tally: Tally) -> Verdict:
    """Decide about a step that the program threw away. A loss scaler may go on for as long as it is scaling up."""
    is_overflow = step.loss_scale is not None and "loss" not in step.non_finite
    may_recover = is_overflow and (step.loss_scale or 0) > 1
    if tally.dropped < options.max_failures or may_recover:
        return NOTHING if is_overflow else NOTE
    return WARNING if options.on_nan == "continue" else STOP  # to skip the step would change nothing
