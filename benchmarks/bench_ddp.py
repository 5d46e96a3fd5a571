"""What watching costs a step of DDP, with two gloo ranks on one machine."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bench_torch
import harness
import whynan


@contextlib.contextmanager
def as_rank(rank: int, store: str, build: Callable, watching: bool) -> Iterator[Callable[[float], None]]:
    """Gives a step that divides its loss by a number, so that 0 plants a fault."""
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model, loss_of = build()
    model, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), 1e-4)

    def step(divisor: float) -> None:
        optimizer.zero_grad()
        (loss_of(model) / divisor).backward()
        optimizer.step()

    if not watching:
        yield step
        return
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch("continue", keep=False) as run:
        yield step
    assert [(finding.cause, finding.rank) for finding in run.findings] == [("divide-by-zero", 1)], "it was not watching"


def follow(pipe: Connection, *arguments: object) -> None:
    with as_rank(1, *arguments) as step:
        for divisor in iter(pipe.recv, None):
            step(divisor)


@contextlib.contextmanager
def lead(build: Callable, watching: bool) -> Iterator[Callable[[], None]]:
    context = multiprocessing.get_context("fork")
    pipe, other_end = context.Pipe()

    def step_together(their_divisor: float = 1.0) -> None:
        pipe.send(their_divisor)
        step(1.0)

    with tempfile.TemporaryDirectory() as folder:
        follower = context.Process(target=follow, args=(other_end, f"{folder}/store", build, watching))
        follower.start()
        with as_rank(0, f"{folder}/store", build, watching) as step:
            yield step_together
            step_together(0.0)
        pipe.send(None)
        follower.join()


def run() -> Iterator[harness.Timing]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    for name, build in {"convnet": bench_torch.convnet, "GPT-2": bench_torch.gpt2}.items():
        variants = {"plain": partial(lead, build, False), "whynan": partial(lead, build, True)}
        yield from harness.compare(f"{name}, DDP on 2 ranks", variants)


if __name__ == "__main__":
    print(harness.HEADER, *run(), sep="\n")
