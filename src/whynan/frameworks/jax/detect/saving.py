"""Notice that the program is about to save something, while a failed step can still be stopped first.

On a CPU, NumPy reads a JAX array in place and no Python runs. So the files are watched as well as the arrays.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

from whynan import source
from whynan.runtime.adapter import Adapter

# Savers that write from native code or from other threads: the module, its function, and the position of the path.
_SAVERS = (
    ("safetensors.numpy", "serialize_file", 1),
    ("h5py.h5f", "create", 0),
    ("orbax.checkpoint", "Checkpointer.save", 1),
    ("orbax.checkpoint", "AsyncCheckpointer.save", 1),
)
_FILE_EVENTS = frozenset({"open", "os.remove", "shutil.rmtree"})
_TEXT_AND_PICTURES = (".txt", ".log", ".out", ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".md", ".png", ".svg", ".pdf")

_listeners: list[Callable[[Any], None]] = []


class SaveWatch:
    """Calls `before_write` with the path of each file that the program is about to write from its start, or remove."""

    def __init__(self, adapter: Adapter, before_write: Callable[[str], None]) -> None:
        self._adapter, self._before_write = adapter, before_write
        self._unhooked = list(_SAVERS)
        self._process = os.getpid()
        _listeners.append(self._notify)
        adapter.on_remove(functools.partial(_listeners.remove, self._notify))

    def hook(self) -> None:
        """Begin to listen, also to the savers that have been imported since the last call."""
        _add_audit_hook()
        for saver in [saver for saver in self._unhooked if saver[0] in sys.modules]:
            self._unhooked.remove(saver)
            module, name, position = saver
            *classes, name = name.split(".")
            owner: Any = sys.modules[module]
            for part in classes:
                owner = getattr(owner, part, None)
            if function := getattr(owner, name, None):
                self._adapter.patch(owner, name, self._announced(function, position))

    def _announced(self, function: Callable[..., Any], position: int) -> Callable[..., Any]:
        @functools.wraps(function)
        def save(*args: Any, **kwargs: Any) -> Any:
            self._notify(args[position] if position < len(args) else kwargs.get("directory"))
            return function(*args, **kwargs)

        return save

    def _notify(self, target: Any) -> None:
        """A forked child must not touch JAX, and Python's own cache of bytecode is no save."""
        if isinstance(target, str | bytes | os.PathLike) and os.getpid() == self._process:
            path = os.fsdecode(target)
            if "__pycache__" not in path and path != os.devnull and _is_the_programs_call():
                self._before_write(path)


@functools.cache
def _add_audit_hook() -> None:
    """Python cannot take it out again, so it is added once, and only in a process that runs JAX."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _FILE_EVENTS:
        return
    if event != "open" or (args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_APPEND):
        for listener in _listeners:
            listener(args[0])


def _is_the_programs_call() -> bool:
    """Whether the program is nearer on the stack than whynan, which writes reports and has JAX fill its caches."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file != __file__ and (source.is_own_file(file) or source.is_user_file(file)):
            return source.is_user_file(file)
    return True


def may_be_checkpoint(path: str) -> bool:
    """A program that gives up on a failed trial may well write a log or a plot, and must not be stopped for that."""
    return not path.lower().endswith(_TEXT_AND_PICTURES)


class WrittenFiles:
    """The files that were written while it was not known whether a failed step would last.

    What each held before is copied to a temporary folder, which is removed again unless the run is stopped.
    """

    def __init__(self) -> None:
        self._paths: list[str] = []
        self._folder: str | None = None

    def add(self, path: str) -> None:
        if path in self._paths:
            return
        self._paths.append(path)
        if os.path.isfile(path):
            self._folder = self._folder or tempfile.mkdtemp(prefix="whynan-before-")
            name = os.path.basename(path)
            is_taken = os.path.exists(os.path.join(self._folder, name))  # by a file of another folder
            shutil.copyfile(path, os.path.join(self._folder, f"{len(self._paths)}-{name}" if is_taken else name))

    def describe(self) -> str | None:
        """A clause for the finding's state."""
        if not self._paths:
            return None
        written = f"the program wrote `{self._paths[0]}` after the step, and what it saved may not be finite"
        return f"{written}. The earlier contents are in {self._folder}" if self._folder else written

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
