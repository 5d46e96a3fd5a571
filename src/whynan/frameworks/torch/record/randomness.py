"""Saving and restoring the random state that a call draws from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from whynan.frameworks.torch import compat

State = list[tuple[Any, torch.Tensor]]  # each generator, and its state
_HAS_MPS: bool = torch.backends.mps.is_available()


class _MpsGenerator:
    """The default generator of Apple's GPU, which PyTorch only offers through functions."""

    device = torch.device("mps")
    get_state, set_state = staticmethod(torch.mps.get_rng_state), staticmethod(torch.mps.set_rng_state)


_ALWAYS = [torch.default_generator, *[_MpsGenerator()] * _HAS_MPS]


def generators(device: torch.device | None = None) -> list[Any]:
    """The default generators that are in use: the CPU's, and those of `device` or else of every GPU."""
    if not torch.cuda.is_initialized() or compat.is_capturing() or (device is not None and device.type != "cuda"):
        return _ALWAYS
    if device is None:
        return [torch.default_generator, *torch.cuda.default_generators]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def default_generator(device: torch.device) -> Any:
    """None on a device whose generator is not known."""
    return next((generator for generator in generators(device) if generator.device.type == device.type), None)


def save(args: Any, kwargs: dict[str, Any] | None) -> State:
    """The state that one op draws from. With no arguments, that of code that may draw on any device."""
    own = kwargs.get("generator") if kwargs else None
    if not compat.HAS_CUDA:
        return [(generator, generator.get_state()) for generator in ([own] if own else _ALWAYS)]
    if own:
        return [] if compat.is_capturing() else [(own, own.get_state())]  # a capture forbids asking
    on_gpu = args and isinstance(args[0], torch.Tensor) and args[0].is_cuda and not (kwargs and "device" in kwargs)
    return [(g, g.get_state()) for g in generators(args[0].device if on_gpu else None)]


@contextlib.contextmanager
def rewound(state: State) -> Iterator[None]:
    """Draw from `state` for the block, and leave the generators as they were."""
    current = [(generator, generator.get_state()) for generator, _ in state]
    for generator, saved in state:
        generator.set_state(saved)
    try:
        yield
    finally:
        for generator, saved in current:
            generator.set_state(saved)
