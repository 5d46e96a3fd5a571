"""Reading an expression as mathematics, however a framework spells it."""

from __future__ import annotations

import ast
import math
import re

from whynan.fixes.script import EditableFile
from whynan.ops.naming import name_of
from whynan.ops.spec import REALS
from whynan.ops.table import spec_of
from whynan.ops.vocabulary import ELEMENTWISE, REDUCTIONS, SOFTMAXES, names

MATHEMATICS = ELEMENTWISE | REDUCTIONS | SOFTMAXES | {"matmul"}
_METHODS = MATHEMATICS | names("masked_fill float half double to astype reshape view flatten unsqueeze squeeze")
_PURE = _METHODS | names(
    "all any isnan isfinite is_nan is_finite equal not_equal eq ne gt lt bool len boolean_mask gather"
)
_NOT_TENSORS = ("self", "cls")


def can_fail(node: ast.AST | None) -> bool:
    """Whether the operation makes NaN or Inf from ordinary numbers, as a product or a sum does not."""
    spec = spec_of(name_of(node))
    return bool(spec.poles or spec.overflow or spec.domain != REALS or spec.name in ("pow", "mean", "std", "var"))


def receiver(script: EditableFile, node: ast.AST) -> ast.expr | None:
    """The tensor whose method is called."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and name_of(node) in _METHODS):
        return None
    root = owner = node.func.value
    while isinstance(root, ast.Attribute):
        root = root.value
    is_module = isinstance(root, ast.Name) and root.id not in script.variables
    return None if is_module or ast.unparse(owner) in _NOT_TENSORS else owner


def operands(script: EditableFile, node: ast.AST) -> list[ast.expr]:
    """In mathematical order, with the values of keywords last."""
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.AugAssign):
        return [node.target, node.value]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    if isinstance(node, ast.Call):
        return [*filter(None, [receiver(script, node)]), *node.args, *(keyword.value for keyword in node.keywords)]
    return []


def options(script: EditableFile, node: ast.AST, after: int = 1) -> str | None:
    """A call's further arguments, each after a comma. None unless they are all literals."""
    rest = operands(script, node)[after:]
    if not all(map(is_literal, rest)):
        return None
    written = (outer if isinstance(outer := script.parent(child), ast.keyword) else child for child in rest)
    return "".join(f", {ast.unparse(argument)}" for argument in written)


def axis_of(script: EditableFile, node: ast.AST) -> int | None:
    """The axis that a reduction or a softmax names with a literal."""
    for position, child in enumerate(operands(script, node)[1:]):
        outer = script.parent(child)
        if outer.arg in ("dim", "axis") if isinstance(outer, ast.keyword) else position == 0:
            return int(axis) if (axis := number(child)) is not None and math.isfinite(axis) else None
    return None


def same(one: ast.AST | None, other: ast.AST | None) -> bool:
    """Whether both are there, and are written alike."""
    return one is not None and other is not None and ast.dump(one) == ast.dump(other)


def is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return number(node) is not None
    return True


def number(node: ast.AST | None) -> float | None:
    """The value of a number that is written out, which includes the spellings of infinity."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return None if (inner := number(node.operand)) is None else -inner
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return float(node.value)  # type: ignore[arg-type]
    if isinstance(node, ast.Call | ast.Attribute):
        spelled = re.fullmatch(r"float\('([+-]?)inf(?:inity)?'\)|\w+\.inf", ast.unparse(node), re.IGNORECASE)
        return (-math.inf if spelled[1] == "-" else math.inf) if spelled else None
    return None


def can_repeat(node: ast.expr) -> bool:
    """Whether writing it a second time is harmless: it draws no random numbers and calls none of the user's code."""
    calls = [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]
    plain = all(name_of(call) in _PURE and not getattr(call.func, "attr", "").endswith("_") for call in calls)
    return plain and not any(isinstance(inner, ast.NamedExpr | ast.Await | ast.Yield) for inner in ast.walk(node))
