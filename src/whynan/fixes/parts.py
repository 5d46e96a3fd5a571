"""The kinds of change that a patch is made of. Each knows its text, and how to make the same change in a trial."""

from __future__ import annotations

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from whynan.fixes.binding import Binding, Execution
from whynan.fixes.script import Edit, EditableFile
from whynan.fixes.spelling import literal
from whynan.fixes.writing import filled, fitted, replacement, spell
from whynan.model.trace import Op, Value
from whynan.model.trial import Changes, Formula, TrialError
from whynan.source.syntax import Syntax

if TYPE_CHECKING:
    from whynan.model.trace import Array, Tensor


@dataclass
class Part(ABC):
    """One change to one file."""

    script: EditableFile
    alike: bool = field(default=False, kw_only=True)  # it repeats another part elsewhere, and need not have run

    @abstractmethod
    def edits(self) -> list[Edit]:
        """The change to the text. Raises `TrialError` where it cannot be written."""

    @abstractmethod
    def change(self, changes: Changes, binding: Binding) -> list[Execution]:
        """Add the same change to a trial's `changes`, and return the evaluations that it changes.

        There are none in code that is only run as a whole.
        """


@dataclass
class Candidate:
    """A patch that has not been tried yet, with what its judge must know of it."""

    title: str
    parts: Sequence[Part]
    caveat: str | None = None
    exact: bool = False  # it is what the code meant, so no other candidate or advice can be better
    reshapes: bool = False  # it is meant to change the sound values too, as softplus on a variance is
    stopgap: str | None = None  # why it is no cure, even if the step ends finite
    clamps: bool = False  # some elements then get no gradient
    familiar: bool = False  # people try it, so it is worth saying that it fails
    # For a change to a value from outside the step. It is then tried on the trace, with this visitor.
    replace: Callable[[Value, Tensor], Array | None] | None = None


Candidates = Iterator[Candidate]


def offer(title: str, *parts: Part | None, **marks: Any) -> Candidates:
    """A candidate, unless one of its parts could not be written."""
    if parts and all(parts):
        yield Candidate(title, list(filter(None, parts)), **marks)


def as_stopgap(why: str | None, candidates: Candidates) -> Candidates:
    """Mark the candidates as no cure, if there is a reason `why`."""
    for candidate in candidates:
        candidate.stopgap = candidate.stopgap or why
        yield candidate


def at_a_cost(caveat: str | None, candidates: Candidates) -> Candidates:
    """Give the candidates that have no caveat of their own this one."""
    for candidate in candidates:
        candidate.caveat = candidate.caveat or caveat
        yield candidate


@dataclass
class Wrap(Part):
    """Wraps one operand of an expression in a form, whose further operands are `others`."""

    node: Syntax
    operand: ast.expr
    form: str
    others: Sequence[ast.expr] = ()
    name: str | None = None  # for the only one of the others, if it cannot be written again

    def edits(self) -> list[Edit]:
        return _writing(self.script, self.operand, self.form, [self.operand, *self.others], self.name)

    def change(self, changes: Changes, binding: Binding) -> list[Execution]:
        function, runs = spell(self.script, self.form).function(1 + len(self.others)), binding.runs(self.node)
        for run in (run for run in runs if run.inputs):  # a loop may start from a constant
            value = _known(binding.value(run, self.operand))
            others = [_known(binding.value_behind(run, other)) for other in self.others]
            for op in (op for op in run.ops if value in op.operands):
                changes.arguments.setdefault(op, {})[value] = Formula(function, [value, *others])
        return runs


@dataclass
class Reassign(Part):
    """Passes a variable through a form as soon as it is set, so that all of its readers get the new value."""

    use: ast.Name
    reader: Syntax  # an expression that ran, and was computed from that use
    form: str

    def edits(self) -> list[Edit]:
        script, name, spelled = self.script, self.use.id, spell(self.script, self.form)
        setter = script.setter(self.use)
        text = f"{name} = " + re.sub(r"\b_0\b", name, spelled.text)
        if isinstance(setter, ast.FunctionDef):
            first = setter.body[ast.get_docstring(setter) is not None]
            return [script.line_before(first, text), *spelled.imports]
        if setter is None:
            raise TrialError("it is not certain where the variable is set")
        if script.definition(self.use) is setter.value:
            return _writing(script, setter.value, self.form, [setter.value])
        return [script.line_after(setter, text), *spelled.imports]

    def change(self, changes: Changes, binding: Binding) -> list[Execution]:
        function, runs = spell(self.script, self.form).function(1), binding.runs(self.reader)
        setter = self.script.setter(self.use)
        for value in {_known(binding.value_behind(run, self.use)) for run in runs}:
            for op in binding.readers(value, within=setter if isinstance(setter, ast.FunctionDef) else None):
                changes.arguments.setdefault(op, {})[value] = Formula(function, [value])
        return runs


@dataclass
class Rewrite(Part):
    """Puts a form in an expression's place. Its operands are parts of that expression, or of earlier ones."""

    node: ast.expr
    form: str
    operands: list[ast.expr]
    name: str | None = None  # for an operand that cannot be written again, and so gets a statement of its own

    def edits(self) -> list[Edit]:
        return _writing(self.script, self.node, self.form, self.operands, self.name)

    def change(self, changes: Changes, binding: Binding) -> list[Execution]:
        function, runs = spell(self.script, self.form).function(len(self.operands)), binding.runs(self.node)
        for run in runs:
            values = [_known(binding.value_behind(run, operand)) for operand in self.operands]
            changes.results[_known(run.result)] = Formula(function, values)
        return runs


@dataclass
class Renumber(Part):
    """Gives an operand that is a plain number another value."""

    node: Syntax
    operand: ast.expr
    old: float
    new: float

    def edits(self) -> list[Edit]:
        return [replacement(self.script, self.operand, literal(self.new), [])]

    def change(self, changes: Changes, binding: Binding) -> list[Execution]:
        runs = binding.runs(self.node)
        changes.numbers.update({op: (self.old, self.new) for run in runs for op in run.ops})
        return runs


@dataclass
class WithoutAutocast(Part):
    """Puts a statement in a block where PyTorch's autocast is off, on the device of one of its tensors."""

    statement: ast.stmt
    tensor: ast.expr

    def edits(self) -> list[Edit]:
        script, first = self.script, self.statement.lineno
        if hasattr(self.statement, "body"):
            raise TrialError("the statement cannot be indented")
        spelled = spell(script, "torch.autocast(_0.device.type, enabled=False)")
        opening = filled(script, spelled.text, [self.tensor])
        margin = script.margin(self.statement)
        indent = "\t" if "\t" in margin else "    "
        starts = [script.line_start(line) for line in range(first, (self.statement.end_lineno or first) + 1)]
        header = Edit(starts[0], starts[0], f"{margin}with {opening}:{script.newline}{indent}")
        return [header, *(Edit(start, start, indent) for start in starts[1:]), *spelled.imports]

    def change(self, changes: Changes, binding: Binding) -> list[Execution]:
        nodes = [node for node in ast.walk(self.statement) if isinstance(node, ast.expr | ast.stmt)]
        runs = [run for node in nodes for run in binding.runs(node)]
        changes.without_autocast.update(op for run in runs for op in run.ops)
        return runs


@dataclass
class Elsewhere(Part):
    """An edit to code that ran before the step, such as a constructor, and what it means for the step's ops."""

    edit: list[Edit]
    keywords: dict[Op, dict[str, Any]] = field(default_factory=dict)

    def edits(self) -> list[Edit]:
        return self.edit

    def change(self, changes: Changes, binding: Binding) -> list[Execution]:
        changes.keywords.update(self.keywords)
        return [Execution([op]) for op in self.keywords]


def _writing(
    script: EditableFile, node: ast.expr, form: str, operands: list[ast.expr], name: str | None = None
) -> list[Edit]:
    """The edits that put a form of `operands` in the place of `node`, and import what it needs.

    With a `name`, the last operand is assigned to that on the line before its own, and is not written again.
    """
    spelled = spell(script, form)
    text, edits = spelled.text, spelled.imports
    if name:
        named = operands[-1]
        text = re.sub(rf"\b_{len(operands) - 1}\b", name, text)
        assignment = f"{name} = " + fitted(f"{name} = ", script.text_of(named))
        edits.append(script.line_before(script.statement(named), assignment))
        if node not in script.around(named):
            edits.append(replacement(script, named, name, []))
    return [replacement(script, node, text, operands), *edits]


def _known(value: Value | None) -> Value:
    if value is None:
        raise TrialError("an operand of the expression was not found in the step")
    return value
