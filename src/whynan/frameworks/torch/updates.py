"""The once-a-step check, made from the hooks round `Optimizer.step`."""

from __future__ import annotations

import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from whynan.frameworks.torch import private
from whynan.frameworks.torch.losses import NOT_FINITE
from whynan.frameworks.torch.ranks import Ranks
from whynan.frameworks.torch.sites import Site, site_of
from whynan.frameworks.torch.snapshot import Snapshot, parameters_of
from whynan.frameworks.torch.tensors import norms
from whynan.history import StepStats
from whynan.source import is_user_file

if TYPE_CHECKING:
    from whynan.frameworks.torch.monitor import Monitor
    from whynan.frameworks.torch.recorder import Recorder

SYMPTOMS = (NOT_FINITE, "a running statistic is not finite", "a gradient is not finite")
_WEIGHTS_EVERY = 16
_BOUNDED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)  # modest gradients give them modest updates
_MODEST = 1e8
_CHEAP_COPY_ELEMENTS = 2**20


class ReachedUpdate(Exception):
    """Ends the replay of a compiled training step where the live one tripped."""


@dataclass
class Check:
    """The outcome of the one read before an update."""

    weights: list[torch.Tensor]
    ranks: Ranks | None
    loss: float | None = None
    gradient_norms: list[float] = field(default_factory=list)
    symptom: str | None = None  # the gravest on any rank
    own_symptom: str | None = None
    is_first: bool = False
    read_weights: bool = False

    @property
    def only_gradients(self) -> bool:
        return self.symptom == SYMPTOMS[-1]


@dataclass
class _Step:
    optimizer: Optimizer
    was_attached: bool
    check: Check | None = None
    dropped: bool = False
    before: Snapshot | None = None
    depth: int = 0  # an optimizer may call another's step, or its parent class's


class Updates:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._session = monitor.session
        self.created_at: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self._weight_norms: weakref.WeakKeyDictionary[Any, list[float]] = weakref.WeakKeyDictionary()
        self._last_gradient_norm = self._usual_gradient_norm = 0.0
        self._ranks: weakref.WeakKeyDictionary[Any, Ranks | None] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self.under_scaler = False
        self.seen_optimizer = False

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if is_dynamo_compiling():
            private.leave_compiled_graph()  # as the optimizer is about to, so that the hooks then run uncompiled
        if not self._monitor.active or private.in_backward():
            return None
        recorder = self._monitor.recorder()
        if self._session.busy:
            if recorder.paused and not recorder.redoing_update:
                raise ReachedUpdate
            return None
        running = recorder.step
        if running and not recorder.attached and _is_nested(sys._getframe(1)):
            running.depth += 1
            return None
        self._monitor.announce()
        self.seen_optimizer, self._monitor.hand_update = True, False
        step = recorder.step = _Step(optimizer, recorder.detach())
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 and callable(args[1]) else None)
        if closure is None:
            self._check_step(recorder, step)
            return None
        watched = self._watched_closure(recorder, step, closure)
        return (args, kwargs | {"closure": watched}) if "closure" in kwargs else ((args[0], watched, *args[2:]), kwargs)

    def _watched_closure(self, recorder: Recorder, step: _Step, closure: Callable[[], Any]) -> Callable[[], Any]:
        def watched() -> Any:
            if step.check is not None:  # LBFGS has moved the weights since the last evaluation
                recorder.cut(keep=False)
            if not recorder.paused:
                recorder.attach()
            loss = closure()
            recorder.detach()
            self._check_step(recorder, step)
            return loss

        return watched

    def _check_step(self, recorder: Recorder, step: _Step) -> None:
        optimizer, recovery = step.optimizer, self._monitor.recovery
        try:
            with self._monitor.working(recorder, "checking the step"):
                step.check = check = self.check(recorder, optimizer, parameters_of(optimizer))
                if check.only_gradients and self.under_scaler:
                    step.dropped = True  # a fused optimizer, which skips this update by itself
                elif check.symptom:
                    step.dropped = self._monitor.trips.before_update(recorder, check, optimizer) in ("skip", "rollback")
                elif recovery.dropped_step and not check.gradient_norms:
                    step.dropped = True  # another optimizer of the step that was dropped
                    recovery.hold_schedulers(optimizer)
                if not step.dropped:
                    recovery.before_update(optimizer)
                    if optimizer not in self._copies:
                        self._copies[optimizer] = _is_worth_a_copy(optimizer, check.weights)
                    if step.before is None and self._copies[optimizer]:
                        step.before = Snapshot(optimizer)
        except BaseException:
            self._end(recorder, step, cut=True)
            raise

    def check(self, recorder: Recorder, owner: Any, weights: list[torch.Tensor]) -> Check:
        """Read the loss, the gradients and the running statistics, all in one transfer."""
        tape = recorder.tape
        if owner not in self._ranks:
            self._ranks[owner] = Ranks.sharing(weights, tape, self._session)
        ranks = self._ranks[owner]
        check = Check(weights, ranks if ranks and ranks.step_together(tape) else None)
        losses = [value for _, value in tape.losses]
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        gradients = gradients or [value for _, value in tape.gradients]
        check.is_first = owner not in self._weight_norms
        unread = weights if check.is_first or self._weights_are_due() else []
        tensors = [*losses, *gradients, *tape.statistics]
        watched, vote = len(tensors), check.ranks and check.ranks.any_not_finite

        def extra(stacked: torch.Tensor) -> list[torch.Tensor]:
            signed = [loss.real.reshape(1).to(stacked.device) for loss in losses[-1:] if type(loss) is torch.Tensor]
            return [*signed, vote(stacked[:watched])] if vote else signed

        stored = [contents for _, contents in tape.stored]
        found = norms([*tensors, *unread, *stored] or weights[:1], extra)
        rest = watched + len(unread)
        if unread:
            self._weight_norms[owner], check.read_weights = found[watched:rest], True
        check.gradient_norms = found[len(losses) : len(losses) + len(gradients)]
        if losses:
            sign = found[rest + len(stored)] if type(losses[-1]) is torch.Tensor else 1.0
            check.loss = math.copysign(sum(found[: len(losses)]) / len(losses), sign)
        if not math.isfinite(sum(found[:watched])):
            parts = found[: len(losses)], found[watched - len(tape.statistics) : watched], check.gradient_norms
            failing = (name for name, part in zip(SYMPTOMS, parts, strict=True) if not all(map(math.isfinite, part)))
            check.symptom = check.own_symptom = next(failing, None)
        if check.ranks and found[-1]:
            symptoms = set(check.ranks.gather(check.symptom).values())
            check.symptom = next((symptom for symptom in SYMPTOMS if symptom in symptoms), None)
        if stored and not check.symptom:
            self._monitor.origins.explain_stores(tape, found[rest : rest + len(stored)])
        if check.symptom and not unread and not (check.only_gradients and self.under_scaler):
            self._weight_norms[owner], check.read_weights = norms(weights), True
        return check

    def _weights_are_due(self) -> bool:
        """The history needs the weights' norms only now and then, until the gradients begin to grow."""
        step = self._session.steps
        return (
            step % _WEIGHTS_EVERY < 2
            or step < _WEIGHTS_EVERY
            or self._last_gradient_norm > 3 * self._usual_gradient_norm
        )

    def stats(self, check: Check, optimizer: Optimizer | None) -> StepStats:
        layers = [norm for own in self._weight_norms.values() for norm in own] if check.read_weights else ()
        rate = optimizer.param_groups[0].get("lr") if optimizer else None
        return StepStats(
            self._session.steps,
            check.loss,
            math.hypot(*check.gradient_norms) if check.gradient_norms else None,
            math.hypot(*layers) if layers else None,
            rate if isinstance(rate, int | float) else None,
            layers,
        )

    def forget_weight_norms(self) -> None:
        self._weight_norms.clear()

    def numbered_weights(self) -> Iterator[tuple[torch.Tensor, str]]:
        """The weights behind `StepStats.layer_norms`, each with a name for when it is in no module."""
        for owner in self._weight_norms:
            weights = parameters_of(owner) if isinstance(owner, Optimizer) else owner.weights
            yield from ((weight, f"parameter {position}") for position, weight in enumerate(weights))

    def check_skipped_by_scaler(self, recorder: Recorder, optimizer: Optimizer) -> bool:
        """Returns whether more than the scaled gradients was at fault."""
        check = self.check(recorder, optimizer, parameters_of(optimizer))
        if not check.symptom or check.only_gradients:
            return False
        self.under_scaler = True
        try:
            self._monitor.trips.before_update(recorder, check, optimizer)
        finally:
            self.under_scaler = False
        return True

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._session.busy or private.in_backward():
            return
        recorder = self._monitor.recorder()
        step = recorder.step
        if step is None:
            return
        if step.depth:
            step.depth -= 1
            return
        scaler_skipped = step.dropped and step.check is not None and step.check.only_gradients and self.under_scaler
        try:
            with self._monitor.working(recorder, "checking the new weights"):
                self._monitor.recovery.after_update(optimizer)
                if step.check and not step.dropped:
                    self._check_new_weights(recorder, step, step.check)
        finally:
            self._end(recorder, step, cut=not scaler_skipped)

    def _end(self, recorder: Recorder, step: _Step, cut: bool) -> None:
        recorder.step = None
        if cut:
            recorder.cut(keep=not step.dropped)
        if step.was_attached and self._monitor.active:
            recorder.attach()

    def _check_new_weights(self, recorder: Recorder, step: _Step, check: Check) -> None:
        spoiled = self.finish_update(step.optimizer, check, step.optimizer, read_now=step.before is not None)
        if spoiled:
            from whynan.frameworks.torch.failure import Update

            undo = step.before.restore if step.before else None
            update = Update(step.optimizer, site_of(sys._getframe()), step.before)
            self._monitor.trips.after_update(recorder, check, step.optimizer, undo, written=spoiled, update=update)

    def finish_update(
        self, owner: Any, check: Check, optimizer: Optimizer | None, read_now: bool
    ) -> list[torch.Tensor]:
        """Count the update, unless it made finite weights non-finite. Returns those."""
        stats, weights = self.stats(check, optimizer), check.weights
        size = stats.gradient_norm or 0.0
        if math.isfinite(size):
            self._last_gradient_norm = size
            self._usual_gradient_norm += (
                0.05 * (size - self._usual_gradient_norm) if self._usual_gradient_norm else size
            )
        if weights and (read_now or check.is_first or not _is_sure_to_stay_finite(optimizer, stats, weights)):
            before, after = self._weight_norms.get(owner, ()), norms(weights)
            if not math.isfinite(sum(after)) and not check.symptom:
                changes = zip(weights, before, after, strict=False)
                if spoiled := [w for w, old, new in changes if math.isfinite(old) and not math.isfinite(new)]:
                    return spoiled
            self._weight_norms[owner] = after
        self._session.step_done(stats)
        self._monitor.losses.update_made()
        self._monitor.recovery.update_made()
        return []


def _is_sure_to_stay_finite(optimizer: Optimizer | None, stats: StepStats, weights: list[torch.Tensor]) -> bool:
    """Whether the new weights need no check, which on an accelerator would be a second wait."""
    sizes = (stats.gradient_norm or 0.0, stats.weight_norm or 0.0, stats.learning_rate or 0.0)
    return type(optimizer) in _BOUNDED and sum(sizes) < _MODEST and weights[0].dtype != torch.float16


def _is_nested(frame: Any) -> bool:
    """Whether another `step` is still running. One that raised never got to its closing hook."""
    wrapper, frame = frame.f_code, frame.f_back
    while frame is not None and frame.f_code is not wrapper:
        frame = frame.f_back
    return frame is not None


def _is_worth_a_copy(optimizer: Optimizer, weights: list[torch.Tensor]) -> bool:
    """Whether to keep the weights so that the update can be undone: its epsilon is 0, or it is small and home-made."""
    if _is_home_made(type(optimizer)) and sum(weight.numel() for weight in weights) <= _CHEAP_COPY_ELEMENTS:
        return True
    half = any(weight.dtype == torch.float16 for weight in weights)
    smallest = 2.0**-25 if half else 1e-38
    return any(isinstance(eps := group.get("eps"), int | float) and eps < smallest for group in optimizer.param_groups)


def _is_home_made(kind: type) -> bool:
    return is_user_file(getattr(getattr(inspect.unwrap(kind.step), "__code__", None), "co_filename", "<builtin>"))  # type: ignore[attr-defined]


private.never_compile(Updates.before_step, nor_callees=True)
private.never_compile(Updates.after_step, nor_callees=True)
