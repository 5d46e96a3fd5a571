"""What watching costs a program written in NumPy. Each timing is a whole run, the followed first steps included."""

from __future__ import annotations

import contextlib
import functools
import io
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

import harness
import whynan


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


def time_run(setting: Callable, train: Callable[..., None], steps: int) -> float:
    start = time.perf_counter()
    with setting():
        train(steps)
    return (time.perf_counter() - start) / steps


def run() -> Iterator[harness.Timing]:
    warnings.simplefilter("ignore")
    harness.keep_to_one_core()
    settings = {"plain": contextlib.nullcontext, "whynan": whynan.watch}
    for workload, (train, steps) in WORKLOADS.items():
        takers = {name: functools.partial(time_run, setting, train, steps) for name, setting in settings.items()}
        yield from harness.take_turns(workload, takers, turns=1)
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(whynan.NonFiniteError):  # noqa: SIM117
            with whynan.watch() as watched:
                train(steps, spoil_at=steps // 2)
        found = [(finding.cause, finding.step) for finding in watched.findings]
        assert found == [("divide-by-zero", steps // 2)], f"the fault planted in {workload} gave {found}"


if __name__ == "__main__":
    print(harness.HEADER, *run(), sep="\n")
