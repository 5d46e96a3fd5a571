"""DDP, FSDP and DeepSpeed round a model."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from whynan.frameworks.torch.parallel import private

_ENGINES = ("torch.distributed.fsdp", "deepspeed.")


def wrappers_on_the_heap() -> list[torch.nn.Module]:
    """For a model that only compiled code calls, so that no hook sees it."""
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


@contextlib.contextmanager
def unwrapped(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let Python that is run again as a whole call a model without moving its wrapper's state on."""
    modules = [module for root in roots for module in root.modules()]
    wrappers = private.instances(modules, "torch.distributed.fsdp", "FullyShardedDataParallel")
    classes: set[Any] = {DistributedDataParallel, *map(type, wrappers)}
    with contextlib.ExitStack() as undo:
        for kind in classes:
            undo.callback(setattr, kind, "forward", kind.forward)
            kind.forward = _forward_alone
        for table in (table for module in modules for table in private.forward_hook_tables(module)):
            own = {key: hook for key, hook in table.items() if _is_engines(hook)}
            undo.callback(table.update, own)
            table.update(dict.fromkeys(own, _no_hook))
        yield


def _is_engines(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_ENGINES)


def _forward_alone(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def _no_hook(*args: Any) -> None:
    return None
