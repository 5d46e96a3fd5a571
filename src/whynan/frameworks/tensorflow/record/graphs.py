"""Reading a graph without running it, and the notes that whynan keeps on one."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Graph, Operation, Tensor
from whynan.frameworks.tensorflow.record import sites
from whynan.model.trace import SymptomKind

VARIABLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile", "ScanDataset", "TakeWhileDataset", "ReduceDataset"})
PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
# Ops that raise on a non-finite input.
CHECKS = frozenset({"CheckNumerics", "CheckNumericsV2", "HistogramSummary", "WriteHistogramSummary"})
TESTS = frozenset({"IsFinite", "IsNan", "IsInf"})
# Ops that put values into part of a variable, as into a replay buffer, and compute nothing from it.
STORES = frozenset({"ResourceScatterUpdate", "ResourceScatterNdUpdate", "ResourceStridedSliceAssign"})

_NESTING = CALLS | BRANCHES | LOOPS
_PASS_VARIABLE = frozenset({"Identity", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter"})
_ON_VARIABLES = ("ReadVariable", "Assign", "VariableShape", "ResourceGather", "ResourceScatter", "ResourceApply")
_ONLY_LOOK = _PASS_VARIABLE | {"IsVariableInitialized", "VarIsInitializedOp", "VariableShape"}
SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})


@dataclass
class GraphNotes:
    """What was seen while the graph was built. Tensors are kept by name."""

    sites: dict[str, sites.OpSite] = field(default_factory=dict)
    seen_built: bool = False
    losses: dict[str, list[str]] = field(default_factory=dict)  # each with the ops that give its gradients
    trained: set[object] = field(default_factory=set)  # the identity of an eager handle, or the name of a graph's
    gradients: dict[str, str] = field(default_factory=dict)  # to the variable's name
    results: dict[str, SymptomKind] = field(default_factory=dict)  # of Keras's models and losses
    maps: list[Any] = field(default_factory=list)  # the results of `Dataset.map`, which the program may drop
    plans: dict[bytes, Any] = field(default_factory=dict)  # for each function that was made from the graph


def notes(graph: Graph) -> GraphNotes:
    """They live on the graph, so they last as long as it does and serve every `watch` block."""
    if not hasattr(graph, "_whynan_notes"):
        graph._whynan_notes = GraphNotes()
    return graph._whynan_notes


def site(op: Operation) -> sites.OpSite:
    known = notes(op.graph).sites
    if op.name not in known:
        known[op.name] = sites.recover(op)
    return known[op.name]


def needed(roots: Iterable[Operation], fed: Container[str] = ()) -> list[Operation]:
    """The ops that `roots` need, each after its inputs. Otherwise the older goes first, so reads precede updates."""

    def parents(op: Operation) -> list[Operation]:
        return [tensor.op for tensor in op.inputs if tensor.name not in fed] + list(op.control_inputs)

    return _postorder(sorted(_postorder(roots, parents), key=compat.creation_order), parents)


def _postorder(roots: Iterable[Operation], parents: Callable[[Operation], list[Operation]]) -> list[Operation]:
    order: list[Operation] = []
    seen: set[str] = set()
    stack = [(None, iter(roots))]
    while stack:
        op = next(stack[-1][1], None)
        if op is None:
            order.append(stack.pop()[0])
        elif op.name not in seen:
            seen.add(op.name)
            stack.append((op, iter(parents(op))))
    return order[:-1]


def called(op: Operation, attribute: str) -> Graph | None:
    """The graph of the function that one of the op's attributes names."""
    return compat.called_graph(op, op.get_attr(attribute).name)


def bodies(op: Operation) -> list[Graph]:
    """The functions, branches and loop bodies that `op` runs."""
    if op.type not in _NESTING:
        return []
    attrs = op.node_def.attr.values()
    names = {function.name for attr in attrs for function in (attr.func, *attr.list.func)} - {""}
    return [graph for name in sorted(names) if (graph := compat.called_graph(op, name)) is not None]


def with_nested(ops: Iterable[Operation]) -> Iterator[Operation]:
    """The ops, the last one first, each followed by those of the bodies that it runs."""
    pending = list(ops)
    seen: set[Graph] = set()
    while pending:
        op = pending.pop()
        yield op
        for graph in bodies(op):
            if graph not in seen:
                seen.add(graph)
                pending += graph.get_operations()


def variable_behind(tensor: Tensor) -> Tensor:
    while tensor.op.type in _PASS_VARIABLE:
        tensor = tensor.op.inputs[0]
    return tensor


def writes(op: Operation) -> list[Tensor]:
    """The handles or references that `op` may change."""
    return [] if op.type in _ONLY_LOOK else [variable_behind(tensor) for tensor in compat.written_inputs(op)]


def is_draw(op_type: str) -> bool:
    return any(word in op_type for word in ("Random", "TruncatedNormal", "Multinomial", "CandidateSampler"))


def unrepeatable(ops: Iterable[Operation]) -> list[Tensor]:
    """What a second run would not give again: random draws, batches from iterators, the results of Python code."""
    found = []
    for op in ops:
        definition = compat.op_def(op.type)
        stateful = op.type in PYTHON or (definition is not None and definition.is_stateful)
        if not stateful or op.type in _NESTING | CHECKS | VARIABLES or compat.in_v1_control_flow(op):
            continue
        if "Variable" not in op.type and not op.type.startswith(("Resource", "TensorArray", "Stack")):
            found += [tensor for tensor in op.outputs if is_plain(tensor) and tensor.consumers()]
    return found


def only_computes(op: Operation) -> bool:
    """Whether running it again, on other variables, gives the same and changes nothing else."""
    definition = compat.op_def(op.type)
    if op.type in _NESTING:
        return "Dataset" not in op.type and bool(bodies(op))
    is_harmless = op.type.startswith(_ON_VARIABLES) or op.type in ("Assert", "CheckNumerics")
    return definition is not None and op.type not in PYTHON and (is_harmless or not definition.is_stateful)


def has_effect(op: Operation) -> bool:
    definition = compat.op_def(op.type)
    if op.type in VARIABLES | CALLS | BRANCHES | {"While", "ReadVariableOp", "ResourceGather"}:
        return False
    return definition is None or definition.is_stateful or bool(writes(op))


def is_plain(tensor: Tensor) -> bool:
    return tensor.dtype.name not in ("resource", "variant") and not compat.is_reference(tensor)


def differentiable_from(ops: Iterable[Operation], weights: Container[str]) -> set[str]:
    """The names of the ops whose results vary smoothly with `weights`. Counts and accuracies do not."""
    reached: set[str] = set()
    for op in ops:
        carried = (t for t in op.inputs if t.dtype.is_floating or not is_plain(t))
        if op.name in weights or (op.type not in SHAPE_ONLY and any(t.op.name in reached for t in carried)):
            reached.add(op.name)
    return reached
