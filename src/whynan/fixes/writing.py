"""Write a form into the user's file: with their aliases, their operands, and no more brackets than it needs."""

from __future__ import annotations

import ast
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from whynan.fixes.expressions import same
from whynan.fixes.script import Edit, EditableFile
from whynan.fixes.spelling import USUAL_ALIASES
from whynan.model.trial import TrialError
from whynan.source.syntax import parse

_LIBRARY_NAME = re.compile(r"(?<![\w.])(?:torch|tensorflow|keras|jax|numpy)(?:\.\w+)+")
_SAME_LIBRARY = re.compile(r"^tensorflow\.compat\.v[12]|^tensorflow\.(?=keras)")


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
    """The edit that puts `form`, with the text of `operands` in it, where `node` is.

    Brackets right round the node are taken away, and come back if they are still needed, as a call's are.
    """
    (start, end), statement = script.span(node), script.statement(node)
    if script.text[start - 1 : start] == "(" and script.text[end : end + 1] == ")":
        start, end = start - 1, end + 1
    # A statement with a block cannot be parsed apart from its file.
    first, last = (0, None) if hasattr(statement, "body") else script.span(statement)
    text = fitted(script.text[first:start], filled(script, form, operands), script.text[end:last])
    return Edit(start, end, text)


def filled(script: EditableFile, form: str, operands: Sequence[ast.expr]) -> str:
    """The form with the text of `operands` in the place of `_0` and `_1`."""

    def fill(hole: re.Match[str]) -> str:
        text = script.text_of(operands[int(hole[1])])
        return fitted(f"({form[: hole.start()]}", text, f"{form[hole.end() :]})")  # so that it may span lines

    return re.sub(r"\b_(\d)\b", fill, form)


def fitted(before: str, expression: str, after: str = "") -> str:
    """The expression, in brackets if it would mean something else without them between `before` and `after`.

    Python's own parser decides, so there is no table of precedence here.
    """
    bracketed = f"({expression})"
    return expression if same(parse(before + expression + after), parse(before + bracketed + after)) else bracketed


def with_keyword(script: EditableFile, call: ast.Call, name: str, value: str) -> Edit | None:
    """The edit that passes `name=value`. None if the call has `**settings`, which may hold that name."""
    for keyword in call.keywords:
        if keyword.arg == name:
            return Edit(*script.span(keyword.value), value)
    if any(keyword.arg is None for keyword in call.keywords):
        return None
    closing = script.span(call)[1] - 1
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not given:
        return Edit(closing, closing, f"{name}={value}")
    last = max(script.span(argument)[1] for argument in given)
    position = closing if ")" in script.text[last:closing].partition("#")[0] else last
    return Edit(position, position, f", {name}={value}")
