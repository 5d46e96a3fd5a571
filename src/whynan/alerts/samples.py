"""Finds the samples that carry a spike, and shows it by computing the loss without them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.graph import ancestors, role_of
from whynan.analysis.numbers import is_float, ordinary
from whynan.model.trace import Tensor, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_NEAR_THE_LOSS = 12  # values, counted back from it
_STANDS_OUT = 6.0  # times the batch's median
_MOST_OF_THE_SPIKE = 0.5


@dataclass
class Carriers:
    samples: list[int]
    largest: float  # the magnitude in them that stands out most
    typical: float  # the same in the batch's middle sample
    is_data: bool  # that was measured in the data, and not in what the model made of it
    loss_without: float | None  # with a typical sample in their place; None if the loss cannot be computed again


def find_carriers(trace: Trace, loss: float, usual_loss: float) -> Carriers | None:
    """None unless a few samples stand out, and most of the spike goes away without them.

    Where the loss comes out of a call that the trace leaves out, it is enough that they stand out in the data.
    """
    losses, size = [symptom.value for symptom in trace.symptoms if symptom.kind == "loss"], trace.batch_size
    if not size or size < 3:
        return None
    batched = [value for value in ancestors(losses) if value.shape[:1] == (size,) and not _is_state(value)]
    data = {value for value in (*batched, *trace.batch) if value.shape[:1] == (size,) and _is_cut_from_data(value)}
    outputs = {value for value in batched if role_of(value) == "output"}
    sizes = _odd_sizes(trace, {*data, *outputs, *batched[:_NEAR_THE_LOSS]})
    if not sizes:
        return None
    value = max(sizes, key=lambda value: (value in data, sizes[value].max() / (np.median(sizes[value]) or 1.0)))
    samples, middle = _outliers(sizes[value]), int(np.argsort(sizes[value])[size // 2])
    carriers = Carriers(samples.tolist(), float(sizes[value].max()), float(sizes[value][middle]), value in data, None)
    if not batched:
        return carriers
    replaced = {*data, *outputs, value}
    with_them = _loss_without(trace, replaced, losses, samples[:0], middle)
    carriers.loss_without = _loss_without(trace, replaced, losses, samples, middle)
    is_faithful = math.isclose(with_them, loss, rel_tol=0.05)  # the program may have changed a tensor since
    return carriers if is_faithful and loss - carriers.loss_without > _MOST_OF_THE_SPIKE * (loss - usual_loss) else None


def _odd_sizes(trace: Trace, values: set[Value]) -> dict[Value, Array]:
    """Each sample's largest magnitude, for those of the values in which a few samples stand out."""
    found: dict[Value, Array] = {}

    def measure(value: Value, tensor: Tensor) -> None:
        if value in values and is_float(value.dtype) and all(value.shape):
            magnitudes = np.abs(ordinary(tensor.numpy())).astype(np.float64).reshape(value.shape[0], -1)
            sizes = np.nan_to_num(magnitudes, posinf=0.0).max(axis=1)
            if 0 < _outliers(sizes).size <= max(len(sizes) // 4, 1):
                found[value] = sizes

    trace.run(measure)
    return found


def _outliers(sizes: Array) -> Array:
    return np.flatnonzero(sizes > max(_STANDS_OUT * np.median(sizes), sizes.max() / _STANDS_OUT))


def _is_state(value: Value) -> bool:
    return {"data", "output"}.isdisjoint(map(role_of, ancestors([value])))


def _is_cut_from_data(value: Value) -> bool:
    """Whether it is a part of the batch: data, or taken from data of another length with no weight involved."""
    if value.source:
        return value.source.role == "data"
    operands = value.producer.operands if value.producer else []
    is_batched_already = any(operand.shape[:1] == value.shape[:1] and is_float(operand.dtype) for operand in operands)
    return not is_batched_already and {"weight", "output"}.isdisjoint(map(role_of, ancestors(operands)))


def _loss_without(trace: Trace, data: set[Value], losses: list[Value], samples: Array, typical: int) -> float:
    found: list[float] = []

    def replace(value: Value, tensor: Tensor) -> Array | None:
        if value in losses:
            found.append(float(ordinary(tensor.numpy()).mean()))
        if value not in data:
            return None
        array = np.array(tensor.numpy())
        array[samples] = array[typical]
        return array

    trace.run(replace)
    return sum(found) / len(found)
