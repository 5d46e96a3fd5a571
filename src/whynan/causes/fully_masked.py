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
from whynan.model.trace import Op, Value
from whynan.ops.vocabulary import SOFTMAXES

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ATTENDS_TO_ALL = "a row with nothing to attend to now attends to everything, so keep it out of the loss"


def rule(birth: Birth) -> Reason | None:
    """A softmax or attention fails on such a row itself. Written out by hand, it fails at one of three ops."""
    op, scores = birth.op, birth.array(0)
    if op.name in SOFTMAXES and scores is not None and scores.ndim:
        rows = _masked_rows(scores, op, default=-1)
        if rows.any():
            row = f"row {show_index(first(rows))}" if rows.ndim else "the only row"
            return _softmax(f"every score in {row} is -inf, so there is nothing to normalise.{_rows(rows)}")
    if op.name == "attention" and any(_has_masked_row(birth.array(i)) for i in range(len(op.inputs))):
        return _softmax("the attention mask leaves one query with nothing to attend to.")
    every_score = f"every score in the row of {show_index(birth.index)} is -inf"
    is_shift = op.name == "sub" and birth.at(0) == birth.at(1) == -math.inf
    if is_shift and nearest(op.inputs[1], {"max", "logsumexp", "maximum", "logaddexp"}, {"where"}):
        return _softmax(f"{every_score}, so its maximum is too: -inf - -inf.")
    if birth.divisor == 1:
        scores = _exponents(birth, op.inputs[1], {"sum"})
        if scores is not None and scores.shape == birth.born.shape and np.all(scores[birth.born] == -np.inf):
            return _softmax(f"{every_score}, so the weights sum to 0.")
    return _log_of_sum(birth) if op.name == "log" and birth.at(0) == 0 else None


def _softmax(why: str) -> Reason:
    return Reason("fully-masked", "a softmax over a row that is all -inf", why)


def _log_of_sum(birth: Birth) -> Reason | None:
    """A logsumexp that is written out as log(sum(exp(scores)))."""
    if total := nearest(birth.op.inputs[0], {"sum"}, {"abs"}):
        scores = _exponents(birth, total.inputs[0], {"mul", "where"})
        if scores is not None and (rows := _masked_rows(scores, total, default=None)).any():
            why = f"every score in a row is -inf, so their exponentials sum to 0.{_rows(rows)}"
            return Reason("fully-masked", "a logsumexp over a row that is all -inf", why)
    return None


def _exponents(birth: Birth, value: Value | float, through: set[str]) -> Array | None:
    """The argument of the exponential that `value` was made from, if there is one and it was kept."""
    exp = nearest(value, {"exp"}, through)
    return birth.arrays.get(exp.operands[0]) if exp and exp.operands else None


def _masked_rows(scores: Array, op: Op, default: int | None) -> Array:
    """Which rows are all -inf, along the op's axis or else the default one. None stands for every axis."""
    axis = op.attrs.get("axis", default)
    if isinstance(axis, list | tuple):
        axis = tuple(axis) or None
    return np.asarray(np.all(scores == -np.inf, axis=axis))


def _rows(rows: Array) -> str:
    count = int(rows.sum())
    return f" {count} of {rows.size} rows {'is' if count == 1 else 'are'} like that." if rows.size > 1 else ""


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
