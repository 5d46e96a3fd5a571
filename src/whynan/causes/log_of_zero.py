"""The logarithm of 0 was taken, often of a probability that rounded to 0.

`log(0)` is `-inf`, and `0 * -inf` is NaN, so even a class whose label is 0 spoils a hand-written
cross-entropy. In float32, a softmax gives exactly 0 for a logit about 104 below the largest, and a sigmoid
gives exactly 1 above about 17. So the failure comes late, when the model has become confident and the loss
looks its best.

## Example

```python
import torch

logits = torch.tensor([120.0, 0.0])
target = torch.tensor([1.0, 0.0])
print(-(target * logits.softmax(0).log()).sum())  # nan
```

## What to do

- Stay in log space: `log_softmax`, `logsigmoid`, `logsumexp`, or a loss that takes logits.
- For counts or probabilities that really are 0, use `xlogy` or `log1p`, or clamp the argument.

```python
print(-(target * logits.log_softmax(0)).sum())  # 0
```

## What does not work

- A lower learning rate: the model becomes confident later, and fails then.
- An epsilon that rounds away: `1e-8` is 0 in float16, and `1 - 1e-8` is 1 in float32.
- Clamping the probability stops the NaN, but gives the most wrong samples no gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.numbers import show, show_index
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, guards, libraries
from whynan.fixes.advice import Facts, RootAdvice, away_from_zero, inside_range, underflowed
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates
from whynan.ops.spec import Kind


def rule(birth: Birth) -> Reason | None:
    """A logarithm at its pole, in the open or inside a determinant or a CTC loss."""
    name, position, argument = birth.op.name, birth.spec.operand, birth.argument
    if Kind.LOGARITHM in birth.spec.kind and argument is not None and birth.spec.is_pole(argument):
        what = "log(0)" if name in ("log", "xlogy") else f"{name}({show(argument)})"
        return Reason("log-of-zero", what, f"{birth.element(position)} is exactly {show(argument)}.", position)
    if name == "logdet" and birth.result == -math.inf:
        return Reason("log-of-zero", "the log of a zero determinant", "the matrix is singular.")
    if name == "ctc_loss" and birth.result == math.inf:
        why = (
            f"no alignment fits target {show_index(birth.index)}, so its probability is 0. That happens when it has "
            "more labels than the input has frames, counting one more for each repeated label."
        )
        return Reason("log-of-zero", "a CTC target that cannot be aligned", why)
    return None


def advice(facts: Facts) -> Iterator[str]:
    if facts.op == "ctc_loss":
        yield RootAdvice("Drop the samples whose target is too long for their input")
        yield "Or let them count as 0: `zero_infinity=True` in PyTorch, `ctc_zero_infinity=True` in Transformers"
    elif facts.op == "logdet":
        yield "Add a small multiple of the identity to the matrix before its determinant is taken"
    elif facts.spec.domain.high < math.inf:
        yield from inside_range(facts)
    else:
        if "softmax" in facts.upstream or {"div", "exp"} <= facts.upstream:
            exact = facts.code("log_softmax", "logits", axis=-1)
            yield RootAdvice(f"Take the log-probabilities straight from the logits: {exact}")
        elif "sigmoid" in facts.upstream:
            log_p = facts.code("log_sigmoid", "logits")
            yield RootAdvice(f"Work from the logits: log(p) is {log_p}, and log(1 - p) is the same of `-logits`")
        elif underflowed(facts.diagnosis) and "sum" in facts.upstream:
            total = facts.code("logsumexp", options=", -1")
            yield RootAdvice(f"The terms underflow. Keep their logarithms, and add them with {total}")
        elif "prod" in facts.upstream:
            yield RootAdvice("Sum the logarithms instead of taking the logarithm of the product")
        yield away_from_zero(facts, "the argument")


def patches(site: PatchSite) -> Candidates:
    yield from guards.candidates(
        site, "the clamped elements get no gradient, so a prediction that is that far off is no longer corrected"
    )


CAUSE = Cause(
    rank=70,
    rule=rule,
    advice=advice,
    patches=at_blamed_site(patches),
    library_advice=[
        libraries.POSITIVE_SCALE,
        libraries.POSITIVE_CONCENTRATION,
        libraries.KL_OF_PROBABILITIES,
        libraries.UNALIGNED_CTC,
    ],
)
