"""Read what `torch.save` wrote, without running any code from it and without loading it whole."""

from __future__ import annotations

import copy
import io
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from whynan.frameworks.torch.tensors import to_numpy
from whynan.hazards.checkpoint import CHUNK_ELEMENTS, Checkpoint, Stored
from whynan.hazards.pickles import Inert
from whynan.hazards.settings import lost_epsilon
from whynan.model.errors import InputError

_STEP_NAMES = ("global_step", "step", "iter_num", "iteration")


class _Array(Inert):
    """Stands in for a NumPy array."""

    state: tuple[int, tuple[int, ...], Inert, bool, bytes]  # version, shape, dtype, whether in Fortran's order, values


class _Mapping:
    """Stands in for a subclass of `dict`, as PyTorch's unpickler sets the items of a few exact types only."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read(path: Path, checkpoint: Checkpoint, piece: bytes | None = None, key: str = "") -> Iterator[Stored]:
    """The tensors of a file, or of the `piece` of it that holds `key`. Its step and its gaps go to `checkpoint`."""
    for name, item in _items(_load(path, io.BytesIO(piece) if piece is not None else str(path)), key):
        if name in _STEP_NAMES and type(item) is int:
            checkpoint.step = checkpoint.step or item
        elif isinstance(item, dict) and {"state", "param_groups"} <= item.keys():
            checkpoint.notes += _lost_epsilons(f"the optimizer in {path}", item)
        elif isinstance(item, _Array):
            _, shape, dtype, is_fortran, data = item.state
            if dtype.arguments[0].startswith(("f", "c")):
                values = np.frombuffer(data, dtype.arguments[0]).reshape(shape, order="F" if is_fortran else "C")
                yield Stored(name, shape, [values.ravel()])
        elif isinstance(item, torch.Tensor) and re.search("float(?!4)|complex", str(item.dtype)):  # float4 has no NaN
            if _is_readable(item):
                yield Stored(name, tuple(item.shape), _chunks(item.detach()))
            else:
                checkpoint.gaps.append(f"the tensors in {path} that are complex32, or not stored element by element")


def _is_readable(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.dtype is torch.complex32:
        return False
    return tensor.nbytes <= tensor.untyped_storage().nbytes()  # an expanded one may claim any size


def _load(path: Path, source: str | io.BytesIO) -> Any:
    """Load with `weights_only`, and with a stand-in for each class or function that it would refuse."""
    refused = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", lambda _: ())  # since PyTorch 2.6
    try:
        stand_ins = [(_stand_in(name), name) for name in refused(copy.copy(source))]
        with warnings.catch_warnings(), torch.serialization.safe_globals(stand_ins):
            warnings.simplefilter("ignore")
            return torch.load(source, map_location="cpu", weights_only=True, mmap=isinstance(source, str))
    except Exception as error:  # the unpickler can fail in any way on a damaged file
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            reason = f"it holds a {needed[1]}, and loading that could run code. Save a `state_dict()` instead"
        else:
            reason = f"it is damaged, or holds more than weights ({str(error).partition('. ')[0][:200]})"
        raise InputError(f"cannot read {path}: {reason}") from None


def _stand_in(name: str) -> type:
    if name.endswith("multiarray._reconstruct"):
        return _Array
    return _Mapping if name.lower().endswith("dict") else Inert


def _items(root: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    pending, seen = [(name, root)], set[int]()
    while pending:
        name, item = pending.pop()
        if id(item) not in seen or type(item) is int:  # a pickle can hold itself, and equal numbers share an id
            seen.add(id(item))
            yield name or "the tensor", item
            parts = item.items() if isinstance(item, dict) else enumerate(item) if type(item) in (list, tuple) else ()
            attributes = vars(item).items() if isinstance(item, Inert | OrderedDict) else ()
            pending += reversed([(f"{name}.{key}" if name else str(key), part) for key, part in (*parts, *attributes)])


def _lost_epsilons(owner: str, optimizer: dict[Any, Any]) -> Iterator[str]:
    moments = (item for _, item in _items(optimizer["state"]) if isinstance(item, torch.Tensor) and item.ndim)
    dtypes = {str(moment.dtype).removeprefix("torch.") for moment in moments}
    epsilons = (item.get("eps") for _, item in _items(optimizer["param_groups"]) if isinstance(item, dict))
    yield from filter(None, (lost_epsilon(owner, epsilon, dtypes) for epsilon in epsilons))


def _chunks(tensor: torch.Tensor) -> Iterator[Any]:
    """Along the first axis, so that a tensor with another layout is never copied whole."""
    if tensor.numel() <= CHUNK_ELEMENTS:
        yield np.ravel(to_numpy(tensor))
        return
    rows = CHUNK_ELEMENTS * len(tensor) // tensor.numel()
    for part in tensor.split(rows) if rows else tensor:
        yield from _chunks(part)
