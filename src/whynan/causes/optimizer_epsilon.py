"""The optimizer divided by 0, because its epsilon is 0 or rounds to 0 in the parameter's dtype.

Adam and RMSprop divide by `sqrt(v) + eps`. In float16, the default `eps=1e-8` is 0, and so is the square of a
small gradient. The loss and the gradients are finite, and the weights are not after the very first update.
Loading a model in float16 and training it directly is the usual way here.

## Example

```python
import torch

def update(dtype):
    weight = torch.ones(1, dtype=dtype, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    torch.optim.Adam([weight]).step()
    return weight


print(update(torch.float16))  # nan
```

## What to do

- Keep the parameters in float32, and get float16's speed from autocast with a loss scaler.
- Or use bfloat16, or an epsilon that float16 can hold, such as `1e-4`.

```python
print(update(torch.float32))  # 1
```

## What does not work

- A lower learning rate, even 0: `0 * NaN` is NaN.
- Gradient clipping: the gradients are sound.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeGuard

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.graph import ancestors, makers, nearest, plain_numbers
from whynan.analysis.numbers import limits, show, show_index
from whynan.causes import Cause
from whynan.fixes import guards, sizes
from whynan.fixes.advice import Facts, RootAdvice
from whynan.fixes.failing import FailingStep
from whynan.fixes.parts import Candidate, Candidates
from whynan.fixes.settings import constructors, passing
from whynan.fixes.spelling import epsilon_keyword, literal
from whynan.model.trace import Op, Tensor, Trace, Value
from whynan.ops.vocabulary import ELEMENTWISE, REDUCTIONS, names

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ADAPTIVE = names("adam adamw adamax nadam radam rmsprop adagrad adadelta adabelief amsgrad lamb yogi")
_LARGEST_EPSILON = 1e-6
_REACH = 8
_DAMPS = "weights whose gradients are smaller than that then learn more slowly"


def rule(birth: Birth) -> Reason | None:
    """The update has its division as an op of its own, or is one fused op with an epsilon too small to count."""
    op, dtype = birth.op, birth.value.dtype
    if op.phase != "update":
        return None
    eps = op.attrs.get("eps")
    if birth.divisor is not None:
        divisor = op.inputs[birth.divisor]
        added = nearest(divisor, {"add"}, {"sqrt", "div", "mul", "maximum"})
        if not _is_adaptive(op, divisor, added):
            return None
        if eps is None and added:
            eps = next(iter(plain_numbers(added)), None)
    elif not _is_fused(op) or birth.has_huge_operand or _is_left_out(eps, dtype):
        return None
    who = op.attrs.get("optimizer", "the update")
    why = f"{who} divides by the root of the mean squared gradient plus epsilon, and at {show_index(birth.index)} "
    if _is_left_out(eps, dtype):
        why = f"{who} divides by exactly 0 at {show_index(birth.index)}, without adding its epsilon of {show(eps)}."
    elif eps and eps < float(limits(dtype).smallest_subnormal):
        why += f"both are 0: epsilon is {show(eps)}, which {dtype} rounds to 0."
    else:
        why += "both are 0: epsilon is 0." if eps == 0 else f"that sum is exactly 0 in {dtype}."
    return Reason("optimizer-epsilon", "the optimizer's division by 0", why)


def _is_left_out(eps: float | None, dtype: str) -> TypeGuard[float]:
    """Whether the dtype can hold this epsilon, so that a divisor of 0 cannot have had it added."""
    return (eps or 0) > float(limits(dtype).smallest_normal)


def _is_fused(op: Op) -> bool:
    return (op.name == "optimizer_update" or "optimizer" in op.attrs) and op.name not in ELEMENTWISE


def _is_adaptive(division: Op, divisor: Value | float, added: Op | None) -> bool:
    """Whether each element is divided by the root of its own running square, as only an adaptive optimizer does.

    With no root in sight, it takes a library's optimizer that has an epsilon, and an addition in the divisor.
    """
    root = division if division.name == "rsqrt" else nearest(divisor, {"sqrt"}, {"add", "div", "mul"})
    if root is None:
        return "optimizer" in division.attrs and division.attrs.get("eps") is not None and added is not None
    return not nearest(root.inputs[0], REDUCTIONS, {"add"}) and not _is_schedule(root)


def _is_schedule(root: Op) -> bool:
    """The root of a step count, as in `rate / sqrt(step)`: one number, with no squared gradient in it."""
    if root.outputs[0].shape or "optimizer" in root.attrs:
        return False
    return nearest(root.inputs[0], {"square", "pow", "mul"}, {"add", "div", "maximum"}) is None


def advice(facts: Facts) -> Iterator[str]:
    keyword = epsilon_keyword(facts.finding.framework)
    epsilon, op = literal(sizes.optimizer_epsilon(facts.dtype)), facts.diagnosis.op
    if op and _is_left_out(op.attrs.get("eps"), facts.dtype):
        yield "No setting of the optimizer cures this. Its code must add the epsilon before it divides"
    elif op and op.name == "div" and "eps" not in op.attrs and facts.finding.library is None:
        yield f"Add an epsilon of {epsilon} to the divisor"
    else:
        yield f"Set the optimizer's `{keyword}` to {epsilon}"
    if facts.dtype == "float16":
        yield RootAdvice("Better still, keep the weights in float32 and use mixed precision for the forward pass")


def patches(failing: FailingStep) -> Candidates:
    site, op = failing.blamed, failing.diagnosis.op
    # A library's optimizer is only changed where its own epsilon is large enough, and has not helped.
    has_epsilon = op and _is_left_out(op.attrs.get("eps"), failing.dtype)
    if site and (has_epsilon if failing.in_library else site.name == "div"):
        yield from guards.candidates(site)
    elif op:
        yield from _keyword(failing, failing.trace, op)


def _keyword(failing: FailingStep, trace: Trace, op: Op) -> Iterator[Candidate]:
    """Patches that pass a larger epsilon where the optimizer is made."""
    sites = constructors(failing, lambda name: name.removesuffix("optimizer") in _ADAPTIVE)
    named = [site for site in sites if site.name.removesuffix("optimizer") == op.attrs.get("optimizer", "").lower()]
    sites = named or sites
    if len({site.name for site in sites}) != 1:
        return
    first = sizes.optimizer_epsilon(failing.dtype)
    for eps in (first, 10 * first):
        parts = [part for site in sites if (part := passing(site, epsilon_keyword(site.library), literal(eps)))]
        if not parts:
            return
        candidate = Candidate(f"Give the optimizer an epsilon of {literal(eps)}", parts, _DAMPS, reshapes=True)
        if op.name == "optimizer_update" and failing.backend.recasts_ops:
            parts[0].keywords = {other: {"epsilon": eps} for other in trace.ops if other.name == op.name}
            yield candidate
        elif additions := _additions_of_epsilon(trace, op):
            candidate.replace = _adding(additions, eps)
            yield candidate


def _additions_of_epsilon(trace: Trace, division: Op) -> list[Op]:
    """The addition nearest to the failed division, and the same one for every other weight."""

    def signature(op: Op) -> object:
        if op.name != "add" or op.phase != "update":
            return None
        numbers = [item for item in op.inputs[:2] if isinstance(item, float) and 0 <= item <= _LARGEST_EPSILON]
        return (op.location, op.library, numbers[0]) if numbers and len(op.operands) == 1 else None

    behind = itertools.islice(ancestors(division.operands[1:2] or division.operands), _REACH)
    nearest = next(filter(None, map(signature, makers(behind))), None)
    return [op for op in trace.ops if nearest and signature(op) == nearest]


def _adding(additions: list[Op], eps: float) -> Callable[[Value, Tensor], Array | None]:
    terms = {op.outputs[0]: op.operands[0] for op in additions}
    wanted, held = set(terms.values()), dict[Value, "Array"]()

    def visit(value: Value, tensor: Tensor) -> Array | None:
        if value in wanted:
            held[value] = tensor.numpy()
        return held[terms[value]] + eps if value in terms else None

    return visit


CAUSE = Cause(rank=60, rule=rule, advice=advice, patches=patches, may_be_in_samples=False)
