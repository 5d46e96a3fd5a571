"""Run many small training programs on three gloo ranks, and write what each rank saw to RANK.json.

A line that ends in `# origin: FAULT` is the one to blame for that fault. Arguments pick scenarios by glob.
"""

import contextlib
import fnmatch
import gc
import hashlib
import io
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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import whynan
from whynan.frameworks.torch.detect import ranks
from whynan.frameworks.torch.parallel import shards
from whynan.reports.storage import to_json

WORLD, STEPS, BAD_STEP, BAD_RANK = 3, 6, 3, 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6, bias=False)

    def forward(self, x, gain):
        hidden = self.linear(x)
        scaled = hidden * torch.log(gain)  # origin: forward
        return scaled + hidden.square().sum(1, keepdim=True).sqrt()  # origin: backward


class Net(nn.Module):
    def __init__(self, middle=None, call=lambda block, *args: block(*args)):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(6, 6, bias=False), Block(), nn.Linear(6, 2)
        self.middle, self.call = middle or nn.Identity(), call

    def forward(self, x, gain):
        return self.head(self.middle(self.call(self.block, self.stem(x), gain)))


def batches(fault, count=STEPS):
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(count):
        x, gain = torch.randn(4, 6, generator=generator), torch.full((4, 1), 2.0)
        if (step, dist.get_rank()) == (BAD_STEP, BAD_RANK):
            if fault == "forward":
                gain[2] = 0
            elif fault == "backward":
                x[2] = 0
        yield x, gain, torch.arange(4) % 2


def train(model, fault, optimizer=None, loss_of=F.cross_entropy, reduce=None, count=STEPS):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, gain, y in batches(fault, count):
        loss = loss_of(model(x, gain), y)
        loss.backward()
        if reduce:
            reduce(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        logged = loss.detach().clone()
        if count == STEPS:
            dist.all_reduce(logged)
    return model


def ddp(fault):
    return train(DDP(Net(nn.BatchNorm1d(6)), gradient_as_bucket_view=True), fault)


def unused_parameters(fault):
    model = Net()
    model.spare = nn.Linear(2, 2)
    return train(DDP(model, find_unused_parameters=True), fault)


def static_graph(fault):
    return train(DDP(Net(call=lambda *args: checkpoint(*args, use_reentrant=True)), static_graph=True), fault)


def zero_redundancy(fault):
    model = DDP(Net())
    return train(model, fault, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def compiled_inside(fault):
    return train(DDP(torch.compile(Net(), backend="aot_eager")), fault)


def compiled_outside(fault):
    return train(torch.compile(DDP(Net()), backend="aot_eager"), fault)


def compiled_function(fault):
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss_of = torch.compile(lambda x, gain, y: F.cross_entropy(model(x, gain), y), backend="eager")
    for batch in batches(fault):
        loss_of(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def scaler(fault):
    model, scaling = DDP(Net()), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, gain, y in batches(fault):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x, gain), y)
        scaling.scale(loss).backward()
        scaling.step(optimizer)
        scaling.update()
        optimizer.zero_grad()
    return model


def join(fault):
    model = DDP(Net())
    with model.join():
        train(model, fault, count=2 if dist.get_rank() == 2 else STEPS + 1)
    return model


def sharded(model, **options):
    fully_shard(model.block, **options)
    return fully_shard(model, **options)


def fsdp(fault):
    return train(sharded(Net()), fault)


def fsdp_bfloat16(fault):
    return train(sharded(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)), fault)


def fsdp_checkpoint(fault):
    return train(sharded(Net(call=lambda *args: checkpoint(*args, use_reentrant=False))), fault)


def fsdp_reentrant_checkpoint(fault):
    return train(sharded(Net(call=lambda *args: checkpoint(*args, use_reentrant=True))), fault)


def fsdp_accumulation(fault):
    model = sharded(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for faulty, sound in zip(batches(fault), batches(None), strict=True):
        for last, (x, gain, y) in enumerate((faulty, sound)):
            model.set_requires_gradient_sync(bool(last))
            F.cross_entropy(model(x, gain), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def fsdp_streamed(fault):
    """As on a device that has no room for the whole weights."""
    with replaced(shards, "device_has_room", lambda *_: False):
        return train(sharded(Net()), fault)


def fsdp_by_columns(fault):
    return train(sharded(Net(), shard_placement_fn=lambda weight: Shard(weight.dim() - 1)), fault)


def wrapped(model, **options):
    policy = ModuleWrapPolicy({Block})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def fsdp1(fault):
    return train(wrapped(Net()), fault)


def fsdp1_original_parameters(fault):
    precision = MixedPrecision(torch.bfloat16, torch.float32)
    return train(wrapped(Net(), use_orig_params=True, mixed_precision=precision), fault)


class Split(nn.Module):
    """Each rank has two of the six hidden features."""

    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(6, 2)

    def forward(self, x, gain):
        return self.head(self.block(x, gain))


def tensor_parallel(fault):
    plan = {"block.linear": ColwiseParallel(), "head": RowwiseParallel()}
    return train(parallelize_module(Split(), init_device_mesh("cpu", (WORLD,)), plan), fault)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.kept, self.gain = Block(), None, None

    def forward(self, x):
        return self.block(x * self.kept, self.gain).sigmoid()


def pipeline(fault):
    """The fault is in the middle stage."""
    model, rank = Stage(), dist.get_rank()
    schedule = ScheduleGPipe(PipelineStage(model, rank, WORLD, torch.device("cpu")), 3, loss_fn=F.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, gain, _ in batches(fault):
        model.kept, model.gain = (x != 0).float(), gain
        schedule.step(*[x.repeat(3, 1)][rank:], target=x.repeat(3, 1), losses=[])
        optimizer.step()
        optimizer.zero_grad()
    return model


def own_guard(wrap):
    """The rank whose loss is not finite leaves out its update, and the others would make theirs."""
    model = wrap(Net(nn.BatchNorm1d(6)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, gain, y in batches("forward"):
        loss = F.cross_entropy(model(x, gain), y)
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return model


def by_hand(fault):
    def reduce(model):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.data)
            parameter.grad /= WORLD

    return train(Net(), fault, reduce=reduce)


def by_hand_flat(fault):
    def reduce(model):
        gradients = [parameter.grad for parameter in model.parameters()]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat)
        for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient) / WORLD)

    return train(Net(), fault, reduce=reduce)


def contrast(own, everyone):
    everyone = everyone / everyone.norm(dim=1, keepdim=True)
    return F.cross_entropy(own @ everyone.T, torch.arange(4) + 4 * dist.get_rank())


def all_gather(fault):
    def loss_of(features, _):
        parts = [torch.zeros_like(features) for _ in range(WORLD)]
        dist.all_gather(parts, features.detach())
        return contrast(features, torch.cat(parts))

    return train(DDP(Net()), fault, loss_of=loss_of)


def differentiable_all_gather(fault):
    from torch.distributed.nn.functional import all_gather

    return train(DDP(Net()), fault, loss_of=lambda features, _: contrast(features, torch.cat(all_gather(features))))


def global_count(fault):
    def loss_of(logits, y):
        weights = torch.full((4,), float(dist.get_rank() > 0))  # rank 0 alone would divide 0 by 0
        count = weights.sum()
        dist.all_reduce(count)
        return (F.cross_entropy(logits, y, reduction="none") * weights).sum() / count

    return train(DDP(Net()), fault, loss_of=loss_of)


class CentreOverRanks(torch.autograd.Function):
    """Collectives both ways, as in SyncBatchNorm, which needs a GPU."""

    @staticmethod
    def forward(ctx, x):
        mean = x.mean(0)
        dist.all_reduce(mean)
        return x - mean / WORLD

    @staticmethod
    def backward(ctx, gradient):
        mean = gradient.mean(0)
        dist.all_reduce(mean)
        return gradient - mean / WORLD


def synchronized_norm(fault):
    return train(DDP(Net(call=lambda *args: CentreOverRanks.apply(args[0](*args[1:])))), fault)


def diverging(wrap):
    model = wrap(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.6)
    for x, _, _ in batches(None, 40):
        F.mse_loss(model(x), 3 * x[:, :1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def loss_only():
    """Rank 1's loss is infinite, and every gradient is finite."""
    offset = torch.tensor([float((step, dist.get_rank()) != (BAD_STEP, BAD_RANK)) for step in range(STEPS)])
    offsets = iter(offset)
    return train(DDP(Net()), None, loss_of=lambda *args: F.cross_entropy(*args) - next(offsets).log())


def sum_overflows():
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(torch.full((1, 1), 3e4).half()).sum().backward()
    dist.all_reduce(model.weight.grad)
    optimizer.step()
    return model


def too_large():
    with replaced(shards, "host_has_room", lambda _: bool(dist.get_rank())):
        return fsdp("forward")


def failing_diagnosis():
    from whynan.frameworks.torch.replay.failure import Failure

    breaks = replaced(Failure, "__post_init__", lambda _: 1 / 0) if dist.get_rank() == 0 else contextlib.nullcontext()
    with breaks, replaced(os, "environ", {}):
        return unused_parameters("backward")


@contextlib.contextmanager
def replaced(owner, name, value):
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def counting(style, fault):
    """The collectives in the program's group, and the meetings in the store."""

    def counts():
        group = dist.group.WORLD
        return group._get_sequence_number_for_group(), getattr(ranks._meetings.get(group), "held", 0)

    before = counts()
    style(fault)
    return [new - old for old, new in zip(before, counts(), strict=True)]


STYLES = [
    ddp, unused_parameters, static_graph, zero_redundancy, compiled_inside, compiled_outside, compiled_function, scaler,
    join, fsdp, fsdp_bfloat16, fsdp_checkpoint, fsdp_reentrant_checkpoint, fsdp_accumulation, by_hand, by_hand_flat,
    all_gather, differentiable_all_gather, global_count, synchronized_norm, fsdp_streamed, fsdp_by_columns, fsdp1,
    fsdp1_original_parameters, tensor_parallel, pipeline,
]  # fmt: skip


def scenarios():
    for style in STYLES:
        for fault, policy in ((None, None), (None, "stop"), ("forward", "skip"), ("backward", "skip")):
            yield f"{style.__name__} {fault} {policy}", lambda s=style, f=fault: s(f), policy
    for style in (ddp, fsdp, by_hand):
        for policy in ("stop", "continue", "sanitize"):
            yield f"{style.__name__} forward {policy}", lambda s=style: s("forward"), policy
    for wrap in (DDP, fully_shard):
        yield f"diverging {wrap.__name__}", lambda wrap=wrap: diverging(wrap), "rollback"
    for program in (loss_only, sum_overflows, too_large, failing_diagnosis):
        yield program.__name__, program, "skip"
    for wrap in (DDP, fully_shard):
        yield f"own guard {wrap.__name__}", lambda wrap=wrap: own_guard(wrap), "skip"
    for style in (ddp, fsdp):
        for fault, policy in ((None, None), (None, "stop"), ("forward", "skip")):
            yield f"messages {style.__name__} {fault} {policy}", lambda s=style, f=fault: counting(s, f), policy
    # It comes last, as the ranks have not all counted the same meetings after it.
    yield "rank 0 alone is watched", lambda: fsdp(None), "stop" if dist.get_rank() == 0 else None


def observe(program, policy):
    torch.manual_seed(0)
    seen, run = {}, None
    try:
        with whynan.watch(policy) if policy else contextlib.nullcontext() as run:
            result = program()
    except whynan.NonFiniteError:
        seen["stopped"] = True
    else:
        if isinstance(result, nn.Module):
            whole = [getattr(weight, "full_tensor", weight.detach)().detach() for weight in result.parameters()]
            flat = torch.cat([weight.flatten() for weight in whole])
            seen |= {"finite": bool(flat.isfinite().all()), "weights": hashlib.sha1(flat.numpy()).hexdigest()}
        else:
            seen["result"] = result
    return seen | ({"report": to_json(run._report)} if run else {})


def worker(rank, patterns):
    warnings.simplefilter("ignore")
    sys.stderr = open(f"{rank}.log", "w", buffering=1)  # noqa: SIM115
    store = dist.FileStore("store", WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=60))
    results = {}
    for name, program, policy in scenarios():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            print(f"=== {name}", file=sys.stderr)
            with replaced(ranks, "ARRIVAL_S", 0.1 if "alone" in name else 30):
                results[name] = observe(program, policy)
            Path(f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))  # so that the ranks share its imports
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch("skip"):  # and those of a diagnosis
        weight = torch.zeros(1, requires_grad=True)
        weight.log().backward()
        torch.optim.SGD([weight]).step()
    gc.freeze()  # whynan looks through the heap for schedulers, once a scenario
    mp.start_processes(worker, (sys.argv[1:] or ["*"],), WORLD, start_method="fork")
