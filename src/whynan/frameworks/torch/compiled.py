"""Compiled code runs unrecorded and at full speed. A replay runs the Python that it was compiled from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.borrowing import weakly
from whynan.frameworks.torch.record.recorders import Recorders
from whynan.frameworks.torch.replay import flex

# Compiled code outlives the `watch` block that it was made in, and may be called in the next.
watching: Recorders | None = None


def wrap_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile, **options)
        compiled = original(model, **options)
        if compat.wraps_compiled(type(compiled)):
            wrap_forward(compiled)
        if isinstance(model, torch.nn.Module | type):
            return compiled
        return _recorded(compiled, flex.attend if compat.is_flex_kernel(model) else model)

    return compile


def wrap_forward(module: Any) -> None:
    """Dynamo compiles once for each stack of modes, so ours must be off it however the module is called."""
    if getattr(module.forward, "__code__", None) is not _RECORDED:
        eager = compat.uncompiled(module)
        module.forward = _recorded(
            module.forward, eager.module if isinstance(eager, DistributedDataParallel) else eager
        )


def _recorded(compiled: Callable[..., Any], eager: Any) -> Callable[..., Any]:
    replayed = weakly(eager)

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or watching is None:
            return compiled(*args, **kwargs)
        recorder = watching.current()
        if recorder.session.busy:
            return eager(*args, **kwargs)
        if not recorder.is_recording():
            return compiled(*args, **kwargs)
        return recorder.record_opaque(replayed, compiled, args, kwargs, kinds.COMPILED)

    return call


_RECORDED = _recorded(print, print).__code__
compat.never_compile(_recorded(print, print))
