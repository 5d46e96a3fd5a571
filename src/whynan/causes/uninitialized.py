"""Memory that was never written was read.

`torch.empty`, `torch.Tensor(n)`, `to_empty` and `np.empty` give whatever the memory last held. That is often
zeros, sometimes huge, and sometimes NaN, so the fault comes and goes between runs and machines whatever the
seed. PyTorch's deterministic mode fills such memory with NaN, which makes the fault show every time.

## Example

```python
import torch

torch.use_deterministic_algorithms(True)
bias = torch.nn.Parameter(torch.empty(4))
torch.use_deterministic_algorithms(False)
print(bias.sum())  # nan
```

## What to do

- Initialize every parameter that you create, and check that `reset_parameters` is called and covers it.
- After loading with `strict=False`, read the list of missing keys.

```python
torch.nn.init.zeros_(bias)
print(bias.sum())  # 0
```

## What does not work

- Fixing the seed, or starting again until it works: finite garbage is still garbage.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.draft import Draft
from whynan.analysis.numbers import peak, show
from whynan.causes import Cause
from whynan.fixes.advice import Facts
from whynan.fixes.failing import FailingStep
from whynan.fixes.parts import Candidate, Candidates, Elsewhere
from whynan.fixes.script import Edit
from whynan.model.trace import Tensor, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ZEROS = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}


def rule(birth: Birth) -> Reason | None:
    if birth.op.name != "empty":
        return None
    why = f"this memory was allocated and never written, and happens to hold {show(birth.result)}."
    return Reason("uninitialized", "memory that was never written", why)


def overflowed_later(draft: Draft, birth: Birth, overflow: Reason) -> Reason | None:
    """Unwritten memory can hold numbers that are finite but absurd."""
    for value, array in birth.arrays.items():
        if value.producer and value.producer.name == "empty" and peak(array) > 1e10:
            draft.point_at(value.producer)
            draft.relate("it overflows", birth.op)
            draft.finding.label = f"it holds values up to {show(peak(array))}"
            why = f"this memory was allocated and never written. Later, {overflow.why}"
            return Reason("uninitialized", "memory that was never written", why)
    return None


def advice(facts: Facts) -> Iterator[str]:
    yield "Fill the tensor before it is read: make it with `zeros`, or give it an initializer"


def patches(failing: FailingStep) -> Candidates:
    """Allocate with zeros instead."""
    allocation = failing.diagnosis.born.producer if failing.diagnosis.born else None
    assert allocation is not None
    site = failing.site(allocation.location)
    function = site.node.func if site and isinstance(site.node, ast.Call) else None
    if site is None or not isinstance(function, ast.Attribute):
        return
    by_size = function.attr in ("Tensor", "FloatTensor") and site.library == site.dialect
    if zeros := "zeros" if by_size else _ZEROS.get(function.attr):

        def visit(value: Value, tensor: Tensor) -> Array | None:
            op = value.producer
            return np.zeros(value.shape) if op and op.name == "empty" and op.location == allocation.location else None

        end = site.script.span(function)[1]
        part = Elsewhere(site.script, [Edit(end - len(function.attr), end, zeros)])
        is_matrix = len(allocation.outputs[0].shape) > 1
        caveat = "if this is a layer's weight matrix, it needs a random initializer instead" if is_matrix else None
        yield Candidate("Start from zeros", [part], caveat, replace=visit)


CAUSE = Cause(rank=10, rule=rule, advice=advice, patches=patches, spoils_weights=True, may_be_in_samples=False)
