"""What watching costs a C++ convnet. The plain and the watched program stay alive, and take turns."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.libtorch import build

# The images' side, the first layer's channels and the batch size; then the steps in a turn.
WORKLOADS = {"libtorch tiny convnet": (("14", "8", "32"), 60), "libtorch convnet": (("28", "16", "64"), 6)}


def start(command: list[str]) -> subprocess.Popen[str]:
    pipe, environment = subprocess.PIPE, os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=environment)


def time_steps(program: subprocess.Popen[str], steps: int) -> float:
    print(steps, file=program.stdin, flush=True)
    return float(program.stdout.readline())


def run() -> Iterator[harness.Timing]:
    executable = str(build(Path(__file__).with_name("libtorch_convnet.cpp").read_text(encoding="utf-8")))
    harness.keep_to_one_core()
    for workload, (sizes, steps) in WORKLOADS.items():
        watching = [sys.executable, "-m", "whynan", "run", "--"]
        with start([executable, *sizes]) as plain, start([*watching, executable, *sizes]) as watched:
            takers = {"plain": partial(time_steps, plain, steps), "whynan": partial(time_steps, watched, steps)}
            for warm_up in takers.values():
                warm_up()
            timings = harness.take_turns(workload, takers, turns=8)
            _, finding = watched.communicate("-1\n")
            if watched.returncode != 3 or "error[bad-input]" not in finding:
                raise RuntimeError(f"whynan missed the planted fault:\n{finding}")
        yield from timings


if __name__ == "__main__":
    print(harness.HEADER, *run(), sep="\n")
