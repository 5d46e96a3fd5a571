"""An epsilon that a graph loses when it is optimized.

Grappler and XLA both turn `1 - p + 1e-8` into `(1 + 1e-8) - p`, and in float32 that sum is exactly 1.
"""

from __future__ import annotations

from typing import Any

from whynan.frameworks.tensorflow import kernels
from whynan.frameworks.tensorflow.record.sites import OpSite
from whynan.frameworks.tensorflow.replay import names
from whynan.frameworks.tensorflow.replay.nodes import Slot
from whynan.model.finding import Location

_SUMS = ("Add", "AddV2", "Sub")


def fold(op_type: str, inputs: list[Any], site: OpSite, notes: list[str]) -> Slot | None:
    """Give the sum without the epsilon, if the op adds one to a sum whose own number is too large to change by it.

    The notes on sums that came to 0 go first, as there the epsilon would have mattered.
    """
    if op_type not in _SUMS or not all(isinstance(item, Slot) for item in inputs):
        return None
    inner, small = inputs if op_type == "Sub" or names.is_number(inputs[1]) else inputs[::-1]
    if not names.is_number(small) or inner.node is None or inner.node.type not in _SUMS:
        return None
    epsilon = kernels.as_array(small.tensor)
    for constant in (kernels.as_array(slot.tensor) for slot in inner.node.inputs if names.is_number(slot)):
        if epsilon and constant + epsilon == constant == constant - epsilon:
            position = len(notes) if kernels.as_array(inner.tensor).all() else 0
            notes.insert(position, _note(float(epsilon), float(constant), inner.tensor.dtype.name, site.location))
            return inner
    return None


def _note(epsilon: float, constant: float, dtype: str, location: Location | None) -> str:
    where = f" on line {location.line}" if location else ""
    return (
        f"TensorFlow's graph optimizer removed the epsilon{where}: it adds the constants first, and {constant:g} + "
        f"{epsilon:g} is exactly {constant:g} in {dtype}. Run eagerly, the sum keeps it."
    )
