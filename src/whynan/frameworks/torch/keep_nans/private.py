"""Put a Python function in front of an ATen op's kernels. This is all of `keep_nans` that uses private APIs.

The function is registered at the BackendSelect dispatch key, which every call passes just before its device's kernel.
So it holds in every thread, under every alias of the op, and inside library and compiled code. Autograd, autocast and
the dispatch modes all come before it, and see one op as they always did. A function mode would do none of that, and
would switch off the fast paths of `nn.MultiheadAttention`, which changes results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

After = Callable[[Any, dict[str, Any]], None]  # the op's result, and its arguments by name


@contextlib.contextmanager
def after_kernels(hooks: Mapping[str, After]) -> Iterator[None]:
    """Ops that this version of PyTorch does not have are passed over."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, after in hooks.items():
            if hasattr(torch.ops.aten, name):
                library.impl(
                    name, _kernel(getattr(torch.ops.aten, name).default, after), "BackendSelect", with_keyset=True
                )
        yield
    finally:
        library._destroy()


def _kernel(op: Any, after: After) -> Callable[..., Any]:
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}

    @torch._disable_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            result = op.redispatch(keys & later_keys, *args, **kwargs)
            with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
                after(result, defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        return result

    return kernel
