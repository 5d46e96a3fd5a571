"""Make a replay round as the compiled step did.

XLA fuses ops, which changes the last bits. That decides whether `a*a - 2*a*b + b*b` is just below 0, or whether a
kernel matrix is still positive definite.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from whynan.frameworks.jax import compat
from whynan.frameworks.jax.dataflow.graph import Compute
from whynan.frameworks.jax.dataflow.passes import is_float
from whynan.frameworks.jax.replay.trace import JaxTrace
from whynan.frameworks.jax.replay.unroll import Unrolling
from whynan.model.trace import Tensor, Value

_FRAGILE = frozenset(
    {"sqrt", "rsqrt", "log", "log1p", "div", "reciprocal", "pow", "acos", "asin", "acosh", "atanh", "cholesky", "lu"}
)
_MAX_OPS = 5000  # compiling more would take minutes


def round_as_compiled(graph: Unrolling) -> None:
    """Give each operand of an op with a limited domain the value that it has when the whole graph is compiled.

    The difference is added as a constant, so that a replay with other values, or with a derivative, still works.
    """
    operands = (value for node in graph.nodes if node.name in _FRAGILE for value in node.operands if value.producer)
    wanted = list(dict.fromkeys(filter(is_float, operands)))
    if not wanted or len(graph.nodes) > _MAX_OPS:
        return

    def adopt(value: Any, tensor: Tensor) -> Any:
        if not tensor.is_finite():
            graph.non_finite.add(value)
        if value not in fused:
            return None
        alone, node = tensor.numpy(), value.producer
        offset = np.asarray(fused[value]) - alone
        offset = np.where(np.isfinite(offset), offset, 0).astype(alone.dtype)
        if not offset.any():
            return None
        node.compute = _shifted(node.compute, node.outputs.index(value), offset)
        return alone + offset

    with compat.aside(), np.errstate(all="ignore"):
        fused = dict(zip(wanted, _compiled(graph, wanted), strict=True))
        JaxTrace(framework="jax", step=0, ops=[*graph.nodes], symptoms=[], sources=graph.arrays).run(adopt)


def _compiled(graph: Unrolling, wanted: list[Value]) -> list[Any]:
    def run(sources: list[Any]) -> list[Any]:
        live = dict(zip(graph.arrays, sources, strict=True))
        for node in graph.nodes:
            live.update(zip(node.outputs, node.compute(node.arguments_from(live), False), strict=True))
        return [live[value] for value in wanted]

    return jax.jit(run)(list(graph.arrays.values()))


def _shifted(compute: Compute, position: int, offset: Any) -> Compute:
    """Add an offset to one of an op's results, except in float64."""

    def shifted(arguments: Sequence[Any], precise: bool) -> list[Any]:
        results = compute(arguments, precise)
        if not precise:
            results[position] = results[position] + offset
        return results

    return shifted
