"""The batch of a failing step, and the samples in it that the finding belongs to."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan import causes
from whynan.analysis.graph import Readers, affordable, ancestors, role_of
from whynan.analysis.numbers import is_float
from whynan.analysis.runs import collect
from whynan.model.diagnosis import Diagnosis
from whynan.model.trace import Op, Trace, Value
from whynan.ops.vocabulary import MOVES, REDUCTIONS
from whynan.records.tables import numbers

if TYPE_CHECKING:
    from whynan.model.trace import Array

_MAX_FIELDS = 16
_MAX_ELEMENTS = 2**26
_MAX_TABLE_ELEMENTS = 2**23  # they are copied whole, though the step may have read only a few rows
_EXTREME = 50.0  # times the usual distance from the batch's median
_CUTS = MOVES | {"index", "cast"}


@dataclass
class Batch:
    """The data of one step."""

    fields: list[Array]  # each has one row a sample: the inputs, the labels, a mask
    samples: list[int]  # the positions to be named
    tables: list[Array] = field(default_factory=list)  # the larger arrays that the step itself cut the batch from
    values: list[Value] = field(default_factory=list)  # the fields as a trace knows them
    suspected_by: Diagnosis | None = None  # given where the samples are finite, so that their guilt must be tested

    @property
    def size(self) -> int:
        return len(self.fields[0])

    def suspect(self, sample: int) -> tuple[Array | None, int | None]:
        """The field in which a sample is not finite or else extreme, and the first such column if it has columns."""
        for test in (non_finite, extreme):
            for array in self.fields:
                if (found := test(array)[sample]).any():
                    return array, int(found.argmax()) if array.ndim <= 2 else None
        return None, None


def as_rows(array: Array) -> Array:
    """The array as a matrix, with one row a sample."""
    return array.reshape(len(array), -1)


def non_finite(array: Array) -> Array:
    """The elements that are not finite, with one row a sample."""
    return ~np.isfinite(as_rows(array))


def extreme(array: Array) -> Array:
    """The finite elements that lie far from their column's other values, and from every other row's largest."""
    rows = as_rows(array)
    if len(rows) < 4 or rows.dtype.kind != "f" or not rows.size or rows.size > _MAX_ELEMENTS // 8:
        return np.zeros(rows.shape, bool)
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0.0, neginf=0.0)
    distance = np.abs(rows - np.median(rows, axis=0))
    usual = np.median(distance.max(axis=1))
    far: Array = distance > (_EXTREME * usual or math.inf)
    return far


def of_fields(fields: Sequence[Any], samples: Sequence[int]) -> Batch | None:
    """The batch that is made of these arrays or tensors, of any framework."""
    arrays = [array for array in map(numbers, fields) if array is not None and array.ndim and array.size]
    arrays = [array for array in arrays if len(array) == len(arrays[0])]
    return Batch(arrays, [sample for sample in samples if sample < len(arrays[0])]) if arrays else None


def of_trace(trace: Trace, samples: list[int], near: Value | None = None) -> Batch | None:
    """The data of a step. With `near`, only what meets that value, as one step can hold several batches."""
    size, entries = (
        (trace.batch_size, _entries(trace, trace.batch_size)) if near is None else _entries_near(trace, near)
    )
    inputs = [value for value in _model_inputs(trace, near) if value.shape[:1] == (size,)]
    chosen = affordable(list(dict.fromkeys([*entries, *inputs]))[:_MAX_FIELDS], _MAX_ELEMENTS)
    sources = [source for value in chosen for source in entries.get(value, ())]
    sources = affordable(list(dict.fromkeys(sources)), _MAX_TABLE_ELEMENTS)
    arrays = collect(trace, [*chosen, *sources]) if chosen else {}
    values = [value for value in chosen if value in arrays and arrays[value].size]
    fields = [_by_sample(arrays[value], size or 1) for value in values]
    if not fields:
        return None
    return Batch(fields, samples, [arrays[value] for value in sources if value in arrays], values)


def _by_sample(array: Array, size: int) -> Array:
    """A field with one row a sample, where it had one row a token."""
    return array if len(array) == size else array.reshape(size, -1, *array.shape[1:])


def _model_inputs(trace: Trace, near: Value | None) -> list[Value]:
    """The inputs of the models that a trace leaves out.

    No op ties them to a loss. Those of one shape may belong to different batches of the step, so they are left out.
    """
    shapes = [value.shape for value in trace.batch]
    return [value for value in trace.batch if value is near or shapes.count(value.shape) == 1]


def _entries_near(trace: Trace, near: Value) -> tuple[int | None, dict[Value, list[Value]]]:
    """The size of the batch that a value is part of, and the entries that go into the same loss as the value."""
    later = Readers(trace).spread(near, lambda value: value.producer is None or value.producer.phase != "backward")
    batched = [value for value in later if value.shape]
    size = trace.batch_size
    if batched and role_of(near) == "data" and all(value.shape[0] != size for value in batched):
        # An agent acts on one observation before it learns from a batch.
        computed = (value for value in batched if value.producer and value.producer.name not in _CUTS)
        size = next(computed, batched[0]).shape[0]
    every = _entries(trace, size)
    loss = next((value for value in later if not value.shape), near)
    return size, {value: every[value] for value in ancestors([loss]) if value in every} or every


def at_fault(diagnosis: Diagnosis) -> Batch | None:
    """The batch of a finding, with the samples that the finding belongs to. None if it belongs to none."""
    finding, trace, born = diagnosis.finding, diagnosis.trace, diagnosis.born
    if trace is None or born is None or finding.phase == "update" or not causes.named(finding.cause).may_be_in_samples:
        return None
    if born.source and born.source.role not in ("data", "constant", "output"):
        return None
    batch = of_trace(trace, [], born)
    if batch is None:
        return None
    batch.samples = [sample for sample in _guilty_samples(diagnosis, born, batch) if sample < batch.size]
    if born.producer and not causes.named(finding.cause).came_with_data:
        batch.suspected_by = diagnosis
    return batch if batch.samples else None


def _guilty_samples(diagnosis: Diagnosis, born: Value, batch: Batch) -> list[int]:
    finding, source = diagnosis.finding, born.source
    if role_of(born) == "output":  # the model itself may be at fault, so nothing is guessed from the data
        return finding.samples
    arrived = causes.named(finding.cause).came_with_data or (source and source.origin)
    if arrived or (finding.phase == "input" and not finding.samples):
        samples = _rows_with(map(non_finite, batch.fields), finding.samples)
    else:
        samples = finding.samples or _flattened(diagnosis, batch.size) or _rows_with(map(extreme, batch.fields))
    if not samples and (batch.size == 1 or _has_no_label(diagnosis, batch)):
        return list(range(batch.size))
    return samples


def _entries(trace: Trace, size: int | None) -> dict[Value, list[Value]]:
    """The values in which the batch enters the step, each with the larger ones that it was cut from."""
    cut_from: dict[Value, list[Value]] = {}
    entries: dict[Value, list[Value]] = {}
    for op in trace.ops:
        for value in filter(_is_from_outside, op.operands):
            if value.shape[0] == size or _is_flattened(value, op, size):
                entries[value] = []
            elif is_float(value.dtype) or math.prod(value.shape) > (size or 1):
                cut_from[value] = [value]
        sources = list(dict.fromkeys(source for value in op.operands for source in cut_from.get(value, ())))
        is_collation = op.name == "move" and len(op.operands) == size  # of records that the dataset has just made
        if (sources or is_collation) and _only_prepares_data(op, cut_from, entries):
            for value in op.outputs:
                (entries if value.shape[:1] == (size,) else cut_from)[value] = sources[:_MAX_FIELDS]
    return {
        value: [s for s in sources if math.prod(s.shape) > math.prod(value.shape)] for value, sources in entries.items()
    }


def _is_from_outside(value: Value) -> bool:
    return role_of(value) in ("data", "constant") and bool(value.shape)


def _only_prepares_data(op: Op, cut_from: Container[Value], entries: Container[Value]) -> bool:
    """Whether an op is part of the input pipeline, or picks from data and reads nothing else but indices."""
    reads_data = all(value in cut_from or value in entries or not is_float(value.dtype) for value in op.operands)
    return op.phase == "input" or (op.name in _CUTS and reads_data)


def _is_flattened(value: Value, op: Op, size: int | None) -> bool:
    """Whether `op` reads a batch of sequences as one row a token, as a layer or a loss does."""
    is_statistic = op.name in REDUCTIONS and len(op.operands) == 1
    is_read_whole = op.phase == "forward" and op.name not in _CUTS and not is_statistic
    return bool(is_read_whole and role_of(value) == "data" and size and value.shape[0] and value.shape[0] % size == 0)


def _rows_with(masks: Iterable[Array], known: list[int] | None = None) -> list[int]:
    """The rows that are marked in the field with the fewest of them, or `known` if some field has just those.

    So a field that is marked in every row, such as a mask of -inf, only counts if no other field is.
    """
    rows = [np.flatnonzero(mask.any(axis=1)).tolist() for mask in masks]
    return known if known and known in rows else min(filter(None, rows), key=len, default=known or [])


def _flattened(diagnosis: Diagnosis, size: int) -> list[int]:
    """The samples behind the born rows, if the value holds several rows of each, as a loss over tokens does."""
    born = diagnosis.arrays.get(diagnosis.born) if diagnosis.born else None
    if born is None or not born.ndim or len(born) <= size or len(born) % size:
        return []
    rows = np.flatnonzero(~np.isfinite(born).reshape(size, -1).all(axis=1)).tolist()
    return rows if len(rows) < size else []


def _has_no_label(diagnosis: Diagnosis, batch: Batch) -> bool:
    """Whether the fault is a mean over nothing, as all labels are ignored or the mask is empty."""
    if not causes.named(diagnosis.finding.cause).may_be_empty_mean or not diagnosis.born:
        return False
    blank = (array.min() == array.max() <= 0 for array in batch.fields)
    return not diagnosis.born.shape and any(blank)
