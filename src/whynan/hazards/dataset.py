"""Go through the data that the program holds, and keep the records that stand out."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from whynan.analysis.numbers import peak
from whynan.hazards.baseline import row_peaks
from whynan.model.trace import Value
from whynan.records import objects
from whynan.records.matching import Cut, cut_of, rows_equal_to, same
from whynan.records.tables import Table, find_tables, numbers

if TYPE_CHECKING:
    from whynan.model.trace import Array

_EXTREME = 30.0  # times the largest value of the batch
_KEPT = 8
_COMPARED = 32
_CHUNK_ELEMENTS = 2**20
_MAX_FIELDS = 64
_OF_A_LOADER = {"dataset", "collate_fn", "drop_last"}

Rows = dict[Value, "Array"]  # for each part of the batch, records with one row each


@dataclass
class OddRecords:
    """The records that stand out in one way, in one part of the batch."""

    kind: str  # a key of `_odd_rows`
    part: Value
    indices: list[int] = field(default_factory=list)  # the first few; for extreme ones, the worst comes first
    count: int = 0
    size: float = 0.0  # the largest magnitude
    record: dict[Value, Array] = field(default_factory=dict)  # all parts of the first of `indices`


@dataclass
class Dataset:
    """All the data that the program's batches come from. It can be read once."""

    name: str | None
    length: int | None
    chunks: Iterator[tuple[int, Rows]]  # each with its number of records
    is_dropping: bool = False  # its loader leaves out a last batch that is short
    tables: dict[Value, str] = field(default_factory=dict)  # the variables that the parts are cut from


@dataclass
class Scan:
    """What going through a dataset showed."""

    read: int = 0
    odd_records: dict[tuple[str, Value], OddRecords] = field(default_factory=dict)
    gap: str | None = None  # what was left unread, and why


def find_dataset(batch: Rows) -> Dataset | None:
    """That of the program's largest data loader, or else the arrays that the batch's rows are found in."""
    roots = objects.variables()
    loaders = [(name, one) for name, one in objects.reachable(roots) if objects.attributes(one).keys() >= _OF_A_LOADER]
    if not loaders:
        return _in_tables(roots, batch)
    path, loader = max(loaders, key=lambda pair: _length(pair[1].dataset) or math.inf)
    name = objects.public_name(path)
    loaded = Dataset(name and f"{name}.dataset", _length(loader.dataset), _loaded(loader, batch), loader.drop_last)
    return loaded if name else _in_tables(roots, batch) or loaded  # a library may have made it from arrays


def _in_tables(roots: list[tuple[str, Any]], batch: Rows) -> Dataset | None:
    tables = find_tables(roots, min(map(len, batch.values())) + 1)
    cuts = {value: cut for value, rows in batch.items() if (cut := _source_of(rows, tables))}
    if not cuts:
        return None
    widest = max(cuts.values(), key=lambda cut: cut.rows.size)
    cuts = {value: cut for value, cut in cuts.items() if len(cut.rows) == len(widest.rows)}
    cuts |= {v: cut for v, rows in batch.items() if v not in cuts and (cut := _beside(widest, rows, tables))}
    names = {value: cut.table.name for value, cut in cuts.items() if cut.table.name}
    return Dataset(widest.table.name, len(widest.rows), _sliced(cuts, len(widest.rows)), tables=names)


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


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


def _loaded(loader: Any, batch: Rows) -> Iterator[tuple[int, Rows]]:
    """Each record is collated by itself. Its parts are told apart by their sizes, so none may share one."""
    dataset, length = loader.dataset, _length(loader.dataset)
    is_indexed = length is not None and not any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    kinds = {value: (rows.shape[1], rows.dtype.kind == "f") for value, rows in batch.items()}
    distinct = Counter(kind for kind, _ in {(kinds[value], rows.tobytes()) for value, rows in batch.items()})
    for item in map(dataset.__getitem__, range(length or 0)) if is_indexed else dataset:
        parts = list(itertools.islice(_arrays_in(loader.collate_fn([item])), _MAX_FIELDS))
        own = [(part.size, part.dtype.kind == "f") for part in parts]
        yield 1, {v: parts[own.index(k)].reshape(1, -1) for v, k in kinds.items() if own.count(k) == distinct[k] == 1}


def _arrays_in(item: Any) -> Iterator[Array]:
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _arrays_in(part)
    elif (array := numbers(item)) is not None:
        yield array


def scan(dataset: Dataset, batch: Rows, seconds: float) -> Scan:
    """Read records for at most `seconds`, and keep those that are odd in a way that no sample of the batch is."""
    found, deadline, console = Scan(), time.monotonic() + seconds, Console(stderr=True)
    usual, is_compared = {value: _Usual(rows) for value, rows in batch.items()}, False
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("whynan: reading the data", total=dataset.length)
        try:
            for count, chunk in dataset.chunks:
                _note(found, chunk, usual)
                found.read, is_compared = found.read + count, is_compared or bool(chunk)
                progress.advance(task, count)
                if time.monotonic() > deadline and found.read != dataset.length:
                    rest = f"{dataset.length - found.read} of the {dataset.length}" if dataset.length else "the later"
                    found.gap = f"{rest} records, for lack of time. Raise --data-seconds"
                    break
        except Exception as error:  # it is the program's own code that reads a record
            found.gap = f"the data from record {found.read} on, which raised {type(error).__name__}: {error}"[:300]
    if found.read and not is_compared:
        return Scan(gap="the rest of the data, whose records do not have the batch's shapes")
    return found


def _odd_rows(rows: Array, largest: float) -> dict[str, Array]:
    """The positions of the rows that stand out, for each way in which some do."""
    sizes = row_peaks(rows)
    masks = {
        "non-finite": ~np.isfinite(rows).all(axis=1),
        "extreme": (sizes > _EXTREME * max(largest, 1.0)) & (rows.dtype.kind == "f"),
        "blank": ~rows.any(axis=1),
        "constant": (rows == rows[:, :1]).all(axis=1) & (sizes > 0) & (rows.shape[1] > 1),
        "zero": ~rows.all(axis=1) & (sizes > 0),
        "negative": (rows < 0).any(axis=1),
    }
    return {kind: np.flatnonzero(mask) for kind, mask in masks.items() if mask.any()}


class _Usual:
    """What a part of the batch has shown to do no harm."""

    def __init__(self, rows: Array) -> None:
        self.largest = peak(rows)
        self.kinds = set(_odd_rows(rows, self.largest))


def _note(found: Scan, chunk: Rows, usual: dict[Value, _Usual]) -> None:
    """Add the odd records of one chunk to the scan."""
    for value, rows in chunk.items():
        for kind, positions in _odd_rows(rows, usual[value].largest).items():
            if kind in usual[value].kinds:
                continue
            odd = found.odd_records.setdefault((kind, value), OddRecords(kind, value))
            sizes = row_peaks(rows)
            first = int(sizes.argmax() if kind == "extreme" else positions[0])
            if not odd.count or (kind == "extreme" and sizes[first] > odd.size):
                odd.record = {part: np.array(table[first]) for part, table in chunk.items()}
                odd.indices, odd.size = [found.read + first, *odd.indices], float(sizes[first])
            odd.indices = [*dict.fromkeys([*odd.indices, *(found.read + positions[:_KEPT]).tolist()])][:_KEPT]
            odd.count += len(positions)
