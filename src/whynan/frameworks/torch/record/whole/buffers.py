"""The tensors that a model holds besides its parameters. A call that is recorded whole may write to any of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.record.writes import Undo
from whynan.frameworks.torch.tensors import has_storage, is_readable

_COPY_BYTES = 2**16
_MAX_COPIES = 256

Name = tuple[dict[str, Any], str]  # a module's table of buffers or of attributes, and a key in it


class _Steady(NamedTuple):
    table: dict[str, Any]
    name: str
    tensor: torch.Tensor
    version: int
    copy: torch.Tensor | None


def held_by(model: torch.nn.Module) -> list[tuple[Name, torch.Tensor]]:
    tables = [table for module in model.modules() for table in (compat.buffer_table(module), vars(module))]
    return [((table, name), item) for table in tables for name, item in table.items() if type(item) is torch.Tensor]


class ModelBuffers:
    """Running statistics and counters are copied before each step. The rest are only watched for a change."""

    def __init__(self, routine: list[Name], statistics: list[Name], steady: list[Name]) -> None:
        self._routine, self._statistics = routine, statistics
        self._steady: list[_Steady] = []
        for table, name in steady:
            tensor = table[name]
            is_small = has_storage(tensor) and tensor.nbytes <= _COPY_BYTES and len(self._steady) < _MAX_COPIES
            copy = tensor.detach().clone() if is_small else None
            self._steady.append(_Steady(table, name, tensor, compat.version(tensor), copy))

    def have_changed(self) -> bool:
        for table, name, tensor, version, _ in self._steady:
            if table.get(name) is not tensor or compat.version(tensor) != version:
                return True
        return False

    def catch_up(self) -> None:
        """They were changed between two calls, as by training a model that is now being evaluated."""
        current = [(table, name, table.get(name)) for table, name, *_ in self._steady]
        self._steady = [
            _Steady(*held, compat.version(held[2]), None) for held in current if type(held[2]) is torch.Tensor
        ]

    def save_routine(self, tape: Tape) -> None:
        if self._routine:
            tape.writes.save_ahead([tensor for table, name in self._routine if (tensor := table.get(name)) is not None])
            tape.statistics += [tensor for table, name in self._statistics if (tensor := table.get(name)) is not None]

    def record_changes(self, tape: Tape) -> list[tuple[Name, torch.Tensor]]:
        """Put the unforeseen writes of a call on the tape. Returns the tensors that it replaced."""
        replaced = []
        for table, name, tensor, version, copy in self._steady:
            if table.get(name) is not tensor:
                replaced.append(((table, name), tensor))
            if compat.version(tensor) != version:
                tape.writes.undo.append(Undo(tensor.detach(), copy))
                tape.writes.can_be_undone &= copy is not None
                tape.stored += [(tensor, tensor.detach())] * is_readable(tensor)
        return replaced
