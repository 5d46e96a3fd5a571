"""Saves the state of a job in which no rank holds all of it. Every rank makes the same call, with the same path.

The run is ending and all ranks are known to be here, so the engines' own calls may use the program's process groups.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from whynan.frameworks.torch.parallel import private
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.recover.holders import holders
from whynan.frameworks.torch.tensors import has_weights
from whynan.records.counters import counters


def writer(tape: Tape) -> Callable[[str], str]:
    """It writes this rank's part into a folder, and says how to load that."""
    models = list(filter(has_weights, tape.models()))
    for engine in private.instances(models, private.ENGINE_MODULE, "DeepSpeedEngine"):
        return functools.partial(_by_deepspeed, engine)
    return functools.partial(_as_distributed_checkpoint, models)


def _by_deepspeed(engine: torch.nn.Module, path: str) -> str:
    engine.save_checkpoint(path, client_state={"counters": counters()})
    return "To resume: `engine.load_checkpoint(PATH)`. The engine has counted the failing step as skipped."


def _as_distributed_checkpoint(models: list[torch.nn.Module], path: str) -> str:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = models[0] if len(models) == 1 else torch.nn.ModuleList(models)
    held = holders(of_any_class=False)
    optimizers = [holder for holder in held.values() if isinstance(holder, Optimizer)]
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizers), strict=True))
    others = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
    state |= {name: holder.state_dict() for name, holder in held.items() if isinstance(holder, others)}
    keys = ", ".join(f'"{key}"' for key in state)
    how = f"Load it with `torch.distributed.checkpoint.load(state, checkpoint_id=PATH)`. Its keys are {keys}"
    owners = _owners(model)
    if len(owners) < dist.get_world_size():  # the stages of a pipeline have weights of the same names
        state = {f"rank{min(owners)}": state}
        how += ', under "rank0" and so on for the first rank of each stage'
    checkpoint.save(state | {"counters": counters()}, checkpoint_id=path)
    return f"{how}."


def _owners(model: torch.nn.Module) -> set[int]:
    """The ranks over which the model is spread."""
    meshes = [weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")]
    if private.instances([model], "torch.distributed.fsdp", "FullyShardedDataParallel"):
        return set(range(dist.get_world_size()))
    return {dist.get_rank(), *(rank for mesh in set(meshes) for rank in mesh.mesh.flatten().tolist())}
