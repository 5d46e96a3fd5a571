"""After an op that may lose a NaN, put NaN into the outputs that depend on one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from whynan.frameworks.tensorflow.keep_nans.dependence import RULES, Rule
from whynan.frameworks.tensorflow.keep_nans.private import around_ops


def installed() -> AbstractContextManager[None]:
    return around_ops({path: functools.partial(_keeping, rule) for path, rule in RULES.items()})


def _keeping(rule: Rule, op: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    result = op(**arguments)
    output = result[0] if isinstance(result, tuple) else result
    # A ragged tensor is taken apart and comes back here in dense pieces.
    if not isinstance(output, tf.Tensor) or not output.dtype.is_floating:
        return result
    eager = tf.executing_eagerly()
    if not eager and not rule.in_graphs():
        return result
    operands = {name: tf.convert_to_tensor(arguments[name], output.dtype) for name in rule.operands}
    if eager and not any(map(_has_nan, operands.values())):
        return result

    def run(**replaced: Any) -> Any:
        again = op(**arguments | replaced | {"name": None})
        return again[0] if isinstance(again, tuple) else again

    with tf.name_scope("keep_nans"):
        operands = {name: tf.stop_gradient(operand) for name, operand in operands.items()}
        nans = {name: tf.math.is_nan(operand) for name, operand in operands.items()}
        reached = rule.reached(run, {name: tf.cast(mask, output.dtype) for name, mask in nans.items()})
        # The NaN is taken from the operands, so that a diagnosis can follow it back to where it was born.
        zero = tf.zeros([], output.dtype)
        nan = tf.add_n([tf.reduce_sum(tf.where(nans[name], operands[name], zero)) for name in operands])
        # Multiplying by 1 is exact, for the gradient too. Adding 0 is not: it turns -0.0 into 0.0.
        kept = output * tf.where(reached & ~tf.math.is_nan(output), nan, tf.ones([], output.dtype))
    return type(result)(kept, *result[1:]) if isinstance(result, tuple) else kept


def _has_nan(tensor: Any) -> bool:
    return bool(np.isnan(np.asarray(tensor)).any())
