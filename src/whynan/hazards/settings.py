"""Settings that cannot work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from whynan.hazards.ranges import rounded
from whynan.records import objects


def lost_epsilon(owner: str, epsilon: object, dtypes: Iterable[str]) -> str | None:
    if not isinstance(epsilon, int | float):
        return None
    dtype = next((dtype for dtype in sorted(dtypes) if not rounded(float(epsilon), dtype)), None)
    how = f"of {epsilon:g}, which is 0 in {dtype}" if epsilon else "of 0"
    return dtype and f"{owner} has an epsilon {how}, so a weight whose gradients have been 0 gets 0 / 0"


def of_optimizers(dtypes: set[str]) -> Iterator[str]:
    """`dtypes` are those of the weights."""
    for _, thing in objects.reachable(objects.variables()):
        if any(kind.__name__ in ("Optimizer", "BaseOptimizer") for kind in type(thing).__mro__):
            own = objects.attributes(thing)
            epsilons = [own.get("epsilon"), *(group.get("eps") for group in own.get("param_groups", ()))]
            yield from filter(None, (lost_epsilon(type(thing).__name__, epsilon, dtypes) for epsilon in epsilons))
