"""Saves the state from before a failing step: as the program's trainer would, or as an ordinary checkpoint."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds, randomness
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.recover.holders import holders, kind_of, unwrapped
from whynan.frameworks.torch.tensors import has_nan, has_storage, is_readable, is_training, tensors_in
from whynan.model.step import Saver
from whynan.records.counters import counters

STATE_FILE = "state.pt"
_STEP_NAME = re.compile("step|iter")
_SMALL_BYTES = 2**28


class SavedState:
    """`updates` is how many the failing optimizer has made in this run. `by_trainer` writes a trainer's checkpoint."""

    def __init__(self, tape: Tape, optimizer: Optimizer | None, updates: int, by_trainer: Saver | None) -> None:
        self._tape, self._optimizer, self._updates = tape, optimizer, updates
        self._by_trainer = by_trainer
        self._holders = holders(of_any_class=self._by_trainer is None)
        self._models = self._whole_models()

    def savers(self) -> list[Saver]:
        """The one to resume from, and the one that `whynan rerun` loads."""
        states = [list(optimizer.state.values()) for optimizer in self._held(Optimizer)]
        held = [[model.state_dict() for model in self._held(Module)], states]
        size = sum({id(tensor): tensor.nbytes for tensor in tensors_in(held) if has_storage(tensor)}.values())
        plain = Saver(STATE_FILE, size, functools.partial(self._as_before, self._write))
        if self._by_trainer is None:
            return [plain, plain]
        write: Any = self._by_trainer.write
        return [Saver(self._by_trainer.name, size, functools.partial(self._as_before, write)), plain]

    def _held(self, kind: type) -> list[Any]:
        return [holder for holder in self._holders.values() if isinstance(holder, kind)]

    def _whole_models(self) -> list[Module]:
        """The models that the step called, or called a part of."""
        called = [unwrapped(model) for tape in (self._tape.previous, self._tape) if tape for model in tape.models()]
        wholes = [*self._held(Module), *called]
        owners = [next(whole for whole in wholes if any(part is model for part in whole.modules())) for model in called]
        return list({id(model): model for model in owners if model.state_dict()}.values())

    def _as_before(self, write: Callable[[str], str], path: str) -> str:
        with as_before(self._tape):
            buffers = (buffer for model in self._models for buffer in model.buffers())
            if any(map(has_nan, filter(is_readable, buffers))):
                raise ValueError("a buffer holds NaN, and whynan has no copy of it from before the step")
            return write(path)

    def _write(self, path: str) -> str:
        own = [self._optimizer] if self._optimizer else []
        others = [one for one in self._held(Optimizer) if one is not self._optimizer]
        owned = {id(weight) for model in self._models for weight in model.parameters()}
        named = {}
        for name, holder in self._holders.items():
            with contextlib.suppress(TypeError):  # it would keep `torch.load` from opening the file
                named[name] = self._state_of(holder)
        checkpoint = {
            "step": self._programs_step(),
            "counters": counters(),
            "named": named,
            "kinds": {name: kind_of(self._holders[name]) for name in named},
            "needed": list(map(kind_of, self._models + own)),
            "models": list(map(self._state_of, dict.fromkeys([*self._models, *self._held(Module)]))),
            "optimizers": list(map(self._state_of, own + others)),
            "parameters": [weight.detach() for one in own for weight in parameters_of(one) if id(weight) not in owned],
            "random": torch.get_rng_state(),
        }
        torch.save(checkpoint, path)
        names = ", ".join(f"`{name}`" for name in itertools.islice(named, 8)) or "nothing"
        return f'`torch.load(PATH)["named"]` holds {names}. The step that failed is {checkpoint["step"]}.'

    def _state_of(self, holder: Any) -> Any:
        """Beside a trainer's own checkpoint, a large model's frozen weights are left out: the program loads those."""
        if isinstance(holder, torch.Tensor):
            return holder.detach()
        state = holder.state_dict()
        if self._by_trainer and isinstance(holder, Module):
            frozen = {name: weight for name, weight in holder.named_parameters() if not weight.requires_grad}
            for name in frozen if sum(weight.nbytes for weight in frozen.values()) > _SMALL_BYTES else ():
                state.pop(name, None)
        return state if isinstance(holder, Module) else _plain(state)

    def _programs_step(self) -> int:
        """The failing step by the program's own count. whynan's differs after a resume, and with two optimizers.

        A counter that is below the number of updates starts again in each epoch.
        """
        states = self._optimizer.state.values() if self._optimizer else ()
        made = max([self._updates, *(int(own["step"]) for own in states if isinstance(own, dict) and "step" in own)])
        loops = counters()
        counts = (count for name, count in loops.items() if _STEP_NAME.search(name) or len(loops) == 1)
        return next((count for count in counts if count >= made), made)


def _plain(item: Any) -> Any:
    """The same in the types that `torch.load` accepts by default. Raises TypeError for any other."""
    if type(item) in (dict, OrderedDict, Counter):
        return type(item)({key: _plain(value) for key, value in item.items()})
    if type(item) in (list, tuple):
        return type(item)(map(_plain, item))
    if isinstance(item, np.generic):
        return item.item()
    if item is None or isinstance(item, torch.Tensor | int | float | str | bytes | torch.dtype):
        return item
    raise TypeError(f"the state holds a {type(item).__name__}")


@contextlib.contextmanager
def as_before(tape: Tape) -> Iterator[None]:
    """Take back, for the block, the step's random draws and its writes to its models, such as running statistics."""
    models = list(filter(is_training, tape.models()))
    fixed = (
        tensor for model in models for tensor in (*model.buffers(), *model.parameters()) if not tensor.requires_grad
    )
    storages = {compat.storage_key(tensor) for tensor in fixed if has_storage(tensor)}
    with contextlib.ExitStack() as afterwards, randomness.rewound(_random_state_before(tape)):
        for target, before in reversed(tape.writes.undo):
            if before is not None and compat.storage_key(target) in storages:
                afterwards.callback(target.data.copy_, target.detach().clone())
                target.data.copy_(before)
        yield


def _random_state_before(tape: Tape) -> randomness.State:
    """The state that the step first drew from. An evaluation that came before it is on the same tape."""
    if tape.random_at_start:
        return tape.random_at_start
    in_models = [(i, call) for i, call in enumerate(tape.calls) if call.module or call.kind & kinds.OPAQUE]
    evaluated = [i for i, _ in itertools.takewhile(lambda entry: not entry[1].grad_enabled, in_models)]
    first: dict[int, Any] = {}
    for call in tape.calls[max(evaluated, default=-1) + 1 :]:
        for generator, state in call.random_state or ():
            first.setdefault(id(generator), (generator, state))
    return list(first.values())
