"""For each TensorFlow op that can lose a NaN: which of its output elements depend on one.

A rule gets a function that runs the op again with some arguments replaced, and a mark for each operand: 1 where it is
NaN, and 0 elsewhere. So it computes with finite numbers, and cannot meet the fault itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

Marks = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    operands: tuple[str, ...]
    reached: Callable[[Callable[..., Any], Marks], Any]
    in_graphs: Callable[[], bool] = lambda: True


def _largest(run: Callable[..., Any], marks: Marks) -> Any:
    return run(**marks) > 0.5


def _smallest(run: Callable[..., Any], marks: Marks) -> Any:
    return run(**{name: -mark for name, mark in marks.items()}) < -0.5


def _whole_row(run: Callable[..., Any], marks: Marks) -> Any:
    return tf.reduce_any(marks["logits"] > 0.5, -1, keepdims=True)


def _running_logsumexp(run: Callable[..., Any], marks: Marks) -> Any:
    return run(x=(marks["x"] - 1) * 1000) > -500


def _convolution(run: Callable[..., Any], marks: Marks) -> Any:
    by_input = run(input=marks["input"], filter=tf.ones_like(marks["filter"]))
    return by_input + run(input=tf.ones_like(marks["input"]), filter=marks["filter"]) > 0.5


_MAXIMA = ("nn.max_pool", "nn.max_pool_v2", "nn.max_pool3d", "nn.max_pool_with_argmax", "math._max")
RULES = {
    **dict.fromkeys(_MAXIMA, Rule(("input",), _largest)),
    "nn.dilation2d": Rule(("input", "filter"), _largest),
    "nn.relu": Rule(("features",), _largest),
    "nn.relu6": Rule(("features",), _largest),
    # Keras's losses look for a Softmax op in the graph, and compute in another way when they find none.
    "nn.softmax": Rule(("logits",), _whole_row, in_graphs=lambda: False),
    # On the CPU it is sound, and parting it from the bias that it is fused with could change the rounding.
    "nn.conv2d": Rule(
        ("input", "filter"), _convolution, in_graphs=lambda: bool(tf.config.list_physical_devices("GPU"))
    ),
    "math.maximum": Rule(("x", "y"), _largest),
    "math.minimum": Rule(("x", "y"), _smallest),
    "math._min": Rule(("input",), _smallest),
    "math.unsorted_segment_max": Rule(("data",), _largest),
    "math.unsorted_segment_min": Rule(("data",), _smallest),
    "math.cumulative_logsumexp": Rule(("x",), _running_logsumexp),
    "array.tensor_scatter_max": Rule(("tensor", "updates"), _largest),
    "array.tensor_scatter_min": Rule(("tensor", "updates"), _smallest),
}
