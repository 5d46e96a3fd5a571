"""Every private API of `torch.distributed` and DeepSpeed that whynan uses. Its tests on ranks fail when one changes."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

ENGINE_MODULE = "deepspeed.runtime.engine"
ENGINE_UPDATE = "_take_model_step"  # what `engine.step` calls once it has accumulated enough
_COUNTING = ("gloo", "nccl", "xccl", "ucc")


class Shard(NamedTuple):
    """This rank's part of a weight that is freed between its uses. The parts are padded to one size."""

    whole: torch.Tensor  # what the step's ops read, or read views of
    local: torch.Tensor
    group: Any  # None if no other rank has a part
    shape: tuple[int, ...]
    axis: int = 0
    parameter: torch.Tensor | None = None  # what the module holds between uses, if that is another tensor


def store() -> Any:
    """whynan's corner of the job's key-value store. Using it is no collective, so no other rank has to expect it.

    It has its own connection where PyTorch can make one, as a wait would keep NCCL's monitor from the shared one.
    """
    shared = dist.distributed_c10d._get_default_store()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"whynan/{attempt}", shared.clone() if hasattr(shared, "clone") else shared)


def collectives_so_far() -> dict[Any, int]:
    """How many each of this rank's process groups has made. It shows those that no mode sees."""
    groups = dist.distributed_c10d._world.pg_map
    return {group: group._get_sequence_number_for_group() for group in groups if group.name() in _COUNTING}


def timeout_of(group: Any) -> float:
    """The seconds for which the program's own collectives wait."""
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return min((own._timeout for own in options if own), default=dist.default_pg_timeout).total_seconds()


@contextlib.contextmanager
def gloo_group(keys: Any, name: str, members: list[int], seconds: float) -> Iterator[Any]:
    """A process group of whynan's own, on the CPU. Unlike `new_group`, it concerns only its members."""
    place = dist.PrefixStore(name, keys), members.index(dist.get_rank()), len(members)
    group, kind = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(*place, timedelta(seconds=seconds)))
    group._set_group_name(name)
    torch._C._distributed_c10d._register_process_group(name, group)
    try:
        yield group
    finally:
        torch._C._distributed_c10d._unregister_process_group(name)


def group_of(argument: Any) -> Any:
    """The process group that a collective op is given, by its name or boxed."""
    if isinstance(argument, str):
        return torch._C._distributed_c10d._resolve_process_group(argument)
    return argument if isinstance(argument, dist.ProcessGroup) else dist.ProcessGroup.unbox(argument)


def wait_for(result: Any, is_functional: bool) -> None:
    """Wait until a collective op has delivered."""
    if is_functional:
        for tensor in result if isinstance(result, list) else [result]:
            torch.ops._c10d_functional.wait_tensor(tensor)
    else:
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def finished_work() -> Any:
    """What a collective op returns for its caller to wait on."""
    done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    done.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(done).boxed()


def forward_hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def instances(things: Any, module: str, name: str) -> list[Any]:
    """Those of a class, which there are none of unless the program has imported its module."""
    kind = getattr(sys.modules.get(module), name, None)
    return [thing for thing in things if isinstance(thing, kind)] if kind else []


def shards_of(modules: list[torch.nn.Module]) -> Iterator[Shard]:
    """The sharded weights of FSDP2, FSDP1 and DeepSpeed's ZeRO-3, in an order that is the same on every rank."""
    for unit in instances(modules, "torch.distributed.fsdp", "FSDPModule"):
        state = unit._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
        for part in (part for group in groups for part in group.fsdp_params if hasattr(part, "_unsharded_param")):
            local = part._sharded_param_data.view(part.padded_sharded_param_size)
            group = getattr(part.mesh_info, "shard_process_group", None)
            yield Shard(
                part._unsharded_param, local, group, part._orig_size, part.fsdp_placement.dim, part.sharded_param
            )
    for unit in instances(modules, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        if (handle := unit._handle) and handle.uses_sharded_strategy:
            whole = handle.flat_param._full_param_padded
            yield Shard(whole, handle.flat_param._local_shard, handle.process_group, whole.shape)
    for weight in (weight for module in modules for weight in module.parameters(recurse=False)):
        if hasattr(weight, "ds_tensor"):
            yield Shard(weight, weight.ds_tensor, weight.ds_process_group, weight.ds_shape)


def reduced_gradients(engine: Any) -> list[Any]:
    """Where ZeRO keeps this rank's part of the gradients, until it hands them to the optimizer group by group."""
    return list(getattr(engine.optimizer, "averaged_gradients", {}).values())
