"""Finds the rows of a table that the samples of a batch were cut from, by their values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.records.batch import Batch, as_rows, non_finite
from whynan.records.tables import Table

if TYPE_CHECKING:
    from whynan.model.trace import Array

_WITNESSES = 8  # other rows that a table must hold too, so that no match is by chance
_MAX_COMPARISONS = 2**26  # of cells, to find which of a table's columns a field has
_MAX_ROWS = 2**22  # of a table that is stored as batches
_PROBES = 8
_WHOLE_DATA = 100  # a smaller array is rather the batch itself


@dataclass(eq=False)
class Cut:
    """`table` holds every row of `field`. `rows` is the table in the field's layout."""

    table: Table
    field: Array
    rows: Array
    group: int = 1  # how many of `rows` make one row of the table, as with several environments a step
    columns: list[int] | None = None  # the table's column for each of the field's, where they differ

    def find(self, sample: int) -> set[int]:
        """The table's rows that equal a sample."""
        return set((rows_equal_to(self.field[sample], self.rows) // self.group).tolist())


def same(first: Array, second: Array) -> Array:
    """Compare element by element, with NaN equal to NaN, up to a cast to the narrower of the two dtypes."""
    floats = [array.dtype for array in (first, second) if array.dtype.kind == "f"]
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=None)
    if dtype is None:
        return np.asarray(first == second)
    first, second = first.astype(dtype), second.astype(dtype)
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))


def rows_equal_to(row: Array, rows: Array) -> Array:
    """The positions of a row in a matrix. A few columns rule out nearly all, so a wide matrix is hardly read."""
    row = row.reshape(-1)
    probes = np.argsort(np.isfinite(row) * (1 + (row == 0)), kind="stable")[:_PROBES]
    found = np.flatnonzero(same(rows[:, probes[0]], row[probes[:1]]))
    for column in probes[1:]:
        found = found[same(rows[found, column], row[column : column + 1])]
    found = found[: max(2**22 // len(row), 2)]
    return found[same(rows[found], row).all(axis=1)]


def cut_of(field: Array, table: Table) -> Cut | None:
    """How a field of the batch lies in a table, if several of its rows are found there."""
    cells = as_rows(field)
    witnesses = field[:: math.ceil(len(field) / _WITNESSES)]
    for cut in _layouts(field, table):
        # A value that fills the batch is common in its table too.
        if all(2 * len(rows_equal_to(row, cut.rows)) >= len(rows_equal_to(row, cells)) for row in witnesses):
            return cut
    return None


def _layouts(field: Array, table: Table) -> Iterator[Cut]:
    """The ways in which a field can lie in a table: as its rows, as the rows of its second axis, or as some columns."""
    values, cells = table.values, as_rows(field)
    width = cells.shape[1]
    if values.size < field.size:
        return
    if values[0].size == width:
        yield Cut(table, field, values.reshape(-1, width))
    if (
        values.ndim >= 2
        and math.prod(values.shape[2:]) == width
        and values.size <= _MAX_ROWS * width
        and not table.labels
    ):
        is_in_batches = values.shape[1] == len(field)
        yield Cut(table, field, values.reshape(-1, width), 1 if is_in_batches else values.shape[1])
    if columns := _columns_with(cells, values):
        yield Cut(table, field, values[:, columns], columns=columns)


def _columns_with(cells: Array, values: Array) -> list[int]:
    """For each column of `cells`, the one column of `values` with its numbers. It is empty unless all have one."""
    if values.ndim != 2 or len(values) < len(cells) or values.size * cells.shape[1] > _MAX_COMPARISONS:
        return []
    found: list[int] = []
    for own in cells.T:
        columns = np.arange(values.shape[1])
        for cell in np.unique(own)[::-1][:_PROBES]:
            columns = columns[same(values[:, columns], np.asarray([cell])).any(axis=0)]
        if len(columns) != 1 or columns[0] in found:
            return []
        found.append(int(columns[0]))
    return found


def cuts_of(batch: Batch, tables: list[Table]) -> list[Cut]:
    """Each field of the batch in each table that holds it.

    A table as long as the batch only counts if none is longer, as when every step uses all the data.
    """
    cuts = [cut for table in tables for array in batch.fields if (cut := cut_of(array, table))]
    longer = [cut for cut in cuts if len(cut.rows) > batch.size]
    widths = {array[0].size for array in batch.fields if array.dtype.kind == "f"}
    has_more = any(len(table) > batch.size and table.values[0].size in widths for table in tables)
    is_all = batch.size >= _WHOLE_DATA or any(cut.table.labels for cut in cuts)
    return cuts if is_all and not (longer or has_more) else longer


def by_values(cuts: list[Cut], sample: int) -> list[tuple[Cut, int]]:
    """Each table in which the sample can be only one row. Tables of one length narrow each other down.

    Where they disagree, as `states` and `next_states` do, the row that more fields have is the one.
    """
    candidates = [(cut, cut.find(sample)) for cut in cuts]
    found = []
    for cut, rows in candidates:
        for other, others in candidates:
            if len(rows) > 1 and len(other.table) == len(cut.table) and other.field is not cut.field:
                rows = rows & others or rows
        if len(rows) == 1 and is_telling(cut.field):
            found.append((cut, min(rows)))
    votes = Counter((length, row) for length, row, _ in {(len(c.table), row, id(c.field)) for c, row in found})
    most = {length: count for (length, _), count in reversed(votes.most_common())}
    return [(cut, row) for cut, row in found if votes[len(cut.table), row] == most[len(cut.table)]]


def is_telling(field: Array) -> bool:
    """Whether finding a field in a table means anything.

    A label or an index is found in any list of whole numbers, and so are one or two plain numbers.
    """
    if field[0].size > 1:
        return True
    return field.dtype.kind == "f" and (len(field) >= _WITNESSES // 2 or not np.isfinite(field).all())


def by_gaps(field: Array, sample: int, tables: list[Table]) -> list[tuple[Table, int]]:
    """For a batch that was changed after it was cut: the only row of a table that has its gaps in the same places."""
    every = non_finite(field)
    gaps, found = every[sample], []
    for table in tables if gaps.any() and (every == gaps).all(axis=1).sum() == 1 else ():
        if len(table) > len(field) and table.values[0].size == len(gaps):
            rows = as_rows(table.values)
            suspects = np.flatnonzero(~np.isfinite(rows[:, gaps.argmax()]))[:4096]
            suspects = suspects[(np.isfinite(rows[suspects]) != gaps).all(axis=1)]
            if len(suspects) == 1:
                found.append((table, int(suspects[0])))
    return found


def has_gaps(table: Table, index: int, row: Array) -> bool:
    """Whether that row of the table is not finite in the same places as `row`."""
    gaps = ~np.isfinite(row.reshape(-1))
    if not (gaps.any() and 0 <= index < len(table) and table.values[index].size == len(gaps)):
        return False
    return bool((np.isfinite(table.values[index]).reshape(-1) != gaps).all())
