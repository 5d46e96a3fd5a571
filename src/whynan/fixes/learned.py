"""A learned value that must be positive, such as a variance, and that nothing keeps so."""

from __future__ import annotations

import ast

from whynan.analysis.graph import role_of
from whynan.fixes import expressions, sizes
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, Part, Reassign, Rewrite, Wrap, offer
from whynan.fixes.spelling import form, literal
from whynan.model.trace import Op, Value
from whynan.ops.naming import name_of
from whynan.ops.spec import NON_NEGATIVE
from whynan.ops.table import spec_of
from whynan.ops.vocabulary import LAYERS, MOVES

_REACH = 8
_POSITIVE = ("scale", "rate", "concentration")
_FROM_THE_START = "it changes what the model predicts, so train again from the start"


def is_unbounded(value: Value | float, reach: int = _REACH) -> bool:
    """Whether it is a weight or a layer's output, at most shifted and scaled by plain numbers."""
    if not isinstance(value, Value) or not reach:
        return False
    op = value.producer
    if op is None:
        return role_of(value) == "weight"
    computed = [v for v in op.operands if "float" in v.dtype and role_of(v) != "constant"]
    free = [is_unbounded(operand, reach - 1) for operand in computed]
    if op.name in LAYERS:
        return any(free)
    return op.name in MOVES | {"index", "cast", "add", "sub", "mul"} and bool(free) and all(free)


def made_positive(site: PatchSite, op: Op) -> Candidates:
    """Pass the argument of a root or a logarithm through softplus, for all that reads it."""
    if spec_of(op.name).domain != NON_NEGATIVE and op.name != "pow":
        return
    if op.name == "log" and name_of(site.script.parent(site.node)) in ("nll_loss", "nllloss"):
        # Softplus would make the step finite, and leave a loss that falls without bound.
        part = site.rewrite(site.operands[:1], "log_softmax", axis=1)
        yield from offer("These are logits, not probabilities: take their log_softmax", part, reshapes=True)
        return
    softplus, node = form(site.dialect, "softplus"), _value_of(site)
    if softplus and node is not None:
        text = f"{softplus} + {literal(max(sizes.floor(site.failing.dtype), 1e-6))}"
        title = f"Make `{ast.unparse(node)}` positive with softplus"
        parts = _for_all_readers(site, node, text)
        yield from offer(title, *parts, caveat=_FROM_THE_START, reshapes=True)


def _value_of(site: PatchSite) -> ast.expr | None:
    """The argument without the plain numbers in it, or else the parameter of the distribution that is called."""
    script, node = site.script, site.node
    if site.spec.domain == NON_NEGATIVE or site.name == "pow":
        argument = site.operands[site.spec.operand]
        while isinstance(argument, ast.BinOp) and not all(map(_varies, (argument.left, argument.right))):
            argument = argument.left if _varies(argument.left) else argument.right
        return argument
    method = node.func if isinstance(node, ast.Call) else None
    made = script.definition(method.value) if isinstance(method, ast.Attribute) else None
    if not isinstance(made, ast.Call):
        return None
    named = [keyword.value for keyword in made.keywords if keyword.arg in _POSITIVE]
    return next(iter(named + made.args[-1:]), None)


def _varies(node: ast.expr) -> bool:
    names = (ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    return any(not name.lower().endswith(("pi", "eps", "epsilon", "math", "np", "torch")) for name in names)


def _for_all_readers(site: PatchSite, node: ast.expr, text: str) -> list[Part]:
    """The parts that give every reader of an expression the form `text` of it."""
    script = site.script
    if isinstance(node, ast.Name) and script.setter(node):
        return [Reassign(script, node, site.node, text)]
    uses = [use for use in ast.walk(script.scope(node)) if isinstance(use, ast.expr) and expressions.same(use, node)]
    if site.at(node).runs:
        return [Rewrite(script, use, text, [use]) for use in uses]
    readers = {use: script.reader(use) for use in uses}
    return [Wrap(script, reader, use, text) for use, reader in readers.items() if site.at(reader).runs or use is node]
