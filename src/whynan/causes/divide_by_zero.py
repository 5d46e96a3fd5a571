"""A divisor was 0, or so small that it rounded to 0.

`x / 0` is infinite and `0 / 0` is NaN. The divisor is usually a statistic: the std of a constant column, the
range of a silent clip, the norm of a zero vector, or the sum of an empty mask.

## Example

```python
import torch

table = torch.tensor([[1.0, 7.0], [3.0, 7.0]])
spread = table.std(dim=0)
print(((table - table.mean(dim=0)) / spread).sum())  # nan
```

## What to do

- Decide what the answer should be when the divisor is 0, and make the divisor safe before dividing.
- Use the library's guarded form, such as `torch.nn.functional.normalize` or `tf.math.divide_no_nan`.

```python
print(((table - table.mean(dim=0)) / spread.where(spread > 0, 1.0)).sum())  # 0
```

## What does not work

- `where` or `nan_to_num` on the quotient: the gradient is still NaN.
- An epsilon of `1e-8` in float16, where it is 0.
"""

from __future__ import annotations

from collections.abc import Iterator

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.numbers import show
from whynan.causes import Cause, empty_reduction
from whynan.fixes import at_blamed_site, guards, libraries
from whynan.fixes.advice import Facts, RootAdvice, away_from_zero, underflowed
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, as_stopgap, at_a_cost
from whynan.fixes.spelling import literal
from whynan.ops.vocabulary import NORMALIZATIONS


def rule(birth: Birth) -> Reason | None:
    """A divisor of exactly 0, in the open or inside a normalization or an inverse."""
    op, position = birth.op, birth.divisor
    if position is not None:
        numerator = birth.at(0) if position == 1 else 1.0
        what = f"{show(numerator or 0.0)} / 0"
        return Reason("divide-by-zero", what, f"{birth.element(position)} is exactly 0.", position)
    if op.name in NORMALIZATIONS and not op.attrs.get("eps") and not birth.has_huge_operand:
        why = f"{op.name} divides by a spread or length that is 0, and has no epsilon to add to it."
        return Reason("divide-by-zero", f"a division by 0 in {op.name}", why)
    if op.name == "inverse":
        return Reason("divide-by-zero", "the inverse of a singular matrix", "the matrix has no inverse.")
    return None


def advice(facts: Facts) -> Iterator[str]:
    if facts.op == "inverse":
        yield "Add a small multiple of the identity to the matrix, or use a least-squares solver"
    elif facts.op.endswith("_norm"):
        yield f"Give the layer an epsilon that {facts.dtype} can hold, such as {literal(max(facts.floor, 1e-5))}"
    elif underflowed(facts.diagnosis):
        yield RootAdvice(
            f"The terms underflow. Keep their logarithms, and normalise with {facts.code('logsumexp', options=', -1')}"
        )
    else:
        yield away_from_zero(facts, "the divisor", "divisor")


def patches(site: PatchSite) -> Candidates:
    if site.name == "mean":
        yield from empty_reduction.patches(site)
        return
    stopgap = empty_reduction.NEVER_COUNTS if site.failing.was_never_sound else None
    if underflowed(site.failing.diagnosis):
        stopgap = "a row whose terms are all 0 then drops out, and its shares no longer add up to 1"
    cost = empty_reduction.DROPPED if site.failing.is_all_lost and site.failing.finding.what == "0 / 0" else None
    yield from as_stopgap(stopgap, at_a_cost(cost, guards.candidates(site)))


CAUSE = Cause(
    rank=90,
    rule=rule,
    advice=advice,
    patches=at_blamed_site(patches),
    may_be_empty_mean=True,
    library_advice=[libraries.POSITIVE_SCALE],
)
