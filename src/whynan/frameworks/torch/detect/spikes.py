"""Shows each sound step to the spike detector before its update, while its loss is at hand and it can be dropped."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from whynan.frameworks.torch.detect.checks import Check, Checks
from whynan.frameworks.torch.detect.steps import Steps
from whynan.frameworks.torch.record.sites import ModuleNames
from whynan.runtime.session import Session


class Spikes:
    def __init__(self, session: Session, checks: Checks, steps: Steps) -> None:
        self._session, self._checks, self._steps = session, checks, steps
        self._earlier: weakref.WeakKeyDictionary[Optimizer, tuple[object, list[float]]] = weakref.WeakKeyDictionary()

    def must_drop(self, check: Check, optimizer: Optimizer) -> bool:
        session, tape = self._session, check.tape
        token, before = self._earlier.get(optimizer) or (object(), [])
        # The loss of a much smaller batch, such as an epoch's last, is noisier than the others.
        stream = token, (tape.batch_size or 0).bit_length()
        spike = session.alerts.spike_in(self._checks.stats(check, optimizer), stream)
        self._earlier[optimizer] = token, before if spike else check.gradient_norms
        drops = session.alerts.drops_spikes and self._on_any_rank(check, spike is not None)
        if spike:
            trace = None if self._steps.is_light else self._steps.record(tape, marks=tape.loss_marks()).passive_trace
            session.alerts.report_spike(spike, trace=trace, gradients=lambda: _named(check, before), skipped=drops)
        return drops

    def _on_any_rank(self, check: Check, here: bool) -> bool:
        """Ranks must drop a step together, so one that cannot confer drops none."""
        if check.ranks is None:
            return here and self._session.rank is None
        return bool(check.ranks.meet(here or None)) and not check.ranks.lost


def _named(check: Check, before: list[float]) -> list[tuple[str, float, float]]:
    names = {id(tensor): name for name, tensor, _ in ModuleNames(check.tape.models()).tensors}
    weights = [weight for weight in check.weights if weight.grad is not None]
    if not len(weights) == len(before) == len(check.gradient_norms):
        return []
    labels = [names.get(id(weight), f"parameter {position}") for position, weight in enumerate(weights)]
    return list(zip(labels, check.gradient_norms, before, strict=True))
