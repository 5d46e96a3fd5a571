"""What a step's inputs and results are, read off its dataflow: JAX has no objects that say so."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from whynan.analysis.graph_trace import reachable
from whynan.frameworks.jax import compat
from whynan.frameworks.jax.compat import Program
from whynan.frameworks.jax.dataflow.graph import Node, Outline, loop_body
from whynan.frameworks.jax.dataflow.passes import PASSIVE, Passes, is_float, upstream
from whynan.frameworks.jax.tape import Ref, Tape, result_refs
from whynan.model.state import OtherState
from whynan.model.trace import Role, Value

# A `figure` is computed from the loss, or is a part of it. `moving` is integer state that the forward pass reads,
# such as a random key.
Kind = Literal["loss", "figure", "gradient", "weight", "buffer", "state", "moving", "other"]

_ROLES: dict[Kind, Role] = {"weight": "weight", "buffer": "buffer", "state": "state", "moving": "state"}
_SEARCHED_VALUES = 200
_PASSES_ON = {"add": 2, "sub": 2, "mul": 2, "div": 1, "neg": 1}  # to how many of its operands that applies


@dataclass(eq=False)
class Plan:
    """The roles of a computation's results and sources, which are given by their positions."""

    kinds: list[Kind]  # one for each result
    replaces: dict[int, int] = field(default_factory=dict)  # result -> the source that it is the new value of
    roles: dict[int, Role] = field(default_factory=dict)  # of each source that is not data
    checked: list[int] = field(default_factory=list)  # the results that are read after each step
    implied: list[int] = field(default_factory=list)  # those that are finite if the new weights are, as a momentum is
    weights: list[int] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)  # of the weights
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the weights
    lasting: dict[int, OtherState] = field(default_factory=dict)  # the other results that training builds on
    gradients: list[int] = field(default_factory=list)
    loss: int | None = None  # the result that stands for the loss in the history
    updates: int = 0
    is_loop: bool = False  # its updates are made in a compiled loop
    is_guarded: bool = False  # it tests its own loss or gradients
    may_reject: bool = False  # it compares its loss, so it may throw a finite step away too
    may_overflow: bool = False  # a loss scale may be at work, so that gradients are allowed to overflow

    @functools.cached_property
    def layers(self) -> list[str]:
        return [name or f"weight of shape {list(shape)}" for name, shape in zip(self.names, self.shapes, strict=True)]

    def name_of(self, shape: tuple[int, ...]) -> str | None:
        """The name of the only weight of this shape."""
        return self.names[self.shapes.index(shape)] if self.shapes.count(shape) == 1 else None


def plan_tape(tape: Tape, refs: Sequence[Ref]) -> Plan:
    """Work out the plan of a tape that takes a gradient, and whose results are `refs`. It needs no values."""
    graph = Outline(tape)
    results = graph.flatten(refs)
    passes = Passes(graph, results)
    plan = Plan(["other"] * len(refs), may_reject=passes.compares_loss, may_overflow=passes.has_half_precision)
    plan.is_guarded = plan.may_reject or passes.tests_finiteness
    _name_losses(plan, passes, results)
    _name_state(plan, passes, results)
    _name_gradients(plan, passes, results)
    if plan.weights:
        in_loops = sum(_updates_in_loops(call.program.jaxpr) for call in tape.calls)
        plan.updates, plan.is_loop = max(1, in_loops), in_loops > 0
        _find_lasting(plan, passes, results)
    else:
        _find_differentiated(plan, passes)
        consumed = any(graph.readers[value] for value in passes.gradients)
        plan.updates = int(not consumed or all(call.is_users for call in tape.calls))  # the host updates, if anyone
    unread = ("state", "moving") if plan.weights else ("moving",)
    floats = (index for index, value in enumerate(results) if value and is_float(value))
    shown = set(reachable([results[index] for index in plan.weights], _passed_on))
    plan.implied = [index for index in plan.lasting if results[index] in shown]
    plan.checked = [i for i in floats if (plan.kinds[i] not in unread or i in plan.lasting) and i not in plan.implied]
    return plan


def _passed_on(value: Any) -> list[Value]:
    """The operands of which each element that is not finite makes one of `value` so. A divisor is not among them."""
    node = value.producer
    passing = node.inputs[: _PASSES_ON.get(node.name, 0)] if node else ()
    return [operand for operand in passing if isinstance(operand, Value) and operand.shape == value.shape]


def _name_gradients(plan: Plan, passes: Passes, results: list[Value | None]) -> None:
    """Mark the results that are gradients. Where no weight is updated, so is anything computed from one."""
    gradients = set(passes.graph.downstream(passes.gradients, lambda node: node.name in PASSIVE))
    for index, value in enumerate(results):
        is_derived = value in passes.derived and is_float(value)
        if plan.kinds[index] == "other" and (value in gradients or (is_derived and not plan.weights)):
            plan.kinds[index] = "gradient"
            plan.gradients.append(index)
        elif plan.kinds[index] == "state" and not plan.weights and not is_derived:
            plan.kinds[index] = "other"  # it only happens to be on the same tape


def _name_losses(plan: Plan, passes: Passes, results: list[Value | None]) -> None:
    """Mark the results that are a loss or a figure, and choose the one that the history keeps."""
    graph = passes.graph
    losses = list(graph.downstream(passes.losses, lambda node: node.name in PASSIVE and len(node.inputs) == 1))
    figures = list(graph.downstream(passes.losses, lambda node: node.place.outer_pass != "transpose"))
    figures += upstream(passes.losses, lambda node: all(not value.shape for value in node.operands))
    ranks = {value: rank for rank, value in reversed(list(enumerate([*losses, *figures])))}
    found = [i for i, v in enumerate(results) if v in ranks and v.producer and is_float(v) and v not in passes.derived]
    for index in found:
        plan.kinds[index] = "loss" if results[index] in losses else "figure"
    # Of a running total and the mean that is made from it, the mean is the loss.
    final = [index for index in found if not graph.readers[results[index]]]  # type: ignore[index]
    exact = [index for index in found if plan.kinds[index] == "loss"]
    plan.loss = min(exact or final or found, key=lambda index: ranks[results[index]], default=None)  # type: ignore[index]


def _name_state(plan: Plan, passes: Passes, results: list[Value | None]) -> None:
    """Pair each result that is state with the source that it replaces, and give both their roles."""
    for _, _, index, position, value, old in sorted(_possible_pairs(plan, passes, results), key=lambda pair: pair[:4]):
        if index in plan.replaces or position in plan.roles:
            continue
        kind: Kind = "state"
        if old in passes.feeding:
            kind = "moving" if not is_float(old) else "weight" if value in passes.derived else "buffer"
        plan.replaces[index], plan.roles[position] = position, _ROLES[kind]
        if plan.kinds[index] == "other":
            plan.kinds[index] = kind
    for index, kind in enumerate(plan.kinds):
        if kind == "weight":
            old = passes.graph.sources[plan.replaces[index]].value
            assert isinstance(old, Value) and old.source
            plan.weights.append(index)
            plan.shapes.append(old.shape)
            plan.names.append(old.source.name)


def _possible_pairs(plan: Plan, passes: Passes, results: list[Value | None]) -> Iterator[tuple[Any, ...]]:
    """Each result with each source of its shape and dtype that it is computed from.

    The tuples sort with the best pair first: a result that comes from a gradient, and then the nearest source.
    """
    positions = {slot.value: position for position, slot in enumerate(passes.graph.sources)}
    for index, value in enumerate(results):
        if value is None or plan.kinds[index] == "loss":
            continue
        reach = math.inf
        if plan.kinds[index] == "figure":  # a running total is state, and a weighted term is not
            reach = int(value.producer is not None and value.producer.name != "mul")
        for old, distance in _near(value).items():
            if old in positions and distance <= reach and (old.shape, old.dtype) == (value.shape, value.dtype):
                yield value not in passes.derived, distance, index, positions[old], value, old


def _find_lasting(plan: Plan, passes: Passes, results: list[Value | None]) -> None:
    """Find the other state that training builds on. What is not shaped like a weight is a metric or a history."""
    weights = [value for index in plan.weights if (value := results[index])]
    averaged = set(passes.graph.downstream(weights))
    shapes = {shape for shape in plan.shapes if shape} or {()}
    for index in plan.replaces:
        value = results[index]
        if value is None or not is_float(value):
            continue
        if plan.kinds[index] == "buffer" and value.shape:
            plan.lasting[index] = "running statistics"
        elif plan.kinds[index] == "state" and value in passes.derived and value.shape in shapes:
            plan.lasting[index] = "an average of the weights" if value in averaged else "the optimizer's state"


def _near(start: Value) -> dict[Value, int]:
    """How many ops lie between a value and each of its nearer ancestors, short of the gradient."""
    distances = {start: 0}
    for value in itertools.islice(upstream([start], _may_carry_state), _SEARCHED_VALUES):
        node = value.producer
        if isinstance(node, Node) and _may_carry_state(node):
            for operand in node.operands:
                distance = distances[value] + (node.name not in PASSIVE)
                distances[operand] = min(distance, distances.get(operand, distance))
    return distances


def _may_carry_state(node: Node) -> bool:
    return node.place.outer_pass != "transpose" and node.name not in ("matmul", "conv", "sum")


def _find_differentiated(plan: Plan, passes: Passes) -> None:
    """With no update to go by, the weights are the first sources that are shaped like the gradients."""
    shapes = [(value.shape, value.dtype) for value in passes.gradients]
    for position, slot in enumerate(passes.graph.sources):
        value = slot.value
        if value in passes.feeding and isinstance(value, Value) and (value.shape, value.dtype) in shapes:
            shapes.remove((value.shape, value.dtype))
            plan.roles.setdefault(position, "weight")


_plans: weakref.WeakKeyDictionary[Program, Plan | None] = weakref.WeakKeyDictionary()


def plan_program(program: Program) -> Plan | None:
    """The plan of a program that is run alone, if it takes a gradient."""
    if program not in _plans:
        _plans[program] = None
        if _takes_gradient(program.jaxpr):
            tape = Tape.of_one_call(program, [None] * len(program.in_avals), compat.no_source())
            with compat.aside():
                _plans[program] = plan_tape(tape, result_refs(len(program.out_avals)))
    return _plans[program]


def plan_training_loop(eqn: Any) -> Plan | None:
    """The plan of a loop's body, if each iteration updates the weights that the loop carries."""
    body = loop_body(eqn)
    if body is None or compat.derivatives(eqn.source_info) or not (plan := plan_program(body)):
        return None
    is_scan = eqn.primitive.name == "scan"
    first, carried = compat.scan_counts(eqn.params) if is_scan else (eqn.params["body_nconsts"], len(body.out_avals))
    return plan if any(index < carried and plan.replaces[index] == first + index for index in plan.weights) else None


def _takes_gradient(jaxpr: Any) -> bool:
    return any(
        "transpose" in compat.derivatives(eqn.source_info) or any(map(_takes_gradient, compat.nested(eqn)))
        for eqn in jaxpr.eqns
    )


def _updates_in_loops(jaxpr: Any) -> int:
    """Count the updates in compiled loops. A `while_loop` counts as one, since its length is not known from outside."""
    updates = 0
    for eqn in jaxpr.eqns:
        if plan := plan_training_loop(eqn):
            updates += eqn.params.get("length", 1) * plan.updates
        elif not compat.derivatives(eqn.source_info):
            updates += max(map(_updates_in_loops, compat.nested(eqn)), default=0)
    return updates
