"""Checks the results of work that does not train."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from whynan.frameworks.tensorflow import kernels
from whynan.frameworks.tensorflow.compat import Operation, Tensor
from whynan.frameworks.tensorflow.detect.steps import Confirm, Steps
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.record.checks import GraphChecks
from whynan.frameworks.tensorflow.record.recording import Recording
from whynan.frameworks.tensorflow.replay.trace import changed
from whynan.model.trace import SymptomKind


class Result(NamedTuple):
    """A value that an evaluation or a prediction gave."""

    key: Any  # by which the caller finds the tensor again
    kind: SymptomKind | None  # None where nothing has shown whether it is a loss, an output or a metric
    value: Any

    @property
    def checked_as(self) -> SymptomKind:
        """A number must be finite, as a loss must. An array may hold infinities, as masked logits do."""
        return self.kind or ("output" if np.ndim(kernels.as_array(self.value)) else "loss")

    @property
    def fails(self) -> bool:
        return kernels.has_nan(self.value) if self.checked_as == "output" else not kernels.is_finite(self.value)


_SYMPTOMS = {"loss": "the loss is not finite", "output": "the model's output holds NaN", None: "a result is not finite"}


def review(
    steps: Steps, results: Sequence[Result], recording_of: Callable[[Result], Recording], confirm: Confirm | None = None
) -> Result | None:
    """Report one of the results that fail, a loss if there is one, and return it."""
    failed = min((result for result in results if result.fails), key=lambda r: r.kind != "loss", default=None)
    if failed is not None:
        recording = replace(recording_of(failed), subject=None if failed.kind else "a result")
        steps.report(steps.session.events.value_read, steps.describe(_SYMPTOMS[failed.kind], recording, confirm))
    elif results:
        steps.live = None
        if (checker := steps.session.checker) and not checker.fallback:
            recording = replace(recording_of(results[0]), subject="a result")
            recording.keep_variables()
            checker.fallback = steps.sound_trace(recording, 0, exact=False), changed
    return failed


def of_graph(checks: GraphChecks, fetched: Mapping[str, Any], outputs: Sequence[Any]) -> list[Result]:
    """The results of a graph's run: its known losses and outputs, or else those of the program's that are smooth."""
    known = [Result(name, kind, fetched[name]) for name, kind in checks.symptoms.items() if name in fetched]
    return known or [Result(name, None, outputs[index]) for index, name in checks.smooth.items()]


def smooth_outputs(ops: Iterable[Operation], outputs: Sequence[Tensor], weights: Container[str]) -> dict[int, str]:
    """The position and name of each output that varies smoothly with the weights, so no accuracy or count.

    They are what is checked of a graph that has no known loss or model output.
    """
    smooth = graphs.differentiable_from(ops, weights)
    return {i: tensor.name for i, tensor in enumerate(outputs) if tensor.dtype.is_floating and tensor.op.name in smooth}
