"""Walks over a trace's values, and the small questions that are asked along the way."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator

from whynan.analysis.graph_trace import reachable
from whynan.model.trace import Op, Role, Trace, Value
from whynan.ops.vocabulary import MOVES

_REACH = 12


def role_of(value: Value) -> Role | None:
    """What a value from outside the step is, such as a weight or data. None if an op made it."""
    return value.source.role if value.source else None


def plain_numbers(op: Op) -> list[float]:
    """The inputs of an op that are numbers and not tensors."""
    return [number for number in op.inputs if isinstance(number, float)]


def makers(values: Iterable[Value]) -> list[Op]:
    """The op that made each value, in the same order. Values from outside the step are left out."""
    return [value.producer for value in values if value.producer]


def unmoved(value: Value) -> Value | None:
    """What a value was before it was moved or cast. None if it was filled with a plain number."""
    while value.producer and value.producer.name in MOVES | {"cast"}:
        if not value.producer.operands:
            return None
        value = value.producer.operands[0]
    return value


def ancestors(starts: Iterable[Value], through: Callable[[Value], bool] = lambda value: True) -> Iterator[Value]:
    """The starts and what they were computed from, nearest first, passing only values that `through` accepts."""
    return reachable(starts, lambda value: filter(through, value.producer.operands) if value.producer else ())


def affordable(values: list[Value], elements: int) -> list[Value]:
    """The first of the values, up to that many elements in all."""
    sizes = itertools.accumulate(math.prod(value.shape) for value in values)
    return [value for value, size in zip(values, sizes, strict=True) if size <= elements]


class Readers:
    """The trace's edges in the forward direction."""

    def __init__(self, trace: Trace) -> None:
        self._readers: dict[Value, list[Op]] = defaultdict(list)
        for op in trace.ops:
            for operand in op.operands:
                self._readers[operand].append(op)

    def of(self, value: Value) -> list[Op]:
        return self._readers.get(value, [])

    def spread(self, start: Value, through: Callable[[Value], bool]) -> dict[Value, Value | None]:
        """Each value that `start` reaches, nearest first, with the one before it."""
        before: dict[Value, Value | None] = {start: None}
        queue = deque([start])
        while queue:
            value = queue.popleft()
            for output in (output for op in self.of(value) for output in op.outputs):
                if output not in before and through(output):
                    before[output] = value
                    queue.append(output)
        return before

    def path(self, start: Value, ends: Collection[Value], through: Callable[[Value], bool]) -> list[Value]:
        """A shortest path from `start` to any of `ends`, with both; empty if there is none."""
        before = self.spread(start, through)
        value = next((value for value in before if value in ends), None)
        path = []
        while value is not None:
            path.append(value)
            value = before[value]
        return path[::-1]


def nearest(value: Value | float, names: Collection[str], through: Collection[str] = ()) -> Op | None:
    """The closest op with one of `names` that made `value`, looking back only through moves, casts and `through`."""
    frontier = [value] if isinstance(value, Value) else []
    for value in itertools.islice(frontier, _REACH):
        op = value.producer
        if op and op.name in names:
            return op
        if op and op.name in {*MOVES, "cast", *through}:
            frontier += op.operands
    return None
