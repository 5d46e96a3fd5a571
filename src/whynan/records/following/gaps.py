"""Where a variable's value is not finite."""

from __future__ import annotations

import importlib
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.records import objects
from whynan.records.tables import numbers, shape_of

if TYPE_CHECKING:
    from whynan.model.trace import Array

Column = str | int | None  # a frame's label, a matrix's position, or nothing for any other shape
_MAX_COLUMNS = 512
_MAX_ELEMENTS = 2**24


@dataclass
class Gaps:
    """For each column that has one, the rows that do."""

    rows: dict[Column, Array]
    columns: list[Column] = field(default_factory=list)  # all of them
    index: Any = None  # pandas's labels of the rows

    @property
    def length(self) -> int:
        return len(next(iter(self.rows.values())))

    def is_like(self, other: Gaps) -> bool:
        return self.rows.keys() == other.rows.keys() and all(
            np.array_equal(self.rows[k], other.rows[k]) for k in self.rows
        )


# Stands for a table that is too large to look through, such as a memory-mapped file. It may have gaps anywhere.
UNREAD = Gaps({None: np.zeros(0, bool)})


def gaps_of(thing: Any, depth: int = 2, sees_tensors: bool = True) -> Gaps | None:
    """The gaps of a number or a table, or those of the first in a container that has any."""
    if objects.is_tensor(thing) and not sees_tensors:
        return None
    if objects.package_of(objects.attribute_at(thing, ("_data", "table"))) == "pyarrow":
        return _of_arrow(thing)
    if objects.is_table(thing) and math.prod(shape_of(thing)) > _MAX_ELEMENTS:
        return UNREAD
    if objects.is_pandas(thing):
        return _of_pandas(thing)
    values = numbers(thing)
    if values is None:
        return next(filter(None, (gaps_of(part, depth - 1, sees_tensors) for part in _parts(thing) if depth)), None)
    if values.dtype.kind != "f" or not (bad := ~np.isfinite(values)).any():
        return None
    if bad.ndim == 2 and bad.shape[1] <= _MAX_COLUMNS:
        return Gaps({int(k): bad[:, k] for k in np.flatnonzero(bad.any(axis=0))}, list(range(bad.shape[1])))
    return Gaps({None: np.atleast_1d(bad.reshape(len(bad) if bad.ndim else 1, -1).any(axis=1))})


def _of_pandas(thing: Any) -> Gaps | None:
    """A missing text or date counts, as it becomes NaN when it is turned into a number."""
    is_frame = thing.ndim == 2
    columns: list[Column] = list(map(str, thing.columns[:_MAX_COLUMNS])) if is_frame else [None]
    rows = {}
    for position, column in enumerate(columns):
        cells = thing.iloc[:, position] if is_frame else thing
        is_float = cells.dtype.kind == "f"
        bad = ~np.isfinite(cells.to_numpy("float64", na_value=np.nan)) if is_float else cells.isna().to_numpy()
        if bad.any():
            rows[column] = bad
    return Gaps(rows, columns if is_frame else [], thing.index) if rows else None


def _of_arrow(dataset: Any) -> Gaps | None:
    """The gaps of a dataset of Hugging Face's, in its columns of floats and of lists of floats."""
    table, order = (objects.attribute_at(dataset, (name, "table")) for name in ("_data", "_indices"))
    if table.nbytes > 8 * _MAX_ELEMENTS:
        return UNREAD
    compute, rows = importlib.import_module("pyarrow.compute"), {}
    for name in table.column_names:
        cells, owners = table.column(name).combine_chunks(), np.arange(table.num_rows)
        while hasattr(cells.type, "value_type") and hasattr(cells, "flatten"):
            cells, owners = cells.flatten(), owners[compute.list_parent_indices(cells).to_numpy()]
        if str(cells.type) in ("halffloat", "float", "double"):
            bad = np.isin(np.arange(table.num_rows), owners[~np.isfinite(cells.to_numpy(zero_copy_only=False))])
            rows[name] = bad if order is None else bad[order.column(0).to_numpy()]
    found: dict[Column, Array] = {name: bad for name, bad in rows.items() if bad.any()}
    return Gaps(found, list(table.column_names)) if found else None


def _parts(thing: Any) -> list[Any]:
    """The items of a container. Of a long list they are the latest, since it is looked at after each `append`."""
    if objects.is_a(thing, list | tuple | dict):
        return [part for _, part in objects.parts(thing[-objects.MAX_ITEMS :] if type(thing) is list else thing)]
    if objects.package_of(thing) == "pandas" and "obj" in (
        attributes := objects.attributes(thing)
    ):  # groups or windows
        table, selection = attributes["obj"], attributes.get("_selection")
        return [table[selection] if selection is not None and table.ndim == 2 else table]
    return []
