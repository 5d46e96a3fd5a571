"""Which names each variable is computed from, going by the source.

NumPy does not say where a value goes after its statement, so this tells which births can have reached a symptom. It
knows no scopes and no order, and so errs towards "can". It only chooses what is blamed, and never a level.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable

from whynan.analysis.graph_trace import reachable
from whynan.ops.vocabulary import names
from whynan.source.syntax import SourceFile

# A non-finite value does not come out of these calls, or they are there to take it out.
_BARRIERS = names("where isnan isfinite isinf argmin argmax argsort len dropna fillna")


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def reads(node: ast.AST) -> set[str]:
    """The names from which a non-finite value could get into an expression. A call's result is named "f()"."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Attribute(owner, name):
            return {name} | reads(owner)
        case ast.Subscript(owner):
            return reads(owner)
        case ast.Compare():
            return set()
        case ast.Call() if _called(node) in _BARRIERS or _called(node).startswith("nan"):
            return {"inf"} & set().union(*map(reads, node.args))  # but `where` may put one in
        case ast.Call(function, arguments, keywords):
            parts = [*arguments, *keywords, getattr(function, "value", function)]
            return {f"{_called(node)}()"}.union(*map(reads, parts))
    return set().union(*map(reads, ast.iter_child_nodes(node)))


def _stored(target: ast.AST) -> set[str]:
    match target:
        case ast.Name(name) | ast.Attribute(attr=name):
            return {name}
        case ast.Subscript(owner):
            return _stored(owner)
    return set().union(*map(_stored, ast.iter_child_nodes(target)))


def _assignment(file: SourceFile, node: ast.AST) -> tuple[set[str], ast.AST]:
    """The names that a node gives a value to, and the expression that the value comes from."""
    match node:
        case ast.Assign(targets, value):
            return set().union(*map(_stored, targets)), value
        case ast.AugAssign(target) | ast.AnnAssign(target) | ast.NamedExpr(target):
            return _stored(target), node
        case ast.For(target, value) | ast.comprehension(target, value):
            return _stored(target), value
        case ast.Return() | ast.Expr(ast.Yield()):
            function = getattr(file.scope(node), "name", "")
            return {function, f"{function}()"}, node  # the first is for a function that is handed to an optimizer
        case ast.Expr(ast.Call(ast.Attribute(target, "append" | "extend"))):
            return _stored(target), node
    return set(), node


class Flow:
    def __init__(self, files: Iterable[SourceFile]) -> None:
        self._sources: dict[str, set[str]] = defaultdict(set)
        self.stores: dict[ast.AST | None, set[str]] = defaultdict(set)  # the names that each statement gives a value to
        computed_in_loops = set()
        nodes = [(file, node) for file in files for node in file.nodes]
        functions = {node.name: node for _, node in nodes if isinstance(node, ast.FunctionDef)}
        for file, node in nodes:
            self.stores[node], value = _assignment(file, node)
            for name in self.stores[node]:
                self._sources[name] |= reads(value)
            if isinstance(node, ast.Call) and _called(node) in functions:
                self._pass_arguments(node, functions[_called(node)])
            if isinstance(node, ast.BinOp | ast.AugAssign) and _is_repeated(file, node):
                computed_in_loops |= _assignment(file, file.statement(node))[0]
        # The variables that the program computes from their own last value, as it does weights.
        self.carried = {name for name in computed_in_loops if name in self.behind(self._sources[name])}

    def _pass_arguments(self, call: ast.Call, function: ast.FunctionDef) -> None:
        parameters = [parameter.arg for parameter in function.args.args]
        parameters = parameters[isinstance(call.func, ast.Attribute) and parameters[:1] == ["self"] :]
        for name, argument in [*zip(parameters, call.args, strict=False), *((k.arg, k) for k in call.keywords)]:
            self._sources[name or ""] |= reads(argument)

    def behind(self, variables: Iterable[str]) -> set[str]:
        """These names, and all that they are computed from."""
        return set(reachable(variables, self._sources.__getitem__))


def _is_repeated(file: SourceFile, node: ast.AST) -> bool:
    return any(isinstance(outer, ast.For | ast.While | ast.FunctionDef) for outer in file.around(node))
