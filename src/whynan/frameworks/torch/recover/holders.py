"""The program's objects that hold training state, by the names that it has for them."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.records import objects

_KNOWN = (Module, Optimizer, LRScheduler, torch.amp.GradScaler)


def holders(*, of_any_class: bool) -> dict[str, Any]:
    """Each whole model, optimizer, scheduler and loss scaler, and each trained tensor that has a variable of its own.

    With `of_any_class`, so is any object of the user's with a `state_dict`, such as an average of the weights.
    What only a library holds is named after its class.
    """
    variables = objects.variables()
    own = [(name, thing) for name, thing in variables if not name.startswith("_")]
    found: dict[int, tuple[str, Any]] = {}
    for path, thing in (*objects.reachable(own), *objects.reachable(variables)):
        is_public = objects.public_name(path) == path
        if objects.is_a(thing, _KNOWN) or (is_public and _holds_state(thing, path, of_any_class)):
            thing = unwrapped(thing)
            found.setdefault(id(thing), (path if is_public else type(thing).__name__, thing))
    models = [thing for _, thing in found.values() if objects.is_a(thing, Module)]
    parts = {id(part) for model in models for part in (*model.modules(), *model.parameters()) if part is not model}
    named: dict[str, Any] = {}
    for name, thing in found.values():
        if id(thing) not in parts and (not objects.is_a(thing, Module) or _has_state(thing)):
            named[f"{name} {len(named)}" if name in named else name] = thing
    return named


def _has_state(model: Module) -> bool:
    """It does not ask for the `state_dict`, which FSDP would gather from all ranks."""
    return any(True for _ in (*model.parameters(), *model.buffers()))


def _holds_state(thing: Any, path: str, of_any_class: bool) -> bool:
    if type(thing) in (torch.Tensor, torch.nn.Parameter):
        return path.isidentifier() and thing.requires_grad and thing.is_leaf
    return of_any_class and hasattr(type(thing), "state_dict") and hasattr(type(thing), "load_state_dict")


def unwrapped(thing: Any) -> Any:
    """A model without DDP's and `torch.compile`'s wrappers. Anything else stays as it is."""
    if not objects.is_a(thing, Module):
        return thing
    inner = thing.module if isinstance(thing, DistributedDataParallel) else compat.uncompiled(thing)
    return thing if inner is None else unwrapped(inner)


def kind_of(holder: Any) -> str:
    """Equal for a holder and its counterpart in another run of the program."""
    tensors: Any = [holder] if isinstance(holder, torch.Tensor) else []
    if isinstance(holder, Module | Optimizer):
        tensors = holder.parameters() if isinstance(holder, Module) else parameters_of(holder)
    shapes = [tuple(tensor.shape) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    return f"{type(holder).__name__} {zlib.crc32(repr(shapes).encode())}"
