"""The training loss: which tensors count as one, and what becomes of those that never reach an update."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.detect.checks import GRADIENT, LOSS, Check, Checks
from whynan.frameworks.torch.detect.evaluation import Evaluation
from whynan.frameworks.torch.detect.failed_updates import DROPS_THE_STEP, FailedUpdates
from whynan.frameworks.torch.detect.ranks import own_rank
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.sites import Site, locations, site_of
from whynan.frameworks.torch.record.tape import Tape, outside_tensors_of
from whynan.frameworks.torch.tensors import is_finite, is_float, norms, tensors_in

_MAX_LOOKS = 8
_MAX_SITES = 256


def _clear_gradients(weights: list[torch.Tensor]) -> None:
    for weight in weights:
        weight.grad = None


def _has_read_since_backward(tape: Tape) -> bool:
    return any(call.kind & kinds.READS_OUT for call in tape.calls_after_backward())


class _Look(NamedTuple):
    """A number with a graph that the program has read or tested."""

    packed: Any
    value: torch.Tensor


class Losses:
    """A loop may look at its loss and skip the batch. That shows when the next batch begins with no update made."""

    def __init__(self, checks: Checks, failed: FailedUpdates, evaluation: Evaluation) -> None:
        self._checks, self._failed, self._evaluation = checks, failed, evaluation
        self._looks: dict[Site, _Look] = {}  # since the last backward pass or update
        self._looked_on: weakref.ref[Tape] | None = None
        self._was_differentiated = False  # the batch has had a backward pass
        self._evaluates_at: set[Site] = set()  # the lines at which a finite loss gets no backward pass either
        self._scaled: tuple[weakref.ref[torch.Tensor], Any, torch.Tensor] | None = None
        self.backward_was_unscaled = False

    @property
    def has_looked(self) -> bool:
        return bool(self._looks)

    def after_scale(self, recorder: Recorder, loss: torch.Tensor) -> None:
        self._scaled = weakref.ref(loss), recorder.tape.pack(loss), loss.detach()

    def after_backward(self, recorder: Recorder, args: Any, kwargs: Any, result: Any) -> None:
        tape = recorder.tape
        if kwargs and kwargs.get("create_graph") and result is not None:
            return  # a part of the loss, such as a gradient penalty
        tape.backwards += 1
        if result is not None:
            tape.gradients = [(tape.pack(gradient), gradient.detach()) for gradient in tensors_in(result)]
        elif tape.gradients:
            tape.losses = []  # they belonged to a sampler or an attack, and reach the weights only through this one
        with compat.functions_unhooked():  # a tensor subclass must not see whynan's own reads
            roots = [(root, root.detach()) for root in tensors_in(args[:1]) if root.numel() == 1 and is_float(root)]
        self._evaluates_at.difference_update(self._looks)
        self._looks, self._was_differentiated = {}, True
        scaled, self._scaled = self._scaled, None
        tape.is_scaled = scaled is not None
        if scaled:
            self.backward_was_unscaled = any(root is scaled[0]() for root, _ in roots)
            tape.losses.append(scaled[1:])  # the scaled loss may overflow, and the scaler sees to that
        else:
            tape.losses += [(tape.pack(root), value) for root, value in roots]

    def after_look(self, recorder: Recorder, loss: torch.Tensor, site: Site) -> None:
        """The program has tested or read a number that has a graph."""
        packed, earlier = recorder.tape.pack(loss), self._looks.get(site)
        if packed is loss or any(packed is known for known, _ in recorder.tape.losses):
            return
        if earlier and earlier.packed is not packed and not recorder.tape.model_calls:
            self.batch_ended(recorder)  # the loop has come round, and it calls no module
        elif self._looked_on is None or self._looked_on() is not recorder.tape:
            self._looks = {}
        if len(self._looks) < _MAX_LOOKS or site in self._looks:
            self._looks[site], self._looked_on = _Look(packed, loss.detach()), weakref.ref(recorder.tape)

    def gradients_cleared(self, recorder: Recorder, weights: Iterable[torch.Tensor]) -> None:
        """A backward pass has run, and no update has come of it. The program can only have known why if it read."""
        self.join_other_ranks(recorder)
        tape, weights = recorder.tape, list(weights)
        if tape.losses and _has_read_since_backward(tape):
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            of_loss, *of_gradients = norms([tape.losses[-1][1], *gradients])
            if not math.isfinite(of_loss + sum(of_gradients)) and self._checks.trains_any(weights):
                symptom = GRADIENT if math.isfinite(of_loss) else LOSS
                self._dropped(recorder, Check(tape, weights, None, symptoms=frozenset({symptom})), None)
        if recorder.tape is tape:
            tape.add(_clear_gradients, kinds.CLEARS, (weights,), None, site_of(sys._getframe()))
            tape.losses, tape.gradients = [], []

    def join_other_ranks(self, recorder: Recorder) -> None:
        """The program has gone on without an update. Other ranks may be about to make one, with this rank's NaN."""
        tape = recorder.tape
        if (
            tape.losses
            and own_rank() is not None
            and _has_read_since_backward(tape)
            and not is_finite(tape.losses[-1][1])
        ):
            check = self._checks.awaited_update(tape)
            if check and self._failed.before_update(check, None) in DROPS_THE_STEP:
                recorder.cut(keep=False)

    def update_made(self) -> None:
        self._looks = {}

    def batch_ended(self, recorder: Recorder) -> None:
        """The next batch has begun, or the program is over. Check what it looked at and did not differentiate."""
        was_differentiated, self._was_differentiated = self._was_differentiated, False
        if not self._looks:
            return
        looks, self._looks, tape = self._looks, {}, recorder.tape
        if self._looked_on is None or self._looked_on() is not tape:
            return
        sizes = dict(zip(looks, norms([look.value for look in looks.values()]), strict=True))
        site = next((site for site, size in sizes.items() if not math.isfinite(size)), None)
        if site is None:
            self._evaluates_at.update(looks if len(self._evaluates_at) < _MAX_SITES and not was_differentiated else ())
        elif not was_differentiated and self._is_training_loss(tape, looks[site], site):
            frozen = tape.as_it_is()
            frozen.losses, frozen.gradients = [looks[site]], []
            self._dropped(recorder, Check(frozen, [], None, symptoms=frozenset({LOSS})), site)
        elif looks[site].value.real.item() != -math.inf:
            self._evaluation.report_result(tape, looks[site].packed, site)

    def _is_training_loss(self, tape: Tape, look: _Look, site: Site) -> bool:
        """Whether it was computed in training mode from weights that the program trains, unlike a sampler's."""
        if site in self._evaluates_at or (tape.model_calls and not tape.trains):
            return False
        return self._checks.trains_any(outside_tensors_of(tape.calls_behind(look.packed)))

    def _dropped(self, recorder: Recorder, check: Check, site: Site | None) -> None:
        """The step is over, so the next begins on a new tape. Gradients that it has accumulated are still its own."""
        self._failed.steps.mark_reported(recorder.tape)
        try:
            self._failed.without_update(check, locations(site)[0])
        finally:
            if not (site and recorder.tape.backwards):
                recorder.cut(keep=False)

    def check_pending(self, recorder: Recorder) -> None:
        """The tape or the program is ending. Its last loss may have been differentiated, with no update to check it."""
        tape = recorder.tape
        if tape.losses and not is_finite(tape.losses[-1][1]):
            backward = next((call.site for call in reversed(tape.calls) if call.kind & kinds.BACKWARD), None)
            self._evaluation.report(tape, tape.loss_marks(), LOSS, backward)
