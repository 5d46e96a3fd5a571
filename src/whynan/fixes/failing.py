"""A diagnosis, seen from the user's source: what candidates are made from."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from whynan.fixes import expressions
from whynan.fixes.binding import Binding, Execution, find_node
from whynan.fixes.parts import Rewrite, Wrap
from whynan.fixes.script import EditableFile
from whynan.fixes.spelling import form
from whynan.fixes.writing import canonical
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Location
from whynan.model.framework import FRAMEWORKS, KERAS
from whynan.model.trace import Op, Trace, Value
from whynan.model.trial import Changes, Outcome, Trial
from whynan.ops.naming import name_of
from whynan.ops.spec import OpSpec
from whynan.ops.table import spec_of
from whynan.source.syntax import Syntax

if TYPE_CHECKING:
    from whynan.model.trace import Array

_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class FailingStep:
    """A diagnosis with the trial that runs its step again. It keeps the files and the runs that candidates share.

    With `in_library`, each op is seen at its line in an installed library, and only such files can be changed.
    """

    def __init__(self, diagnosis: Diagnosis, trial: Trial, in_library: bool = False) -> None:
        self.in_library = in_library
        self.diagnosis, self.finding, self.trial = diagnosis, diagnosis.finding, trial
        self.backend = FRAMEWORKS[trial.backend]
        self._scripts: dict[str, EditableFile | None] = {}
        self.binding = functools.cache(lambda script: Binding(script, trial))  # one for each file
        self._baseline: Outcome | None = None
        self._kept: set[Value] = set()

    @property
    def trace(self) -> Trace:
        assert self.diagnosis.trace is not None
        return self.diagnosis.trace

    @property
    def dtype(self) -> str:
        """The dtype of the blamed op's result."""
        op, born = self.diagnosis.op, self.diagnosis.born
        values = [*(op.outputs if op else ()), born]
        return next((value.dtype for value in values if value and "float" in value.dtype), "float32")

    @property
    def was_never_sound(self) -> bool:
        """Whether the blamed part of a loss has had no finite value at all, in an earlier step or in this one."""
        has_loss = self.backend.differentiates and any(symptom.kind == "loss" for symptom in self.trace.symptoms)
        return has_loss and not self.finding.step and self.is_all_lost

    @property
    def is_all_lost(self) -> bool:
        """Whether the blamed result has no finite element."""
        elements = self.finding.elements
        return elements is not None and elements.count == math.prod(elements.shape)

    def script(self, location: Location) -> EditableFile | None:
        """The file of a location. None if it may not be changed, or cannot be read."""
        if location.file not in self._scripts:
            self._scripts[location.file] = EditableFile.load(location, self.in_library)
        return self._scripts[location.file]

    def site(self, location: Location | None, operation: str = "") -> PatchSite | None:
        """The expression at a location. `operation` finds it where the location has no columns."""
        if location and (script := self.script(location)):
            node = find_node(script, location, operation, self.backend)
            return PatchSite(self, script, node) if node else None
        return None

    def site_of(self, op: Op) -> PatchSite | None:
        return self.site(op.library if self.in_library else op.location, op.name)

    @property
    def blamed(self) -> PatchSite | None:
        op = self.diagnosis.op
        return self.site_of(op) if op else None

    def baseline(self, keep: Iterable[Value] = ()) -> Outcome:
        """The trial with no change. It is only run again for values that it has not kept yet."""
        wanted = self._kept | set(keep)
        if self._baseline is None or wanted != self._kept:
            self._baseline, self._kept = self.trial.run(Changes(), wanted), wanted
        return self._baseline


@dataclass
class PatchSite:
    """One expression in the source."""

    failing: FailingStep
    script: EditableFile
    node: Syntax
    written_in: str | None = None  # the framework, where it is not the step's

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def spec(self) -> OpSpec:
        return spec_of(self.name)

    @property
    def operands(self) -> list[ast.expr]:
        return expressions.operands(self.script, self.node)

    @property
    def binding(self) -> Binding:
        return self.failing.binding(self.script)

    @property
    def runs(self) -> list[Execution]:
        return self.binding.runs(self.node)

    @property
    def library(self) -> str | None:
        """The package that the called function was imported from."""
        root = ast.unparse(self.node.func).partition(".")[0] if isinstance(self.node, ast.Call) else ""
        return canonical(self.script.imports[root]).partition(".")[0] if root in self.script.imports else None

    @property
    def gives_the_result(self) -> bool:
        """Whether the expression's value is the blamed op's result.

        A call into a library's own code may return anything, such as a model's outputs by name.
        """
        return self.failing.in_library or self.failing.finding.library is None

    @property
    def dialect(self) -> str:
        """The framework in which a patch is spelled. Keras code is patched in Keras, whatever its back end."""
        if self.written_in:
            return self.written_in
        backend, keras = self.failing.backend.name, KERAS.name
        imported = {canonical(name).partition(".")[0] for name in self.script.imports.values()}
        return keras if self.library == keras or (keras in imported and backend not in imported) else backend

    def at(self, node: Syntax) -> PatchSite:
        return PatchSite(self.failing, self.script, node)

    def arrays(self) -> list[tuple[ast.expr, Value, Array]]:
        """What each operand held, in each evaluation."""
        bound = [
            (child, value) for run in self.runs for child in self.operands if (value := self.binding.value(run, child))
        ]
        results = [run.result for run in self.runs if run.result]
        kept = self.failing.baseline([*results, *(value for _, value in bound)]).kept if bound else {}
        return [(child, value, kept[value]) for child, value in bound if value in kept]

    def guard(self, operand: int | ast.expr, name: str, *others: ast.expr, **settings: object) -> Wrap | None:
        """The part that wraps one operand in the form `name`, whose further operands are `others`.

        None where the form or the operand does not exist, or an operand cannot be written twice.
        """
        child = operand if isinstance(operand, ast.expr) else next(iter(self.operands[operand:]), None)
        text = form(self.dialect, name, **settings)
        return self.guard_as(child, text, *others) if child and text else None

    def guard_as(self, operand: ast.expr, text: str, *others: ast.expr) -> Wrap | None:
        """As `guard`, from the text of a form. One of `others` that cannot be written again is first given a name."""
        if expressions.is_literal(operand) or isinstance(operand, ast.Starred) or not _may_fill(text, [operand]):
            return None
        wrap = Wrap(self.script, self.node, operand, text, others)
        if all(map(expressions.can_repeat, others)):
            return wrap
        wrap.name = next(self.script.free_names("prediction"))
        return wrap if len(others) == 1 and _always_runs(self.script, others[0]) else None

    def reduction(
        self, operand: ast.expr, name: str, like: ast.AST | None = None, **settings: object
    ) -> Rewrite | None:
        """The part that replaces the expression with the form `name`, which reduces `operand` as a call does.

        That call is `like`, or else this one. None unless its further arguments, such as the axis, are all literals.
        """
        options = expressions.options(self.script, like or self.node)
        return None if options is None else self.rewrite([operand], name, options=options, **settings)

    def rewrite(self, operands: list[ast.expr], name: str, **settings: object) -> Rewrite | None:
        """The part that replaces the expression with the form `name` of `operands`, if it can be written."""
        text = form(self.dialect, name, **settings)
        return self.rewrite_as(operands, text) if text else None

    def rewrite_as(self, operands: list[ast.expr], text: str) -> Rewrite | None:
        """As `rewrite`, from the text of a form.

        A lone operand that cannot be written again, or whose variables have changed since, is first given a name.
        """
        script, node, inside = self.script, self.node, set(ast.walk(self.node))
        if not isinstance(node, ast.expr):
            return None
        moved = [operand for operand in operands if operand not in inside]
        can_move = all(expressions.can_repeat(operand) and script.means_the_same(operand, node) for operand in moved)
        if can_move and _may_fill(text, operands):
            return Rewrite(script, node, text, operands)
        first, *more = operands
        if more or not _always_runs(script, first):
            return None
        return Rewrite(script, node, text, operands, next(script.free_names("values")))


def _always_runs(script: EditableFile, node: ast.expr) -> bool:
    """Whether an expression is evaluated exactly once, whenever its statement runs."""
    outers = itertools.takewhile(lambda outer: not isinstance(outer, ast.stmt), script.around(node))
    return not any(isinstance(outer, _CONDITIONAL) for outer in outers) and not hasattr(script.statement(node), "body")


def _may_fill(text: str, operands: list[ast.expr]) -> bool:
    """Whether each operand that the form uses twice can be written twice."""
    holes = re.findall(r"\b_(\d)\b", text)
    return all(holes.count(str(i)) < 2 or expressions.can_repeat(operand) for i, operand in enumerate(operands))
