"""From an expression in AutoGraph's generated code back to the same expression in the user's.

AutoGraph's own map only knows the line on which the statement starts.
"""

from __future__ import annotations

import ast
import copy
import functools

from whynan import source
from whynan.model.finding import Location
from whynan.source.syntax import parsed

_COMPARISONS: dict[str, ast.cmpop] = {"ag__.eq": ast.Eq(), "ag__.not_eq": ast.NotEq()}


@functools.lru_cache(maxsize=4096)
def original(generated_file: str, span: Location, filename: str, line: int, function: str) -> Location:
    """The user's expression that `span` was generated from, or else the line on which its statement starts."""
    wanted = parsed(generated_file).node_at(span)
    statement = parsed(filename).statement_at(line)
    if wanted is not None and statement is not None:
        text = ast.unparse(_Restore().visit(copy.deepcopy(wanted)))
        for node in ast.walk(statement):
            if isinstance(node, ast.expr) and type(node) in (ast.Call, type(wanted)) and ast.unparse(node) == text:
                return source.span(
                    filename, node.lineno, function, node.col_offset, node.end_lineno, node.end_col_offset
                )
    return source.span(filename, line, function)


class _Restore(ast.NodeTransformer):
    """Undoes `ag__.ld(name)`, `ag__.eq(a, b)` and `ag__.converted_call(function, args, kwargs, scope)`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        called = ast.unparse(node.func)
        if called == "ag__.ld":
            return node.args[0]
        if called in _COMPARISONS:
            return ast.Compare(node.args[0], [_COMPARISONS[called]], [node.args[1]])
        if called == "ag__.converted_call" and isinstance(node.args[1], ast.Tuple):
            return ast.Call(node.args[0], node.args[1].elts, getattr(node.args[2], "keywords", []))
        return node
