"""A mean was taken of nothing, or a variance of one value.

A mask that selects nothing does this: an image without objects, a sequence whose labels are all ignored, a
cluster without points. So does a last batch of one sample. It is rare in any one batch, so it strikes at what
looks like a random step.

## Example

```python
import torch

errors = torch.tensor([0.3, 0.1])
has_object = torch.tensor([False, False])
print(errors[has_object].mean())  # nan
```

## What to do

- Divide the sum by a count that is at least 1, or leave the term out for that batch.
- For a variance, drop the last short batch, or use `correction=0`.

```python
print(errors[has_object].sum() / has_object.sum().clamp_min(1))  # 0
```

## What does not work

- A larger batch: it makes the case rarer, not impossible.
- Adding an epsilon to the result: NaN plus epsilon is NaN.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.graph import nearest
from whynan.analysis.numbers import show
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, expressions, guards, libraries
from whynan.fixes.advice import Facts, RootAdvice
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, as_stopgap, at_a_cost, offer
from whynan.model.trace import Op
from whynan.ops.vocabulary import REDUCTIONS

_ONE_VALUE = "the variance of one value"
NEVER_COUNTS = "this has never been finite, so the term may be missing from every step, and then nothing trains it"
DROPPED = "it is then 0 for all such data, and nothing says so. If there is much of that data, find out why"


def rule(birth: Birth) -> Reason | None:
    """A mean over no elements or labels, or a variance of one value, also if it is written out as a division."""
    op = reduction = birth.op
    if birth.divisor == 1 and not birth.at(0) and (total := nearest(op.inputs[0], REDUCTIONS)):
        reduction = total
        if _sums_one_squared_deviation(total):
            why = "the variance is taken over 1 value, and divides by that count minus 1."
            return Reason("empty-reduction", _ONE_VALUE, why)
    if empty := next((value for value in reduction.operands if 0 in value.shape), None):
        why = f"the tensor has shape {list(empty.shape)}, so the average is 0 / 0: nothing was selected."
        return Reason("empty-reduction", "the mean of nothing", why)
    if op.name in ("var", "std") and op.operands:
        count = math.prod(op.operands[0].shape) // max(birth.born.size, 1)
        if count <= (correction := op.attrs.get("correction", 1)):
            why = f"{op.name} is taken over {count} value, and divides by that count minus {show(correction)}."
            return Reason("empty-reduction", _ONE_VALUE, why)
    if op.name == "nll_loss" and math.isnan(birth.result) and (labels := birth.array(1)) is not None:
        which = f"all {labels.size} labels"
        if labels.size and labels.min() == labels.max():
            which += f" are {show(float(labels.min()))}, and so"
        why = f"{which} are ignored or have weight 0. The loss is then 0 / 0."
        return Reason("empty-reduction", "a mean over no labels", why)
    return None


def _sums_one_squared_deviation(total: Op) -> bool:
    if not total.operands or math.prod(total.operands[0].shape) != math.prod(total.outputs[0].shape):
        return False
    squares = nearest(total.operands[0], {"square", "pow", "mul"}, {"abs"})
    return squares is not None and nearest(squares.inputs[0], {"sub"}) is not None


def advice(facts: Facts) -> Iterator[str]:
    if facts.finding.what == _ONE_VALUE:
        yield RootAdvice("Make sure of two values or more, for example by dropping a last batch of one")
    elif facts.op == "nll_loss":
        yield "Sum the loss, and divide by the number of labels that count, or by 1 if there are none"
        yield RootAdvice("Find out why no label is left: truncation often cuts them all off")
    elif not facts.finding.step:
        yield RootAdvice(
            "Find out why nothing is selected, as this is the very first step: check the mask or the indices"
        )
    else:
        mean = facts.code("safe_mean")
        yield f"Let an empty selection count as 0: {mean}. If the mean replaces an old value, keep that value instead"


def patches(site: PatchSite) -> Candidates:
    return as_stopgap(NEVER_COUNTS if site.failing.was_never_sound else None, at_a_cost(DROPPED, _as_zero(site)))


def _as_zero(site: PatchSite) -> Candidates:
    if site.name == "mean":
        yield from guards.mean_of_nothing(site)
    if site.name in ("std", "var"):
        yield from offer("Let the spread of one value be 0", site.reduction(site.operands[0], f"{site.name}_of_one"))
    if isinstance(site.node, ast.expr) and site.name != "div" and site.gives_the_result:
        yield from _unless_nothing_counts(site, site.node)
        stopgap = "any other NaN in this result would be hidden too"
        yield from offer("Replace the NaN with 0", site.rewrite([site.node], "zero_nans"), stopgap=stopgap)
    yield from guards.candidates(site)


def _unless_nothing_counts(site: PatchSite, call: ast.expr) -> Candidates:
    for child, _, array in site.arrays():
        if not expressions.can_repeat(child):
            continue
        if array.size == 0 and array.dtype.kind == "f":
            yield from offer("Let the loss of nothing be 0", site.rewrite([call, child], "zero_if_empty"))
            return
        if array.size and array.dtype.kind in "iu" and array.min() == array.max():
            part = site.rewrite([call, child], "zero_if_ignored", ignored=int(array.min()))
            yield from offer("Let the loss be 0 where no label counts", part, caveat="such a batch teaches nothing")
            return


CAUSE = Cause(
    rank=50,
    rule=rule,
    advice=advice,
    patches=at_blamed_site(patches),
    may_be_empty_mean=True,
    library_advice=[libraries.TRUNCATED_LABELS],
)
