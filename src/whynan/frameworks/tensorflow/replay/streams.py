"""The dataset ops into which AutoGraph turns `for batch in dataset`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from whynan.frameworks.tensorflow.compat import Graph, Operation
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.replay import interpreter
from whynan.frameworks.tensorflow.replay.nodes import Missing, Slot
from whynan.ops.vocabulary import BATCH

OPS = frozenset({"ScanDataset", "TakeWhileDataset", "ReduceDataset"})

Call = Callable[[Graph, list[Any]], list[Any]]


def apply(op: Operation, inputs: list[Any], call: Call, may_read: bool) -> list[Any] | Missing:
    """The outputs of one of these ops. In a replay, a dataset is a Python iterator over lists of tensors."""
    body = next(iter(graphs.bodies(op)), None)
    if isinstance(inputs[0], Missing) and op.inputs[0].op.type in OPS:
        return inputs[0]
    if body is None or not isinstance(inputs[0], Slot | Iterator):
        return Missing("the dataset that it loops over was built inside the graph")
    if isinstance(inputs[0], Slot) and not may_read:
        return Missing("it loops over a dataset, which is not read again while the run goes on")
    count = 0 if op.type == "TakeWhileDataset" else len(op.get_attr("Tstate"))
    state, captured = inputs[1 : 1 + count], inputs[1 + count :]
    elements = inputs[0]
    if isinstance(elements, Slot):
        placeholders = body.inputs[count : len(body.inputs) - len(captured)]
        specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in placeholders)
        dataset = tf.data.experimental.from_variant(elements.tensor, specs)
        elements = ([interpreter.outside(tensor, BATCH) for tensor in element] for element in dataset)

    def steps() -> Iterator[list[Any]]:
        for element in elements:
            results = call(body, [*state, *element, *captured])
            if op.type != "TakeWhileDataset":
                state[:] = results[:count]
                yield results[count:]
            elif isinstance(results[0], Slot) and results[0].tensor.numpy():
                yield element
            else:
                return

    if op.type != "ReduceDataset":
        return [steps()]
    for _ in steps():
        pass
    return state
