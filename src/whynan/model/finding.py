"""What whynan found. These classes are the report's JSON, field for field."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from whynan.model.options import Policy
from whynan.model.state import WeightState

Phase = Literal["input", "forward", "backward", "update"]
Level = Literal["error", "warning", "note"]
LEVELS: tuple[Level, ...] = get_args(Level)  # the gravest first
UNKNOWN = "unknown"  # the cause of a finding whose origin whynan could not tell
MADE = "the value is made"  # the label of a related line
OWN_FAILURE = "whynan failed while"  # begins each warning about an error inside whynan


@dataclass(frozen=True)
class Location:
    """A span of source. Lines count from 1; columns count characters from 0, and the end is exclusive."""

    file: str
    line: int
    function: str | None = None
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    source: str | None = None  # the whole text of lines `line` to `end_line`


@dataclass
class Operand:
    """One guilty element of an operand."""

    name: str
    shape: list[int]
    dtype: str
    index: list[int]
    value: float


@dataclass
class Hop:
    """One stage on the way from the birth to the symptom."""

    op: str
    result: str  # "NaN", "inf" or "-inf"
    phase: Phase
    location: Location | None = None
    module: str | None = None


@dataclass
class Related:
    """Another line that plays a part, such as the softmax that underflowed."""

    label: str
    location: Location
    is_origin: bool = False  # the value was seen to be made there


@dataclass
class Elements:
    """Which elements were born non-finite."""

    shape: list[int]
    dtype: str
    count: int
    indices: list[list[int]]  # the first few
    grid: list[list[float]]  # the share of bad elements in each cell; rows follow the first axis


@dataclass
class Picture:
    """A guilty sample that looks like an image, made small: rows of pixels of 1 or 3 channels."""

    sample: int
    pixels: list[list[list[float]]]


@dataclass
class Record:
    """One of the program's own records. A sample that lies in several tables has one for each of its indices."""

    index: int | None = None  # the key given to `__getitem__`, the row's position in a table, or that in a stream
    column: str | None = None
    id: Any = None  # a whole number or a text
    file: str | None = None
    source: str | None = None  # the variable that holds the table, or the class of the dataset
    sample: int | None = None  # its position in the batch
    step: int | None = None  # only where it is not the finding's own step
    streamed: bool = False  # the data has no index, so `index` counts the samples that came before


@dataclass
class Trend:
    """The run before the failure, thinned to a bounded number of steps. None stands for "not measured"."""

    steps: list[int]
    loss: list[float | None]
    gradient_norm: list[float | None]
    weight_norm: list[float | None]
    learning_rate: list[float | None]
    onset: int | None = None  # the step where growth began, in a divergence
    leader: str | None = None  # the parameter whose norm grew first


@dataclass
class Fix:
    """A remedy. It is `verified` only if the failing step was run again with it, and passed the tests of a cure."""

    title: str
    verified: bool = False
    patch: str | None = None
    evidence: str | None = None  # what the trial measured
    caveat: str | None = None  # what else it changes, such as the objective
    failed: bool = False  # it was tried, and did not help
    file_hashes: dict[str, str] = field(default_factory=dict)  # SHA-256 of each patched file, as it was
    library_patch: str | None = None  # in place of `patch`: a diff that applies in the library's site-packages


@dataclass
class Finding:
    """One origin of non-finite values: where, why, and what to do."""

    cause: str
    title: str
    phase: Phase | None = None
    step: int | None = None
    rank: int | None = None
    op: str | None = None
    location: Location | None = None
    library: Location | None = None
    module: str | None = None
    framework: str | None = None
    label: str | None = None  # stands beside the underlined expression
    why: str | None = None
    operands: list[Operand] = field(default_factory=list)
    elements: Elements | None = None
    samples: list[int] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    path: list[Hop] = field(default_factory=list)
    symptom: str | None = None
    related: list[Related] = field(default_factory=list)
    trend: Trend | None = None
    notes: list[str] = field(default_factory=list)
    state: str | None = None  # what became of the weights
    fixes: list[Fix] = field(default_factory=list)
    action: Policy = "stop"
    count: int = 1  # how many steps failed from this origin
    received_by: list[int] = field(default_factory=list)  # the other ranks that the value reached
    capsule: str | None = None
    saved_state: str | None = None  # the file or folder with the state from before a stop
    resume: str | None = None  # how to load that
    weights: WeightState | None = None  # what `state` says, for programs
    exemption: str | None = None  # how to tell whynan that this is on purpose, where it fails the run
    records: list[Record] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # what was different just before a divergence began
    counters: dict[str, int] = field(default_factory=dict)  # the program's own step and epoch when it was noticed
    level: Level = "error"  # a stored finding that has none gets it from `action`
    provisional: bool = False  # its diagnosis is to be completed once the program has ended
    attempt: int = 0  # how often a launcher had started the job again before it
    what: str | None = None  # the first half of the title, where it has two: "log(0)"
    outcome: str | None = None  # the second half: "made the loss NaN"

    @property
    def origin(self) -> Hashable:
        """Equal for findings that are one and the same fault. A run that is blowing up overflows in op after op."""
        if self.trend and self.trend.onset is not None:
            return self.cause
        return self.cause, self.op, self.location

    @property
    def is_explained(self) -> bool:
        """Whether whynan could tell the cause."""
        return self.cause != UNKNOWN

    def set_title(self, what: str, outcome: str) -> None:
        """Write the title from its two halves, which are kept so that either can be replaced later."""
        self.what, self.outcome = what, outcome
        self.title = f"{what} {outcome}"

    @property
    def made_at(self) -> Location | None:
        """The line that was seen to make the value, where that is another than the finding's own."""
        return next((related.location for related in self.related if related.is_origin), None)

    def set_note(self, start: str, rest: str) -> None:
        """Add a note, in place of any earlier one with the same start."""
        self.notes = [note for note in self.notes if not note.startswith(start)] + [f"{start} {rest}"]


@dataclass
class Witness:
    """A change to the batch or the weights with which a sound step was run, and did fail."""

    condition: str  # when training or the data would bring it about
    change: str
    distance: float  # 0 for what the program holds already, 1 for an odd batch, else the factor that something grew by


@dataclass(kw_only=True)
class Hazard(Finding):
    """What can go non-finite later: the finding of a changed step."""

    witness: Witness


@dataclass
class Coverage:
    """How far `whynan check` looked."""

    steps: int = 0  # that were searched
    ops: int = 0  # in the largest of them
    suspects: int = 0
    runs: int = 0  # of a changed step
    records: int = 0  # of the dataset, that were read
    all_records: int | None = None  # of the dataset, where it has a length
    tensors: int = 0  # of a checkpoint, that were read
    gaps: list[str] = field(default_factory=list)  # what it did not cover
    notes: list[str] = field(default_factory=list)  # what looks wrong, but made no step fail
    unproven: list[str] = field(default_factory=list)  # each suspect that has no witness, and why


@dataclass
class Alert:
    """A warning about a run that is still finite."""

    kind: str  # "loss-spike", "gradient-spike", "near-overflow" or "loss-scale-collapse"
    step: int
    title: str
    location: Location | None = None
    module: str | None = None
    rank: int | None = None
    samples: list[int] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trend: Trend | None = None
    skipped: bool = False  # the step was dropped
    count: int = 1

    @property
    def origin(self) -> Hashable:
        """Equal for alerts that say the same. A spike's place is the loss, so a spike in other samples is new."""
        return self.kind, self.location, self.skipped, self.step if self.samples else None


@dataclass
class Report:
    """Everything that one run found."""

    schema: int = 1
    steps: int = 0
    findings: list[Finding] = field(default_factory=list)
    watched: list[str] = field(default_factory=list)  # the frameworks that were seen at work
    stopped: bool = False  # a finding ended the run
    actions: dict[str, int] = field(default_factory=dict)  # how often each policy was applied
    warnings: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    exit_status: int | None = None  # the program's own
    failed: bool = False  # a finding that did not end the run has failed it, as under `--strict`
    unwatched: list[str] = field(default_factory=list)  # the frameworks that whynan could not attach to
    alerts: list[Alert] = field(default_factory=list)
    loss: float | None = None  # the median of the last few steps, under `whynan fix --test`
    hazards: list[Hazard] = field(default_factory=list)  # the nearest first
    coverage: Coverage | None = None  # only from `whynan check`
    kept: str | None = None  # the run's folder in `.whynan`
    attempt: int = 0  # the latest, where a launcher has started the job again
    placed: bool | None = None  # under `whynan rerun`: the failing step was put in place whole, and came out finite

    @property
    def ends_in_failure(self) -> bool:
        return self.stopped or self.failed or bool(self.hazards)


class NonFiniteError(FloatingPointError):
    """Raised inside `whynan.watch()` when a finding stops the run."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        location = self.finding.location
        where = f" at {location.file}:{location.line}" if location else ""
        return f"[{self.finding.cause}] {self.finding.title}{where}"
