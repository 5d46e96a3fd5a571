"""whynan saw a non-finite value, and could not tell where it was born.

It says so rather than guess. Usually the step gave a finite result when it was run again, or the value was
born where whynan cannot see, such as in a custom kernel or another process. While a run goes on, whynan does not
run a PyTorch model again, so it cannot tell what happened inside one either. The finding's notes say what was
observed. A fault that does not come back points at a race, unwritten memory, a nondeterministic kernel or
failing hardware.

## What to do

- Run again with a fixed seed and deterministic kernels, and see whether the step stays the same.
- Turn off compilation and custom kernels one at a time.
- If it follows one machine or one device, test that hardware.
- If it does repeat, save the step with `whynan run --capsule DIR`, and report it to whynan as a bug.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from whynan.analysis.birth import Birth, Reason
from whynan.analysis.numbers import show
from whynan.analysis.outside import extent_of, kind_of
from whynan.causes import Cause

if TYPE_CHECKING:
    from whynan.model.trace import Array


def rule(birth: Birth) -> Reason:
    if "opaque" in birth.op.attrs:
        return _inside_a_kernel(birth)
    why = f"{birth.op.name} gave {show(birth.result)} from finite operands, and whynan has no rule that says why."
    if not birth.adds_up:
        why = (
            f"{birth.op.name} gave {show(birth.result)}, which the operands that whynan read back do not give. Either "
            "the kernel is faulty, or those were not the real operands, so they are not shown."
        )
    return Reason("unknown", birth.op.name, why)


def _inside_a_kernel(birth: Birth) -> Reason:
    """Say what went in and what came out. The memory that the kernel was given to fill is no input."""
    op = birth.op
    given = (birth.arrays[value] for value in op.operands if not (value.producer and value.producer.name == "empty"))
    ranges = [f"{show(array.min())} to {show(array.max())}" for array in given if array.size]
    why = f"{op.name} gave {show(birth.result)}, and whynan cannot see inside it."
    if ranges:
        why += f" Its inputs run from {', and from '.join(ranges)}."
    if birth.exact is None:
        return Reason("bad-input" if op.phase == "input" else "unknown", op.name, why)
    why += f" In float64 it gives {show(birth.exact[0])} there, so {birth.value.dtype} is too narrow for a value in it."
    return Reason("overflow", f"an overflow in {op.name}", why)


def left_out(array: Array, born: Array) -> Reason:
    """For a value out of a call that the trace leaves out, as a model's is while the run goes on."""
    why = f"the model's output was not finite: {extent_of(array, born)}. whynan did not look inside the model."
    return Reason("unknown", f"{kind_of(array, born)} from inside the model", why)


CAUSE = Cause(rank=1000, rule=rule, may_end_growth=True, is_in_mathematics=False)
