"""Copies of the state that a step changes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.tensors import map_nested


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_standard(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its `step` is one of PyTorch's own, or whynan's stand-in for one of Keras's."""
    return type(optimizer).step.__module__.startswith(("torch.optim.", "torch.distributed.optim.", "whynan."))


class _Copy:
    def __init__(self, tensor: torch.Tensor, on_cpu: bool) -> None:
        self.device = tensor.device
        self.contents = tensor.detach().to("cpu" if on_cpu else tensor.device, copy=True)

    def fresh(self) -> torch.Tensor:
        return self.contents.to(self.device, copy=True)


class Snapshot:
    """An optimizer's parameters and state. Restoring it leaves the snapshot whole."""

    def __init__(self, optimizer: torch.optim.Optimizer, *, on_cpu: bool = False) -> None:
        self._optimizer = optimizer
        self._weights = [(weight, _Copy(weight, on_cpu)) for weight in parameters_of(optimizer)]
        self._state = map_nested(dict(optimizer.state), torch.Tensor, lambda tensor: _Copy(tensor, on_cpu))

    def has_same_weights(self) -> bool:
        return all(torch.equal(weight.to(saved.contents.device), saved.contents) for weight, saved in self._weights)

    def restore(self) -> None:
        for weight, saved in self._weights:
            weight.data.copy_(saved.contents)
        self._optimizer.state.clear()
        self._optimizer.state.update(map_nested(self._state, _Copy, _Copy.fresh))


class BufferSnapshot:
    """Modules' buffers, whether the step writes into them or assigns new ones."""

    def __init__(self, roots: Iterable[torch.nn.Module], *, on_cpu: bool = False) -> None:
        tables = [compat.buffer_table(module) for root in roots for module in root.modules()]
        self._buffers: list[tuple[dict[str, Any], str, torch.Tensor, _Copy]] = [
            (table, name, buffer, _Copy(buffer, on_cpu))
            for table in tables
            for name, buffer in table.items()
            if buffer is not None and not torch.nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        for table, name, buffer, saved in self._buffers:
            fits = (buffer.shape, buffer.dtype) == (saved.contents.shape, saved.contents.dtype)
            table[name] = buffer if fits and not buffer.is_inference() else saved.fresh()
            if table[name] is buffer:
                buffer.data.copy_(saved.contents)
