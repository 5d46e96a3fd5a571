"""The cause of a value that was already non-finite when the step got it."""

from __future__ import annotations

import copy
import itertools

import numpy as np

from whynan.analysis import evidence, outside
from whynan.analysis.birth import Reason
from whynan.analysis.draft import Draft
from whynan.analysis.numbers import Taint
from whynan.causes import bad_input, bad_weights, fully_masked
from whynan.causes.masked_branch import behind_a_mask
from whynan.diagnosis import births
from whynan.model.finding import Finding, Location, Related
from whynan.model.trace import Op, Value


def written_into_the_data(draft: Draft, root: Value) -> Reason:
    use = outside.first_use(draft.path[1:])
    assert use is not None
    batch = next(value for value in reversed(draft.path) if value in use.operands)
    born = ~np.isfinite(draft.arrays[batch])
    reason = bad_input.arrived(None, draft.arrays[batch], born)
    if masked := behind_a_mask(draft, root, reason.why):
        return masked
    draft.point_at(use.forward or use, "input")
    draft.show_elements(batch, born, "in what it reads")
    written_at = root.producer.location if root.producer else root.source and root.source.set_at
    if isinstance(written_at, Location) and written_at != draft.finding.location:
        draft.finding.related.append(Related("it is written into the data", written_at))
    return reason


def from_outside(draft: Draft) -> Reason:
    value, born = draft.blame.value, draft.blame.born
    source = value.source
    assert source is not None and born is not None
    made_nan = draft.first_nan()
    if draft.seen.taints[value] is Taint.MINUS and made_nan.producer and made_nan in draft.arrays:
        birth = draft.birth(made_nan, np.isnan(draft.arrays[made_nan]))
        if fully_masked.rule(birth):
            return births.from_op(draft, birth)
    if source.role in ("data", "constant"):
        reason = bad_input.arrived(source.name, draft.arrays[value], born)
    else:
        reason = bad_weights.arrived(value, draft.arrays[value], born)
    if masked := behind_a_mask(draft, value, reason.why):
        return masked
    use = outside.first_use(draft.path)
    ops = itertools.takewhile(lambda op: op is not use, (v.producer for v in draft.path if v.producer))
    setter = next((op for op in ops if "sets" in op.attrs), None)
    if setter and not source.origin:
        draft.point_at(setter, "input")
        draft.show_elements(value, born)
        draft.relate("it is first used", use or setter)
        return bad_weights.loaded(setter.attrs["sets"], draft.arrays[value], born)
    if use:
        draft.point_at(use.forward or use, "input")
    draft.finding.phase = "input"
    draft.show_elements(value, born, "in what it reads")
    batch = next((v for v in draft.path if use and v in use.operands and v in draft.arrays), value)
    draft.finding.samples = evidence.samples(draft.trace, batch, ~np.isfinite(draft.arrays[batch]))
    if source.origin:
        return _adopt(draft, source.origin, use)
    if source.set_at and source.set_at != draft.finding.location:
        draft.finding.related.append(Related("it is already in the data", source.set_at))
    if source.location:
        draft.finding.location, draft.finding.library = source.location, None
        draft.finding.label = evidence.label(draft.arrays[value], born)
        if use:
            draft.relate("it is first used", use)
    return reason


def _adopt(draft: Draft, origin: Finding, use: Op | None) -> Reason:
    """Take over the diagnosis that was made when the value was born, before this step."""
    origin = copy.deepcopy(origin)
    for name in ("phase", "op", "location", "library", "module", "label", "operands", "elements", "related"):
        setattr(draft.finding, name, getattr(origin, name))
    if origin.cause not in ("bad-input", "bad-weights") and origin.step is not None:
        draft.finding.step = origin.step
    if use:
        draft.relate(f"it is used in step {draft.trace.step}", use)
    draft.finding.path = origin.path[:1]
    return Reason(origin.cause, origin.what or origin.title, origin.why or "")
