"""Decide what an outcome means, diagnose it, and act on it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from whynan.finding import Finding, Policy
from whynan.frameworks.jax import arrays, private
from whynan.frameworks.jax.inquest import Inquest, place_of
from whynan.frameworks.jax.origins import Origins
from whynan.frameworks.jax.outcome import Outcome
from whynan.frameworks.jax.replay import JaxTrace
from whynan.frameworks.jax.tape import OUTSIDE, Ref
from whynan.session import Session
from whynan.trace import ReplayError

_DIAGNOSES = 4  # of failures that look alike, before they are taken to be alike
_REMEMBERED = 1024


@dataclass
class Failure:
    finding: Finding
    outcome: Outcome
    signature: Hashable
    is_update: bool


class Judge:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._origins = Origins()
        self._inquest = Inquest(session, self._origins, self._count)
        self._weights: list[weakref.ref[Any]] = []
        self._shapes: list[tuple[int, ...]] = []
        self._previous: list[tuple[weakref.ref[Any], Any, int]] = []  # a result, with its program and position
        self._harmless: set[Hashable] = set()
        self._diagnoses: Counter[Hashable] = Counter()
        self._spoiled_by: Finding | None = None
        self._has_trained = False

    def review(self, outcome: Outcome) -> Failure | None:
        outcome.settle()
        if outcome.tape.has_gradient:
            self._has_trained = True
            failure = self._review_step(outcome)
        elif not self._has_trained and self._find_carried(outcome):
            failure = self._review_iteration(outcome)
        else:
            failure = outcome.bad and self._review_evaluation(outcome)
        if outcome.bad:
            self._keep_origins(outcome)
        return failure or None

    def _review_step(self, outcome: Outcome) -> Failure | None:
        plan, first = outcome.plan, self._session.steps
        if plan.weights:
            self._weights = [weakref.ref(outcome.results[index]) for index in plan.weights]
            self._shapes, self._session.history.layers = plan.shapes, plan.layers
        if outcome.bad:
            unapplied = () if plan.weights or plan.may_overflow else ("gradient", "state")
            failed = outcome.failed("loss", "weight", *unapplied)
            figures = [index for index in outcome.failed("figure") if (plan, index) not in self._harmless]
            if failed or figures:
                if failure := self._diagnose(outcome, lambda: self._inquest.of_step(outcome), bool(failed), True):
                    return failure
                self._dismiss([(plan, index) for index in figures])
        self._spoiled_by = None
        if (uncounted := first + plan.updates - self._session.steps) > 0:
            self._count(outcome, uncounted)
        return self._review_evaluation(outcome) if outcome.bad and len(outcome.tape.calls) > 1 else None

    def _count(self, outcome: Outcome, updates: int | None = None) -> None:
        session = self._session
        session.report.steps += (updates or outcome.plan.updates) - 1
        session.step_done(outcome.stats(session.steps))

    def _review_evaluation(self, outcome: Outcome) -> Failure | None:
        weights = self._weight_positions(outcome)
        if not (weights or outcome.plan.weights):
            return None
        wiring = hash(outcome.tape.wiring())
        keys = {i: (wiring, outcome.refs[i], arrays.has_nan(outcome.results[i])) for i in outcome.failed("other")}
        suspects = [
            i for i, key in keys.items() if key not in self._harmless and (key[2] or outcome.results[i].size == 1)
        ]
        if not suspects:
            return None
        failure = self._diagnose(outcome, lambda: self._inquest.of_evaluation(outcome, weights, suspects), False, False)
        if failure is None:
            self._dismiss([keys[index] for index in suspects])
        return failure

    def _find_carried(self, outcome: Outcome) -> bool:
        """With no gradient to mark the steps, a jitted function that is fed its own results is the step."""
        tape, plan = outcome.tape, outcome.plan
        earlier = {
            id(array): (program, place) for weak, program, place in self._previous if (array := weak()) is not None
        }
        indices = {ref: index for index, ref in enumerate(outcome.refs) if index in plan.checked}
        for number, call in enumerate(tape.calls):
            for read in call.inputs if call.is_users else ():
                if type(read) is Ref and read.call == OUTSIDE:
                    source = tape.sources[read.position]
                    program, position = earlier.get(id(source), (None, 0))
                    index = indices.get(Ref(number, position))
                    same = program is not None and private.is_same_function(program, call.program)
                    if same and index is not None and outcome.results[index].shape == source.shape:
                        plan.kinds[index], plan.replaces[index] = "weight", read.position
                        plan.weights.append(index)
        made = zip(outcome.refs, outcome.results, strict=True)
        self._previous = [(weakref.ref(array), tape.calls[ref.call].program, ref.position) for ref, array in made]
        return bool(plan.weights)

    def _review_iteration(self, outcome: Outcome) -> Failure | None:
        self._session.report.steps = max(self._session.steps, 1)  # the first only shows as a step now
        failed = [index for index in outcome.failed("weight") if self._made_nan(outcome, index)]
        if not failed:
            self._count(outcome, 1)
            return None
        refs, state = [outcome.refs[index] for index in failed], frozenset(outcome.plan.replaces.values())
        first = self._origins.of(outcome.tape.sources[outcome.plan.replaces[failed[0]]])

        def build() -> JaxTrace:
            if first is None or not first.has_nan:
                return self._inquest.of_results(outcome.tape, refs, "weight", state)
            return replace(self._inquest.of_results(first.tape, [first.ref], "weight", first.weights), step=first.step)

        return self._diagnose(outcome, build, True, is_update=first is None or not first.has_nan)

    def _made_nan(self, outcome: Outcome, index: int) -> bool:
        """State that starts as NaN and is filled in bit by bit is no fault."""
        new, old = outcome.results[index], outcome.tape.sources[outcome.plan.replaces[index]]
        origin = self._origins.of(old)
        if origin is None or not origin.has_nan:
            return arrays.has_nan(new)
        blanks = (source for source in origin.tape.sources if getattr(source, "shape", None) == new.shape)
        return origin.is_iteration and not any(map(arrays.has_nan, blanks))

    def review_end(self, outcome: Outcome, crashed: bool) -> Failure | None:
        """What the program computed last is its result, or what its exception is about."""
        recent = [
            index
            for index in outcome.bad
            if outcome.refs[index].call >= len(outcome.tape.calls) - (8 if crashed else 1)
        ]
        if crashed:
            recent = [
                index
                for index in recent
                if not arrays.looks_deliberate(outcome.results[index]) or outcome.results[index].size == 1
            ]
        elif self._has_trained:
            return None
        else:
            recent = [index for index in recent if outcome.results[index].size == 1]
        if not recent:
            return None
        refs, weights = [outcome.refs[recent[-1]]], self._weight_positions(outcome)
        kind = "exception" if crashed else "loss"
        return self._diagnose(
            outcome, lambda: self._inquest.of_results(outcome.tape, refs, kind, weights), False, False
        )

    def _diagnose(
        self, outcome: Outcome, build: Callable[[], JaxTrace], certain: bool, is_update: bool
    ) -> Failure | None:
        """Unless the failure is `certain`, only a trace with symptoms makes it one."""
        session = self._session
        signature = "jax", hash(outcome.tape.wiring()), tuple(outcome.bad)
        known = self._spoiled_by or (session.known(signature) if self._diagnoses[signature] >= _DIAGNOSES else None)
        if known is not None and (certain or session.known(signature)):
            return Failure(known, outcome, signature, is_update)
        if known is not None and self._spoiled_by:
            return None
        trace: JaxTrace | None = None
        if not certain:
            try:
                trace = build()
            except ReplayError:
                return None
            if not trace.symptoms:
                return None
        if len(self._diagnoses) < _REMEMBERED or signature in self._diagnoses:
            self._diagnoses[signature] += 1
        place = place_of(outcome.tape)
        what = (
            "the weights" if outcome.failed("weight") else "the gradients" if outcome.failed("gradient") else "the loss"
        )
        seen = Finding(
            "unknown", f"{what} became non-finite", step=session.steps, location=place.location, symptom=what
        )
        seen.framework = place.framework
        return Failure(session.examine(lambda: trace or build(), seen).finding, outcome, signature, is_update)

    def act(self, failure: Failure) -> bool:
        """Apply the policy, which may raise. Returns whether arrays that the program holds were set back."""
        session, finding, outcome = self._session, failure.finding, failure.outcome
        action: Policy = session.options.on_nan
        can_undo = failure.is_update and bool(outcome.plan.weights)
        if action == "skip" and not failure.is_update:
            action = "continue"
        elif action == "skip" and (not can_undo or outcome.plan.updates > 1):
            action = "stop"
            reason = "is one of many in a compiled loop" if can_undo else "leaves the update to code outside JAX"
            finding.notes.append(f"this step {reason}, so whynan cannot skip it.")
        undone = self.settle(failure, action)
        if session.trip(finding, action=action, signature=failure.signature) == "continue" and failure.is_update:
            session.report.steps += min(outcome.plan.updates, 1)
        return undone

    def settle(self, failure: Failure, action: Policy) -> bool:
        """Undo the update unless the run goes on with it, and say what became of the weights."""
        finding, outcome, undone = failure.finding, failure.outcome, False
        if failure.is_update and outcome.plan.weights and action != "continue":
            with self._session.guard("setting the weights back"), private.aside():
                self._undo(outcome)
                undone = True
        if undone:
            finding.state = "the step's results were set back to the state before it; the weights are intact"
        elif outcome.failed("weight"):
            finding.state = "the update was applied; the weights are no longer finite"
            self._spoiled_by = finding
        else:
            finding.state = "the weights are intact"
        return undone

    def _undo(self, outcome: Outcome) -> None:
        """The program may hold the step's results already, so they are changed in place."""
        plan, sources = outcome.plan, outcome.tape.sources
        replaces = {index: position for index, position in plan.replaces.items() if plan.kinds[index] != "moving"}
        for index, position in replaces.items():
            private.replace_contents(outcome.results[index], sources[position])

    def _keep_origins(self, outcome: Outcome) -> None:
        # A figure that is NaN in every step, and that the program keeps, must not keep every step's weights alive.
        kinds = ("gradient", "buffer", "state") if outcome.tape.has_gradient else ("other", "weight")
        tail = outcome.failed("other") if outcome.tape.has_gradient and len(outcome.tape.calls) > 1 else []
        weights = self._weight_positions(outcome) | frozenset(outcome.plan.replaces[i] for i in outcome.plan.weights)
        for index in [*outcome.failed(*kinds), *tail]:
            step = self._session.steps - bool(outcome.plan.weights)
            self._origins.add(outcome.results[index], outcome.tape, outcome.refs[index], max(step, 0), weights)

    def _weight_positions(self, outcome: Outcome) -> frozenset[int]:
        """The sources that are the trained weights, or else a whole set of their shapes: a copy, cast or average."""
        sources = outcome.tape.sources
        trained = {id(array) for weak in self._weights if (array := weak()) is not None}
        same = frozenset(position for position, source in enumerate(sources) if id(source) in trained)
        if same or sum(len(shape) for shape in self._shapes) < 2:  # one vector is too easily mistaken
            return same
        wanted, alike = Counter(self._shapes), set()
        for position, source in enumerate(sources):
            if hasattr(source, "dtype") and arrays.is_float(source.dtype) and wanted[source.shape]:
                wanted[source.shape] -= 1
                alike.add(position)
        return frozenset(() if wanted.total() else alike)

    def _dismiss(self, keys: list[Any]) -> None:
        if len(self._harmless) > _REMEMBERED:
            self._harmless.clear()
        self._harmless.update(keys)
