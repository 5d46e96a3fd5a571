"""Follows a NaN in a batch back into the `tf.data` map that made it.

TensorFlow runs a pipeline out of sight, so after a failure whynan reads each map's input again and looks.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from whynan.finding import Finding, Related
from whynan.frameworks.tensorflow import gradients, graphs, kernels, private
from whynan.frameworks.tensorflow.recording import FunctionCall, Recording
from whynan.history import History
from whynan.session import Session

if TYPE_CHECKING:
    from whynan.diagnosis import Diagnosis

_SECONDS = 10


class Pipelines:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._maps: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def on_map(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mapped = original(*args, **kwargs)
        if private.executing_eagerly():
            self._maps[mapped] = None
        return mapped

    def follow(self, diagnosis: Diagnosis, seen: Finding) -> Diagnosis:
        """Reading again advances a shuffle, so it is only done when the run stops anyway."""
        born, trace = diagnosis.born, diagnosis.trace
        if diagnosis.finding.cause != "bad-input" or self._session.options.on_nan != "stop":
            return diagnosis
        if trace is None or born is None or born.source is None or born not in diagnosis.arrays:
            return diagnosis
        deadline = time.monotonic() + _SECONDS
        for mapped in list(self._maps):
            first = None
            for result, recording in _spoiled_elements(mapped, deadline):
                first = first or recording
                if _is_part_of(result, diagnosis.arrays[born]):
                    origin = self._examine(recording, seen)
                    if origin.cause == "unknown":
                        return diagnosis
                    origin.phase, born.source.origin = "input", origin
                    return self._session.examine(lambda: trace, seen)
            if first is not None and (location := self._examine(first, seen).location):
                diagnosis.finding.related.append(Related("this map also makes non-finite values", location))
        return diagnosis

    def _examine(self, recording: Recording, seen: Finding) -> Finding:
        from whynan.frameworks.tensorflow import replay

        coarse = Finding("unknown", seen.title, step=seen.step, framework=seen.framework)
        return self._session.examine(
            lambda: replay.build(recording, coarse, History()), coarse, with_fixes=False
        ).finding


def _spoiled_elements(mapped: Any, deadline: float) -> Iterator[tuple[Any, Recording]]:
    """Each non-finite result that the map makes of a finite element, with a recording of that call."""
    source, function = private.map_parts(mapped)
    graph = function.graph
    if not any(graphs.site(op).user for op in graph.get_operations()) or private.calls_python(mapped):
        return
    for element in source:
        if time.monotonic() > deadline:
            return
        args = tf.nest.flatten(element)
        if not all(isinstance(arg, tf.Tensor) and graphs.is_plain(arg) and kernels.is_finite(arg) for arg in args):
            continue
        for tensor, result in zip(graph.outputs, tf.nest.flatten(function(*args)), strict=True):
            if graphs.is_plain(result) and not kernels.is_finite(result):
                inputs = [*args, *function.captured_inputs]
                call = FunctionCall(graph, inputs, [], gradients.here(), {}, {tensor.name: "loss"}, False)
                yield kernels.as_array(result), Recording([call], {})


def _is_part_of(element: Any, batch: Any) -> bool:
    if batch.size % element.size:
        return False
    rows = batch.reshape(-1, element.size).astype(np.float64)
    same = np.isclose(rows, element.reshape(-1).astype(np.float64), rtol=1e-2, equal_nan=True)
    return bool(same.all(axis=1).any())
