"""Describe a stretch to the policy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace

from whynan.frameworks.jax import arrays
from whynan.frameworks.jax.dataflow.graph import place_of
from whynan.frameworks.jax.detect.weights import Trained
from whynan.frameworks.jax.record.origins import Origins
from whynan.frameworks.jax.record.stretch import Stretch
from whynan.frameworks.jax.recover import save_state
from whynan.frameworks.jax.replay.builder import TraceBuilder
from whynan.frameworks.jax.replay.trace import changed
from whynan.model.diagnosis import Diagnosis
from whynan.model.step import Handling, Reach, Step
from whynan.model.trace import SymptomKind, Trace
from whynan.runtime.session import Session
from whynan.source.handling import handling_on_stack

_LAST_CALLS = 8  # the calls that an exception can be about
_WORDS = {"loss": "the loss", "weight": "the weights", "gradient": "the gradients"}


class Steps:
    """Nothing here runs a stretch again. That waits until the policy asks for a finding."""

    def __init__(self, session: Session, origins: Origins, trained: Trained) -> None:
        self._session, self._origins, self._trained = session, origins, trained
        self._builder = TraceBuilder(session, origins)

    def of_update(self, stretch: Stretch, reach: Reach, handling: Handling = Handling.NONE) -> Step:
        number, dropped = self._session.steps, handling is not Handling.NONE or not stretch.plan.weights
        trace = functools.partial(self._builder.of_step, stretch, number, dropped)
        step = self._describe(stretch, reach, trace, handling=handling)
        step.repeats = max(stretch.plan.updates, 1) if dropped else 1
        step.save = functools.partial(save_state, stretch) if stretch.plan.weights else None
        return step if stretch.has_symptom else replace(step, refine=self._if_it_has_symptoms)

    def sound_trace(self, stretch: Stretch, iteration: int = 0) -> Callable[[], Trace]:
        return functools.partial(self._builder.of_sound_step, stretch, self._session.steps, iteration)

    def offer(self, stretch: Stretch) -> None:
        """Hand a sound step to `whynan check`, or the first two of a compiled loop."""
        for iteration in range(min(stretch.plan.updates, 2)):
            if checker := self._session.checker:
                checker.offer(self.sound_trace(stretch, iteration), changed)

    def of_stall(self, stretch: Stretch, length: int) -> Step:
        """No weight has moved for `length` steps. Only a replay shows whether their gradients were thrown away."""
        number, tape = max(self._session.steps - length * stretch.plan.updates, 0), stretch.tape
        handling = Handling.SCALED if stretch.plan.may_overflow else Handling.DROPPED
        trace = functools.partial(self._builder.of_step, stretch, number, True)
        step = self._describe(stretch, Reach.LASTING, trace, lambda: (hash(tape.wiring()), length.bit_length()))
        return replace(step, handling=handling, repeats=length, refine=self._if_it_has_symptoms)

    def of_iteration(self, stretch: Stretch, failed: list[int]) -> Step:
        """The first iteration only shows as one when the second is fed its results."""
        origin = self._origins.of(stretch.replaced(failed[0]))
        if origin and origin.has_nan:
            return self._describe(stretch, Reach.LASTING, functools.partial(self._builder.of_origin, origin))
        refs, weights = [stretch.refs[index] for index in failed], old_weights(stretch)
        trace = functools.partial(self._builder.of_results, stretch.tape, self._session.steps, refs, "weight", weights)
        return self._describe(stretch, Reach.LASTING, trace)

    def of_evaluation(self, stretch: Stretch) -> Step | None:
        """Of results that are not finite beside a model, only a replay tells an output or a loss from a metric."""
        results, refs = stretch.results, stretch.refs
        suspects = [i for i in stretch.failed("other") if results[i].size == 1 or arrays.has_nan(results[i])]
        if not suspects or not ((weights := self._trained.among(stretch.tape)) or stretch.plan.weights):
            return None
        handlings = {index: _handling(stretch, index) for index in suspects}
        found = [kind for kind in (Handling.NONE, Handling.DROPPED) if kind in handlings.values()]
        handling = found[0] if found else Handling.MASKED
        suspects = [index for index in suspects if handlings[index] is handling]
        trace = functools.partial(self._builder.of_evaluation, stretch, self._session.steps, weights, suspects)
        sites = frozenset((_site(stretch, index), arrays.has_nan(results[index])) for index in suspects)
        step = self._describe(stretch, Reach.RESULT, trace, lambda: sites, refs[suspects[-1]].call, handling)
        return replace(step, refine=self._if_it_has_symptoms)

    def of_end(self, stretch: Stretch, crashed: bool) -> Step | None:
        """What the program computed last is its result, or what its exception is about."""
        tape, results = stretch.tape, stretch.results
        first = len(tape.calls) - (_LAST_CALLS if crashed else 1)
        suspects = [
            index
            for index in stretch.bad
            if stretch.refs[index].call >= first
            and (results[index].size == 1 or (crashed and not arrays.looks_deliberate(results[index])))
        ]
        if not suspects:
            return None
        ref = stretch.refs[suspects[-1]]
        # What Keras computes last is a metric. Its loss was checked with the evaluation.
        is_metric = self._trained.has_begun or place_of(tape, ref.call).framework == "keras"
        if not crashed and (is_metric or _handling(stretch, suspects[-1]) is not Handling.NONE):
            return None
        kind: SymptomKind = "exception" if crashed else "loss"
        weights = self._trained.among(tape)
        trace = functools.partial(self._builder.of_results, tape, self._session.steps, [ref], kind, weights)
        return self._describe(stretch, Reach.DEATH if crashed else Reach.FINAL, trace, call=ref.call)

    def _describe(
        self,
        stretch: Stretch,
        reach: Reach,
        trace: Callable[[], Trace],
        signature: Callable[[], Hashable] | None = None,
        call: int | None = None,
        handling: Handling = Handling.NONE,
    ) -> Step:
        place = place_of(stretch.tape, call)
        return Step(
            framework=place.framework,
            number=self._session.steps,
            symptom=_symptom(stretch),
            reach=reach,
            trace=trace,
            handling=handling,
            location=place.location,
            stack=place.callers,
            signature=signature or (lambda: (hash(stretch.tape.wiring()), tuple(stretch.bad))),
        )

    def _if_it_has_symptoms(self, diagnosis: Diagnosis) -> Diagnosis | None:
        if diagnosis.trace is None:
            self._session.warn(" ".join(["a value that is not finite came out of JAX.", *diagnosis.finding.notes[:1]]))
        return diagnosis if diagnosis.trace and diagnosis.trace.symptoms else None


def old_weights(stretch: Stretch) -> frozenset[int]:
    return frozenset(id(stretch.replaced(index)) for index in stretch.plan.weights)


def _site(stretch: Stretch, index: int) -> Hashable:
    ref = stretch.refs[index]
    return tuple(place_of(stretch.tape, ref.call).callers), ref.position


def _handling(stretch: Stretch, index: int) -> Handling:
    """A result is DROPPED only if nothing is left of it, nor of the same function's results for other batches."""
    ref = stretch.refs[index]
    if handling_on_stack(place_of(stretch.tape, ref.call).callers) is Handling.NONE:
        return Handling.NONE
    calls, sound = stretch.tape.calls, (other for other in stretch.plan.checked if other not in stretch.bad)
    has_others = any(
        (other := stretch.refs[number]).call != ref.call and calls[other.call].program is calls[ref.call].program
        for number in sound
    )
    return Handling.MASKED if has_others or arrays.has_finite(stretch.results[index]) else Handling.DROPPED


def _symptom(stretch: Stretch) -> str:
    lasting = (stretch.plan.lasting.get(index) for index in stretch.spoiled)
    named = [words for kind, words in _WORDS.items() if stretch.failed(kind)] or [*dict.fromkeys(filter(None, lasting))]
    *others, last = named or ["a result"]
    return f"{', '.join(others)} and {last} became non-finite" if others else f"{last} became non-finite"
