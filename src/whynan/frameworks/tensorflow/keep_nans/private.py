"""Replace the generated Python function of a TensorFlow op. This is all of `keep_nans` that uses private modules.

`tf.nn`, Keras and the gradient code all reach an op through that function, in eager mode and while building a graph.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

Around = Callable[[Callable[..., Any], dict[str, Any]], Any]  # the generated function, and its arguments by name


@contextlib.contextmanager
def around_ops(hooks: Mapping[str, Around]) -> Iterator[None]:
    """`hooks` are keyed as in "nn.max_pool", for the function `max_pool` of `gen_nn_ops`."""
    active = [True]  # the program may keep a reference to a wrapper
    wrappers = {}
    for path, around in hooks.items():
        family, _, name = path.partition(".")
        generated = getattr(importlib.import_module(f"tensorflow.python.ops.gen_{family}_ops"), name)
        raw = _raw_op(name)  # a copy that takes keywords only
        wrappers[id(generated)] = _wrapper(generated, list(inspect.signature(generated).parameters), around, active)
        wrappers[id(raw)] = _wrapper(raw, [], around, active)
    # Many are exported as they are, under several names: tf.maximum, tf.math.maximum, tf.compat.v1.maximum.
    namespaces = [
        vars(module) for name, module in list(sys.modules.items()) if module and name.startswith("tensorflow")
    ]
    places = [
        (space, name, value) for space in namespaces for name, value in list(space.items()) if id(value) in wrappers
    ]
    for space, name, function in places:
        space[name] = wrappers[id(function)]
    try:
        yield
    finally:
        active.clear()
        for space, name, function in places:
            if space[name] is wrappers[id(function)]:
                space[name] = function


def _raw_op(name: str) -> Any:
    plain = name.replace("_", "")
    return next(getattr(tf.raw_ops, raw) for raw in dir(tf.raw_ops) if raw.lower() == plain)


def _wrapper(function: Any, names: list[str], around: Around, active: list[bool]) -> Any:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not active or len(args) > len(names):
            return function(*args, **kwargs)
        return around(function, dict(zip(names, args, strict=False)) | kwargs)

    return wrapper
