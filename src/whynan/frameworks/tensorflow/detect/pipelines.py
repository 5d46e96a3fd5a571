"""Follows a NaN in a batch back to the `tf.data` map or the eager preparation that made it.

TensorFlow runs a pipeline out of sight, so whynan reads each map's input again and looks. That moves the dataset's
shuffle, so it is only done once the run is ending.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from whynan import causes
from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record import graphs, sites
from whynan.frameworks.tensorflow.record.recording import FunctionCall, Recording
from whynan.frameworks.tensorflow.record.window import Window
from whynan.frameworks.tensorflow.replay import trace as replay
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Record
from whynan.model.history import History
from whynan.model.step import Step
from whynan.runtime.session import Session

_SECONDS = 10


class Pipelines:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._prepared: deque[tuple[Tensor, Recording]] = deque(maxlen=3)
        self._maps: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def on_map(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mapped = original(*args, **kwargs)
        if not tf.inside_function():
            self._maps[mapped] = None
            if not compat.executing_eagerly():
                graphs.notes(tf.compat.v1.get_default_graph()).maps.append(mapped)
        return mapped

    def on_prepared(self, tensor: Tensor, window: Window) -> None:
        """An eager op made `tensor` before the first step. The last few that are not finite are kept."""
        if tensor.dtype.is_floating and compat.shape(tensor) and not kernels.is_finite(tensor):
            self._prepared.append((tensor, window.recording_of("loss", [tensor])))

    def follow(self, diagnosis: Diagnosis, step: Step, may_read_again: bool) -> Diagnosis:
        """Diagnose the step again with the origin of its bad batch, if that can be found."""
        born, trace = diagnosis.born, diagnosis.trace
        if trace is None or born is None or born.source is None or born not in diagnosis.arrays:
            return diagnosis
        if not causes.named(diagnosis.finding.cause).came_with_data:
            return diagnosis
        recording = None
        with self._session.guard("looking into the input pipeline"), compat.eager_mode():
            recording = self._find(diagnosis.arrays[born], may_read_again)
        if recording is None:
            return diagnosis
        build = functools.partial(replay.build, recording, step.number or 0, step.framework, History())
        origin = self._session.diagnoser.examine(build, step.as_seen()).finding
        if not origin.is_explained or causes.named(origin.cause).came_with_data:
            return diagnosis
        origin.phase, born.source.origin = "input", origin
        diagnosis = self._session.diagnoser.examine(lambda: trace, step.as_seen(), with_fixes=True)
        with self._session.guard("naming the record"):
            diagnosis.finding.records = self._records_given(recording, diagnosis.finding.samples)
        return diagnosis

    def _records_given(self, recording: Recording, samples: list[int]) -> list[Record]:
        """The batch holds what the map made, so it is the map's argument that is found in the program's tables."""
        call = recording.records[-1]  # the recording of an eager preparation ends on its mark instead
        if not isinstance(call, FunctionCall) or len(samples) != 1:
            return []
        arguments = call.inputs[: len(call.inputs) - len(call.graph.external_captures)]
        records = self._session.provenance.records_of([kernels.as_array(arg)[None] for arg in arguments], [0])
        return [replace(record, sample=samples[0]) for record in records]

    def _find(self, batch: Any, may_read_again: bool) -> Recording | None:
        """The work whose result is in the batch, value for value."""
        bad_row = next(row for row in np.atleast_1d(batch) if not kernels.is_finite(row))
        for tensor, recording in reversed(self._prepared):
            if _is_part_of(bad_row, kernels.as_array(tensor)):
                return recording
        deadline = time.monotonic() + _SECONDS
        for mapped in list(self._maps) if may_read_again else ():
            for result, recording in _spoiled_elements(mapped, deadline):
                if _is_part_of(result, batch):
                    return recording
        return None


def _spoiled_elements(mapped: Any, deadline: float) -> Iterator[tuple[Any, Recording]]:
    """Each non-finite result that the map makes of a finite element, with a recording of that call."""
    source, function = compat.map_parts(mapped)
    graph = function.graph
    if not any(graphs.site(op).user for op in graph.get_operations()) or compat.calls_python(mapped):
        return
    variant, *captured = [_outside_its_graph(tensor) for tensor in (compat.variant(source), *function.captured_inputs)]
    if variant is None or any(tensor is None for tensor in captured):
        return
    for element in tf.data.experimental.from_variant(variant, source.element_spec):
        if time.monotonic() > deadline:
            return
        args = tf.nest.flatten(element)
        if not all(isinstance(arg, tf.Tensor) and graphs.is_plain(arg) and kernels.is_finite(arg) for arg in args):
            continue
        inputs = [*args, *captured]
        for tensor, result in zip(graph.outputs, compat.call_flat(function, inputs), strict=True):
            if graphs.is_plain(result) and not kernels.is_finite(result):
                call = FunctionCall(graph, inputs, [], sites.here(), {}, {tensor.name: "loss"}, False)
                yield kernels.as_array(result), Recording([call], {})


def _outside_its_graph(tensor: Tensor) -> Tensor | None:
    """A TensorFlow 1 tensor's value, unless that needs a feed or a session's state."""
    if isinstance(tensor, compat.EagerTensor):
        return tensor
    values: dict[str, Tensor] = {}
    for op in graphs.needed([tensor.op]):
        if op.type == "Placeholder" or op.type in graphs.VARIABLES or "Table" in op.type:
            return None
        if op.type == "Const":
            values[op.outputs[0].name] = tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)
            continue
        attrs = kernels.attrs_of(op)
        results = kernels.run(op.type, attrs, [values[operand.name] for operand in op.inputs], len(op.outputs))
        values.update(zip((output.name for output in op.outputs), results, strict=True))
    return values[tensor.name]


def _is_part_of(element: Any, batch: Any) -> bool:
    if batch.size % element.size:
        return False
    rows = batch.reshape(-1, element.size).astype(np.float64)
    same = np.isclose(rows, element.reshape(-1).astype(np.float64), rtol=1e-2, equal_nan=True)
    return bool(same.all(axis=1).any())
