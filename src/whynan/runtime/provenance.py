"""Puts a finding in the program's own terms: which records of its data, which line made the value, and when."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from whynan import causes
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, Record, Related
from whynan.model.loading import Delivery, Loader
from whynan.model.step import Step
from whynan.model.trace import Trace
from whynan.runtime.guard import belongs_to_program

if TYPE_CHECKING:
    from whynan.records.batch import Batch
    from whynan.records.following.fetching import Fetched
    from whynan.records.following.preparing import Preparation

_MAX_RECORDS = 1000
_MAX_FETCHED = 64  # records, in the whole run
_LISTING_S = 10.0  # for the records of all the later steps that are skipped


class Provenance:
    """Names records. Call it under `Session.guard`. None of this runs, or is imported, before a trip or an alert.

    Only `annotate` ever calls the program's Python, and only for a step that has failed.
    """

    def __init__(self) -> None:
        self.loaders: list[Loader] = []  # adapters add theirs
        self._fetched: dict[Hashable, Fetched] = {}  # so that no record is fetched twice
        self._listing_s = 0.0
        self.preparation: Preparation | None = None  # under `whynan rerun`

    def records_of(self, fields: Sequence[Any], samples: Sequence[int]) -> list[Record]:
        """The records at these positions of a batch, which is given as its arrays or tensors."""
        from whynan.records.batch import of_fields

        return self._name(of_fields(fields, samples), has_failed=False)[0]

    def records_in(self, trace: Trace, samples: Sequence[int]) -> list[Record]:
        """The same for the batch of a step, at the cost of running a part of its trace."""
        from whynan.records.batch import of_trace

        return self._name(of_trace(trace, list(samples)), has_failed=False)[0]

    def annotate(self, diagnosis: Diagnosis, *, is_reported: bool) -> None:
        """Give a finding its records.

        `is_reported` says that the step has failed, so that the program may be called. If the value came with the
        data, the first guilty record is then fetched once more, to see which line makes it.
        """
        from whynan.records.batch import at_fault

        finding = diagnosis.finding
        batch = at_fault(diagnosis)
        records, delivery = self._name(batch, has_failed=is_reported)
        finding.records = records or finding.records
        if not causes.named(finding.cause).came_with_data:
            return
        if is_reported and records and delivery:
            self._fetch_again(finding, delivery)
        if self.preparation and batch and batch.samples and not finding.made_at:
            self.preparation.follow(finding, batch, delivery)

    def add_counters(self, finding: Finding, step: Step) -> None:
        """Say where the program is by its own count, unless it has gone on since the step."""
        from whynan.records.counters import counters

        if not (step.is_late or finding.counters):
            finding.counters = counters()

    def before_report(self, finding: Finding) -> None:
        """Blame a bad input on the line that was seen to make it, and no longer on its first use.

        This waits until now because patches are looked for at both lines.
        """
        made = next((related for related in finding.related if related.is_origin), None)
        if made and causes.named(finding.cause).came_with_data:
            finding.related.remove(made)
            if finding.location and finding.location.line != made.location.line:
                finding.related.append(Related("it is first used", finding.location))
            finding.location = made.location
            finding.library = finding.module = finding.label = None

    def list_skipped(self, finding: Finding, step: int | None, diagnose: Callable[[], Diagnosis]) -> None:
        """Add the records of a step that fails like an earlier one. That costs a diagnosis, so it has a time limit."""
        from whynan.records.batch import at_fault

        if self._listing_s >= _LISTING_S or len(finding.records) >= _MAX_RECORDS:
            finding.set_note("the records of the skipped steps are listed", "only in part, to save time.")
            return
        start = time.monotonic()
        add_records(finding, self._name(at_fault(diagnose()), has_failed=True)[0], step)
        self._listing_s += time.monotonic() - start

    def _name(self, batch: Batch | None, *, has_failed: bool) -> tuple[list[Record], Delivery | None]:
        from whynan.records import naming

        delivery = naming.delivery_of(batch, self.loaders)
        budget = naming.AFTER_A_FAILURE if has_failed else naming.WHILE_RUNNING
        return naming.name_records(batch, delivery, budget), delivery

    def _fetch_again(self, finding: Finding, delivery: Delivery) -> None:
        """Add what the fetch of the finding's first record shows, or showed when it failed before."""
        from whynan.records.following.fetching import Fetched, observe

        record = finding.records[0]
        key = id(delivery.dataset), _identity(record)
        if key not in self._fetched and len(self._fetched) < _MAX_FETCHED:
            try:
                self._fetched[key] = observe(lambda: delivery.fetch(record.sample or 0))
            except NotImplementedError:  # the dataset hands out whole batches only
                return
            except Exception as error:
                if belongs_to_program(error):
                    raise
                self._fetched[key] = Fetched(note=f"fetching the record again raised {type(error).__name__}.")
        self._fetched.get(key, Fetched()).add_to(finding)


def add_records(finding: Finding, records: list[Record], step: int | None) -> None:
    """Add those of a later step that failed in the same way. A record comes back in each epoch, and is listed once."""
    known = set(map(_identity, finding.records))
    new = [dataclasses.replace(record, step=step) for record in records if _identity(record) not in known]
    finding.records += new[: _MAX_RECORDS - len(finding.records)]


def _identity(record: Record) -> Hashable:
    return record.index, record.id, record.source
