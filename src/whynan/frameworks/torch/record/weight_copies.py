"""The weights of a step whose diagnosis must wait until the program has ended, and will have changed them by then."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.tensors import in_memory, is_trainable

_MAX_BYTES = 128 * 2**20  # on the host, for all the steps of a run


class WeightCopies:
    def __init__(self) -> None:
        self._room = _MAX_BYTES

    def take(self, tape: Tape) -> contextlib.AbstractContextManager[bool] | None:
        """Copy the step's weights and buffers. Returns a block in which they are in place again, if there is room."""
        with compat.functions_unhooked():
            in_models = (tensor for model in tape.models() for tensor in (*model.parameters(), *model.buffers()))
            tensors = {id(t): t for t in (*in_models, *filter(is_trainable, tape.outside_tensors()))}.values()
            if not all(map(_is_whole, tensors)) or (size := sum(tensor.nbytes for tensor in tensors)) > self._room:
                return None
            self._room -= size
            return _in_place([(weakref.ref(tensor), _on_host(tensor)) for tensor in tensors])


@contextlib.contextmanager
def _in_place(copies: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]]) -> Iterator[bool]:
    """It gives False, and changes nothing, if the program has since freed, resized or cast one of the tensors."""
    pairs = [(tensor, copy) for reference, copy in copies if (tensor := reference()) is not None]
    fits = len(pairs) == len(copies) and all(_fits(tensor, copy) for tensor, copy in pairs)
    with contextlib.ExitStack() as afterwards:
        for tensor, copy in pairs if fits else ():
            afterwards.callback(tensor.data.copy_, _on_host(tensor))
            tensor.data.copy_(copy)
        yield fits


def _fits(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    return _is_whole(tensor) and (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype)


def _is_whole(tensor: torch.Tensor) -> bool:
    is_plain = bool(in_memory(tensor)) and not tensor.is_inference()
    return is_plain and 0 not in (tensor.stride() if tensor.numel() > 1 else ())  # an expanded one cannot be written


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
