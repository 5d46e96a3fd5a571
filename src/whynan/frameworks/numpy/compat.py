"""Hear of every floating-point error in NumPy, while the program keeps its own settings and warnings.

NumPy 2 holds the settings in a context variable, and `seterr`, `geterr` and `errstate` all reach it through two
private functions. We stand in for those two: NumPy gets "log to a relay", and the program sees what it asked for.
NumPy 1 holds them in a list for each thread, behind `geterrobj` and `seterrobj`, and gets the same treatment.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from whynan.runtime.adapter import Adapter
from whynan.runtime.quiet import unnoticed

# Called with the setting ("divide", "over" or "invalid"), the ufunc's name and the frame that called it.
Listener = Callable[[str, str, FrameType], None]
TraceFunction = Callable[[FrameType, str, Any], Any]

_SETTINGS = {"divide by zero": "divide", "overflow": "over", "invalid value": "invalid"}
_KINDS = ("divide", "over", "under", "invalid")

_IS_NUMPY_1 = np.__version__.startswith("1.")

config: Any = importlib.import_module("numpy.core._ufunc_config" if _IS_NUMPY_1 else "numpy._core._ufunc_config")
if not _IS_NUMPY_1:
    _current, _make, _read = config._extobj_contextvar, config._make_extobj, config._get_extobj_dict


def parse_error(message: str) -> tuple[str, str] | None:
    """The setting and the ufunc that a message of NumPy's names, as in "overflow encountered in exp"."""
    error, _, ufunc = message.partition(" encountered in ")
    return (_SETTINGS[error], ufunc) if error in _SETTINGS else None


class _Relay:
    """NumPy's log object. It does what the program's own settings ask for."""

    def __init__(self, settings: dict[str, Any], listener: Listener) -> None:
        self.settings = settings
        self._listener = listener

    def write(self, entry: str) -> None:
        message = entry[len("Warning: ") : -1]
        kind, ufunc = parse_error(message)  # type: ignore[misc]
        self._listener(kind, ufunc, sys._getframe(1))
        if self.settings[kind] == "warn":
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def listen(adapter: Adapter, listener: Listener) -> None:
    """Call `listener` on each error in this thread, also where the program ignores it, until `adapter` is removed."""
    (_listen_to_numpy_1 if _IS_NUMPY_1 else _listen_to_numpy_2)(adapter, listener)


def _listen_to_numpy_1(adapter: Adapter, listener: Listener) -> None:
    umath = config.umath
    shifts = {"divide": umath.SHIFT_DIVIDEBYZERO, "over": umath.SHIFT_OVERFLOW, "invalid": umath.SHIFT_INVALID}

    def read() -> list[Any]:
        size, mask, call = umath.geterrobj()
        return [size, call.settings["mask"], call.settings["call"]] if isinstance(call, _Relay) else [size, mask, call]

    def write(wanted: list[Any]) -> None:
        size, mask, call = wanted
        settings = {kind: config._errdict_rev[mask >> shift & 7] for kind, shift in shifts.items()}
        if {*settings.values(), config._errdict_rev[mask >> umath.SHIFT_UNDERFLOW & 7]}.isdisjoint(("call", "log")):
            call = _Relay(settings | {"mask": mask, "call": call}, listener)
            for shift in (shift for kind, shift in shifts.items() if settings[kind] in ("warn", "ignore")):
                mask = mask & ~(7 << shift) | umath.ERR_LOG << shift
        umath.seterrobj([size, mask, call])

    adapter.patch(config, "umath", SimpleNamespace(geterrobj=read, seterrobj=write))
    write(read())
    adapter.on_remove(lambda: umath.seterrobj(read()))


def _listen_to_numpy_2(adapter: Adapter, listener: Listener) -> None:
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

    adapter.patch(config, "_get_extobj_dict", read)
    adapter.patch(config, "_make_extobj", make)
    _current.set(make())
    adapter.on_remove(lambda: _current.set(_make(**read())))


def tracing(function: TraceFunction) -> TraceFunction:
    """Make a trace function that loses no write to a closure's variable.

    Before 3.13, Python copies `f_locals` back into the frame when a trace function returns. That would undo what a
    thread or a signal handler has assigned meanwhile, unless the copy is refreshed last of all.
    """
    if sys.version_info >= (3, 13):
        return function

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        try:
            return function(frame, event, argument)
        finally:
            if frame.f_code.co_cellvars or frame.f_code.co_freevars:
                frame.f_locals  # noqa: B018

    return trace


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Compute without any warning or floating-point error."""
    with unnoticed(), np.errstate(all="ignore"):
        yield
