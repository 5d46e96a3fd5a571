"""Which Keras layer or optimizer is at work, on any back end. Without Keras, every answer is "none"."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from whynan.frameworks.keras import compat


def owner() -> Any:
    """The innermost layer or optimizer that is running on this thread. Cheap enough to ask for each op."""
    for scope in reversed(compat.open_scopes()):
        if scope.caller is not None:
            return scope.caller
    return None


def _is_optimizer(candidate: Any) -> bool:
    return isinstance(candidate, compat.loaded("optimizers.base_optimizer", "BaseOptimizer"))


def layer_path(candidate: Any) -> str | None:
    """`Op.module` for an `owner()`, such as "sequential/dense_1"."""
    if _is_optimizer(candidate):
        return None
    return getattr(candidate, "path", None) or getattr(candidate, "name", None)


def optimizer_attrs(candidate: Any) -> dict[str, Any]:
    """`Op.attrs` for an `owner()`: empty unless it is an optimizer."""
    if not _is_optimizer(candidate):
        return {}
    candidate = getattr(candidate, "inner_optimizer", candidate)
    epsilon = getattr(candidate, "epsilon", None)
    return {"optimizer": type(candidate).__name__} | ({"eps": epsilon} if isinstance(epsilon, int | float) else {})


def running_model() -> Any:
    """The one whose `fit`, `evaluate`, `predict` or one-batch form of them is running on this thread, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        is_trainer = module.startswith("keras.src.backend.") and module.endswith(".trainer")
        if is_trainer and hasattr(model := frame.f_locals.get("self"), "save_weights"):
            return model
    return None


def is_outermost() -> bool:
    """Whether no layer, loss or optimizer is running on this thread, and Keras is not merely inferring shapes."""
    inferring = compat.loaded("backend.common.symbolic_scope", "in_symbolic_scope")
    return not compat.open_scopes() and not (inferring and inferring())
