"""A result was too large for its dtype, while the weights were sound.

float16 ends at 65504, and float32 and bfloat16 near 3.4e38, so `exp` overflows above 11.1 and 88.7. In
float16, attention scores, sums of squares and the activations of a model trained in bfloat16 all get there.
The infinity turns into NaN at the next `inf - inf` or `inf / inf`.

An overflow in scaled gradients, which a loss scaler skips and recovers from, is normal. If the weights grew
first, see `divergence`.

## Example

```python
import torch

x = torch.tensor([100.0])
print((1 + x.exp()).log())  # inf
```

## What to do

- Use the stable form: `softplus`, `logsumexp`, or subtract the maximum before `exp`.
- Do that one operation in float32, scale before a product rather than after it, or use bfloat16.

```python
print(torch.nn.functional.softplus(x))  # 100
```

## What does not work

- A smaller loss scale, for an overflow in the forward pass.
- Casting the result to float32: it is infinite already. Cast the operands.
"""

from __future__ import annotations

from collections.abc import Iterator

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.numbers import limits, peak, show
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, guards, libraries, ranges, sizes
from whynan.fixes.advice import Facts, scale_inputs
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates
from whynan.fixes.spelling import form
from whynan.ops.spec import Kind
from whynan.ops.vocabulary import EXPONENTIALS


def rule(birth: Birth) -> Reason | None:
    """A result beyond the dtype's range. It comes late among the rules, as a pole also gives an infinity."""
    op, dtype = birth.op, birth.value.dtype
    room = float(limits(dtype).max)
    what, ceiling = f"an overflow in {op.name}", f"{dtype} ends at {show(room)}"
    if Kind.ARITHMETIC in birth.spec.kind and (argument := birth.at(0)) is not None:
        if op.name in EXPONENTIALS and birth.spec.overflow:
            limit = birth.spec.overflow(room)
            why = f"{birth.element(0)} is {show(argument)}, and in {dtype} {op.name} overflows past about {limit:.1f}."
            return Reason("overflow", f"{op.name}({show(argument)})", why, 0, may_be_rounding=False)
        if op.name == "cast":
            why = f"{birth.element(0)} is {show(argument)}, and {ceiling}."
            return Reason("overflow", f"a cast to {dtype}", why, 0, may_be_rounding=False)
        values = birth.elements
        why = f"{op.name} of {' and '.join(map(show, values))} is too large: {ceiling}."
        return Reason("overflow", what, why, values.index(max(values, key=abs)), may_be_rounding=False)
    if birth.has_huge_operand or op.name == "prod":
        reach = f"the operands of {op.name} reach {' and '.join(map(show, birth.peaks[:3]))}"
        return Reason("overflow", what, f"{reach}, and {ceiling}.")
    if birth.exact is not None and (peak(birth.exact) > room or (birth.has_no_row and birth.is_finite_in_float64)):
        why = f"in float64 {op.name} gives up to {show(peak(birth.exact))} there, and {ceiling}."
        return Reason("overflow", what, why)
    return None


def advice(facts: Facts) -> Iterator[str]:
    if facts.op in EXPONENTIALS:
        softplus, logsumexp = facts.code("softplus"), facts.code("logsumexp", options=", -1")
        yield f"Use a form that never makes the large number: {softplus} for log(1 + exp(x)), {logsumexp} for a sum"
        yield f"Otherwise bound the argument: {facts.code('at_most', high=sizes.exp_ceilings(facts.dtype)[-1])}"
    if facts.dtype == "float16":
        cast = form(facts.finding.framework or "", "how_to_widen") or facts.code("float32")
        yield f"Compute this part in float32 ({cast}), or use bfloat16, which has the range of float32"
    scaling = list(scale_inputs(facts))
    yield from scaling
    if not (scaling or facts.op in EXPONENTIALS or facts.dtype == "float16"):
        yield "Scale the operands down before this op, or work with their logarithms"


def patches(site: PatchSite) -> Candidates:
    yield from ranges.mask_in_range(site)
    yield from ranges.in_float32(site)
    if site.name != "pow":  # a floor does nothing for a power that is too large
        yield from guards.candidates(site, "the clamped elements get no gradient, and the objective changes for them")


CAUSE = Cause(
    rank=100,
    rule=rule,
    advice=advice,
    patches=at_blamed_site(patches),
    may_end_growth=True,
    library_advice=[libraries.HALF_VAE, libraries.HALF_TRANSFORMER],
)
