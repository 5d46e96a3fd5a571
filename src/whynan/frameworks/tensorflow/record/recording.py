"""What is kept of a step while it runs: its calls and what came into them, but no activations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from whynan.frameworks.tensorflow.compat import Graph, Operation
from whynan.frameworks.tensorflow.record.sites import OpSite
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.model.trace import SymptomKind

# An eager input: the identity of a tensor that an earlier record made, a `Variable`, or the tensor itself.
Input = Any


class EagerCall(NamedTuple):
    type: str
    attrs: tuple[Any, ...]  # names and values in turn
    inputs: list[Input]
    outputs: list[int]
    site: OpSite
    kept: Sequence[Any] | None = None


class FunctionCall(NamedTuple):
    graph: Graph
    inputs: list[Input]
    outputs: list[int]
    site: OpSite
    kept: Mapping[str, Any]  # `graphs.unrepeatable` tensors, by name
    symptoms: Mapping[str, SymptomKind]
    compiled: bool  # by XLA


class SessionRun(NamedTuple):
    graph: Graph
    ops: list[Operation]
    feeds: Mapping[str, Any]
    variables: Mapping[str, Variable]  # by the name of the handle or reference
    site: OpSite
    kept: Mapping[str, Any]
    symptoms: Mapping[str, SymptomKind]


class Marks(NamedTuple):
    """Eager tensors that must be finite, each with its name."""

    kind: SymptomKind
    tensors: list[tuple[Input, str | None]]


Record = EagerCall | FunctionCall | SessionRun | Marks


@dataclass
class Recording:
    records: list[Record]
    before: dict[Variable, Any]  # each written variable's value before the first record
    start: int = 0  # the records before this one only supply values: their own losses and gradients do not count
    also: Sequence[Variable] = ()  # those whose new values are the symptom, if it is not the weights'
    subject: str | None = None  # what a title calls these
    crashed: bool = False  # an op raised
    complete: bool = True

    def keep_variables(self) -> None:
        """Hold on to the values that the step only read, as the program may change them before a replay."""
        for record in self.records[self.start :]:
            inputs = record.variables.values() if isinstance(record, SessionRun) else getattr(record, "inputs", ())
            for item in inputs:
                if isinstance(item, Variable) and item not in self.before:
                    self.before[item] = item.peek()

    def graph_ops(self) -> list[Operation]:
        """The ops of every graph that ran."""
        graphs = dict.fromkeys(run.graph for run in self.records if isinstance(run, FunctionCall | SessionRun))
        return [op for graph in graphs for op in graph.get_operations()]

    @property
    def compiled(self) -> bool:
        return any(isinstance(record, FunctionCall) and record.compiled for record in self.records)
