"""One birth with its operands at hand, and the words to speak of them."""

from __future__ import annotations

import ast
import functools
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.numbers import Index, broadcast_index, first, is_float, limits, peak, scalar, show_index
from whynan.model.trace import Op, Value
from whynan.ops.naming import name_of
from whynan.ops.spec import Kind, OpSpec
from whynan.ops.table import OPS, power, spec_of
from whynan.ops.vocabulary import ELEMENTWISE
from whynan.source.syntax import expression_at

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ROLES = {
    "div": ("the numerator", "the divisor"),
    "mod": ("the numerator", "the divisor"),
    "pow": ("the base", "the exponent"),
}
_MAX_NAME = 48
_ROUNDING = 0.05  # more than any kernel is out by


@dataclass
class Reason:
    """A cause, with the words for this instance of it."""

    cause: str
    what: str  # the subject of the title, such as "log(0)"
    why: str
    culprit: int | None = None  # the operand whose value is worth following upstream
    may_be_rounding: bool = True  # whether that operand's value in float64 is worth a run of the step


@dataclass
class Birth:
    """The elements of `value` that `op` made non-finite, with the contents of its operands and their neighbours.

    `born` is a mask of those elements. A cause's rule is given one of these, and nothing else.
    """

    op: Op
    value: Value
    born: Array
    arrays: dict[Value, Array]
    reference: Callable[[], Array | None] = lambda: None  # computes the op alone, in float64 on the CPU

    @property
    def index(self) -> Index:
        """The element that stands for all that were born."""
        return first(self.born)

    @property
    def spec(self) -> OpSpec:
        return power(self.at(1) or 0) if self.op.name == "pow" else spec_of(self.op.name)

    @property
    def argument(self) -> float | None:
        """The element that the op's domain and poles speak of."""
        return self.at(self.spec.operand) if self.op.name in ELEMENTWISE else None

    @property
    def elements(self) -> list[float]:
        """Each operand's element that went into the born one, without those that are not at hand."""
        return [element for element in map(self.at, range(len(self.op.inputs))) if element is not None]

    @property
    def result(self) -> float:
        return scalar(self.arrays[self.value][self.index])

    @property
    def divisor(self) -> int | None:
        """The position of an operand that is 0 and is divided by."""
        return self.spec.operand if Kind.DIVISION in self.spec.kind and self.argument == 0 else None

    @property
    def peaks(self) -> list[float]:
        """The largest magnitude in each floating-point operand."""
        return [peak(array) for array in self._floats()]

    @property
    def has_huge_operand(self) -> bool:
        """Whether squares or sums of the operands could pass the dtype's range inside a kernel."""
        room = float(limits(self.value.dtype).max)
        return any(peak(array) > math.sqrt(room / max(array.size, 1)) for array in self._floats())

    def _floats(self) -> list[Array]:
        return [self.arrays[value] for value in self.op.operands if value in self.arrays and is_float(value.dtype)]

    @property
    def adds_up(self) -> bool:
        """False if the operands at hand cannot have given the result. Then they must not be shown."""
        function, arguments = _ufunc(self.op.name), self.elements
        is_real = "float" in self.value.dtype and all("complex" not in value.dtype for value in self.op.operands)
        if not (function and function.nin == len(self.op.inputs) == len(arguments) and is_real):
            return True
        facts = limits(self.value.dtype)
        room, tiny, result = float(facts.max), float(facts.smallest_normal), self.result
        # A kernel may round its operands to the result's dtype, and may flush the smallest to 0.
        narrowed = [0.0 * x if abs(x) < tiny else x * math.inf if abs(x) > room else x for x in arguments]
        for expected in (float(function(*arguments)), float(function(*narrowed))):
            if not math.isfinite(result) and not abs(expected) < room / 4:
                return True
            error = _ROUNDING * (abs(result) + (peak(np.array(arguments)) if self.op.name in ("add", "sub") else 0))
            if math.isfinite(result) and abs(expected - result) <= error + tiny:
                return True
        return False

    @functools.cached_property
    def exact(self) -> Array | None:
        """The born elements as float64 gives them, if the framework can tell."""
        exact = self.reference()
        return None if exact is None or exact.shape != self.born.shape else exact[self.born]

    @property
    def is_finite_in_float64(self) -> bool:
        return self.exact is not None and bool(np.isfinite(self.exact).all())

    @property
    def has_no_row(self) -> bool:
        """Whether nothing is known of the op. That of a gradient is judged by its forward op."""
        return self.op.name not in OPS and self.op.phase != "backward"

    def array(self, position: int) -> Array | None:
        if position >= len(self.op.inputs):
            return None
        operand = self.op.inputs[position]
        return self.arrays.get(operand) if isinstance(operand, Value) else np.asarray(operand)

    def index_in(self, position: int) -> Index | None:
        array = self.array(position)
        return None if array is None else broadcast_index(self.index, array.shape)

    def at(self, position: int) -> float | None:
        """The operand's element that went into the born one, for an elementwise op."""
        array, index = self.array(position), self.index_in(position)
        return None if array is None or index is None else scalar(array[index])

    def name(self, position: int) -> str:
        """The operand as the user wrote it, or else by its role."""
        if written := written_operands(self.op)[position : position + 1]:
            return written[0]
        roles = _ROLES.get(self.op.name, ("the argument",) if len(self.op.inputs) == 1 else ())
        return roles[position] if position < len(roles) else f"operand {position + 1}"

    def element(self, position: int) -> str:
        name, index = self.name(position), show_index(self.index_in(position) or ())
        if name.isidentifier():
            return f"`{name}{index}`"
        name = name if name.startswith(("the ", "operand ")) else f"`{name}`"
        return f"{name} at {index}" if index else name


def _ufunc(name: str) -> np.ufunc | None:
    """NumPy's function for an elementwise op, if it has one. Frameworks differ on the sign of `mod`."""
    if name not in ELEMENTWISE or name == "mod":
        return None
    found = (getattr(np, spelling, None) for spelling in (name, re.sub("^a", "arc", name), *spec_of(name).synonyms))
    return next((function for function in found if isinstance(function, np.ufunc)), None)


def place(op: Op, beside: Op | None = None) -> str:
    """ " on line 30", with the file too if it is not that of `beside`. Inside a library, that library's own line."""
    if op.library and beside and beside.library:
        return f" at {os.path.basename(op.library.file)}:{op.library.line}"
    if op.location is None:
        return ""
    if beside and beside.location and beside.location.file != op.location.file:
        return f" at {op.location.file}:{op.location.line}"
    return f" on line {op.location.line}"


def written_operands(op: Op) -> list[str]:
    """The source text of each operand, if the underlined expression is this very op; otherwise nothing."""
    expression = expression_at(op.location)
    if op.name not in ELEMENTWISE or op.forward or name_of(expression) != op.name:
        return []
    match expression:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            nodes = [left, right]
        case ast.Call(ast.Attribute(owner), arguments) if len(arguments) < len(op.inputs):
            nodes = [owner, *arguments]
        case ast.Call(args=arguments):
            nodes = arguments
        case _:
            return []
    texts = [ast.unparse(operand) for operand in nodes]
    if len(texts) != len(op.inputs) or any(len(text) > _MAX_NAME for text in texts):
        return []
    if op.name in ("add", "mul") and isinstance(nodes[0], ast.Constant) and isinstance(op.inputs[0], Value):
        texts.reverse()  # `2 * x` runs as `x * 2`
    return texts
