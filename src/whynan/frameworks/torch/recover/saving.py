"""Saves the state before a failing step as an ordinary checkpoint."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.frameworks.torch.record.tape import Tape


def save_state(path: str, tape: Tape, optimizer: Optimizer, others: Iterable[Optimizer]) -> str:
    """Returns how to resume from it."""
    models = _outermost_models(tape)
    owned = {id(weight) for model in models for weight in model.parameters()}
    optimizers = [optimizer, *(other for other in others if other is not optimizer)]
    checkpoint = {
        "step": tape.step,
        "models": [model.state_dict() for model in models],
        "optimizers": [one.state_dict() for one in optimizers],
        "parameters": [weight.detach() for weight in parameters_of(optimizer) if id(weight) not in owned],
    }
    torch.save(checkpoint, path)
    named = [", ".join(type(item).__name__ for item in items) or "none" for items in (models, optimizers)]
    return f'`torch.load` gives a `state_dict` for each of "models" ({named[0]}) and "optimizers" ({named[1]})'


def _outermost_models(tape: Tape) -> list[torch.nn.Module]:
    """Those that the step called and that have any state, without their wrappers."""
    called = [_unwrapped(model) for one in (tape.previous, tape) if one for model in one.models()]
    parts = {id(part) for model in called for part in model.modules() if part is not model}
    return list({id(model): model for model in called if id(model) not in parts and model.state_dict()}.values())


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    inner = model.module if isinstance(model, DistributedDataParallel) else compat.uncompiled(model)
    return model if inner is None else _unwrapped(inner)
