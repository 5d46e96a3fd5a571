"""The weights, gradients or loss grew over several steps until something overflowed.

Each update overshoots, and the next gradient is larger still. The operation that finally overflows is
incidental, so no single line is at fault. The step is too large for the problem: a high learning rate or the
peak of a warm-up, a loss summed over the batch, or features and targets in the thousands.

## Example

```python
import torch

def train(rate):
    weight, feature = torch.tensor(1.0), 100.0
    for _ in range(50):
        weight = weight - rate * 2 * feature * (weight * feature - 3)
    return weight


print(train(rate=0.01))  # nan
```

## What to do

- Standardize features and targets, and average the loss rather than summing it.
- Lower the learning rate, warm up for longer, or clip the gradient norm.
- Resume from before the growth began, and not from the last finite step.

```python
print(train(rate=0.00001))  # 0.03
```

## What does not work

- Epsilons, or a wider dtype: the growth goes on.
- Skipping the failing step: the weights were ruined while they were still finite.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from whynan.analysis.growth import Growth
from whynan.causes import Cause
from whynan.fixes.advice import Facts, points, rounded, scale_inputs
from whynan.fixes.spelling import literal
from whynan.model.finding import Finding

_CLIPS = "clip_grad|clip_by_global_norm|clipnorm|gradient_clip_val|max_grad_norm"


def rewrite(finding: Finding, growth: Growth) -> None:
    """Make the growth the finding's cause. The op that failed in the end keeps its place, but no sample is at fault."""
    leader = f" `{growth.leader}` grew first." if growth.leader else ""
    last_straw = f" In the end, {finding.why}" if finding.why and finding.cause == "overflow" else ""
    finding.cause, finding.why = "divergence", growth.sentence + leader + last_straw
    finding.set_title(f"growth since step {growth.onset}", finding.outcome or "ended in an overflow")
    finding.samples, finding.pictures = [], []


def advice(facts: Facts) -> Iterator[str]:
    """Scale the data, lower the rate that the growth began with, and clip to the norms from before it."""
    finding = facts.finding
    onset = finding.trend.onset if finding.trend else None
    yield from scale_inputs(facts)
    rate = next((rate for step, rate in points(finding, "learning_rate") if step >= (onset or 0)), None)
    if rate:
        yield f"Lower the learning rate from {literal(rounded(rate, 3))} to {literal(rounded(rate / 10, 3))} or less"
    else:
        yield "Lower the learning rate, or the size of a step, to a tenth or less"
    last_calm = (finding.step or 0) - 1 if onset is None else onset
    norms = [norm for step, norm in points(finding, "gradient_norm") if step <= last_calm]
    if norms and (usual := statistics.median(norms)) and not facts.code_has(_CLIPS):
        clip = facts.code("clip_gradients", norm=rounded(2 * usual, 1))
        yield f"Clip the gradients, whose norm was about {rounded(usual, 2):g} before the growth: {clip}"


CAUSE = Cause(advice=advice, is_growth=True, spoils_weights=True, may_be_in_samples=False)
