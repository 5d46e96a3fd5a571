"""Cut one thread's stream of compiled calls into steps and the computations between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from whynan.frameworks.jax import compat
from whynan.frameworks.jax.arrays import is_float
from whynan.frameworks.jax.compat import Copies, Program
from whynan.frameworks.jax.dataflow import names
from whynan.frameworks.jax.dataflow.places import is_users
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.record.plan import Plan, plan_program, plan_tape
from whynan.frameworks.jax.tape import Ref, Tape, result_refs
from whynan.runtime.pending import CheckQueue, PendingCheck

_KEPT_PLANS = 16


class Recorder:
    """A jitted step that updates the weights is a tape by itself. Any other step runs from one gradient to the next."""

    def __init__(self, review: Callable[[Computation], None], flush: Callable[[], None]) -> None:
        self.tape = Tape()
        self.pending = CheckQueue(flush)
        self._review = review
        self._going_forward = False
        self._plans: dict[Hashable, Plan] = {}

    def record(self, program: Program, inputs: Sequence[Any], outputs: Sequence[Any], copies: Copies | None) -> int:
        """Add a call. Returns how many of the pending checks are due: those from before this call's step."""
        source = compat.current_source()
        derivatives = compat.derivatives(source)
        plan = None if derivatives else plan_program(program)
        going_forward = derivatives[:1] == ("jvp",) or (self._going_forward and not derivatives and plan is None)
        starts_gradient = plan is not None or (going_forward and not self._going_forward)
        self._going_forward = going_forward
        due = 0
        if starts_gradient:
            self.cut()
            due = len(self.pending)
        elif self.tape.is_overfull if derivatives else self._ends_before(program, inputs):
            due = len(self.pending)
            self.cut()
        if plan is not None and plan.weights:
            tape = Tape.of_one_call(program, inputs, source)
            self._check(Computation(tape, result_refs(len(outputs)), outputs, plan))
        else:
            tape = self.tape
            tape.add(program, inputs, outputs, source, is_users(program) or plan is not None, bool(plan or derivatives))
            if plan is not None or derivatives[:1] == ("transpose",):
                tape.note_gradient()
        if copies:
            tape.keep(copies)
        return due

    def cut_before(self, program: Program, inputs: Sequence[Any]) -> None:
        """End the tape now if a call of `program` is going to."""
        if not self._going_forward and (plan_program(program) or self._ends_before(program, inputs)):
            self.cut()

    def cut(self, at_end: bool = False) -> Computation | None:
        """End the open tape, and queue the check of its results."""
        tape, self.tape = self.tape, Tape()
        if not tape.calls:
            return None
        alive = tape.close(at_end)
        refs, results = list(alive), list(alive.values())
        if tape.has_gradient:
            plan = self._plan(tape, refs, results)
        else:
            plan = Plan(["other"] * len(refs), checked=[i for i, array in enumerate(results) if is_float(array.dtype)])
        self._check(computation := Computation(tape, refs, results, plan))
        return computation

    def _check(self, computation: Computation) -> None:
        self.pending.add(PendingCheck(computation.measurement.is_ready, functools.partial(self._review, computation)))

    def _ends_before(self, program: Program, inputs: Sequence[Any]) -> bool:
        """An evaluation is a tape for each call, and one that its weights come into from outside."""
        tape = self.tape
        if tape.is_full or tape.has_gradient:
            return tape.is_full
        return program in tape.users_programs or any(
            tape.has_made(inputs[i]) for i in names.keras_weight_positions(program)[:1]
        )

    def _plan(self, tape: Tape, refs: list[Ref], results: list[Any]) -> Plan:
        """Plan a step that is spread over many calls. Later steps with the same wiring share the plan."""
        key = tape.wiring(), tuple(refs)
        plan = self._plans.pop(key, None)
        if plan is None:
            with compat.aside():
                plan = plan_tape(tape, refs)
            held = names.of_variables([results[index] for index in plan.weights])
            plan.names = [name or variable for name, variable in zip(plan.names, held, strict=True)]
        self._plans[key] = plan
        if len(self._plans) > _KEPT_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan
