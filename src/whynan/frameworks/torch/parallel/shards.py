"""The whole weights of a sharded model, on the host. The engine's own tensors and state are only read."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.parallel.groups import OwnGroups
from whynan.frameworks.torch.parallel.private import Shard
from whynan.frameworks.torch.tensors import has_storage, window

_COPIES_IN_A_REPLAY = 3  # the weights, their gradients, and room to work


def bytes_of(shards: Iterable[Shard]) -> int:
    return sum(math.prod(shard.shape) * shard.whole.element_size() for shard in shards)


def host_has_room(shards: list[Shard]) -> bool:
    """For the weights and their gradients. The ranks of a machine share its memory, and only Linux is asked."""
    if sys.platform != "linux":
        return True
    kilobytes = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return 2 * bytes_of(shards) <= 1024 * kilobytes / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def device_has_room(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return device.type == "cpu"
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _COPIES_IN_A_REPLAY * size <= torch.cuda.mem_get_info(device)[0] + cached


class WholeWeights:
    """They are gathered one at a time. Where the device has no room for them, each goes there only for one call."""

    def __init__(self, shards: list[Shard], groups: OwnGroups) -> None:
        self.are_streamed = not device_has_room(shards[0].whole.device, bytes_of(shards))
        self._by_id: dict[int, torch.Tensor] = {}
        self._by_storage: dict[int, torch.Tensor] = {}
        self._unsharded = {id(shard.parameter): shard.whole for shard in shards if shard.parameter is not None}
        self._on_device: dict[int, tuple[StorageWeakRef, torch.Tensor]] = {}
        for shard in shards:
            gathered = _gather(shard, groups).to("cpu" if self.are_streamed else shard.whole.device)
            if shard.whole.numel():  # FSDP frees a weight's storage, and DeepSpeed empties the weight itself
                self._by_storage[compat.storage_key(compat.local_part(shard.whole))] = gathered
            else:
                self._by_id[id(shard.whole)] = gathered

    def unsharded(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that the step's ops read, for the shard that a module holds in its place by now."""
        return self._unsharded.get(id(tensor), tensor)

    def of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The numbers that the step read from this tensor, if it is one of the weights or a view of one."""
        if id(tensor) in self._by_id:
            return self._by_id[id(tensor)].detach()
        local = compat.local_part(tensor)
        gathered = self._by_storage.get(compat.storage_key(local)) if has_storage(local) else None
        return None if gathered is None else _laid_out_like(local, gathered)

    @torch.enable_grad()
    def for_one_call(self, stand_in: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """What a call is given for `tensor`. Its gradient flows back to the stand-in."""
        given = stand_in
        if self.are_streamed:
            given = stand_in.to(tensor.device, copy=True)
            self._on_device[compat.storage_key(given)] = StorageWeakRef(given.untyped_storage()), stand_in.detach()
        spread: Any = tensor
        if not hasattr(spread, "device_mesh"):
            return given
        layout = spread.device_mesh, spread.placements
        return spread.from_local(given, *layout, run_check=False, shape=spread.shape, stride=spread.stride())

    def pack(self, saved: torch.Tensor) -> Any:
        """A hook that keeps autograd from holding a weight on the device until the backward pass."""
        is_plain = type(saved) is torch.Tensor and has_storage(saved)
        entry = self._on_device.get(compat.storage_key(saved)) if is_plain else None
        if entry is None:
            return saved.detach()
        return entry[1], saved.device, saved.shape, saved.stride(), saved.storage_offset()

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        on_host, device, *geometry = packed
        return on_host.to(device, copy=True).as_strided(*geometry)


def _laid_out_like(view: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return window(memory.untyped_storage(), view.dtype, int(view.storage_offset()), view.shape, view.stride())


def _gather(shard: Shard, groups: OwnGroups) -> torch.Tensor:
    parts = [shard.local.detach().to("cpu", shard.whole.dtype).contiguous()]
    if shard.group is not None:
        own, parts = parts, [torch.empty_like(parts[0]) for _ in range(shard.group.size())]
        groups.like(shard.group).allgather([parts], own).wait()
    joined = torch.cat(parts, shard.axis)
    if joined.dim() == 1:
        return joined[: math.prod(shard.shape)].view(shard.shape)
    return joined.narrow(shard.axis, 0, shard.shape[shard.axis]).contiguous()
