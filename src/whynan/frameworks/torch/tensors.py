"""Reading tensors: is one finite, and what does it hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from whynan.frameworks.torch import compat
from whynan.runtime.guard import belongs_to_program

if TYPE_CHECKING:
    from whynan.model.trace import Array

PLAIN = (torch.Tensor, torch.nn.Parameter)
MAX_DEPTH = 16  # of the containers that are looked into. A parse tree may be deeper than Python can recurse
_SEQUENCES, _NUMBERS = (tuple, list), (int, float, bool, type(None))
_CONTAINERS = (*_SEQUENCES, dict, Mapping)
_NO_MEMORY = ("allocate memory", "bad_alloc", "out of memory")
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_WIDE = frozenset({torch.float32, torch.float64, torch.bfloat16})  # their norms seldom overflow
_FP4 = getattr(torch, "float4_e2m1fn_x2", None)
_PLAIN, _dtype = frozenset(PLAIN), operator.attrgetter("dtype")


def is_float(tensor: torch.Tensor) -> bool:
    """Whether its dtype can hold a NaN. Packed fp4 cannot, and to cast it on a GPU would end the CUDA context."""
    return (tensor.is_floating_point() and tensor.dtype is not _FP4) or tensor.is_complex()


def is_readable(tensor: object) -> bool:
    """A floating-point tensor with real numbers behind it."""
    return isinstance(tensor, torch.Tensor) and type(tensor) in PLAIN and is_float(tensor) and not tensor.is_meta


def has_graph(tensor: torch.Tensor) -> bool:
    """Whether autograd made it. Asking a view for its `grad_fn` can raise, or change the order of the backward pass."""
    return tensor.requires_grad and (compat.is_view(tensor) or tensor.grad_fn is not None)


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def is_training(module: torch.nn.Module) -> bool:
    return getattr(module, "training", False)  # a frozen TorchScript module has no such attribute


def has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_trainable(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and not compat.is_view(tensor) and tensor.is_leaf


def has_storage(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that this process holds for a tensor, as a plain strided one."""
    if type(tensor) not in PLAIN and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_meta or compat.is_fake(tensor):
        return torch.zeros(0, device="cpu")
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor if has_storage(tensor) else compat.sparse_values(tensor)


def is_finite(tensor: torch.Tensor) -> bool:
    """A sum reads memory many times faster than `isfinite`, but can overflow, so a hit is confirmed."""
    if not is_float(tensor):
        return True
    is_simple = type(tensor) is torch.Tensor and tensor.dtype in _WIDE and has_storage(tensor)
    if is_simple and not (tensor.requires_grad or tensor.is_meta):
        return math.isfinite(tensor.sum().item()) or bool(torch.isfinite(tensor).all())
    values = stored_values(tensor.detach())
    if values.element_size() == 1 or values.dtype == torch.complex32:  # these have no `sum`
        values = _widened(values)
    total = values.sum(dtype=torch.float32 if values.dtype == torch.float16 else None).item()
    return math.isfinite(abs(total)) or bool(torch.isfinite(values).all())


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.complex64) if values.is_complex() else torch.float32)


def has_nan(tensor: torch.Tensor) -> bool:
    return not is_finite(tensor) and bool(stored_values(tensor.detach()).isnan().any())


def norms(tensors: Sequence[torch.Tensor], scalars: Sequence[torch.Tensor] = ()) -> list[float]:
    """Each tensor's norm, in one read from the device. It is finite exactly when the tensor is.

    The values of `scalars` follow.
    """
    if not tensors:
        return []
    was_enabled = torch.is_grad_enabled()
    try:
        compat.set_grad_enabled(False)
        found = stacked_norms(tensors, scalars).tolist()
        if not math.isfinite(sum(found)):
            for position, tensor in enumerate(tensors):
                found[position] = found[position] if math.isfinite(found[position]) else _exact_norm(tensor)
        return found
    finally:
        compat.set_grad_enabled(was_enabled)


def stacked_norms(tensors: Sequence[torch.Tensor], scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    if _WIDE.issuperset(map(_dtype, tensors)) and _PLAIN.issuperset(map(type, tensors)) and not tensors[0].is_meta:
        try:
            return torch.stack([*compat.foreach_norm(tensors), *scalars])
        except RuntimeError as error:  # sparse, or on several devices
            if belongs_to_program(error):
                raise
    plain = [stored_values(tensor) for tensor in tensors]
    each = [torch.linalg.vector_norm(_widened(t) if t.element_size() <= 4 else t).float() for t in plain]
    each += [stored_values(scalar).sum().float() for scalar in scalars]
    device = next((norm.device for norm in each if not norm.is_cpu), each[0].device)
    return torch.stack([norm.to(device) for norm in each])


def without_overflow(found: torch.Tensor, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The result of `stacked_norms`, with a tensor's largest magnitude in place of a norm that has overflowed.

    Each number is then finite exactly when its tensor is, and the host has not had to wait for that.
    """
    filled = [values if values.numel() else values.new_zeros(1) for values in map(stored_values, tensors)]
    largest = torch.stack([norm.to(found) for norm in compat.foreach_norm(filled, math.inf)])
    own, others = found.split([len(tensors), len(found) - len(tensors)])
    return torch.cat([torch.where(own.isinf(), largest, own), others])


def _exact_norm(tensor: torch.Tensor) -> float:
    magnitudes = stored_values(tensor).abs()
    if not is_finite(magnitudes):
        return math.nan
    largest = magnitudes.max()
    return min(largest.item() * torch.linalg.vector_norm((magnitudes / largest).float()).item(), 1e308)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    if not has_storage(tensor):
        tensor = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        return tensor.float().numpy(force=True)
    # Copied first, as memory that NumPy has seen can never be resized again, and FSDP frees weights that way.
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).numpy(force=True)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, PyTorch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(words in str(error) for words in _NO_MEMORY)


def window(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    """A view of a storage that has no ties to autograd or to inference mode."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of its storage, or the tensor itself if it has none."""
    if not has_storage(tensor):
        return tensor.detach()
    storage = tensor.untyped_storage()
    return window(storage, tensor.dtype, 0, (storage.nbytes() // tensor.element_size(),), (1,))


def tensors_in(item: Any, depth: int = MAX_DEPTH) -> Iterator[torch.Tensor]:
    if isinstance(item, torch.Tensor):
        yield item
    elif depth and isinstance(item, _CONTAINERS):
        for part in item if isinstance(item, _SEQUENCES) else item.values():
            if isinstance(part, torch.Tensor):
                yield part
            elif type(part) not in _NUMBERS:
                yield from tensors_in(part, depth - 1)


def in_memory(item: Any) -> list[torch.Tensor]:
    """The tensors in `item` that are plain, and have strided memory of their own."""
    return [t for t in tensors_in(item) if type(t) in PLAIN and has_storage(t) and not t.is_meta]


def map_nested(
    item: Any, kinds: type | tuple[type, ...], convert: Callable[[Any], Any], depth: int = MAX_DEPTH + 2
) -> Any:
    """A copy of nested lists, tuples and dicts, with each item of the given kinds converted."""
    kind = type(item) if depth else None
    if kind is tuple or kind is list:
        return kind([part if type(part) in _NUMBERS else map_nested(part, kinds, convert, depth - 1) for part in item])
    if kind is dict:
        return {key: map_nested(part, kinds, convert, depth - 1) for key, part in item.items()} if item else {}
    return convert(item) if isinstance(item, kinds) else item
