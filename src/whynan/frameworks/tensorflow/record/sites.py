"""Where an op was made: the user's line, the Keras layer, and the op that it differentiates."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from whynan import source
from whynan.frameworks.keras import scopes
from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.record import autograph
from whynan.model.finding import Location

_GENERATED = "__autograph_generated_file"
_PLUMBING = tuple(
    part.replace("/", os.sep)
    for part in ("/tensorflow/", "/keras/src/backend/", "/keras/src/ops/", "/keras/src/utils/")
)
_KERAS_FORMULAS = re.compile(r"keras.src.backend.*\bnn\.py$")  # the losses are written out there


class CodePosition(NamedTuple):
    code: CodeType
    offset: int
    origin: tuple[str, int, str] | None = None  # the user's line, where `code` is AutoGraph's rewrite of it

    def locate(self) -> Location:
        span = source.locate(self.code, self.offset)
        return span if self.origin is None else autograph.original(self.code.co_filename, span, *self.origin)


class Owner(NamedTuple):
    """The Keras layer or optimizer that made an op. It must be free to go while its ops are still on record."""

    path: str | None
    optimizer: dict[str, Any]  # empty for a layer
    live: Callable[[], Any]


class OpSite(NamedTuple):
    """Cheap to take. The source is only read after a failure."""

    user: CodePosition | Location | None = None  # None inside a traced function without user code: its caller's counts
    library: CodePosition | None = None
    owner: Owner | None = None
    backward: bool = False
    forward: Any = None  # a graph's op, or an `EagerOp`
    preparing: bool = False  # run eagerly before any tape, as the work on a batch is

    @property
    def location(self) -> Location | None:
        return self.user.locate() if isinstance(self.user, CodePosition) else self.user

    @property
    def by_optimizer(self) -> bool:
        return bool(self.owner and self.owner.optimizer)

    def within(self, caller: OpSite) -> OpSite:
        """This site, completed from that of the op or call which runs its graph."""
        return self._replace(
            user=self.user or caller.user,
            owner=self.owner or caller.owner,
            backward=self.backward or caller.backward,
            preparing=caller.preparing,
        )


class EagerOp(NamedTuple):
    """What a tape remembers of an op. A tensor that the gradient does not need is None."""

    type: str
    inputs: list[int | None]
    outputs: list[int | None]


class _Pass(threading.local):
    """Whether this thread is in a backward pass, and which op it is differentiating."""

    backward = False
    forward: Any = None


current = _Pass()


def here(preparing: bool = False) -> OpSite:
    """The site of an op that is being made now."""
    frame: Any = sys._getframe(1)
    user = library = None
    while frame is not None and frame.f_code is not compat.TRACING_CODE:
        kind = _kind(frame.f_code.co_filename)
        if kind == "user":
            user = CodePosition(frame.f_code, frame.f_lasti)
            break
        if kind == "generated":
            origin = compat.source_map().get((frame.f_code.co_filename, frame.f_lineno))
            if origin is not None and source.is_user_file(origin[0]):
                user = CodePosition(frame.f_code, frame.f_lasti, origin)
                break
        elif kind == "library" and library is None:
            library = CodePosition(frame.f_code, frame.f_lasti)
        frame = frame.f_back
    owner = None
    if (caller := scopes.owner()) is not None:
        owner = Owner(scopes.layer_path(caller), scopes.optimizer_attrs(caller), weakref.ref(caller))
    return OpSite(user, library, owner, current.backward, current.forward, preparing)


def recover(op: compat.Operation) -> OpSite:
    """What TensorFlow itself kept of an op that was built before whynan was watching."""
    frames = (frame for frame in reversed(list(op.traceback or ())) if _kind(frame.filename) == "user")
    location = next((source.span(frame.filename, frame.lineno, frame.name) for frame in frames), None)
    forward = compat.differentiated_op(op)
    backward = forward is not None or any(part.startswith("gradient") for part in op.name.split("/")[:-1])
    return OpSite(location, backward=backward, forward=forward)


@functools.lru_cache(maxsize=4096)
def _kind(filename: str) -> str:
    if _GENERATED in filename:
        return "generated"
    if source.is_user_file(filename):
        return "user"
    installed = "-packages" + os.sep in filename and not source.is_own_file(filename)
    is_thin = any(part in filename for part in _PLUMBING) and not _KERAS_FORMULAS.search(filename)
    return "library" if installed and not is_thin else "plumbing"
