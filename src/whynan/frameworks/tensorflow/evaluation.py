"""Is a non-finite result of a graph that does not train a symptom? A loss or a prediction is; a metric is not."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from whynan.frameworks.tensorflow import checks, graphs, kernels
from whynan.frameworks.tensorflow.nodes import Slot
from whynan.frameworks.tensorflow.private import Operation, Tensor
from whynan.frameworks.tensorflow.recording import Recording
from whynan.trace import ReplayError, SymptomKind

_MAX_FALSE_LEADS = 3


class Results:
    """The results that vary smoothly with the weights, which rules out accuracies and counts."""

    def __init__(self, ops: Sequence[Operation], results: Sequence[Tensor], weights: Container[str]) -> None:
        smooth = graphs.differentiable_from(ops, weights)
        self._suspects = [
            (index, tensor)
            for index, tensor in enumerate(results)
            if tensor.dtype.is_floating and tensor.op.name in smooth
        ]
        self._false_leads = 0

    def symptom(
        self, values: Sequence[Any], inputs: Iterable[Any], recording: Callable[[str], Recording]
    ) -> tuple[str, SymptomKind, Any] | None:
        """`recording` gives the call's recording with the named tensor as an output."""
        for index, tensor in self._suspects:
            if kernels.is_finite(values[index]):
                continue
            array = kernels.as_array(values[index])
            if array.ndim == 0 and checks.is_called_a_loss(graphs.site(checks.maker(tensor)).location):
                return tensor.name, "loss", array
            if kernels.has_nan(array) and self._false_leads < _MAX_FALSE_LEADS:
                if _model_failed(recording(tensor.name), array, [kernels.as_array(item) for item in inputs]):
                    return tensor.name, "output", array
                self._false_leads += 1
        return None


def _model_failed(recording: Recording, result: Any, inputs: list[Any]) -> bool:
    """Whether a layer gave NaN, or the result has a row for each sample and no NaN was handed in."""
    from whynan.frameworks.tensorflow import names, replay
    from whynan.frameworks.tensorflow.unroll import Unroller

    with replay.unobserved():
        try:
            marked = Unroller(recording).marked
        except ReplayError:
            return False
    nodes = replay.ancestors(slot for kind, slot, _ in marked if kind == "output" and isinstance(slot, Slot))
    if any(
        names.name(node) in ("matmul", "conv")
        and any(slot.source and slot.source.role == "weight" for slot in node.inputs)
        and kernels.has_nan(node.outputs[0].tensor)
        for node in nodes
    ):
        return True
    handed_in = (slot for node in nodes for slot in node.inputs if slot.source and graphs.is_plain(slot.tensor))
    per_sample = result.ndim > 1 and any(array.shape[:1] == result.shape[:1] for array in inputs)
    return per_sample and not any(slot.source.role != "weight" and kernels.has_nan(slot.tensor) for slot in handed_in)  # type: ignore[union-attr]
