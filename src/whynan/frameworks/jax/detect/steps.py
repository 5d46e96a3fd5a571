"""Describe a computation as a `Step`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from whynan.frameworks.jax import arrays
from whynan.frameworks.jax.dataflow import primitives
from whynan.frameworks.jax.dataflow.graph import place_of
from whynan.frameworks.jax.detect.failure import state_after
from whynan.frameworks.jax.detect.weights import TrainedWeights
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.record.origins import Origins
from whynan.frameworks.jax.record.plan import Kind
from whynan.frameworks.jax.recover import savers
from whynan.frameworks.jax.replay.builder import TraceBuilder
from whynan.model.diagnosis import Diagnosis
from whynan.model.step import Part, Step
from whynan.model.trace import ReplayError, SymptomKind, Trace
from whynan.runtime.session import Session

_LAST_CALLS = 8  # the calls that an exception can be about
_WORDS: dict[Kind, str] = {"loss": "the loss", "weight": "the weights", "gradient": "the gradients"}


class Steps:
    """A `Step` only holds the means to run a computation again. The core decides whether that is done."""

    def __init__(self, session: Session, origins: Origins, trained: TrainedWeights) -> None:
        self._session, self._origins, self._trained = session, origins, trained
        self._builder = TraceBuilder(session, origins)

    def of_update(self, computation: Computation, dropped: bool = False) -> Step:
        """Describe a training step. `dropped` says that its own guard kept the weights as they were."""
        plan = computation.plan
        trace = functools.partial(self._builder.of_step, computation, self._session.steps, dropped or not plan.weights)
        step = self._describe(computation, trace)
        step.non_finite = _non_finite(computation, dropped)
        step.state, step.started_spoiled = state_after(computation), computation.started_spoiled
        if dropped:
            step.repeats = plan.updates
        if plan.weights:
            step.savers = functools.partial(savers, computation)
        if not computation.has_symptom:
            step.refine = self._if_it_has_symptoms
        return step

    def of_iteration(self, computation: Computation, failed: list[int]) -> Step:
        """Describe a call that was fed its own results. The first call only shows as an iteration at the second."""
        origin = self._origins.of(computation.replaced(failed[0]))
        if origin and origin.has_nan:
            trace = functools.partial(self._builder.of_origin, origin)
        else:
            refs, weights = [computation.refs[index] for index in failed], old_weights(computation)
            number = self._session.steps
            trace = functools.partial(self._builder.of_results, computation.tape, number, refs, "weight", weights)
        step = self._describe(computation, trace)
        step.non_finite, step.state = ["new state"], state_after(computation)
        step.started_spoiled = computation.started_spoiled
        return step

    def of_evaluation(self, computation: Computation) -> Step | None:
        """Describe the non-finite results of a call that read a model's weights. In an array, only NaN counts."""
        results, tape = computation.results, computation.tape
        suspects = [i for i in computation.failed("other") if results[i].size == 1 or arrays.has_nan(results[i])]
        if not suspects:
            return None
        weights = self._trained.among(tape)
        if not (weights or computation.plan.weights):
            return None
        trace = functools.partial(self._builder.of_evaluation, computation, self._session.steps, weights, suspects)
        step = self._describe(computation, trace, computation.refs[suspects[-1]].call)
        step.refine = self._if_it_has_symptoms
        return step

    def of_end(self, computation: Computation, crashed: bool) -> Step | None:
        """Describe what the program computed last: what its exception is about, or its result if it never trained."""
        tape, results = computation.tape, computation.results
        if self._session.events.has_let_through:  # it would only show the effects of that value
            return None
        if not crashed and (self._trained.has_begun or self._session.report.findings):
            return None
        first = len(tape.calls) - (_LAST_CALLS if crashed else 1)
        suspects = [
            computation.refs[index]
            for index in computation.bad
            if results[index].size == 1 or (crashed and not arrays.looks_deliberate(results[index]))
        ]
        if not suspects or suspects[-1].call < first:
            return None
        kind: SymptomKind = "exception" if crashed else "loss"
        weights = self._trained.among(tape)
        trace = functools.partial(self._builder.of_results, tape, self._session.steps, suspects[-1:], kind, weights)
        return self._describe(computation, trace, suspects[-1].call)

    def sound_trace(self, computation: Computation, iteration: int = 0) -> Callable[[], Trace]:
        return functools.partial(self._builder.of_sound_step, computation, self._session.steps, iteration)

    def has_non_finite_gradients(self, computation: Computation) -> bool:
        """Replay a step whose results are all finite, to see what its guard saw."""
        try:
            return bool(self._builder.of_step(computation, self._session.steps, dropped=True).symptoms)
        except ReplayError:
            return False

    def _describe(self, computation: Computation, trace: Callable[[], Trace], call: int | None = None) -> Step:
        """Where the step has host callbacks, `trace` itself refuses them for as long as the run goes on."""
        tape = computation.tape
        place = place_of(tape, call)
        has_callbacks = any(primitives.has_pure_callback(call.program) for call in tape.calls)
        return Step(
            framework=place.framework,
            number=self._session.steps,
            symptom=_symptom(computation),
            trace=trace,
            passive_trace=trace if has_callbacks else None,
            location=place.location,
            stack=place.callers,
            is_late=True,
            signature=lambda: (hash(tape.wiring()), tuple(computation.bad)),
        )

    def _if_it_has_symptoms(self, diagnosis: Diagnosis) -> Diagnosis | None:
        """Call it a false alarm if a replay shows that the value is no loss, gradient or output."""
        return None if diagnosis.trace and not diagnosis.trace.symptoms else diagnosis


def old_weights(computation: Computation) -> frozenset[int]:
    """The ids of the weights that a step began with."""
    return frozenset(id(computation.replaced(index)) for index in computation.plan.weights)


def _non_finite(computation: Computation, dropped: bool) -> list[Part]:
    """Where a scale may be at work, the loss that a step returns may be the scaled one."""
    is_scaled = computation.plan.may_overflow and computation.unapplied
    seen: dict[Part, object] = {
        "loss": computation.failed("loss", "figure") and not is_scaled,
        "gradients": computation.unapplied or dropped,
        "new state": computation.spoiled,
    }
    return [part for part, failed in seen.items() if failed]


def _symptom(computation: Computation) -> str:
    named = [words for kind, words in _WORDS.items() if computation.failed(kind)]
    *others, last = named or state_after(computation).spoiled or ["a result"]
    return f"{', '.join(others)} and {last} became non-finite" if others else f"{last} became non-finite"
