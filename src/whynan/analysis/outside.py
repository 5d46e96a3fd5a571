"""Non-finite values that came into the step from outside it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.evidence import label
from whynan.analysis.graph import makers, plain_numbers
from whynan.analysis.numbers import Taint, first, listed, show_index
from whynan.model.trace import Op, Value
from whynan.ops.vocabulary import LAYERS, MOVES

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ARITHMETIC_ON_DATA = ("mean", "var", "std", "sub", "div")


def first_use(path: list[Value]) -> Op | None:
    """The first op that computes with the value, as opposed to slicing or stacking it."""
    ops = makers(path)
    computing = (op for op in ops if op.name not in MOVES | {"index", "cast", "where"} and op.location)
    return next(computing, ops[0] if ops else None)


def has_literal(op: Op) -> bool:
    """Whether the op writes out a NaN or an infinity that it was given as a number."""
    return op.name in MOVES | {"where"} and not all(map(math.isfinite, plain_numbers(op)))


def has_infinity(op: Op) -> bool:
    """Whether the op was given an infinity as a plain number, which makes that infinity deliberate."""
    return any(map(math.isinf, plain_numbers(op)))


def computes_as_with_data(use: Op, taint: Taint, path: list[Value]) -> bool:
    """Whether `use` treats the non-finite value as data, and not as a mask or a bound.

    No mask or bound is fed to a layer, standardised, or compared with a prediction.
    """
    if use.name == "matmul" and len(use.operands) == 3 and use.operands[0] in path:
        return taint is Taint.NAN  # it is only added to the product, as attention does with its mask
    if taint is Taint.NAN or use.name in LAYERS or use.name.endswith(("_norm", "rnn_layer")):
        return True
    return taint is Taint.PLUS and (use.name in _ARITHMETIC_ON_DATA or use.name.endswith("_loss"))


def kind_of(array: Array, born: Array) -> str:
    return "NaN" if np.isnan(array[born]).any() else "an infinity"


def extent_of(array: Array, born: Array) -> str:
    """How many elements are bad and where, as in "2 of 64 values are NaN, in column 3 of rows 5, 9"."""
    return label(array, born).replace("this is", "it is") + _positions(born)


def _positions(born: Array) -> str:
    if born.all():
        return ""
    if born.ndim != 2 or (born.any(axis=0).all() and born.any(axis=1).all()):
        return f", the first at {show_index(first(born))}"
    rows, columns = np.flatnonzero(born.any(axis=1)), np.flatnonzero(born.any(axis=0))
    in_rows = "every row" if len(rows) == len(born) else listed("row", rows)
    in_columns = "every column" if len(columns) == born.shape[1] else listed("column", columns)
    return f", in {in_columns} of {in_rows}"
