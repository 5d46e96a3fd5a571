"""The cause of a value that was already non-finite when the step got it."""

from __future__ import annotations

import copy
import itertools
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis import evidence, outside
from whynan.analysis.birth import Reason
from whynan.analysis.draft import Draft
from whynan.analysis.graph import makers
from whynan.analysis.numbers import Taint
from whynan.causes import bad_input, bad_weights, fully_masked, named, unknown
from whynan.causes.masked_branch import behind_a_mask
from whynan.diagnosis import births
from whynan.model.finding import Finding, Location, Related
from whynan.model.trace import Op, Source, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array


def written_into_the_data(draft: Draft, root: Value) -> Reason:
    """Explain a NaN or an infinity that the program wrote out as a number, and then computed with as data."""
    use = outside.first_use(draft.path[1:])
    assert use is not None
    batch = next(value for value in reversed(draft.path) if value in use.operands)
    born = draft.non_finite(batch)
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
    """Explain a value that no op of the step made. Its first use gets the blame, unless its maker was seen."""
    value, born = draft.blame.value, draft.blame.born
    source, array = value.source, draft.arrays[value]
    assert source is not None and born is not None
    made_nan = draft.first_nan()
    if draft.seen.taints[value] is Taint.MINUS and made_nan.producer and made_nan in draft.arrays:
        birth = draft.birth(made_nan, np.isnan(draft.arrays[made_nan]))
        if fully_masked.rule(birth):
            return births.from_op(draft, birth)
    if source.role == "output":
        draft.show_elements(value, born)
        draft.finding.location = source.location
        return unknown.left_out(array, born)
    if source.role in ("data", "constant"):
        reason = bad_input.arrived(source.name, array, born)
    else:
        reason = bad_weights.arrived(value, array, born)
    if masked := behind_a_mask(draft, value, reason.why):
        return masked
    use = outside.first_use(draft.path)
    ops = itertools.takewhile(lambda op: op is not use, makers(draft.path))
    setter = next((op for op in ops if "sets" in op.attrs), None)
    if setter and not source.origin:
        draft.point_at(setter, "input")
        draft.show_elements(value, born)
        draft.relate("it is first used", use or setter)
        return bad_weights.loaded(setter.attrs["sets"], array, born)
    _point_at_arrival(draft, source, born, use)
    return _adopt(draft, source.origin, use) if source.origin else reason


def _point_at_arrival(draft: Draft, source: Source, born: Array, use: Op | None) -> None:
    """Blame the line that made the value if that is known, and otherwise its first use."""
    finding, value = draft.finding, draft.blame.value
    if use:
        draft.point_at(use.forward or use, "input")
    finding.phase = "input"
    draft.show_elements(value, born, "in what it reads")
    batch = next((v for v in draft.path if use and v in use.operands and v in draft.arrays), value)
    finding.samples = evidence.samples(draft.trace, batch, draft.non_finite(batch))
    if source.set_at and source.set_at != finding.location:
        finding.related.append(Related("it is already in the data", source.set_at))
    if source.location:
        finding.location, finding.library = source.location, None
        finding.label = evidence.label(draft.arrays[value], born)
        if use:
            draft.relate("it is first used", use)


def _adopt(draft: Draft, origin: Finding, use: Op | None) -> Reason:
    """Take over the diagnosis that was made when the value was born, before this step."""
    origin = copy.deepcopy(origin)
    for name in ("phase", "op", "location", "library", "module", "label", "operands", "elements", "related"):
        setattr(draft.finding, name, getattr(origin, name))
    if not named(origin.cause).came_from_outside and origin.step is not None:
        draft.finding.step = origin.step
    if use:
        draft.relate(f"it is used in step {draft.trace.step}", use)
    draft.finding.path = origin.path[:1]
    return Reason(origin.cause, origin.what or origin.title, origin.why or "")
