"""Recognise the weights in calls that take no gradient."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.compat import Program
from whynan.frameworks.jax.dataflow import names
from whynan.frameworks.jax.dataflow.graph import place_of
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.record.origins import Origins
from whynan.frameworks.jax.tape import OUTSIDE, Ref, Tape


class TrainedWeights:
    """The weights that the last step gave."""

    def __init__(self) -> None:
        self.has_begun = False  # a gradient has been taken
        self.has_restarted = False  # a step has begun from other weights than those that the one before gave
        self._arrays: list[weakref.ref[Any]] = []
        self._shapes: list[tuple[int, ...]] = []

    def update(self, computation: Computation) -> None:
        """Note the results of a computation that took a gradient."""
        self.has_begun, plan = True, computation.plan
        if not plan.weights:
            return
        if plan.shapes == self._shapes and self._arrays[0]() is not computation.replaced(plan.weights[0]):
            self.has_restarted = True
        self._arrays = [weakref.ref(computation.results[index]) for index in plan.weights]
        self._shapes = plan.shapes

    def among(self, tape: Tape) -> frozenset[int]:
        """The ids of the weights that a tape read, as arguments or through a closure."""
        consts = (const for call in tape.calls if call.is_users for const in call.program.consts)
        read = [array for array in (*tape.sources, *consts) if hasattr(array, "dtype") and arrays.is_float(array.dtype)]
        same = {id(array) for weak in self._arrays if (array := weak()) is not None} & set(map(id, read))
        return frozenset(same or self._by_shape(read) or _of_keras(tape))

    def _by_shape(self, read: list[Any]) -> set[int]:
        """A whole set of the weights' shapes is a copy, a cast or an average of them."""
        if sum(map(len, self._shapes)) < 2:  # one vector is too easily mistaken
            return set()
        wanted, alike = Counter(self._shapes), set()
        for array in read:
            if wanted[array.shape]:
                wanted[array.shape] -= 1
                alike.add(id(array))
        return set() if wanted.total() else alike


def _of_keras(tape: Tape) -> set[int]:
    calls = (call for call in tape.calls if call.is_users)
    refs = (call.inputs[position] for call in calls for position in names.keras_weight_positions(call.program))
    return {id(tape.sources[ref.position]) for ref in refs if ref.call == OUTSIDE}


class Iterations:
    """With no gradient to mark the steps, a jitted function that is fed its own results is the step."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._previous: list[tuple[weakref.ref[Any], Program, int]] = []  # each result, and where it came out

    def mark(self, computation: Computation) -> bool:
        """Enter the carried results in the computation's plan as its weights. Returns whether there are any."""
        tape, plan = computation.tape, computation.plan
        if tape.users_programs and place_of(tape).framework == "keras":
            return False  # it carries its variables through every evaluation
        earlier = {id(array): made for weak, *made in self._previous if (array := weak()) is not None}
        indices = {computation.refs[index]: index for index in plan.checked}
        for number, call in enumerate(tape.calls):
            for ref in call.inputs if call.is_users else ():
                if ref.call == OUTSIDE and id(source := tape.sources[ref.position]) in earlier:
                    program, position = earlier[id(source)]
                    index = indices.get(Ref(number, position))
                    if index is None or computation.results[index].shape != source.shape:
                        continue
                    if compat.is_same_function(program, call.program):
                        plan.kinds[index], plan.replaces[index] = "weight", ref.position
                        plan.weights.append(index)
        results = zip(computation.refs, computation.results, strict=True)
        self._previous = [(weakref.ref(array), tape.calls[ref.call].program, ref.position) for ref, array in results]
        return bool(plan.weights)

    def made_nan(self, computation: Computation, index: int) -> bool:
        """State that starts as NaN and is filled in bit by bit is no fault."""
        new, origin = computation.results[index], self._origins.of(computation.replaced(index))
        if origin is None or not origin.has_nan:
            return arrays.has_nan(new)
        kept = (origin.tape.contents(source) for source in origin.tape.sources)
        blanks = (array for array in kept if array.shape == new.shape and not arrays.is_gone(array))
        return origin.is_iteration and not any(map(arrays.has_nan, blanks))
