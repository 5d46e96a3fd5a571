"""Time variants of one workload against each other, interleaved so that drift in the machine hits them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

# Entering a variant sets it up and gives the function that runs one step.
Variant = Callable[[], AbstractContextManager[Callable[[], object]]]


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


HEADER = "| workload | variant | ms a step | ratio to plain | quartiles |\n| --- | --- | --- | --- | --- |"


def compare(
    workload: str, variants: Mapping[str, Variant], *, steps: int, rounds: int = 15, warmup: int = 3
) -> list[Timing]:
    """Run `steps` steps of each variant in turn, `rounds` times. The variant "plain" is the baseline."""
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for number in range(rounds):
        for name in variants if number % 2 else reversed(list(variants)):
            with variants[name]() as step:
                for _ in range(warmup):
                    step()
                start = time.perf_counter()
                for _ in range(steps):
                    step()
                seconds[name].append((time.perf_counter() - start) / steps)
    return summarize(workload, seconds)


def summarize(workload: str, seconds: Mapping[str, list[float]]) -> list[Timing]:
    """From each variant's seconds a step in each round."""
    timings = []
    for name, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times, seconds["plain"], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        timings.append(Timing(workload, name, statistics.median(times) * 1e3, middle, (low, high)))
    return timings
