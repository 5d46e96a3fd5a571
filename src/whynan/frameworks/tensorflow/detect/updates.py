"""Follows each computation of gradients to what comes of it, and reports that: an update, or a dropped step."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from whynan import source
from whynan.frameworks.tensorflow import kernels, recover
from whynan.frameworks.tensorflow.detect import buffers
from whynan.frameworks.tensorflow.detect.steps import Steps
from whynan.frameworks.tensorflow.record.checks import GraphChecks
from whynan.frameworks.tensorflow.record.recording import Recording
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.frameworks.tensorflow.replay.trace import TensorFlowTrace, changed
from whynan.model.finding import Finding, Location
from whynan.model.history import StepStats
from whynan.model.state import OtherState, State, WeightState
from whynan.model.step import Action


@dataclass
class Writes:
    """What one or more calls did to the variables."""

    recording: Callable[[], Recording]
    before: Mapping[Variable, Any]  # the earlier value of each written variable
    norms: Mapping[Variable, float]  # of each written float variable, now
    is_update: bool = False
    checks: GraphChecks | None = None  # of the graph that made them; None in eager code
    uses_gradients: bool = True  # those of the latest computation
    repeats: int = 1  # the number of updates, where a loop makes many
    learning_rate: float | None = None
    batch_shapes: Sequence[tuple[int, ...]] = ()  # a short batch has a noisier loss, which is no spike
    location: Location | None = None  # where they were made, if that is not where the program is now

    @property
    def weights(self) -> list[Variable]:
        return [variable for variable in self.norms if variable.role == "weight"]


@dataclass
class _Failure:
    """A computation of gradients in which something was not finite."""

    recording: Recording
    location: Location | None
    of_loss: str | None = None  # the symptom, if the loss is not finite
    of_gradients: bool = True
    loss_scale: float | None = None


class _Gradients(threading.local):
    """The latest computation of gradients, until an update is made or the next step begins."""

    is_open = False
    loss: float | None = None
    norm: float | None = None
    failure: _Failure | None = None


class Updates:
    """Sessions, functions and eager code all tell it the same: `differentiated`, then `review`, then `end_step`."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.session = steps, steps.session
        self.has_seen_gradients = False
        self._buffers = buffers.BufferCheck(steps)
        self._latest = _Gradients()
        self._first_weights: list[int] = []  # the numbers of those that the run's first update wrote
        self._last_weights: list[int] = []
        self._explores = False  # it has left a sound loss without an update, as a line search does
        self._pauses_are_routine = False  # its graph leaves the weights alone in sound steps too

    def differentiated(
        self,
        losses: Sequence[Any],
        recording: Callable[[], Recording],
        *,
        is_finite: bool = True,
        norm: float | None = None,
        loss_scale: float | None = None,
        location: Location | None = None,
    ) -> bool:
        """Note a computation of gradients, of which `is_finite` and `norm` tell. Returns whether it failed."""
        latest, symptom = self._latest, None
        latest.is_open, latest.norm = True, norm
        for value in losses:
            latest.loss = loss = kernels.mean(value)
            if not math.isfinite(loss) and not kernels.is_finite(value):
                symptom = f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}"
                break
        if is_finite and not symptom:
            return False
        if latest.failure is None and not self.session.is_exempt:
            latest.failure = _Failure(recording(), location or source.here(), symptom, not is_finite, loss_scale)
            latest.failure.recording.keep_variables()
        return True

    def end_step(self) -> None:
        """Note that no update will be made from the latest gradients, as the next step is beginning."""
        latest = self._latest
        if latest.failure is not None:
            self._report_dropped(latest.failure)
        elif latest.is_open:
            latest.is_open, self._explores, self.steps.live = False, True, None

    def review(self, writes: Writes) -> Action | None:
        """Report what the writes came to. Returns what was done about them, or None if they were sound or dropped."""
        failure, action = self._latest.failure, None
        spoiled = buffers.spoiled(writes.norms, writes.before)
        if lasting := self._lasting(writes, spoiled):
            action = self._report_spoiled(writes, lasting, spoiled)
        else:
            self._buffers.keep_origin(spoiled, writes.recording)
            if _was_held_back(writes, failure):
                failure = failure or _Failure(writes.recording(), writes.location)
                self._report_dropped(replace(failure, loss_scale=failure.loss_scale or _lowered_scale(writes)))
                return None
            if failure and failure.of_loss and _has_used(writes, failure, spoiled):
                action = self._report_update(failure.of_loss, failure.recording, writes, location=failure.location)
        if writes.is_update and action is not Action.SKIP:
            self._count(writes, is_sound=action is None)
        return action

    def _lasting(self, writes: Writes, spoiled: list[Variable]) -> list[Variable]:
        """The weights, optimizer state or moving averages that hold a non-finite value from this step."""
        failure = self._latest.failure
        lasting = [variable for variable in spoiled if variable.role != "buffer"]
        if failure and failure.of_loss:  # also weights that were not finite to begin with
            lasting += [variable for variable in writes.weights if not math.isfinite(writes.norms[variable])]
        return lasting or self._buffers.averages(spoiled, writes.recording)

    def _report_spoiled(self, writes: Writes, lasting: list[Variable], spoiled: list[Variable]) -> Action:
        failure, recording, roles = self._latest.failure, writes.recording(), {variable.role for variable in lasting}
        if "weight" in roles:
            symptom = (failure and failure.of_loss) or "the new weights are not finite"
            state = State(WeightState.SPOILED)
        else:
            other: OtherState = "the optimizer's state" if "state" in roles else "running statistics"
            symptom, state = f"a non-finite value reached {other}", State(WeightState.INTACT, (other,))
            recording = replace(recording, also=lasting, subject=other)
        return self._report_update(
            symptom,
            recording,
            writes,
            spoiled,
            non_finite=("new state",),
            state=state,
            started_spoiled=not all(kernels.is_finite(writes.before[variable]) for variable in writes.weights),
            location=writes.location,
        )

    def _report_update(
        self, symptom: str, recording: Recording, writes: Writes, spoiled: Sequence[Variable] = (), **facts: Any
    ) -> Action:
        """Report an update that has been made, with the way to undo it."""

        def carry_out(action: Action, finding: Finding) -> State | None:
            if action is not Action.CONTINUE:
                return recover.undo(writes.before, self._what_stands(writes))
            for variable in spoiled:
                variable.origin = variable.origin or finding
            return None

        stats = self._close(writes.learning_rate)
        step = self.steps.describe(symptom, recording, stats=stats, recover=carry_out, **facts)
        return self.steps.report(self.session.events.update, step)

    def _what_stands(self, writes: Writes) -> str | None:
        """A clause for the state line, where undoing the writes is not the same as undoing one whole step."""
        weights = {variable.number for variable in writes.weights}
        if writes.repeats > 1:
            return "the other updates of the same call were undone too"
        if weights and self._last_weights and weights.isdisjoint(self._last_weights):
            return "the update before it, which was to other weights, stands"
        return None

    def _report_dropped(self, failure: _Failure) -> None:
        """Report a step from which no update was made.

        Gradients inside a graph are not seen, so a replay must tell a dropped step from a pause, as in accumulation.
        """
        stats, events = self._close(), self.session.events
        if self._pauses_are_routine and not failure.of_loss:
            return

        def confirm(trace: TensorFlowTrace) -> bool:
            self._pauses_are_routine = not trace.fails
            return trace.fails

        step = self.steps.describe(
            failure.of_loss or "the gradients are not finite",
            failure.recording,
            None if failure.of_loss else confirm,
            non_finite=("loss",) if failure.of_loss else ("gradients",),
            location=failure.location,
            stats=stats,
            loss_scale=failure.loss_scale,
        )
        is_training = failure.loss_scale is not None or not self._explores
        self.steps.report(events.no_update if is_training else events.value_read, step)

    def _close(self, learning_rate: float | None = None) -> StepStats:
        """Forget the latest gradients, and return their statistics."""
        latest = self._latest
        stats = StepStats(self.session.steps, latest.loss, latest.norm, None, learning_rate)
        latest.is_open, latest.loss, latest.norm, latest.failure = False, None, None, None
        return stats

    def _count(self, writes: Writes, is_sound: bool) -> None:
        """Count an update that stands, unless it is a spike that the user wants left out."""
        session, steps, weights = self.session, self.steps, writes.weights
        self._last_weights, self._explores = [variable.number for variable in weights], False
        if not self._first_weights:
            self._first_weights = self._last_weights
            session.history.layers = [variable.name or "a variable" for variable in weights]
        updates = session.steps + writes.repeats
        stats = self._close(writes.learning_rate)._replace(step=updates - 1)
        # Two optimizers that take turns, as in a GAN, must not look like one whose weights jump.
        if is_sound and self._last_weights == self._first_weights:
            norms = [writes.norms[variable] for variable in weights]
            stats = stats._replace(weight_norm=math.hypot(*norms), layer_norms=norms)
        if spike := session.alerts.spike_in(stats, (*self._last_weights, *writes.batch_shapes)):
            is_skipped = session.alerts.drops_spikes and writes.repeats == 1
            trace = steps.sound_trace(writes.recording(), stats.step)
            session.alerts.report_spike(spike, trace=trace, skipped=is_skipped)
            if is_skipped:
                recover.undo(writes.before)
                return
        if is_sound:
            steps.live = None
            if session.checker:
                session.checker.offer(steps.sound_trace(writes.recording(), session.steps, exact=False), changed)
        session.events.step_done(stats, updates=updates)


def _was_held_back(writes: Writes, failure: _Failure | None) -> bool:
    """Whether the step wrote its weights only in form, as `tf.cond` or `tf.where` on `is_finite` makes it."""
    checks = writes.checks
    is_suspect = failure is not None and (failure.of_gradients or (checks and checks.tests_values))
    is_suspect = is_suspect or (checks and checks.tests_gradients)
    if not (is_suspect and writes.is_update and writes.repeats <= 1):
        return False
    if any(getattr(writes.before[v], "norm", writes.norms[v]) != writes.norms[v] for v in writes.weights):
        return False  # which spares computing the earlier values again
    return all(np.array_equal(*map(kernels.as_array, (writes.before[v], v.current()))) for v in writes.weights)


def _has_used(writes: Writes, failure: _Failure, spoiled: list[Variable]) -> bool:
    """Whether the failed step's gradients went into an update, or went finite into an accumulator."""
    accumulates = writes.before and not failure.of_gradients and not any(variable.origin for variable in spoiled)
    return writes.uses_gradients and bool(writes.is_update or accumulates)


def _lowered_scale(writes: Writes) -> float | None:
    """The loss scale at which a step was dropped. It is the number that the step made smaller."""
    earlier = ((kernels.as_array(writes.before[variable]), norm) for variable, norm in writes.norms.items())
    return next((float(value) for value, norm in earlier if value.ndim == 0 and 0 < norm < 0.99 * value), None)
