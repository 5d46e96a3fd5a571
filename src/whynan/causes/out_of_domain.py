"""A function got a finite argument outside its domain, as in `sqrt(-1)` or `acos(1.0001)`.

Either rounding pushed a value just over the edge, as with a cosine of 1.0000001 or a variance computed as
`E[x^2] - E[x]^2`, or nothing keeps it inside, as with a linear layer that predicts a variance. A negative
base with a fractional power, such as gamma correction after added noise, is the same fault.

## Example

```python
import torch

variance = torch.tensor([0.5, -0.2])  # straight from a linear layer
print(variance.sqrt().sum())  # nan
```

## What to do

- If the value is far outside, constrain it by construction, with `softplus` or `exp`.
- If it is only rounding, clamp to just inside the edge. On the edge itself the gradient is infinite: see
  `singular-gradient`.

```python
print(torch.nn.functional.softplus(variance).sqrt().sum())  # 1.76
```

## What does not work

- Adding an epsilon, when the value can be more negative than that.
- `where` on the result: see `masked-branch`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.numbers import first, limits, scalar, show
from whynan.causes import Cause
from whynan.fixes import at_blamed_site, guards, learned, libraries, sizes, stable
from whynan.fixes.advice import Facts, RootAdvice, inside_range
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, as_stopgap
from whynan.ops.spec import NON_NEGATIVE, Kind, OpSpec
from whynan.ops.table import OPS, spec_of
from whynan.ops.vocabulary import LAYERS

_NOT_NEAR_ZERO = 1e-3
_SMALL = 20
_DISTRIBUTION = re.compile("(log)?(pdf|pmf|cdf|sf)")


def rule(birth: Birth) -> Reason | None:
    """An elementwise op's domain is in its row of the op table. A few other ops have a rule of their own."""
    name, spec, argument = birth.op.name, birth.spec, birth.argument
    if argument is not None and _is_outside(spec, argument):
        if name == "pow":
            why = f"{birth.element(0)} is {show(argument)}, and a negative number has no fractional power."
            return Reason("out-of-domain", f"({show(argument)}) ** {show(birth.at(1) or 0)}", why, 0)
        why = f"{birth.element(spec.operand)} is {show(argument)}, and {name} needs a value {spec.needs}."
        return Reason("out-of-domain", f"{name}({show(argument)})", why, spec.operand)
    if "extent" in birth.op.attrs:
        return _index_out_of_range(birth)
    if name == "batch_norm":
        return _negative_variance(birth)
    if _DISTRIBUTION.fullmatch(name) and math.isnan(birth.result):
        return _parameter_not_positive(birth)
    if name in ("logdet", "cholesky") and math.isnan(birth.result):
        return Reason("out-of-domain", f"{name} of a matrix outside its domain", _spectrum(birth))
    return _no_value_there(birth) if birth.has_no_row else None


def _no_value_there(birth: Birth) -> Reason | None:
    """A function that whynan has no row for. No rounding and no overflow explains a failure on small arguments."""
    name, argument = birth.op.name, birth.array(0)
    if argument is None or argument.shape != birth.born.shape or abs(given := scalar(argument[birth.index])) >= _SMALL:
        return None
    if birth.exact is None or np.isfinite(birth.exact).any():
        return None
    why = f"its argument there is {show(given)}, and {name} has no finite result in float64 either."
    return Reason("out-of-domain", f"{name} outside its domain", why)


def _index_out_of_range(birth: Birth) -> Reason | None:
    """Compiled code and a GPU cannot raise, so they answer with NaN. Unlike an index, a label cannot be negative."""
    indices, is_label = birth.array(1), birth.op.name != "index"
    if indices is None:
        return None
    indices, extents = np.broadcast_arrays(indices, birth.op.attrs["extent"])
    beyond = (indices >= extents) | (indices < (0 if is_label else -extents))
    if not beyond.any():
        return None
    at = first(beyond)
    if is_label:
        why = f"one label is {indices[at]}, and there are {extents[at]} classes, which count from 0."
        return Reason("out-of-domain", "a class label out of range", why)
    why = f"index {indices[at]} is outside an axis of length {extents[at]}, and such a read is filled with NaN."
    return Reason("out-of-domain", "an index that is out of range", why)


def _negative_variance(birth: Birth) -> Reason | None:
    variance, source = birth.array(-1), birth.op.operands[-1].source
    if variance is not None and source and source.role == "buffer" and (variance < 0).any():
        why = f"the running variance `{source.name}` holds {show(float(variance.min()))}, which has no square root."
        return Reason("out-of-domain", "a negative variance", why)
    return None


def _parameter_not_positive(birth: Birth) -> Reason | None:
    """The densities of SciPy and JAX answer with NaN for a scale or a shape that is not above 0."""
    name = birth.op.name
    for position in reversed(range(1, len(birth.op.inputs))):
        array = birth.array(position)
        if array is not None and array.size == 1 and (wrong := scalar(array.flat[0])) <= 0:
            why = f"{name} was given {show(wrong)}, and answers with NaN unless its scale and shapes are above 0."
            return Reason("out-of-domain", f"{name} with a parameter of {show(wrong)}", why)
    return None


def _is_outside(spec: OpSpec, argument: float) -> bool:
    is_pole = spec.is_pole(argument) and Kind.DIVISION not in spec.kind
    return is_pole or argument < spec.domain.low or argument > spec.domain.high


def _spectrum(birth: Birth) -> str:
    matrices = birth.array(0)
    is_real = matrices is not None and matrices.dtype.kind == "f" and matrices.size < 2**22
    if matrices is None or not is_real or not np.isfinite(matrices).all() or birth.op.name != "cholesky":
        return "it is not positive definite."
    eigenvalues = np.linalg.eigvalsh(matrices.astype(np.float64)).reshape(-1, matrices.shape[-1])
    low, *_, high = np.repeat(eigenvalues[eigenvalues[:, 0].argmin()], 2)
    why = f"it must be positive definite, and its eigenvalues run from {show(low)} to {show(high)}."
    is_rounding = abs(low) < matrices.shape[-1] * limits(matrices.dtype.name).eps * high
    return why + f" In {matrices.dtype.name} that is singular but for rounding." * bool(is_rounding)


def advice(facts: Facts) -> Iterator[str]:
    if facts.op in ("index", "cross_entropy"):
        yield RootAdvice("Mend the indices or labels where the data is made, or leave those elements out")
    elif facts.spec.domain.high < math.inf:
        yield from inside_range(facts)
    elif Kind.NEEDS_FULL_RANK in facts.spec.kind:
        yield "Keep the matrix positive definite: build it as a product with its transpose, plus a small diagonal"
    elif facts.op in OPS:
        low = sizes.inside(facts.spec, facts.dtype).low
        if (facts.diagnosis.in_float64 or 0) > _NOT_NEAR_ZERO and "sub" in facts.upstream:
            yield RootAdvice(
                "Two large numbers cancel. Subtract before squaring or summing, or do this part in float64"
            )
        elif facts.upstream & LAYERS:
            yield f"A layer's output can have any sign. Make it positive: {facts.code('softplus')}"
        yield f"If rounding or noise put it there, bound the argument: {facts.code('at_least', low=low)}"


def patches(site: PatchSite) -> Candidates:
    op, stopgap = site.failing.diagnosis.op, None
    yield from stable.two_pass_variance(site)
    if op and site.failing.finding.operands and learned.is_unbounded(op.inputs[spec_of(op.name).operand]):
        yield from learned.made_positive(site, op)
        stopgap = "nothing keeps a learned value in range, and once it is clamped no gradient brings it back"
    elif site.spec.domain == NON_NEGATIVE and (exact := site.failing.diagnosis.in_float64 or 0) > _NOT_NEAR_ZERO:
        stopgap = f"rounding has destroyed a value that should be {show(exact)}, and a floor does not bring it back"
    cost = "the values out of range are hidden rather than prevented, and get no gradient"
    yield from as_stopgap(stopgap, guards.candidates(site, None if stopgap else cost))


CAUSE = Cause(
    rank=80,
    rule=rule,
    advice=advice,
    patches=at_blamed_site(patches),
    library_advice=[
        libraries.POSITIVE_SCALE,
        libraries.POSITIVE_CONCENTRATION,
        libraries.KL_OF_LOGARITHMS,
    ],
)
