"""Stop each engine on a bad batch, resume it from what was saved, and write what each rank saw to RANK.json.

The arguments are the number of ranks and the engines.
"""

import json
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import whynan
from whynan.reports.storage import to_json

STEPS, BAD_STEP = 6, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(4, 8), nn.Linear(8, 4), torch.ones(())

    def forward(self, x):
        hidden = self.up(x).tanh()
        return self.down(hidden / self.gain.to(hidden.dtype))  # origin


class Engine:
    """A model under an engine. This one saves through `torch.distributed.checkpoint`."""

    def __init__(self, model, optimizer=None):
        self.model, self.optimizer = model, optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(self, x):
        F.mse_loss(self.model(x), x).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def load(self, path, within=lambda state: state):
        state = dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))
        checkpoint.load(within(state), checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class Replicas(Engine):
    def load(self, path):
        saved = torch.load(path)
        self.model.module.load_state_dict(saved["models"][0])
        self.optimizer.load_state_dict(saved["optimizers"][0])


class Pipeline(Engine):
    def __init__(self, model):
        super().__init__(model)
        size = dist.get_world_size()
        self.schedule = Schedule1F1B(PipelineStage(model, dist.get_rank(), size, torch.device("cpu")), size, F.mse_loss)

    def step(self, x):
        self.schedule.step(*[x][dist.get_rank() :], target=x, losses=[])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def load(self, path):
        super().load(path, lambda state: {f"rank{dist.get_rank()}": state})


class DeepSpeed(Engine):
    """It does not look for an overflow itself in this set-up."""

    def __init__(self, model, stage):
        import deepspeed

        zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
        config["bf16"] = {"enabled": stage < 3, "check_grad_overflow": False}
        groups = [{"params": part.parameters()} for part in (model.up, model.down)]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]
        self.dtype = torch.bfloat16 if stage < 3 else torch.float32

    def step(self, x):
        self.model.backward(F.mse_loss(self.model(x.to(self.dtype)).float(), x))
        self.model.step()

    def load(self, path):
        self.model.load_checkpoint(path)


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(whole := part.clone())
        return whole

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class SplitByHand(Engine):
    """Tensor parallelism in Megatron's way: plain weights, and collectives inside a Function."""

    def step(self, x):
        F.mse_loss(Summed.apply(self.model(x * (1 + dist.get_rank()))), x).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def load(self, path):
        super().load(path, lambda state: {f"rank{dist.get_rank()}": state})


class PipelineByHand(SplitByHand):
    def step(self, x):
        rank, given, gradient = dist.get_rank(), x.clone(), torch.empty_like(x)
        if rank:
            dist.recv(given, rank - 1)
        result = self.model(given.requires_grad_())
        if rank == dist.get_world_size() - 1:
            F.mse_loss(result, x).backward()
        else:
            dist.send(result.detach(), rank + 1)
            dist.recv(gradient, rank + 1)
            result.backward(gradient)
        if rank:
            dist.send(given.grad, rank - 1)
        self.optimizer.step()
        self.optimizer.zero_grad()


def ddp(model):
    return Replicas(nn.parallel.DistributedDataParallel(model))


def zero_redundancy(model):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return Replicas(nn.parallel.DistributedDataParallel(model), optimizer)


def tensor_parallel(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def two_by_two(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return Engine(fully_shard(tensor_parallel(model, mesh["tensor"]), mesh=mesh["data"]))


def hybrid(model):
    return Engine(fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))))


ENGINES = {
    "ddp": ddp,
    "zero_redundancy": zero_redundancy,
    "fsdp1": lambda model: Engine(FullyShardedDataParallel(model, device_id=torch.device("cpu"))),
    "fsdp2": lambda model: Engine(fully_shard(model)),
    "hybrid": hybrid,
    "tensor_parallel": lambda model: Engine(tensor_parallel(model)),
    "two_by_two": two_by_two,
    "pipeline": Pipeline,
    "split_by_hand": SplitByHand,
    "pipeline_by_hand": PipelineByHand,
    "zero1": lambda model: DeepSpeed(model, 1),
    "zero2": lambda model: DeepSpeed(model, 2),
    "zero3": lambda model: DeepSpeed(model, 3),
}


def train(name, steps, saved=None):
    """Returns this rank's weights. The last rank but one has the fault."""
    torch.manual_seed(0)
    model = Block()
    engine = ENGINES[name](model)
    if saved:
        engine.load(saved)
    for step in steps:
        model.gain = torch.tensor(float((step, dist.get_rank()) != (BAD_STEP, max(dist.get_world_size() - 2, 1))))
        engine.step(torch.randn(8, 4, generator=torch.Generator().manual_seed(step)))
    parts = [getattr(weight, "ds_tensor", weight).detach() for weight in engine.model.parameters()]
    return [getattr(part, "_local_tensor", part).flatten().tolist() for part in parts]


def observe(name):
    seen = {"plain": train(name, [step for step in range(STEPS) if step != BAD_STEP])}
    with whynan.watch("skip"):
        seen["skipped"] = train(name, range(STEPS))
    try:
        with whynan.watch(max_failures=1) as run:
            train(name, range(STEPS))
    except whynan.NonFiniteError as error:
        paths = [error.finding.saved_state]
        dist.broadcast_object_list(paths)
        seen |= {"finding": to_json(error.finding), "warnings": run._report.warnings}
        seen["resumed"] = paths[0] and train(name, range(BAD_STEP + 1, STEPS), paths[0])
    return seen


def worker(rank, size, names):
    warnings.simplefilter("ignore")
    sys.stderr = open(f"{rank}.log", "w", buffering=1)  # noqa: SIM115
    store = dist.FileStore("store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    Path(f"{rank}.json").write_text(json.dumps({name: observe(name) for name in names}))
    dist.barrier()


if __name__ == "__main__":
    size = int(sys.argv[1])
    mp.start_processes(worker, (size, sys.argv[2:]), size, start_method="fork")
