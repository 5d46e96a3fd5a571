"""NaN or Inf came in with the data or the labels.

Usual sources are missing values in a table, the first rows of a rolling window or a shift, a failed join, a
corrupt file, and a split that was not imputed as the others were. One bad sample is enough: the gradient is a
sum over the batch, so one update makes the weights NaN. With shuffling, the failing step changes with the
seed.

## Example

```python
import torch

features = torch.tensor([[1.0, 2.0], [float("nan"), 3.0]])
weight = torch.ones(2)
print((features @ weight).mean())  # nan
```

## What to do

- Find the samples, and repair or drop them where the data is made. Check with `isfinite`: `isnan` and
  `dropna` miss infinities.
- If NaN marks a missing label, select or replace before any arithmetic, and not after.

```python
sound = features.isfinite().all(dim=1)
print((features[sound] @ weight).mean())  # 3
```

## What does not work

- A lower learning rate, or gradient clipping: NaN times anything is NaN.
- Multiplying the loss by a mask: `0 * NaN` is NaN.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.graph import plain_numbers
from whynan.analysis.numbers import listed
from whynan.analysis.outside import extent_of, kind_of
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, expressions, guards
from whynan.fixes.advice import Facts, RootAdvice
from whynan.ops.naming import name_of
from whynan.ops.vocabulary import BATCH
from whynan.source.syntax import expression_at

if TYPE_CHECKING:
    from whynan.model.trace import Array


def rule(birth: Birth) -> Reason | None:
    if not any(map(math.isnan, plain_numbers(birth.op))):
        return None
    op, call = birth.op, expression_at(birth.op.location)
    if op.name in ("fill", "where") and op.phase == "forward" and isinstance(call, ast.Call):
        written, called = ast.unparse(call).lower(), ast.unparse(call.func).rpartition(".")[2]
        if "nan" not in written and not any(word in called for word in ("fill", "full", "where")):
            why = f"{called} answers with NaN for an argument outside its domain."
            return Reason("out-of-domain", f"{called} of an argument outside its domain", why)
    return Reason("bad-input", "a NaN given as a plain number", f"{birth.op.name} was handed NaN as a number.")


def arrived(name: str | None, array: Array, born: Array) -> Reason:
    subject = name if name == BATCH else f"`{name}`" if name else "an input"
    why = f"{subject} of shape {list(array.shape)} was not finite when it arrived: {extent_of(array, born)}."
    return Reason("bad-input", f"{kind_of(array, born)} in the data", why)


def advice(facts: Facts) -> Iterator[str]:
    made_at = facts.finding.made_at
    if made_at and expressions.can_fail(made := expression_at(made_at)):
        name = name_of(made)
        yield RootAdvice(f"Mend the {name} on line {made_at.line}, which is where the program makes these values")
        return
    born, samples = facts.diagnosis.born, facts.finding.samples
    array = facts.diagnosis.arrays.get(born) if born is not None and born.producer is None else None
    where = f"{listed('sample', samples)} of this batch" if samples else "the data"
    if array is not None and array.ndim == 2 and array.shape[1] > 1:
        columns = np.flatnonzero(~np.isfinite(array).all(axis=0)).tolist()
        where = f"{listed('column', columns)} in {where}" if 0 < len(columns) < array.shape[1] else where
    if record := next(iter(facts.finding.records), None):
        others = any(other.sample != record.sample for other in facts.finding.records)
        rows = "every record" if record.index is None else "these records" if others else f"record {record.index}"
        where = f"column `{record.column}` of {rows}" if record.column else rows
    yield RootAdvice(f"Clean {where}: drop or impute the values when the data is loaded, and look for more")


CAUSE = Cause(rank=20, rule=rule, advice=advice, patches=at_blamed_site(guards.candidates), came_with_data=True)
