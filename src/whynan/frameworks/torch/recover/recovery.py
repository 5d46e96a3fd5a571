"""What `skip`, `sanitize` and `rollback` do to the program's state."""

from __future__ import annotations

import time
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from whynan import causes
from whynan.frameworks.torch.record.snapshot import BufferSnapshot, Snapshot, is_standard, parameters_of
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.recover.schedulers import Schedulers
from whynan.frameworks.torch.tensors import is_trainable, is_training
from whynan.model.finding import Finding
from whynan.runtime.session import Session

if TYPE_CHECKING:
    from whynan.frameworks.torch.replay.failure import Failure

_MAX_SNAPSHOTS = 4
_SNAPSHOT_EVERY_STEPS = 10
_SNAPSHOT_EVERY_STEPS_ON_RANKS = 100
_SNAPSHOT_SHARE_OF_TIME = 0.02
_RATE_FACTOR = 0.1
_MAX_ROLLBACKS = 8


@dataclass
class _Checkpoint:
    step: int
    states: list[Snapshot]
    buffers: BufferSnapshot


class Recovery:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._recovers = session.may_undo_steps
        self._buffers: dict[int, BufferSnapshot] = {}
        self._models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, Schedulers] = weakref.WeakKeyDictionary()
        self._checkpoints: list[_Checkpoint] = []
        self._next_checkpoint_at = 0.0
        self._rollbacks = 0
        self._scheduled_rates: list[object] | None = None
        self._replaced = 0
        self._held: tuple[Optimizer, Snapshot, list[dict[str, Any]]] | None = None
        self.dropped_step = False

    def before_model(self, module: torch.nn.Module) -> None:
        if self._recovers and is_training(module) and id(module) not in self._buffers:
            self._buffers[id(module)] = BufferSnapshot([module])
            self._models.add(module)

    def restore_buffers(self) -> None:
        for snapshot in reversed(self._buffers.values()):
            snapshot.restore()
        self._buffers.clear()

    def before_update(self, optimizer: Optimizer) -> None:
        self.dropped_step = False
        if not self._recovers:
            return
        is_new = optimizer not in self._optimizers
        self._schedulers(optimizer).before_update()
        if self._session.may_roll_back:
            self._take_checkpoint(is_new)
        if self._rollbacks and self._scheduled_rates is None:
            # The rate is lowered for the update only, so a scheduler never sees it and cannot undo it.
            self._scheduled_rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * _RATE_FACTOR**self._rollbacks

    def after_update(self, optimizer: Optimizer) -> None:
        if self._held and self._held[0] is optimizer:
            (_, snapshot, groups), self._held = self._held, None
            snapshot.restore()
            for group, saved in zip(optimizer.param_groups, groups, strict=True):
                group.clear()
                group.update(saved)
        for group, rate in zip(optimizer.param_groups, self._scheduled_rates or (), strict=False):
            group["lr"] = rate
        self._scheduled_rates = None

    def update_made(self) -> None:
        self._buffers.clear()

    def _schedulers(self, optimizer: Optimizer) -> Schedulers:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = Schedulers(optimizer)
        return self._optimizers[optimizer]

    def hold(self, optimizer: Optimizer) -> None:
        """Make the step that the optimizer is about to take change nothing, nor move its schedule on."""
        self.hold_weights(optimizer)
        if self._recovers:
            self._schedulers(optimizer).hold()

    def hold_weights(self, optimizer: Optimizer) -> None:
        # PyTorch's own pass over a parameter with no gradient. Others may take that for zeros, or fail on it.
        passes_over = is_standard(optimizer)
        if not passes_over:
            groups = [dict(group) for group in optimizer.param_groups]
            self._held = optimizer, Snapshot(optimizer, on_cpu=True), groups
        for weight in parameters_of(optimizer):
            if weight.grad is not None:
                weight.grad = None if passes_over else torch.zeros_like(weight.grad)

    def drop_step(self, tape: Tape, weights: list[torch.Tensor], optimizer: Optimizer | None) -> None:
        if optimizer:
            self.hold(optimizer)
        held = set(map(id, weights if optimizer else ()))
        for weight in (*weights, *filter(is_trainable, tape.outside_tensors())):
            if weight.grad is not None and id(weight) not in held:
                weight.grad = None if optimizer else torch.zeros_like(weight.grad)
        for _, gradient in tape.gradients:
            gradient.data.zero_()
        self.restore_buffers()
        self.dropped_step = True

    def sanitize(self, finding: Finding, failure: Failure) -> str | None:
        """Returns what was done, or None if this fault cannot be mended so."""
        from whynan.analysis.sanitize import sanitize

        if causes.named(finding.cause).spoils_weights or not finding.is_explained:
            return None
        with self._session.guard("sanitizing the step"):
            trace = failure.trace()
            redone = sanitize(trace)
            if redone is None:
                return None
            marks = [instruction for instruction in trace.program.instructions if instruction.symptom]
            new: dict[tuple[str, int], torch.Tensor] = {
                (key, mark.attrs[key]): torch.from_numpy(redone.arrays[symptom.value])
                for mark, symptom in zip(marks, trace.symptoms, strict=True)
                for key in ("weight", "written")
                if key in mark.attrs
            }
            gradients = {("weight", i): w.grad for i, w in enumerate(failure.weights) if w.grad is not None}
            targets = gradients | {("written", i): tensor for i, tensor in enumerate(failure.written)}
            if targets.keys() - new.keys() or any(target.is_sparse for target in targets.values()):
                return None
            for key, target in targets.items():
                target.data.copy_(new[key])
            self._replaced += redone.replaced
            return f"{self._replaced} so far"
        return None

    def _take_checkpoint(self, for_new_optimizer: bool) -> None:
        step, start = self._session.steps, time.monotonic()
        if for_new_optimizer and self._checkpoints:
            self._checkpoints[0].states.append(Snapshot(list(self._optimizers)[-1], on_cpu=True))
        # Ranks must take theirs in the same step, so the clock has no say there.
        alone = self._session.rank is None
        gap = _SNAPSHOT_EVERY_STEPS if alone else _SNAPSHOT_EVERY_STEPS_ON_RANKS
        if (self._checkpoints and step - self._checkpoints[-1].step < gap) or (
            alone and start < self._next_checkpoint_at
        ):
            return
        states = [Snapshot(optimizer, on_cpu=True) for optimizer in self._optimizers]
        self._checkpoints.append(_Checkpoint(step, states, BufferSnapshot(self._models, on_cpu=True)))
        if len(self._checkpoints) > _MAX_SNAPSHOTS:
            del self._checkpoints[self._least_useful(step)]
        self._next_checkpoint_at = start + (time.monotonic() - start) / _SNAPSHOT_SHARE_OF_TIME

    def _least_useful(self, now: int) -> int:
        """Keep the first and the latest, and between them gaps that widen with age."""
        steps = [checkpoint.step for checkpoint in self._checkpoints]
        return min(range(1, len(steps) - 1), key=lambda i: (steps[i + 1] - steps[i - 1]) / (now - steps[i]))

    def roll_back(self, finding: Finding, onset: int | None) -> str | None:
        session = self._session
        diverged = causes.named(finding.cause).is_growth or onset is not None
        if not diverged or not self._checkpoints or self._rollbacks >= _MAX_ROLLBACKS:
            return None
        onset = onset or 0
        self._checkpoints[1:] = [checkpoint for checkpoint in self._checkpoints[1:] if checkpoint.step <= onset]
        checkpoint = self._checkpoints[-1]
        self._buffers.clear()
        for snapshot in checkpoint.states:
            snapshot.restore()
        checkpoint.buffers.restore()
        session.history.forget_from(checkpoint.step + 1)
        self._rollbacks += 1
        return (
            f"they are those of step {checkpoint.step}, and it goes on with "
            f"{_RATE_FACTOR**self._rollbacks:g} times the program's learning rate"
        )
