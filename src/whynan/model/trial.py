"""Running the failing step with changed code. Fixes describe the changes, and each framework's `trial.py` runs them."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.model.trace import Op, Tensor, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_SAMPLE = 4096
_MAX_WEIGHTS = 2**26  # for updates, which need two more copies of them


class TrialError(Exception):
    """The change cannot be tried. That says nothing about whether it would help."""


@dataclass
class Formula:
    """An expression of the patch, and the values that it reads."""

    function: Callable[..., Any]
    operands: list[Value]


@dataclass
class Changes:
    arguments: dict[Op, dict[Value, Formula]] = field(default_factory=dict)  # what an op reads in a value's place
    results: dict[Value, Formula] = field(default_factory=dict)  # what every op reads in a value's place
    numbers: dict[Op, tuple[float, float]] = field(default_factory=dict)  # a scalar operand, and its new value
    keywords: dict[Op, dict[str, Any]] = field(default_factory=dict)
    without_autocast: set[Op] = field(default_factory=set)
    skipped: set[Op] = field(default_factory=set)
    files: dict[str, str] = field(default_factory=dict)  # the patched source, for Python that is run as a whole
    shifts: dict[int, Array] | None = None  # added to each weight, by its number; the gradients are then kept

    def formulas(self) -> list[Formula]:
        return [*self.results.values(), *(formula for own in self.arguments.values() for formula in own.values())]


@dataclass
class Summary:
    """What is kept of a result, which may be as large as the model."""

    finite: bool
    norm: float
    peak: float  # of the finite elements
    sample: Array

    @classmethod
    def of(cls, array: Any, may_be_infinite: bool = False) -> Summary:
        flat = np.asarray(array).reshape(-1)
        flat = (np.abs(flat) if flat.dtype.kind == "c" else flat).astype(np.float64)
        finite = not np.isnan(flat).any() if may_be_infinite else bool(np.isfinite(flat).all())
        peak = float(np.abs(flat).max(initial=0, where=np.isfinite(flat)))
        return cls(finite, float(np.linalg.norm(flat)), peak, flat[:: flat.size // _SAMPLE + 1].copy())


@dataclass
class Outcome:
    losses: list[Summary] = field(default_factory=list)
    gradients: list[Summary] = field(default_factory=list)
    results: list[Summary] = field(default_factory=list)  # outputs, new weights, and whatever else must be finite
    kept: dict[Value, Array] = field(default_factory=dict)
    slopes: dict[int, Array] | None = None  # each weight's whole gradient, by its number

    @property
    def finite(self) -> bool:
        return all(summary.finite for summary in (*self.losses, *self.gradients, *self.results))

    @property
    def has_finite_loss(self) -> bool:
        return bool(self.losses) and all(loss.finite for loss in self.losses)

    @property
    def is_flat(self) -> bool:
        """Whether there are gradients, and all of them are 0."""
        return bool(self.gradients) and not any(gradient.norm for gradient in self.gradients)

    @property
    def loss(self) -> float:
        return float(np.mean([loss.sample.mean() for loss in self.losses]))

    def add(self, kind: str, array: Any) -> None:
        summaries = {"loss": self.losses, "gradient": self.gradients}.get(kind, self.results)
        summaries.append(Summary.of(array, may_be_infinite=kind == "output"))

    def add_gradient(self, weight: int, array: Array) -> None:
        self.add("gradient", array)
        if self.slopes is not None:
            self.slopes[weight] = array
            self.slopes = self.slopes if sum(slope.size for slope in self.slopes.values()) <= _MAX_WEIGHTS else None

    @classmethod
    def of(cls, changes: Changes) -> Outcome:
        return cls(slopes=None if changes.shifts is None else {})


def outcome_of(trace: Trace, replace: Callable[[Value, Tensor], Array | None] = lambda *_: None) -> Outcome:
    """Run a recorded step with some of its values replaced, and gather the values that were its symptoms."""
    outcome, kinds = Outcome(), {symptom.value: symptom.kind for symptom in trace.symptoms}

    def visit(value: Value, tensor: Tensor) -> Array | None:
        replacement = replace(value, tensor)
        if value in kinds:
            outcome.add(kinds[value], tensor.numpy() if replacement is None else replacement)
        return replacement

    trace.run(visit)
    return outcome


class Trial(ABC):
    """A step that can be run with changes, without any effect on the user's program."""

    backend: str  # whose tensors the formulas are given
    calls: list[Op]  # the step as the user's code made it, in order, without the backward pass
    whole_calls: Collection[Op] = ()  # those that run the user's Python again, and so heed `Changes.files`

    @abstractmethod
    def run(self, changes: Changes, keep: Collection[Value] = ()) -> Outcome:
        """Any exception means that the step cannot be run in this way."""


def trial_for(trace: Trace, in_update: bool = False) -> Trial | None:
    """A way to run the step with changed code, from the `trial` module beside the trace's class, if it has one."""
    package = type(trace).__module__.rpartition(".")[0]
    if not package.startswith("whynan.frameworks.") or not importlib.util.find_spec(f"{package}.trial"):
        return None
    return importlib.import_module(f"{package}.trial").prepare(trace, in_update)
