"""A step whose results are not finite, followed until the program shows what it does with them.

A JAX step changes nothing by itself. Its results last only if the program goes on with them, and that is read off
which arrays it still holds and which it passes to later calls.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.record.computation import Computation
from whynan.model.state import State, WeightState
from whynan.model.step import Step


class OpenFailure:
    """It holds the step's results only weakly, so that it shows when the program lets go of them."""

    def __init__(self, computation: Computation, step: Step) -> None:
        self.computation, self.step = computation, step
        self.has_new_state = bool(computation.spoiled)  # or else it gave gradients, from which JAX made no update
        self.later_steps = 0  # that have run without it
        bad = [computation.results[index] for index in computation.spoiled or computation.unapplied]
        self._shapes = {array.shape for array in bad}
        # The non-finite state or gradients, and the non-finite arrays of their shapes that were computed from them.
        self._carriers = weakref.WeakValueDictionary({id(array): array for array in bad})
        self._results = list(map(weakref.ref, computation.results))
        self._earlier_weight: weakref.ref[Any] | None = None
        computation.let_go()

    def is_among(self, inputs: Iterable[Any]) -> bool:
        return any(id(array) in self._carriers for array in inputs)

    def follow(self, later: Computation) -> bool:
        """Note the arrays in which a later computation passed the value on. Returns whether it read the value."""
        if not self.is_among(later.tape.sources):
            return False
        for index in later.bad:
            array = later.results[index]
            if array.shape in self._shapes and self.is_among(later.tape.sources_of(later.refs[index])):
                self._carriers[id(array)] = array
        return True

    @property
    def is_kept(self) -> bool:
        """Whether the program holds the value, and no longer the weights that it could go back to."""
        return bool(self._carriers) and not (self.has_new_state and self._holds_earlier_weights())

    def _holds_earlier_weights(self) -> bool:
        """The tape holds them too. So it is given a copy of one, and that one lives only if the program has it."""
        computation = self.computation
        if self._earlier_weight is None:
            index = min(computation.plan.weights, key=lambda index: computation.replaced(index).size)
            old = computation.replaced(index)
            if arrays.is_gone(old):  # it was donated
                return False
            if not isinstance(old, compat.ArrayImpl):
                return True  # it cannot be told, and only what was seen may stop a run
            self._earlier_weight = weakref.ref(old)
            computation.tape.replace_source(old, compat.copy_on_device([old])[0])
            del old
        return self._earlier_weight() is not None

    def results_to_undo(self) -> list[Any]:
        """The step's results, with None for those that are gone. Empty if setting them back would leave the value."""
        results = [weak() for weak in self._results]
        return results if self._carriers and set(self._carriers) <= set(map(id, results)) else []

    def reached_weights(self) -> None:
        """A later step shows that the value got into the weights, by a way that cannot be undone."""
        self.step.state = replace(self.step.state, weights=WeightState.SPOILED)
        self._results = []


def state_after(computation: Computation) -> State:
    """The state of a program that goes on with the computation's results."""
    if computation.failed("weight"):
        return State(WeightState.SPOILED)
    others = dict.fromkeys(computation.plan.lasting[index] for index in computation.spoiled)
    return State(WeightState.INTACT, tuple(others))
