"""The one parser of the user's files, and the one way from a location to its node.

The syntax serves to word a finding and to write a patch. It never decides a level or an exit status.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Iterator

from whynan.model.finding import Location
from whynan.source import absolute_path, characters

BOM = "\ufeff"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module, ast.ClassDef)
_FILENAME = "<whynan>"
_IGNORE_OURS = ("ignore", None, Warning, re.compile(_FILENAME), 0)

Syntax = ast.expr | ast.stmt


def parse(text: str) -> ast.Module | None:
    """Parse Python without repeating its warnings. None if it is not Python.

    `catch_warnings` would hide the warnings of other threads, and make the program show its old ones again. So the
    filter matches only this parse, and goes straight into the list.
    """
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _IGNORE_OURS)
    try:
        return ast.parse(text.removeprefix(BOM), _FILENAME)
    except (SyntaxError, ValueError, RecursionError):
        return None
    finally:
        filters.remove(_IGNORE_OURS)


class SourceFile:
    """The text and the syntax of one file. The tree is empty if the text is not Python, as after a careless edit."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = parse(text) or ast.Module([], [])
        self.nodes = list(ast.walk(self.tree))  # breadth first, so a node comes before those in it
        self._parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        breaks = (match.end() for match in re.finditer(r"\r\n|\r|\n", text))
        self._starts = [int(text.startswith(BOM)), *breaks, len(text)]

    def line(self, number: int) -> str:
        """The text of a line, with its ending."""
        return self.text[self.line_start(number) : self._starts[number]]

    def line_start(self, number: int) -> int:
        return self._starts[number - 1]

    def span(self, node: Syntax | ast.keyword) -> tuple[int, int]:
        """Where a node starts and ends in the text, in characters."""
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, size: int) -> int:
        return self.line_start(line) + characters(self.line(line), size)

    def text_of(self, node: Syntax) -> str:
        return self.text[slice(*self.span(node))]

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node and all that enclose it, innermost first."""
        outer: ast.AST | None = node
        while outer is not None:
            yield outer
            outer = self.parent(outer)

    def statement(self, node: ast.AST) -> ast.stmt:
        """The innermost statement that is the node or holds it."""
        return next(outer for outer in self.around(node) if isinstance(outer, ast.stmt))

    def scope(self, node: ast.AST) -> ast.AST:
        """The innermost function, lambda, class or module that is the node or holds it."""
        return next(outer for outer in self.around(node) if isinstance(outer, SCOPES))

    def nodes_on(self, location: Location) -> list[Syntax]:
        """The expressions and assignments that start on a location's line, outermost first.

        A method call over several lines also counts on the line of the method's name, where Python places it.
        There are none if the line is no longer what it was when the location was made.
        """
        nodes = self._by_line.get(location.line, [])
        written = (location.source or "").split("\n")[0].lstrip(BOM)
        return nodes if nodes and written == self.line(location.line).rstrip("\r\n") else []

    def node_at(self, location: Location) -> Syntax | None:
        """The expression or assignment that a location underlines. None without columns, as on Python 3.10."""
        if location.column is None or location.end_column is None:
            return None
        for node in self.nodes_on(location):
            start, end = self.span(node)
            starts_there = node.lineno < location.line or start == self.line_start(node.lineno) + location.column
            last = location.end_line
            if starts_there and last and node.end_lineno == last and end == self.line_start(last) + location.end_column:
                return node
        return None

    @functools.cached_property
    def _by_line(self) -> dict[int, list[Syntax]]:
        found: dict[int, list[Syntax]] = {}
        for node in self.nodes:
            if isinstance(node, ast.expr | ast.AugAssign | ast.Assign):
                named_on = node.func.end_lineno if isinstance(node, ast.Call) else None
                for line in {node.lineno, named_on or node.lineno}:
                    found.setdefault(line, []).append(node)
        return found

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost statement that covers a line."""
        statements = (node for node in reversed(self.nodes) if isinstance(node, ast.stmt))
        return next((node for node in statements if node.lineno <= line <= (node.end_lineno or 0)), None)


def parsed(filename: str) -> SourceFile:
    """The file as the program's tracebacks would show it, which covers a notebook's cells too.

    The same text gives the same nodes. They are shared, so never change them.
    """
    return _parsed("".join(linecache.getlines(filename)))


_parsed = functools.lru_cache(maxsize=64)(SourceFile)


def file_of(location: Location) -> SourceFile:
    """The file that a location is in."""
    return parsed(location.file if location.file.startswith("<") else absolute_path(location))


def expression_at(location: Location | None) -> ast.AST | None:
    """The syntax of the underlined text alone, with nothing around it.

    It is read from the location's own copy of the source, so it serves a capsule too, which has no file.
    """
    if location is None or location.source is None or location.column is None or location.end_column is None:
        return None
    text = location.source[location.column : location.source.rfind("\n") + 1 + location.end_column]
    tree = parse(f"({text})") or parse(text)
    if tree is None or not tree.body:
        return None
    return tree.body[0].value if isinstance(tree.body[0], ast.Expr) else tree.body[0]
