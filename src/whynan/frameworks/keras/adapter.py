"""Adds what only Keras knows to the adapter of its back end."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import keras

from whynan.frameworks.keras import compat
from whynan.runtime import pending
from whynan.runtime.adapter import Adapter
from whynan.runtime.session import Session


def install(session: Session) -> Adapter:
    """Wrap Keras's ways of saving, and then what its back end needs."""
    adapter = Adapter()
    for name in ("save_model", "save_weights"):
        adapter.wrap(sys.modules[compat.SAVING_MODULE], name, _after_open_checks)
    if keras.config.backend() == "tensorflow":
        from whynan.frameworks.keras import on_tensorflow

        on_tensorflow.install(adapter)
    elif keras.config.backend() == "torch":
        from whynan.frameworks.keras import on_torch
        from whynan.frameworks.torch.adapter import current

        if current is not None:
            on_torch.install(adapter, current)
    return adapter


def _after_open_checks(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Have a stop come before the save, which empties the last good file before it reads a weight."""
    pending.settle_this_thread()
    return save(*args, **kwargs)
