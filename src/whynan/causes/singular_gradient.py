"""A value is finite and its derivative is not, as with `sqrt(0)` or `acos(1)`.

The loss of the failing step looks healthy, and the next one is NaN. It happens with the distance from a point
to itself, the std of equal values, `x ** 0.5` at 0, and `eigh` or `svd` with repeated values. Frameworks
differ: the gradient of the built-in norm at 0 is 0 in PyTorch, and NaN in JAX and TensorFlow.

## Example

```python
import torch

x = torch.zeros(2, requires_grad=True)
print(*torch.autograd.grad(x.square().sum().sqrt(), x))  # nan
```

## What to do

- Keep the argument off the singular point, with an epsilon inside the function.
- Or avoid the function: compare squared distances, or leave out the diagonal before the root.

```python
print(*torch.autograd.grad((x.square().sum() + 1e-12).sqrt(), x))  # 0
```

## What does not work

- An epsilon outside the function, as in `sqrt(x) + eps`.
- Clipping by norm: the norm is NaN, and so every gradient becomes NaN.
- Checking the loss before the update: it is finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.numbers import first, show
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, guards, libraries
from whynan.fixes.advice import Facts, inside_range
from whynan.model.trace import Op
from whynan.ops.spec import Kind
from whynan.ops.table import spec_of


def in_gradient(forward: Op, point: Birth | None, gradient: Birth) -> Reason:
    name = forward.name
    if point is None or (argument := point.at(0)) is None:
        general = (
            f"{name} is finite here, and its derivative is {show(gradient.result)} at {list(first(gradient.born))}."
        )
        return Reason("singular-gradient", f"the gradient of {name}", spec_of(name).degenerate or general)
    call = f"{name}({', '.join(map(show, point.elements[:2]))})"
    why = f"{point.element(0)} is {show(argument)}. {call} is {show(point.result)}, and has no finite derivative there."
    return Reason("singular-gradient", f"the gradient of {call}", why, 0)


def advice(facts: Facts) -> Iterator[str]:
    if facts.spec.domain.high < math.inf:
        yield from inside_range(facts)
    elif Kind.NEEDS_DISTINCT_VALUES in facts.spec.kind:
        yield "Add a small diagonal of distinct values to the matrix, or keep the vectors out of the gradient"
    elif facts.op == "atan2":
        yield f"The origin has no angle. Move the point off it: {facts.code('plus', eps=math.sqrt(facts.floor))}"
    elif Kind.LENGTH in facts.spec.kind:
        yield f"Put an epsilon under the root: {facts.code('safe_norm', eps=facts.floor)}"
    else:
        yield f"Add an epsilon to the argument of {facts.op}, not to its result: {facts.code('plus', eps=facts.floor)}"


CAUSE = Cause(advice=advice, patches=at_blamed_site(guards.candidates), library_advice=[libraries.KL_OF_PROBABILITIES])
