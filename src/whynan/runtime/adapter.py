"""The base of every framework's adapter."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_ABSENT = object()
_on_failure: ContextVar[contextlib.ExitStack | None] = ContextVar("on_failure", default=None)


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the block raises, take out every hook that an adapter has put in during it."""
    with contextlib.ExitStack() as undo:
        token = _on_failure.set(undo)
        try:
            yield
        finally:
            _on_failure.reset(token)
        undo.pop_all()


class Adapter:
    """A framework's hooks, and the means to take them out again."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        if on_failure := _on_failure.get():
            on_failure.callback(self._undo.close)

    def patch(self, owner: Any, name: str, replacement: Any) -> None:
        """Set an attribute until `remove`."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)
        if original is _ABSENT:
            self.on_remove(functools.partial(delattr, owner, name))
        else:
            self.on_remove(functools.partial(setattr, owner, name, original))

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> Any:
        """Have `hook` called in place of a function until `remove`, with the original first. Returns the stand-in."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        self.patch(owner, name, wrapper)
        return wrapper

    def on_remove(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def finish(self, error: BaseException | None) -> None:
        """The program or the watched block is ending, on `error` if there is one.

        Make any check that is still due, and submit what it finds. Not called after a stop.
        """

    def remove(self) -> None:
        """A hook that cannot be taken out does not keep the others in."""
        self._undo.close()
