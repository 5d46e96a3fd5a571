"""Attach to NumPy. Every framework imports it, so first find out whether it is the one that trains."""

from __future__ import annotations

import sys
import traceback
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

from whynan import source
from whynan.frameworks.numpy import compat
from whynan.frameworks.numpy.detect import printing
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
    """Listens for NumPy's errors and for printed lines. All else is loaded once there is a non-finite value."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._training: Training | None = None
        self._has_stepped_aside = False
        self._cleared: set[str] = set()  # files that use no other framework
        stack = () if session.exits else traceback.walk_stack(sys._getframe())
        self._block_start = [(frame.f_code, line) for frame, line in stack]
        self._printing = Adapter()
        self.on_remove(self._printing.remove)
        if self._is_ours(source.user_frame()):
            compat.listen(self, self._on_error)
            printing.listen(self._printing, self._on_line)

    def finish(self, error: BaseException | None) -> None:
        if not self._is_ours(None):
            return
        if self._training or _FRAMEWORKS.isdisjoint(sys.modules):
            self._session.watching(NUMPY.name)
        if self._training or error:
            self._started().finish(error)

    def _started(self) -> Training:
        if self._training is None:
            from whynan.frameworks.numpy.detect.training import Training

            self._training = Training(self._session, self._block_start)
            self.on_remove(self._training.feedback.stop)
        return self._training

    def _is_ours(self, frame: FrameType | None) -> bool:
        """Whether NumPy does the training. Once another framework does, the adapter steps aside for good.

        The error callback stays in then, as an open `np.errstate` block would bring it back without its disguise.
        """
        if not self._has_stepped_aside and self._is_elsewhere(frame):
            self._has_stepped_aside = True
            self._printing.remove()
        return not self._has_stepped_aside

    def _is_elsewhere(self, frame: FrameType | None) -> bool:
        """Whether another framework is in use, going by what is loaded and by the modules that `frame` can see."""
        if any(name != NUMPY.name for name in self._session.report.watched):
            return True
        if self._session.exits:
            return any(name in sys.modules for name in _FRAMEWORKS)
        # A `watch` block may sit in a process that loaded a framework for something else, such as a test run.
        if frame is None or frame.f_code.co_filename in self._cleared:
            return False
        self._cleared.add(frame.f_code.co_filename)
        modules = (thing.__name__ for thing in list(frame.f_globals.values()) if type(thing) is ModuleType)
        return any(name.partition(".")[0] in _FRAMEWORKS | _BUILT_ON_THEM for name in modules)

    def _user_behind(self, frame: FrameType | None) -> FrameType | None:
        """The user's frame that an event is owed to. What a library does as it is imported is its own affair."""
        if self._has_stepped_aside or self._session.busy:
            return None
        while frame is not None and not source.is_user_file(frame.f_code.co_filename):
            if frame.f_code.co_name == "<module>":
                return None
            frame = frame.f_back
        return frame if frame and self._is_ours(frame) else None

    def _on_error(self, error: str, ufunc: str, frame: FrameType) -> None:
        if user := self._user_behind(frame):
            self._started().on_error(error, ufunc, frame, user)

    def _on_line(self, line: str, frame: FrameType) -> None:
        user = self._user_behind(frame)
        if user and (self._training or printing.NON_FINITE.search(line)):
            self._started().on_line(line, user)
