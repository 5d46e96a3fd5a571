"""Every use of Keras's private state. It imports no Keras, so any adapter may call it in any program."""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any

# Methods of a model.
COMPUTE_LOSS = "_compute_loss"
MAKE_FUNCTION = "_make_function"
SAVING_MODULE = "keras.src.saving.saving_api"  # through which a model or its weights are saved


def loaded(module: str, name: str) -> Any:
    """An attribute of `keras.src.<module>`, or None while that is not imported."""
    return getattr(sys.modules.get(f"keras.src.{module}"), name, None)


def open_scopes() -> list[Any]:
    """This thread's name scopes, outermost first. Layers and optimizers open one, with themselves as `caller`."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    return getattr(getattr(state, "GLOBAL_STATE_TRACKER", None), "name_scope_stack", None) or []


def takes_single_batches_eagerly(step_function: Any) -> bool:
    """Whether what `_make_function` returned takes the batch outside the graph where one call is one step."""
    return "get_next_as_optional" in step_function.__code__.co_names


def learning_rate(optimizer: Any) -> Any:
    """The variable or schedule itself. The public property would compute a schedule's value."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)


def iterations(optimizer: Any) -> Any:
    """The variable that counts calls of `apply`."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_iterations", None)


def keeps_counts(code: CodeType) -> bool:
    """Whether it is one of an optimizer's methods that write its counters outside its name scope."""
    methods = ("apply", "upscale", "increment", "_stateful_handle_non_finite_grads")
    return code.co_name in methods and code.co_filename.endswith("_optimizer.py")


def optimized_variables(optimizer: Any) -> list[Any]:
    return getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables


def is_stateless() -> bool:
    return loaded("backend.common.stateless_scope", "in_stateless_scope")()
