"""A softmax or logsumexp ran over a row that is all `-inf`.

With nothing to attend to, a softmax is `0 / 0`. Left padding under a causal mask does this, as do an empty
sequence, a state with no legal action, and a mask whose sense is inverted. The row may be padding that the
loss ignores, but the next matrix product mixes its NaN into the real rows.

## Example

```python
import torch

scores = torch.zeros(2, 2)
hidden = torch.tensor([[False, True], [True, True]])
print(scores.masked_fill(hidden, -torch.inf).softmax(1).sum())  # nan
```

## What to do

- Let every row see at least one position, such as itself.
- Or mask with the dtype's lowest finite value, and zero the empty rows afterwards.

```python
weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(1)
print(weights.masked_fill(hidden, 0).sum())  # 1
```

## What does not work

- Masking with `-1e9` in float16: it does not fit.
- Multiplying the row by 0 afterwards: `0 * NaN` is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.graph import nearest
from whynan.analysis.numbers import first, show_index
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, guards, ranges, sizes
from whynan.fixes.advice import Facts
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, offer
from whynan.fixes.spelling import literal
from whynan.model.trace import Op
from whynan.ops.vocabulary import SOFTMAXES

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ATTENDS_TO_ALL = "a row with nothing to attend to now attends to everything, so keep it out of the loss"


def rule(birth: Birth) -> Reason | None:
    op, scores = birth.op, birth.array(0)
    what = "a softmax over a row that is all -inf"
    if op.name in SOFTMAXES and scores is not None and scores.ndim:
        rows = np.asarray(np.all(scores == -np.inf, axis=_axes(op, default=-1)))
        if rows.any():
            row = f"row {show_index(first(rows))}" if rows.ndim else "the only row"
            why = f"every score in {row} is -inf, so there is nothing to normalise. {_rows(rows)}"
            return Reason("fully-masked", what, why.strip())
    if op.name == "sub" and birth.at(0) == birth.at(1) == -math.inf:
        maximum = nearest(op.inputs[1], {"max", "logsumexp", "maximum", "logaddexp"}, {"where"})
        if maximum is not None:
            why = f"every score in the row of {show_index(birth.index)} is -inf, so its maximum is too: -inf - -inf."
            return Reason("fully-masked", what, why)
    if birth.divisor == 1 and (exp := nearest(op.inputs[1], {"exp"}, {"sum"})) and exp.operands:
        scores = birth.arrays.get(exp.operands[0])
        if scores is not None and scores.shape == birth.born.shape and np.all(scores[birth.born] == -np.inf):
            why = f"every score in the row of {show_index(birth.index)} is -inf, so the weights sum to 0."
            return Reason("fully-masked", what, why)
    if op.name == "log" and birth.at(0) == 0 and (total := nearest(op.inputs[0], {"sum"}, {"abs"})):
        exp = nearest(total.inputs[0], {"exp"}, {"mul", "where"})
        scores = birth.arrays.get(exp.operands[0]) if exp and exp.operands else None
        if scores is not None and (rows := np.asarray(np.all(scores == -np.inf, axis=_axes(total, None)))).any():
            why = f"every score in a row is -inf, so their exponentials sum to 0. {_rows(rows)}"
            return Reason("fully-masked", "a logsumexp over a row that is all -inf", why.strip())
    if op.name == "attention" and any(_has_masked_row(birth.array(i)) for i in range(len(op.inputs))):
        return Reason("fully-masked", what, "the attention mask leaves one query with nothing to attend to.")
    return None


def _axes(op: Op, default: int | None) -> int | tuple[int, ...] | None:
    axis = op.attrs.get("axis", default)
    return tuple(axis) or None if isinstance(axis, list | tuple) else axis


def _rows(rows: Array) -> str:
    count = int(rows.sum())
    return f"{count} of {rows.size} rows {'is' if count == 1 else 'are'} like that." if rows.size > 1 else ""


def _has_masked_row(array: Array | None) -> bool:
    return array is not None and array.ndim > 0 and array.size > 0 and bool((array == -np.inf).all(axis=-1).any())


def advice(facts: Facts) -> Iterator[str]:
    value = literal(sizes.mask_value(facts.dtype))
    yield f"Mask with {value} instead of -inf, and keep the rows with nothing to attend to out of the loss"


def patches(site: PatchSite) -> Candidates:
    yield from ranges.finite_masks(site, _ATTENDS_TO_ALL)
    yield from ranges.finite_operands(site, _ATTENDS_TO_ALL)
    full = (child for child, _, array in site.arrays() if array.dtype == bool and array.ndim and array.all(-1).any())
    unmasked = [site.guard(child, "unmask_full_rows") for child in dict.fromkeys(full)]
    yield from offer("Leave a row unmasked if all of it is", *unmasked, caveat=_ATTENDS_TO_ALL)
    yield from guards.candidates(site)


CAUSE = Cause(rank=30, rule=rule, advice=advice, patches=at_blamed_site(patches), has_deliberate_infinity=True)
