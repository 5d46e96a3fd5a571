"""The settings under which PyTorch runs a step again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import randomness
from whynan.runtime.signals import signals_held


@contextlib.contextmanager
def autocasting(state: tuple[tuple[str, torch.dtype], ...]) -> Iterator[None]:
    """Autocast as it was when `autocast_state` gave this."""
    with contextlib.ExitStack() as stack:
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


@contextlib.contextmanager
def plain_pytorch(*, draws: bool = True) -> Iterator[None]:
    """Leave whatever modes the program was in when it tripped.

    If the block `draws` random numbers, the generators are put back afterwards, and no signal handler sees them moved.
    """
    with contextlib.ExitStack() as stack:
        if draws:
            stack.enter_context(signals_held())
            stack.enter_context(randomness.rewound(randomness.save((), None)))
        stack.enter_context(compat.dispatch_modes_off())
        stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda", "xpu", "mps"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # An accelerator's backward pass would run on another thread, which has its own frames and sequence numbers.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield
