"""Keras on TensorFlow: tells the TensorFlow adapter which tensors are a model's outputs and losses."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import keras

from whynan.frameworks.keras import compat, scopes
from whynan.model.trace import SymptomKind
from whynan.runtime.adapter import Adapter


def install(adapter: Adapter) -> None:
    def observe(owner: Any, name: str, kind: SymptomKind) -> None:
        wrapper = adapter.wrap(owner, name, functools.partial(_observed, kind))
        wrapper.autograph_info__ = None  # or AutoGraph would rewrite our code too

    observe(keras.Model, "__call__", "output")
    observe(keras.losses.Loss, "__call__", "loss")
    observe(keras.Model, compat.COMPUTE_LOSS, "loss")
    adapter.wrap(keras.Model, compat.MAKE_FUNCTION, _OneStepACall)


def _tensorflow() -> Any:
    """Looked up late, as TensorFlow imports Keras before it has finished loading itself."""
    return getattr(sys.modules.get("whynan.frameworks.tensorflow.adapter"), "active", None)


def _observed(kind: SymptomKind, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    results = method(*args, **kwargs)
    if scopes.is_outermost() and (tensorflow := _tensorflow()):
        tensorflow.observe(kind, results)
    return results


class _OneStepACall:
    """A graph that takes its batches from an iterator uses them up, so that a replay would not have them.

    Handed a plain iterator, Keras runs the same compiled step once for each batch instead.
    """

    def __init__(self, make_function: Callable[..., Any], model: Any, step_function: Any) -> None:
        self._model, self._function = model, make_function(model, step_function)
        self._traced: list[Any] = []

    def __call__(self, iterator: Any) -> Any:
        model, function, tf = self._model, self._function, sys.modules["tensorflow"]
        in_graph = model.steps_per_execution > 1 or not compat.takes_single_batches_eagerly(function)
        if not (in_graph and hasattr(iterator, "element_spec") and _tensorflow() and tf.executing_eagerly()):
            return function(iterator)
        if not model.run_eagerly and iterator.element_spec not in self._traced:
            # Keras would have traced the step for the iterator's shapes, and not again for a short last batch.
            tf.function(lambda batch: function([batch]), autograph=False).get_concrete_function(iterator.element_spec)
            self._traced.append(iterator.element_spec)
        return function(itertools.chain([next(iterator)], iterator))
