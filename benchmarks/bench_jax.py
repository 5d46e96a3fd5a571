"""A jitted Flax step: plain, watched, under `jax_debug_nans`, and under `checkify`."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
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


@contextlib.contextmanager
def unwatched(build: Callable[[], Training], peer: Callable = contextlib.nullcontext) -> Iterator[Callable[[], None]]:
    with peer():
        yield build().burst


@contextlib.contextmanager
def watched(build: Callable[[], Training]) -> Iterator[Callable[[], None]]:
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch() as run:
        training = build()
        yield training.burst
        training.x = training.x.at[0].set(np.nan)
        with contextlib.suppress(whynan.NonFiniteError):
            training.burst()
    assert [finding.cause for finding in run.findings] == ["bad-input"], "it was not watching"


WORKLOADS = {
    "Flax tiny MLP, jitted": (Mlp(64), (32, 64), False),
    "Flax MLP, jitted": (Mlp(512), (256, 256), False),
    "Flax MLP, jitted, donated state": (Mlp(512), (256, 256), True),
    "Flax transformer, jitted, donated state": (Transformer(), (8, 64, 32), True),
}


def run() -> Iterator[harness.Timing]:
    for name, workload in WORKLOADS.items():
        build = partial(Training, *workload)
        variants = {
            "plain": partial(unwatched, build),
            "whynan": partial(watched, build),
            "jax_debug_nans": partial(unwatched, build, partial(jax.debug_nans, True)),
            "checkify": partial(unwatched, partial(build, checkified)),
        }
        yield from harness.compare(name, variants, turns=4, warmup=3, steps_a_call=BURST)


if __name__ == "__main__":
    print(harness.HEADER)
    for timing in run():
        print(timing, flush=True)
