"""Non-finite values that came into the step from outside it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.causes import Verdict
from whynan.analysis.evidence import label
from whynan.analysis.numbers import first, show_index
from whynan.trace import Op, Value
from whynan.vocabulary import MOVES

if TYPE_CHECKING:
    from whynan.trace import Array

_MAX_LISTED = 6


def first_use(path: list[Value]) -> Op | None:
    """The first op that computes with the value, as opposed to slicing or stacking it."""
    ops = [value.producer for value in path if value.producer]
    computing = (op for op in ops if op.name not in MOVES | {"index", "cast"} and op.location)
    return next(computing, ops[0] if ops else None)


def came_from_outside(value: Value, array: Array, born: Array) -> Verdict:
    source = value.source
    assert source is not None
    kind = "NaN" if np.isnan(array[born]).any() else "an infinity"
    count = label(array, born).replace("this is", "it is")
    where = f"{_positions(born)}" if born.size > 1 else ""
    if source.role in ("data", "constant"):
        name = f"`{source.name}`" if source.name else "an input"
        why = f"{name} of shape {list(value.shape)} was not finite when it arrived: {count}{where}."
        return Verdict("bad-input", f"{kind} in the data", why)
    noun = {"weight": "parameter", "buffer": "buffer", "state": "optimizer state"}[source.role]
    name = f"the {noun} `{source.name}`" if source.name else f"a {noun} of shape {list(value.shape)}"
    why = f"{name} was not finite before this step used it: {count}{where}."
    return Verdict("bad-weights", f"{kind} in {name if source.name else f'a {noun}'}", why)


def loaded_into_weights(name: str | None, array: Array, born: Array) -> Verdict:
    target = f"`{name}`" if name else "a parameter"
    why = f"{target} was set from values that were not finite: {label(array, born).replace('this is', 'it is')}."
    return Verdict("bad-weights", f"the value put into {target}", why)


def _positions(born: Array) -> str:
    if born.all():
        return ""
    if born.ndim != 2:
        return f", the first at {show_index(first(born))}"
    rows, columns = np.flatnonzero(born.any(axis=1)), np.flatnonzero(born.any(axis=0))
    in_rows = "every row" if len(rows) == len(born) else _listed("row", rows)
    in_columns = "every column" if len(columns) == born.shape[1] else _listed("column", columns)
    return f", in {in_columns} of {in_rows}"


def _listed(noun: str, numbers: Array) -> str:
    more = f" and {len(numbers) - _MAX_LISTED} more" if len(numbers) > _MAX_LISTED else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MAX_LISTED]))}{more}"
