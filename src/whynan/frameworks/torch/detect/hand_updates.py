"""Programs with no optimizer. Their update begins with the first write to a parameter after a backward pass."""

from __future__ import annotations

import math
from typing import Any

import torch

from whynan.frameworks.torch.detect.checks import LOSS, Check, Checks
from whynan.frameworks.torch.detect.failed_updates import FailedUpdates
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.recover.recovery import Recovery
from whynan.frameworks.torch.tensors import is_finite, is_readable, is_trainable, tensors_in
from whynan.model.state import State, WeightState
from whynan.model.step import Action, Step
from whynan.runtime.session import Session
from whynan.source import here

_LONGEST_TRAJECTORY = 1024  # of a sampler, which only then rejects it
_REBOUND = "the program makes new weight tensors in each step, so whynan cannot hold an update back"


class HandUpdates:
    def __init__(self, session: Session, checks: Checks, failed: FailedUpdates, recovery: Recovery) -> None:
        self._session, self._checks, self._failed, self._recovery = session, checks, failed, recovery
        self.weights: list[torch.Tensor] = []
        self._rebound: list[torch.Tensor] = []
        self._check: Check | None = None
        self._unreported: Check | None = None  # a failed check, for as long as all that is written is finite
        self._first_write = 0
        self._dropped = False
        self._trajectory = _Trajectory(session)

    def before_write(self, recorder: Recorder, operands: Any) -> None:
        """A parameter is about to be changed by these operands.

        The program may clean its gradients on the way. So after a failed check, each write is copied and let through
        until one would bring in a non-finite value. The earlier ones are taken back then.
        """
        writes, check = recorder.tape.writes, self._begin(recorder)
        if check and check.symptom:
            self._unreported, self._first_write, writes.budget = check.as_it_is(), len(writes.undo), math.inf
        check = self._unreported
        if check is None:
            return
        cannot_wait = check.ranks or check.has_reached_state or self._session.mends_steps
        if not cannot_wait and all(map(is_finite, filter(is_readable, tensors_in(operands)))):
            return
        self._unreported = None
        try:
            self._dropped = self._failed.before_update(check, None) is Action.SKIP
        except BaseException:
            writes.take_back(self._first_write)
            recorder.hand_update = False
            recorder.cut(keep=False)
            raise

    def _begin(self, recorder: Recorder) -> Check | None:
        """Make the check, if this is the start of an update."""
        tape = recorder.tape
        if recorder.hand_update or not tape.backwards or self._checks.saw_optimizer:
            return None
        self.weights = [t for t in tape.outside_tensors() if is_trainable(t) and is_readable(t)]
        self._check = self._checks.check(tape, self, self.weights)
        self._rebound, self._dropped, recorder.hand_update = [], False, True
        if self._session.checker and not self._check.symptom:
            self._failed.offer(self._check)
        return self._check

    def after_write(self, recorder: Recorder) -> None:
        """The program cannot be kept from writing in a dropped step, so each write is taken back at once."""
        if self._dropped:
            recorder.tape.writes.take_back()

    def after_requires_grad(self, recorder: Recorder, tensor: torch.Tensor) -> None:
        """`w = (w - rate * w.grad).requires_grad_()` is an update too, though it writes to nothing."""
        if is_trainable(tensor) and recorder.module is None and not self._is_no_update(recorder.tape, tensor):
            self._begin(recorder)
            if recorder.hand_update:
                self._rebound.append(tensor)

    def _is_no_update(self, tape: Tape, tensor: torch.Tensor) -> bool:
        """Beside an optimizer, a tensor that owes nothing to a gradient is an input, as in a pipeline's stage."""
        if self._checks.saw_optimizer or not self._checks.created_at:
            return self._checks.saw_optimizer
        return not any(call.name == "grad" for call in tape.calls_behind(tape.pack(tensor)))

    def end(self, recorder: Recorder) -> None:
        """The next forward pass has begun, or the program is ending."""
        check, unreported = self._check, self._unreported
        recorder.hand_update, self._check, self._unreported = False, None, None
        assert check is not None
        check.is_late = True
        try:
            if unreported:  # only finite values were written
                check.symptoms = unreported.symptoms = unreported.symptoms & {LOSS}
            if unreported and unreported.symptoms:
                self._failed.before_update(unreported, None)
            if not self._dropped:
                self._check_new_weights(check)
        finally:
            self.weights = self._rebound or self.weights
            recorder.cut()

    def _check_new_weights(self, check: Check) -> None:
        spoiled = [tensor for tensor in self._rebound if not is_finite(tensor)]
        if self._rebound and (check.symptom or spoiled):
            self._trajectory.went_wrong(self._describe(check, spoiled))
            return
        self._trajectory.recovered()
        if spoiled := self._checks.finish_update(self, check, None, read_now=False):
            writes = check.tape.writes
            self._failed.after_update(check, None, writes.take_back if writes.can_be_undone else None, written=spoiled)
        else:
            self._recovery.update_made()

    def end_if_sound(self, recorder: Recorder) -> None:
        """The model is being freed. A stop cannot be raised from there, so anything else waits for the next check."""
        assert self._check is not None
        if not (self._check.symptom or self._rebound) and all(map(is_finite, self.weights)):
            self.end(recorder)
            self.weights = []

    def _describe(self, check: Check, spoiled: list[torch.Tensor]) -> Step:
        if check.symptom:
            recording = self._failed.record(check)
        else:
            marks = check.tape.loss_marks()
            recording = self._failed.steps.record(check.tape, marks=marks, weights=check.weights, written=spoiled)
        state = State(WeightState.SPOILED if spoiled else WeightState.INTACT, detail=_REBOUND)
        return self._failed.describe(check, recording, None, non_finite=("new state",), state=state, location=here())

    def finish(self, recorder: Recorder) -> None:
        if recorder.hand_update:
            self.end(recorder)
        if self._trajectory.finish():
            recorder.tape.is_reported = True  # its losses belong to the same trajectory


class _Trajectory:
    """Steps in a row that made new, non-finite weight tensors.

    The old tensors are untouched. Gradient descent never goes back to them and a sampler does, so only time can tell.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._first: Step | None = None
        self._length = 0

    def went_wrong(self, step: Step) -> None:
        self._first, self._length = self._first or step, self._length + 1
        if self._length == _LONGEST_TRAJECTORY:
            self._session.events.update(self._first)

    def recovered(self) -> None:
        self._first, self._length = None, 0

    def finish(self) -> bool:
        """Report the trajectory that the program has ended on. Returns whether there is one."""
        if self._first and self._length < _LONGEST_TRAJECTORY:
            self._first.repeats = self._length
            self._session.events.value_read(self._first)
        return self._first is not None
