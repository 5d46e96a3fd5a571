"""The expression in which a value was born, as a `Trace`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whynan.analysis.graph import ancestors
from whynan.analysis.graph_trace import GraphTrace
from whynan.frameworks.numpy.compat import silence
from whynan.frameworks.numpy.record.reading import Given, Graph
from whynan.model.framework import NUMPY
from whynan.model.trace import Op, ReplayError, Symptom, Value


@dataclass(eq=False, kw_only=True)
class NumpyTrace(GraphTrace):
    functions: dict[Op, Callable[[Given], Any]] = field(repr=False)
    can_try_patches: bool

    unobserved = staticmethod(silence)

    def compute(self, op: Op, given: Given, precise: bool) -> list[Any]:
        if precise:
            given = {value: self.widen(array) for value, array in given.items()}
            if op.name == "cast":
                return [given[op.operands[0]]]
        try:
            return [self.functions[op](given)]
        except (ValueError, IndexError, TypeError) as error:
            raise ReplayError(f"{op.name} failed when it was run again: {error}") from error

    def widen(self, tensor: Any) -> Any:
        return tensor.astype(np.float64) if tensor.dtype.kind == "f" else tensor


def trace_of(graph: Graph, end: Value, step: int | None, *, can_try_patches: bool) -> NumpyTrace:
    """The ops of `graph` that lead to `end`."""
    needed = set(ancestors([end]))
    return NumpyTrace(
        framework=NUMPY.name,
        step=step or 0,
        ops=[op for op in graph.functions if op.outputs[0] in needed],
        # An infinity does not count in an output.
        symptoms=[Symptom("output" if np.isnan(graph.arrays[end]).any() else "weight", end, subject="the result")],
        sources={value: array for value, array in graph.arrays.items() if value in needed and not value.producer},
        functions=graph.functions,
        can_try_patches=can_try_patches,
    )
