"""Run a TensorFlow step with changed code, eagerly, whichever way it ran at first."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from whynan import source
from whynan.analysis.graph_trial import GraphTrial
from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.replay import names
from whynan.frameworks.tensorflow.replay.nodes import Node, Slot
from whynan.frameworks.tensorflow.replay.trace import TensorFlowTrace
from whynan.model.trace import Op, Value
from whynan.model.trial import Changes, TrialError


class TensorFlowTrial(GraphTrial):
    backend = "tensorflow"
    trace: TensorFlowTrace

    unobserved = staticmethod(compat.eager_mode)  # the trace's own would stop the trial's tape too

    @functools.cached_property
    def _slots(self) -> dict[Value, Slot]:
        return {value: slot for slot, value in self.trace.values.items()}

    def is_weight(self, value: Value) -> bool:
        return super().is_weight(value) or self._slots[value].starts_a_weight

    def source(self, value: Value) -> Any:
        return self.trace.sources.get(value, self._slots[value].tensor)

    def compute(self, op: Op, given: dict[Value, Any], changes: Changes) -> list[Any]:
        node, inputs = self.trace.nodes[op], self.trace.inputs(op, given)
        for position, slot in enumerate(node.inputs):
            if op in changes.numbers and names.is_number(slot):
                old, new = (tf.constant(number, slot.tensor.dtype) for number in changes.numbers[op])
                if float(slot.tensor) == float(old):
                    inputs[position] = new
        for keyword, number in changes.keywords.get(op, {}).items():
            position = [argument.name for argument in compat.op_def(node.type).input_arg].index(keyword)
            inputs[position] = tf.constant(number, inputs[position].dtype)
        return self.trace.outputs(op, _run(node, inputs))

    def differentiate(self, function: Callable[..., Any], weights: list[Any]) -> tuple[Any, Any, list[Any]]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            losses, others = function(weights)
        return losses, others, [g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(losses, weights)]


def _run(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    """Run a kernel so that a tape sees it. The run may still be going on, so no gradient of the user's is called."""
    if node.type == "ResourceGather" and not node.frozen:  # its own gradient wants a variable
        return [tf.gather(*inputs, batch_dims=node.attrs.get("batch_dims", 0))]
    results = node.run(inputs)
    if not node.variables and not node.frozen:
        if (code := compat.gradient_code(node.type)) and source.is_user_file(code.co_filename):
            raise TrialError(f"the gradient of `{node.type}` is the program's own")
        tf.__internal__.record_gradient(node.type, inputs, tuple(itertools.chain(*node.attrs.items())), results)
    return results


prepare = TensorFlowTrial
