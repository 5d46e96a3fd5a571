"""The sound step as it ran: which of its values are the batch, and what each value held."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.graph import Readers, ancestors, makers, role_of
from whynan.analysis.numbers import Taint, is_float, ordinary, taint_of
from whynan.analysis.runs import collect
from whynan.model.trace import Op, Tensor, Trace, Value, Visitor
from whynan.ops.spec import Interval

if TYPE_CHECKING:
    from whynan.model.trace import Array

FINITE, INFINITE, NAN = range(3)


def severity(tensor: Tensor) -> int:
    if tensor.is_finite():
        return FINITE
    return NAN if taint_of(ordinary(tensor.numpy())) is Taint.NAN else INFINITE


def is_weight(value: Value) -> bool:
    return role_of(value) == "weight" and "float" in value.dtype


def is_forward(op: Op) -> bool:
    """A backward pass or an update that the user wrote out counts too, as no forward op stands for its ops."""
    is_handwritten = op.forward is None and op.location and not op.library and "optimizer" not in op.attrs
    return op.phase in ("input", "forward") or bool(is_handwritten)


def inputs_of(trace: Trace) -> dict[Value, Array]:
    """All that may be a part of the batch: data from outside, rows cut or stacked, and numbers drawn as data."""
    readers, found = Readers(trace), dict[Value, None]()
    for op in filter(is_forward, trace.ops):
        found |= dict.fromkeys(
            v for v in op.operands if role_of(v) == "data" and not all(map(_cuts_rows, readers.of(v)))
        )
        is_drawn = op.phase == "input" and not op.operands and op.name not in ("fill", "empty")
        if is_drawn or _cuts_rows(op) or _collates(op):
            found |= dict.fromkeys(op.outputs)
    arrays = collect(trace, [value for value in found if value.shape and 0 not in value.shape])
    return {value: array for value, array in arrays.items() if array.dtype.kind in "biuf"}


def _cuts_rows(op: Op) -> bool:
    if op.name not in ("index", "move") or not (op.operands and op.outputs and role_of(op.operands[0]) == "data"):
        return False
    whole, part = op.operands[0].shape, op.outputs[0].shape
    return bool(whole and part) and whole[1:] == part[1:] and whole[0] >= 2 * part[0]


def _collates(op: Op) -> bool:
    """It stacks samples that a dataset has made one by one."""
    return (
        op.name == "move"
        and op.phase == "input"
        and len(op.operands) > 1
        and op.outputs[0].shape[:1] == (len(op.operands),)
    )


def replacing(values: dict[Value, Array]) -> Visitor:
    return lambda value, _: values.get(value)


def row_peaks(rows: Array) -> Array:
    """The largest finite magnitude in each row."""
    magnitudes = np.abs(rows.astype(np.float64))
    return np.asarray(magnitudes.max(axis=1, initial=0.0, where=np.isfinite(magnitudes)))


def fingerprint(array: Array) -> bytes:
    return hashlib.blake2b(np.ascontiguousarray(array).tobytes(), digest_size=16).digest()


def batch_among(
    inputs: dict[Value, Array], earlier: Container[bytes], loaded: dict[Value, Array]
) -> dict[Value, Array]:
    """What is the same in every step is a constant of the program, and no part of the batch.

    The exception has equal rows, one for each sample, as a mask has in a step without padding. What a
    loader gave is always a part, and the pieces that a part was put together from are none.
    """
    sizes = {len(array) for array in inputs.values() if fingerprint(array) not in earlier}
    batch = loaded | {
        value: array
        for value, array in inputs.items()
        if len(array) in sizes and (fingerprint(array) not in earlier or (array == array[0]).all())
    }
    pieces = set(ancestors(operand for op in makers(batch) for operand in op.operands))
    return {value: array for value, array in batch.items() if value in loaded or value not in pieces}


class Baseline:
    """What a changed step is compared with. Making one runs the step once, and raises `ReplayError` if that fails."""

    def __init__(self, trace: Trace, batch: dict[Value, Array]) -> None:
        self.trace, self.batch = trace, batch
        self.size = trace.batch_size or 0
        self.ops = list(filter(is_forward, trace.ops))
        self.readers = Readers(trace)
        self.from_batch = self._downstream(batch)
        self.from_weights = self._downstream(value for op in self.ops for value in op.operands if is_weight(value))
        self.ranges: dict[Value, Interval] = {}  # of the finite elements
        self.severities: dict[Value, int] = {}  # of the values that are not finite
        self._arrays = dict(batch)
        self._measured = {value for op in self.ops for value in (*op.operands, *op.outputs) if not is_weight(value)}
        trace.run(self._visit)

    def varies(self, value: Value | float) -> bool:
        return value in self.from_batch or value in self.from_weights

    def array(self, value: Value) -> Array:
        """What a value held. The first request for one that is no part of the batch costs a run."""
        if value not in self._arrays:
            self._arrays |= collect(self.trace, [value])
        return self._arrays[value]

    def samples(self, value: Value) -> Array:
        """A part of the batch with one flat row a sample. A layer may read it with its first axes merged."""
        array, size = self.batch[value], self.size
        return array.reshape(size if size and len(array) % size == 0 else len(array), -1)

    def with_sample(self, value: Value, position: int, contents: Array | float) -> Array:
        """The part with other contents in one sample. They are cut or repeated to its size."""
        samples = self.samples(value).copy()
        samples[position] = np.resize(contents, samples.shape[1])
        return samples.reshape(self.batch[value].shape)

    def peak(self, value: Value) -> float:
        return max(map(abs, self.ranges.get(value, (0.0,))))

    def _downstream(self, starts: Iterable[Value]) -> set[Value]:
        reached = set(starts)
        for op in self.trace.ops:
            if not reached.isdisjoint(op.operands):
                reached.update(op.outputs)
        return reached

    def _visit(self, value: Value, tensor: Tensor) -> None:
        if is_float(value.dtype) and (level := severity(tensor)):
            self.severities[value] = level
        if (
            value in self._measured
            and 0 not in value.shape
            and (array := ordinary(tensor.numpy())).dtype.kind in "biuf"
        ):
            finite = array[np.isfinite(array)] if value in self.severities else array
            if finite.size:
                self.ranges[value] = Interval(float(finite.min()), float(finite.max()))
