"""A kernel made, changed or lost a non-finite value that the mathematics does not.

The same operation on the same operands gives another answer on another device, in another dtype, or without
compilation. Some fast kernels for `max`, `relu` or pooling drop a NaN, so a ruined model gives finite output.
This is the rarest cause: rule out the others first.

## What to do

- Run `whynan probe` to list the kernels on your machine that lose a NaN, each with a reproducer.
- Run with `whynan run --keep-nans`, so that those kernels pass a NaN on and it shows where it is born.
- Try the failing step on the CPU and without compilation. If the answers differ, report the reproducer to the
  framework.

## What does not work

- Changing hyperparameters: they only move the failure.
"""

from __future__ import annotations

from collections.abc import Iterator

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.numbers import scalar, show, show_index
from whynan.causes import Cause
from whynan.fixes.advice import Facts


def rule(birth: Birth) -> Reason | None:
    if birth.exact is None or not birth.is_finite_in_float64:
        return None
    why = (
        f"{birth.op.name} gave {show(birth.result)} at {show_index(birth.index)} from finite operands of ordinary "
        f"size. The same op in float64 on the CPU gives {show(scalar(birth.exact[0]))}, so the mathematics is sound."
    )
    return Reason("backend-fault", f"the kernel of {birth.op.name}", why)


def advice(facts: Facts) -> Iterator[str]:
    yield f"Run {facts.op or 'this op'} in float32 or on the CPU, and report the fault to the framework's makers"


CAUSE = Cause(rank=110, rule=rule, advice=advice, may_end_growth=True, is_in_mathematics=False, may_be_in_samples=False)
