"""Go through the data that the program holds, and keep the records that stand out."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.analysis.graph import ancestors, role_of
from whynan.analysis.numbers import peak
from whynan.analysis.runs import collect
from whynan.hazards.baseline import Baseline, row_peaks
from whynan.model.step import Loaded
from whynan.model.trace import Trace, Value
from whynan.records import objects
from whynan.records.matching import Cut, cut_of, rows_equal_to, same
from whynan.records.tables import Table, find_tables, numbers

if TYPE_CHECKING:
    from whynan.model.trace import Array

_EXTREME = 30.0  # times the largest value of the batch
_KEPT = 1000
_COMPARED = 32
_CHUNK_ELEMENTS = 2**20
_PROGRESS_EVERY_S = 5.0
_SHARE_OF_A_STREAM = 0.1  # of the time, as one without a length may never end

NON_FINITE, UNLABELLED, UNALIGNED = "holds NaN or Inf", "has no label", "has a target too long for CTC"
EXTREME = "holds an extreme value"
ALARMING = (NON_FINITE, EXTREME, UNLABELLED, UNALIGNED)  # worth a line even where the step stays finite

Rows = dict[Value, "Array"]  # for each part of the batch, records with one row each
_Masks = dict[tuple[str, Value], Any]  # for each kind of oddness and each part, whether each record has it


@dataclass
class OddRecords:
    """The records that stand out in one way, in one part of the batch."""

    kind: str  # in words that follow "which"
    part: Value
    indices: list[int] = field(default_factory=list)  # the first thousand
    index: int = 0  # of the one to try: the first, or of extreme ones the largest
    count: int = 0
    size: float = 0.0  # its largest magnitude
    record: dict[Value, Array] = field(default_factory=dict)  # all its parts


@dataclass
class Dataset:
    """All the data that the program's batches come from. It can be read once."""

    name: str | None  # None where each part has a table of its own
    length: int | None
    chunks: Iterator[tuple[int, Rows]]  # each with its number of records
    batch: Rows  # the step's own samples, also of the parts that no op reads as they are
    names: dict[Value, str]
    is_dropping: bool = False  # its loader leaves out a last batch that is short


@dataclass
class Scan:
    """What going through a dataset showed."""

    read: int = 0
    odd_records: dict[tuple[str, Value], OddRecords] = field(default_factory=dict)
    gap: str | None = None  # what was left unread, and why


def from_loader(trace: Trace, loaded: Loaded) -> tuple[Dataset, Rows] | None:
    """The dataset behind a batch that a loader handed out, and the step's values that hold its parts.

    None if no value holds one, as the batch is then another step's.
    """
    parts = _arrays_in(loaded.batch)
    arrays = _given(trace, max((part.size for part in parts.values()), default=0))
    places: dict[Value, tuple[str, Any]] = {}
    for value, array in arrays.items():
        if places.keys().isdisjoint(ancestors([value])) and (
            place := next(_places_of(array, parts, loaded.size), None)
        ):
            places[value] = place
    held = {value: arrays[value] for value in places}
    for path in parts.keys() - dict(places.values()):
        places[Value((), "")] = path, ...  # it is looked through too, though no step can be run with it

    def rows_of(batch: Any, count: int) -> Rows:
        own = _arrays_in(batch)
        return {value: own[path][cut].reshape(count or len(own[path]), -1) for value, (path, cut) in places.items()}

    def chunks() -> Iterator[tuple[int, Rows]]:
        for item in map(dataset.__getitem__, range(length)) if loaded.is_indexed and length else dataset:
            yield 1, rows_of(loaded.collate([item]), 1)

    dataset, length = loaded.dataset, None
    with contextlib.suppress(TypeError, NotImplementedError):
        length = len(dataset)
    names = {value: f"batch{path}" for value, (path, _) in places.items()}
    found = Dataset(type(dataset).__name__, length, chunks(), rows_of(loaded.batch, 0), names, loaded.is_dropping)
    return (found, held) if held else None


def _given(trace: Trace, largest: int) -> Rows:
    """The step's values that came from outside or from preparing the data, up to this many elements."""
    read = [value for op in trace.ops for value in op.operands if value.shape and math.prod(value.shape) <= largest]
    return collect(trace, [v for v in read if role_of(v) == "data" or (v.producer and v.producer.phase == "input")])


def _places_of(array: Array, parts: dict[str, Array], size: int) -> Iterator[tuple[str, Any]]:
    """The parts that have these contents, each with its index. A part may lack a column, as `labels[:, 1:]` does."""
    for path, part in parts.items():
        for cut in (..., np.s_[:, 1:], np.s_[:, :-1])[: 3 if part.ndim > 1 else 1]:
            if len(part) == size and np.array_equal(part[cut].ravel(), array.ravel(), equal_nan=True):
                yield path, cut


def _arrays_in(batch: Any) -> dict[str, Array]:
    """The tensors of a batch, each after the keys that lead to it."""
    arrays = {path.removeprefix(".data"): numbers(thing) for path, thing in objects.reachable([("", batch)])}
    return {path: array for path, array in arrays.items() if array is not None and array.ndim}


def from_tables(baseline: Baseline) -> Dataset | None:
    """The arrays and data frames that the batch's rows are found in."""
    batch = {value: baseline.samples(value) for value in baseline.batch}
    tables = find_tables(objects.variables(), min(map(len, batch.values())) + 1)
    cuts = {value: cut for value, rows in batch.items() if (cut := _source_of(rows, tables))}
    if not cuts:
        return None
    widest = max(cuts.values(), key=lambda cut: cut.rows.size)
    cuts = {value: cut for value, cut in cuts.items() if len(cut.rows) == len(widest.rows)}
    cuts |= {v: cut for v, rows in batch.items() if v not in cuts and (cut := _beside(widest, rows, tables))}
    names = {value: cut.table.name for value, cut in cuts.items() if cut.table.name}
    return Dataset(None, len(widest.rows), _sliced(cuts, len(widest.rows)), batch, names)


def _source_of(rows: Array, tables: list[Table]) -> Cut | None:
    """A table from before the gaps were filled or dropped holds the rows too, so the cleanest is the one."""
    if len(np.unique(rows, axis=0)) < min(len(rows) // 2 + 1, 8):
        return None  # labels and masks are found in any table
    cuts = [cut for table in tables if (cut := cut_of(rows, table)) and len(cut.rows) >= 2 * len(rows)]
    cuts = [cut for cut in cuts if cut.group == 1 or len(cut.table) > len(rows)]
    return min(cuts, key=lambda cut: (not np.isfinite(cut.rows.sum(dtype=np.float64)), len(cut.rows)), default=None)


def _beside(known: Cut, rows: Array, tables: list[Table]) -> Cut | None:
    """The one table that has these rows where `known` has the same samples."""
    if len(rows) != len(known.field):
        return None
    places = {sample: rows_equal_to(known.field[sample], known.rows) for sample in range(min(len(rows), _COMPARED))}
    places = {sample: found for sample, found in places.items() if len(found) == 1}
    fitting = (table for table in tables if table.values.size == len(known.rows) * rows.shape[1])
    cuts = [Cut(table, rows, table.values.reshape(len(known.rows), -1)) for table in fitting]
    cuts = [cut for cut in cuts if all(same(cut.rows[found[0]], rows[i]).all() for i, found in places.items())]
    return cuts[0] if places and len(cuts) == 1 else None


def _sliced(cuts: dict[Value, Cut], length: int) -> Iterator[tuple[int, Rows]]:
    size = max(_CHUNK_ELEMENTS // sum(cut.rows.shape[1] for cut in cuts.values()), 1)
    for start in range(0, length, size):
        yield min(size, length - start), {value: cut.rows[start : start + size] for value, cut in cuts.items()}


def scan(dataset: Dataset, baseline: Baseline, seconds: float) -> Scan:
    """Read records for at most `seconds`, and keep those that are odd in a way that no sample of the batch is."""
    found, told = Scan(), time.monotonic()
    deadline = told + seconds * (1 if dataset.length else _SHARE_OF_A_STREAM)
    peaks = {value: peak(rows) for value, rows in dataset.batch.items()}
    usual = {key for key, mask in _oddities(dataset.batch, peaks).items() if mask.any() and key[0] != UNLABELLED}
    unaligned = _unaligned(baseline, dataset.batch)
    try:
        for count, chunk in dataset.chunks:
            for key, mask in (unaligned(chunk) | _oddities(chunk, peaks)).items():
                if key not in usual and mask.any():
                    _note(found.odd_records.setdefault(key, OddRecords(*key)), chunk, np.flatnonzero(mask), found.read)
            found.read += count
            if (now := time.monotonic()) > deadline and found.read != dataset.length:
                found.gap = f"the data from record {found.read} on, for lack of time. Raise --data-seconds"
                break
            if now > told + _PROGRESS_EVERY_S:
                told = now
                print(f"whynan: reading record {found.read} of {dataset.length or 'a stream'}", file=sys.stderr)
    except Exception as error:  # it is the program's own code that reads a record
        found.gap = f"the data from record {found.read} on, which raised {type(error).__name__}: {error}"[:300]
    return found


def _oddities(chunk: Rows, peaks: dict[Value, float]) -> _Masks:
    masks: _Masks = {}
    for value, rows in chunk.items():
        sizes, is_wide = row_peaks(rows), rows.shape[1] > 1
        is_constant = (rows == rows[:, :1]).all(axis=1) & (sizes > 0) & is_wide
        is_unlabelled = is_constant & (rows < 0).any(axis=1) & (rows.dtype.kind == "i")
        masks |= {
            (NON_FINITE, value): ~np.isfinite(rows).all(axis=1),
            (EXTREME, value): (sizes > _EXTREME * max(peaks[value], 1.0)) & (rows.dtype.kind == "f"),
            (UNLABELLED, value): is_unlabelled,
            ("holds only 0", value): ~rows.any(axis=1),
            ("holds one value throughout", value): is_constant & ~is_unlabelled,
            ("holds a 0", value): ~rows.all(axis=1) & (sizes > 0),
            ("holds a negative value", value): (rows < 0).any(axis=1) & ~is_unlabelled,
        }
    return masks


def _unaligned(baseline: Baseline, batch: Rows) -> Callable[[Rows], _Masks]:
    """A test for the records whose target needs more frames than a CTC loss gets, if the step has such a loss.

    A record's frames are worked out from its length, at the highest rate that fits the batch's own samples.
    """
    operands = next((op.operands[1:] for op in baseline.ops if op.name == "ctc_loss"), [])
    parts = [next(filter(batch.__contains__, ancestors([operand])), None) for operand in operands]
    if len(parts) != 3 or not (parts[0] and parts[2]):
        return lambda chunk: {}
    labels, source, target, frames = parts[0], parts[1], parts[2], baseline.array(operands[1])

    def test(chunk: Rows) -> _Masks:
        rows, needed = chunk[labels], _lengths(chunk[target])
        repeats = (rows[:, 1:] == rows[:, :-1]) & (np.arange(1, rows.shape[1]) < needed[:, None])
        given = _lengths(chunk[source]) * min((frames + 1) / _lengths(batch[source])) if source else frames.max()
        return {(UNALIGNED, labels): needed + repeats.sum(axis=1) > given}

    return test


def _lengths(rows: Array) -> Array:
    """A single number is a length. A wider row is as long as what it holds besides its padding."""
    return np.asarray(rows[:, 0] if rows.shape[1] == 1 else (rows > 0).sum(axis=1))


def _note(odd: OddRecords, chunk: Rows, positions: Array, start: int) -> None:
    """Add the odd records of the chunk that begins with record `start`."""
    sizes = row_peaks(chunk[odd.part])
    first = int(sizes.argmax() if odd.kind == EXTREME else positions[0])
    if not odd.count or (odd.kind == EXTREME and sizes[first] > odd.size):
        odd.record = {part: np.array(table[first]) for part, table in chunk.items()}
        odd.index, odd.size = start + first, sizes[first]
    odd.indices += (start + positions[: _KEPT - len(odd.indices)]).tolist()
    odd.count += len(positions)
