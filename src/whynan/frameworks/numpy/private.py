"""Hear of every floating-point error in NumPy, while the program keeps its own settings and warnings.

NumPy 2 holds the settings in a context variable, and `seterr`, `geterr` and `errstate` all reach it through two
private functions. We stand in for those two: NumPy gets "log to a relay", and the program sees what it asked for.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from whynan.frameworks import Adapter

# Called with the setting ("divide", "over" or "invalid"), the ufunc's name and the frame that called it.
Listener = Callable[[str, str, FrameType], None]

_SETTINGS = {"divide by zero": "divide", "overflow": "over", "invalid value": "invalid"}
_KINDS = ("divide", "over", "under", "invalid")

try:
    _umath: Any = importlib.import_module("numpy._core.umath")
    _config: Any = importlib.import_module("numpy._core._ufunc_config")
    _current, _make, _read = _umath._extobj_contextvar, _umath._make_extobj, _umath._get_extobj_dict
    _IGNORE = _make(all="ignore", call=None)
    AVAILABLE = True
except (ImportError, AttributeError):  # NumPy 1
    AVAILABLE = False


class _Relay:
    """NumPy's log object. It does what the program's own settings ask for."""

    def __init__(self, settings: dict[str, Any], listener: Listener) -> None:
        self.settings = settings
        self._listener = listener

    def write(self, entry: str) -> None:
        message = entry[len("Warning: ") : -1]
        error, _, ufunc = message.partition(" encountered in ")
        kind = _SETTINGS[error]
        self._listener(kind, ufunc, sys._getframe(1))
        if self.settings[kind] == "warn":
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def listen(adapter: Adapter, listener: Listener) -> None:
    """Call `listener` on each error in this thread, also where the program ignores it, until `adapter` is removed."""
    made: dict[tuple[Any, ...], Any] = {}

    def read() -> dict[str, Any]:
        actual = _read()
        return dict(actual["call"].settings) if isinstance(actual["call"], _Relay) else actual

    def make(**changes: Any) -> Any:
        settings = read()
        try:
            key: tuple[Any, ...] = (*settings.values(), *changes.items())
            return made[key]
        except KeyError:
            pass
        except TypeError:  # an unhashable callback
            key = ()
        token = _current.set(_make(**settings))
        try:
            plain = _make(**changes)  # NumPy validates and merges the request
            _current.set(plain)
            settings = _read()
        finally:
            _current.reset(token)
        if any(settings[kind] in ("call", "log") for kind in _KINDS):
            return plain  # there is one slot for a callback, and the program's comes first
        relayed = {kind: "log" for kind in _SETTINGS.values() if settings[kind] in ("warn", "ignore")}
        result = _make(**(settings | relayed | {"call": _Relay(settings, listener)}))
        if key and len(made) < 64:
            made[key] = result
        return result

    adapter.patch(_config, "_get_extobj_dict", read)
    adapter.patch(_config, "_make_extobj", make)
    _current.set(make())
    adapter.on_remove(lambda: _current.set(_make(**read())))


class _ThisThread:
    """Stands where a warning filter has its pattern for the message."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Compute without any warning.

    `warnings.catch_warnings` would make Python forget which warnings it has shown, so the program would repeat them.
    """
    filters: Any = warnings.filters
    entry = ("ignore", _ThisThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        if AVAILABLE:
            token = _current.set(_IGNORE)
            try:
                yield
            finally:
                _current.reset(token)
        else:
            with importlib.import_module("numpy").errstate(all="ignore"):
                yield
    finally:
        if entry in filters:
            filters.remove(entry)
