"""A NaN that XLA's max drops on its way is still blamed where it was born."""

import contextlib

import jax
import jax.numpy as jnp
import optax
import pytest

import whynan

pytestmark = pytest.mark.slow


def loss_of(gain, x):
    level = jnp.sqrt(x)
    return gain * jnp.max(level) ** 2


def test_the_minus_inf_from_a_long_max_is_traced_to_the_nan():
    if jnp.isnan(jnp.max(jnp.full(4096, jnp.nan))):
        pytest.skip("max keeps NaN on this machine")
    optimizer, gain = optax.sgd(1e-3), jnp.float32(0.5)
    with whynan.watch() as run, contextlib.suppress(whynan.NonFiniteError):

        @jax.jit
        def step(gain, state, x):
            loss, gradient = jax.value_and_grad(loss_of)(gain, x)
            update, state = optimizer.update(gradient, state)
            return optax.apply_updates(gain, update), state, loss

        state = optimizer.init(gain)
        for value in (1.0, 2.0, -1.0, 1.0):
            gain, state, _ = step(gain, state, jnp.full(4096, value))
    (finding,) = run.findings
    assert (finding.cause, finding.location.source.strip()) == ("out-of-domain", "level = jnp.sqrt(x)")
    assert any("turned the NaN into -inf" in note for note in finding.notes)
