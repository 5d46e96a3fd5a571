"""One recorder for each thread."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.recorder import Listener, Recorder
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.tensors import has_weights
from whynan.runtime.session import Session

_inherited: list[Tape] = []


class _Deaf:
    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        return None

    before_write = before_assert = outside_modules = after_call = tape_is_full = cannot_record = _ignore


class Recorders:
    def __init__(self, session: Session, origins: Origins, listener: Listener) -> None:
        self._parts = session, origins, listener
        self._all: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self.local = threading.local()
        self.active = True
        self.kind = Recorder
        self.begin_light_step: Callable[[Tape], None] | None = None

    def current(self) -> Recorder:
        recorder = getattr(self.local, "recorder", None)
        if recorder is None:
            recorder = self.local.recorder = self.kind(*self._parts)
            recorder.active, recorder.begin_light_step = self.active, self.begin_light_step
            self._all.add(recorder)
        return recorder

    @contextlib.contextmanager
    def substitute(self) -> Iterator[Recorder]:
        """Record this thread's calls on a tape of their own, with no checks."""
        session, origins, _ = self._parts
        own, recorder = self.current(), Recorder(session, origins, _Deaf())
        recorder.end_setup()
        try:
            self.local.recorder = recorder
            recorder.attach()
            yield recorder
        finally:
            recorder.detach()
            self.local.recorder = own

    def stop_recording(self, begin_light_step: Callable[[Tape], None]) -> None:
        """Record no op from now on, in any thread. A mode that is on already comes off when its step ends."""
        self.begin_light_step = begin_light_step
        for recorder in self._all:
            recorder.begin_light_step = begin_light_step

    def release(self, model: int, is_new: bool) -> None:
        """The model with this id is being freed. Let go of its weights, unless a tape still serves another."""
        for recorder in list(self._all):
            tapes = [tape for tape in (recorder.tape.previous, recorder.tape) if tape]
            if recorder.hand_update or not any(model in tape.roots for tape in tapes):
                continue
            with compat.functions_unhooked():
                is_part_of_a_step = is_new and recorder.tape.awaits_backward()
            for tape in () if is_part_of_a_step else tapes:
                if not any(map(has_weights, tape.models())):
                    tape.clear()

    def leave_to_parent(self, *, goes_on: bool) -> None:
        """In a forked child, put the parent's tapes aside for good. To free a pinned batch there would abort it."""
        self.active = self.active and goes_on
        for recorder in self._all:
            _inherited.append(recorder.tape)
            recorder.tape = Tape(recorder.tape.step)
        if not self.active:
            self.stand_down()

    def stand_down(self) -> None:
        """Stop for good. Another thread's mode cannot be popped from here, so it lets calls through."""
        self.active = False
        self.current().detach()
        for recorder in self._all:
            recorder.active, recorder.paused = False, True
            recorder.cut(keep=False)
