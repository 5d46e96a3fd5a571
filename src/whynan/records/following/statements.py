"""What a statement of the user's reads and what it sets, going by its syntax."""

from __future__ import annotations

import ast
from dataclasses import dataclass

_INDEXERS = ("loc", "iloc", "at")


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a compound one. Its variables are dotted names, such as `self.frame`."""

    node: ast.stmt
    reads: list[str]
    writes: list[str]
    words: set[str]  # the texts and attributes in it, any of which may name a column
    columns: set[str]  # those that it assigns to by name

    @classmethod
    def of(cls, node: ast.stmt) -> Statement:
        targets = _targets(node)
        evaluated = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr | ast.withitem)]
        replaced = [] if isinstance(node, ast.AugAssign) else [t for t in targets if isinstance(t, ast.Name)]
        nodes = [part for expression in evaluated for part in ast.walk(expression) if part not in replaced]
        words = {part.attr for part in nodes if isinstance(part, ast.Attribute)} | _texts(nodes)
        return cls(node, _variables(nodes), _variables(targets), words, _assigned_columns(targets, nodes))

    @property
    def sets_a_part(self) -> bool:
        """Whether it assigns to some elements of a variable, as `table[3, 1] = x` does."""
        return isinstance(self.node, ast.Assign) and isinstance(self.node.targets[0], ast.Subscript)


def _targets(node: ast.AST) -> list[ast.expr]:
    """What a statement sets or changes, with tuples flattened.

    A call whose result is dropped is there to change its object, as in `rows.append(x)`, or else its arguments.
    """
    match node:
        case ast.Assign(targets=parts) | ast.Tuple(elts=parts) | ast.List(elts=parts):
            return [leaf for part in parts for leaf in _targets(part)]
        case ast.AugAssign(target=part) | ast.AnnAssign(target=part) | ast.For(target=part) | ast.Starred(value=part):
            return _targets(part)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return [owner]
        case ast.Expr(value=ast.Call(args=arguments)):
            return arguments
    return [node] if isinstance(node, ast.expr) else []


def _assigned_columns(targets: list[ast.expr], nodes: list[ast.AST]) -> set[str]:
    """The names in `frame["a"] = ...` and in `frame.assign(a=...)`."""
    keys = [part for target in targets if isinstance(target, ast.Subscript) for part in ast.walk(target.slice)]
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "assign"]
    return _texts(keys) | {keyword.arg or "" for call in calls for keyword in call.keywords}


def _texts(nodes: list[ast.AST]) -> set[str]:
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _variables(nodes: list[ast.AST] | list[ast.expr]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_dotted, nodes))))


def _dotted(node: ast.AST) -> str | None:
    """The variable or attribute that an expression is a part of: `self.frame` for `self.frame.loc[3, "a"]`."""
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in _INDEXERS):
        return _dotted(node.value)
    if isinstance(node, ast.Attribute):
        owner = None if isinstance(node.value, ast.Subscript) else _dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
