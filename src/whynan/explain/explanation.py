"""What `whynan explain` found in a log or a folder. These classes are its JSON, field for field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from whynan.model.finding import Location, Trend

if TYPE_CHECKING:
    from whynan.hazards.checkpoint import Checkpoint


@dataclass
class Loss:
    """The finite values of a loss, thinned to a bounded number, and the line of the log that each is on."""

    name: str
    lines: list[int]
    values: list[float]


@dataclass
class Match:
    """One sign of a NaN or Inf."""

    kind: str
    title: str
    line: int
    text: str
    causes: list[str]  # the likeliest first
    meaning: str
    place: str  # how far to trust the place that the log names
    futile: list[str]  # popular remedies that do not work
    reasons: dict[str, str] = field(default_factory=dict)  # how a cause leads to this message
    count: int = 1
    location: Location | None = None
    loss: Loss | None = None
    notes: list[str] = field(default_factory=list)
    command: str = ""
    file: str | None = None  # the log, where a folder was read


@dataclass
class Explanation:
    """Everything that one log showed."""

    schema: int = 1
    lines: int = 0
    matches: list[Match] = field(default_factory=list)
    loss: Loss | None = None  # the main loss, when it stayed finite
    notes: list[str] = field(default_factory=list)
    passed_over: list[int] = field(default_factory=list)  # the lines of a NaN or Inf that is no match


@dataclass
class Fact:
    """One row of what is said about a folder."""

    label: str
    text: str


@dataclass
class Run:
    """What the logs and the checkpoints of one run showed."""

    path: str
    checkpoints: list[Checkpoint]
    title: str = "no lasting NaN or Inf in the steps and checkpoints that were read"
    failed: bool = False
    first_bad_step: int | None = None  # in which a bad value was seen. It began after `last_finite_step`
    last_finite_step: int | None = None
    last_clean_checkpoint: str | None = None
    trend: Trend | None = None
    facts: list[Fact] = field(default_factory=list)
    command: str = "whynan run YOUR_SCRIPT.py"


@dataclass
class FolderExplanation:
    """Everything that one folder showed."""

    run: Run  # the latest that failed, if any did
    other_runs: list[Run]
    matches: list[Match]
    gaps: list[str]  # what could not be read
    schema: int = 1

    @property
    def failed(self) -> bool:
        return self.run.failed or bool(self.matches)

    @property
    def facts(self) -> list[Fact]:
        """The rows under the title, for the terminal and the page alike."""
        return [
            *self.run.facts,
            *(
                Fact("log", f"{m.file}:{m.line}: {m.title}. The likeliest cause is {m.causes[0]}.")
                for m in self.matches
            ),
            *(Fact("other run", f"{run.path}: {run.title}.") for run in self.other_runs),
            *(Fact("not read", gap) for gap in self.gaps),
        ]
