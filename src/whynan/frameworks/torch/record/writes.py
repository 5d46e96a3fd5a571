"""What a step has overwritten in the tensors that outlive it, so that a replay can start where the step did."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.tensors import PLAIN, has_storage

_BUDGET_BYTES = 8 * 2**20
_ALWAYS_COPIED_BYTES = 2**16


class Undo(NamedTuple):
    """An outside tensor that the step wrote to. `before` is None where a copy would have cost too much."""

    target: torch.Tensor
    before: torch.Tensor | None


class Writes:
    def __init__(self) -> None:
        self.undo: list[Undo] = []
        self.swaps: list[tuple[torch.Tensor, torch.Tensor]] = []  # each tensor whose `.data` was set, and its old one
        self.routine: dict[int, torch.Tensor] = {}  # the statistics and counters that modules write in every step
        self.can_be_undone = True
        self.budget: float = _BUDGET_BYTES
        self._saved_ahead: set[int] = set()
        self._saved_whole: dict[int, torch.Tensor] = {}
        self._bytes = 0

    def save(self, target: torch.Tensor, base: torch.Tensor) -> None:
        """Copy `target`, which is `base` or a view of it, before it is written to."""
        if id(base) in self._saved_whole or type(target) not in PLAIN or not has_storage(target):
            return
        if target.numel() == base.numel():
            self._saved_whole[id(base)] = base
        size = target.nbytes
        affordable = size <= _ALWAYS_COPIED_BYTES or self._bytes + size <= self.budget
        self._bytes += size * affordable
        self.can_be_undone &= affordable
        alias = target.detach()
        self.undo.append(Undo(alias, alias.clone() if affordable else None))

    def save_data(self, target: torch.Tensor) -> None:
        """Keep the memory of a tensor whose `.data` is about to be set."""
        if self._bytes + target.nbytes <= self.budget:
            self._bytes += target.nbytes
            self.swaps.append((target, target.data))
        else:
            self.can_be_undone = False

    def save_ahead(self, targets: Sequence[torch.Tensor]) -> None:
        """Copy in one op what the step is expected to write. One op for each would be most of whynan's cost."""
        if new := {id(target): target for target in targets if id(target) not in self._saved_whole}:
            self._saved_ahead.update(new)
            self._saved_whole |= new
            self.undo += map(Undo, new.values(), compat.foreach_copies(list(new.values())))

    def was_saved_ahead(self, targets: Sequence[torch.Tensor]) -> bool:
        """Whether these need no copy of their own. They are then expected in the next step too."""
        for target in targets:
            if id(target) not in self._saved_ahead:
                return False
            self.routine[id(target)] = target
        return True

    def before(self, base: torch.Tensor) -> torch.Tensor | None:
        """What a tensor held before the step, if all of it was copied."""
        whole = (base.data_ptr(), base.shape, base.stride())
        return next(
            (old for target, old in self.undo if (target.data_ptr(), target.shape, target.stride()) == whole), None
        )

    def take_back(self, since: int = 0) -> None:
        """Put the old values back into the program's tensors, for the writes from number `since` on."""
        for target, before in reversed(self.undo[since:]):
            if before is not None:
                target.data.copy_(before)
        for target, before in reversed(self.swaps):
            target.data = before
