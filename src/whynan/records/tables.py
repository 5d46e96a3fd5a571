"""The program's arrays, tensors, data frames and lists of rows, as NumPy arrays.

A table may be a file of many gigabytes, of which the program has read a few rows. So what a search of each would cost
is worked out from its shape alone, and one that does not fit in the budget is never touched.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.analysis.numbers import ordinary
from whynan.records import objects
from whynan.records.objects import Named, is_a, is_pandas, is_table, is_tensor

if TYPE_CHECKING:
    from whynan.model.trace import Array

_MAX_TENSOR_ELEMENTS = 2**26  # as it may have to be copied from a device
_ROW_BYTES = 256  # what a search reads of each row of a wide array
_CELL_BYTES = 2**12  # of an array, that take as long to search as one item of a list takes to convert
# What a tensor raises that is sparse, nested, symbolic, donated, or on no device.
UNREADABLE = (RuntimeError, TypeError, ValueError, BufferError)


@dataclass(eq=False)
class Table:
    """Data with one row a record. Only a data frame or a series has `labels` for its columns."""

    name: str | None
    values: Array
    labels: list[str] | None = None
    frame: Any = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.values)


def find_tables(roots: Iterable[Named], min_rows: int, max_bytes: int = 2**31) -> list[Table]:
    """The tables that the roots lead to, nearest first, as long as a search of them all reads at most `max_bytes`."""
    found: list[Table] = []
    for path, thing in objects.reachable(roots):
        with contextlib.suppress(*UNREADABLE):
            cost = _cost(thing, min_rows)
            if 0 < cost <= max_bytes:
                max_bytes -= cost
                found += _tables_in(objects.public_name(path), thing)
    return found


def shape_of(table: Any) -> tuple[int, ...]:
    """The shape of a table. A subclass of `ndarray` is not asked, as it may have a property for that."""
    return tuple((np.asarray(table) if is_a(table, np.ndarray) else table).shape)


def _cost(thing: Any, min_rows: int) -> int:
    """About how many bytes a search of it reads or copies. It is 0 for anything that is no table, or too short."""
    if type(thing) in (list, deque) and len(thing) > min_rows:
        cells = (cell for key in _fields(thing[0]) if (cell := _cell(thing[0], key)) is not None)
        return len(thing) * sum(_CELL_BYTES + cell.nbytes for cell in cells)
    shape = shape_of(thing) if is_table(thing) else ()
    if not shape or math.prod(shape[:2]) < min_rows:  # the first axis may count batches
        return 0
    if not is_a(thing, np.ndarray):
        return math.prod(shape) * (8 if is_pandas(thing) else 4)
    # Of a wide array, only a few columns are read. That saves nothing if it is a file, which is read by the page.
    array = np.asarray(thing)
    owner = array if array.base is None else array.base
    is_in_memory = type(owner) is np.ndarray and owner.flags.owndata and array.flags.c_contiguous
    return min(array.nbytes, _ROW_BYTES * len(array)) if is_in_memory else array.nbytes


def _tables_in(name: str | None, thing: Any) -> list[Table]:
    """One table, or for a list of transitions such as a replay memory, one for each field."""
    if is_pandas(thing):
        frame = thing if thing.ndim == 2 else thing.to_frame(name="" if thing.name is None else thing.name)
        numeric = frame.select_dtypes(["number", "bool"], exclude=["timedelta", "complex"])
        labels = [str(plain(label) if plain(label) is not None else "") for label in numeric.columns]
        return [Table(name, numeric.to_numpy("float64", na_value=np.nan), labels, frame)] if labels else []
    arrays = [numbers(thing)] if is_table(thing) else [_stacked(list(thing), key) for key in _fields(thing[0])]
    return [Table(name, array) for array in arrays if array is not None and array.size]


def _fields(item: Any) -> list[Any]:
    """The keys of the fields of one item of a list. None stands for the item itself."""
    if is_a(item, tuple) or (type(item) is list and any(map(is_table, item[: objects.MAX_ITEMS]))):
        return list(range(len(objects.parts(item))))
    return [key for key in item if type(key) is str][: objects.MAX_ITEMS] if type(item) is dict else [None]


def _stacked(items: list[Any], key: Any) -> Array | None:
    """One field of every item, if they all have it in one shape."""
    cells: list[Array] = []
    for item in items:
        cell = _cell(item, key) if type(item) is type(items[0]) else None
        if cell is None or (cells and cell.shape != cells[0].shape):
            return None
        cells.append(cell)
    return np.array(cells)


def _cell(item: Any, key: Any) -> Array | None:
    try:
        if key is not None:
            item = tuple.__getitem__(item, key) if is_a(item, tuple) else item[key]
    except LookupError:
        return None
    is_row = type(item) is list and all(type(number) in (int, float) for number in item)
    return np.array(item) if is_row else numbers(item)


def numbers(thing: Any) -> Array | None:
    """The contents of an array, a tensor or a number of any framework. They may share its memory."""
    with contextlib.suppress(*UNREADABLE):
        if is_tensor(thing):
            thing = _contents(thing)
        if is_a(thing, np.ndarray | np.generic) or type(thing) in (bool, int, float):
            array = np.asarray(thing)
            return ordinary(array) if array.dtype.kind in "biufV" and not array.dtype.names else None
    return None


def _contents(tensor: Any) -> Array | None:
    """A tensor as an array. None for a weight, for a handle, and for one that is too large to copy."""
    kind = type(tensor).__name__
    if math.prod(tensor.shape) > _MAX_TENSOR_ELEMENTS:
        return None
    if objects.package_of(tensor) != "torch":
        is_handle = tensor.dtype.name in ("resource", "variant")
        return None if is_handle or kind.endswith(("Variable", "Tracer")) else np.asarray(tensor)
    if kind != "Tensor" or not tensor.untyped_storage().size():  # sharding frees the storage of a live tensor
        return None
    tensor = tensor.detach().cpu()
    if tensor.element_size() < 4:  # NumPy has no bfloat16, and its older versions take no booleans this way
        tensor = tensor.float() if tensor.is_floating_point() else tensor.int()
    # `tensor.numpy()` would mark the storage for good, so that the program could no longer resize it.
    from_dlpack: Any = getattr(np, "from_dlpack", None) or vars(np)["_from_dlpack"]
    return np.asarray(from_dlpack(tensor))


def plain(key: Any) -> int | str | None:
    """A key, a label or a path as JSON can hold it. None for an object that only the program's code could word."""
    if type(key) is int or is_a(key, np.integer):
        return int(key)
    if type(key) is tuple:
        return str(tuple(map(plain, key)))[:200]
    is_known = type(key) in (str, bytes, float) or objects.package_of(key) in ("pathlib", "uuid", "datetime", "pandas")
    return str(key)[:200] if is_known or is_a(key, np.generic) else None
