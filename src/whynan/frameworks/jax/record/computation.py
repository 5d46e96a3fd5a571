"""Calls that have run, such as one training step, and whether their results are sound."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whynan.frameworks.jax import arrays
from whynan.frameworks.jax.record.plan import Kind, Plan
from whynan.frameworks.jax.tape import Ref, Tape
from whynan.model.history import StepStats


@dataclass(eq=False)
class Computation:
    """A finished tape with its results. Making one starts their check, and only `read` waits for the device."""

    tape: Tape
    refs: Sequence[Ref]
    results: Sequence[Any]
    plan: Plan
    bad: list[int] = field(default_factory=list)  # the results that are not finite
    _numbers: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.measurement = arrays.Measurement([self.results[index] for index in self.plan.checked])

    def read(self) -> None:
        """Fetch the measurement of the results, and fill in `bad`."""
        numbers = self.measurement.numbers()
        self._numbers = dict(zip(self.plan.checked, numbers, strict=True))
        if not math.isfinite(sum(numbers)):
            suspects = [index for index, number in self._numbers.items() if not math.isfinite(number)]
            suspects += [index for index in self.plan.implied if not arrays.is_sound([self.results[index]])]
            self.bad = sorted(filter(self._is_bad, suspects))

    def _is_bad(self, index: int) -> bool:
        """A sum of squares can overflow by itself, so look at the elements."""
        array = self.results[index]
        if index not in self.plan.replaces or arrays.is_gone(old := self.before(index)):
            return not arrays.is_finite(array)
        new = arrays.to_numpy(array)
        fresh = new[~np.isfinite(new) & np.isfinite(arrays.to_numpy(old))]  # log-probabilities may be trained at -inf
        if index not in self.plan.lasting:
            return bool(fresh.size) or arrays.has_nan(new)
        return bool((fresh != -math.inf).any() if self.plan.kinds[index] == "buffer" else fresh.size)

    def failed(self, *kinds: Kind) -> list[int]:
        """The results of these kinds that are not finite."""
        return [index for index in self.bad if self.plan.kinds[index] in kinds]

    @property
    def spoiled(self) -> list[int]:
        """The bad results that would last: new weights, and the other state that training builds on.

        What a sound forward pass leaves in a buffer is the model's own business. So are the notes of a line search,
        which compares its losses and may keep the gradient of a point that it rejected.
        """
        plan = self.plan
        excused = {"buffer": plan.loss is not None and plan.loss not in self.bad, "state": plan.may_reject}
        others = [index for index in self.bad if index in plan.lasting and not excused.get(plan.kinds[index])]
        return [*self.failed("weight"), *others]

    @property
    def unapplied(self) -> list[int]:
        """The bad gradients, where no update shows their effect."""
        return [] if self.plan.weights else self.failed("gradient", "state")

    @property
    def has_symptom(self) -> bool:
        return bool(self.spoiled or self.unapplied or self.failed("loss"))

    @property
    def started_spoiled(self) -> bool:
        """Whether it failed, and its weights were not finite when it began."""
        if not self.has_symptom:
            return False
        plan, tape = self.plan, self.tape
        weights = [self.before(index) for index in plan.weights]
        weights = weights or [tape.contents(tape.sources[at]) for at, role in plan.roles.items() if role == "weight"]
        return any(map(arrays.is_spoiled, weights))

    def before(self, index: int) -> Any:
        """What the source that a result replaces held."""
        return self.tape.contents(self.replaced(index))

    def replaced(self, index: int) -> Any:
        """The source that a result is the new value of. It is deleted if it was donated."""
        return self.tape.sources[self.plan.replaces[index]]

    def has_moved(self) -> bool:
        """Whether any weight has changed."""
        pairs = ((self.results[index], self.before(index)) for index in self.plan.weights)
        return not all(np.array_equal(*map(arrays.to_numpy, pair)) for pair in pairs)

    @property
    def spans_processes(self) -> bool:
        return any(map(arrays.spans_processes, self.tape.sources))

    def let_go(self) -> None:
        """Hold the results no longer, so that it shows when the program does not."""
        self.results = ()
        self.measurement = arrays.Measurement(())

    def stats(self, step: int) -> StepStats:
        """The loss and the norms of a sound step, for the history."""
        plan, numbers, results = self.plan, self._numbers, self.results
        loss = None
        if plan.loss in numbers:
            loss = numbers[plan.loss] if results[plan.loss].size == 1 else _mean(results[plan.loss])
        weights = [arrays.norm(results[index], numbers[index]) for index in plan.weights]
        gradients = [arrays.norm(results[index], numbers[index]) for index in plan.gradients]
        return StepStats(step, loss, _total(gradients), _total(weights), layer_norms=weights)


def _total(norms: list[float]) -> float | None:
    return math.hypot(*norms) if norms else None


def _mean(losses: Any) -> float | None:
    """One loss for each device, or for each iteration of a loop."""
    if not losses.size:
        return None
    with np.errstate(all="ignore"):
        return float(arrays.to_numpy(losses).astype(np.float64).mean())
