"""`where` or a mask hid a non-finite value going forward, and it came back in the gradient.

Both branches of a `where` are computed. Going backward, the branch that was not taken gets a gradient of 0,
which is multiplied by that branch's own derivative. If that is infinite or NaN, so is the product. The loss
is finite, and the gradient is not.

## Example

```python
import torch

x = torch.tensor([0.0, 2.0], requires_grad=True)
print(*torch.autograd.grad(torch.where(x > 0, x.log(), 0.0).sum(), x))  # nan
```

## What to do

- Make the input safe as well, with a second `where` inside, or select the elements before computing.

```python
safe = torch.where(x > 0, x, 1.0)
print(*torch.autograd.grad(torch.where(x > 0, safe.log(), 0.0).sum(), x))  # 0, 0.5
```

## What does not work

- `nan_to_num`, `masked_fill` or indexing on the result: they are the same mask, as late.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from whynan.analysis.birth import Reason, place
from whynan.analysis.blame import loses_nan
from whynan.analysis.draft import Draft
from whynan.analysis.graph import Readers, makers, nearest
from whynan.analysis.numbers import is_float
from whynan.analysis.runs import Survey
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, guards, ranges
from whynan.fixes.advice import Facts
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, as_stopgap, offer
from whynan.model.finding import MADE
from whynan.model.trace import Op, Value
from whynan.ops.spec import NON_NEGATIVE
from whynan.ops.vocabulary import MOVES, SELECTIONS

_BOUND = "an element at that bound gets no gradient, even where it is not dropped"
_UNDERFLOWS = (
    "a probability that counts can underflow too, and the model then never learns from that mistake. Take the "
    "log-probabilities straight from the logits"
)


def behind_a_mask(draft: Draft, hidden: Value, description: str) -> Reason | None:
    """A value that is not finite going forward, is dropped before the loss, and comes back in the gradient."""
    back = draft.way_back()
    if back is None or draft.symptoms[0].kind == "loss":
        return None
    # A checkpoint computes the value again for the backward pass. The mask then reads the first one.
    first = next(filter(draft.seen.taints.get, (back.forward or back).outputs), hidden)
    hider = _hiding_op(hidden, draft.seen, draft.readers) or _hiding_op(first, draft.seen, draft.readers)
    if hider is None:
        return None
    before = [hider, *makers(draft.seen.tainted_ancestors(hider.operands))]
    if lossy := next((op for op in before if loses_nan(op, draft.seen)), None):
        draft.blame.lost_by = lossy  # a kernel hid it, and no mask of the user's
        return None
    draft.point_at(back.forward or back, "backward", during=back)
    result = back.outputs[0]
    if result in draft.arrays and result in draft.seen.taints:
        draft.show_elements(result, draft.non_finite(result), "in its gradient")
    if hidden.producer:
        draft.relate(MADE, hidden.producer, is_origin=True)
    draft.relate("it is dropped", hider)
    return _reason(back.forward or back, description, hider)


def _hiding_op(value: Value, seen: Survey, readers: Readers) -> Op | None:
    """The selection that keeps a non-finite forward value from the loss."""

    def is_tainted_going_forward(value: Value) -> bool:
        return value in seen.taints and value.producer is not None and value.producer.phase in ("input", "forward")

    hiding = [
        op
        for tainted in readers.spread(value, is_tainted_going_forward)
        for op in readers.of(tainted)
        if op.phase == "forward"
        and op.name in SELECTIONS | MOVES
        and any(is_float(output.dtype) for output in op.outputs)
        and all(output in seen.order and output not in seen.taints for output in op.outputs)
    ]
    return min(hiding, key=lambda op: op.name in MOVES, default=None)


def _reason(forward: Op, hidden: str, hider: Op) -> Reason:
    how = "indexing" if hider.name in MOVES | {"index"} else f"the {hider.name}"
    why = (
        f"{hidden} Going forward, {how}{place(hider, forward)} drops it, so the loss is finite. Going back, the "
        "dropped element's gradient is 0, and 0 times a derivative that is not finite is NaN."
    )
    return Reason("masked-branch", "a value that a mask hides", why)


def advice(facts: Facts) -> Iterator[str]:
    born = facts.diagnosis.born
    if born is not None and born.producer is None:
        yield f"Replace the missing values before computing with them, and keep the mask: {facts.code('zero_nans')}"
    elif facts.spec.domain == NON_NEGATIVE or facts.op == "pow":
        # A 1 in place of the 0 would change the result wherever the mask is a clip, or lets a later 0 through.
        yield (
            f"Guard the argument as well as the result: pass {facts.code('at_least', low=facts.floor)} to {facts.op}. "
            "For the log of a softmax or a sigmoid, work from the logits instead"
        )
    else:
        yield f"Mask before {facts.op} as well as after it: give it a harmless value where it is dropped"


def patches(site: PatchSite) -> Candidates:
    yield from ranges.finite_masks(site)
    yield from guards.one_unless_rewarded(site)
    op = site.failing.diagnosis.op
    is_probability = op and site.name == "log" and nearest(op.inputs[0], {"softmax", "sigmoid", "exp"}, {"div"})
    yield from as_stopgap(_UNDERFLOWS if is_probability else None, guards.candidates(site, _BOUND))
    if isinstance(site.node, ast.expr) and site.gives_the_result:
        yield from offer("Replace the NaN in the result", site.rewrite([site.node], "zero_nans"), familiar=True)


CAUSE = Cause(advice=advice, patches=at_blamed_site(patches), is_hidden_by_mask=True)
