"""What `whynan explain` found in a log. These classes are its JSON, field for field."""

from __future__ import annotations

from dataclasses import dataclass, field

from whynan.model.finding import Location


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


@dataclass
class Explanation:
    """Everything that one log showed."""

    schema: int = 1
    lines: int = 0
    matches: list[Match] = field(default_factory=list)
    loss: Loss | None = None  # the main loss, when it stayed finite
    notes: list[str] = field(default_factory=list)
    passed_over: list[int] = field(default_factory=list)  # the lines of a NaN or Inf that is no match
