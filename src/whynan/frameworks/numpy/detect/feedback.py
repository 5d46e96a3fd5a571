"""Tell whether a NaN has got into the state that a loop carries along.

Nothing in NumPy marks weights or an update. What can be seen is that a NaN comes back: an operand of the very op that
made it is NaN throughout, the next time and every time after that. A metric that is NaN never does so. In a sweep it
stops when the next trial starts, so the NaN must also outlast a pass of the outermost loop.

NumPy is silent about a NaN that it passes on. So for a short while after a birth, a trace function reads those operands
whenever their line is reached. It changes nothing, and steps aside for a debugger or a coverage tool.
"""

from __future__ import annotations

import ast
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import numpy as np

from whynan.frameworks.numpy import compat
from whynan.frameworks.numpy.record.births import Birth, Place
from whynan.frameworks.numpy.record.reading import MAX_ELEMENTS, Graph, Reader
from whynan.runtime.session import Session

_TIMES = 8  # in a row. Fewer could be a run of gaps in the data
_MISSES = 3  # a NaN may take a few passes to spread
_PATIENCE = 5000  # calls and lines to wait for the NaN to come back

Lines = list[tuple[CodeType, int]]  # a stack, without its frames


@dataclass(eq=False)
class _Wait:
    """For the NaN of one birth to come back."""

    birth: Birth
    code: CodeType
    loop: Any  # the outermost on the stack
    loop_frame: FrameType
    has_gone_round: bool = False
    times: int = 0
    misses: int = 0


class Feedback:
    def __init__(
        self, session: Session, block_start: Lines, came_back: Callable[[Birth, ast.AST, FrameType], None]
    ) -> None:
        self._session, self._block_start, self._came_back = session, block_start, came_back
        self._waits: list[_Wait] = []
        self._patience = 0
        self._tracer = compat.tracing(self._trace)

    def wait_for(self, birth: Birth, stack: list[Place]) -> None:
        """Start to look whether a NaN that was just born comes back to its op.

        Without columns, as on Python 3.10, the op's operands cannot be told from a running total beside them.
        """
        loops = ((place.frame, loop) for place in reversed(stack) for loop in place.loops)
        outermost, loop = next((pair for pair in loops if not self._holds_the_block(*pair)), (None, None))
        if outermost is None or birth.location.column is None or sys.gettrace() not in (None, self._tracer):
            return
        self._waits.append(_Wait(birth, stack[0].frame.f_code, loop, outermost))
        self._patience = _PATIENCE
        stack[0].frame.f_trace = outermost.f_trace = self._tracer
        sys.settrace(self._tracer)

    def _holds_the_block(self, frame: FrameType, loop: Any) -> bool:
        """Whether a loop lies around the `watch` block, so that it cannot go round while whynan watches."""
        return any(code is frame.f_code and loop.lineno <= line <= loop.end_lineno for code, line in self._block_start)

    def stop(self) -> None:
        self._waits = []
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_trace is self._tracer:
                frame.f_trace = None

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        self._patience -= 1
        for wait in list(self._waits):
            if frame is wait.loop_frame:
                self._follow_loop(wait, frame, event)
            if event == "line" and frame.f_code is wait.code and frame.f_lineno == wait.birth.location.line:
                self._look(wait, frame)
        if not self._waits or self._patience < 0:
            self.stop()
            return None
        return self._tracer if event != "call" or any(frame.f_code is wait.code for wait in self._waits) else None

    def _follow_loop(self, wait: _Wait, frame: FrameType, event: str) -> None:
        if event == "return" or not wait.loop.lineno <= frame.f_lineno <= wait.loop.end_lineno:
            self._end(wait)
        elif event == "line" and frame.f_lineno == wait.loop.lineno:
            wait.has_gone_round = True

    def _look(self, wait: _Wait, frame: FrameType) -> None:
        operand = None
        with self._session.guard("reading a NumPy operand"), compat.silence():
            numbers = Reader(frame, Graph(MAX_ELEMENTS)).numbers_in(wait.birth.node)
            operand = next((node for node, array in numbers if _is_all_nan(array)), None)
        if operand is None:
            wait.times, wait.has_gone_round, wait.misses = 0, False, wait.misses + 1
            if wait.misses > _MISSES:
                self._end(wait)
            return
        wait.times, self._patience = wait.times + 1, _PATIENCE
        if wait.times >= _TIMES and wait.has_gone_round:
            self.stop()
            self._came_back(wait.birth, operand, frame)

    def _end(self, wait: _Wait) -> None:
        self._waits = [other for other in self._waits if other is not wait]


def _is_all_nan(array: Any) -> bool:
    """A single number does not count, as a series may well have many gaps in a row."""
    return np.size(array) > 1 and bool(np.isnan(array.flat[0]) and np.isnan(array).all())
