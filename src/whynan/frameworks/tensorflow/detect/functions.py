"""A copy of a `tf.function`'s graph that also returns what whynan checks. Its own ops are left as they are."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Graph, Operation, Tensor
from whynan.frameworks.tensorflow.record import checks, graphs
from whynan.frameworks.tensorflow.record.checks import GraphChecks
from whynan.frameworks.tensorflow.record.variables import Variable

_FLOAT = tf.float32.as_datatype_enum


@dataclass
class FunctionPlan:
    """The copy returns the function's own results, the `written` variables, the `extra` tensors, and the norms.

    Where it `is_repeatable` it leaves out the variables, whose values are then seldom wanted.
    """

    checks: GraphChecks
    resources: list[int]  # the positions of the variables among the arguments
    written: list[int]
    stored: list[int]  # written, but not worth a copy
    outputs: int
    compiled: bool
    moves: bool  # it computes a variable from that variable, as opposed to setting it
    trained: list[int]  # the weights, which may be other ones in each call if they are passed as arguments
    is_repeatable: bool = False  # it is one whole training step, and touches nothing but its arguments
    copy: bytes | None = None
    extra: Sequence[str] = ()


def plan(function: Any, args: Sequence[Tensor], variables: dict[int, Variable]) -> FunctionPlan:
    """Decide what to check of each call, and register the copy if one is needed.

    `variables` are the arguments that are numeric variables, by position.
    """
    graph, definition = function.graph, function.cached_definition
    types = {node.name: node.op for node in definition.node_def}
    ops = [op for op in graph.get_operations() if types.get(op.name) == op.type]
    found, writers = checks.find(graph, ops), _writers(graph, ops, variables)
    stored = [i for i in writers if not found.learns and {op.type for op in writers[i]} <= graphs.STORES]
    written = sorted(writers.keys() - stored)
    made = FunctionPlan(
        found,
        list(variables),
        written,
        stored,
        len(definition.signature.output_arg),
        "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b,
        any(op.type != "AssignVariableOp" for index in written for op in graph.inputs[index].consumers()),
        [index for index in variables if compat.identity(args[index]) in found.trained],
    )
    if _can_be_copied(graph, ops):
        made.is_repeatable = bool(written) and _is_repeatable(found, ops, args, variables)
        _add_copy(made, function, variables, [op for index in written for op in writers[index]], ops)
    return made


def _is_repeatable(found: GraphChecks, ops: list[Operation], args: Sequence[Tensor], variables: Container[int]) -> bool:
    is_plain = all(index in variables or graphs.is_plain(arg) for index, arg in enumerate(args))
    is_one_step = found.differentiates and not found.trains_in_loop
    return is_one_step and is_plain and all(map(graphs.only_computes, graphs.with_nested(ops)))


def _writers(graph: Graph, ops: list[Operation], variables: Iterable[int]) -> dict[int, list[Operation]]:
    """The ops that write each variable, by its position among the arguments."""
    positions = {graph.inputs[index].name: index for index in variables}
    writers: dict[int, list[Operation]] = {}
    for op in ops:
        for tensor in graphs.writes(op):
            if tensor.name in positions:
                writers.setdefault(positions[tensor.name], []).append(op)
    return writers


def _can_be_copied(graph: Graph, ops: list[Operation]) -> bool:
    """A seeded op that has run before counts its draws in its kernel, and the copy's kernel would start again."""
    restarts = not graphs.notes(graph).seen_built and any(map(_is_seeded, graphs.with_nested(ops)))
    return not restarts and all(map(graphs.is_plain, graph.outputs))


def _add_copy(
    made: FunctionPlan, function: Any, variables: dict[int, Variable], writers: list[Operation], ops: list[Operation]
) -> None:
    """Register the copy for as long as the plan lives, unless it would return nothing more than the function."""
    found, running = made.checks, set(ops)
    wanted = list(map(function.graph.get_tensor_by_name, filter(None, [*found.symptoms, found.step_counter])))
    if not made.compiled:  # another output could change how XLA fuses the ops around a draw, and so the last bits
        wanted += found.unrepeatable
    extra = [tensor for tensor in wanted if tensor.op in running and _reference(tensor)]
    if writers or extra:
        copy = _FunctionCopy(function.cached_definition)
        dtypes = {index: variables[index].dtype.as_datatype_enum for index in made.written}
        copy.add_variables(dtypes, writers, returns_them=not made.is_repeatable)
        for tensor in extra:
            copy.add_output(_reference(tensor), tensor.dtype.as_datatype_enum)
        copy.add_norms()
        weakref.finalize(made, compat.add_function(copy.definition)).atexit = False
        made.copy, made.extra = copy.definition.signature.name.encode(), [tensor.name for tensor in extra]


def _is_seeded(op: Operation) -> bool:
    return graphs.is_draw(op.type) and "seed2" in op.node_def.attr and any(map(op.get_attr, ("seed", "seed2")))


def _reference(tensor: Tensor) -> str:
    """How a FunctionDef names the tensor; empty if that is not known."""
    op, definition = tensor.op, compat.op_def(tensor.op.type)
    if definition is None:
        return ""
    if len(definition.output_arg) == 1:
        return f"{op.name}:{definition.output_arg[0].name}:{tensor.value_index}"
    if any(argument.number_attr or argument.type_list_attr for argument in definition.output_arg):
        return ""
    return f"{op.name}:{definition.output_arg[tensor.value_index].name}:0"


class _FunctionCopy:
    def __init__(self, original: Any) -> None:
        self.definition = type(original)()
        self.definition.CopyFrom(original)
        self.definition.signature.name += "_whynan"
        self._squares: list[str] = []

    def add_variables(self, dtypes: dict[int, int], writers: list[Operation], returns_them: bool) -> None:
        # Not only the writers: a dataset op takes the variable, and the op that consumes the dataset writes it.
        effects = sorted({*self.definition.control_ret.values(), *(op.name for op in writers)})
        self.definition.node_def.add(name="whynan/done", op="NoOp", input=[f"^{name}" for name in effects])
        for index, dtype in dtypes.items():
            handle = self.definition.signature.input_arg[index].name
            value = self._node("ReadVariableOp", [handle, "^whynan/done"], dtype=dtype)
            if returns_them:
                self.add_output(value, dtype)
            if tf.as_dtype(dtype).is_floating:
                if dtype != _FLOAT:
                    value = self._node("Cast", [value], SrcT=dtype, DstT=_FLOAT)
                self._squares.append(self._node("L2Loss", [value], T=_FLOAT))  # half the sum of squares

    def add_norms(self) -> None:
        if self._squares:
            self.add_output(self._node("Pack", self._squares, T=_FLOAT), _FLOAT)
            self.definition.node_def[-1].attr["N"].i = len(self._squares)

    def add_output(self, reference: str, dtype: int) -> None:
        name = f"whynan_output_{len(self.definition.signature.output_arg)}"
        self.definition.signature.output_arg.add(name=name, type=dtype)
        self.definition.ret[name] = reference

    def _node(self, op_type: str, inputs: list[str], **types: int) -> str:
        node = self.definition.node_def.add(name=f"whynan/{len(self.definition.node_def)}", op=op_type, input=inputs)
        for name, dtype in types.items():
            node.attr[name].type = dtype
        return f"{node.name}:{compat.op_def(op_type).output_arg[0].name}:0"
