"""A change to the batch or the weights, in as many sizes as are plausible."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from whynan.causes import Cause
from whynan.model.trace import Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ODD_BATCH = 1.0  # the distance of a batch that real data can hold at any time


@dataclass(eq=False)
class Perturbation:
    """A plausible change to the batch or the weights, with which the step can be run.

    `values` and `words` are given an amount. A change that has only one size ignores it.
    """

    values: Callable[[float], dict[Value, Array]]
    words: Callable[[float], str]  # what was done, to follow "the step was run with"
    condition: str | None = None  # when that would happen; by default it is told from the suspect's operand
    amounts: tuple[float, ...] = (0.0,)  # to try, in this order
    least: float | None = None  # an amount that changes next to nothing, from which the smallest that fails is sought
    cause: Cause | None = None  # the only one that it is a witness of
    reshapes: bool = False  # so that the step has to be captured anew
    is_doubtful: bool = False  # the program's data speaks against it
    distance: Callable[[float], float] = lambda factor: factor  # how far away an amount is, for the order of hazards


def single(
    values: dict[Value, Array], words: str, condition: str, distance: float = _ODD_BATCH, **marks: Any
) -> Perturbation:
    """A change that has only one size. `marks` are further fields of the `Perturbation`."""
    return Perturbation(lambda _: values, lambda _: words, condition, distance=lambda _: distance, **marks)
