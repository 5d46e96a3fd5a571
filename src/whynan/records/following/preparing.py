"""Under `whynan rerun`, watches the program prepare its data, and follows a bad record back to its line."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable

import numpy as np

from whynan.model.finding import Finding, Record
from whynan.model.loading import Delivery
from whynan.records import naming
from whynan.records.batch import Batch
from whynan.records.following.fetching import described
from whynan.records.following.gaps import gaps_of
from whynan.records.following.observer import Observer
from whynan.records.following.trail import Cell, trail
from whynan.records.tables import find_tables

_WATCHING_S = 120.0
_MAX_CULPRITS = 16


class Preparation:
    """It watches this thread from now on, except where `is_paused` says that whynan is at work itself."""

    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self._observer = Observer(_WATCHING_S, is_paused=is_paused, sees_tensors=False)
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(
            self._observer.watching(frame for frame, _ in traceback.walk_stack(sys._getframe()))
        )

    def follow(self, finding: Finding, batch: Batch, delivery: Delivery | None) -> None:
        """Add the line that made the value of the finding's first record, if the observer saw that."""
        with np.errstate(all="ignore"):
            start = self._in_a_table(batch, delivery) or self._in_the_dataset(batch, delivery)
        if start is None:
            late = "" if self._observer.has_time else f", in the {_WATCHING_S:g} seconds for which it looks"
            finding.notes.append(f"whynan did not see the value in any table that the program's own code made{late}.")
            return
        cells = trail(start)
        described(cells, "When the data was prepared again").add_to(finding)
        _narrow_records(finding, cells)

    def _in_a_table(self, batch: Batch, delivery: Delivery | None) -> Cell | None:
        """The cell of the latest table that holds the sample's own values, with the gap among them."""
        spoiled = self._observer.spoiled()
        tables = {table: value for thing, value in spoiled for table in find_tables([(value.name, thing)], batch.size)}
        places = naming.places_of(batch, delivery, list(tables))
        for place in sorted(places, key=lambda place: -list(tables).index(place.table)):
            gaps = tables[place.table].gaps
            columns = [column for column, rows in gaps.rows.items() if place.row < len(rows) and rows[place.row]]
            if columns:
                wanted = place.label or place.column
                return Cell(tables[place.table], wanted if wanted in columns else columns[0], place.row)
        return None

    def _in_the_dataset(self, batch: Batch, delivery: Delivery | None) -> Cell | None:
        """The same for a dataset of Hugging Face's. A trainer makes a copy of it, which is known by its gaps."""
        own = gaps_of(delivery.dataset, depth=0) if delivery else None
        row = naming.first_key(batch, delivery)
        if own is None or row is None:
            return None
        for _, value in reversed(self._observer.spoiled()):
            for column, rows in own.rows.items():
                if row < len(rows) and rows[row] and np.array_equal(rows, value.gaps.rows.get(column, ())):
                    return Cell(value, column, row)
        return None


def _narrow_records(finding: Finding, cells: list[Cell]) -> None:
    """A mean or a scale passes one bad row on to all. The records at fault are then those that had it first."""
    first, last = (cell.value.gaps.rows[cell.column] for cell in (cells[0], cells[-1]))
    if not first.all() or not finding.made_at:
        return
    label = next((cell.column for cell in reversed(cells) if isinstance(cell.column, str)), None)
    finding.records, finding.samples = [], []
    if len(last) == len(first) and not last.all():
        finding.why = f"{finding.why} From there it spread to every record."
        rows = np.flatnonzero(last)[:_MAX_CULPRITS].tolist()
        finding.records = [Record(row, label, source=cells[-1].value.name) for row in rows]
