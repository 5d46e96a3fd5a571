"""Several processes that train one model. They must all stop, skip or roll back in the same step."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from whynan.finding import Finding
from whynan.frameworks.torch import private
from whynan.storage import from_json, to_json


def own_rank() -> int | None:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


def _instances(modules: list[torch.nn.Module], class_name: str) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), class_name, None)
    return [module for module in modules if isinstance(module, kind)] if kind else []


@dataclass
class Testimony:
    """What one rank knows of a failed step."""

    finding: Finding | None  # None if the value was not born on this rank
    onset: int | None


class Ranks:
    """The processes that share an optimizer's gradients. Every one of them reaches each of its steps."""

    def __init__(self, group: Any, wrapper: Any, sharded: list[Any]) -> None:
        self._group = group
        self._wrapper = wrapper
        self._sharded = sharded
        self.is_sharded = not isinstance(wrapper, DistributedDataParallel)

    @classmethod
    def sharing(cls, weights: list[torch.Tensor], roots: Iterable[torch.nn.Module]) -> Ranks | None:
        """None unless DDP or FSDP holds the weights, as only then is it certain that the ranks step together."""
        if own_rank() is None:
            return None
        modules, own = [module for root in roots for module in root.modules()], set(map(id, weights))
        sharded = _instances(modules, "FSDPModule")
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        for wrapper in (*wrappers, *_instances(modules, "FullyShardedDataParallel")):
            if any(id(weight) in own for weight in wrapper.parameters()):
                return cls(wrapper.process_group, wrapper, [])
        mesh = getattr(weights[0], "device_mesh", None) if sharded and weights else None
        if mesh is None:
            return None
        return cls(None if mesh.size() == dist.get_world_size() else mesh.get_group(mesh.ndim - 1), None, sharded)

    @property
    def in_step(self) -> bool:
        """Under DDP's `join`, a rank that has run out of data only mirrors DDP's own collectives."""
        return not private.is_joining(self._wrapper)

    def any_not_finite(self, norms: torch.Tensor) -> torch.Tensor:
        """The one collective of a healthy step. It stays on the device, so it adds no wait."""
        flag = norms.isfinite().all().logical_not().to(norms.dtype).reshape(1)
        dist.all_reduce(flag, group=self._group)
        return flag

    def gather(self, item: Any) -> dict[int, Any]:
        """Every rank's plain data, by rank."""
        texts: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(texts, json.dumps([dist.get_rank(), to_json(item)]), group=self._group)
        return dict(json.loads(text) for text in texts)

    def agree(self, own: Testimony, fallback: Finding) -> Testimony:
        """The finding of the first rank on which the value was born, and the earliest onset of growth."""
        heard = {rank: from_json(Testimony, data) for rank, data in self.gather(own).items()}
        origins = [rank for rank, testimony in heard.items() if testimony.finding]
        onset = min((testimony.onset for testimony in heard.values() if testimony.onset is not None), default=None)
        if not origins:
            return Testimony(fallback, onset)
        finding = own.finding if origins[0] == dist.get_rank() else heard[origins[0]].finding
        assert finding is not None
        if finding.count == 1 and not finding.received_by:
            finding.rank, finding.received_by = origins[0], [rank for rank in heard if rank not in origins]
            if len(origins) > 1:
                finding.notes.append(f"in this step it was born on ranks {', '.join(map(str, origins))}.")
        return Testimony(finding, onset)

    @contextlib.contextmanager
    def whole_weights(self) -> Iterator[None]:
        """A replay needs the weights that FSDP has freed. Every rank gathers them together, before any replays."""
        for module in self._sharded:
            module.unshard()
        try:
            yield
        finally:
            for module in self._sharded:
                module.reshard()
