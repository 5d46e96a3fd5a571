"""Jitted Flax steps: plain, watched, under `jax_debug_nans`, and under `checkify`. Arguments choose the workloads."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.experimental import checkify

import harness
import whynan

BURST = 10  # steps are asynchronous, so the clock is read after several and a wait


class Mlp(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Any) -> Any:
        for _ in range(3):
            x = nn.gelu(nn.Dense(self.width)(x))
        return nn.Dense(10)(x)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = nn.Dense(128)(x)
        for _ in range(2):
            x += nn.SelfAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(1))


def train_step(state: TrainState, x: Any, labels: Any) -> tuple[TrainState, Any]:
    def loss_fn(params: Any) -> Any:
        return optax.softmax_cross_entropy(state.apply_fn(params, x), jax.nn.one_hot(labels, 10)).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def checkified(step: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    checked = jax.jit(checkify.checkify(step, checkify.float_checks), **options)

    def throwing(*args: Any) -> Any:
        error, result = checked(*args)
        error.throw()
        return result

    return throwing


class Training:
    def __init__(self, model: nn.Module, shape: tuple[int, ...], donate: bool, jit: Callable[..., Any] = jax.jit):
        rng = np.random.default_rng(0)
        self.x, self.labels = jax.device_put((rng.normal(size=shape).astype(np.float32), rng.integers(0, 10, shape[0])))
        params = jax.jit(model.init)(jax.random.key(0), self.x)
        self.state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-4))
        self.step = jit(train_step, donate_argnums=(0,) if donate else ())

    def burst(self) -> None:
        for _ in range(BURST):
            self.state, loss = self.step(self.state, self.x, self.labels)
        jax.block_until_ready(loss)


class NnxModel(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.linear, self.out = nnx.Linear(width, width, rngs=rngs), nnx.Linear(width, 10, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x: Any) -> Any:
        return self.out(nnx.relu(self.dropout(self.norm(self.linear(x)))))


def nnx_step(model: NnxModel, optimizer: nnx.Optimizer, metrics: nnx.MultiMetric, x: Any, labels: Any) -> Any:
    def loss_fn(model: NnxModel) -> tuple[Any, Any]:
        logits = model(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    (loss, logits), grads = nnx.value_and_grad(loss_fn, has_aux=True)(model)
    metrics.update(loss=loss, logits=logits, labels=labels)
    optimizer.update(model, grads)
    return loss


class NnxTraining(Training):
    """NNX's own way: `nnx.jit` updates the model, the optimizer and the metrics in place. Batches are NumPy's."""

    def __init__(self, shape: tuple[int, int]) -> None:
        rng = np.random.default_rng(0)
        self.x, self.labels = rng.normal(size=shape).astype(np.float32), rng.integers(0, 10, shape[0])
        model = NnxModel(shape[1], nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)
        self.metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))
        self.step = partial(nnx.jit(nnx_step), model, optimizer, self.metrics)

    def burst(self) -> None:
        for _ in range(BURST):
            self.step(self.x, self.labels)
        jax.block_until_ready(self.metrics.compute())
        self.metrics.reset()


@contextlib.contextmanager
def unwatched(build: Callable[[], Training], peer: Callable = contextlib.nullcontext) -> Iterator[Callable[[], None]]:
    with peer():
        yield build().burst


@contextlib.contextmanager
def watched(build: Callable[[], Training]) -> Iterator[Callable[[], None]]:
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch() as run:
        training = build()
        yield training.burst
        training.x = training.x * np.nan
        with contextlib.suppress(whynan.NonFiniteError):
            training.burst()
    assert [finding.cause for finding in run.findings] == ["bad-input"], "it was not watching"


WORKLOADS = {
    "Flax tiny MLP, jitted": partial(Training, Mlp(64), (32, 64), False),
    "Flax MLP, jitted": partial(Training, Mlp(512), (256, 256), False),
    "Flax MLP, jitted, donated state": partial(Training, Mlp(512), (256, 256), True),
    "Flax transformer, jitted, donated state": partial(Training, Transformer(), (8, 64, 32), True),
    "Flax NNX tiny MLP": partial(NnxTraining, (32, 64)),
    "Flax NNX MLP": partial(NnxTraining, (256, 512)),
}


def run(names: Collection[str] = ()) -> Iterator[harness.Timing]:
    for name in names or WORKLOADS:
        build = WORKLOADS[name]
        variants = {
            "plain": partial(unwatched, build),
            "whynan": partial(watched, build),
            "jax_debug_nans": partial(unwatched, build, partial(jax.debug_nans, True)),
        }
        if build.func is Training:  # `checkify` takes a pure function, and NNX's step is none
            variants["checkify"] = partial(unwatched, partial(build, checkified))
        yield from harness.compare(name, variants, turns=4, warmup=3, steps_a_call=BURST)


if __name__ == "__main__":
    print(harness.HEADER)
    for timing in run(sys.argv[1:]):
        print(timing, flush=True)
