"""Run a step that is a flat graph of pure ops, and walk such a graph. JAX, TensorFlow and NumPy all record one."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from whynan.model.trace import Op, ReplayError, Trace, Value, Visitor

if TYPE_CHECKING:
    from whynan.model.trace import Array

Item = TypeVar("Item", bound=Hashable)


def reachable(starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """Yield the starts and everything that `neighbours` leads to from them, once each and nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        yield item
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)


@dataclass(eq=False, kw_only=True)
class GraphTrace(Trace):
    """A step whose ops can each be run alone.

    A framework says how to `compute` one op and how to `widen` a tensor. The other methods for tensors are written
    for NumPy arrays, so override those that do not fit.
    """

    sources: dict[Value, Any] = field(repr=False)  # the tensor of each value that none of `ops` makes

    @abstractmethod
    def compute(self, op: Op, given: dict[Value, Any], precise: bool) -> list[Any]:
        """Return a tensor for each of the op's outputs, from the tensors of `reads(op)`, or raise `ReplayError`.

        With `precise`, work in float64 where the op can. In a run, the given tensors are then wide already.
        """

    @abstractmethod
    def widen(self, tensor: Any, /) -> Any:
        """Return a tensor of floats in float64, and any other tensor as it is."""

    def reads(self, op: Op) -> list[Value]:
        """Return every value that `compute` needs, which may be more than the op's operands."""
        return op.operands

    def unobserved(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which ops run apart from the program's modes, and from whynan's own hooks."""
        return contextlib.nullcontext()

    def is_finite(self, tensor: Any, /) -> bool:
        return bool(np.isfinite(tensor).all())

    def numpy(self, tensor: Any) -> Array:
        """Return a dense copy that the caller may keep."""
        return np.array(tensor)

    def like(self, tensor: Any, array: Array) -> Any:
        """Return `array` in a form that can take the place of `tensor`."""
        return np.asarray(array).astype(tensor.dtype)

    def run(self, visit: Visitor, *, precise: bool = False) -> None:
        """Run the ops in order. A tensor is freed after its last reader, so a replay needs no more than the step."""
        last_reader = {value: op for op in self.ops for value in self.reads(op)}
        live: dict[Value, Any] = {}

        def show(value: Value, tensor: Any) -> None:
            if precise:
                tensor = self.widen(tensor)
            replacement = visit(value, _Contents(self, tensor))
            if replacement is not None:
                tensor = self.like(tensor, replacement)
            if value in last_reader:
                live[value] = tensor

        with self.unobserved():
            for value, tensor in self.sources.items():
                show(value, tensor)
            for op in self.ops:
                given = {value: live[value] for value in self.reads(op)}
                for value, tensor in zip(op.outputs, self.compute(op, given, precise), strict=True):
                    show(value, tensor)
                for value in given:
                    if last_reader[value] is op:
                        del live[value]

    def reference(self, op: Op, operands: list[Array]) -> list[Array] | None:
        """Compute one op in float64. Here `compute` is given NumPy arrays, and only those of the op's operands."""
        given = dict(zip(op.operands, operands, strict=True))
        try:
            with self.unobserved():
                return [self.numpy(tensor) for tensor in self.compute(op, given, True)]
        except ReplayError:
            return None


@dataclass
class _Contents:
    """A framework's tensor as a visitor sees it."""

    trace: GraphTrace
    tensor: Any

    def is_finite(self) -> bool:
        return self.trace.is_finite(self.tensor)

    def numpy(self) -> Array:
        return self.trace.numpy(self.tensor)
