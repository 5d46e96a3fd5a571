"""What stands in for `Module.__call__`. It adds no frame, so a deep model recurses as far as it does unwatched."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from whynan.frameworks.torch import compat, compiled
from whynan.frameworks.torch.monitor import Monitor
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.borrowing import weakly
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.source.stacks import REPLACED_FRAMES

_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_ORDINARY, _SCRIPTED, _COMPILED, _FUSED, _REPLICATED = range(5)


class _Classes(dict[type, int]):
    def __missing__(self, kind: type) -> int:
        if len(self) > 4096:  # some libraries make a class for each module
            self.clear()
        bases = {torch.jit.ScriptModule: _SCRIPTED, _ATTENTION: _FUSED, DistributedDataParallel: _REPLICATED}
        found = next((sort for base, sort in bases.items() if issubclass(kind, base)), _ORDINARY)
        self[kind] = _COMPILED if compat.wraps_compiled(kind) else found
        return self[kind]


def wrap_module_call(monitor: Monitor, original: Callable[..., Any]) -> Callable[..., Any]:
    recorders, local, classes = monitor.recorders, monitor.recorders.local, _Classes()
    entry = compat.module_entry if compat.is_own_module_call(original) else lambda m: functools.partial(original, m)

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        recorder = getattr(local, "recorder", None) or recorders.current()
        if recorder.paused:
            return entry(self)(*args, **kwargs)
        outer, run, sort = recorder.module, entry(self), classes[type(self)]
        if outer is None and (compat.in_backward() or not recorders.active):
            return run(*args, **kwargs)
        try:
            if outer is None:
                monitor.enter_model(recorder, self, args, kwargs)
            recorder.module = id(self), type(self)
            if sort:
                run = _special_call(recorder, self, sort, run)
            if not sort and (outer is None or classes[outer[1]] == _REPLICATED):
                result = monitor.model_calls.call(recorder, self, run, args, kwargs)
            else:
                result = run(*args, **kwargs)
        finally:
            recorder.module = outer
        if outer is None:
            monitor.leave_model(recorder, self, result)
        return result

    if compat.is_own_module_call(original):
        REPLACED_FRAMES[call.__code__] = compat.module_call_in_traceback
    return call


def _special_call(recorder: Recorder, module: nn.Module, sort: int, run: Callable[..., Any]) -> Callable[..., Any]:
    if sort == _COMPILED:
        compiled.wrap_forward(module)
    if sort == _SCRIPTED or (sort == _FUSED and _may_take_fast_path(module)):
        kind = kinds.FUSED if sort == _FUSED else 0
        return lambda *args, **kwargs: recorder.record_opaque(weakly(module), run, args, kwargs, kind)
    return run


def _may_take_fast_path(attention: nn.Module) -> bool:
    """It leaves that path under any function mode, which would change its bits."""
    if attention.training:
        return False
    with compat.functions_unhooked():
        return not (torch.is_grad_enabled() and any(weight.requires_grad for weight in attention.parameters()))
