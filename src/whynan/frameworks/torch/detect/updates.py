"""The hooks round `Optimizer.step`, which make the check and hold back a bad update."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.detect.backward_updates import BackwardUpdates
from whynan.frameworks.torch.detect.checks import GRADIENT, LOSS, STATE, Check, Checks
from whynan.frameworks.torch.detect.cost import RecordingCost
from whynan.frameworks.torch.detect.failed_updates import DROPS_THE_STEP, FailedUpdates
from whynan.frameworks.torch.detect.late import LateChecks
from whynan.frameworks.torch.detect.losses import Losses
from whynan.frameworks.torch.detect.peaks import Peaks
from whynan.frameworks.torch.detect.spikes import Spikes
from whynan.frameworks.torch.detect.steps import Steps
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.recorders import Recorders
from whynan.frameworks.torch.record.sites import is_replaying, site_of
from whynan.frameworks.torch.record.snapshot import Snapshot, is_standard, parameters_of
from whynan.frameworks.torch.record.tape import ReachedUpdate, Tape
from whynan.frameworks.torch.recover.recovery import Recovery
from whynan.frameworks.torch.tensors import has_nan, is_finite, is_readable, tensors_in
from whynan.model.state import WeightState
from whynan.model.step import Action
from whynan.runtime.session import Session
from whynan.source import is_user_file

CAPTURED = "what runs inside a captured CUDA graph is not watched, so a NaN there would be missed"
_CHEAP_COPY_ELEMENTS = 2**20
_AFFORDABLE_COPY_ELEMENTS = 2**26  # on the host, in a single step


@dataclass
class _Update:
    optimizer: Optimizer
    was_attached: bool
    check: Check | None = None
    dropped: bool = False
    before: Snapshot | None = None
    # A failed check that the optimizer may deal with by itself, as a line search does, and the state at that time.
    doubt: tuple[Check, Snapshot] | None = None
    has_probed: bool = False  # it has called its closure more than once
    depth: int = 0  # an optimizer may call another's step, or its parent class's


@dataclass(eq=False)
class Updates:
    session: Session
    recorders: Recorders
    checks: Checks
    steps: Steps
    failed: FailedUpdates
    recovery: Recovery
    losses: Losses
    in_backward: BackwardUpdates

    def __post_init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._turns: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._next_turn = itertools.count()
        self._latest: Callable[[], Optimizer | None] = lambda: None
        self._spikes, self._peaks = Spikes(self.session, self.checks, self.steps), Peaks(self.session)
        self._cost = RecordingCost(self.session, self.recorders)
        self.late = LateChecks(self.session, self.checks, self._conclude_late)
        self.under_scaler = False
        self.inside_engine: Callable[[Optimizer], None] | None = None  # takes the place of the hook before a step

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if is_dynamo_compiling():
            compat.leave_compiled_graph()  # as the optimizer is about to, so that the hooks then run uncompiled
        if not self.recorders.active or compat.is_transforming():
            if compat.HAS_CUDA and compat.is_capturing():
                self.session.warn(CAPTURED)
            return None
        if compat.in_backward():
            self.in_backward.before_step(optimizer)
            return None
        recorder = self.recorders.current()
        if recorder.paused or self.session.busy:
            recorder.resume_if_interrupted(sys._getframe(1))
        if self.session.busy:
            if not recorder.redoing_update and is_replaying(sys._getframe(1)):
                raise ReachedUpdate
            return None
        if self.inside_engine:
            self.inside_engine(optimizer)
            return None
        running = recorder.step
        if running and not recorder.attached and _is_nested(sys._getframe(1)):
            running.depth += 1
            return None
        if self.late.pending:
            self.late.settle(wait=True)
        self.steps.announce()
        self.checks.saw_optimizer, recorder.hand_update = True, False
        update = recorder.step = _Update(optimizer, recorder.detach())
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 and callable(args[1]) else None)
        if closure is None:
            self._check(recorder, update, may_be_late=self._latest() is optimizer and not self.under_scaler)
            return None
        watched = self._watched_closure(recorder, update, closure)
        return (args, kwargs | {"closure": watched}) if "closure" in kwargs else ((args[0], watched, *args[2:]), kwargs)

    def _watched_closure(self, recorder: Recorder, update: _Update, closure: Callable[[], Any]) -> Callable[[], Any]:
        def watched() -> Any:
            if update.check is not None:  # LBFGS has moved the weights since the last evaluation
                recorder.cut(keep=False)
            if not recorder.paused:
                recorder.attach()
            loss = closure()
            recorder.detach()
            self._check(recorder, update)
            return loss

        return watched

    def _check(self, recorder: Recorder, update: _Update, may_be_late: bool = False) -> None:
        optimizer, recovery = update.optimizer, self.recovery
        is_probe = update.has_probed = update.check is not None
        try:
            with recorder.working("checking the step"):
                weights = parameters_of(optimizer)
                if (
                    may_be_late
                    and not self._copies.get(optimizer)
                    and self.late.can_read_late(recorder, optimizer, weights)
                ):
                    self.late.begin(recorder, optimizer, weights)
                    self.losses.update_made()
                    return
                peaks = self._peaks.unread(recorder, weights)
                check = update.check = self.checks.check(recorder.tape, optimizer, weights, extras=peaks)
                if recorder.sample:
                    self._peaks.review(recorder, peaks, check.extras)
                if self.under_scaler:
                    check.leave_overflow_to_scaler()
                if check.symptoms:
                    recorder.include_running_call()
                    self._hold_back(update, check, is_probe)
                else:
                    if self.session.checker:
                        recorder.include_running_call()
                        self.failed.offer(check)
                    if recovery.dropped_step and not check.gradient_norms:
                        update.dropped = True  # another optimizer of the step that was dropped
                        recovery.hold(optimizer)
                    elif not is_probe and self._spikes.must_drop(check, optimizer):
                        update.dropped = True
                        recovery.drop_step(check.tape, check.weights, optimizer)
                if not update.dropped:
                    recovery.before_update(optimizer)
                    if optimizer not in self._copies:
                        self._copies[optimizer] = _is_worth_a_copy(optimizer, check.weights)
                    if update.before is None and (self._copies[optimizer] or self._is_one_to_copy(optimizer, check)):
                        update.before = Snapshot(optimizer, on_cpu=not self._copies[optimizer])
        except BaseException:
            self._end(recorder, update, cut=True)
            raise

    def _is_one_to_copy(self, optimizer: Optimizer, check: Check) -> bool:
        """A library's first update may take a course of its own. And under `whynan rerun`, time matters little."""
        is_due = check.is_first or self.session.options.start_from
        return bool(is_due) and not is_standard(optimizer) and _is_affordable(check)

    def _conclude_late(self, recorder: Recorder, optimizer: Optimizer, check: Check) -> None:
        """The device has made the update by now, unless a gradient was not finite."""
        if check.symptoms:
            state = WeightState.SPOILED if STATE in check.symptoms else WeightState.INTACT
            self.failed.before_update(check, optimizer, state)
        else:
            self._spikes.must_drop(check, optimizer)
        if GRADIENT in check.symptoms:
            return
        if spoiled := self.checks.finish_update(optimizer, check, optimizer, read_now=False):
            self.failed.after_update(check, optimizer, None, written=spoiled)

    def _hold_back(self, update: _Update, check: Check, is_probe: bool) -> None:
        optimizer = update.optimizer
        if self.under_scaler and check.can_be_skipped_by_scaler:
            update.dropped = True  # a fused optimizer, which skips this update by itself
        elif (is_probe or self._may_deal_with(optimizer, check)) and not (check.has_reached_state or check.ranks):
            update.doubt = update.doubt or (check.as_it_is(), Snapshot(optimizer, on_cpu=True))
        else:
            state = self._weight_state(optimizer, check.tape)
            update.dropped = self.failed.before_update(check, optimizer, state, self.under_scaler) in DROPS_THE_STEP

    def _may_deal_with(self, optimizer: Optimizer, check: Check) -> bool:
        """Whether to let the optimizer try. PyTorch's own pass a NaN on, and another may skip it or clean it."""
        is_open = GRADIENT in check.symptoms and not is_standard(optimizer) and not self.session.mends_steps
        return is_open and _is_affordable(check)

    def _weight_state(self, optimizer: Optimizer, tape: Tape) -> WeightState:
        """Whether another optimizer of the same model has had its turn in this step."""
        latest = self._latest()
        if latest is None or self._turns[latest] >= self._turns.get(optimizer, sys.maxsize):
            return WeightState.INTACT
        theirs = set(map(id, parameters_of(latest)))
        takes_part = not tape.backwards or any(id(tensor) in theirs for tensor in tape.outside_tensors())
        is_successor = not theirs.isdisjoint(map(id, parameters_of(optimizer)))
        return WeightState.PARTLY_UPDATED if takes_part and not is_successor else WeightState.INTACT

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.session.busy:
            return
        if compat.in_backward() or self.inside_engine:
            self.recovery.after_update(optimizer)
            return
        recorder = self.recorders.current()
        update = recorder.step
        if update is None:
            return
        if update.depth:
            update.depth -= 1
            return
        check = update.check
        scaler_skipped = self.under_scaler and check is not None and check.can_be_skipped_by_scaler
        try:
            with recorder.working("checking the new weights"):
                if update.doubt:
                    self._review_doubt(recorder, update, *update.doubt)
                self.recovery.after_update(optimizer)
                if self.late.pending:
                    self.late.update_ended()
                    self._peaks.step_ended(recorder)
                if check and not update.dropped:
                    self._check_new_weights(recorder, update, check)
        finally:
            self._end(recorder, update, cut=not scaler_skipped)

    def _review_doubt(self, recorder: Recorder, update: _Update, check: Check, before: Snapshot) -> None:
        """See what the optimizer has made of the value: passed it on, left the step out, or made a finite update."""
        state = [tensor for tensor in tensors_in(update.optimizer.state) if is_readable(tensor)]
        if not all(map(is_finite, check.weights)) or any(map(has_nan, state)):
            self.resolve_doubt(recorder)
        elif update.has_probed:
            return  # a line search has backed off
        elif before.has_same_weights():
            update.dropped = True
            self.failed.without_update(check, None)
        elif LOSS in check.symptoms:
            check.symptoms = frozenset({LOSS})
            self.failed.before_update(check, update.optimizer)

    def resolve_doubt(self, recorder: Recorder) -> None:
        """The optimizer has not dealt with the value, so go back to where it first came up."""
        update = recorder.step
        if update and update.doubt:
            (check, before), optimizer, after = update.doubt, update.optimizer, Snapshot(update.optimizer, on_cpu=True)
            before.restore()
            action = self.failed.before_update(check, optimizer, WeightState.RESTORED, scaled=True)
            update.check, update.dropped = check, action in DROPS_THE_STEP
            if not update.dropped and action is not Action.STOP:
                after.restore()

    def _end(self, recorder: Recorder, update: _Update, cut: bool) -> None:
        recorder.step = None
        if cut:
            recorder.cut(keep=not update.dropped)
        if update.was_attached and recorder.active:
            recorder.attach()

    def _check_new_weights(self, recorder: Recorder, update: _Update, check: Check) -> None:
        optimizer, before = update.optimizer, update.before
        if optimizer not in self._turns:
            self._turns[optimizer] = next(self._next_turn)
        self._latest = weakref.ref(optimizer)
        if not (spoiled := self.checks.finish_update(optimizer, check, optimizer, read_now=before is not None)):
            self.losses.update_made()
            self.recovery.update_made()
            self._peaks.step_ended(recorder)
            self._cost.step_ended()
            return
        from whynan.frameworks.torch.replay.failure import Update

        recorder.include_running_call()
        recorder.redoing_update = True
        try:
            made = Update(optimizer, site_of(sys._getframe()), before)
            self.failed.after_update(check, optimizer, before.restore if before else None, written=spoiled, update=made)
        finally:
            recorder.redoing_update = False


def _is_affordable(check: Check) -> bool:
    return sum(weight.numel() for weight in check.weights) <= _AFFORDABLE_COPY_ELEMENTS


def _is_nested(frame: Any) -> bool:
    """Whether another `step` is still running. One that raised never got to its closing hook."""
    wrapper, frame = frame.f_code, frame.f_back
    while frame is not None and frame.f_code is not wrapper:
        frame = frame.f_back
    return frame is not None


def _is_worth_a_copy(optimizer: Optimizer, weights: list[torch.Tensor]) -> bool:
    """Whether to keep the weights so that the update can be undone: its epsilon is 0, or it is small and home-made."""
    is_home_made = is_user_file(getattr(_code_of_step(type(optimizer)), "co_filename", "<builtin>"))
    if is_home_made and sum(weight.numel() for weight in weights) <= _CHEAP_COPY_ELEMENTS:
        return True
    half = any(weight.dtype == torch.float16 for weight in weights)
    smallest = 2.0**-25 if half else 1e-38
    return any(isinstance(eps := group.get("eps"), int | float) and eps < smallest for group in optimizer.param_groups)


def _code_of_step(kind: Any) -> object:
    return getattr(inspect.unwrap(kind.step), "__code__", None)


compat.never_compile(Updates.before_step, nor_callees=True)
compat.never_compile(Updates.after_step, nor_callees=True)
