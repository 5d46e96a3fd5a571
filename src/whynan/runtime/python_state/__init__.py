"""Puts the program's Python objects back as they were, after a failed step has called its model again."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator

from whynan.runtime.python_state.places import SavedState, global_generators
from whynan.runtime.python_state.survey import ReachableState
from whynan.source import user_frame

__all__ = ["ReachableState", "SavedState", "global_generators", "has_other_thread", "is_in_use_elsewhere", "preserved"]


@contextlib.contextmanager
def preserved(roots: Iterable[object], leaves: tuple[type, ...] = ()) -> Iterator[None]:
    """Undo what the block does to the global generators, and to the objects that `roots` lead to.

    `roots` are the functions that will run, and their arguments. Instances of `leaves` are not looked into. Nothing is
    undone while the program has another thread, since a change may be that one's work. What the block prints or
    writes stays.
    """
    saved = SavedState(() if has_other_thread() else [*global_generators(), *ReachableState(roots, leaves).places])
    try:
        yield
    finally:
        if not has_other_thread():
            saved.restore()


def has_other_thread() -> bool:
    """Whether another thread may run the program's code. A library's daemon, as of a progress bar, does not count."""
    own = threading.current_thread()
    return any(thread is not own and not thread.daemon for thread in threading.enumerate()) or is_in_use_elsewhere()


def is_in_use_elsewhere() -> bool:
    """Whether another thread is in the user's code now."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(user_frame, frames.values()))
