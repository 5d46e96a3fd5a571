"""Turn one thread's computations into events."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from whynan import causes
from whynan.frameworks.jax.detect.failure import OpenFailure, state_after
from whynan.frameworks.jax.detect.saving import WrittenFiles, may_be_checkpoint
from whynan.frameworks.jax.detect.steps import Steps, old_weights
from whynan.frameworks.jax.detect.weights import Iterations, TrainedWeights
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.record.origins import Origins
from whynan.frameworks.jax.record.plan import Kind
from whynan.frameworks.jax.recover import Recovery, why_it_cannot_be_skipped
from whynan.frameworks.jax.replay.trace import changed
from whynan.model.finding import Finding
from whynan.model.history import StepStats
from whynan.model.state import State, WeightState
from whynan.model.step import Action, Step
from whynan.runtime.session import Session

_MAX_WAIT = 128  # steps, for which the program may hold a failed step's results without using them
_MAX_HALVINGS = 24  # of a loss scale. One that still overflows after so many is not the reason


class Detector:
    """A sound computation is counted at once. A failed step stays open until its results are used or dropped."""

    def __init__(self, session: Session, origins: Origins, trained: TrainedWeights) -> None:
        self.recovery = Recovery()
        self.failure: OpenFailure | None = None
        self._session, self._origins, self._trained = session, origins, trained
        self._steps = Steps(session, origins, trained)
        self._iterations = Iterations(origins)
        self._written = WrittenFiles()  # since the failure was opened
        self._overflows = 0  # steps in a row that a loss scaler may have thrown away
        self._standstill = _Standstill()

    def review(self, computation: Computation) -> None:
        """Read a computation's results, which waits for the device, and report what they show."""
        computation.read()
        if computation.tape.has_gradient:
            self._trained.update(computation)
        is_iteration = not self._trained.has_begun and self._iterations.mark(computation)
        if is_iteration:
            self._session.report.steps = max(self._session.steps, 1)  # the first only shows as a step now
        if computation.bad:
            self._keep_origins(computation)
        is_step = computation.tape.has_gradient or is_iteration
        if self.failure and self._follow(self.failure, computation, is_step):
            return
        if computation.tape.has_gradient:
            self._review_step(computation)
        elif is_iteration:
            self._review_iteration(computation)
        elif computation.bad:
            self._review_evaluation(computation)

    def before_step(self, inputs: Sequence[Any]) -> None:
        """Report new state that is fed to another step. Waiting for that step's check would be too late to undo it."""
        if self.failure and self.failure.has_new_state and self.failure.is_among(inputs):
            self._report_update(self.failure)

    def before_read(self, array: Any) -> None:
        """The program is taking an array out of JAX."""
        if self.failure and self.failure.is_among([array]):
            self._report_if_kept(self.failure)

    def before_write(self, path: str) -> None:
        """The program is about to write a file. Whether it will put the failed step's results there cannot be seen."""
        if self.failure and may_be_checkpoint(path):
            self._report_if_kept(self.failure)
        if self.failure:
            self._written.add(path)

    def decide(self) -> None:
        """Close the open failure by what the program holds now. A compiled loop has used its own results."""
        if failure := self.failure:
            is_lasting = failure.has_new_state and (failure.computation.plan.is_loop or failure.is_kept)
            (self._report_update if is_lasting else self._report_drop)(failure)

    def finish(self, last: Computation | None, crashed: bool) -> None:
        """The program is over, and `last` is what it computed after its last step."""
        events, failure = self._session.events, self.failure
        if failure and crashed:
            events.death(self._close(failure, failure.step.state if failure.is_kept else State(WeightState.INTACT)))
        elif failure and self._trained.has_restarted:  # it has thrown weights away before, as a sweep does
            self._report_drop(failure)
        elif failure:
            self.decide()
        elif last and (step := self._steps.of_end(last, crashed)):
            (events.death if crashed else events.value_read)(step)

    def _follow(self, failure: OpenFailure, later: Computation, is_step: bool) -> bool:
        """Close the failure if a later computation shows its fate. Returns whether that needs no review of its own."""
        reads_it = failure.follow(later)
        if not is_step:
            return reads_it
        if later.started_spoiled or (reads_it and later.spoiled):
            if not (failure.has_new_state or later.started_spoiled):  # the collected gradients have been applied
                self._report_update(OpenFailure(later, replace(failure.step, state=state_after(later))))
                return True
            if later.started_spoiled or later.failed("weight"):
                failure.reached_weights()
            return self._report_update(failure) is Action.STOP
        if failure.later_steps < _MAX_WAIT and (reads_it or not later.has_symptom) and failure.is_kept:
            failure.later_steps += 1
            return reads_it
        return self._report_drop(failure) is Action.STOP

    def _review_step(self, computation: Computation) -> None:
        plan = computation.plan
        if plan.weights:
            self._session.history.layers = plan.layers
        if computation.spoiled or computation.unapplied:
            self._open(computation, self._steps.of_update(computation))
        elif computation.failed("loss", "figure") and not (plan.may_reject and self._session.steps):
            self._review_loss(computation)  # a sampler that has moved may reject any number of proposals
        else:
            self._count(computation, self._session.steps)

    def _review_loss(self, computation: Computation) -> None:
        """Report a step whose loss is not finite, while its gradients or new weights are."""
        events, plan, first = self._session.events, computation.plan, self._session.steps
        if plan.is_guarded and plan.weights and not computation.has_moved():
            self._report_no_update(self._steps.of_update(computation, dropped=True), computation)
            return
        step, action = self._steps.of_update(computation), Action.IGNORE
        if plan.weights and not plan.is_guarded:
            step.recover = lambda action, finding: self._undo(computation, computation.results, action, finding)
            action = events.update(step)
        elif not plan.is_loop:
            events.value_read(step)
        if action not in (Action.STOP, Action.SKIP):
            self._count(computation, first)

    def _review_iteration(self, computation: Computation) -> None:
        failed = [index for index in computation.failed("weight") if self._iterations.made_nan(computation, index)]
        if failed:
            self._open(computation, self._steps.of_iteration(computation, failed))
            return
        self._session.events.step_done(computation.stats(self._session.steps))
        if computation.bad:  # such as the output of a model that carries a cache
            self._review_evaluation(computation)

    def _review_evaluation(self, computation: Computation) -> None:
        if step := self._steps.of_evaluation(computation):
            self._session.events.value_read(step)

    def _count(self, computation: Computation, first: int) -> None:
        """Count a step's sound updates. `first` is the count before it, as a replay of a loop counts some of them."""
        session, plan = self._session, computation.plan
        last = first + plan.updates - 1
        if last >= session.steps:
            stats = computation.stats(last)
            if self._has_dropped_gradients(computation, stats):
                return
            if session.checker:
                for iteration in range(min(plan.updates, 2)):  # of a compiled loop, `whynan check` gets the first two
                    session.checker.offer(self._steps.sound_trace(computation, iteration), changed)
            if self._drops_spike(computation, stats):
                return
            self._overflows = 0
            session.events.step_done(stats, updates=last + 1, sampled=plan.may_reject)
        if session.mends_steps:
            self.recovery.note_results(computation, computation.results)
        if computation.bad and len(computation.tape.calls) > 1:
            self._review_evaluation(computation)

    def _drops_spike(self, computation: Computation, stats: StepStats) -> bool:
        """Give an alert for a spike. Returns whether the step was undone for it."""
        alerts, plan = self._session.alerts, computation.plan
        spike = None if plan.may_reject else alerts.spike_in(stats, plan)
        if spike is None:
            return False
        is_one = plan.updates == 1
        skipped = is_one and alerts.drops_spikes and self.recovery.undo(computation, computation.results)
        alerts.report_spike(spike, trace=self._steps.sound_trace(computation) if is_one else None, skipped=skipped)
        return skipped

    def _has_dropped_gradients(self, computation: Computation, stats: StepStats) -> bool:
        """Report a step whose own guard threw its gradients away. It leaves no trace but weights that stand still.

        So does accumulation, and only a replay tells the two apart.
        """
        plan, standstill = computation.plan, self._standstill
        if not (plan.weights and plan.is_guarded) or plan.may_reject or plan.is_loop:
            return False
        if standstill.is_worth_a_replay(computation, stats.layer_norms):
            standstill.is_dropping = self._steps.has_non_finite_gradients(computation)
        if standstill.is_dropping:
            self._report_no_update(self._steps.of_update(computation, dropped=True), computation)
        return standstill.is_dropping

    def _open(self, computation: Computation, step: Step) -> None:
        """Follow a failed step. Keras keeps every update, and a step that is to be mended cannot wait."""
        self.failure = failure = OpenFailure(computation, step)
        is_certain = step.framework == "keras" or self._session.mends_steps
        if step.started_spoiled:
            failure.reached_weights()
        if step.started_spoiled or (failure.has_new_state and is_certain):
            self._report_update(failure)

    def _close(self, failure: OpenFailure, state: State) -> Step:
        """Stop following the failure, and return its step with the state that it has left."""
        written, self._written, self.failure = self._written, WrittenFiles(), None
        if state.holds_the_value and self._session.protects_weights:
            return replace(failure.step, state=replace(state, detail=written.describe()))
        written.discard()
        return replace(failure.step, state=state)

    def _report_if_kept(self, failure: OpenFailure) -> None:
        if failure.has_new_state and failure.is_kept:
            self._report_update(failure)

    def _report_update(self, failure: OpenFailure) -> Action:
        computation, step = failure.computation, self._close(failure, failure.step.state)

        def recover(action: Action, finding: Finding) -> State | None:
            state = self._undo(computation, failure.results_to_undo(), action, finding)
            return state and replace(state, detail=step.state.detail)

        action = self._session.events.update(replace(step, recover=recover))
        if action in (Action.CONTINUE, Action.IGNORE):
            self._session.report.steps += computation.plan.updates > 0
        return action

    def _report_drop(self, failure: OpenFailure) -> Action:
        return self._report_no_update(self._close(failure, State(WeightState.INTACT)), failure.computation)

    def _report_no_update(self, step: Step, computation: Computation) -> Action:
        """A loss scale is an input like any other, so its size is not known. It is given as too large."""
        if computation.plan.may_overflow and not step.started_spoiled and self._overflows < _MAX_HALVINGS:
            step.loss_scale = math.inf
        self._overflows += step.repeats
        return self._session.events.no_update(step)

    def _undo(self, computation: Computation, results: Sequence[Any], action: Action, finding: Finding) -> State | None:
        """Carry out a stop or a skip. Returns None where that cannot be done."""
        if action is Action.SKIP and (reason := why_it_cannot_be_skipped(computation)):
            finding.notes.append(f"this step {reason}, so whynan cannot skip it.")
            return None
        if action not in (Action.SKIP, Action.STOP) or causes.named(finding.cause).came_with_weights:
            return None
        is_undone = self.recovery.undo(computation, results, is_stop=action is Action.STOP)
        if not is_undone and action is Action.SKIP and computation.spans_processes:
            finding.notes.append("whynan could not have every process skip this step.")
        return State(WeightState.RESTORED) if is_undone else None

    def _keep_origins(self, computation: Computation) -> None:
        """Remember the calls behind each non-finite result that a later step may read.

        A figure that is NaN in every step is left out, as it would keep every step's weights alive.
        """
        tape = computation.tape
        kinds: list[Kind] = ["gradient", "buffer", "state"] if tape.has_gradient else ["weight"]
        if not tape.has_gradient or len(tape.calls) > 1:
            kinds.append("other")
        if lasting := computation.failed(*kinds):
            weights = self._trained.among(tape) | old_weights(computation)
            number = self._session.steps
            for index in lasting:
                self._origins.add(computation.results[index], tape, computation.refs[index], number, weights)


class _Standstill:
    """Counts the steps in a row in which no weight has moved."""

    def __init__(self) -> None:
        self.is_dropping = False  # the latest replay of this standstill found gradients that were not finite
        self._norms: Sequence[float] = ()
        self._length = self._longest = 0

    def is_worth_a_replay(self, computation: Computation, norms: Sequence[float]) -> bool:
        """Count a step. Only the longest standstill so far is replayed, each time its length doubles."""
        if norms == self._norms if self._norms else not computation.has_moved():
            self._length += 1
        else:
            self._length, self._longest, self.is_dropping = 0, max(self._length, self._longest), False
        self._norms = norms
        return self._length > self._longest and self._length.bit_count() == 1
