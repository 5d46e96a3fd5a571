"""The failing step on disk: its calls in order, with the data and the random state that each one was given.

A call is known again in another process by the text of its line, so an edit elsewhere in the file does no harm.
"""

from __future__ import annotations

from typing import Any, TypedDict

import numpy as np
import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.loaders import Handed, signature_of
from whynan.frameworks.torch.record.sites import locations
from whynan.frameworks.torch.record.tape import Call, Made, Tape, leaves
from whynan.frameworks.torch.replay.failure import Failure
from whynan.frameworks.torch.replay.player import Replay
from whynan.frameworks.torch.replay.sandbox import Sandbox
from whynan.frameworks.torch.tensors import PLAIN, has_graph, map_nested, tensors_in
from whynan.model.options import STEP_FILE
from whynan.model.step import Saver
from whynan.records.counters import counters
from whynan.runtime.signals import signals_held

_MAX_BYTES = 2**28


class SavedCall(TypedDict):
    numbers: str  # its arguments that are plain numbers
    data: dict[int, torch.Tensor]  # by their position among its tensors
    result: torch.Tensor | None  # where it takes the batch from a larger table, or from Python's own data
    random: list[torch.Tensor]
    reads_weights: bool


def key_of(func: Any, site: Any, grad_enabled: bool) -> str:
    lines = (location and (location.source or str(location.line)).strip() for location in locations(site))
    return repr((kinds.name_of(func), grad_enabled, *lines))


def numbers_of(args: Any, kwargs: Any) -> str:
    return repr([leaf for leaf in leaves([list(args), kwargs]) if type(leaf) in (int, float, bool)])


def saver(failure: Failure, handed: list[Handed]) -> Saver:
    return Saver(STEP_FILE, 0, lambda path: _write(failure, handed, path))


def _write(failure: Failure, handed: list[Handed], path: str) -> str:
    tape = failure.tape
    saved: dict[str, Any] = {"step": tape.step, "counters": counters(), "calls": {}}
    if not tape.calls:  # under `--light`
        saved["random"] = [state for _, state in tape.random_at_start or ()]
    else:
        replay = failure.replay
        behind = [call for packed, _ in tape.losses for call in tape.calls_behind(packed)]
        saved["calls"], handed = _calls(failure, replay, behind), _read_by(tape, behind, handed)
    torch.save(saved | {"batches": _keys(handed, tape.backwards)}, path)
    return path


def _calls(failure: Failure, replay: Replay, behind: list[Call]) -> dict[str, list[SavedCall]]:
    if not behind:
        raise ValueError("the step has no loss")
    step = _SavedCalls(failure, {key_of(call.func, call.site, call.grad_enabled) for call in behind})
    with signals_held(), replay.playing(Sandbox()) as player:

        def invoke(position: int, call: Call, args: Any, kwargs: Any) -> Any:
            if call.kind & kinds.BACKWARD and not call.outputs:
                return None
            saved = step.add(call, args, kwargs) if position >= replay.earlier else None
            result = player.invoke(position, call, args, kwargs)
            if saved and not saved["reads_weights"] and _takes_a_batch(call) and type(result) is torch.Tensor:
                saved["result"] = step.copy(result)
            return result

        player.play(invoke)
    return step.calls


class _SavedCalls:
    def __init__(self, failure: Failure, keys: set[str]) -> None:
        self.calls: dict[str, list[SavedCall]] = {key: [] for key in keys}
        self._in_models = {id(tensor) for _, tensor, _ in failure.names.tensors}
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._bytes = 0

    def add(self, call: Call, args: Any, kwargs: Any) -> SavedCall | None:
        """Save what the call reads from outside the step, if it is on a line that leads to the loss."""
        calls = self.calls.get(key_of(call.func, call.site, call.grad_enabled))
        if calls is None:
            return None
        packed: list[Any] = []
        map_nested((call.args, call.kwargs), (Made, torch.Tensor), packed.append)
        packed = [item for item in packed if type(item) is Made or isinstance(item, torch.Tensor)]
        outside = {position: item for position, item in enumerate(packed) if type(item) is not Made}
        if any(map(has_graph, outside.values())):
            raise ValueError("the step began before the last update")
        weights = {position for position, item in outside.items() if item.requires_grad or id(item) in self._in_models}
        skipped = weights | ({0} if call.kind & (kinds.PICKS | kinds.WRITES) else set())
        given = list(tensors_in((args, kwargs)))
        saved = SavedCall(
            numbers="" if _takes_a_batch(call) and not weights else numbers_of(args, kwargs),
            data={position: self.copy(given[position]) for position in outside.keys() - skipped},
            result=None,
            random=[state for _, state in call.random_state or ()],
            reads_weights=bool(weights or call.kind & kinds.OPAQUE),
        )
        calls.append(saved)
        return saved

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._copies:
            if type(tensor) not in PLAIN or tensor.layout is not torch.strided:
                raise ValueError("the batch holds a tensor that is not a plain one")
            self._bytes += tensor.nbytes
            if self._bytes > _MAX_BYTES:
                raise ValueError(f"the batch is larger than {_MAX_BYTES >> 20} MB")
            with compat.dispatch_modes_off():
                self._copies[id(tensor)] = tensor, tensor.detach().to("cpu", copy=True)
        return self._copies[id(tensor)][1]


def _takes_a_batch(call: Call) -> bool:
    """Whether it picks rows of a tensor from outside the step, or makes a tensor from a list or an array."""
    first = call.args[0] if call.args else None
    if call.kind & kinds.PICKS:
        return isinstance(first, torch.Tensor) and not call.kind & kinds.WRITES
    return call.name in ("tensor", "as_tensor", "asarray") and isinstance(
        first, list | tuple | np.ndarray | int | float
    )


def _read_by(tape: Tape, behind: list[Call], handed: list[Handed]) -> list[Handed]:
    """A trainer fetches ahead. So a batch does not count if it is still alive, and no call has read it."""
    read = {id(leaf) for call in behind for leaf in leaves([call.args, call.kwargs])}
    used = []
    for batch in handed:
        alive = [leaf for reference in batch.leaves if (leaf := reference()) is not None]
        is_unread = bool(alive) and read.isdisjoint(id(tape.pack(leaf)) for leaf in alive)
        if batch.step >= tape.step - 1 and not is_unread:
            used.append(batch)
    return used


def _keys(handed: list[Handed], backwards: int) -> dict[str, list[Any]]:
    """The keys of the step's batches, for each loader. There is one batch for each backward pass."""
    by_pass: dict[int, list[Handed]] = {}
    for batch in handed:
        by_pass.setdefault(id(batch.during), []).append(batch)
    found = {}
    for batches in by_pass.values():
        keys = [np.asarray(batch.keys) for batch in batches[-max(backwards, 1) :]]
        signature = signature_of(batches[-1].during.find_dataset())
        if signature and all(array.dtype.kind in "iu" for array in keys):
            found[signature] = [array.tolist() for array in keys]
    return found
