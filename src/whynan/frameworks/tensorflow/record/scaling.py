"""Tells a loss that has been multiplied by a loss scale."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record.recording import EagerCall, Input, Record

_SMALLEST_SCALE = 128  # a smaller constant is more likely the weight of a term


def unscaled(loss: Tensor) -> Tensor:
    """A graph's loss before a loss scale, which is a variable or an argument and may harmlessly overflow it."""
    if loss.op.type == "Mul":
        rest = [tensor for tensor in loss.op.inputs if not _is_scale(tensor)]
        if len(rest) == 1:
            return rest[0]
    return loss


def _is_scale(tensor: Tensor) -> bool:
    while tensor.op.type in ("Cast", "Identity"):
        tensor = tensor.op.inputs[0]
    if tensor.op.type == "Const" and tensor.shape.rank == 0:
        return float(tf.get_static_value(tensor)) >= _SMALLEST_SCALE
    return tensor.shape.rank == 0 and tensor.op.type in ("ReadVariableOp", "Placeholder", "VariableV2")


def scale_of(losses: Sequence[Tensor], records: Sequence[Record]) -> float | None:
    """The variable or large number that an eager loss was last multiplied by, if any."""
    makers = {key: call for call in records if isinstance(call, EagerCall) for key in call.outputs}

    def as_scale(item: Input) -> float | None:
        if not isinstance(item, int):
            number = 0.0 if compat.shape(item) else float(compat.view(item))
            return number if number >= _SMALLEST_SCALE else None
        match makers.get(item):
            case EagerCall("Cast" | "Identity", _, [operand]):
                return as_scale(operand)
            case EagerCall("ReadVariableOp", _, [variable]) if variable.role != "weight":
                return variable.norm()
        return None

    products = (makers.get(compat.identity(loss)) for loss in losses)
    factors = (item for call in products if call and call.type == "Mul" for item in call.inputs)
    return next(filter(None, map(as_scale, factors)), None)
