"""Watches TensorFlow: sessions, `tf.function` and eager execution."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.detect import calls, sessions
from whynan.frameworks.tensorflow.detect.crashes import Crashes
from whynan.frameworks.tensorflow.detect.eager import Recorder
from whynan.frameworks.tensorflow.detect.evaluation import Result
from whynan.frameworks.tensorflow.detect.steps import Steps
from whynan.frameworks.tensorflow.detect.updates import Updates
from whynan.frameworks.tensorflow.record import gradients, graphs, sites
from whynan.frameworks.tensorflow.record.variables import EagerVariables
from whynan.model.trace import SymptomKind
from whynan.runtime.adapter import Adapter
from whynan.runtime.session import Session

active: TensorFlowAdapter | None = None


def install(session: Session) -> Adapter:
    global active
    active = TensorFlowAdapter(session)
    return active


class TensorFlowAdapter(Adapter):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._steps = session, Steps(session)
        self._updates, self._crashes, self._variables = Updates(self._steps), Crashes(self._steps), EagerVariables()
        self._local = threading.local()
        self._callbacks: weakref.WeakSet[compat.OpCallback] = weakref.WeakSet()  # each goes with its thread
        self.on_remove(self._remove_callbacks)
        self.on_remove(self._recorder().queue.close)
        gradients.install(self, session, lambda losses, pairs: self._recorder().on_gradients(losses, pairs))
        sessions.install(self, self._updates, self._crashes)
        gradients.wrap(self, compat.FUNCTION_CALL, self._call_function)
        for dataset_map in (compat.DATASET_MAP, compat.DATASET_MAP_V1):
            gradients.wrap(self, dataset_map, self._steps.pipelines.on_map)
        gradients.wrap(self, (tf.GradientTape, "__enter__"), self._enter_tape)
        gradients.wrap(self, compat.CHECKPOINT_SAVE, self._save_checkpoint)

    def _recorder(self) -> Recorder:
        local = self._local
        if not hasattr(local, "recorder"):
            local.recorder = Recorder(self._updates, self._crashes, self._variables)
            local.callback = compat.OpCallback(local.recorder.on_op)
            self._callbacks.add(local.callback)
        return local.recorder

    def _remove_callbacks(self) -> None:
        global active
        active = None
        for callback in list(self._callbacks):
            callback.remove()

    def _call_function(self, original: Callable[..., Any], function: Any, *args: Any) -> Any:
        if self._session.busy or not compat.executing_eagerly():
            return original(function, *args)
        return calls.call(self._recorder(), original, function, args)

    def _enter_tape(self, original: Callable[..., Any], tape: Any) -> Any:
        is_nested = compat.tape_is_recording() or sites.current.backward
        if compat.executing_eagerly() and not is_nested and not self._session.busy:
            with self._session.guard("checking the new weights"):
                self._recorder().begin_step()
        return original(tape)

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if compat.executing_eagerly() and not self._session.busy:
            self._recorder().queue.settle_all()
        return original(*args, **kwargs)

    def observe(self, kind: SymptomKind, results: Any) -> None:
        """Keras has computed a model's output or a loss. It is checked unless it is being differentiated."""
        if self._session.busy:
            return
        eager = []
        with self._session.guard("noting a Keras result"):
            for tensor in tf.nest.flatten(results):
                if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating:
                    if kind == "loss" and tensor.shape.rank != 0:
                        continue  # the program may yet mask some of its elements
                    if isinstance(tensor, compat.EagerTensor):
                        eager.append(tensor)
                    else:
                        graphs.notes(tensor.graph).results[tensor.name] = kind
        if eager and not compat.tape_is_recording() and not sites.current.backward:
            self._steps.start()
            with self._session.guard("checking a Keras result"):
                self._recorder().review_results([Result(tensor, kind, tensor) for tensor in eager])

    def finish(self, error: BaseException | None) -> None:
        """Make the checks that are still open, and explain the error that ended the program."""
        if self._crashes.explain_op(error):
            return
        recorder = self._recorder()
        recorder.end_step()
        if error is not None and not self._session.report.stopped:
            self._crashes.explain_end(error, recorder.window)
