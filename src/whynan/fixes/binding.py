"""Which of a step's ops each expression ran as, and which values its operands were."""

from __future__ import annotations

import ast
import itertools
from dataclasses import dataclass

from whynan.analysis.graph import ancestors, makers, role_of
from whynan.fixes.expressions import is_literal, operands
from whynan.fixes.script import EditableFile
from whynan.model.finding import Location
from whynan.model.framework import FRAMEWORKS, Framework
from whynan.model.trace import Op, Value
from whynan.model.trial import Trial
from whynan.ops.naming import common_name, name_of
from whynan.source.syntax import Syntax

_REACH = 256
_PACKED = (ast.Starred, ast.List, ast.Tuple, ast.Dict)


@dataclass(eq=False)
class Execution:
    """One evaluation of an expression. A library call runs as many ops."""

    ops: list[Op]

    @property
    def inputs(self) -> list[Value]:
        own = set(self.ops)
        return list(dict.fromkeys(value for op in self.ops for value in op.operands if value.producer not in own))

    @property
    def result(self) -> Value | None:
        """What the expression gave. None for an op that writes in place."""
        return next(iter(self.ops[-1].outputs), None)


def find_node(script: EditableFile, location: Location, operation: str, backend: Framework) -> Syntax | None:
    """The expression that made an op. Without columns, as on Python 3.10, it must be the only such one on its line.

    That is no guide in JAX, where a library function on the same line may well be made of the same primitive.
    """
    if location.column is not None or backend.traces_libraries:
        return script.node_at(location)
    nodes = [node for node in script.nodes_on(location) if operation and name_of(node) == common_name(operation)]
    return nodes[0] if len(nodes) == 1 else None


class Binding:
    """Joins the expressions of one file to the ops of a trial.

    Ops that have the same span and feed each other are one evaluation, unless they are of different turns of a loop.
    """

    def __init__(self, script: EditableFile, trial: Trial) -> None:
        self._script, self._calls = script, trial.calls
        places = {op: (place, op.name) for op in trial.calls if (place := script.place_of(op))}
        nodes = {place: find_node(script, *place, FRAMEWORKS[trial.backend]) for place in set(places.values())}
        self._node_of = {op: node for op, place in places.items() if (node := nodes[place])}
        self._run_of: dict[Op, Execution] = {}
        for op, node in self._node_of.items():
            earlier = (maker for maker in makers(op.operands) if maker in self._run_of)
            parts = [maker for maker in earlier if self._node_of[maker] is node and _iteration(maker) == _iteration(op)]
            run, *others = dict.fromkeys([self._run_of[part] for part in parts] or [Execution([])])
            joining = [*(part for other in others for part in other.ops), op]
            run.ops += joining
            self._run_of.update(dict.fromkeys(joining, run))
        self._runs: dict[Syntax, list[Execution]] = {}
        for run in dict.fromkeys(self._run_of.values()):
            self._runs.setdefault(self._node_of[run.ops[0]], []).append(run)

    def nodes(self) -> list[Syntax]:
        return list(self._runs)

    def runs(self, node: Syntax) -> list[Execution]:
        """Each evaluation of an expression in the step."""
        return self._runs.get(node, [])

    def readers(self, value: Value, within: ast.AST | None = None) -> list[Op]:
        """The ops that read a value, or only those that are written inside `within`."""
        inside = set(ast.walk(within)) if within else None
        return [op for op in self._calls if value in op.operands and (not inside or self._node_of.get(op) in inside)]

    def value_behind(self, run: Execution, expression: ast.expr) -> Value | None:
        """The value of an expression that is `run`'s own, or that `run` was computed from."""
        outer = self._script.reader(expression)
        reader = self._run_behind(run, outer)
        value = self.value(reader, expression) if reader else None
        maker = None if value else self._run_behind(run, self._script.definition(expression))
        return maker.result if maker else value

    def _run_behind(self, run: Execution, node: ast.AST) -> Execution | None:
        behind = makers(itertools.islice(ancestors(run.inputs), _REACH))
        return next((self._run_of[op] for op in (run.ops[0], *behind) if self._node_of.get(op) is node), None)

    def value(self, run: Execution, operand: ast.expr) -> Value | None:
        """What an operand of the expression was. None unless that is certain, and it was a tensor."""
        node = self._node_of[run.ops[0]]
        written = operands(self._script, node)
        made = {child: value for child in written if (value := self._made_by(child, run))}
        if operand in made:
            return made[operand]
        positional = [child for child in written if not isinstance(self._script.parent(child), ast.keyword)]
        if len(run.ops) == 1 and operand in positional and (direct := self._in_position(run.ops[0], positional)):
            found = direct[positional.index(operand)]
            return found if isinstance(found, Value) else None
        left = [value for value in run.inputs if value not in made.values()]
        return _by_order(
            operand, [[child for child in some if child not in made] for some in (positional, written)], left
        )

    def _made_by(self, operand: ast.expr, run: Execution) -> Value | None:
        nodes = (operand, self._script.definition(operand))
        return next((v for v in run.inputs if v.producer and self._node_of.get(v.producer) in nodes), None)

    @staticmethod
    def _in_position(op: Op, written: list[ast.expr]) -> list[Value | float]:
        """The op's inputs, if they line up with what was written. `2 * x` may have run as `x * 2`."""
        may_be_swapped = op.name in ("add", "mul") and len(op.operands) == 1
        packed = any(isinstance(child, _PACKED) for child in written)
        return [] if may_be_swapped or packed or len(op.inputs) != len(written) else op.inputs


def _by_order(operand: ast.expr, choices: list[list[ast.expr]], values: list[Value]) -> Value | None:
    """Pair the operands that no op made with the values that are left, if there are as many of each.

    A library call may read weights and constants of its own, so the values are tried without those too.
    """
    passed = [value for value in values if role_of(value) in (None, "data")]
    for children, pool in itertools.product(choices, (values, passed)):
        unknown = [child for child in children if not is_literal(child)]
        texts = list(dict.fromkeys(map(ast.dump, unknown)))
        if operand in unknown and len(texts) == len(pool) and not any(isinstance(c, _PACKED) for c in unknown):
            return pool[texts.index(ast.dump(operand))]
    return None


def _iteration(op: Op) -> object:
    return op.attrs.get("iteration")
