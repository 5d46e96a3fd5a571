"""Whether a step passes without the samples that are suspected. A record is only named if it does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from whynan.analysis.graph import ancestors, role_of
from whynan.analysis.runs import survey
from whynan.model.diagnosis import Diagnosis
from whynan.model.trace import Tensor, Value
from whynan.records.batch import Batch
from whynan.records.matching import Cut

if TYPE_CHECKING:
    from whynan.model.trace import Array


def confirm(diagnosis: Diagnosis, batch: Batch, cuts: list[Cut], key: int | None) -> bool:
    """Test the suspects. If they are not at fault, tell the finding so."""
    finding, lookups = diagnosis.finding, _lookups_among(cuts, batch, key)
    if _are_at_fault(diagnosis, batch, lookups):
        return True
    tables_read = "".join(f" The step also reads `{cut.table.name}`." for cut in lookups[:1] if cut.table.name)
    finding.notes.append(f"no record was shown to be at fault.{tables_read}")
    if finding.phase == "input" and finding.op and lookups:
        finding.phase = "forward"  # it was computed before the model, and not from the input
    return False


def _lookups_among(cuts: list[Cut], batch: Batch, key: int | None) -> list[Cut]:
    """The cuts of the fields that are no part of a record, such as the values of a noise schedule.

    Those come from other rows than the batch's largest field does. `key` is the first suspect's index in its dataset.
    """

    def rows(field: Array) -> set[int]:
        return {row for cut in cuts if cut.field is field for row in cut.find(batch.samples[0])}

    own = rows(max(batch.fields, key=lambda field: field.size)) | {key} - {None}
    return [cut for cut in cuts if own and own.isdisjoint(rows(cut.field))]


def _are_at_fault(diagnosis: Diagnosis, batch: Batch, lookups: list[Cut]) -> bool:
    """Whether the step passes with another sample's record in the place of each suspect's.

    Where the batch has no other sample, it is enough that the bad value was computed from the records.
    """
    trace, born = diagnosis.trace, diagnosis.born
    assert trace and born
    behind = set(ancestors([born]))
    fields = zip(batch.values, batch.fields, strict=True)
    own = {value for value, field in fields if all(cut.field is not field for cut in lookups)}
    # A trace that leaves the model out has its outputs in the place of its inputs.
    own |= {value for value in behind if role_of(value) == "output" and value.shape[:1] == (batch.size,)}
    other = min(set(range(batch.size)).difference(batch.samples), default=None)
    # The lengths that a CTC loss fails on are plain numbers in a trace, and cannot be replaced.
    if other is None or diagnosis.finding.op == "ctc_loss":
        return not own.isdisjoint(behind)

    def replace(value: Value, tensor: Tensor) -> Array | None:
        if value not in own:
            return None
        rows = tensor.numpy().reshape(batch.size, -1)
        rows[batch.samples] = rows[other]
        return rows.reshape(value.shape)

    return not any(map(survey(trace, replace).shows, trace.symptoms))
