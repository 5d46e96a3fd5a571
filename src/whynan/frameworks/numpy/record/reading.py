"""Work out an expression of the user's from the variables of its frame, op by op.

None of the user's Python is run: no function, property, `__getitem__` or operator of theirs. NumPy only ever gets
numbers and read-only copies of plain arrays. Whatever would need more is `Unreadable`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from whynan import source
from whynan.frameworks.numpy.record import calls
from whynan.model.finding import Location
from whynan.model.trace import Op, Source, Value
from whynan.ops.vocabulary import ELEMENTWISE
from whynan.runtime.guard import belongs_to_program

MAX_ELEMENTS = 2**22  # of an array that is looked through for a NaN
_PLAIN = (int, float, bool, str, slice, type(None), type(...))
_SEQUENCES = (list, tuple)

Given = dict[Value, Any]


class Unreadable(Exception):
    """The expression cannot be worked out without running the user's code, or without holding too much memory."""


class _Method(NamedTuple):
    owner: Any
    name: str


def is_numeric(thing: object) -> bool:
    """Whether it is a plain array or NumPy scalar of real numbers. A subclass may have methods of the user's."""
    kind = type(thing)
    is_numpys = kind in (np.ndarray, np.memmap) or (issubclass(kind, np.generic) and kind.__module__ == "numpy")
    return is_numpys and np.asarray(thing).dtype.kind in "fiub"


@dataclass
class Graph:
    """The ops that have been worked out, with the contents of each value."""

    room: int  # how many more elements it may hold
    arrays: Given = field(default_factory=dict)
    functions: dict[Op, Callable[[Given], Any]] = field(default_factory=dict)  # in the order in which they ran
    # The operands that were not finite when they were read, each with the expression that gave it.
    spoiled: list[tuple[ast.AST, Any]] = field(default_factory=list)

    @property
    def has_read_a_nan(self) -> bool:
        return any(np.isnan(array).any() for _, array in self.spoiled)

    def hold(self, array: Any) -> Value:
        """Keep a read-only copy, so that neither the program nor a call with `out=` can change it."""
        if array.size > self.room:
            raise Unreadable
        self.room -= array.size
        copy = np.array(array)
        copy.flags.writeable = False
        value = Value(copy.shape, copy.dtype.name)
        self.arrays[value] = copy[()]
        return value

    def operand(self, thing: Any, node: ast.AST) -> Any:
        """Turn what `node` gave into something that NumPy may be called with: plain data, with values for arrays."""
        if type(thing) in _SEQUENCES and len(thing) <= self.room:
            return type(thing)(self.operand(item, node) for item in thing)
        if is_numeric(thing):
            value: Any = self.hold(thing)
            # An infinite operand is only diagnosed where it was put there on purpose.
            value.source = Source("constant" if np.isinf(thing).any() else "buffer", ast.unparse(node))
        elif type(thing) in (Value, *_PLAIN) or (type(thing) is type and thing.__module__ in ("numpy", "builtins")):
            value = thing
        else:
            raise Unreadable
        if (value is not thing or type(thing) is float) and not np.isfinite(thing).all():
            self.spoiled.append((node, self.arrays.get(value, thing)))
        return value

    def apply(self, known: calls.Known, location: Location, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Call a function on operands, and add it to the graph if it computes numbers from any value."""
        name, function = known

        def compute(given: Given) -> Any:
            named = {key: _filled(item, given) for key, item in keywords.items()}
            return function(*_filled(arguments, given), **named)

        result = compute(self.arrays)
        by_keyword = list(_values(list(keywords.values())))
        inputs: list[Value | float] = [*_values(arguments), *by_keyword]
        if not inputs or not is_numeric(result):
            return result
        if name in ELEMENTWISE and all(type(item) in (Value, int, float) for item in arguments):
            inputs = [item if type(item) is Value else float(item) for item in arguments] + by_keyword
        value = self.hold(result)
        op = Op(name, inputs, [value], "forward", location)
        if name in calls.REDUCTIONS:
            axis = arguments[1] if len(arguments) > 1 and name != "norm" else keywords.get("axis")
            op.attrs = {"axis": axis, "correction": keywords.get("ddof", 0)}
        self.functions[op] = compute
        return value


def _values(operand: Any) -> Iterator[Value]:
    if type(operand) is Value:
        yield operand
    elif type(operand) in _SEQUENCES:
        for item in operand:
            yield from _values(item)


def _filled(operand: Any, given: Given) -> Any:
    if type(operand) in _SEQUENCES:
        return type(operand)(_filled(item, given) for item in operand)
    return given[operand] if type(operand) is Value else operand


class Reader:
    """Reads the expressions of one frame into a graph. Use it under `compat.silence`."""

    def __init__(self, frame: FrameType, graph: Graph) -> None:
        self.results: dict[ast.AST, Any] = {}  # what each expression gave. One that is known already may be put in
        self._graph, self._code = graph, frame.f_code
        self._variables = ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)

    def read(self, node: ast.AST) -> Any:
        """Give a `Value` for what was computed, and the program's own object for what was only looked up."""
        if node not in self.results:
            try:
                self.results[node] = self._evaluate(node)
            except Exception as error:
                if belongs_to_program(error):
                    raise
                raise Unreadable from error
        return self.results[node]

    def numbers_in(self, node: ast.AST) -> Iterator[tuple[ast.AST, Any]]:
        """Yield the arrays and floats that an expression looks up, as far as they are readable and of modest size."""
        found: Any = None
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            with contextlib.suppress(Unreadable):
                found = self.read(node)
        if type(found) is float or is_numeric(found):
            if np.size(found) <= MAX_ELEMENTS:
                yield node, found
        elif type(found) is not int:
            for child in ast.iter_child_nodes(node):
                yield from self.numbers_in(child)

    def _evaluate(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._variables[node.id]
            case ast.Tuple() | ast.List():
                return (list if isinstance(node, ast.List) else tuple)(map(self.read, node.elts))
            case ast.Slice():
                bounds = (node.lower, node.upper, node.step)
                return slice(*(bound and self._plain(bound) for bound in bounds))
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript():
                return self._item(node)
            case ast.Call():
                return self._call(node)
            case ast.UnaryOp(sign, operand):
                return self._apply(calls.OPERATORS[type(sign)], node, [operand])
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return self._apply(calls.OPERATORS[type(sign)], node, [left, right])
            # An array has been overwritten with the result by the time that NumPy reports the error.
            case ast.AugAssign(left, sign, right) if type(self.read(left)) not in (np.ndarray, np.memmap):
                return self._apply(calls.OPERATORS[type(sign)], node, [left, right])
        raise Unreadable

    def _operand(self, node: ast.AST) -> Any:
        return self._graph.operand(self.read(node), node)

    def _plain(self, node: ast.AST) -> Any:
        return _filled(self._operand(node), self._graph.arrays)

    def _apply(self, known: calls.Known, node: Any, arguments: list[Any], keywords: Any = ()) -> Any:
        named = {keyword.arg: self._operand(keyword.value) for keyword in keywords}
        operands = list(map(self._operand, arguments))
        return self._graph.apply(known, source.span_of(node, self._code), operands, named)

    def _attribute(self, node: ast.Attribute) -> Any:
        owner = self.read(node.value)
        if type(owner) is not Value and not is_numeric(owner):
            return inspect.getattr_static(owner, node.attr)  # a property is given as it is, and is no operand
        if node.attr in ("shape", "size", "ndim"):
            return getattr(_filled(owner, self._graph.arrays), node.attr)
        if node.attr == "T":
            return self._apply(("move", np.transpose), node, [node.value]) if type(owner) is Value else owner.T
        return _Method(node.value, node.attr)

    def _item(self, node: ast.Subscript) -> Any:
        """A batch is cut from the program's own array, so that a data set is never copied or read whole."""
        owner = self.read(node.value)
        if type(owner) is Value:
            return self._apply(("index", operator.getitem), node, [node.value, node.slice])
        if type(owner) in (*_SEQUENCES, dict) or is_numeric(owner):
            return owner[self._plain(node.slice)]
        raise Unreadable

    def _call(self, node: ast.Call) -> Any:
        function = self.read(node.func)
        if type(function) is _Method and function.name in calls.PURE:
            method = calls.op_name(function.name), functools.partial(_call_method, function.name)
            return self._apply(method, node, [function.owner, *node.args], node.keywords)
        if function is len and is_numeric(array := self.read(node.args[0])):
            return len(array)  # without a copy
        if known := calls.known(function):
            return self._apply(known, node, node.args, node.keywords)
        raise Unreadable


def _call_method(name: str, owner: Any, *arguments: Any, **keywords: Any) -> Any:
    return getattr(owner, name)(*arguments, **keywords)
