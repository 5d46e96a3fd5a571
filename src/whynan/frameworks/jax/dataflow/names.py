"""Names for a step's arrays, as the program's author knows them. They are only ever shown."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import jax

from whynan import source
from whynan.frameworks.jax import compat
from whynan.frameworks.jax.compat import Program
from whynan.frameworks.jax.dataflow.places import KERAS

_KERAS_STATE = re.compile(r"state\[([01])\]\[(\d+)\]")
_KERAS_DATA = {"data[0]": "x", "data[1]": "y", "data[2]": "sample_weight"}
_NNX_WRAPPING = re.compile(r"\.states\[\d+\]|\.value$")
_MAX_ITEMS = 256

_names: weakref.WeakKeyDictionary[Program, list[str | None]] = weakref.WeakKeyDictionary()
_weights: weakref.WeakKeyDictionary[Program, list[int]] = weakref.WeakKeyDictionary()


def of_arguments(program: Program) -> list[str | None]:
    """First call this while the program's caller is on the stack, so that Keras's variables can be found."""
    if program not in _names:
        names = list(compat.argument_names(program))
        if (model := keras_model()) is not None:
            names = [_in_keras(name, model) for name in names]
        # NNX flattens a module to a list, and a position in that says nothing.
        _names[program] = [None if _NNX_WRAPPING.search(name) else name or None for name in names]
    return _names[program]


def keras_weight_positions(program: Program) -> list[int]:
    """The arguments in which one of Keras's own functions takes a model's trainable variables."""
    if program not in _weights:
        arguments = compat.argument_names(program) if KERAS in compat.defined_in(program) else ()
        _weights[program] = [position for position, name in enumerate(arguments) if name.startswith("state[0][")]
    return _weights[program]


def of_variables(arrays: Sequence[Any]) -> list[str | None]:
    """What the program's running functions call these arrays."""
    found: dict[int, str] = {}
    for frame in _frames():
        if source.is_user_file(frame.f_code.co_filename):
            for name, value in list(frame.f_locals.items()):
                found.update(_leaves(name, value))  # the outermost name is the one that lasts
    return [found.get(id(array)) for array in arrays]


def _leaves(name: str, value: Any, depth: int = 6) -> Iterator[tuple[int, str]]:
    """Only through plain containers, since flattening anything else runs the program's code."""
    if isinstance(value, jax.Array):
        yield id(value), name
    elif depth and type(value) in (dict, list, tuple) and len(value) <= _MAX_ITEMS and not name.startswith("__"):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(key, str | int) and isinstance(item, dict | list | tuple | jax.Array):
                yield from _leaves(f"{name}[{key!r}]", item, depth - 1)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def keras_model() -> Any:
    """The model whose `fit`, `evaluate` or `predict` is running, if any."""
    methods = (frame for frame in _frames() if frame.f_globals.get("__name__") == "keras.src.backend.jax.trainer")
    return next((frame.f_locals["self"] for frame in methods if "self" in frame.f_code.co_varnames), None)


def _in_keras(name: str, model: Any) -> str:
    match = _KERAS_STATE.fullmatch(name)
    if match is None:
        return _KERAS_DATA.get(name, name)
    variables = model.non_trainable_variables if int(match[1]) else model.trainable_variables
    return variables[int(match[2])].path if int(match[2]) < len(variables) else name
