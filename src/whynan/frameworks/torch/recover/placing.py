"""Under `whynan rerun`, turns the program's first step into the one that failed.

The weights and the optimizer's state are loaded when the step first reads a weight, and each random call gets the state
that it had. Where a DataLoader's keys are known, the first try only hands those out, so the program's own code makes
the batch. If that step is another than the one that failed, the next is given the saved tensors.

A run under `--light` has saved no call. Its weights are loaded when a model is first called, and its random state when
an update has ended. That step cannot be known to be the same, so it only counts if it fails.
"""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable
from sys import _getframe
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds, randomness
from whynan.frameworks.torch.record.loaders import Loaders, signature_of
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.sites import site_of
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.frameworks.torch.recover.holders import holders, kind_of
from whynan.frameworks.torch.recover.saving import STATE_FILE
from whynan.frameworks.torch.recover.step_file import SavedCall, key_of, numbers_of
from whynan.frameworks.torch.tensors import map_nested
from whynan.model.diagnosis import Diagnosis
from whynan.model.options import STEP_FILE
from whynan.runtime.session import Session

_TRIES = 3  # the set-up may run the step's own lines, and so use up what was meant for the first


class Placement:
    def __init__(self, session: Session, loaders: Loaders, folder: str) -> None:
        self._session, self._loaders, self._folder = session, loaders, folder
        self._saved = torch.load(os.path.join(folder, STEP_FILE), weights_only=True)
        self._is_a_test = session.options.max_steps > 0  # one try, after which the program goes on
        self._tries = 0
        self.is_active = True
        self._begin_try()
        loaders.choose_keys = self._keys_for
        session.events.after_update = self._end_try
        session.diagnoser.annotators.append(self._annotate)

    def _begin_try(self) -> None:
        self._waiting = {key: deque(calls) for key, calls in self._saved["calls"].items()}
        self._gives_tensors = self._tries > 0 or not self._saved["batches"]
        self._is_loaded, self._is_exact, self._has_given_all = False, bool(self._waiting), True
        for generator, state in zip(randomness.generators(), self._saved.get("random", ()), strict=False):
            if self._tries:  # before the first, the set-up would draw from it
                generator.set_state(state)

    def _end_try(self) -> None:
        """An update has been made, so the step has come out finite."""
        left = [call for calls in self._waiting.values() for call in calls]
        self._tries += 1
        if self._is_a_test:  # a patch changes some calls, and only the batch must be the same
            has_all_data = not any(call["data"] or call["result"] is not None for call in left)
            is_placed = self._is_loaded and ((has_all_data and self._has_given_all) or not self._gives_tensors)
        else:
            is_placed = self._is_loaded and self._is_exact and not left
        self._session.report.placed = is_placed
        if is_placed and self._is_a_test:
            self.is_active, self._session.events.after_update = False, None
        elif is_placed or self._is_a_test or self._tries == _TRIES:
            self._session.end_program()
        else:
            self._begin_try()

    def _keys_for(self, dataset: Any, number: int, keys: Any) -> Any:
        """The keys for the batch with this number in a pass."""
        batches = self._saved["batches"].get(signature_of(dataset)) if self.is_active else None
        if not batches or (self._is_a_test and number >= len(batches)):
            return keys
        return batches[number % len(batches)]

    def _annotate(self, diagnosis: Diagnosis) -> None:
        """The program's loops are at their start, which says nothing about the step."""
        if self._is_loaded and self.is_active:
            diagnosis.finding.counters = self._saved["counters"]

    def saved_call(self, recorder: Recorder, func: Any, site: Any) -> SavedCall | None:
        """What the same call was given in the step that failed, if it was in it."""
        if not self._waiting and recorder.module and torch.is_grad_enabled():
            return SavedCall(numbers="", data={}, result=None, random=[], reads_weights=True)
        calls = self._waiting.get(key_of(func, site, torch.is_grad_enabled()))
        if calls is not None and not calls:
            self._is_exact = False
        return calls.popleft() if calls else None

    def prepare(self, recorder: Recorder, saved: SavedCall, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Put in place what a call depends on, and return its arguments."""
        if saved["reads_weights"] and not self._is_loaded:
            self._is_loaded, self._session.report.placed = True, False
            self._load_state()
            self._session.report.steps = recorder.tape.step = self._saved["step"]
        for (generator, current), state in zip(randomness.save(args, kwargs), saved["random"], strict=False):
            if current.shape == state.shape:
                generator.set_state(state)
            else:  # it is another kind of device
                self._is_exact = False
        self._is_exact &= saved["numbers"] in ("", numbers_of(args, kwargs))
        positions = itertools.count()
        return map_nested((args, kwargs), torch.Tensor, lambda t: self.chosen(t, saved["data"].get(next(positions))))

    def chosen(self, given: torch.Tensor, saved: torch.Tensor | None) -> torch.Tensor:
        """The saved tensor if this try gives those. The program's own stays where it is the same."""
        if saved is None or _is_same(given, saved):
            return given
        if not self._gives_tensors or given.shape[1:] != saved.shape[1:]:  # the program may have read the shape
            self._is_exact = self._has_given_all = False
            return given
        if not self._saved["batches"]:
            self._loaders.recent.clear()  # their keys are not those of this batch
        return saved.to(given.device, copy=True)

    def _load_state(self) -> None:
        """Give each holder the state of its counterpart: that of the same name, or else the first of its kind."""
        state = torch.load(os.path.join(self._folder, STATE_FILE), map_location="cpu", weights_only=True)
        live = holders(of_any_class=True)
        live_kinds = {name: kind_of(holder) for name, holder in live.items()}
        is_named = {name: live_kinds.get(name) == kind for name, kind in state["kinds"].items()}
        for name in sorted(state["named"], key=lambda name: not is_named[name]):
            fitting = [other for other in live if live_kinds[other] == state["kinds"][name]]
            if fitting:
                _load(live.pop(name if name in fitting else fitting[0]), state["named"][name])
            elif state["kinds"][name] in state["needed"]:
                self._is_exact = False
        self._load_loose_weights(state["parameters"])

    def _load_loose_weights(self, saved: list[torch.Tensor]) -> None:
        """Those that an optimizer trains, and that are in no model."""
        live = holders(of_any_class=False).values() if saved else ()
        owned = {id(weight) for model in live if isinstance(model, torch.nn.Module) for weight in model.parameters()}
        for optimizer in (holder for holder in live if isinstance(holder, Optimizer)):
            loose = [weight for weight in parameters_of(optimizer) if id(weight) not in owned]
            if [weight.shape for weight in loose] == [weight.shape for weight in saved]:
                list(map(_load, loose, saved))
                return
        self._is_exact &= not saved


def _load(holder: Any, state: Any) -> None:
    if isinstance(holder, torch.Tensor):
        holder.data.copy_(state)
    elif isinstance(holder, torch.nn.Module):
        holder.load_state_dict(state, strict=False)
    elif state:  # a loss scaler that is switched off has none
        holder.load_state_dict(state)


def _is_same(given: torch.Tensor, saved: torch.Tensor) -> bool:
    if (given.shape, given.dtype, given.layout) != (saved.shape, saved.dtype, saved.layout):
        return False
    given = given.detach().cpu()
    return bool(((given == saved) | (given.isnan() & saved.isnan())).all())


def placing_recorder(placement: Placement) -> type[Recorder]:
    """A kind of recorder that lets the placement change each call before it is made."""

    class PlacingRecorder(Recorder):
        def __torch_function__(
            self,
            func: Any,
            types: Any,
            args: Any = (),
            kwargs: Any = None,
            run: Callable[..., Any] | None = None,
            kind: int = 0,
        ) -> Any:
            saved, site = None, site_of(_getframe(1))
            if not is_dynamo_compiling() and placement.is_active and not (self.paused or self.session.busy):
                with self.working("putting the failing step in place"):
                    if saved := placement.saved_call(self, func, site):
                        args, kwargs = placement.prepare(self, saved, args, kwargs)
            result = super().__torch_function__(func, types, args, kwargs, run, kind)
            if saved and saved["result"] is not None:
                with self.working("putting the failing batch in place"):
                    own, result = result, placement.chosen(result, saved["result"])
                    if result is not own:  # it is a part of the same table, whose origin may be known
                        self.origins.check(func, kinds.classify(func), args, kwargs, [result], site)
            return result

    compat.never_compile(PlacingRecorder.__torch_function__)
    return PlacingRecorder
