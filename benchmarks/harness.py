"""Time variants of one workload against each other, taking short turns so that drift in the machine hits all alike."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection

# Entering a variant builds the workload and gives the function that runs one step. Leaving it may plant a fault.
Variant = Callable[[], AbstractContextManager[Callable[[], object]]]
Turn = Callable[[], float]  # runs some steps, and gives the seconds that each took

ROUNDS = 11
HEADER = "| workload | variant | ms a step | ratio to plain | quartiles |\n| --- | --- | --- | --- | --- |"
_TURN_S = 0.08


@dataclass
class Timing:
    workload: str
    variant: str
    step_ms: float
    ratio: float  # the median, over the rounds, of this variant's time to the plain one's
    quartiles: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.quartiles
        return f"| {self.workload} | {self.variant} | {self.step_ms:.2f} | {self.ratio:.3f} | {low:.3f} to {high:.3f} |"


def compare(
    workload: str, variants: Mapping[str, Variant], *, turns: int = 8, warmup: int = 20, steps_a_call: int = 1
) -> list[Timing]:
    """Each variant lives in a forked process for the whole run, so the caller must not have started a runtime.

    The variant "plain" is the baseline. It runs twice, and "plain again" shows how much of a ratio is noise.
    """
    context, pipes, processes = multiprocessing.get_context("fork"), {}, []
    try:
        for name, variant in {"plain": variants["plain"], "plain again": variants["plain"], **variants}.items():
            pipes[name], other_end = context.Pipe()
            processes.append(context.Process(target=_serve, args=(variant, warmup, other_end)))
            processes[-1].start()
            other_end.close()
            pipes[name].recv()

        def turn(name: str, steps: int) -> float:
            pipes[name].send(steps)
            return pipes[name].recv()

        steps = max(1, round(_TURN_S / turn("plain", 5)))
        takers = {name: lambda name=name: turn(name, steps) / steps_a_call for name in pipes}
        timings = take_turns(workload, takers, turns)
        for name in pipes:
            turn(name, 0)  # it answers only if leaving the variant raised nothing
        return timings
    finally:
        for process in processes:
            process.kill()
            process.join()


def keep_to_one_core() -> None:
    """For a workload of one thread: two cores of a shared machine can differ by more than whynan costs."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _serve(variant: Variant, warmup: int, pipe: Connection) -> None:
    with variant() as step:
        steps = warmup
        while steps:
            start = time.perf_counter()
            for _ in range(steps):
                step()
            pipe.send((time.perf_counter() - start) / steps)
            steps = pipe.recv()
    pipe.send(0.0)


def take_turns(workload: str, variants: Mapping[str, Turn], turns: int) -> list[Timing]:
    """A round is the mean of many turns, so that a cost which comes only every few steps is counted."""
    seconds = {name: [0.0] * ROUNDS for name in variants}
    for number in range(ROUNDS * turns):
        for name in variants if number % 2 else reversed(list(variants)):
            seconds[name][number // turns] += variants[name]() / turns
    timings = []
    for name, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times, seconds["plain"], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        timings.append(Timing(workload, name, statistics.median(times) * 1e3, middle, (low, high)))
    return timings
