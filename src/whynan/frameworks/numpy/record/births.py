"""What is kept of a floating-point error: the expression that made the value, and where the value was put.

NumPy reports a NaN or an infinity when it is made, and never when it is passed on. Most are harmless. So a birth is
only recorded here, and is diagnosed if a symptom shows later.
"""

from __future__ import annotations

import ast
import contextlib
import math
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from whynan import source
from whynan.frameworks.numpy.record import calls
from whynan.frameworks.numpy.record.reading import Graph, Reader, Unreadable
from whynan.model.finding import Location
from whynan.model.state import WeightState
from whynan.model.trace import Value
from whynan.source import syntax

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)
_ROOM_FOR_AN_EXAMPLE = 3

# Where the operands cannot be read, the kind of error and the op still tell the cause. For each pair, or else each
# kind, this holds an example of the same fault, which is diagnosed in the place of the real op.
_EXAMPLES: dict[str, tuple[Any, ...]] = {
    "divide log": (np.log, 0.0),
    "divide": (np.divide, 1.0, 0.0),
    "over": (np.multiply, 1e200, 1e200),
    "invalid div": (np.divide, 0.0, 0.0),
    "invalid mean": (np.mean, []),
    "invalid var": (np.var, []),
    **dict.fromkeys(("invalid sqrt", "invalid log", "invalid pow", "invalid aco", "invalid asi"), (np.sqrt, -1.0)),
    "invalid": (np.subtract, math.inf, math.inf),
}


class Place(NamedTuple):
    """A frame of the user's, and what it is doing."""

    frame: FrameType
    file: syntax.SourceFile
    location: Location
    node: ast.AST  # the expression, or else the statement. A `pass` stands in where there is no source

    @classmethod
    def of(cls, frame: FrameType, offset: int) -> Place:
        file, location = syntax.parsed(frame.f_code.co_filename), source.locate(frame.f_code, offset)
        return cls(frame, file, location, file.node_at(location) or file.statement_at(location.line) or ast.Pass())

    @property
    def statement(self) -> ast.stmt:
        return self.file.statement(self.node)

    @property
    def loops(self) -> list[Any]:
        """The loops that the frame is in, outermost first."""
        loops: list[ast.AST] = []
        for outer in self.file.around(self.node):
            if isinstance(outer, syntax.SCOPES):
                break
            if isinstance(outer, _LOOPS):
                loops.insert(0, outer)
        return loops


def user_stack(frame: FrameType) -> list[Place]:
    """The user's frames from `frame` outwards, innermost first."""
    frames = (outer for outer, _ in traceback.walk_stack(frame))
    return [Place.of(outer, outer.f_lasti) for outer in frames if source.is_user_file(outer.f_code.co_filename)]


class Pass(NamedTuple):
    """How far the outermost counting loop has got. No framework marks the steps, so this stands for the step."""

    number: int
    counter: str
    line: int


def current_pass(stack: list[Place]) -> Pass | None:
    for place in reversed(stack):
        for loop in place.loops:
            match loop:
                case ast.For(ast.Name(counter), ast.Call()) if type(count := place.frame.f_locals.get(counter)) is int:
                    return Pass(count, counter, loop.lineno)
    return None


@dataclass(eq=False, kw_only=True)
class Birth:
    """A non-finite value that outlived the statement in which it was made. It holds no frame."""

    error: str  # "divide", "over" or "invalid"
    op: str
    location: Location
    node: ast.AST  # of the op
    graph: Graph
    is_example: bool  # the operands could not be read, so the graph starts with one of `_EXAMPLES`
    end: Value  # the last value that could be worked out from it
    statement: ast.stmt
    files: set[syntax.SourceFile]
    step: Pass | None
    is_in_a_loop: bool
    is_exempt: bool = False

    @property
    def is_nan(self) -> bool:
        return bool(np.isnan(self.graph.arrays[self.end]).any())


@dataclass
class Sighting:
    """A non-finite value, where it showed."""

    description: str  # what was seen, as a clause
    outcome: str  # the end of the finding's title
    is_nan: bool
    reads: list[ast.AST]  # the expressions that held it
    birth: Birth | None = None  # the one that it is known to come from
    weights: WeightState = WeightState.UNKNOWN


def record(error: str, op: str, stack: list[Place], room: int) -> Birth | None:
    """Work out the failing op, and the rest of the expression around it. Returns None if that comes out finite."""
    place, graph = stack[0], Graph(room)
    reader = Reader(place.frame, graph)
    failing, end = _failing_op(place, reader, graph)
    is_example = end is None
    if is_example:
        graph = Graph(room + _ROOM_FOR_AN_EXAMPLE)
        reader = Reader(place.frame, graph)
        end = reader.results[failing] = _example(error, op, graph, place.location)
    with contextlib.suppress(Unreadable):  # it ends at the statement, at the latest
        for outer in place.file.around(failing):
            if not isinstance(outer, ast.keyword) and type(result := reader.read(outer)) is Value:
                end = result
            if np.isfinite(graph.arrays[end]).all():
                return None
    return Birth(
        error=error,
        op=op,
        location=place.location,
        node=failing,
        statement=place.statement,
        graph=graph,
        is_example=is_example,
        end=end,
        files={place.file for place in stack},
        step=current_pass(stack),
        is_in_a_loop=any(place.loops for place in stack),
    )


def _failing_op(place: Place, reader: Reader, graph: Graph) -> tuple[ast.AST, Any]:
    """The node of the op, with its result if that can be read.

    Python 3.10 only knows the line of an instruction. There it is the innermost op of the line that gives a
    non-finite result without having been given a NaN.
    """
    is_exact = place.location.column is not None
    for node in [place.node] if is_exact else reversed(place.file.nodes_on(place.location)):
        with contextlib.suppress(Unreadable):
            result = reader.read(node)
            if type(result) is not Value:
                continue
            if is_exact or not (graph.has_read_a_nan or np.isfinite(graph.arrays[result]).all()):
                return node, result
    return place.node, None


def _example(error: str, op: str, graph: Graph, location: Location) -> Any:
    function, *numbers = _EXAMPLES.get(f"{error} {op}") or _EXAMPLES.get(f"{error} {op[:3]}") or _EXAMPLES[error]
    operands = [graph.operand(np.array(number), ast.Constant(number)) for number in numbers]
    return graph.apply((calls.op_name(function.__name__), function), location, operands, {})
