"""What watching costs a step of DDP, with two gloo ranks on one machine."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import harness
import whynan

RANKS = 2


def convnet() -> tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]:
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 32), (32, 32), (32, 64))]
    layers = [layer for block in blocks for layer in (*block, nn.MaxPool2d(2))]
    images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)), lambda net: F.cross_entropy(net(images), labels)


def gpt2() -> tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=1024, n_embd=192, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    tokens = torch.randint(1024, (4, 128))
    return GPT2LMHeadModel(config), lambda net: F.cross_entropy(net(tokens).logits.flatten(0, 1), tokens.flatten())


def measure(name: str, build: Callable[[], Any], steps: int) -> list[harness.Timing]:
    model, loss_of = build()
    model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(scale: float = 1.0) -> None:
        optimizer.zero_grad()
        (loss_of(model) / scale).backward()
        optimizer.step()

    @contextlib.contextmanager
    def watched() -> Iterator[Callable[[], None]]:
        with whynan.watch():
            yield step

    variants = {"plain": functools.partial(contextlib.nullcontext, step), "whynan": watched}
    timings = harness.compare(f"{name}, DDP on {RANKS} ranks", variants, steps=steps, rounds=11, warmup=2)
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch("skip") as run:
        step(float(dist.get_rank() != 1))
    assert [(finding.cause, finding.rank) for finding in run.findings] == [("divide-by-zero", 1)], "it was not watching"
    return timings


def worker(rank: int, folder: str, results: Any) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    timings = measure("convnet", convnet, steps=10) + measure("4-layer GPT-2", gpt2, steps=4)
    if rank == 0:
        results.put(timings)
    dist.destroy_process_group()


def run() -> Iterator[harness.Timing]:
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(worker, (folder, results), RANKS)
    yield from results.get()


if __name__ == "__main__":
    print(harness.HEADER, *run(), sep="\n")
