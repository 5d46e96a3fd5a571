"""What a dataset or a data frame knows of a record beside its key: a file name, an id, a column."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from whynan.model.finding import Record
from whynan.records import objects
from whynan.records.tables import plain

_ID = re.compile(r"(?i:(.*[_ ])?(id|uuid|key)s?)|.*[a-z](Id|ID)s?")
_FILE = re.compile(r"(?i)(.*[_ ])?(path|file|file_?name|filepath)s?")
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{0,7}")
_MAX_COLUMNS = 512
_COMPARED_ROWS = 256  # of a column, which must all differ for it to hold ids


def name_of(dataset: Any) -> str | None:
    """The user's variable that holds a dataset, or else its class."""
    if dataset is None:
        return None
    names = (objects.public_name(name) for name, thing in objects.variables() if thing is dataset)
    return next((name for name in names if name and name != "self"), type(dataset).__name__)


def record_in(dataset: Any, key: Any) -> Record:
    """The record that a dataset has under a key.

    The dataset is not asked for it. So the longest lists that it holds are taken to have one entry a record, in order.
    """
    record = Record(source=name_of(dataset))
    if type(key) is not int:
        record.id = plain(key)
        return record
    record.index = key
    _describe(record, _arrow_row(dataset, key))
    held = {"": dataset, **objects.attributes(dataset)}
    lists = {name: thing for name, thing in held.items() if _is_list(thing)}
    longest = max(map(len, lists.values()), default=0)
    for name, items in lists.items():
        if len(items) == longest > key >= 0:
            _describe_item(record, name, items[key])
    return record


def _is_list(thing: Any) -> bool:
    return type(thing) in (list, tuple) or (type(thing) is np.ndarray and thing.ndim == 1)


def _describe_item(record: Record, name: str, item: Any) -> None:
    """Add what one entry of a list tells. An image folder's entry is a pair of a path and a label."""
    _describe(record, item if type(item) is dict else {name: item})
    first = plain(item[0] if type(item) in (tuple, list) and item else item)
    if isinstance(first, str) and _FILE_NAME.fullmatch(first):
        record.file = record.file or first


def describe_from_frame(record: Record, frame: Any) -> None:
    """Add the id and the file name that a data frame gives the record, where it has a column for them."""
    names = [str(plain(name)) for name in frame.columns[:_MAX_COLUMNS]]
    columns = {
        name: frame.iloc[:, k].array for k, name in enumerate(names) if _ID.fullmatch(name) or _FILE.fullmatch(name)
    }
    if frame.index.name is not None or frame.index.dtype.kind in "OM":
        columns = {"id": frame.index} | columns
    for name, cells in columns.items():
        first = [plain(cell) for cell in cells[:_COMPARED_ROWS]]
        if len(set(first)) == len(first):
            _describe(record, {name: plain(cells[record.index])})


def _describe(record: Record, row: dict[Any, Any]) -> None:
    """Fill in what the record lacks, from the cells of a row and the names of their columns."""
    for label, cell in row.items():
        name = str(plain(label))
        if type(cell) is dict and "path" in cell:  # an image or a recording, not decoded
            name, cell = "path", cell["path"]
        value = plain(cell)
        if _FILE.fullmatch(name) and isinstance(value, str):
            record.file = record.file or value
        elif _ID.fullmatch(name) and record.id is None:
            record.id = value
        elif len(row) > 1 and _has_gap(cell):
            record.column = record.column or name


def _has_gap(cell: Any) -> bool:
    if type(cell) is list:
        return any(map(_has_gap, cell))
    return objects.is_a(cell, float) and not math.isfinite(cell)


def _arrow_row(dataset: Any, key: int) -> dict[str, Any]:
    """A Hugging Face dataset's row, with the columns that `Trainer` has removed if the program still holds them."""
    row = _stored_row(dataset, key)
    for _, other in objects.reachable(objects.variables()) if row else ():
        whole = _stored_row(other, key)
        if whole.keys() > row.keys() and all(repr(whole[name]) == repr(cell) for name, cell in row.items()):
            return whole
    return row


def _stored_row(dataset: Any, key: int) -> dict[str, Any]:
    """A row straight from the Arrow table, so that no transform is applied. It is empty for any other object."""
    table = objects.attribute_at(dataset, ("_data", "table"))
    if objects.package_of(table) != "pyarrow":
        return {}
    order = objects.attribute_at(dataset, ("_indices", "table"))  # after a shuffle, a filter or a split
    positions = [key] if order is None else order.slice(key, 1).column(0).to_pylist()
    return next((row for position in positions for row in table.slice(position, 1).to_pylist()), {})
