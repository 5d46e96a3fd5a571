"""A step in which an adapter saw a non-finite value, and what can be done about it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from types import CodeType
from typing import Any, Literal, NamedTuple, Protocol

from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import UNKNOWN, Finding, Location
from whynan.model.history import StepStats
from whynan.model.state import State, WeightState
from whynan.model.trace import Trace, Value

# Gives, for the length of a block, a trace of the same step in which these values hold these arrays.
# Only a framework that `repeats_calls` is asked for a smaller batch, which the arrays then are the first sample of.
Changing = Callable[[Trace, dict[Value, Any]], AbstractContextManager[Trace]]

# "new state" is what an update writes, or has written: weights, optimizer state or an average of the weights.
Part = Literal["loss", "gradients", "new state"]


class Loaded(NamedTuple):
    """A batch that a data loader has handed out, and the means to make others like it."""

    batch: Any
    size: int
    dataset: Any
    collate: Callable[[list[Any]], Any]
    is_indexed: bool
    is_dropping: bool  # the loader leaves out a last batch that is short


class SoundSteps(Protocol):
    """Takes the steps that came out finite, under `whynan check`."""

    loaded: deque[Loaded]  # adapters put each new batch at its left
    # A computation that is no training step. It is searched at the end, unless the steps had a backward pass.
    fallback: tuple[Callable[[], Trace], Changing] | None

    def offer(self, build: Callable[[], Trace], changing: Changing) -> None:
        """`build` gives the step's trace, with the weights as they were before its update. It is called at once."""

    def step_done(self) -> None:
        """Ends the program once it has made enough steps."""

    def finish(self) -> None:
        """The program has ended by itself."""


@dataclass(frozen=True)
class Saver:
    """The means to write one file or folder with a part of the state from before a step."""

    name: str
    bytes: int  # about how large it will be
    # Writes to the path, and says how to load it, with PATH for the path. It is None where another rank writes.
    write: Callable[[str], str] | None


class Action(Enum):
    """What whynan did about a step. It is the core's answer to an adapter."""

    IGNORE = "ignore"  # no finding
    REPORT = "report"  # a finding, and the run goes on unchanged
    EXPLAIN = "explain"  # a finding for a run that is over
    # The user's five policies, for a value that is about to reach lasting state.
    STOP = "stop"
    SKIP = "skip"
    SANITIZE = "sanitize"
    ROLLBACK = "rollback"
    CONTINUE = "continue"


@dataclass(eq=False, kw_only=True)
class Step:
    """What an adapter observed of a step that holds a non-finite value. It holds facts, and never a verdict.

    The callables only run if the core wants a finding. The core may keep a step until the program has ended.
    """

    framework: str  # how advice is spelled
    number: int | None  # the updates completed before it
    symptom: str  # what was seen, as a clause: "the loss is not finite"
    trace: Callable[[], Trace]  # raises ReplayError if the step cannot be run again
    # Given where `trace` calls the program's Python or replays a PyTorch model, which a run that goes on forbids.
    # It builds as much of the step as can be had without that.
    passive_trace: Callable[[], Trace] | None = None
    # Copies the weights, for a diagnosis that must wait. In the block that it returns they are in place again, if
    # that gives True. It returns None if they are too large.
    copy_weights: Callable[[], AbstractContextManager[bool] | None] | None = None
    non_finite: Collection[Part] = frozenset[Part]({"loss"})  # what was seen to be
    state: State = State(WeightState.INTACT)  # noqa: RUF009  (it is frozen)
    started_spoiled: bool = False  # the weights were not finite when the step began
    is_alone: bool = True  # otherwise other processes make this update too, and cannot be told to drop it
    is_echo: bool = False  # the value is known to have come from another process, which reports it
    location: Location | None = None  # where it was seen; by default, where the user's code is now
    stack: Sequence[tuple[CodeType, int]] | None = None  # each frame's code and `f_lasti` then, if it is read late
    is_late: bool = False  # the program has gone on since, so its counters may be those of a later step
    stats: StepStats | None = None  # joins the history while the step is diagnosed
    loss_scale: float | None = None  # the scale, where a loss scaler has thrown the step away
    repeats: int = 1  # how many dropped steps it stands for, where an adapter notices them late
    # Equal for steps that fail in the same way, so that only the first of those that are mended is diagnosed.
    signature: Callable[[], Hashable] | None = None
    # Stands in for a diagnosis, where a cause's module has made the finding from facts and not from a trace.
    finding: Finding | None = None
    # Adds what only the adapter knows. It returns None for a false alarm.
    refine: Callable[[Diagnosis], Diagnosis | None] | None = None
    # Carries out one of the user's policies, and returns the state that it left. None means that it cannot; for
    # STOP and CONTINUE, that `state` still holds.
    recover: Callable[[Action, Finding], State | None] | None = None
    # After a stop, gives the means to save the state: first that to resume from, then those for `whynan rerun`.
    savers: Callable[[], list[Saver]] | None = None

    def as_seen(self) -> Finding:
        """The finding that stands if a replay tells nothing."""
        return Finding(UNKNOWN, self.symptom, step=self.number, location=self.location, framework=self.framework)
