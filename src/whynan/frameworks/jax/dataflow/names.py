"""Names for a step's arrays, as the program's author knows them. They are only ever shown."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from typing import Any

from whynan.frameworks.jax import compat
from whynan.frameworks.jax.compat import Program
from whynan.frameworks.jax.dataflow.places import KERAS
from whynan.frameworks.keras import scopes
from whynan.records import objects

_KERAS_STATE = re.compile(r"state\[([01])\]\[(\d+)\]")
_KERAS_DATA = {"data[0]": "x", "data[1]": "y", "data[2]": "sample_weight"}
_NNX_WRAPPING = re.compile(r"\.states\[\d+\]|\.value$")

_names: weakref.WeakKeyDictionary[Program, list[str | None]] = weakref.WeakKeyDictionary()
_weights: weakref.WeakKeyDictionary[Program, list[int]] = weakref.WeakKeyDictionary()


def of_arguments(program: Program) -> list[str | None]:
    """First call this while the program's caller is on the stack, so that Keras's variables can be found."""
    if program not in _names:
        names = list(compat.argument_names(program))
        if (model := scopes.running_model()) is not None:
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
    own = ((name, thing) for name, thing in objects.variables() if not name.startswith("_"))
    found = {id(thing): name for name, thing in objects.reachable(own)}
    return [found.get(id(array)) for array in arrays]


def _in_keras(name: str, model: Any) -> str:
    match = _KERAS_STATE.fullmatch(name)
    if match is None:
        return _KERAS_DATA.get(name, name)
    variables = model.non_trainable_variables if int(match[1]) else model.trainable_variables
    return variables[int(match[2])].path if int(match[2]) < len(variables) else name
