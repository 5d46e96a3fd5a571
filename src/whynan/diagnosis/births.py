"""The cause of a value that an op of the step made non-finite."""

from __future__ import annotations

import math

from whynan import causes
from whynan.analysis import evidence
from whynan.analysis.birth import Birth, Reason, place
from whynan.analysis.draft import Draft
from whynan.analysis.numbers import show
from whynan.causes import backend_fault, fully_masked, inf_arithmetic, overflow, singular_gradient, uninitialized
from whynan.causes.masked_branch import behind_a_mask
from whynan.model.finding import UNKNOWN
from whynan.model.trace import Op
from whynan.ops import known_faults
from whynan.ops.vocabulary import ELEMENTWISE


def from_op(draft: Draft, birth: Birth) -> Reason:
    """Point the draft at the op that made the value, or at its forward op, and return the reason."""
    op = birth.op
    reason = causes.reason_for(birth)
    if op.phase == "backward" and op.forward is not None:
        return _from_gradient(draft, birth, op.forward, reason)
    cause = causes.named(reason.cause)
    if op.phase != "backward" and (masked := behind_a_mask(draft, birth.value, _described(birth, reason))):
        return masked
    draft.point_at(op)
    draft.show_elements(birth.value, birth.born)
    if cause is overflow.CAUSE and (unwritten := uninitialized.overflowed_later(draft, birth, reason)):
        return unwritten
    if cause is backend_fault.CAUSE:
        draft.finding.notes += known_faults.about(draft.trace.framework, op.attrs.get("kernel", op.name))
    if cause is inf_arithmetic.CAUSE:
        inf_arithmetic.relate_infinity(draft, op)
    return draft.with_upstream(birth, reason)


def _from_gradient(draft: Draft, birth: Birth, forward: Op, reason: Reason) -> Reason:
    """Explain a birth in the backward pass.

    Either the forward op's result was not finite too, and something hid it from the loss, or only the derivative fails.
    """
    cause = causes.named(reason.cause)
    spoiled = next((value for value in forward.outputs if value in draft.seen.taints and value in draft.arrays), None)
    point = _at_forward_op(draft, birth, forward)
    if spoiled is not None and cause is not fully_masked.CAUSE and (point is None or not math.isfinite(point.result)):
        hidden = point or draft.birth(spoiled, draft.non_finite(spoiled))
        going_forward = causes.reason_for(hidden)
        if masked := behind_a_mask(draft, spoiled, _described(hidden, going_forward)):
            draft.finding.operands = evidence.operands(hidden)
            return masked
        if going_forward.cause != UNKNOWN:  # arithmetic hid it, as exp(-inf) and 1 / inf do
            draft.point_at(forward)
            draft.show_elements(spoiled, hidden.born)
            return draft.with_upstream(hidden, going_forward)
    draft.point_at(forward, "backward", during=birth.op)
    draft.show_elements(birth.value, birth.born, "in its gradient")
    if cause is overflow.CAUSE or cause.has_deliberate_infinity:
        reason.why = f"in the gradient of {forward.name}, {reason.why}"
        return reason
    if cause is backend_fault.CAUSE and forward.name in ("conv", "matmul", "attention"):
        return reason
    reason = singular_gradient.in_gradient(forward, point, birth)
    return draft.with_upstream(point, reason) if point else reason


def _described(birth: Birth, reason: Reason) -> str:
    return f"{reason.what}{place(birth.op)} is {show(birth.result)}: {reason.why}"


def _at_forward_op(draft: Draft, birth: Birth, forward: Op) -> Birth | None:
    """The forward op's own operands at the element whose gradient was born non-finite."""
    if forward.name not in ELEMENTWISE or not forward.outputs or forward.outputs[0] not in draft.arrays:
        return None
    result = draft.arrays[forward.outputs[0]]
    if result.size != birth.born.size or not birth.born.size:
        return None
    return draft.element_of(forward.outputs[0], birth.born.reshape(result.shape))
