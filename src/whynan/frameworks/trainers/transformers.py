"""`whynan.transformers.Callback`."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from transformers import Trainer, TrainerCallback

from whynan.frameworks.trainers.callback import Following


class Callback(Following, TrainerCallback):
    """Watches `train`, `evaluate` or `predict`, and writes what it finds to everything that the trainer reports to.

    It takes `on_nan`, `max_failures` and `capsule`. Under `whynan run`, those left out are the run's. `findings` lists
    what the latest call found.
    """

    _is_whole_call = False  # the watch is round the trainer's method, and not between two of its hooks

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()  # its callbacks hear neither of an exception nor of an evaluation's start
        for name in ("train", "evaluate", "predict"):
            setattr(trainer, name, self._watched(trainer, getattr(trainer, name)))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_whole_call:  # it came through `add_callback`
            trainer = _calling_trainer()
            self._begin(functools.partial(_log, trainer)).enter_context(self._ending_on_errors_in(trainer))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._step_done()

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._step_done()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_whole_call:
            self._end(None)

    def _ending_on_error(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise

    @contextlib.contextmanager
    def _ending_on_errors_in(self, trainer: Any) -> Iterator[None]:
        """`train` is running already, so the nearest that can be wrapped are the calls that it makes."""

        calls = [(trainer, "training_step"), (trainer, "evaluate"), (trainer.optimizer, "step")]
        with contextlib.ExitStack() as patches:
            for owner, name in calls:
                method = getattr(owner, name)  # a scheduler warns unless `step` keeps its attributes
                wrapper = functools.update_wrapper(functools.partial(self._ending_on_error, method), method)
                patches.enter_context(patch.object(owner, name, wrapper))
            yield

    def _watched(self, trainer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_whole_call or self not in trainer.callback_handler.callbacks:
                return method(*args, **kwargs)
            self._begin(functools.partial(_log, trainer))
            self._is_whole_call = True
            try:
                return self._ending_on_error(method, *args, **kwargs)
            finally:
                self._is_whole_call = False
                self._end(None)

        return watched


def _calling_trainer() -> Any:
    """No hook is given the trainer."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(owner for owner in owners if isinstance(owner, Trainer))


def _log(trainer: Any, totals: dict[str, float], text: str | None) -> None:
    state, handler = trainer.state, trainer.callback_handler
    state.log_history.append({**totals, "step": state.global_step})
    handler.on_log(trainer.args, state, copy.copy(trainer.control), dict(totals))  # a log that is due stays due
    for writer in filter(None, (getattr(callback, "tb_writer", None) for callback in handler.callbacks)):
        if text:
            writer.add_text("whynan/finding", text, state.global_step)
            writer.flush()
