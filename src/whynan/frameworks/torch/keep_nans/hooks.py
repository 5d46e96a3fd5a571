"""After a kernel that may lose a NaN, write NaN into the outputs that depend on one."""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from whynan.frameworks.torch.keep_nans.dependence import RULES, Rule
from whynan.frameworks.torch.keep_nans.private import after_kernels


def installed() -> AbstractContextManager[None]:
    return after_kernels({name: functools.partial(_restore, rule) for name, rule in RULES.items()})


def _restore(rule: Rule, result: Any, arguments: dict[str, Any]) -> None:
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if not floats or torch.jit.is_tracing() or not all(map(_is_readable, tensors)):
        return
    # A sum is the fastest way to look for NaN. A false alarm from inf - inf only costs an empty mask.
    if not math.isnan(sum(tensor.sum() for tensor in floats)):
        return
    masks = rule(SimpleNamespace(**arguments, result=result))
    for output, mask in zip(result if isinstance(result, tuple) else [result], masks, strict=False):
        if output is not None and output.numel():
            output.masked_fill_(mask.to(output.device) & ~output.isnan(), math.nan)


def _is_readable(tensor: torch.Tensor) -> bool:
    """Not so while a compiler traces with fake tensors, or while a CUDA graph is captured."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_meta or tensor.is_nested:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
