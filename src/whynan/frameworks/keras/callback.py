"""`whynan.keras.Callback`."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import keras

from whynan.model.finding import Finding
from whynan.model.options import Policy
from whynan.runtime import api

_made_while_watched: weakref.WeakSet[Any] = weakref.WeakSet()


class Callback(keras.callbacks.Callback):
    """Watches `fit`, `evaluate` or `predict` as `whynan.watch` does, with `on_nan`, `max_failures` and `capsule`.

    A stop raises `whynan.NonFiniteError`. `findings` lists what the latest call found.
    """

    def __init__(
        self,
        on_nan: Policy | None = None,
        *,
        max_failures: int | None = None,
        capsule: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self.findings: list[Finding] = []
        self._watch = functools.partial(api.watch, on_nan, max_failures=max_failures, capsule=capsule)
        self._block = contextlib.ExitStack()
        self._modes: list[str] = []  # the one that opened the block, while that is open
        # Keras tells no callback of an exception, and one from another callback passes no code of ours.
        weakref.finalize(self, self._block.close)

    def on_train_begin(self, logs: Any = None) -> None:
        self._block.close()
        self._begin("train")

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("test")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict")

    def on_train_end(self, logs: Any = None) -> None:
        self._end("train")

    def on_test_end(self, logs: Any = None) -> None:
        self._end("test")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict")

    def _begin(self, mode: str) -> None:
        model, block = self.model, self._block
        if not self._modes:
            self.findings = block.enter_context(self._watch()).findings
            block.callback(self._modes.clear)  # which does not keep the callback alive
            self._modes.append(mode)
        name = f"{mode}_function"
        if isinstance(getattr(model, name), _ClosingOnError):
            return
        if getattr(model, name) not in _made_while_watched:
            getattr(model, f"make_{name}")(force=True)
            _made_while_watched.add(getattr(model, name))
        block.callback(setattr, model, name, getattr(model, name))
        setattr(model, name, _ClosingOnError(getattr(model, name), block))

    def _end(self, mode: str) -> None:
        if mode in self._modes:  # and not for the validation inside `fit`
            self._block.close()


class _ClosingOnError:
    def __init__(self, function: Callable[..., Any], block: contextlib.ExitStack) -> None:
        self._function, self._block = function, block

    def __call__(self, *args: Any) -> Any:
        try:
            return self._function(*args)
        except StopIteration:  # how Keras ends an epoch of unknown length
            raise
        except BaseException:
            with self._block:
                raise
