"""Sends the program's file calls through an `Overlay`, and keeps its trackers from starting a run."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from whynan.launch.overlay import Overlay
from whynan.runtime.imports import when_imported


class Row(NamedTuple):
    """Functions that take a path in the same way."""

    does: str  # a method of `_Redirector`
    module: str
    functions: str
    position: int = 0
    keywords: str = "path"


_TF_FILES = "tensorflow.python.lib.io.file_io"
_PYTHONS = [
    Row("open", "builtins", "open", keywords="file"),
    Row("open", "io", "open", keywords="file"),
    Row("open", "tokenize", "_builtin_open"),
    Row("read", "io", "open_code"),
    Row("read", "os", "stat lstat listdir scandir access"),
    Row("open", "os", "open"),
    Row("write", "os", "mkdir mkfifo"),
    Row("update", "os", "truncate chmod chown utime"),
    Row("write", "os", "symlink link", 1, "dst"),
    Row("remove", "os", "remove unlink"),
    Row("remove_empty", "os", "rmdir"),
    Row("remove", "shutil", "rmtree"),
    Row("rename", "os", "rename replace"),
]
_ROWS = [
    *_PYTHONS,
    # Python 3.10's pathlib keeps references of its own.
    *(
        row._replace(module="pathlib", functions=" ".join(f"_NormalAccessor.{name}" for name in row.functions.split()))
        for row in _PYTHONS
        if row.module == "io" or (row.module == "os" and row.does != "open")
    ),
    # These write from compiled code.
    Row("write", "torch.serialization", "save", 1, "f"),
    Row("read", "torch.serialization", "load", 0, "f"),
    Row("write", "torch.jit._script", "RecursiveScriptModule.save", 1, "f"),
    Row("write", "safetensors._safetensors_rust", "serialize_file", 1, "filename"),
    Row("write", "tokenizers", "Tokenizer.save", 1),
    Row("open", "h5py._hl.files", "File.__init__", 1, "name"),
    Row("update", "sqlite3.dbapi2", "connect", 0, "database"),
    Row("write", "cv2", "imwrite", 0, "filename"),
    Row("open", _TF_FILES, "FileIO.__init__", 1, "name"),
    Row("read", _TF_FILES, "file_exists_v2 stat_v2"),
    Row("make_folders", _TF_FILES, "create_dir_v2 recursive_create_dir_v2"),
    Row("write", _TF_FILES, "copy_v2", 1, "dst"),
    Row("remove", _TF_FILES, "delete_file_v2 delete_recursively_v2"),
    Row("rename", _TF_FILES, "rename_v2"),
    Row("put_aside", "tensorflow.python.checkpoint.checkpoint", "TrackableSaver.save", 1, "file_prefix"),
    Row("put_aside", "tensorflow.python.training.saver", "Saver.save", 2, "save_path"),
    Row("put_aside", "tensorflow.python.saved_model.save", "save", 1, "export_dir"),
    Row("put_aside", "tensorflow.python.ops.summary_ops_v2", "create_file_writer_v2", 0, "logdir"),
]
# What a program may give in its code, in place of a variable of the environment.
_SETTINGS = [
    ("wandb.sdk.wandb_init", "init", sys.maxsize, "mode", "WANDB_MODE"),
    ("mlflow.tracking._tracking_service.utils", "set_tracking_uri", 0, "uri", "MLFLOW_TRACKING_URI"),
    ("mlflow.tracking.client", "MlflowClient.__init__", 1, "tracking_uri", "MLFLOW_TRACKING_URI"),
]
_RUN_SCRIPT = (
    "import os, runpy, sys; del sys.argv[0]; sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0])); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def install(overlay: Overlay) -> None:
    """It holds for the rest of the process."""
    if sys.argv[0] not in ("", "-c", "-m") and overlay.for_reading(sys.argv[0]) != sys.argv[0]:
        # The script has a patch, and Python would read it from C.
        os.execv(sys.executable, [*sys.orig_argv[: -len(sys.argv)], "-c", _RUN_SCRIPT, *sys.argv])
    redirector = _Redirector(overlay)
    for row in _ROWS:
        for name in row.functions.split():
            _wrap_on_import(row.module, name, functools.partial(redirector.call, row))
    for module, name, position, keyword, variable in _SETTINGS:
        _wrap_on_import(module, name, functools.partial(_with_setting, position, keyword, os.environ[variable]))
    _wrap_on_import("importlib.machinery", "SourceFileLoader.get_code", redirector.get_code)


def _wrap_on_import(module: str, name: str, call: Callable[..., Any]) -> None:
    """Wrap a function as soon as its module has loaded, and so before any other can take a reference to it."""

    def wrap() -> None:
        *classes, last = name.split(".")
        owner: Any = sys.modules[module]
        for part in classes:
            owner = getattr(owner, part, None)
        if original := getattr(owner, last, None):
            wrapper = functools.wraps(original)(lambda *args, **kwargs: call(original, *args, **kwargs))
            # A builtin does not become a method when a class holds it, so neither may what stands in for one.
            setattr(owner, last, wrapper if hasattr(original, "__get__") else staticmethod(wrapper))

    when_imported(module, wrap)


def _with_setting(position: int, keyword: str, value: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if position < len(args):
        return original(*args[:position], value, *args[position + 1 :], **kwargs)
    return original(*args, **kwargs | {keyword: value})


class _Call:
    """One call of a wrapped function, which can be made with another path."""

    def __init__(self, row: Row, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._original, self.position = original, row.position
        self.arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs  # by position, and by keyword
        self._key = row.position if row.position < len(args) else row.keywords
        given = self.arguments.get(self._key)
        path = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else ""
        is_relative_to_a_handle = any("dir_fd" in name and kwargs[name] is not None for name in kwargs)
        is_a_file = not ("://" in path or "\0" in path or path.startswith((":memory:", "file:")))
        self.path = path if is_a_file and not is_relative_to_a_handle else ""

    def on(self, path: str | None = None) -> Any:
        arguments = self.arguments if path in (None, self.path) else self.arguments | {self._key: path}
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        return self._original(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})


class _Redirector(threading.local):
    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._is_busy = overlay, False

    @contextlib.contextmanager
    def _unredirected(self) -> Iterator[Overlay]:
        """The overlay itself works on the real files."""
        self._is_busy = True
        try:
            yield self._overlay
        finally:
            self._is_busy = False

    def call(self, row: Row, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = None if self._is_busy else _Call(row, original, args, kwargs)
        return getattr(self, row.does)(call) if call and call.path else original(*args, **kwargs)

    def read(self, call: _Call) -> Any:
        with self._unredirected() as overlay:
            path = overlay.for_reading(call.path)
        return call.on(path)

    def write(self, call: _Call, keeps_contents: bool = False) -> Any:
        with self._unredirected() as overlay:
            path = overlay.for_writing(call.path, keeps_contents=keeps_contents)
        return call.on(path)

    def update(self, call: _Call) -> Any:
        return self.write(call, keeps_contents=True)

    def open(self, call: _Call) -> Any:
        """The argument after the path is a mode, or else `os.open`'s flags."""
        arguments = call.arguments
        mode = arguments.get(call.position + 1, arguments.get("flags", arguments.get("mode"))) or "r"
        if isinstance(mode, int):
            mode = "w" if mode & os.O_TRUNC else "a" if mode & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else "r"
        return self.read(call) if set(mode).isdisjoint("wax+") else self.write(call, keeps_contents="w" not in mode)

    def make_folders(self, call: _Call) -> None:
        os.makedirs(call.path, exist_ok=True)

    def put_aside(self, call: _Call) -> Any:
        """For a saver that makes several files from one name. They are never where the program wants them."""
        with self._unredirected() as overlay:
            path = overlay.aside(call.path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return call.on(path)

    def remove(self, call: _Call) -> Any:
        with self._unredirected() as overlay:
            path = overlay.for_removing(call.path)
        return path and call.on(path)

    def remove_empty(self, call: _Call) -> Any:
        """A folder that holds anything is left to fail as it would."""
        return self.read(call) if os.path.isdir(call.path) and os.listdir(call.path) else self.remove(call)

    def rename(self, call: _Call) -> Any:
        target = os.fsdecode(call.arguments.get(1) or call.arguments["dst"])
        with self._unredirected() as overlay:
            paths = overlay.for_renaming(call.path, target)
            return call.on() if paths == (call.path, target) else shutil.move(*paths)  # it may cross file systems

    def get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        """A module with a patch is compiled afresh, and its bytecode is not written."""
        if self._is_busy:
            return original(loader, name)
        with self._unredirected() as overlay:
            path = overlay.for_reading(loader.path)
        return (
            original(loader, name) if path == loader.path else loader.source_to_code(loader.get_data(path), loader.path)
        )
