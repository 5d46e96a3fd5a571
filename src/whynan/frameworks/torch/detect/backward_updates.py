"""Optimizers that step inside the backward pass, each as soon as its own gradients are ready."""

from __future__ import annotations

import math

import torch
from torch.optim import Optimizer

from whynan.frameworks.torch.detect.checks import Checks
from whynan.frameworks.torch.detect.failed_updates import DROPS_THE_STEP, FailedUpdates
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.frameworks.torch.recover.recovery import Recovery
from whynan.frameworks.torch.tensors import norms
from whynan.model.state import WeightState
from whynan.runtime.session import Session


class BackwardUpdates:
    """A step cannot be run again from inside its backward pass. So updates are held back until that has ended."""

    def __init__(self, session: Session, checks: Checks, failed: FailedUpdates, recovery: Recovery) -> None:
        self._session, self._checks, self._failed, self._recovery = session, checks, failed, recovery
        self.weights: list[torch.Tensor] = []
        self._seen: list[torch.Tensor] = []
        self._norms: list[float] = []
        self._state = WeightState.INTACT

    def before_step(self, optimizer: Optimizer) -> None:
        if self._session.busy:
            return
        with self._session.guard("checking an update inside the backward pass"):
            weights = [weight for weight in parameters_of(optimizer) if weight.grad is not None]
            self._seen += weights
            self._norms += norms([weight.grad for weight in weights])
            if math.isfinite(sum(self._norms)):
                self._state = WeightState.PARTLY_UPDATED
            elif self._session.protects_weights:
                self._recovery.hold(optimizer)
            else:
                self._state = WeightState.SPOILED

    def after_backward(self, recorder: Recorder) -> None:
        if not self._seen:
            return
        gradients = list(torch.tensor(self._norms, dtype=torch.float64, device="cpu"))  # their own are cleared by now
        state, dropped = self._state, False
        self.weights, self._seen, self._norms, self._state = self._seen, [], [], WeightState.INTACT
        self._checks.saw_optimizer = True
        try:
            check = self._checks.check(recorder.tape, self, self.weights, gradients)
            if check.symptoms:
                dropped = self._failed.before_update(check, None, state, scaled=True) in DROPS_THE_STEP
            if not dropped and (spoiled := self._checks.finish_update(self, check, None, read_now=False)):
                self._failed.after_update(check, None, None, written=spoiled)
            self._recovery.update_made()
        finally:
            recorder.cut(keep=not dropped)
