"""Runs a model's call that was recorded as a whole once more, and puts its ops on the tape in its place.

Everything after that works on the same tape as if the call had been recorded op by op from the start.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.tape import Call, Made, ReachedUpdate, Tape, made_in
from whynan.frameworks.torch.record.whole.plan import ModelCall
from whynan.frameworks.torch.replay.player import Player, Replay
from whynan.frameworks.torch.replay.sandbox import Sandbox
from whynan.frameworks.torch.tensors import (
    has_graph,
    has_storage,
    is_finite,
    is_readable,
    is_training,
    map_nested,
)
from whynan.model.trace import ReplayError
from whynan.runtime import python_state
from whynan.runtime.guard import belongs_to_program

_CAME_OUT_OTHERWISE = (
    "the model gave other results when it was called again, so it depends on state that whynan could not save, or "
    "else on the hardware or a race"
)


def expanded(tape: Tape, weights: list[torch.Tensor], wanted: list[Any]) -> Replay:
    """A replay in which every model's call is op by op. Its own ops may show that it needs the previous tape too."""
    replay = Replay(tape, weights, wanted)
    while any(call.kind & kinds.WHOLE for call in replay.calls):
        _expand_calls(replay)
        replay = Replay(tape, weights, wanted)
    return replay


def op_by_op(tape: Tape) -> list[Call]:
    """The tape's calls, once those that were recorded whole have been expanded."""
    return expanded(tape, [], []).tape.calls


def _expand_calls(replay: Replay) -> None:
    last = max(position for position, call in enumerate(replay.calls) if call.kind & kinds.WHOLE)
    with replay.playing(sandbox := Sandbox()) as player:

        def invoke(position: int, call: Call, args: Any, kwargs: Any) -> Any:
            if call.kind & kinds.WHOLE:
                tape = replay.tapes[0 if position < replay.earlier else -1]
                return _Expansion(tape, call, call.func, player, sandbox, _is_exact=tape.step == replay.tape.step).run()
            is_needed = position < last and (call.outputs or not call.kind & kinds.BACKWARD)
            return player.invoke(position, call, args, kwargs) if is_needed else None

        player.play(invoke)
    for call, error in player.errors:
        if call.kind & kinds.WHOLE:
            call.func.problem = str(error)
    for tape in replay.tapes:  # what is left could not be expanded, and fails in every replay
        for position, call in enumerate(tape.calls):
            if call.kind & kinds.WHOLE:
                call.func.plan.discard()
                tape.calls[position] = call._replace(kind=kinds.ORDINARY)


@dataclass
class _Expansion:
    _tape: Tape
    _call: Call
    _whole: ModelCall  # the call's function
    _player: Player
    _sandbox: Sandbox
    _is_exact: bool
    _renamed: dict[int, Any] = field(default_factory=dict)  # how the tape refers to a tensor of this run, or its Made

    def run(self) -> list[torch.Tensor]:
        whole, call = self._whole, self._call
        model = whole.model()
        if model is None:
            raise ReplayError("the model has been deleted")
        args, kwargs = map_nested((call.args, call.kwargs), Made, self._given)
        reached = [model, args, kwargs, compat.global_forward_hooks()]
        with python_state.SavedState(whole.state.places):
            whole.state.restore()
            with python_state.preserved(reached, (torch.Tensor,)), _in_recorded_mode(model, whole.plan.training):
                with whole.new_recorder() as recorder:
                    recorder.module = call.module
                    result = self._call_again(model, args, kwargs)
                results = whole.results(result, args, kwargs) if call.outputs else []
                with compat.dispatch_modes_off():
                    self._compare(results, recorder.tape)
                    self._splice(results, recorder.tape)
        whole.failure = recorder.failure
        return results

    def _given(self, made: Any) -> Any:
        item = self._player.resolve(made)
        self._renamed[id(item)] = made
        return item

    def _call_again(self, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        call = self._call._replace(func=model, kind=kinds.ORDINARY)
        try:
            return self._player.invoke(0, call, args, kwargs)
        except ReachedUpdate:
            return None
        except Exception as error:
            if self._whole.raised is None or belongs_to_program(error):
                raise
            return None

    def _compare(self, results: list[torch.Tensor], inner: Tape) -> None:
        """A call that took another course would put the blame on a line that is innocent."""
        outputs = self._call.outputs
        if len(results) != len(outputs):
            raise ReplayError(_CAME_OUT_OTHERWISE)
        if not self._is_exact or self._sandbox.has_healed or any(call.kind & kinds.ALLOCATES for call in inner.calls):
            return
        for made, new in zip(outputs, results, strict=True):
            old = made and made()
            is_as_it_was = is_readable(old) and has_storage(old) and not old.is_inference() and not compat.version(old)
            if is_as_it_was and (old.shape != new.shape or is_finite(old) != is_finite(new)):
                raise ReplayError(_CAME_OUT_OTHERWISE)

    def _splice(self, results: list[torch.Tensor], inner: Tape) -> None:
        tape, passed_on = self._tape, []
        for made, tensor in zip(self._call.outputs, results, strict=True):
            own = inner.pack(tensor)
            if made is not None and type(own) is Made:
                self._renamed[id(own)] = made
            elif made is not None:  # an older tensor, which looked new because it had not been passed in
                passed_on.append(
                    self._call._replace(func=_same, kind=kinds.VIEW, args=[own], kwargs=None, outputs=made)
                )
        calls = [self._adopted(call) for call in (*inner.calls, *passed_on)]
        position = next(i for i, call in enumerate(tape.calls) if call.func is self._whole)
        tape.calls[position:] = [*calls, *self._with_stray_tensors(tape.calls[position + 1 :], inner)]
        tape.made = tape.made | {key: made for key, made in inner.made.items() if id(made) not in self._renamed}

    def _adopted(self, call: Call) -> Call:
        def rename(item: Any) -> Any:
            return self._renamed.get(id(item)) or self._tape.pack(item)

        args, kwargs, outputs = map_nested((call.args, call.kwargs, call.outputs), (Made, torch.Tensor), rename)
        site: Any = call.site
        if site[0] is None:  # no frame of the user's lies inside the call
            outer: Any = self._call.site
            site = (*outer[:2], *(site[2:] if site[2] else outer[2:]))
        return call._replace(args=args, kwargs=kwargs, outputs=outputs, site=site)

    def _with_stray_tensors(self, later: list[Call], inner: Tape) -> list[Call]:
        """A branch that was never observed may have left a tensor where nobody looked. It is known by its values."""
        made = [each for call in reversed(inner.calls) for each in made_in(call.outputs)]

        def identify(tensor: torch.Tensor) -> Any:
            if not (is_readable(tensor) and has_storage(tensor) and has_graph(tensor)):
                return tensor
            twin = next((each for each in made if _is_twin(each(), tensor)), None)
            if twin is not None:
                self._whole.plan.discard()
            return tensor if twin is None else self._renamed.get(id(twin), twin)

        arguments = (map_nested((call.args, call.kwargs), torch.Tensor, identify) for call in later)
        return [call._replace(args=args, kwargs=kwargs) for call, (args, kwargs) in zip(later, arguments, strict=True)]


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _is_twin(candidate: torch.Tensor | None, tensor: torch.Tensor) -> bool:
    if candidate is None or not (is_readable(candidate) and has_storage(candidate) and candidate.requires_grad):
        return False
    alike = (candidate.shape, candidate.dtype, candidate.device) == (tensor.shape, tensor.dtype, tensor.device)
    return alike and torch.allclose(candidate, tensor, atol=0, equal_nan=True)


@contextlib.contextmanager
def _in_recorded_mode(model: torch.nn.Module, training: list[bool]) -> Iterator[None]:
    """The program may have called `train` or `eval` since."""
    modules = list(model.modules())
    now = list(map(is_training, modules))
    differing = [m for m, old, new in zip(modules, training, now, strict=False) if old != new and training[0] != now[0]]
    try:
        for module in differing:
            module.training = not module.training
        yield
    finally:
        for module in differing:
            module.training = not module.training
