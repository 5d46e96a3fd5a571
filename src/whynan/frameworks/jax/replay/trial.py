"""Run a JAX step with changed code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from whynan.analysis.graph_trial import GraphTrial
from whynan.frameworks.jax.dataflow.graph import Node
from whynan.model.trace import Op, Value
from whynan.model.trial import Changes


class JaxTrial(GraphTrial):
    backend = "jax"

    def compute(self, op: Op, given: dict[Value, Any], changes: Changes) -> list[Any]:
        assert isinstance(op, Node)
        arguments = op.arguments_from(given)
        if op in changes.numbers:
            old, new = changes.numbers[op]
            for position, item in enumerate(op.arguments):
                if not isinstance(item, Value) and np.all(item == old):
                    arguments[position] = np.full_like(item, new)
        return op.compute(arguments, False)

    def differentiate(self, function: Callable[..., Any], weights: list[Any]) -> tuple[Any, Any, list[Any]]:
        losses, pull_back, others = jax.vjp(function, weights, has_aux=True)
        return losses, others, pull_back([jnp.ones_like(loss) for loss in losses])[0]


prepare = JaxTrial
