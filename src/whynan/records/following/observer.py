"""Watches the user's statements as they run, and notes each that leaves a variable not finite."""

from __future__ import annotations

import ast
import contextlib
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from whynan import source
from whynan.model.finding import Location
from whynan.records import objects
from whynan.records.following.gaps import UNREAD, Gaps, gaps_of
from whynan.records.following.statements import Statement
from whynan.records.tables import UNREADABLE
from whynan.source.syntax import parsed

_MAX_REMEMBERED = 1024
_MAX_TABLES = 64
_MAX_INPUTS = 64
_MAX_TEXTS = 256


@dataclass(eq=False)
class Run:
    """One run of a statement."""

    statement: Statement
    code: CodeType
    inputs: list[Spoiled]  # as they were before it
    words: set[str]  # the statement's own, and the texts that its variables held
    error: tuple[str, Location] | None = None  # as NumPy reported it


@dataclass(eq=False)
class Spoiled:
    """A value that is not finite. Without `made_by`, the observer did not see it made."""

    name: str
    gaps: Gaps
    made_by: Run | None = None


class Observer:
    """A trace function for this thread. It only reads, and it stops looking once its time is up."""

    def __init__(self, seconds: float, is_paused: Callable[[], bool] = bool, sees_tensors: bool = True) -> None:
        self.returned: Spoiled | None = None  # by the outermost of the user's functions
        self._seconds_left, self._is_paused, self._sees_tensors = seconds, is_paused, sees_tensors
        self._statements: dict[tuple[str, int], Statement | None] = {}
        self._known: OrderedDict[int, tuple[Any, Spoiled | None]] = OrderedDict()  # by the object's id
        self._with_gaps: OrderedDict[int, tuple[Any, Spoiled]] = OrderedDict()  # a long loop would push these out
        self._running: dict[FrameType, Run | None] = {}

    @property
    def has_time(self) -> bool:
        return self._seconds_left > 0

    def spoiled(self) -> list[tuple[Any, Spoiled]]:
        """The objects that were last seen with gaps, oldest first."""
        return list(self._with_gaps.values())

    @contextlib.contextmanager
    def watching(self, running: Iterable[FrameType] = ()) -> Iterator[None]:
        """Watch the user's functions that the block calls, and those among the frames that are `running` already."""
        for frame in running:
            frame.f_trace = self._on_event if _has_users_statements(frame) else frame.f_trace
        tracer = sys.gettrace()
        with np.errstate(all="call", under="ignore", call=self._on_error):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(tracer)
                self._running.clear()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_event if _has_users_statements(frame) and not self._is_paused() else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.has_time:
            return None
        start = time.monotonic()
        with np.errstate(all="ignore"), contextlib.suppress(*UNREADABLE):
            if event == "line":
                self._on_line(frame)
            elif event == "return":
                self._on_return(frame, argument)
            else:  # the statement has raised, and so has set nothing
                self._running[frame] = None
        # Before 3.13, Python now copies `f_locals` back into the frame. A stale copy would undo what another thread
        # has assigned to a closure's variable meanwhile.
        frame.f_locals  # noqa: B018
        self._seconds_left -= time.monotonic() - start
        return self._on_event

    def _on_line(self, frame: FrameType) -> None:
        place = frame.f_code.co_filename, frame.f_lineno
        run, statement = self._running.get(frame), self._statement_at(*place)
        if run and statement and statement.node is run.statement.node and not isinstance(statement.node, ast.For):
            return  # it has several lines
        if run:
            self._finish(run, frame)
        self._running[frame] = self._start(statement, frame) if statement else None

    def _on_return(self, frame: FrameType, value: Any) -> None:
        """What a function returns or yields is an input of the statement that called it."""
        run = self._running.pop(frame, None)
        if run is None:
            return
        self._finish(run, frame)
        spoiled, caller = self._note(frame.f_code.co_name, value, run), self._innermost()
        if caller is None:
            self.returned = spoiled
        elif spoiled and len(caller.inputs) < _MAX_INPUTS:
            caller.inputs.insert(0, spoiled)

    def _on_error(self, kind: str, flag: int) -> None:
        frame, run = source.user_frame(), self._innermost()
        if frame and run and not run.error:
            run.error = kind, source.locate(frame.f_code, frame.f_lasti)

    def _innermost(self) -> Run | None:
        return next(filter(None, reversed(self._running.values())), None)

    def _statement_at(self, file: str, line: int) -> Statement | None:
        if (file, line) not in self._statements:
            node = parsed(file).statement_at(line)
            self._statements[file, line] = Statement.of(node) if node else None
        return self._statements[file, line]

    def _start(self, statement: Statement, frame: FrameType) -> Run:
        run = Run(statement, frame.f_code, [], set(statement.words))
        for name in statement.reads:
            thing = _lookup(name, frame)
            run.words.update(_texts(thing))
            known = self._known.get(id(thing)) or self._with_gaps.get(id(thing))
            spoiled = known[1] if known else self._note(name, thing, None)
            run.inputs += [spoiled] if spoiled else []
        return run

    def _finish(self, run: Run, frame: FrameType) -> None:
        for name in run.statement.writes:
            self._note(name, _lookup(name, frame), run)

    def _note(self, name: str, thing: Any, run: Run | None) -> Spoiled | None:
        """Look at an object, and remember its gaps. They keep their maker as long as they stay the same."""
        gaps = gaps_of(thing, sees_tensors=self._sees_tensors)
        _, spoiled = self._known.pop(id(thing), None) or self._with_gaps.get(id(thing), (None, None))
        if not (gaps and spoiled and gaps.is_like(spoiled.gaps)):
            spoiled = Spoiled(name, gaps, None if gaps is UNREAD else run) if gaps else None
        if self._sees_tensors or not objects.is_tensor(thing):  # the tensors of a training loop must not be held
            self._known[id(thing)] = thing, spoiled  # it is kept, so that its id is not used again
        self._with_gaps.pop(id(thing), None)
        if spoiled and spoiled.gaps.length > 1:
            self._with_gaps[id(thing)] = thing, spoiled
        for remembered, limit in ((self._known, _MAX_REMEMBERED), (self._with_gaps, _MAX_TABLES)):
            if len(remembered) > limit:
                remembered.popitem(last=False)
        return spoiled


def _has_users_statements(frame: FrameType) -> bool:
    """A comprehension or a lambda has none, as it belongs to the statement that holds it."""
    code = frame.f_code
    has_statements = code.co_name == "<module>" or not code.co_name.startswith("<")
    return has_statements and source.is_user_file(code.co_filename)


def _lookup(name: str, frame: FrameType) -> Any:
    """The object behind a dotted name. A module's constant, such as `np.nan`, counts as a literal."""
    first, *path = name.split(".")
    variables = frame.f_locals
    owner = variables[first] if first in variables else frame.f_globals.get(first)
    return None if type(owner) is ModuleType else objects.attribute_at(owner, path)


def _texts(thing: Any) -> list[str]:
    """The text or path that a variable holds, or those in its list."""
    items = thing[:_MAX_TEXTS] if type(thing) in (list, tuple) else [thing]
    return [str(item) for item in items if type(item) is str or objects.package_of(item) == "pathlib"]
