"""What watching costs a program written in NumPy. Each timing is a whole run, the followed first steps included."""

from __future__ import annotations

import contextlib
import functools
import io
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

import harness
import whynan

ROUNDS = 7


def logistic_regression(steps: int, scale: float = 1.0, spoil_at: int = -1) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 10)) * scale
    y = (x.sum(axis=1) > 0).astype(float)
    w = np.zeros(10)
    for step in range(steps):
        p = 1 / (1 + np.exp(-(x @ w)))
        w -= 0.1 * x.T @ (p - y) / np.float64(400 * (step != spoil_at))


def network(steps: int, spoil_at: int = -1) -> None:
    rng = np.random.default_rng(0)
    images, labels = rng.normal(size=(2048, 784)), np.eye(10)[rng.integers(0, 10, 2048)]
    w1, w2 = rng.normal(size=(784, 128)) / 28, rng.normal(size=(128, 10)) / 11
    for step in range(steps):
        rows = slice(step % 16 * 128, step % 16 * 128 + 128)
        hidden = np.maximum(images[rows] @ w1, 0)
        scores = hidden @ w2
        e = np.exp(scores - scores.max(axis=1, keepdims=True))
        delta = (e / e.sum(axis=1, keepdims=True) - labels[rows]) / (128 * (step != spoil_at))
        w1 -= 0.05 * images[rows].T @ (delta @ w2.T * (hidden > 0))
        w2 -= 0.05 * hidden.T @ delta


WORKLOADS: dict[str, tuple[Callable[..., None], int]] = {
    "NumPy logistic regression": (logistic_regression, 40_000),
    "the same, exp overflowing in every step": (functools.partial(logistic_regression, scale=300), 40_000),
    "NumPy MLP, 784-128-10": (network, 600),
}


def run() -> Iterator[harness.Timing]:
    """In a process of its own, where no other framework has been loaded."""
    printed = subprocess.run([sys.executable, __file__, "--raw"], capture_output=True, text=True, check=True).stdout
    times: dict[str, dict[str, list[float]]] = {}
    for workload, variant, seconds in (line.split("\t") for line in printed.splitlines()):
        times.setdefault(workload, {}).setdefault(variant, []).append(float(seconds))
    for workload, seconds_by_variant in times.items():
        yield from harness.summarize(workload, seconds_by_variant)


def _measure() -> None:
    warnings.simplefilter("ignore")
    variants = {"plain": contextlib.nullcontext, "whynan": whynan.watch}
    for workload, (train, steps) in WORKLOADS.items():
        for number in range(ROUNDS):
            for name in sorted(variants, reverse=bool(number % 2)):
                start = time.perf_counter()
                with variants[name]():
                    train(steps)
                print(workload, name, (time.perf_counter() - start) / steps, sep="\t")
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(whynan.NonFiniteError):  # noqa: SIM117
            with whynan.watch() as watched:
                train(steps, spoil_at=steps // 2)
        found = [(finding.cause, finding.step) for finding in watched.findings]
        assert found == [("divide-by-zero", steps // 2)], f"the fault planted in {workload} gave {found}"


if __name__ == "__main__":
    if sys.argv[1:] == ["--raw"]:
        _measure()
    else:
        print(harness.HEADER, *run(), sep="\n")
