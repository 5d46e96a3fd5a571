"""How the tape holds the program's own objects, so that the program can still free and resize them."""

from __future__ import annotations

import array
import copy
import functools
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.tensors import has_storage

_MAX_COPY_BYTES = 16 * 2**20
_MAX_BATCH_BYTES = 2**20
_DESCRIPTOR_BYTES = 2 * 2**20  # what a tensor in shared memory counts as at least, since it keeps a file open
_NUMBER_BYTES = 32


class WeakModule(weakref.ref[torch.nn.Module]):
    """Stands for a module, which the tape must not keep alive."""


class WeakMethod(weakref.WeakMethod[Any]):
    """Stands for a module's method."""


def weakly(function: Any) -> Callable[..., Any]:
    """The same, unless it is a module or a module's method. Then it is called through a weak reference."""
    if isinstance(function, torch.nn.Module):
        return functools.partial(_call_referent, WeakModule(function))
    is_method = type(function) is MethodType and isinstance(function.__self__, torch.nn.Module)
    return functools.partial(_call_referent, WeakMethod(function)) if is_method else function


def _call_referent(reference: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    function = reference()
    if function is None:
        raise ReferenceError("the model has been deleted")
    return function(*args, **kwargs)


def weakened(item: Any, models: dict[int, Any]) -> Any:
    if id(item) in models and models[id(item)]() is item:
        return WeakModule(item)
    return WeakMethod(item) if type(item) is MethodType and id(item.__self__) in models else item


def released(item: Any) -> Any:
    """A copy of anything that borrows a buffer. While it is borrowed, its owner cannot be resized or closed."""
    kind = type(item)
    if kind is memoryview and item.nbytes <= _MAX_COPY_BYTES and item.nbytes and len(item.format) == 1:
        return memoryview(bytearray(item)).cast(item.format, item.shape)
    if kind is bytearray or kind is array.array:
        return copy.copy(item) if len(item) <= _MAX_COPY_BYTES else item
    owner = item
    while _is_array(owner):
        owner = owner.base
    is_borrowed = owner is not item and not isinstance(owner, torch.Tensor | bytes | None)
    return item.copy() if is_borrowed and item.nbytes <= _MAX_COPY_BYTES else item


class Borrowed:
    """For a tensor whose memory belongs to a buffer, an array or another process.

    `alias` shares that memory for as long as the program has the tensor, and then turns into a copy. The copy is made
    at once, since the memory may have been unmapped by the time that the tensor dies.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch.inference_mode(tensor.is_inference()):
            self.alias, copied = tensor.detach(), tensor.clone()
        self.original = weakref.ref(tensor, functools.partial(_let_go, compat.functions_unhooked, self.alias, copied))


def _let_go(unhooked: Callable[[], Any], alias: torch.Tensor, copied: torch.Tensor, _: object) -> None:
    """It is given all that it needs, since it may be called when Python has cleared the modules at exit."""
    with unhooked():
        alias.data = copied


def is_borrowed(item: Any) -> bool:
    """Large tensors are left out, as a copy in every step would cost too much."""
    if type(item) is not torch.Tensor or not item.is_cpu or item.requires_grad or not has_storage(item):
        return False
    is_small = item.nbytes <= (_MAX_COPY_BYTES if item.dim() == 1 else _MAX_BATCH_BYTES)
    try:
        return is_small and not item.untyped_storage().resizable() and not compat.is_transforming()
    except RuntimeError:  # a stand-in that has outlived its `vmap` or `grad`
        return False


def weight_of(item: Any) -> int:
    """About how many bytes it costs to keep an argument alive."""
    if type(item) is torch.nn.Parameter:
        return item.nbytes if has_storage(item) and not item.is_meta else 0
    if type(item) is torch.Tensor:
        if not has_storage(item) or item.requires_grad:  # the latter as FSDP's views of a weight that it frees
            return 0
        try:
            is_shared = item.is_cpu and item.untyped_storage().is_shared()
        except RuntimeError:  # a stand-in of `vmap` or `grad`
            return 0
        return max(item.nbytes, _DESCRIPTOR_BYTES * is_shared)
    if type(item) in (list, tuple):
        return _NUMBER_BYTES * len(item)
    if type(item) in (bytes, bytearray, array.array):
        return len(item)
    return item.nbytes if type(item) is memoryview or _is_array(item) else 0


def _is_array(item: Any) -> bool:
    return issubclass(type(item), getattr(sys.modules.get("numpy"), "ndarray", ()))
