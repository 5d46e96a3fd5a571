"""Calls that PyTorch's modes may not see into, such as a Triton kernel or a TorchScript function."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.recorders import Recorders
from whynan.runtime.adapter import Adapter
from whynan.runtime.imports import when_imported

_TRITON = "triton.runtime.jit"


class Kernel(NamedTuple):
    """A call that may write to memory without an op. A replay that finds that it does takes it for one op."""

    name: str
    run: Callable[..., Any]
    launch: int = 0  # `kinds.LAUNCH` for Triton's, which holds no op and is compiled for the dtypes that it is given

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call, through the replay's mode if there is one."""
        call_kernel = getattr(compat.dispatch_mode(), "call_kernel", None)
        return call_kernel(self, args, kwargs)[0] if call_kernel else self.run(*args, **kwargs)


def record_kernels(adapter: Adapter, recorders: Recorders) -> None:
    """Put each such call on the tape. Otherwise its results would pass for data, or for memory that nothing wrote."""

    def record(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (recorder := recorders.current()).is_recording():
            return recorder.record_opaque(kernel, kernel.run, args, kwargs, kernel.launch)
        return kernel(*args, **kwargs)

    def call_script(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        return record(Kernel(f"script::{script.name}", partial(original, script)), *args, **kwargs)

    def with_grid(original: Any, function: Any, grid: Any) -> Any:
        launch = original(function, grid)
        while hasattr(function, "fn"):  # an autotuner wraps the kernel, and that wraps the Python
            function = function.fn
        return partial(record, Kernel(f"triton::{function.__name__}", launch, kinds.LAUNCH))

    def attach_to_triton() -> None:
        adapter.wrap(sys.modules[_TRITON].KernelInterface, "__getitem__", with_grid)

    adapter.wrap(torch.ScriptFunction, "__call__", call_script)
    adapter.on_remove(when_imported(_TRITON, attach_to_triton))
