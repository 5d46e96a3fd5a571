"""A change to the batch or the weights, in as many sizes as are plausible."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from whynan.causes import Cause
from whynan.hazards.baseline import Baseline
from whynan.model.trace import Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_ODD_BATCH = 1.0  # the distance of a batch that real data can hold at any time
TRAINED = 2.0  # that of a state that training aims at: further than an odd batch, which takes only chance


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


def scaled(baseline: Baseline, values: list[Value], name: str, most: float, part: Array | float = 1) -> Perturbation:
    """The change that multiplies the values by up to `most`. Where `part` is 0, they stay as they are."""
    return Perturbation(
        lambda factor: {value: baseline.array(value) * factor**part for value in values},
        lambda factor: f"{name} multiplied by {factor:.3g}",
        amounts=(most,),
        least=1.0,
    )


def shifted(
    baseline: Baseline, value: Value, name: str, amounts: tuple[float, ...], size: float, part: Array | float = 1
) -> Iterator[Perturbation]:
    """The changes that move a value down, and then up. `size` is what the amounts are measured against."""

    def shift(sign: int, verb: str) -> Perturbation:
        return Perturbation(
            lambda amount: {value: baseline.array(value) + sign * amount * part},
            lambda amount: f"{name} {verb} by {amount:.3g}",
            amounts=amounts,
            least=min(size, *amounts) / 100,
            distance=lambda amount: 1 + amount / size,
        )

    yield shift(-1, "lowered")
    yield shift(1, "raised")
