"""Which row of the table an expression spells, whatever the framework."""

from __future__ import annotations

import ast
import re

from whynan.ops.table import SYNONYMS

_OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "div",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}


def name_of(node: ast.AST | None) -> str:
    """The operation that a node performs, as the vocabulary calls it."""
    if isinstance(node, ast.BinOp | ast.AugAssign):
        return _OPERATORS.get(type(node.op), "")
    if isinstance(node, ast.UnaryOp):
        return "neg" if isinstance(node.op, ast.USub) else ""
    if not isinstance(node, ast.Call):
        return ""
    function = node.func.func if isinstance(node.func, ast.Call) else node.func  # as in nn.Softmax(1)(x)
    return common_name(str(getattr(function, "attr", None) or getattr(function, "id", "")))


def common_name(called: str) -> str:
    """The table's name for a function, such as "acos" for `arccos` and "sum" for `reduce_sum`."""
    called = re.sub("^arc", "a", called.lower().rstrip("_").removeprefix("reduce_"))
    return SYNONYMS.get(called, called)
