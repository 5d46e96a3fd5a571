"""The one read of a step, and the history that comes of it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer

from whynan.frameworks.torch.detect.ranks import Ranks
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.sites import Site
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.tensors import has_nan, is_finite, is_readable, norms
from whynan.model.history import StepStats
from whynan.runtime.session import Session

LOSS, STATISTIC = "the loss is not finite", "a running statistic is not finite"
GRADIENT, STATE = "a gradient is not finite", "the optimizer's state is not finite"
_GRAVEST_FIRST = (LOSS, STATISTIC, GRADIENT, STATE)
_WEIGHTS_EVERY = 16
_BOUNDED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)  # modest gradients give them modest updates
_MODEST = 1e8


@dataclass
class Check:
    """The outcome of the one read before an update."""

    tape: Tape
    weights: list[torch.Tensor]
    ranks: Ranks | None  # those that have met over this step
    is_in_parts: bool = False  # other ranks hold other parts of the gradients
    loss: float | None = None
    gradient_norms: list[float] = field(default_factory=list)
    symptoms: frozenset[str] = frozenset()  # on any rank
    own_symptom: str | None = None  # the gravest on this one
    spoiled_state: list[tuple[str, torch.Tensor, torch.Tensor]] = field(default_factory=list)  # key, weight, tensor
    extras: list[float] = field(default_factory=list)
    state_is_new: bool = False
    is_first: bool = False
    read_weights: bool = False
    is_late: bool = False  # it is acted on once the next step has begun

    @property
    def symptom(self) -> str | None:
        return _gravest(self.symptoms)

    @property
    def only_gradients(self) -> bool:
        return self.symptom == GRADIENT

    @property
    def has_reached_state(self) -> bool:
        return STATISTIC in self.symptoms or STATE in self.symptoms

    @property
    def can_be_skipped_by_scaler(self) -> bool:
        return GRADIENT in self.symptoms and not self.has_reached_state

    def leave_overflow_to_scaler(self) -> None:
        """A scaler with a `scale` of its own is not seen to scale, so the loss on the tape is the scaled one."""
        if not self.tape.is_scaled:
            self.symptoms, self.loss = self.symptoms - {LOSS}, None

    def as_it_is(self) -> Check:
        return replace(self, tape=self.tape.as_it_is())


@dataclass
class Reading:
    """What a check needs from the device: the norm of each of `tensors`, and then the value of each of `scalars`."""

    check: Check
    owner: Any
    tensors: list[torch.Tensor]
    scalars: list[torch.Tensor]
    sizes: list[int]  # of the parts, which begin with the losses, gradients, running statistics and moments
    state: list[tuple[str, torch.Tensor, torch.Tensor]]

    @property
    def watched(self) -> int:
        return sum(self.sizes[:4])

    @property
    def gradients(self) -> slice:
        return slice(self.sizes[0], self.sizes[0] + self.sizes[1])

    def let_go(self) -> None:
        self.tensors, self.scalars = [], []

    def split(self, found: list[float]) -> list[list[float]]:
        """Split the numbers from the device into their parts. With no tensor to read, one weight was read instead."""
        parts, start = [], 0 if any(self.sizes[:6]) else 1
        for size in self.sizes:
            parts.append(found[start : start + size])
            start += size
        return parts


class Checks:
    def __init__(self, session: Session, origins: Origins) -> None:
        self._session, self._origins = session, origins
        self._weight_norms: weakref.WeakKeyDictionary[Any, list[float]] = weakref.WeakKeyDictionary()
        self._last_gradient_norm = self._usual_gradient_norm = 0.0
        self._ranks: weakref.WeakKeyDictionary[Any, Ranks | None] = weakref.WeakKeyDictionary()
        self._states: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.created_at: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self.updates: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # that each has made
        self._latest_count = 0  # that of the one which has made the latest
        self._was_sound = False
        self.saw_optimizer = False
        self.before_first: Callable[[Tape, list[torch.Tensor]], None] | None = None  # the first check of some weights

    def check(
        self,
        tape: Tape,
        owner: Any,
        weights: list[torch.Tensor],
        gradients: list[torch.Tensor] | None = None,
        extras: Sequence[torch.Tensor] = (),
    ) -> Check:
        """Read the loss, the gradients and the running statistics and the numbers in `extras`, all in one transfer."""
        reading = self.prepare(tape, owner, weights, gradients, extras)
        return self.complete(reading, norms(reading.tensors or weights[:1], reading.scalars))

    def prepare(
        self,
        tape: Tape,
        owner: Any,
        weights: list[torch.Tensor],
        gradients: list[torch.Tensor] | None = None,
        extras: Sequence[torch.Tensor] = (),
    ) -> Reading:
        if owner not in self._ranks:
            if self.before_first:
                self.before_first(tape, weights)
            self._ranks[owner] = Ranks.sharing(weights, tape, self._session)
        ranks = self._ranks[owner]
        check = Check(tape, weights, None, is_in_parts=ranks is not None and not ranks.are_replicas)
        losses = [value for _, value in tape.losses]
        gradients = gradients or [gradient for weight in weights if (gradient := weight.grad) is not None]
        gradients = gradients or [value for _, value in tape.gradients]
        check.is_first = owner not in self._weight_norms
        state = self._state_if_due(owner, check)
        moments = [tensor for _, _, tensor in state] if state else []
        unread = weights if check.is_first or self._weights_are_due() else []
        stored = [contents for _, contents in tape.stored] if tape.stored else []
        signed = [_as_scalar(losses[-1])] if losses and type(losses[-1]) is torch.Tensor else []
        scale = getattr(owner, "grad_scale", None)  # a fused optimizer is left to unscale its own gradients
        scales = [scale.reshape(())] if isinstance(scale, torch.Tensor) else []
        sizes = list(map(len, (losses, gradients, tape.statistics, moments, unread, stored, signed, scales, extras)))
        tensors = [*losses, *gradients, *tape.statistics, *moments, *unread, *stored]
        return Reading(check, owner, tensors, [*signed, *scales, *extras], sizes, state)

    def complete(self, reading: Reading, found: list[float]) -> Check:
        check, owner, tape = reading.check, reading.owner, reading.check.tape
        of_losses, of_gradients, of_statistics, _, of_weights, of_stored, sign, of_scale, check.extras = reading.split(
            found
        )
        if of_weights:
            self._weight_norms[owner], check.read_weights = of_weights, True
        check.gradient_norms = [norm / of_scale[0] for norm in of_gradients] if any(of_scale) else of_gradients
        if of_losses:
            check.loss = math.copysign(sum(of_losses) / len(of_losses), sign[0] if sign else 1.0)
        if not math.isfinite(sum(found[: reading.watched])):
            parts = {LOSS: of_losses, STATISTIC: of_statistics, GRADIENT: of_gradients}
            self._name_symptoms(check, parts, reading.state)
        if ranks := self._ranks[owner]:
            self._confer(check, ranks, has_told_all=not all(map(math.isfinite, of_gradients)))
        if of_stored and not check.symptoms:
            self._origins.explain_stores(tape, of_stored)
        if check.symptoms and not of_weights and not (check.only_gradients and tape.is_scaled):
            self._weight_norms[owner], check.read_weights = norms(check.weights), True
        self._was_sound = not check.symptoms
        return check

    def _confer(self, check: Check, ranks: Ranks, has_told_all: bool) -> None:
        """Learn the other ranks' symptoms. Replicas need not, unless they may have to drop the step for one's loss."""
        is_due = has_told_all or check.is_in_parts or self._session.mends_steps or self._session.alerts.drops_spikes
        if is_due and ranks.can_meet(check.tape):
            check.ranks = ranks
            check.symptoms = check.symptoms.union(*ranks.meet(list(check.symptoms) or None).values())

    def awaited_update(self, tape: Tape) -> Check | None:
        """The check of an update that this rank has left out for its loss, if other ranks are about to make it."""
        for owner, ranks in self._ranks.items():
            if ranks and ranks.can_meet(tape) and ranks.are_waiting():
                return self.check(tape, owner, _weights_of(owner))
        return None

    def is_routine(self, optimizer: Optimizer, weights: list[torch.Tensor]) -> bool:
        """Whether its last step was sound and calm, and nothing has been loaded into it since."""
        is_calm = self._last_gradient_norm <= min(3 * self._usual_gradient_norm, _MODEST)
        is_known = optimizer in self._weight_norms and self._states.get(optimizer) == id(optimizer.state)
        is_alone = is_known and self._ranks[optimizer] is None
        return self._was_sound and is_calm and is_alone and weights[0].dtype != torch.float16

    def _name_symptoms(self, check: Check, found: dict[str, list[float]], state: list[Any]) -> None:
        symptoms = {name for name, part in found.items() if not all(map(math.isfinite, part))}
        if not symptoms:
            # A second moment that overflows in the run only holds its weight still.
            spoiled = [entry for entry in state if not is_finite(entry[2])]
            check.spoiled_state = [entry for entry in spoiled if check.state_is_new or has_nan(entry[2])]
            symptoms = {STATE} if check.spoiled_state else set()
        check.symptoms, check.own_symptom = frozenset(symptoms), _gravest(symptoms)

    def _state_if_due(self, owner: Any, check: Check) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
        """The optimizer's moments: when they have been loaded, which makes a new table, and now and then."""
        if not isinstance(owner, Optimizer):
            return []
        check.state_is_new = self._states.get(owner) != id(owner.state)
        if not check.state_is_new and self._session.steps % _WEIGHTS_EVERY:
            return []
        self._states[owner] = id(owner.state)
        entries = ((key, w, tensor) for w in check.weights for key, tensor in _items(owner.state.get(w)))
        return [(key, w, tensor) for key, w, tensor in entries if is_readable(tensor) and tensor.shape == w.shape]

    def trains_any(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether one of them belongs to an optimizer, or has been updated by hand."""
        owners = {*self.created_at, *self._ranks}
        return not {id(weight) for owner in owners for weight in _weights_of(owner)}.isdisjoint(map(id, tensors))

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
            len(check.gradient_norms),
            check.tape.batch_size,
        )

    def forget_weight_norms(self) -> None:
        self._weight_norms.clear()

    def numbered_weights(self) -> Iterator[tuple[torch.Tensor, str]]:
        """The weights behind `StepStats.layer_norms`, each with a name for when it is in no module."""
        for owner in self._weight_norms:
            yield from ((weight, f"parameter {position}") for position, weight in enumerate(_weights_of(owner)))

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
            if not math.isfinite(sum(after)) and check.symptoms <= {LOSS}:
                changes = zip(weights, before, after, strict=False)
                if spoiled := [w for w, old, new in changes if math.isfinite(old) and not math.isfinite(new)]:
                    return spoiled
            self._weight_norms[owner] = after
        count = self.updates[owner] = self.updates.get(owner, 0) + 1
        # Optimizers that share one backward pass make one step between them.
        is_new_step, self._latest_count = check.tape.backwards or count != self._latest_count, count
        if is_new_step:
            self._session.events.step_done(stats)
        return []


def _weights_of(owner: Any) -> list[torch.Tensor]:
    owner = getattr(owner, "basic_optimizer", owner)  # of DeepSpeed's engine
    return parameters_of(owner) if isinstance(owner, Optimizer) else owner.weights


def _gravest(symptoms: Set[str]) -> str | None:
    return next((symptom for symptom in _GRAVEST_FIRST if symptom in symptoms), None) if symptoms else None


def _items(state: object) -> Iterable[tuple[str, Any]]:
    return state.items() if isinstance(state, dict) else ()


def _as_scalar(loss: torch.Tensor) -> torch.Tensor:
    return loss.real.reshape(()) if loss.dim() or loss.is_complex() else loss


def _is_sure_to_stay_finite(optimizer: Optimizer | None, stats: StepStats, weights: list[torch.Tensor]) -> bool:
    """Whether the new weights need no check, which on an accelerator would be a second wait."""
    sizes = (stats.gradient_norm or 0.0, stats.weight_norm or 0.0, stats.learning_rate or 0.0)
    return type(optimizer) in _BOUNDED and sum(sizes) < _MODEST and weights[0].dtype != torch.float16
