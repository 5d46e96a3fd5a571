"""Make the `forward` and the `backward` of each custom Function a `Kernel`, since one may launch kernels of its own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd.function import Function, FunctionCtx

from whynan.frameworks.torch.record.kernels import Kernel
from whynan.runtime.adapter import Adapter


@contextlib.contextmanager
def functions_as_kernels() -> Iterator[None]:
    """It leaves out PyTorch's own Functions, which only call ops or the program."""
    patches, classes = Adapter(), Function.__subclasses__()
    try:
        for cls in classes:
            classes += cls.__subclasses__()
            for name in vars(cls).keys() & {"forward", "backward"}:
                if not cls.__module__.startswith("torch."):
                    patches.patch(cls, name, _as_kernel(f"{cls.__name__}.{name}", getattr(cls, name)))
        yield
    finally:
        patches.remove()


def _as_kernel(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """What the context holds becomes an argument, and what is put there a result. So the call can be made alone."""

    def without_context(given: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        context = FunctionCtx()
        vars(context).update(given)
        result = function(context, *args, **kwargs)
        return result, {key: item for key, item in vars(context).items() if key not in given}

    @functools.wraps(function)
    def call(context: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(context, "needs_input_grad"):  # the class has a `setup_context`
            return Kernel(name, function)(context, *args, **kwargs)
        given = dict(vars(context), needs_input_grad=context.needs_input_grad, saved_tensors=context.saved_tensors)
        result, added = Kernel(name, without_context)(given, *args, **kwargs)
        for key, item in added.items():
            setattr(context, key, item)
        return result

    return call
