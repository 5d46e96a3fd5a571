"""GradScaler: its routine skips are no symptom, but a step with no gradients or a collapsing scale is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.detect.checks import GRADIENT, LOSS
from whynan.frameworks.torch.detect.updates import Updates
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.sites import Site, locations, site_of
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.frameworks.torch.record.tape import Call, Tape, outside_tensors_of
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, Location
from whynan.model.step import Step
from whynan.source import here

if TYPE_CHECKING:
    from whynan.causes.no_gradients import ScalerFacts


class _Error(NamedTuple):
    """An assertion of the scaler's that has failed. The program may catch it, so it is only explained at the end."""

    error: AssertionError
    scaler: Any
    optimizer: Any
    tape: Tape
    location: Location | None


class Scaling:
    def __init__(self, updates: Updates) -> None:
        self._updates, self._session, self._steps = updates, updates.session, updates.steps
        self._recorders, self._losses = updates.recorders, updates.losses
        self._scaled_at: Site | None = None
        self._error: _Error | None = None

    def scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        recorder = self._recorders.current()
        if scaler.is_enabled() and isinstance(outputs, torch.Tensor) and not recorder.paused:
            with recorder.working("noting the unscaled loss"):
                self._scaled_at = site_of(sys._getframe())
                if outputs.numel() == 1:
                    self._losses.after_scale(recorder, outputs)
        return original(scaler, outputs)

    def step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        recorder, updates = self._recorders.current(), self._updates
        if not scaler.is_enabled() or recorder.paused:
            return original(scaler, optimizer, *args, **kwargs)
        self._steps.announce()
        if self._losses.backward_was_unscaled:
            with recorder.working("checking the loss scale"):
                self._report_unscaled(recorder, scaler, optimizer)
        tape = recorder.tape
        updates.under_scaler = True
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        except AssertionError as error:
            with recorder.working("noting the scaler's error"):
                self._error = _Error(error, scaler, optimizer, recorder.tape.as_it_is(), here())
            raise
        finally:
            updates.under_scaler = False
        if recorder.tape is tape:  # an update would have ended it
            with recorder.working("checking a skipped step"):
                try:
                    self._after_skip(recorder, scaler, optimizer)
                finally:
                    recorder.cut()
        return result

    def update(self, original: Callable[..., Any], scaler: Any, new_scale: Any = None) -> None:
        recorder, recovery = self._recorders.current(), self._updates.recovery
        dropped, recovery.dropped_step = recovery.dropped_step, False
        was_paused, recorder.paused = recorder.paused, True
        try:
            if dropped and scaler.is_enabled() and new_scale is None:
                compat.end_scaler_step_unchanged(scaler)
            else:
                original(scaler, new_scale)
        finally:
            recorder.paused = was_paused

    def _after_skip(self, recorder: Recorder, scaler: Any, optimizer: Any) -> None:
        updates, tape = self._updates, recorder.tape
        recorder.include_running_call()
        check = updates.checks.check(tape, optimizer, parameters_of(optimizer))
        check.leave_overflow_to_scaler()
        # Where whynan is to mend steps, it drops one with a bad loss itself, which leaves the scale as it was.
        if check.has_reached_state or (LOSS in check.symptoms and self._session.mends_steps):
            updates.failed.before_update(check, optimizer, scaled=True)
            updates.recovery.after_update(optimizer)
            return
        scale = scaler.get_scale()

        def note_scale(diagnosis: Diagnosis) -> Diagnosis:
            diagnosis.finding.notes.append(f"the scaler skipped the step, at a loss scale of {scale:g}.")
            return diagnosis

        step = updates.failed.describe(check, updates.failed.record(check), optimizer, refine=note_scale)
        step.symptom, step.loss_scale = check.symptom or GRADIENT, scale
        step.stats = step.stats if LOSS in check.symptoms else None
        self._session.events.no_update(step)

    def _report_unscaled(self, recorder: Recorder, scaler: Any, optimizer: Any) -> None:
        """The scaler is about to divide gradients that were never scaled."""
        from whynan.causes.no_gradients import unscaled_backward

        self._losses.backward_was_unscaled = False
        if scaler.get_scale() != 1:
            tape, location = recorder.tape.as_it_is(), here()
            finding = unscaled_backward(self._facts(tape, tape.calls, optimizer, location), scaler.get_scale())
            self._session.events.misuse(self._describe(tape, finding))

    def explains(self, error: BaseException) -> bool:
        """Report the scaler's own error, if the program has ended on it."""
        from whynan.causes.no_gradients import no_gradients, unscaled_backward
        from whynan.frameworks.torch.replay.expansion import op_by_op

        if self._error is None or self._error.error is not error:
            return False
        _, scaler, optimizer, tape, location = self._error
        never_scaled = "_scale is None" in str(error)
        if not never_scaled and "No inf checks" not in str(error):
            return False
        if self._steps.is_light:  # the reason can only be read from the ops
            self._session.events.death(
                self._steps.describe(self._steps.record(tape), "the loss scaler raised an error")
            )
            return True
        calls = op_by_op(tape)
        if tape.previous and not tape.model_calls and not tape.has_backward():  # another optimizer has just stepped
            calls = op_by_op(tape.previous) + calls
        facts = self._facts(tape, calls, optimizer, location)
        finding = (
            unscaled_backward(facts, scaler.get_scale()) if never_scaled and facts.backward_ran else no_gradients(facts)
        )
        self._add_patch(finding, self._error)
        self._session.events.death(self._describe(tape, finding))
        return True

    def _describe(self, tape: Tape, finding: Finding) -> Step:
        return self._steps.describe(self._steps.record(tape), finding.title, finding=finding, passive_trace=None)

    def _add_patch(self, finding: Finding, failed: _Error) -> None:
        from whynan.causes.no_gradients import propose
        from whynan.frameworks.torch.replay.trial import TorchTrial

        with self._session.guard("trying a patch"):
            weights = parameters_of(failed.optimizer)
            replay = self._steps.record(failed.tape, weights=weights, marks=failed.tape.loss_marks()).failure.replay
            trial = TorchTrial(replay, weights=weights)
            finding.fixes = propose(finding, trial, failed.location, failed.scaler.get_scale())

    def _facts(self, tape: Tape, calls: list[Call], optimizer: Any, stepped_at: Location | None) -> ScalerFacts:
        from whynan.causes.no_gradients import ScalerFacts

        own = {id(weight): weight for weight in parameters_of(optimizer)}
        differentiable = [call for call in calls if call.grad_enabled and not call.kind & kinds.CLEARS]
        used = {id(tensor): tensor for tensor in outside_tensors_of(differentiable)}
        backward = max((i for i, call in enumerate(calls) if call.kind & kinds.BACKWARD), default=None)

        def line_of(wanted: Callable[[Any], bool], among: list[Any]) -> Location | None:
            return next((locations(call.site)[0] for call in reversed(among) if wanted(call)), None)

        before, after = (calls, []) if backward is None else (calls[: backward + 1], calls[backward + 1 :])
        return ScalerFacts(
            step=tape.step,
            framework=self._steps.framework,
            optimizer=type(optimizer).__name__,
            parameters=len(own),
            trainable=sum(weight.requires_grad for weight in own.values()),
            in_graph=len(own.keys() & used.keys()),
            others_with_gradients=sum(
                isinstance(t, torch.nn.Parameter) and t.grad is not None for key, t in used.items() if key not in own
            ),
            backward_ran=backward is not None,
            stepped_before=any(optimizer.state.values()),
            stepped_at=stepped_at,
            created_at=locations(self._updates.checks.created_at.get(optimizer))[0],
            scaled_at=locations(self._scaled_at)[0],
            backward_at=line_of(lambda call: call.kind & kinds.BACKWARD, before),
            cleared_at=line_of(lambda call: call.kind & kinds.CLEARS, after),
            detached_at=line_of(lambda call: call.name in ("detach", "data", "requires_grad_"), before),
        )
