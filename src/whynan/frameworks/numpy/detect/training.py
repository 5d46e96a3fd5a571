"""Watch a program in which NumPy itself is the framework, and report what is seen to the core.

| what is seen | the event |
| --- | --- |
| a NaN keeps coming back to the op that made it | `update` |
| the program dies on a statement that reads a non-finite value | `death` |
| the last thing that a `print` printed is not finite | `value_read`, once the program has ended |
"""

from __future__ import annotations

import ast
import dis
import os
import re
from collections import Counter
from collections.abc import Hashable
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

import numpy as np

from whynan import source
from whynan.frameworks.numpy import compat
from whynan.frameworks.numpy.detect.feedback import Feedback, Lines
from whynan.frameworks.numpy.detect.printing import NON_FINITE, non_finite_numbers
from whynan.frameworks.numpy.record import births, calls
from whynan.frameworks.numpy.record.births import Birth, Place, Sighting
from whynan.frameworks.numpy.record.reading import MAX_ELEMENTS, Graph, Reader
from whynan.model.framework import NUMPY
from whynan.model.state import WeightState
from whynan.model.step import Action
from whynan.runtime.session import Session

if TYPE_CHECKING:
    from whynan.frameworks.numpy.replay.origins import Origin

_MAX_BIRTHS = 256
_ROOM = 2**23  # elements, for the operands of all births together
_MAX_RESULTS = 3
_DIVISION = re.compile("divide|_scalars")  # NumPy 1 does not say which op of scalars it was
_NUMERICAL_ERRORS = (ArithmeticError, RuntimeWarning, np.linalg.LinAlgError)
_ABOUT_NUMBERS = re.compile(r"(?<![a-z])(nans?|infs?|infinity|finite)(?![a-z])", re.IGNORECASE)


class Training:
    def __init__(self, session: Session, block_start: Lines) -> None:
        self._session = session
        self._process = os.getpid()
        self._counts: Counter[Hashable] = Counter()
        self._births: dict[Hashable, Birth] = {}  # the first at each place that outlived its statement
        self._room = _ROOM
        self._explained: dict[Hashable, tuple[Hashable, Origin | None]] = {}  # by the place that prints
        self._results: dict[Hashable, Origin] = {}  # of the places whose latest line was not finite, oldest first
        self._is_spoiled = False  # that has been reported, and from here on everything is NaN
        self.feedback = Feedback(session, block_start, self._on_feedback)

    def on_error(self, error: str, ufunc: str, frame: FrameType, user: FrameType) -> None:
        """NumPy has just made a NaN or an infinity in `frame`, which is `user` or a library's that it has called."""
        place = error, ufunc, user.f_lasti, _place(user)
        self._counts[place] += 1
        # Only the 1st, 2nd, 4th time and so on is looked at, since a harmless error may come in every step.
        if self._counts[place].bit_count() == 1 and not self._is_spoiled:
            with self._session.guard("reading the operands of a NumPy error"), compat.silence():
                if frame.f_code.co_name in ("_mean", "_var") and _DIVISION.search(ufunc):
                    ufunc = frame.f_code.co_name[1:]  # NumPy has divided by a count of 0
                stack = births.user_stack(user)
                birth = self._births.get(place) or self._record(place, error, ufunc, stack)
                if birth and birth.is_nan and not birth.is_exempt:
                    self.feedback.wait_for(birth, stack)

    def on_line(self, line: str, user: FrameType) -> None:
        """The program has printed a line."""
        place, numbers = _place(user), non_finite_numbers(line)
        self._results.pop(place, None)
        if not numbers or self._is_spoiled:
            return
        with self._session.guard("reading a printed result"), compat.silence():
            is_nan = "nan" in map(str.lower, numbers)
            facts = is_nan, len(numbers), len(self._births)
            if place not in self._explained or self._explained[place][0] != facts:
                self._explained[place] = facts, self._explain_line(len(numbers), is_nan, births.user_stack(user))
            if origin := self._explained[place][1]:
                self._counts[place] += 1
                self._results[place], origin.times = origin, self._counts[place]

    def finish(self, error: BaseException | None) -> None:
        """Report the death, or else the results, the last one first. A forked child leaves them to its parent."""
        self.feedback.stop()
        if self._is_spoiled or os.getpid() != self._process:
            return
        with compat.silence():
            fatal = self._explain_death(error) if error else None
        if fatal and self._session.events.death(fatal.as_step()) is not Action.IGNORE:
            return
        latest: dict[Birth | None, Origin] = {}  # one value that is printed twice is one event
        for origin in reversed(self._results.values()):
            latest.setdefault(origin.birth, origin)
        for origin in list(latest.values())[:_MAX_RESULTS]:
            self._session.events.value_read(origin.as_step())

    def _record(self, place: Hashable, error: str, ufunc: str, stack: list[Place]) -> Birth | None:
        if len(self._births) >= _MAX_BIRTHS:
            return None
        birth = births.record(error, calls.op_name(ufunc), stack, self._room)
        if birth:
            birth.is_exempt = self._session.is_exempt
            self._births[place], self._room = birth, max(birth.graph.room, 0)
        return birth

    def _explain(self, sighting: Sighting, stack: list[Place]) -> Origin | None:
        from whynan.frameworks.numpy.replay.origins import Origin  # it loads the whole diagnosis

        origin = Origin(sighting, stack, list(self._births.values()))
        return None if origin.is_harmless or self._session.is_exempt else origin

    def _explain_line(self, count: int, is_nan: bool, stack: list[Place]) -> Origin | None:
        """A word that stands in the program's own strings is no number, so `count` must be more than those."""
        printing = stack[0].node
        strings = [node.value for node in ast.walk(printing) if isinstance(node, ast.Constant)]
        if count <= len(NON_FINITE.findall(" ".join(map(str, strings)))):
            return None
        kind = "NaN" if is_nan else "infinite"
        sighting = Sighting(f"a printed result was {kind}", f"made the result {kind}", is_nan, [printing])
        return self._explain(sighting, stack)

    def _on_feedback(self, birth: Birth, operand: ast.AST, frame: FrameType) -> None:
        session, origin = self._session, None
        with session.guard("following a NaN back"), compat.silence():
            name = f"`{ast.unparse(operand)}`"
            description = f"{name} is NaN throughout, and the loop keeps computing with it"
            sighting = Sighting(description, f"made {name} NaN", True, [operand], birth, WeightState.SPOILED)
            origin = self._explain(sighting, births.user_stack(frame))
        if origin:
            session.watching(NUMPY.name, NUMPY.policies)
            self._is_spoiled = True  # also if the core raises
            self._is_spoiled = session.events.update(origin.as_step()) is not Action.IGNORE

    def _explain_death(self, error: BaseException) -> Origin | None:
        entries = _user_entries(error.__traceback__)
        stack = [Place.of(entry.tb_frame, entry.tb_lasti) for entry in entries]
        if not stack:
            return None
        description, outcome = f"the program ended on {type(error).__name__}", "led to the program's error"
        if type(error) in (FloatingPointError, RuntimeWarning) and (raised := compat.parse_error(str(error))):
            birth = self._record("raised", *raised, stack)
            if birth is None:
                return None
            return self._explain(Sighting(description, outcome, birth.is_nan, [stack[0].node], birth), stack)
        if not _could_be_about_numbers(error, entries[0]):
            return None
        # What a `raise` is about stands in the test above it.
        statement = stack[0].statement
        test = getattr(stack[0].file.parent(statement), "test", statement)
        reading = test if isinstance(statement, ast.Raise) else stack[0].node
        numbers = Reader(stack[0].frame, Graph(MAX_ELEMENTS)).numbers_in(reading)
        spoiled = {node: array for node, array in numbers if not np.isfinite(array).all()}
        is_nan = any(np.isnan(array).any() for array in spoiled.values())
        return self._explain(Sighting(description, outcome, is_nan, list(spoiled)), stack) if spoiled else None


def _place(frame: FrameType) -> tuple[Hashable, ...]:
    """A line and the one that called its function, since one helper may serve a metric and a gradient."""
    caller = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, caller and caller.f_lineno


def _user_entries(entry: TracebackType | None) -> list[TracebackType]:
    """Innermost first. A compiled extension adds entries too, under relative paths that look like the user's."""
    entries: list[TracebackType] = []
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if source.is_user_file(file) and not file.endswith((".pyx", ".pxi", ".pxd")):
            entries.insert(0, entry)
        entry = entry.tb_next
    return entries


def _could_be_about_numbers(error: BaseException, entry: TracebackType) -> bool:
    """A non-finite value is no reason for a wrong shape or a missing key, unless the program raised that itself."""
    is_own = dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return is_own or isinstance(error, _NUMERICAL_ERRORS) or bool(_ABOUT_NUMBERS.search(str(error)))
