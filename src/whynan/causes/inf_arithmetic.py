"""A deliberate infinity met `0 * inf` or `inf - inf`, or reached the loss.

`-inf` is a sound way to rule something out, as long as it only goes into a softmax, an `exp` or a maximum. It
fails when a mask is built by multiplying, when an entropy multiplies a probability of 0 by its log, and when
label smoothing gives weight to a masked class.

## Example

```python
import torch

scores = torch.zeros(2)
padding = torch.tensor([0.0, 1.0])
print((scores + padding * -torch.inf).softmax(0))  # nan
```

## What to do

- Put the infinity in by selection, with `masked_fill` or `where`, and never by multiplication.
- Before multiplying by log-probabilities, replace the masked ones with 0.

```python
print(scores.masked_fill(padding.bool(), -torch.inf).softmax(0))  # 1, 0
```

## What does not work

- A lower learning rate, or more precision: `0 * inf` is NaN in every dtype.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.draft import Draft
from whynan.analysis.graph import makers
from whynan.analysis.numbers import show
from whynan.analysis.outside import has_infinity
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, guards, ranges, sizes
from whynan.fixes.advice import Facts
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates
from whynan.fixes.spelling import literal
from whynan.model.trace import Op
from whynan.ops.spec import Kind
from whynan.ops.vocabulary import ELEMENTWISE, MOVES, SELECTIONS, SOFTMAXES


def rule(birth: Birth) -> Reason | None:
    """An op that was given an infinity. Blame has healed the accidental ones, so this one is deliberate."""
    op = birth.op
    if op.name in ELEMENTWISE:
        if not any(map(math.isinf, birth.elements)):
            return None
        shown = list(map(show, birth.elements))
        sign = {"add": " + ", "sub": " - ", "mul": " * ", "div": " / "}.get(op.name)
        what = sign.join(shown[:2]) if sign else f"{op.name}({', '.join(shown)})"
        return Reason("inf-arithmetic", what, f"{what} has no value. The infinity was put there on purpose.")
    if not any((array := birth.array(i)) is not None and np.isinf(array).any() for i in range(len(op.inputs))):
        return None
    why = f"{op.name} was given an infinity that was put there on purpose, and met 0 * inf or inf - inf."
    return Reason("inf-arithmetic", f"an infinity in {op.name}", why)


def reached_unchanged(draft: Draft) -> Reason:
    """A deliberate infinity is fine until something adds it up, so that op gets the blame."""
    ops = makers(draft.path)
    passive = MOVES | ELEMENTWISE | SELECTIONS | (SOFTMAXES - {"logsumexp"})
    if not ops:
        return Reason("unknown", "an infinity from outside the step", "no op of this step computed it.")
    op = next((op for op in ops if op.name not in passive), ops[-1])
    draft.point_at(op.forward or op, op.phase)
    if op.name == "logsumexp":
        why = "every score in a row is -inf, so its logsumexp is too."
        reason = Reason("fully-masked", "a logsumexp over a row that is all -inf", why)
    else:
        why = f"an infinity was put there on purpose, as a mask does, and {op.name} counted it in."
        reason = Reason("inf-arithmetic", "a deliberate infinity", why)
    draft.relate("the infinity is set", ops[0])
    return reason


def relate_infinity(draft: Draft, op: Op) -> None:
    """Mention the nearest line behind the op that writes out an infinity."""
    behind = makers(draft.seen.tainted_ancestors(op.operands))
    if setter := next(filter(has_infinity, behind), None):
        draft.relate("the infinity is set", setter)


def advice(facts: Facts) -> Iterator[str]:
    value = literal(sizes.mask_value(facts.dtype))
    yield f"Select with `where` instead of multiplying by a mask, or use a finite number such as {value}"


def patches(site: PatchSite) -> Candidates:
    yield from ranges.finite_masks(site)
    yield from ranges.finite_operands(site)
    if Kind.DIVISION not in site.spec.kind:
        yield from guards.candidates(site)


CAUSE = Cause(rank=40, rule=rule, advice=advice, patches=at_blamed_site(patches), has_deliberate_infinity=True)
