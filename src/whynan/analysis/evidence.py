"""Turn arrays and paths into the small, plain parts of a finding."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.birth import Birth
from whynan.analysis.graph import ancestors, role_of
from whynan.analysis.numbers import Taint, every_one, is_float
from whynan.analysis.runs import Survey
from whynan.model.finding import Elements, Hop, Operand, Picture
from whynan.model.trace import Symptom, Trace, Value
from whynan.ops.vocabulary import ELEMENTWISE

if TYPE_CHECKING:
    from whynan.model.trace import Array

_GRID = 32
_MAX_INDICES = 8
_MAX_SAMPLES = 64
_MAX_PICTURES = 4
_PICTURE_SIDE = 48


def label(array: Array, born: Array) -> str:
    """The words beside the underlined expression, such as "2 of 640 values are -inf"."""
    values, count = array[born], int(born.sum())
    kinds = {"NaN": np.isnan(values).any(), "inf": (values == np.inf).any(), "-inf": (values == -np.inf).any()}
    present = [name for name, found in kinds.items() if found]
    kind = present[0] if len(present) == 1 else "not finite" if "NaN" in present else "infinite"
    if array.size == 1:
        return f"this is {kind}"
    return f"{count} of {array.size} values {'is' if count == 1 else 'are'} {kind}"


def elements(value: Value, born: Array) -> Elements:
    """The first bad elements, and a coarse map of them all. A cell with any never rounds to 0."""
    flat = np.flatnonzero(born)
    indices = [[int(i) for i in np.unravel_index(position, born.shape)] for position in flat[:_MAX_INDICES]]
    table = born.reshape(born.shape[0] if born.ndim > 1 else 1, -1)
    grid = [
        [round(float(cell.mean()), 4) or float(cell.any()) * 1e-4 for cell in _split(band, axis=1)]
        for band in _split(table, axis=0)
    ]
    return Elements(list(born.shape), value.dtype, len(flat), indices, grid)


def _split(table: Array, axis: int) -> list[Array]:
    return np.array_split(table, min(_GRID, table.shape[axis]), axis=axis)


def operands(birth: Birth) -> list[Operand]:
    """The element of each operand that went into the bad result. Only an elementwise op has one."""
    if birth.op.name not in ELEMENTWISE or not birth.adds_up:
        return []
    found = []
    for position, operand in enumerate(birth.op.inputs):
        element, index = birth.at(position), birth.index_in(position)
        if isinstance(operand, Value) and element is not None and index is not None:
            found.append(Operand(birth.name(position), list(operand.shape), operand.dtype, list(index), element))
    return found


def samples(trace: Trace, value: Value, born: Array) -> list[int]:
    """The rows of the batch that hold a born element. Nothing, unless the first axis is clearly the batch."""
    if not born.ndim or born.shape[0] != trace.batch_size or trace.batch_size == 1:
        return []
    batched = ancestors([value], lambda other: bool(other.shape) and other.shape[0] % len(born) == 0)
    if not any(map(_is_input, batched)):  # a weight can have as many rows as the batch, by chance
        return []
    rows = np.flatnonzero(born.reshape(len(born), -1).any(axis=1))
    return [] if len(rows) == len(born) else rows[:_MAX_SAMPLES].tolist()


def _is_input(value: Value) -> bool:
    if value.producer:
        return value.producer.phase == "input" or value.producer.name == "index"
    return role_of(value) in ("data", "output")


def image_batch(trace: Trace) -> Value | None:
    """The first value that is shaped like a batch of images."""
    values = (value for op in trace.ops if op.phase == "forward" for value in op.operands)
    for value in itertools.islice(values, 16):
        shape = value.shape
        is_weight = role_of(value) not in (None, "data")
        if len(shape) == 4 and shape[0] == trace.batch_size and is_float(value.dtype) and not is_weight:
            channels_first = shape[1] in (1, 3) and min(shape[2:]) >= 8
            if channels_first or (shape[3] in (1, 3) and min(shape[1:3]) >= 8):
                return value
    return None


def pictures(batch: Array, rows: list[int]) -> list[Picture]:
    """Small copies of the first few of these samples, with the channels last."""
    if batch.shape[1] in (1, 3):
        batch = batch.transpose(0, 2, 3, 1)
    stride = math.ceil(max(batch.shape[1:3]) / _PICTURE_SIDE)
    small = batch[rows[:_MAX_PICTURES], ::stride, ::stride].astype(np.float64)
    return [Picture(row, np.round(image, 3).tolist()) for row, image in zip(rows, small, strict=False)]


def hops(path: list[Value], seen: Survey) -> list[Hop]:
    """The birth, and each later op where it becomes NaN or enters the backward pass."""
    found: list[Hop] = []
    for value in path:
        op, taint = value.producer, seen.taints.get(value)
        if op is None or taint is None or op.name in ("move", "index"):  # these pass a value on, and make none
            continue
        previous = found[-1] if found else None
        changed = previous is None or (previous.result == "NaN") != (taint is Taint.NAN)
        if changed or (previous and previous.phase != op.phase == "backward"):
            named = op.forward or op
            found.append(Hop(named.name, taint.value, op.phase, op.location or named.location, named.module))
    return found[:4]


_NOUNS = {
    "loss": "loss",
    "gradient": "gradient",
    "weight": "weight tensor",
    "output": "output",
    "exception": "program's error",
}


def reached(trace: Trace, seen: Survey) -> str:
    """Everything that the value spoiled, such as "the loss, all 8 gradients"."""
    parts = []
    for kind in _NOUNS:
        every = [symptom for symptom in trace.symptoms if symptom.kind == kind and symptom.value in seen.order]
        if bad := list(filter(seen.shows, every)):
            parts.append(_in_words(bad[0], len(bad), len(every)))
    return ", ".join(parts)


def _in_words(first: Symptom, count: int, total: int) -> str:
    """Name `count` non-finite symptoms out of the `total` of their kind."""
    noun = _NOUNS[first.kind]
    if first.kind == "exception":
        return first.name or f"the {noun}"
    if first.subject or first.kind in ("loss", "output"):
        return first.subject or f"the {noun}"
    if count == 1 and first.name:
        return f"the {noun} `{first.name}`" if first.kind == "weight" else f"the gradient of `{first.name}`"
    if total == 1:
        return f"the {noun}"
    return f"{count} of {total} {noun}s" if count < total else f"{every_one(total)} {noun}s"


def outcome(symptom: Symptom, seen: Survey) -> str:
    """The end of a title: "made the loss NaN"."""
    kind = "NaN" if seen.taints[symptom.value] is Taint.NAN else "infinite"
    if symptom.kind == "exception":
        return "led to the program's error"
    subjects = {
        "loss": "the loss",
        "gradient": "the gradients",
        "weight": "the weights",
        "output": "the model's output",
    }
    return f"made {symptom.subject or subjects[symptom.kind]} {kind}"
