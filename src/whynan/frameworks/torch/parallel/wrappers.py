"""DDP and FSDP round a model."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from whynan.frameworks.torch.parallel import private

_FSDP = "torch.distributed.fsdp"


def fsdp_modules(modules: Iterable[torch.nn.Module], class_name: str = "FSDPModule") -> list[Any]:
    kind = getattr(sys.modules.get(_FSDP), class_name, None)
    return [module for module in modules if isinstance(module, kind)] if kind else []


def wrappers_on_the_heap() -> list[torch.nn.Module]:
    """For a model that only compiled code calls, so that no hook sees it."""
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


@contextlib.contextmanager
def unwrapped(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let Python that is run again as a whole call a model without moving its wrapper's state on."""
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, DistributedDataParallel, "forward", DistributedDataParallel.forward)
        DistributedDataParallel.forward = _forward_alone
        for module in fsdp_modules(module for root in roots for module in root.modules()):
            for table in private.forward_hook_tables(module):
                own = {key: hook for key, hook in table.items() if _is_fsdp_hook(hook)}
                undo.callback(table.update, own)
                table.update(dict.fromkeys(own, _no_hook))
        yield


def _is_fsdp_hook(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_FSDP)


def _forward_alone(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def _no_hook(*args: Any) -> None:
    return None
