"""Turns positions in a batch into records, from a data loader's keys and from the tables that the program holds."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whynan.model.finding import Record
from whynan.model.loading import Delivery, Loader
from whynan.records import exclusion, matching, objects
from whynan.records.batch import Batch
from whynan.records.datasets import describe_from_frame
from whynan.records.matching import Cut
from whynan.records.tables import Table, find_tables

_MAX_SAMPLES = 64


class Budget(NamedTuple):
    """What the search for one batch may cost. A record that is not found within it is left unnamed."""

    bytes: int
    seconds: float


WHILE_RUNNING = Budget(2**26, 1.0)
AFTER_A_FAILURE = Budget(2**29, 5.0)


@dataclass(frozen=True)
class Place:
    """A row of a table, and the column at fault where that is known."""

    table: Table
    row: int
    column: int | None

    @property
    def label(self) -> str | None:
        labels = self.table.labels
        return (labels[self.column] or None) if labels and self.column is not None else None


def delivery_of(batch: Batch | None, loaders: Sequence[Loader]) -> Delivery | None:
    """What a data loader knows of the batch, if one has handed it out."""
    with np.errstate(all="ignore"):
        return next(filter(None, (loader(batch.fields) for loader in loaders)), None) if batch else None


def name_records(batch: Batch | None, delivery: Delivery | None, budget: Budget) -> list[Record]:
    """The records behind `batch.samples`. It calls none of the program's Python."""
    if batch is None:
        return []
    deadline = time.monotonic() + budget.seconds
    roots = [*objects.variables(), ("_dataset", delivery and delivery.dataset)]
    min_rows = batch.size + bool(delivery)  # beside a loader, a table of the batch's own length is the batch
    tables = find_tables(roots, batch.size, budget.bytes) + [Table(None, array) for array in batch.tables]
    records: list[Record] = []
    with np.errstate(all="ignore"):
        cuts = [cut for cut in matching.cuts_of(batch, tables) if len(cut.rows) >= min_rows]
        if batch.suspected_by and not exclusion.confirm(batch.suspected_by, batch, cuts, first_key(batch, delivery)):
            return []
        for sample in batch.samples[:_MAX_SAMPLES]:
            delivered = delivery.records(sample) if delivery else []
            key = delivered[0].index if delivered else None
            if key is not None and any(record.index == key for record in records):
                continue  # another node of the same graph
            records += _merged(sample, delivered, _Sample(batch, sample).places(cuts, tables, key))
            if time.monotonic() > deadline:
                break
    return records


def places_of(batch: Batch, delivery: Delivery | None, tables: list[Table]) -> list[Place]:
    """Where the first of `batch.samples` is in these tables."""
    cuts = matching.cuts_of(batch, tables)
    return _Sample(batch, batch.samples[0]).places(cuts, tables, first_key(batch, delivery))


def first_key(batch: Batch, delivery: Delivery | None) -> int | None:
    """The index in its dataset of the first of `batch.samples`, if a loader knows it."""
    return delivery.records(batch.samples[0])[0].index if delivery else None


class _Sample:
    """One sample of a batch, to be looked for in the program's tables."""

    def __init__(self, batch: Batch, position: int) -> None:
        self._batch, self._position = batch, position
        self._field, self._column = batch.suspect(position)

    def places(self, cuts: list[Cut], tables: list[Table], key: int | None) -> list[Place]:
        """Where it is. `key` is its index in the dataset, if a loader knows that."""
        cuts = sorted(cuts, key=lambda cut: cut.field is not self._field)
        by_values = [self._place_in(cut, row) for cut, row in matching.by_values(cuts, self._position)]
        if key is None:
            if self._field is None or _has_a_column(by_values):
                return by_values
            by_gaps = matching.by_gaps(self._field, self._position, tables)
            return by_values + [Place(table, row, self._column) for table, row in by_gaps]
        by_key = self._at_key(cuts, tables, key)
        lengths = {len(place.table) for place in by_key}  # in a table of such a length, the key is the row
        return by_key + [place for place in by_values if len(place.table) not in lengths]

    def _at_key(self, cuts: list[Cut], tables: list[Table], key: int) -> list[Place]:
        """The tables whose row `key` has the sample's values, or else its gaps."""
        telling = (cut for cut in cuts if matching.is_telling(cut.field))
        places = [self._place_in(cut, key) for cut in telling if key in cut.find(self._position)]
        if self._field is not None and not _has_a_column(places):
            row = self._field[self._position]
            longer = (table for table in tables if len(table) > self._batch.size)
            places += [Place(table, key, self._column) for table in longer if matching.has_gaps(table, key, row)]
        return places

    def _place_in(self, cut: Cut, row: int) -> Place:
        column = self._column if cut.field is self._field else None
        return Place(cut.table, row, cut.columns[column] if cut.columns and column is not None else column)


def _has_a_column(places: list[Place]) -> bool:
    return any(place.column is not None for place in places)


def _merged(sample: int, delivered: list[Record], places: list[Place]) -> list[Record]:
    """One record for each index that a sample has, such as its row in the training split and in the whole table.

    They are all the same record, so each gets the column, the id and the file that any of them knows.
    """
    by_index: dict[int | None, Record] = {}
    for record in delivered:
        by_index.setdefault(record.index, record)
    for place in places:
        record = by_index.setdefault(place.row, Record(place.row))
        if record.source is None or (place.label and not record.column):
            record.source = place.table.name or record.source
        record.column = record.column or place.label
        if place.table.frame is not None:
            describe_from_frame(record, place.table.frame)
    records = list(by_index.values())
    for record in records:
        record.sample = sample
        for other in records:
            record.column, record.file = record.column or other.column, record.file or other.file
            record.id = other.id if record.id is None else record.id
    return records
