"""Has Keras save the model whose `fit` is running, on any back end."""

from __future__ import annotations

import functools
import math
import os
from typing import Any

from whynan.frameworks.keras import compat, scopes
from whynan.model.step import Saver
from whynan.records.counters import counters

_SUFFIX = ".weights.h5"
_LOAD = "`model.optimizer.build(model.trainable_variables); model.load_weights(PATH)`"


def savers() -> list[Saver]:
    """There is none unless a model is training. Only its weights are saved, as a whole model needs code to load it."""
    model = scopes.running_model()
    if model is None or getattr(model, "optimizer", None) is None:
        return []
    if compat.is_stateless():  # inside a step, where the variables would be filled for that step alone, and then lost
        return []
    size = 4 * sum(math.prod(variable.shape) for variable in (*model.weights, *model.optimizer.variables))
    return [Saver(f"last{_SUFFIX}", size, functools.partial(_write, model))]


def _write(model: Any, path: str) -> str:
    if hasattr(model, "jax_state_sync"):  # during `fit` on JAX, the variables are empty
        model.jax_state_sync()
    has_suffix = path.endswith(_SUFFIX)
    model.save_weights(path if has_suffix else path + _SUFFIX)
    if not has_suffix:
        os.replace(path + _SUFFIX, path)
    renaming = "" if has_suffix else f"give it a name that ends in {_SUFFIX}, then "
    return f"To resume: {renaming}{_LOAD}, and `fit(..., initial_epoch={counters().get('epoch', 0)})`"
