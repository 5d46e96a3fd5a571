"""What watching costs a C++ convnet. The plain and the watched program stay alive, and take turns."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.libtorch import build

ROUNDS = 41
# The images' side, the first layer's channels and the batch size; then the steps in a round.
WORKLOADS = {"libtorch tiny convnet": (("14", "8", "32"), 100), "libtorch convnet": (("28", "16", "64"), 12)}


def start(command: list[str]) -> subprocess.Popen[str]:
    pipe, environment = subprocess.PIPE, os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=environment)


def time_steps(program: subprocess.Popen[str], steps: int) -> float:
    print(steps, file=program.stdin, flush=True)
    return float(program.stdout.readline())


def run() -> Iterator[harness.Timing]:
    executable = str(build(Path(__file__).with_name("libtorch_convnet.cpp").read_text(encoding="utf-8")))
    for workload, (sizes, steps) in WORKLOADS.items():
        watching = [sys.executable, "-m", "whynan", "run", "--"]
        with start([executable, *sizes]) as plain, start([*watching, executable, *sizes]) as watched:
            programs = {"plain": plain, "whynan": watched}
            seconds: dict[str, list[float]] = {name: [] for name in programs}
            for program in programs.values():
                time_steps(program, steps)
            for number in range(ROUNDS):
                for name in programs if number % 2 else reversed(programs):
                    seconds[name].append(time_steps(programs[name], steps))
            _, finding = watched.communicate("-1\n")
            if watched.returncode != 3 or "error[bad-input]" not in finding:
                raise RuntimeError(f"whynan missed the planted fault:\n{finding}")
        yield from harness.summarize(workload, seconds)


if __name__ == "__main__":
    print(harness.HEADER, *run(), sep="\n")
