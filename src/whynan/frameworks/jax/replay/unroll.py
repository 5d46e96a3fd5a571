"""Flatten a tape with its values at hand, so that loops are unrolled and only the branches that ran are kept."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.dataflow import primitives
from whynan.frameworks.jax.dataflow.graph import Entry, Outline, Slot, loop_body, split_scan, take_row
from whynan.frameworks.jax.dataflow.places import CallPath
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.record.plan import Plan, plan_training_loop
from whynan.frameworks.jax.tape import Tape, result_refs
from whynan.model.trace import ReplayError, Value

MAX_OPS = 200_000


class UnrolledStep(NamedTuple):
    """One update in an unrolled graph, with its inputs and results in the order of its computation's."""

    computation: Computation
    inputs: list[Slot]
    results: list[Value | None]
    notes: Sequence[str] = ()


@dataclass
class UpdateEntered(Exception):
    """Ends the unrolling at the update of a compiled loop that failed or was asked for. Nothing after it matters."""

    step: UnrolledStep


class Unrolling(Outline):
    """An outline that computes each op as it adds it.

    `count_update` is told of each sound iteration of a training loop. Without it, such a loop stays one op.
    `may_call_program` allows pure callbacks to be called again. Those with effects never are.
    """

    def __init__(
        self, tape: Tape, may_call_program: bool, count_update: Callable[[Computation], None] | None = None
    ) -> None:
        super().__init__(tape)
        self.arrays: dict[Any, Any] = {}  # by the value of each source, on one device
        self.non_finite: set[Any] = set()  # the values that hold a NaN or an infinity
        self.own_rows: dict[Any, int] = {}  # of each source that this process holds only a part of, which is repeated
        self._may_call_program = may_call_program
        self._count_update = count_update
        self.wanted_update: int | None = None  # this iteration of a training loop is entered, even if it is sound

    def source(self, contents: Any, aval: Any, name: str | None) -> Slot:
        kept = self.tape.contents(contents)
        if arrays.is_gone(kept):
            raise ReplayError(f"{f'`{name}`' if name else 'one of its inputs'} was donated or deleted.")
        slot, array = super().source(contents, aval, name), arrays.on_one_device(kept, aval)
        if array.shape != aval.shape:  # zeros in place of the other processes' parts would make faults of their own
            self.own_rows[slot.value] = len(array)
            array = array[np.ix_(*map(np.mod, map(np.arange, aval.shape), array.shape))]
        self._fill(slot, array)
        self.arrays[slot.value] = slot.array
        return slot

    def primitive(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        self._refuse_callbacks(eqn)
        return super().primitive(eqn, inputs, place)

    def _refuse_callbacks(self, eqn: Any) -> None:
        for name in primitives.calls_to_python([eqn]):
            if name in primitives.WITH_EFFECTS:
                raise ReplayError(f"it calls `{name}`, whose effect must not happen twice.")
            if not self._may_call_program:
                raise ReplayError(f"it calls the program's Python through `{name}`, and the run was going on.")

    def emit(self, name: str, slots: Sequence[Slot], *rest: Any) -> list[Slot]:
        if len(self.nodes) >= MAX_OPS:
            raise ReplayError(f"with its loops unrolled, it has more than {MAX_OPS:,} operations.")
        outputs = super().emit(name, slots, *rest)
        for slot, array in zip(outputs, self.nodes[-1].run([slot.array for slot in slots]), strict=True):
            self._fill(slot, array)
        return outputs

    def _fill(self, slot: Slot, array: Any) -> None:
        slot.array = array
        if not arrays.is_finite(array):
            self.non_finite.add(slot.value)

    def cond(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        return self.inline(eqn.params["branches"][int(self.as_slot(inputs[0]).array)], inputs[1:], place)

    def scan(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        indices = range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]
        if place.derivatives or not (plan := plan_training_loop(eqn)):
            return self.iterate(eqn, inputs, place, indices)
        consts, carry, stacks = split_scan(eqn, [self.as_slot(entry) for entry in inputs])
        batches = ([take_row(stack.array, index) for stack in stacks] for index in indices)
        if failed := self._first_failure(eqn, plan, consts, carry, batches):
            number, computation = failed
            batch, avals = split_scan(eqn, computation.tape.sources)[2], split_scan(eqn, loop_body(eqn).in_avals)[2]
            rows = [
                self.source(row, aval, _name(stack)) if _name(stack) else self.row(stack, indices[number], aval, place)
                for stack, row, aval in zip(stacks, batch, avals, strict=True)
            ]
            self._enter_failure(eqn, number, computation, consts, carry, rows, place)
        return self.primitive(eqn, inputs, place)

    def while_loop(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
        slots = [self.as_slot(entry) for entry in inputs]
        tested, consts, carry = slots[:first], slots[first:second], slots[second:]
        is_masked = bool(test.out_avals[0].shape)  # under vmap, each sample has a loop of its own length
        if not is_masked and not place.derivatives and (plan := plan_training_loop(eqn)):
            goes_on = functools.partial(compat.jitted(test), *(slot.array for slot in tested))
            if failed := self._first_failure(eqn, plan, consts, carry, itertools.repeat([]), goes_on):
                self._enter_failure(eqn, *failed, consts, carry, [], place)
            return self.primitive(eqn, inputs, place)
        outer, self.iteration = self.iteration, 0
        while (active := self.as_slot(self.inline(test, tested + carry, place)[0])).array.any():
            earlier, carry = carry, [self.as_slot(entry) for entry in self.inline(body, consts + carry, place)]
            if is_masked:
                carry = [
                    self.emit("where", [active, new, old], [var.aval], place, primitives.where_leading)[0]
                    for new, old, var in zip(carry, earlier, eqn.outvars, strict=True)
                ]
            self.iteration += 1
        self.iteration = outer
        return carry

    def _first_failure(
        self,
        eqn: Any,
        plan: Plan,
        consts: list[Slot],
        start: list[Slot],
        batches: Iterator[list[Any]],
        goes_on: Callable[..., Sequence[Any]] | None = None,
    ) -> tuple[int, Computation] | None:
        """Run a training loop one compiled iteration at a time."""
        if self._count_update is None:
            return None
        self._refuse_callbacks(eqn)
        body = loop_body(eqn)
        refs = result_refs(len(plan.kinds))
        fixed, carry = jax.device_put([slot.array for slot in consts]), [slot.array for slot in start]
        dropped = None  # the first of the updates that the loop has thrown away since its last sound one
        for number, batch in enumerate(batches):
            if goes_on and not goes_on(*carry)[0]:
                break
            inputs = [*fixed, *carry, *batch]
            results = compat.jitted(body)(*inputs)
            computation = Computation(Tape.of_one_call(body, inputs, compat.no_source()), refs, results, plan)
            computation.read()
            if (
                number == self.wanted_update
                or computation.spoiled
                or (computation.failed("loss") and not plan.is_guarded)
            ):
                return number, computation
            if computation.failed("loss"):
                dropped = dropped or (number, computation)
            else:
                self._count_update(computation)
                dropped = None
            carry = results[: len(carry)]
        return dropped

    def _enter_failure(
        self,
        eqn: Any,
        number: int,
        computation: Computation,
        consts: list[Slot],
        start: list[Slot],
        rows: list[Slot],
        place: CallPath,
    ) -> None:
        """Unroll one iteration of a training loop, from the state that it began with, and raise `UpdateEntered`."""
        body = loop_body(eqn)
        state = slice(len(consts), len(consts) + len(start))
        carry = [
            self.source(array, aval, _name(slot))
            for array, aval, slot in zip(computation.tape.sources[state], body.in_avals[state], start, strict=True)
        ]
        inputs = [*consts, *carry, *rows]
        results = self.values_of(self.inline(body, inputs, place))
        line = f" on line {place.location.line}" if place.location else ""
        note = f"this update is iteration {number} of the compiled loop{line}, counting from 0."
        raise UpdateEntered(UnrolledStep(computation, inputs, results, [note]))


def _name(slot: Slot) -> str | None:
    return slot.value.source.name if isinstance(slot.value, Value) and slot.value.source else None
