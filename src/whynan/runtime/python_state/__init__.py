"""Puts the program's Python objects back as they were, after a failed step has called its model again."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

from whynan.runtime.python_state.places import SavedState, global_generators
from whynan.runtime.python_state.survey import ReachableState

__all__ = ["ReachableState", "SavedState", "global_generators", "preserved"]


@contextlib.contextmanager
def preserved(roots: Iterable[object], leaves: tuple[type, ...] = ()) -> Iterator[None]:
    """Undo what the block does to the global generators, and to the objects that `roots` lead to.

    `roots` are the functions that will run, and their arguments. Instances of `leaves` are not looked into. Nothing is
    undone while there is another thread, since a change may be that one's work. What the block prints or writes stays.
    """
    is_alone = threading.active_count() == 1
    with SavedState([*global_generators(), *ReachableState(roots, leaves).places] if is_alone else ()):
        yield
