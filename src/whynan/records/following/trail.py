"""Follows one cell back through the statements that the observer saw, to the one that made it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whynan.records.following.gaps import Column
from whynan.records.following.observer import Run, Spoiled


@dataclass(frozen=True)
class Cell:
    """A place in a value that is not finite. `row` is a position, where that is known."""

    value: Spoiled
    column: Column
    row: int | None


def first_gap(value: Spoiled) -> Cell:
    column, rows = next(iter(value.gaps.rows.items()))
    return Cell(value, column, int(rows.argmax()) if rows.any() else None)


def trail(start: Cell) -> list[Cell]:
    """The cells that a gap came through, latest first.

    The last was made from finite values, or else was not seen to be made.
    """
    cells = [start]
    while (run := cells[-1].value.made_by) and (earlier := _earlier(cells[-1], run)):
        cells.append(earlier)
    return cells


def _earlier(cell: Cell, run: Run) -> Cell | None:
    """The cell of a statement's inputs that `cell` came from: one in the same row, or else one that can spread."""
    options = [
        Cell(value, column, _row_in(value, cell)) for value in run.inputs for column in _columns(value, cell, run)
    ]
    if run.error:  # a table from outside may have gaps in rows that this statement never read
        options = [option for option in options if option.value.made_by or option.row is not None]
    direct = (
        option for option in options if option.row is not None and option.value.gaps.rows[option.column][option.row]
    )
    spread = (Cell(option.value, option.column, None) for option in options if _can_spread(option, cell, run))
    return next(direct, None) or next(spread, None)


def _columns(value: Spoiled, cell: Cell, run: Run) -> list[Column]:
    """Those of an input's columns with gaps that the cell may have been computed from."""
    gaps, own = value.gaps, cell.value.gaps
    assigned = run.statement.columns
    is_same = cell.column in gaps.columns and (isinstance(cell.column, str) or len(gaps.columns) == len(own.columns))
    if is_same and cell.column not in assigned:
        return [cell.column] if cell.column in gaps.rows else []
    if named := [column for column in gaps.columns if column in run.words]:
        if cell.column in assigned or not own.columns or len(named) == len(own.columns):
            return [column for column in named if column in gaps.rows]
    elif own.columns and len(gaps.columns) == len(own.columns) and cell.column not in assigned:
        column = gaps.columns[own.columns.index(cell.column)]
        return [column] if column in gaps.rows else []
    return list(gaps.rows)


def _row_in(value: Spoiled, cell: Cell) -> int | None:
    """The cell's row in an input, by pandas's labels or by position. None if the rows do not correspond."""
    theirs, ours = value.gaps, cell.value.gaps
    if cell.row is None or theirs.length == 1:
        return 0 if theirs.length == 1 else None
    if theirs.index is not None and ours.index is not None and not ours.index.equals(theirs.index):
        label = ours.index[cell.row]
        is_renumbered = type(ours.index).__name__ == "RangeIndex"
        is_found = not is_renumbered and theirs.index.is_unique and label in theirs.index
        return int(theirs.index.get_loc(label)) if is_found else None
    return cell.row if theirs.length == ours.length else None


def _can_spread(option: Cell, cell: Cell, run: Run) -> bool:
    """Whether the gaps of an input can account for a cell in another row.

    A mean passes a gap on to every row, a window to the rows that follow, and a shuffle moves it.
    """
    before, after = option.value.gaps.rows[option.column], cell.value.gaps.rows[cell.column]
    if len(before) != len(after) or after.all():
        return True
    if after.sum() <= before.sum():
        return not run.error or bool((before == after).all())
    if run.error or not after[before].all():
        return False
    if cell.row is None:
        return True
    is_overwritten = run.statement.sets_a_part and (option.value.name, option.column) == (cell.value.name, cell.column)
    above = np.flatnonzero(before[: cell.row])
    return bool(not is_overwritten and len(above) and after[above[-1] : cell.row].all())
