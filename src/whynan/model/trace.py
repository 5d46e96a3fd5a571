"""The failing step in a form that no framework owns. Adapters build it and the analysis reads it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from whynan.model.finding import Finding, Location, Phase

    Array = NDArray[Any]

Role = Literal["data", "weight", "buffer", "state", "constant", "output"]
SymptomKind = Literal["loss", "gradient", "weight", "output", "exception"]


@dataclass(eq=False)
class Source:
    """Where a value came from, when no op of this step made it.

    `weight` is trained, `buffer` is other model state, and `state` is the optimizer's. `constant` is a literal or
    was built from literals, so an infinity in it is deliberate. `output` came out of a call that the trace leaves out,
    such as a model's, so nothing is known of how it was made.
    """

    role: Role
    name: str | None = None
    location: Location | None = None  # the line that made or last set it, if that was seen
    set_at: Location | None = None  # the same, where it is worth a mention but the first use gets the blame
    origin: Finding | None = None  # the diagnosis of its non-finite values, made when they were born


@dataclass(eq=False)
class Value:
    """One tensor at one moment. Writing in place makes a new value."""

    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or ml_dtypes': "float32", "bfloat16", "bool"
    producer: Op | None = field(default=None, repr=False)
    source: Source | None = None  # set exactly when there is no producer


@dataclass(eq=False)
class Op:
    """One operation. An op inside a loop appears once for each iteration.

    `name` comes from `whynan.ops.table` where one fits, and is the framework's own otherwise. `inputs` are in
    mathematical order, such as numerator then divisor, and scalar operands are plain numbers. `attrs` may hold
    `axis` (softmax and reductions), `correction` (variances), `eps`, `iteration` (of the enclosing loop) and
    `optimizer` (the name of the library optimizer that the op is part of). The key `opaque` marks a call whose inside
    cannot be seen, such as a Triton kernel.
    """

    name: str
    inputs: list[Value | float] = field(repr=False)
    outputs: list[Value] = field(repr=False)
    phase: Phase
    location: Location | None = None  # the innermost line of the user's own code
    library: Location | None = None  # the library's line, where the user's line only calls into it
    module: str | None = None
    forward: Op | None = field(default=None, repr=False)  # the op that this one differentiates
    attrs: dict[str, Any] = field(default_factory=dict)
    step: int | None = None  # only where it differs from the trace's step

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self

    @property
    def operands(self) -> list[Value]:
        return [operand for operand in self.inputs if isinstance(operand, Value)]


@dataclass(eq=False)
class Symptom:
    """A value that must be finite. In an `output` only NaN counts, as masked logits hold -inf."""

    kind: SymptomKind
    value: Value
    name: str | None = None
    subject: str | None = None  # what a title calls it, where its kind's usual words do not fit


class Tensor(Protocol):
    """A value's contents during a run. They are only valid until the visitor returns."""

    def is_finite(self) -> bool:
        """Whether every element is finite. It is asked of every value, so it should be fast."""

    def numpy(self) -> Array:
        """A dense copy that the caller may keep, in the value's dtype or a wider one."""


Visitor = Callable[[Value, Tensor], "Array | None"]


class ReplayError(Exception):
    """The step cannot be run again, or not past some op. The message tells the user why."""


@dataclass(eq=False, kw_only=True)
class Trace(ABC):
    """A step that can be run again and again, without any effect on the user's program."""

    framework: str  # how advice is spelled: "torch", "libtorch", "tensorflow", "keras", "jax" or "numpy"
    step: int  # updates completed before this step
    ops: list[Op]  # in the order in which they run
    symptoms: list[Symptom]  # every candidate: the analysis finds out which are non-finite
    batch_size: int | None = None
    batch: list[Value] = field(default_factory=list)  # the inputs of the calls that the trace leaves out
    notes: list[str] = field(default_factory=list)  # caveats for the user, such as an inexact replay
    known_difference: str | None = None  # from the step as it ran, which would explain a fault that does not come back

    @abstractmethod
    def run(self, visit: Visitor, *, precise: bool = False) -> None:
        """Run the step, and call `visit` once on each value before any op reads it.

        An array that `visit` returns replaces the value for the rest of the run, cast to the value's dtype.
        `precise` computes in float64. Raises `ReplayError` when the run cannot go on; what was visited still counts.
        """

    def reference(self, op: Op, operands: list[Array]) -> list[Array] | None:
        """The outputs of `op` alone in float64 on the CPU, from `op.operands`; None if that cannot be had."""
        return None
