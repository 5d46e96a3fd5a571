"""The costs that are not a healthy step's time: memory, start-up, diagnosis, and living with bad batches."""

from __future__ import annotations

import contextlib
import io
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

WHYNAN = str(Path(sys.executable).with_name("whynan"))
HEADER = "| measure | plain | with whynan | result |\n| --- | --- | --- | --- |"

MEMORY_PROGRAM = """
import resource, sys
sys.path.insert(0, {folder!r})
import torch, bench_torch
torch.set_num_threads(1)
_, step = bench_torch.make_step({build}, {mode!r})
for number in range(1, {steps} + 1):
    step()
    if number in ({steps} // 10, {steps}):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
SMALLEST = "lambda: (torch.nn.Linear(4, 1), lambda net: net(torch.randn(2, 4)).square().mean())"


def output_of(command) -> str:
    default_allocator = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    return subprocess.run(command, env=default_allocator, capture_output=True, text=True, check=True).stdout


def memory(script: Path) -> Iterator[str]:
    workloads = [("bench_torch.convnet", "plain", 30), ("bench_torch.gpt2", "plain", 10)]
    for build, mode, steps in [*workloads, (SMALLEST, "plain", 100_000), (SMALLEST, "inference", 100_000)]:
        script.write_text(MEMORY_PROGRAM.format(folder=str(Path(__file__).parent), build=build, mode=mode, steps=steps))
        _, plain = map(float, output_of([sys.executable, script]).split())
        early, late = map(float, output_of([WHYNAN, "run", script]).split())
        if build == SMALLEST:
            name = f"growth of peak memory from step {steps // 10:,} to {steps:,}, {mode.replace('plain', 'training')}"
            yield f"| {name} | | {early:.1f} to {late:.1f} MB | {late - early:+.1f} MB |"
        else:
            yield f"| peak memory, {build.partition('.')[2]} | {plain:.0f} MB | {late:.0f} MB | {late / plain:.3f} |"


def start_up(script: Path) -> Iterator[str]:
    def median_ms(*commands):
        rounds = [[seconds(lambda command=command: output_of(command)) for command in commands] for _ in range(15)]
        return [statistics.median(times) * 1e3 for times in zip(*rounds, strict=True)]

    for name, code in [("an empty script", ""), ("a script that imports PyTorch", "import torch")]:
        script.write_text(code)
        plain, watched = median_ms([sys.executable, script], [WHYNAN, "run", script])
        yield f"| start-up, {name} | {plain:.0f} ms | {watched:.0f} ms | {watched - plain:+.0f} ms |"
    yield f"| `whynan --help` | | | {median_ms([WHYNAN, '--help'])[0]:.0f} ms |"


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def diagnosis() -> Iterator[str]:
    import torch

    import whynan

    def step(weight, optimizer, depth, gate):
        hidden = torch.ones(32, 32)
        for _ in range(depth):  # 3 ops going forward, and about 5 going back
            hidden = torch.tanh(hidden @ weight) + 0.1
        optimizer.zero_grad()
        (hidden.square() * gate).sqrt().sum().backward()
        optimizer.step()

    for ops in (1_000, 10_000):
        weight = torch.nn.Parameter(torch.eye(32))
        arguments = weight, torch.optim.SGD([weight], 1e-6), ops // 8
        plain = min(seconds(lambda arguments=arguments: step(*arguments, 1.0)) for _ in range(5))
        with whynan.watch() as run, contextlib.suppress(whynan.NonFiniteError):
            step(*arguments, 1.0)
            start = time.perf_counter()
            step(*arguments, 0.0)
        took = time.perf_counter() - start
        assert run.findings[0].cause == "singular-gradient"
        yield f"| diagnosis of a step of {ops:,} ops | {plain * 1e3:.0f} ms a step | | {took:.2f} s |"


def bad_batches() -> Iterator[str]:
    import torch
    import torch.nn.functional as F

    import bench_torch
    import whynan

    def fit(corrupt_every):
        model, _ = bench_torch.convnet()
        optimizer = torch.optim.AdamW(model.parameters())
        for number in range(1, 401):
            images = torch.randn(32, 3, 32, 32)
            images[0, 0, 0, 0] = math.nan if number % corrupt_every == 0 else 0.0
            optimizer.zero_grad()
            F.cross_entropy(model(images), torch.randint(10, (32,))).backward()
            optimizer.step()

    clean = seconds(lambda: fit(1000))
    with whynan.watch(on_nan="skip") as run:
        watched = seconds(lambda: fit(20))
    assert run.findings[0].count == 20
    name = "400 convnet steps under `skip`, 5% of them corrupt"
    yield f"| {name} | {clean:.1f} s, clean | {watched:.1f} s | {watched / clean:.3f} |"


def rows() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield from start_up(Path(folder, "train.py"))
        yield from memory(Path(folder, "train.py"))
    import torch

    torch.set_num_threads(1)
    with contextlib.redirect_stderr(io.StringIO()):
        yield from diagnosis()
        yield from bad_batches()


if __name__ == "__main__":
    print(HEADER)
    for row in rows():
        print(row, flush=True)
