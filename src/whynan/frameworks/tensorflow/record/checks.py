"""What to look at when a set of graph ops runs. It is worked out once for each function or set of fetches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Graph, Operation, Tensor
from whynan.frameworks.tensorflow.record import graphs
from whynan.model.trace import SymptomKind

_BODIES = {"While": "body", "If": "then_branch", **dict.fromkeys((*graphs.CALLS, "ScanDataset", "ReduceDataset"), "f")}


@dataclass
class GraphChecks:
    symptoms: dict[str, SymptomKind]  # the tensors to bring back from each run, by name
    unrepeatable: list[Tensor]
    differentiates: bool
    optimizes: bool
    optimizers: list[Callable[[], Any]]  # weak references to the Keras ones
    trained: set[object]  # the keys of the variables that are differentiated
    may_raise: bool  # on a non-finite value
    tests_values: bool  # it has an op such as `is_finite`, on which it may hold its update back
    tests_gradients: bool  # it has one after its backward pass
    trains_in_loop: bool  # one run makes many updates
    step_counter: str | None  # the tensor that says how many
    # The position and name of each result that is checked where there is no known loss or model output.
    smooth: dict[int, str] = field(default_factory=dict)

    @property
    def learns(self) -> bool:
        return self.differentiates or self.optimizes

    @property
    def optimizer(self) -> Any:
        return self.optimizers[0]() if self.optimizers else None


def find(graph: Graph, ops: Sequence[Operation]) -> GraphChecks:
    """Work out what these ops of the graph do, with all the functions, branches and loops that they run."""
    everything = list(graphs.with_nested(ops))
    types, sites = {op.type for op in everything}, list(map(graphs.site, everything))
    differentiates = any(site.backward for site in sites)
    optimizers = {id(site.owner.live()): site.owner.live for site in sites if site.owner and site.by_optimizer}
    after_backward = itertools.takewhile(lambda op: not graphs.site(op).backward, everything)
    loops = list(filter(_trains, everything))
    counters = (op.outputs[0].name for op in loops if op.type == "While" and op.graph is graph)
    return GraphChecks(
        _symptoms(graph, ops, differentiates, bool(loops)),
        graphs.unrepeatable(ops),
        differentiates,
        bool(optimizers) or any("Apply" in op_type for op_type in types),
        list(optimizers.values()),
        set().union(*(graphs.notes(inner).trained for inner in {op.graph for op in everything})),
        not types.isdisjoint({*graphs.CHECKS, "Assert"}),
        not types.isdisjoint(graphs.TESTS),
        not graphs.TESTS.isdisjoint(op.type for op in after_backward),
        bool(loops),
        next(counters, None),
    )


def _symptoms(graph: Graph, ops: Sequence[Operation], differentiates: bool, loops: bool) -> dict[str, SymptomKind]:
    """The losses of a graph that trains, or else every loss and model output that it computes."""
    notes, running = graphs.notes(graph), {op.name for op in ops}
    if differentiates:
        symptoms: dict[str, SymptomKind] = dict.fromkeys(_losses(graph, ops, running), "loss")
    else:
        symptoms = notes.results | dict.fromkeys(notes.losses, "loss")
        symptoms = {name: kind for name, kind in symptoms.items() if name.partition(":")[0] in running}
    if loops:
        symptoms |= dict.fromkeys((t.name for t in getattr(graph, "outputs", ()) if _carries_loss(t)), "loss")
    return {name: kind for name, kind in symptoms.items() if _can_be_fetched(graph.get_tensor_by_name(name))}


def _trains(loop: Operation) -> bool:
    """Whether the op is a loop that computes gradients and writes variables."""
    if loop.type not in graphs.LOOPS:
        return False
    inner = {op.graph for op in graphs.with_nested([loop])} - {loop.graph}
    return bool(graphs.writes(loop)) and any(graphs.notes(graph).losses for graph in inner)


def _carries_loss(result: Tensor) -> bool:
    """A loss inside a loop cannot be fetched, but the function may return the last one, or their sum or mean."""
    pending, seen = [result], set()
    while pending:
        tensor = pending.pop()
        op = tensor.op
        if tensor.name in graphs.notes(op.graph).losses:
            return True
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if op.type in ("Add", "AddV2"):
            pending += op.inputs
        elif op.type in ("Identity", "Cast", "RealDiv"):
            pending.append(op.inputs[0])
        elif inner := _computed_by(op):
            pending += inner.outputs[tensor.value_index : tensor.value_index + 1]
    return False


def _computed_by(op: Operation) -> Graph | None:
    """The function whose results `op` hands on. AutoGraph puts a loop over a dataset in a scan that it then reduces."""
    while op.type in ("ReduceDataset", "TakeWhileDataset") and op.inputs[0].op.type in graphs.LOOPS:
        op = op.inputs[0].op
    return graphs.called(op, _BODIES[op.type]) if op.type in _BODIES else None


def _losses(graph: Graph, ops: Sequence[Operation], running: Container[str]) -> list[str]:
    """A gradient seldom needs its loss's value, so the loss may be outside the ops that run."""
    notes = graphs.notes(graph)
    if notes.losses:
        return [name for name, gradients in notes.losses.items() if any(op in running for op in gradients)]
    by_age = sorted(ops, key=compat.creation_order)
    first = next((site.forward for site in map(graphs.site, by_age) if site.forward is not None), None)
    return [first.outputs[0].name] if first is not None and first.graph is graph else []


def likely_loss(graph: Graph) -> list[str]:
    """Of a function whose tracing was not seen: the last number computed from variables before the gradients."""
    ops = graph.get_operations()
    forward = list(itertools.takewhile(lambda op: not graphs.site(op).backward, ops))
    smooth = graphs.differentiable_from(forward, {t.op.name for t in graph.inputs if not graphs.is_plain(t)})
    reduced = (op for op in forward if op.name in smooth and op.type in ("Mean", "Sum", "AddV2", "AddN", "RealDiv"))
    numbers = [op.outputs[0] for op in reduced if op.outputs[0].shape.rank == 0 and op.outputs[0].dtype.is_floating]
    return [tensor.name for tensor in numbers[-1:] if len(forward) < len(ops)]


def _can_be_fetched(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating and not compat.in_v1_control_flow(tensor.op)
