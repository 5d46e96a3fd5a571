"""Write a form into the user's file: with their aliases, their operands, and no more brackets than it needs."""

from __future__ import annotations

import ast
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from whynan.fixes.script import Edit, EditableFile
from whynan.fixes.spelling import USUAL_ALIASES
from whynan.model.trial import TrialError
from whynan.source.syntax import parse

_LIBRARY_NAME = re.compile(r"(?<![\w.])(?:torch|tensorflow|keras|jax|numpy)(?:\.\w+)+")
_SAME_LIBRARY = re.compile(r"^tensorflow\.compat\.v[12]|^tensorflow\.(?=keras)")
_PRECEDENCE: dict[type, int] = {ast.Add: 4, ast.Sub: 4, ast.Mult: 5, ast.Div: 5, ast.MatMult: 5, ast.Pow: 7}
_PRECEDENCE |= {ast.Mod: 5, ast.FloorDiv: 5}
_UNARY, _ATOM = 6, 9


@dataclass
class Spelled:
    """A form in the words of one file. Its operands are still `_0` and `_1`."""

    text: str
    modules: dict[str, str]  # the full name of each alias in it
    imports: list[Edit]  # those that the file lacks

    def function(self, operands: int) -> Callable[..., Any]:
        """The very text of the patch, as a function of its operands. Nothing of the user's code is in it."""
        namespace = {alias: pkgutil.resolve_name(name) for alias, name in self.modules.items()}
        function: Callable[..., Any] = eval(
            f"lambda {', '.join(f'_{i}' for i in range(operands))}: {self.text}", namespace
        )
        return function


def canonical(name: str) -> str:
    """A dotted name without TensorFlow's `compat` prefixes, and with `tensorflow.keras` as `keras`."""
    return _SAME_LIBRARY.sub(lambda match: "" if match[0].endswith(".") else "tensorflow", name)


def spell(script: EditableFile, form: str) -> Spelled:
    """Put a form into the words of a file: its aliases for modules, and an import for each that it lacks."""
    spelled = Spelled("", {}, [])

    def respell(match: re.Match[str]) -> str:
        full = match[0]
        known = [(canonical(name), alias, name) for alias, name in script.imports.items()]
        fitting = [entry for entry in known if f"{full}.".startswith(f"{entry[0]}.")]
        if fitting:
            prefix, alias, name = max(fitting, key=lambda entry: len(entry[0]))
        else:
            prefix = name = next((m for m in USUAL_ALIASES if full.startswith(f"{m}.")), full.partition(".")[0])
            alias = USUAL_ALIASES.get(name, name)
            edit = script.adding_import(f"import {name}" + (f" as {alias}" if alias != name else ""))
            if edit is None or alias in script.variables or alias in script.imports:
                raise TrialError(f"{name} cannot be imported there")
            spelled.imports.append(edit)
        spelled.modules[alias] = name
        return alias + full.removeprefix(prefix)

    if "max(" in form.replace("_max(", "").replace("tmax(", "") and "max" in {*script.variables, *script.imports}:
        raise TrialError("`max` is not the builtin there")
    spelled.text = _LIBRARY_NAME.sub(respell, form)
    return spelled


def replacement(script: EditableFile, node: ast.expr, form: str, operands: Sequence[ast.expr]) -> Edit:
    """The edit that puts `form`, with the text of `operands` in it, where `node` is."""
    tree = ast.parse(form, mode="eval")
    (start, end), text = script.span(node), form
    bracketed = _is_bracketed(script, node)
    for hole, outer in _holes(tree):
        operand = operands[int(hole.id[1])]
        own = script.text_of(operand)
        needs = _needs_brackets(operand, hole, outer) or (operand is not node and not _is_whole(own))
        if needs and operand is node and bracketed:  # take the user's brackets along
            own, (start, end) = script.text[slice(*bracketed)], bracketed
        elif needs:
            own = f"({own})"
        text = text[: hole.col_offset] + own + text[hole.end_col_offset :]
    if bracketed and script.text[slice(*bracketed)] == f"({script.text_of(node)})" and _is_whole(text):
        start, end = bracketed
    still_bracketed = bracketed and (start, end) != bracketed
    if not still_bracketed and _needs_brackets(tree.body, node, script.parent(node)):
        text = f"({text})"
    return Edit(start, end, text)


def _holes(tree: ast.AST) -> list[tuple[ast.Name, ast.AST]]:
    """The places of a form's operands, each with the node around it. The last comes first."""
    pairs = [(child, outer) for outer in ast.walk(tree) for child in ast.iter_child_nodes(outer)]
    holes = [(name, outer) for name, outer in pairs if isinstance(name, ast.Name) and re.fullmatch(r"_\d", name.id)]
    return sorted(holes, key=lambda pair: -pair[0].col_offset)


def whole_text(script: EditableFile, node: ast.expr) -> str:
    """The text of an expression, in brackets if it needs them to stand alone."""
    text = script.text_of(node)
    return text if _is_whole(text) else f"({text})"


def _is_whole(text: str) -> bool:
    """Whether an expression over several lines holds together without the brackets that were round it."""
    tree = parse(text)
    return tree is not None and len(tree.body) == 1


def _is_bracketed(script: EditableFile, node: ast.expr) -> tuple[int, int] | None:
    """The span of the node with its own brackets, if it has any."""
    start, end = script.span(node)
    before, after = script.text[:start].rstrip(), re.match(r"(\s|#[^\r\n]*)*\)", script.text[end:])
    outer = script.parent(node)
    if not before.endswith("(") or after is None:
        return None
    if isinstance(outer, ast.Call) and script.span(outer)[1] == end + after.end():
        return None  # they are the call's
    if re.search(r"\w$", before[:-1]):
        return None  # as in `return(x)`, where they also part two words
    return len(before) - 1, end + after.end()


def _precedence(node: ast.AST) -> int:
    if isinstance(node, ast.BinOp):
        return _PRECEDENCE.get(type(node.op), 3)
    if isinstance(node, ast.UnaryOp):
        return 0 if isinstance(node.op, ast.Not) else _UNARY
    if isinstance(node, ast.Compare):
        return 2
    return 0 if isinstance(node, ast.IfExp | ast.BoolOp | ast.Lambda | ast.NamedExpr | ast.Await) else _ATOM


def _needs_brackets(inner: ast.AST, place: ast.AST, outer: ast.AST | None) -> bool:
    """Whether `inner` needs them to stand at `place`, a child of `outer`."""
    if isinstance(outer, ast.Attribute | ast.Subscript):
        return outer.value is place and _precedence(inner) < _ATOM
    if isinstance(outer, ast.BinOp):
        binds_first = (outer.left is place) != isinstance(outer.op, ast.Pow)
        return _precedence(inner) < _precedence(outer) + (not binds_first)
    if isinstance(outer, ast.UnaryOp | ast.Compare):
        return _precedence(inner) <= _precedence(outer)
    return isinstance(inner, ast.NamedExpr)


def with_keyword(script: EditableFile, call: ast.Call, name: str, value: str) -> Edit | None:
    """The edit that passes `name=value`. It follows `**settings` to a dictionary that is written out once."""
    for keyword in call.keywords:
        if keyword.arg == name:
            return Edit(*script.span(keyword.value), value)
    for keyword in call.keywords:
        if keyword.arg is None:
            settings = assigned_once(script, keyword.value)
            if isinstance(settings, ast.Call) and ast.unparse(settings.func) == "dict":
                return with_keyword(script, settings, name, value)
            if not isinstance(settings, ast.Dict) or None in settings.keys:
                return None
            for key, old in zip(settings.keys, settings.values, strict=True):
                if isinstance(key, ast.Constant) and key.value == name:
                    return Edit(*script.span(old), value)
    closing = script.span(call)[1] - 1
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not given:
        return Edit(closing, closing, f"{name}={value}")
    last = max(script.span(argument)[1] for argument in given)
    position = closing if ")" in script.text[last:closing].partition("#")[0] else last
    return Edit(position, position, f", {name}={value}")


def assigned_once(script: EditableFile, node: ast.expr) -> ast.expr | None:
    """What a name or an attribute is given, if the file assigns to it in one place only."""
    text = ast.unparse(node)
    assignments = (statement for statement in script.nodes if isinstance(statement, ast.Assign))
    values = [statement.value for statement in assignments if text in map(ast.unparse, statement.targets)]
    return values[0] if len(values) == 1 else None
