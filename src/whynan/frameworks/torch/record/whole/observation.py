"""Watches one call of a model op by op, to learn what it changes and whether it can safely be run again."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from whynan.frameworks.torch import compat, tensors
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.tape import Call, Tape, made_in, outside_tensors_of
from whynan.frameworks.torch.record.whole.buffers import ModelBuffers, held_by
from whynan.frameworks.torch.record.whole.contents import Contents
from whynan.frameworks.torch.record.whole.plan import CallPlan
from whynan.frameworks.torch.tensors import is_trainable, is_training, tensors_in
from whynan.runtime.python_state import ReachableState, global_generators, has_other_thread, is_in_use_elsewhere
from whynan.runtime.python_state.places import Place, fingerprint

# The checks must see these calls when they are made.
_NEEDED_LIVE = kinds.BACKWARD | kinds.COLLECTIVE | kinds.TESTS | kinds.ENABLES_GRAD | kinds.SWAPS_DATA | kinds.CLEARS
_MAX_CHANGING, _MAX_LATER_CALLS = 64, 8
_MAX_HELD_BYTES = 16 * 2**20  # of old tensors, which saving the changing state would keep alive


class Observation:
    """It lasts until the step ends, and keeps nothing alive but the model's containers."""

    def __init__(self, model: torch.nn.Module, tape: Tape, args: Any, kwargs: Any, known: list[Place]) -> None:
        survey = ReachableState([model, args, kwargs, compat.global_forward_hooks()], (torch.Tensor,))
        given = Contents((args, kwargs))
        is_known = survey.is_complete and given.is_complete and not survey.has_channel
        self._can_be_undone = is_known and not _is_spread(model) and not is_in_use_elsewhere()
        self._is_safe = False  # until the call has ended
        self._model, self._tape = weakref.ref(model), weakref.ref(tape)
        passing = {_key(place) for place in given.places}
        self._steady = {key: (p, fingerprint(p)) for p in survey.places if (key := _key(p)) not in passing}
        for container in _plain_containers((args, kwargs)) if given.is_complete else ():
            self._steady.pop(id(container), None)
        self._changing = {_key(place): place for place in survey.places if place[0].is_random}
        self._changing |= {_key(place): place for place in known if _key(place) in self._steady}
        self._random_before = _global_random_state()
        self._training = [is_training(module) for module in model.modules()]
        self._start = self._end = len(tape.calls)
        self._statistics = len(tape.statistics)
        self._later_calls = 0
        self._hidden: set[int] = set()
        self._written: set[int] = set()
        self._updated: set[int] = set()

    def call_ended(self, model: torch.nn.Module, tape: Tape, args: Any, kwargs: Any, result: Any) -> None:
        calls = tape.calls[self._start :]
        self._end = len(tape.calls)
        self._note_changes()
        if _global_random_state() != self._random_before:
            self._changing |= {_key(place): place for place in global_generators()}
        contents = Contents((result, args, kwargs), self._changing.values())
        found = {id(tape.pack(tensor)) for tensor in contents.tensors}
        self._hidden = set(map(id, made_in([call.outputs for call in calls]))) - found
        self._updated = set(map(id, tape.statistics[self._statistics :]))
        written = [tape.outside_base(target) for target in _written_by(calls)]
        self._written = {id(tensor) for tensor in written if tensor is not None} | self._updated
        is_known = self._can_be_undone and tape is self._tape() and contents.is_complete
        writes_are_known = self._written <= tape.writes.routine.keys()
        self._is_safe = is_known and writes_are_known and _is_self_contained(model, tape, calls, (args, kwargs))

    def is_on(self, tape: Tape) -> bool:
        return self._tape() is tape

    def model_called_again(self) -> None:
        """The program may have switched something over for that call alone."""
        self._later_calls += 1
        if self._is_safe and self._later_calls <= _MAX_LATER_CALLS:
            self._note_changes()

    def step_ended(self, discard: Callable[[], None]) -> CallPlan | None:
        """None if the call must go on being recorded op by op."""
        model, tape = self._model(), self._tape()
        if model is None or tape is None or not self._is_safe:
            return None
        self._note_changes()
        later = made_in([[call.args, call.kwargs] for call in tape.calls[self._end :]])
        held = held_by(model)
        routine = [name for name, tensor in held if id(tensor) in self._written]
        if not self._hidden.isdisjoint(map(id, later)) or len(routine) < len(self._written):
            return None
        if not _can_be_saved(model, self._changing):
            return None
        statistics = [name for name, tensor in held if id(tensor) in self._updated]
        steady = [name for name, t in held if id(t) not in self._written and id(name[0]) not in self._changing]
        buffers = ModelBuffers(routine, statistics, steady)
        return CallPlan(list(self._changing.values()), buffers, self._training, discard)

    def _note_changes(self) -> None:
        self._changing |= {key: place for key, (place, old) in self._steady.items() if fingerprint(place) != old}


def _is_self_contained(model: torch.nn.Module, tape: Tape, calls: list[Call], given: Any) -> bool:
    """Whether the checks need none of these calls, and all that they train is the model's or was passed to it."""
    on_gpu = any(map(tensors.is_on_gpu, model.parameters()))
    if any(_is_needed_live(call, on_gpu) or _writes_to_a_view_of_outside(tape, call) for call in calls):
        return False
    known = set(map(id, (*model.parameters(), *tensors_in(given))))
    return all(id(tensor) in known for tensor in outside_tensors_of(calls) if is_trainable(tensor))


def _can_be_saved(model: torch.nn.Module, changing: dict[Hashable, Place]) -> bool:
    """Whether a copy of the state that changes is cheap, and can be put back without harm."""
    modules = list(model.modules())
    if len(changing) > _MAX_CHANGING or any(id(compat.parameter_table(module)) in changing for module in modules):
        return False  # the latter as under `functional_call`. The checks would look at the wrong weights
    own = {id(table) for module in modules for table in (vars(module), compat.buffer_table(module))}
    if has_other_thread() and not own.issuperset(changing):
        return False  # it may be another thread that changes it
    contents = Contents((), changing.values())
    saved = [access.read(holder) for access, holder in contents.places if not access.is_random]
    if ReachableState(saved, (torch.Tensor,), follow_globals=False).has_reached(model):
        return False  # the tape would keep the model alive
    return contents.is_complete and sum(t.numel() * t.element_size() for t in contents.tensors) <= _MAX_HELD_BYTES


def _key(place: Place) -> Hashable:
    holder = place[1]
    return (id(holder[0]), holder[1]) if type(holder) is tuple else id(holder)


def _plain_containers(item: Any) -> list[Any]:
    if type(item) not in (tuple, list, dict):
        return []
    return [
        item,
        *(inner for part in (item.values() if type(item) is dict else item) for inner in _plain_containers(part)),
    ]


def _is_spread(model: torch.nn.Module) -> bool:
    """Whether a part of its call lies elsewhere: on other threads or processes, or in Keras's own context."""
    homes = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    is_wrapped = any(home.startswith(("torch.distributed.fsdp", "torch.nn.parallel", "keras.")) for home in homes)
    return is_wrapped or any(hasattr(weight, "device_mesh") for weight in model.parameters())


def _global_random_state() -> bytes:
    return pickle.dumps([access.read(holder) for access, holder in global_generators()])


def _is_needed_live(call: Call, on_gpu: bool) -> bool:
    """An evaluation's loss is checked where it is made. So is the input of a kernel that would assert on it."""
    may_assert = call.kind & kinds.ASSERTS and on_gpu
    return bool(call.kind & _NEEDED_LIVE or may_assert or (call.kind & kinds.LOSS and not call.grad_enabled))


def _targets(call: Call) -> Any:
    kwargs = call.kwargs or {}
    return kwargs.get("out", call.args[:1] or kwargs.get("tensor")) if call.kind & kinds.WRITES else None


def _written_by(calls: list[Call]) -> list[torch.Tensor]:
    return [tensor for call in calls for tensor in tensors_in(_targets(call))]


def _writes_to_a_view_of_outside(tape: Tape, call: Call) -> bool:
    return any(tape.outside_base(made) is not None for made in made_in(_targets(call)))
