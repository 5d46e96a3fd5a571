"""Attach to NumPy. Every framework imports it, so first find out whether it is the one that trains."""

from __future__ import annotations

import sys
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

from whynan import source
from whynan.frameworks.numpy import compat
from whynan.model.framework import FRAMEWORKS, NUMPY
from whynan.runtime.adapter import Adapter
from whynan.runtime.session import Session

if TYPE_CHECKING:
    from whynan.frameworks.numpy.detect.training import Training

_FRAMEWORKS = frozenset({row.module for row in FRAMEWORKS.values() if row.module and row is not NUMPY} | {"tf_keras"})
_BUILT_ON_THEM = frozenset({"flax", "optax", "equinox", "lightning", "pytorch_lightning", "transformers"})


def install(session: Session) -> Adapter:
    return _NumpyAdapter(session)


class _NumpyAdapter(Adapter):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._training: Training | None = None
        self._cleared: set[str] = set()  # files that use no other framework
        compat.listen(self, self._on_error)
        frame = source.user_frame()
        if not self._is_elsewhere(frame):
            from whynan.frameworks.numpy.detect.training import Training

            self._training = Training(session, self._is_elsewhere)
            self.on_remove(self._training.remove)

    def finish(self, error: BaseException | None) -> None:
        if self._training:
            self._training.finish(error)

    def _is_elsewhere(self, frame: FrameType | None) -> bool:
        """Whether another framework does the training, going by what is loaded and by the user's file at `frame`."""
        if any(name != "numpy" for name in self._session.report.watched):
            return True
        # A `watch` block may sit in a process that loaded a framework for something else, such as a test run.
        if self._session.exits and any(name in sys.modules for name in _FRAMEWORKS):
            return True
        if frame is None or frame.f_code.co_filename in self._cleared:
            return False
        from whynan.frameworks.numpy.record.syntax import parsed

        modules = [thing.__name__ for thing in frame.f_globals.values() if type(thing) is ModuleType]
        used = parsed(frame.f_code.co_filename).imports | {name.partition(".")[0] for name in modules}
        if used & (_FRAMEWORKS | _BUILT_ON_THEM):
            return True
        self._cleared.add(frame.f_code.co_filename)
        return False

    def _on_error(self, kind: str, ufunc: str, frame: FrameType) -> None:
        user = None if self._session.busy else _caller(frame)
        if user is None:
            return
        if self._training and self._training.active:
            self._training.on_error(kind, ufunc, user)


def _caller(frame: FrameType | None) -> FrameType | None:
    """The user's frame that an error is owed to. What a library computes as it is imported is its own affair."""
    while frame is not None and not source.is_user_file(frame.f_code.co_filename):
        if frame.f_code.co_name == "<module>":
            return None
        frame = frame.f_back
    return frame
