"""DeepSpeed, which reduces, shards and checks the gradients itself, and may call its optimizer many times a step."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from whynan.frameworks.torch.detect.checks import GRADIENT, LOSS, Check
from whynan.frameworks.torch.detect.updates import Updates
from whynan.frameworks.torch.parallel import private
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.frameworks.torch.tensors import tensors_in
from whynan.model.state import WeightState
from whynan.runtime.adapter import Adapter

_MAX_COPIED_BYTES = 128 * 2**20  # of the whole weights, for a step that is only explained once the program has ended


@dataclass
class _Step:
    """One update of the engine's. It takes the place of the hooks round its optimizer."""

    updates: Updates
    engine: Any
    weights: list[torch.Tensor]
    check: Check | None = None
    is_held: bool = False

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """The engine has found no overflow, or has not looked."""
        updates, recorder = self.updates, self.updates.recorders.current()
        with recorder.working("checking the step"):
            if self.check is None:
                held = [[weight.grad for weight in self.weights], private.reduced_gradients(self.engine)]
                self.check = check = updates.checks.check(recorder.tape, self.engine, self.weights, [*tensors_in(held)])
                is_harmless = not check.symptoms or (check.symptoms == {LOSS} and not updates.session.mends_steps)
                self.is_held = updates.session.protects_weights and not is_harmless
            if self.is_held:
                updates.recovery.hold_weights(optimizer)
                self.engine.optimizer.overflow = True  # so it counts the step as skipped, and leaves its scheduler be

    def ended(self) -> None:
        """A failed check is reported only now, as the engine cannot be saved from the middle of its update."""
        updates, engine = self.updates, self.engine
        if self.check and self.check.symptoms:
            engine.optimizer.overflow = False
            is_spoiled = not self.is_held and GRADIENT in self.check.symptoms
            state = WeightState.SPOILED if is_spoiled else WeightState.INTACT
            updates.failed.before_update(self.check, None, state, scaled=True)
        if self.is_held:
            return
        if self.check:
            if spoiled := updates.checks.finish_update(engine, self.check, None, read_now=False):
                updates.failed.after_update(self.check, None, None, written=spoiled)
            updates.losses.update_made()
            updates.recovery.update_made()
        elif getattr(engine.optimizer, "overflow", False):
            self._was_dropped()

    def _was_dropped(self) -> None:
        """A rank whose own loss is finite has nothing to add, if another's is not."""
        updates, engine = self.updates, self.engine
        check = updates.checks.check(updates.recorders.current().tape, engine, self.weights)
        is_echo = LOSS in check.symptoms and check.own_symptom is None
        check.symptoms |= {GRADIENT}
        scale = float(engine.optimizer.loss_scale) if engine.fp16_enabled() else None
        updates.failed.dropped_by_all(check, scale, is_echo, _MAX_COPIED_BYTES)


def watch_deepspeed(adapter: Adapter, updates: Updates) -> None:
    recorders = updates.recorders

    def backward(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = recorders.current()
        if recorder.is_recording() and isinstance(loss, torch.Tensor):
            with recorder.working("noting the unscaled loss"):
                updates.losses.after_scale(recorder, loss)
        return original(engine, loss, *args, **kwargs)

    def update(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = recorders.current()
        if recorder.paused:
            return original(engine, *args, **kwargs)
        updates.session.watching("torch", ("stop", "skip", "sanitize", "continue"))
        updates.checks.saw_optimizer = True
        recorder.tape.roots.setdefault(id(engine), weakref.ref(engine))  # a pipeline's engine is never called
        step = _Step(updates, engine, parameters_of(engine.basic_optimizer))
        updates.inside_engine, was_attached = step.before_optimizer, recorder.detach()
        try:
            result = original(engine, *args, **kwargs)
            with recorder.working("checking the engine's update"):
                step.ended()
            return result
        finally:
            updates.inside_engine = None
            recorder.cut(keep=False)
            if was_attached and recorder.active:
                recorder.attach()

    kind = sys.modules[private.ENGINE_MODULE].DeepSpeedEngine
    adapter.wrap(kind, "backward", backward)
    adapter.wrap(kind, private.ENGINE_UPDATE, update)
