"""A file that may be patched: its syntax, what its names mean, and edits that leave the rest of its text alone."""

from __future__ import annotations

import ast
import functools
import hashlib
import io
import itertools
import linecache
import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from whynan import source
from whynan.model.finding import Location
from whynan.model.trace import Op
from whynan.model.trial import TrialError
from whynan.source.syntax import SCOPES, SourceFile, Syntax, parse

_BLOCKS = ("body", "orelse", "finalbody")


class Edit(NamedTuple):
    """Replaces a range of characters."""

    start: int
    end: int
    text: str


def encoding_of(content: bytes) -> str:
    """The encoding of a Python file. A byte order mark is kept as a character, so that it is written back."""
    return tokenize.detect_encoding(io.BytesIO(content).readline)[0].removesuffix("-sig")


class EditableFile(SourceFile):
    """A file as it is on disk, byte for byte, since a patch must apply to it."""

    def __init__(self, name: str, path: str, text: str, digest: str | None, in_library: bool = False) -> None:
        super().__init__(text)
        self.name, self.path, self.in_library = name, path, in_library
        self.digest = digest  # None where there is no file that a patch could name, as for a notebook's cell
        self.newline = next(iter(re.findall(r"\r\n|\n", text)), "\n")

    @classmethod
    def load(cls, location: Location, in_library: bool = False) -> EditableFile | None:
        """Read the user's file at a location, or a library's. None if it is the other's, or cannot be read."""
        path = os.path.normpath(source.absolute_path(location))
        if source.is_user_file(path if os.path.isfile(path) else location.file) == in_library:
            return None
        try:
            if not os.path.isfile(path):
                return cls(location.file, path, "".join(linecache.getlines(location.file)), None, in_library)
            content = Path(path).read_bytes()
            digest = hashlib.sha256(content).hexdigest()
            return cls(location.file, path, content.decode(encoding_of(content)), digest, in_library)
        except (OSError, SyntaxError, ValueError):
            return None

    def place_of(self, op: Op) -> Location | None:
        """Where this file has an op, if it does."""
        place = op.library if self.in_library else op.location
        return place if place and place.file == self.name else None

    def block(self, statement: ast.AST) -> list[ast.stmt]:
        """The list of statements that a statement is in."""
        blocks = (getattr(self.parent(statement), name, None) for name in _BLOCKS)
        return next((block for block in blocks if isinstance(block, list) and statement in block), [])

    def _lines_of(self, statement: ast.stmt) -> tuple[int, int]:
        """Where the first of a statement's lines starts, and where the last ends."""
        return self.line_start(statement.lineno), self.line_start((statement.end_lineno or 0) + 1)

    def margin(self, statement: ast.stmt) -> str:
        """A statement's indentation. Raises if it shares its line, since no line can then be put beside it."""
        (start, end), (first, last) = self.span(statement), self._lines_of(statement)
        margin, rest = self.text[first:start], self.text[end:last].strip()
        if margin.strip() or rest[:1] not in ("", "#"):
            raise TrialError("the statement shares its line")
        return margin

    def line_before(self, statement: ast.stmt, text: str) -> Edit:
        start = self.line_start(statement.lineno)
        return Edit(start, start, self.margin(statement) + text + self.newline)

    def line_after(self, statement: ast.stmt, text: str) -> Edit:
        _, end = self._lines_of(statement)
        ending = "" if self.text[end - 1] == "\n" else self.newline
        return Edit(end, end, ending + self.margin(statement) + text + self.newline)

    def moving(self, statement: ast.stmt, after: ast.stmt) -> list[Edit]:
        """The edits that move a statement, with its comment, to the line after another."""
        start, end = self._lines_of(statement)
        text = self.text[start:end].removeprefix(self.margin(statement)).rstrip()
        return [Edit(start, end, ""), self.line_after(after, text)]

    def _earlier_statements(self, node: ast.AST) -> Iterator[ast.stmt]:
        """What runs before `node` in its function, latest first. A loop that holds it counts as a whole."""
        for outer in self.around(node):
            if isinstance(outer, SCOPES):
                return
            if outer is not node and isinstance(outer, ast.For | ast.While):
                yield outer
            if isinstance(outer, ast.stmt) and (block := self.block(outer)):
                yield from reversed(block[: block.index(outer)])

    def reader(self, operand: ast.expr) -> Syntax:
        """The expression or statement that an operand is given to."""
        outers = itertools.islice(self.around(operand), 1, None)
        return next(outer for outer in outers if isinstance(outer, Syntax) and not isinstance(outer, ast.Attribute))

    def _last_change(self, node: ast.Name) -> ast.stmt | None:
        last = next((before for before in self._earlier_statements(node) if node.id in changed_by(before)), None)
        while isinstance(last, ast.With):
            last = next((inner for inner in reversed(last.body) if node.id in changed_by(inner)), None)
        return last

    def setter(self, node: ast.Name) -> ast.Assign | ast.FunctionDef | None:
        """The assignment that a name has its value from, or the function whose parameter it still is."""
        last, scope = self._last_change(node), self.scope(node)
        if last is None and isinstance(scope, ast.FunctionDef):
            return scope if node.id in (parameter.arg for parameter in scope.args.args) else None
        return last if isinstance(last, ast.Assign) else None

    def uses_of_result(self, node: Syntax) -> list[Syntax]:
        """Where the value of a node's statement may be read next: by its variable, or as its function's result."""
        statement, scope = self.statement(node), self.scope(node)
        if isinstance(statement, ast.Return) and isinstance(scope, ast.FunctionDef):
            return [
                call
                for call in self.nodes
                if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(scope.name)
            ]
        names = changed_by(statement) if hasattr(statement, "value") else set()
        return [
            use for use in ast.walk(scope) if isinstance(use, ast.Name) and use.id in names and use.lineno > node.lineno
        ]

    def free_names(self, *wanted: str) -> Iterator[str]:
        """Names that the file does not use: those in `wanted`, and then numbered ones."""
        taken = {node.id for node in self.nodes if isinstance(node, ast.Name)} | self.variables
        numbered = (f"{wanted[0]}_{number}" for number in itertools.count(2))
        return (name for name in itertools.chain(wanted, numbered) if name not in taken)

    def definition(self, node: ast.expr) -> ast.expr:
        """The expression that a name was last given in its function, if that is certain; else the node itself."""
        if not isinstance(node, ast.Name):
            return node
        last = self._last_change(node)
        if isinstance(last, ast.Assign) and [ast.unparse(target) for target in last.targets] == [node.id]:
            return self.definition(last.value)
        if isinstance(last, ast.AnnAssign) and last.value and ast.unparse(last.target) == node.id:
            return self.definition(last.value)
        return node

    def means_the_same(self, expression: ast.expr, at: ast.AST) -> bool:
        """Whether an expression of an earlier statement would have the same value at `at`."""
        names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
        home = self.statement(expression)
        if home is self.statement(at):
            return True
        for before in self._earlier_statements(at):
            since = [s for s in ast.walk(before) if isinstance(s, ast.stmt) and s.lineno >= home.lineno]
            if any(names & changed_by(statement) for statement in since):
                return False
            if home in since:
                return True
        return False

    @functools.cached_property
    def imports(self) -> dict[str, str]:
        """The full name of each thing that the file imports at its top level, and never assigns to."""
        found = {}
        for node in self.tree.body:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    root = alias.name.partition(".")[0]
                    found[alias.asname or root] = alias.name if alias.asname else root
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
        return {alias: name for alias, name in found.items() if alias not in self.variables}

    @functools.cached_property
    def variables(self) -> set[str]:
        """Every name that the file binds, other than by an import or as a method."""
        stored = {node.id for node in self.nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        defined = {node.name for node in self.nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        methods = {s.name for c in self.nodes if isinstance(c, ast.ClassDef) for s in c.body if hasattr(s, "name")}
        return stored | (defined - methods) | {node.arg for node in self.nodes if isinstance(node, ast.arg)}

    def adding_import(self, statement: str) -> Edit | None:
        """Add an import after those that open the file, so that it follows whatever prepares for them."""
        last = None
        for node in self.tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                last = node
            elif last and isinstance(node, ast.FunctionDef | ast.ClassDef | ast.For | ast.With):
                break
        return self.line_after(last, statement) if last else None

    def edited(self, edits: Iterable[Edit]) -> str | None:
        """The text with the edits made. None if two of them overlap, or the result is not Python."""
        text, limit = self.text, len(self.text)
        for edit in sorted(set(edits), reverse=True):
            if edit.end > limit:
                return None
            text, limit = text[: edit.start] + edit.text + text[edit.end :], edit.start
        return text if parse(text) else None


def changed_by(statement: ast.stmt) -> set[str]:
    """The names that a statement rebinds, or whose tensors it visibly writes to."""
    changed = set()
    for node in ast.walk(statement):
        target: ast.AST | None = None
        if isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Call) and re.fullmatch(r".*[^_]_", getattr(node.func, "attr", "")):
            target = node.func
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        if isinstance(target, ast.Name):
            changed.add(target.id)
    return changed
