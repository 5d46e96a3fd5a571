"""One small training run in each of the styles that JAX programs are written in."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import whynan

STEPS, BAD_STEP = 6, 3


@contextlib.contextmanager
def blame(cause, phase=None, step=None, marked=True):
    """Watch the block, and expect a finding on a line that ends in `# ORIGIN`. Yields a list that will hold it."""
    with pytest.raises(whynan.NonFiniteError) as raised, whynan.watch() as run:
        yield run.findings
    _assert_names(raised.value.finding, cause, phase, step, marked)


@contextlib.contextmanager
def passed(level, cause, phase=None, step=None, marked=True):
    """As `blame`, for one warning or note that the block goes on past."""
    with whynan.watch() as run:
        yield run.findings
    assert [finding.level for finding in run.findings] == [level]
    _assert_names(run.findings[0], cause, phase, step, marked)


def _assert_names(finding, cause, phase, step, marked):
    assert finding.cause == cause
    assert phase is None or (finding.phase, finding.step) == (phase, step)
    assert not marked or finding.location.source.endswith("# ORIGIN")


def batches(value=None, where=(2, slice(None))):
    """Positive data, with `value` put into one batch."""
    data = np.random.default_rng(0).uniform(0.5, 1.5, (STEPS, 8, 4)).astype(np.float32)
    if value is not None:
        data[BAD_STEP][where] = value
    return data


def start():
    return {"w": jnp.asarray(np.random.default_rng(1).uniform(0.2, 0.6, (4, 3)), jnp.float32), "b": jnp.zeros(3)}


def update(loss_fn, optimizer, params, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def in_python_loop(wrap):
    def train(loss_fn, data, optimizer=None, params=None):
        optimizer, params = optimizer or optax.adam(1e-2), params or start()
        step, state = wrap(functools.partial(update, loss_fn, optimizer)), optimizer.init(params)
        for x in data:
            params, state, _ = step(params, state, x)
        return params

    return train


def split(loss_fn, data, optimizer=None, params=None):
    optimizer, params = optimizer or optax.adam(1e-2), params or start()
    gradient, state = jax.jit(jax.value_and_grad(loss_fn)), optimizer.init(params)
    for x in data:
        updates, state = optimizer.update(gradient(params, x)[1], state, params)
        params = optax.apply_updates(params, updates)
    return params


def grad_of_jit(loss_fn, *args, **kwargs):
    return STYLES["eager"](jax.jit(loss_fn), *args, **kwargs)


def scanned(loss_fn, data, optimizer=None, params=None):
    optimizer, params = optimizer or optax.adam(1e-2), params or start()

    def step(carry, x):
        *carry, loss = update(loss_fn, optimizer, *carry, x)
        return carry, loss

    return jax.lax.scan(step, [params, optimizer.init(params)], data)[0][0]


def in_while_loop(loss_fn, data, optimizer=None, params=None):
    optimizer, params = optimizer or optax.adam(1e-2), params or start()

    @jax.jit
    def fit(params, data):
        def step(carry):
            return carry[0] + 1, *update(loss_fn, optimizer, *carry[1:], data[carry[0]])[:2]

        return jax.lax.while_loop(lambda carry: carry[0] < len(data), step, (0, params, optimizer.init(params)))[1]

    return fit(params, data)


STYLES = {
    "jit": in_python_loop(jax.jit),
    "donated": in_python_loop(lambda step: jax.jit(step, donate_argnums=(0, 1))),
    "eager": in_python_loop(lambda step: step),
    "split": split,
    "grad_of_jit": grad_of_jit,
    "scan": scanned,
    "while": in_while_loop,
}
