"""Notes what is done to the state that outlives a step: where it is loaded from, and when a model leaves training."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from whynan import source
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.recorders import Recorders
from whynan.frameworks.torch.tensors import PLAIN, is_finite, is_readable, tensors_in
from whynan.model.finding import Location
from whynan.model.history import Change
from whynan.runtime.adapter import Adapter
from whynan.runtime.imports import when_imported
from whynan.runtime.session import Session

_MAX_NOTED = 16
_SAFETENSORS = "safetensors.torch"
_FIRST, _SECOND = "exp_avg", "exp_avg_sq"
# Adam's first moment is never more than a few times the root of its second.
_LOST_MOMENT = 1000.0


@dataclass
class Load:
    """A call of `load_state_dict`."""

    step: int
    location: Location | None
    file: str | None
    is_spoiled: bool = False  # a tensor out of that file was not finite
    lost_moments: str | None = None  # a clause about second moments that are 0 where they cannot be

    @property
    def origin(self) -> str:
        line = f" on line {self.location.line}" if self.location else ""
        return f"from {self.file}{line}" if self.file else line.strip()


class Switch(NamedTuple):
    """A call of `eval` on a module that was in training mode."""

    module: weakref.ref[torch.nn.Module]
    step: int
    location: Location | None


class Loads:
    def __init__(self, adapter: Adapter, session: Session, recorders: Recorders, origins: Origins) -> None:
        self._session, self._recorders, self._origins = session, recorders, origins
        self._files: deque[tuple[str, weakref.WeakValueDictionary[int, torch.Tensor]]] = deque(maxlen=_MAX_NOTED)
        self.loads: deque[Load] = deque(maxlen=_MAX_NOTED)
        self.switches: dict[int, Switch] = {}
        load = self._noting(torch.load, self._file_was_read)
        adapter.patch(torch, "load", load)
        adapter.patch(torch.serialization, "load", load)  # pickle looks for it there
        adapter.on_remove(when_imported(_SAFETENSORS, functools.partial(self._attach_to_safetensors, adapter)))
        for owner in (torch.nn.Module, Optimizer):
            adapter.patch(owner, "load_state_dict", self._noting(owner.load_state_dict, self._state_was_loaded))
        adapter.patch(torch.nn.Module, "eval", self._eval(torch.nn.Module.eval))

    def _attach_to_safetensors(self, adapter: Adapter) -> None:
        module = sys.modules[_SAFETENSORS]
        if hasattr(module, "load_file"):  # or else it is the one that is importing PyTorch
            adapter.patch(module, "load_file", self._noting(module.load_file, self._file_was_read))

    def _noting(self, original: Callable[..., Any], note: Callable[[list[Any], Any], None]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not is_dynamo_compiling() and not self._session.busy and self._recorders.active:
                with self._recorders.current().working("noting what was loaded"):
                    note([*args, *kwargs.values()], result)
            return result

        compat.never_compile(wrapper)
        return functools.wraps(original)(wrapper)

    def _eval(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(module: torch.nn.Module) -> Any:
            if not is_dynamo_compiling() and vars(module).get("training") and not self._session.busy:
                with self._session.guard("noting a call of eval"):
                    self.switches.pop(id(module), None)
                    self.switches[id(module)] = Switch(weakref.ref(module), self._session.steps, source.here())
                    if len(self.switches) > _MAX_NOTED:
                        del self.switches[next(iter(self.switches))]
            return original(module)

        compat.never_compile(wrapper)
        return functools.wraps(original)(wrapper)

    def _file_was_read(self, given: list[Any], contents: Any) -> None:
        path = given[0] if isinstance(given[0], str | os.PathLike) else getattr(given[0], "name", None)
        if isinstance(path, str | os.PathLike) and isinstance(contents, Mapping) and os.path.isfile(path):
            # A weak reference to a parameter would keep `swap_tensors` from working.
            tensors = weakref.WeakValueDictionary({id(t): t for t in tensors_in(contents) if type(t) is torch.Tensor})
            self._files.append((source.display_path(os.fsdecode(path)), tensors))

    def _state_was_loaded(self, given: list[Any], result: Any) -> None:
        owner, tensors = given[0], list(tensors_in(given[1]))
        from_files = [(file, t) for file, read in reversed(self._files) for t in tensors if read.get(id(t)) is t]
        spoiled = next((file for file, t in from_files if _can_be_checked(t) and not is_finite(t)), None)
        file = spoiled or (from_files[0][0] if from_files else None)
        load = Load(self._session.steps, source.here(), file, bool(spoiled))
        if isinstance(owner, Optimizer):
            self._check_optimizer(owner, load, tensors)
        elif self.loads and (self.loads[-1].location, self.loads[-1].file) == (load.location, None) and not load.file:
            return  # as a target network is, again and again
        self.loads.append(load)
        what = "the optimizer's state was" if isinstance(owner, Optimizer) else "weights were"
        self._session.history.changes.append(Change(load.step, f"{what} loaded {load.origin}".strip()))

    def _check_optimizer(self, optimizer: Optimizer, load: Load, saved: list[torch.Tensor]) -> None:
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        for tensor in filter(_can_be_checked, tensors_in(states)):
            if not is_finite(tensor):
                from whynan.causes.bad_weights import as_loaded

                self._origins.note_origin(tensor, as_loaded(load.location, load.origin))
        eps = optimizer.param_groups[0].get("eps", 0.0)
        pairs = [(state.get(_FIRST), state.get(_SECOND)) for state in states] if type(eps) is float else []
        if lost := sum(_count_lost(first, second, eps) for first, second in pairs):
            dtypes = {str(t.dtype).removeprefix("torch.") for t in saved if t.dim() and t.element_size() < 4}
            load.lost_moments = f"`{_SECOND}` is 0 in {lost} values whose `{_FIRST}` is not"
            load.lost_moments += f", and the state was stored in {min(dtypes)}" if dtypes else ""


def _can_be_checked(tensor: Any) -> bool:
    return type(tensor) in PLAIN and is_readable(tensor) and tensor.layout is torch.strided


def _count_lost(first: Any, second: Any, eps: float) -> int:
    if not (_can_be_checked(first) and _can_be_checked(second)) or first.shape != second.shape or second.all():
        return 0
    return int(((second == 0) & (first.abs().float() > _LOST_MOMENT * eps)).sum())
