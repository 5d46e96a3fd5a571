"""Put a draft's reason and evidence together as a finding."""

from __future__ import annotations

from whynan.analysis import evidence, outside
from whynan.analysis.birth import place
from whynan.analysis.blame import Blame, loses_nan
from whynan.analysis.draft import Draft
from whynan.analysis.graph import makers
from whynan.causes import inf_arithmetic
from whynan.diagnosis import arrivals, births
from whynan.model.diagnosis import Diagnosis
from whynan.ops import known_faults


def conclude(draft: Draft) -> Diagnosis:
    """Choose the reason by where the guilty value came from, and complete the finding."""
    value = draft.blame.value
    if draft.blame.born is None and value.producer is not None and not outside.has_infinity(value.producer):
        draft.blame = Blame(value, draft.non_finite(value))
    if draft.spoiled_data:
        reason = arrivals.written_into_the_data(draft, draft.spoiled_data)
    elif draft.blame.born is None:
        reason = inf_arithmetic.reached_unchanged(draft)
    elif value.producer is None:
        reason = arrivals.from_outside(draft)
    else:
        reason = births.from_op(draft, draft.birth(value, draft.blame.born))
    finding = draft.finding
    symptom = next((s for s in draft.symptoms if s.value is draft.path[-1]), draft.symptoms[0])
    finding.cause, finding.why = reason.cause, reason.why
    finding.set_title(reason.what, evidence.outcome(symptom, draft.seen))
    finding.path += evidence.hops(draft.path, draft.seen)
    finding.symptom = evidence.reached(draft.trace, draft.seen)
    _note_lossy_kernel(draft)
    images = evidence.image_batch(draft.trace)
    if images in draft.arrays and finding.samples:
        finding.pictures = evidence.pictures(draft.arrays[images], finding.samples)
    return draft.diagnosis


def _note_lossy_kernel(draft: Draft) -> None:
    """Say so if a kernel on the path turned the NaN into something else."""
    changed = makers(value for value in draft.path if value in draft.seen.taints)
    op = draft.blame.lost_by or next((op for op in changed if loses_nan(op, draft.seen)), None)
    if op is not None:
        kernel = op.attrs.get("kernel", op.name)
        became = draft.seen.taints[op.outputs[0]].value if op.outputs[0] in draft.seen.taints else "a finite number"
        draft.finding.notes.append(
            f"on its way, {kernel}{place(op, draft.diagnosis.op)} turned the NaN into {became}. "
            "`whynan probe` lists the kernels that do that."
        )
        draft.finding.notes += known_faults.about(draft.trace.framework, kernel)
