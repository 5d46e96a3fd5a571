"""Run a flattened step again, one primitive at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.analysis.graph_trace import GraphTrace
from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.dataflow import primitives
from whynan.frameworks.jax.dataflow.graph import Node
from whynan.model.diagnosis import Diagnosis
from whynan.model.trace import Op, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array


@dataclass(eq=False, kw_only=True)
class JaxTrace(GraphTrace):
    """A step whose ops are all `Node`s."""

    own_samples: int | None = None  # how many this process holds. The rest of the batch repeats them

    unobserved = staticmethod(compat.aside)
    is_finite = staticmethod(arrays.is_finite)
    widen = staticmethod(primitives.widen)

    def compute(self, op: Op, given: dict[Value, Any], precise: bool) -> list[Any]:
        assert isinstance(op, Node)
        return op.run(op.arguments_from(given), precise)

    def numpy(self, tensor: Any) -> Array:
        return np.array(arrays.to_numpy(tensor))

    def like(self, tensor: Any, array: Array) -> Any:
        return tensor if arrays.is_key(tensor) else super().like(tensor, array)


def drop_repeated_samples(diagnosis: Diagnosis) -> None:
    """Leave out of a finding the samples that only stand in for other processes' own."""
    finding = diagnosis.finding
    if own := getattr(diagnosis.trace, "own_samples", None):
        finding.samples = [sample for sample in finding.samples if sample < own]
        finding.records = [record for record in finding.records if (record.sample or 0) < own]


@contextlib.contextmanager
def changed(trace: Trace, values: dict[Value, Array]) -> Iterator[Trace]:
    """Give the same step with other contents in its batch or weights, for `whynan check`."""
    assert isinstance(trace, JaxTrace)
    given = {value: np.asarray(array).astype(value.dtype) for value, array in values.items()}
    ops = [op for op in trace.ops if given.keys().isdisjoint(op.outputs)]
    yield replace(trace, ops=ops, sources=trace.sources | given)
