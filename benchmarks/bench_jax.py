"""A jitted Flax step: plain, watched, under `jax_debug_nans`, and under `checkify`."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.experimental import checkify

import harness
import whynan

_ROUNDS, _WARMUP = 7, 4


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


def compare(name: str, model: nn.Module, shape: tuple[int, ...], steps: int, donate: bool) -> list[harness.Timing]:
    rng = np.random.default_rng(0)
    x, labels = jax.device_put((rng.normal(size=shape).astype(np.float32), rng.integers(0, 10, shape[0])))
    params, optimizer = jax.jit(model.init)(jax.random.key(0), x), optax.adam(1e-4)
    start = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer).replace(step=np.int32(0))
    donated = (0,) if donate else ()
    jitted = jax.jit(train_step, donate_argnums=donated)
    checked = jax.jit(checkify.checkify(train_step, checkify.float_checks), donate_argnums=donated)

    def with_checkify(*args: Any) -> Any:
        error, result = checked(*args)
        error.throw()
        return result

    def variant(step: Callable[..., Any], context: Callable[[], Any]) -> harness.Variant:
        @contextlib.contextmanager
        def enter() -> Iterator[Callable[[], None]]:
            state, taken = jax.tree.map(jax.numpy.copy, start), 0

            def run_step() -> None:
                nonlocal state, taken
                state, loss = step(state, x, labels)
                taken += 1
                if taken in (_WARMUP, _WARMUP + steps):  # steps are asynchronous, so wait before the clock is read
                    jax.block_until_ready((state, loss))

            with context():
                yield run_step

        return enter

    variants = {
        "plain": variant(jitted, contextlib.nullcontext),
        "whynan": variant(jitted, whynan.watch),
        "jax_debug_nans": variant(jitted, lambda: jax.debug_nans(True)),
        "checkify": variant(with_checkify, contextlib.nullcontext),
    }
    timings = harness.compare(name, variants, steps=steps, rounds=_ROUNDS, warmup=_WARMUP)
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch("continue") as watched:
        state = start
        for batch in (x, x, x, x.at[0].set(np.nan)):
            state, _ = jitted(state, batch, labels)
    if [(finding.cause, finding.step) for finding in watched.findings] != [("bad-input", 3)]:
        raise AssertionError(f"whynan missed the fault that was planted in {name}")
    return timings


def run() -> Iterator[harness.Timing]:
    yield from compare("Flax tiny MLP, jitted", Mlp(64), (32, 64), steps=200, donate=False)
    yield from compare("Flax MLP, jitted", Mlp(512), (256, 256), steps=12, donate=False)
    yield from compare("Flax MLP, jitted, donated state", Mlp(512), (256, 256), steps=12, donate=True)
    yield from compare("Flax transformer, jitted, donated state", Transformer(), (8, 64, 32), steps=6, donate=True)


if __name__ == "__main__":
    print(harness.HEADER)
    for timing in run():
        print(timing, flush=True)
