"""Flax and Keras, and several devices. The last two need a process of their own."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import whynan
from support.jax_training import BAD_STEP, STEPS, batches, blame
from support.programs import execute, write_script

pytestmark = pytest.mark.slow


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(3, use_bias=False)(x)
        x = x / jnp.linalg.norm(x, axis=1, keepdims=True)  # ORIGIN
        return nn.Dropout(0.1, deterministic=False)(nn.BatchNorm(use_running_average=False)(x))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(Encoder(name="encoder")(x))


@jax.jit
def linen_step(state, statistics, x):
    def loss(params):
        rngs = {"dropout": jax.random.fold_in(jax.random.key(0), state.step)}
        out, new = Net().apply({"params": params, **statistics}, x, mutable=["batch_stats"], rngs=rngs)
        return jnp.mean(out**2), new

    (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), statistics, {"loss": value}


def train_linen(data):
    statistics = Net().init(jax.random.key(0), data[0])
    state = TrainState.create(apply_fn=None, params=statistics.pop("params"), tx=optax.adamw(1e-2))
    for x in data:
        state, statistics, _ = linen_step(state, statistics, x)
    return state, statistics


def test_linen_names_the_module():
    with blame("divide-by-zero", "forward", BAD_STEP) as found:
        train_linen(batches(0.0))
    assert (found[0].module, found[0].samples) == ("Net.encoder", [2])


def test_linen_skip_sets_batch_statistics_back():
    with whynan.watch("skip") as run:
        trained = train_linen(batches(0.0))
    assert run.steps == STEPS - 1
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trained))


@pytest.mark.parametrize("jitted", [True, False], ids=["jit", "eager"])
def test_nnx_skip_reaches_the_models_variables(jitted):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX
    wrap = nnx.jit if jitted else lambda step: step

    @wrap
    def step(model, optimizer, x):
        grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, grads)

    def train(data):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        for x in data:
            step(model, optimizer, x)
        return jax.tree.leaves(nnx.state(model))

    with whynan.watch("skip") as run:
        trained = train(batches(np.nan))
    assert [(finding.cause, finding.count) for finding in run.findings] == [("bad-input", 1)]
    assert all(map(np.array_equal, trained, train(np.delete(batches(), BAD_STEP, axis=0))))


SEVERAL_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, whynan
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

def loss(w, x):
    return jnp.linalg.norm(x @ w, axis=1).mean()

def step(w, x):
    return w - 0.1 * jax.grad(loss)(w, x)

def on_mesh(kind, make):
    def train(data):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        with jax.set_mesh(mesh):
            w, run = jax.device_put(jnp.ones((4, 2)), P(None, "model" if make is jax.jit else None)), make(step)
            for x in data:
                w = run(w, jax.device_put(x, NamedSharding(mesh, P("data"))))
        return w
    return train

def by_shard(_):
    def step(w, x):
        return w - 0.1 * jax.grad(lambda w: jax.lax.pmean(loss(w, x), ("data", "model")))(w)
    return jax.jit(jax.shard_map(step, in_specs=(P(), P(("data", "model"))), out_specs=P()), donate_argnums=0)

def with_pmap(data):
    run = jax.pmap(lambda w, x: w - 0.1 * jax.lax.pmean(jax.grad(loss)(w, x), "data"), "data")
    w = np.ones((4, 4, 2), np.float32)
    for x in data:
        w = run(w, x.reshape(4, 2, 4))
    return w

data = np.random.default_rng(0).uniform(1, 2, (4, 8, 4)).astype(np.float32)
spoiled = data.copy()
spoiled[2, 5] = 0
jitted = [on_mesh(kind, jax.jit) for kind in (AxisType.Auto, AxisType.Explicit)]
for train in *jitted, on_mesh(AxisType.Auto, by_shard), with_pmap:
    with whynan.watch() as run:
        healthy = train(data)
    assert np.array_equal(healthy, train(data)) and run.steps == 4
    with whynan.watch("skip") as run:
        skipped = train(spoiled)
    assert np.array_equal(skipped, train(data[[0, 1, 3]]))
    print(*[(f.cause, f.step, f.location.function) for f in run.findings])
"""


def test_sharded_steps_on_four_cpu_devices(tmp_path):
    script = write_script(tmp_path, SEVERAL_DEVICES)
    outcome = execute([sys.executable, script], tmp_path, {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"})
    assert outcome.stdout.splitlines() == ["('singular-gradient', 2, 'loss')"] * 4, outcome.stderr


KERAS = """
import keras, numpy as np, whynan
from keras import layers, ops

class Unit(layers.Layer):
    def call(self, x):
        return x / ops.norm(x, axis=1, keepdims=True)

x = np.random.default_rng(0).uniform(1, 2, (48, 4)).astype("float32")
spoiled = x.copy()
spoiled[26] = 0

def fit(x, policy, validation=None, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, use_bias=False), Unit(name="unit"), layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    try:
        with whynan.watch(policy) as run:
            history = model.fit(x, x[:, 0], 8, shuffle=False, verbose=0, validation_data=validation)
            assert np.isfinite(history.history["loss"]).all()
    except whynan.NonFiniteError:
        pass
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    (f,) = run.findings
    print(f.framework, f.cause, f.step, f.location.function, run.steps)

fit(spoiled, "stop")
fit(spoiled, "skip")
fit(spoiled, "stop", steps_per_execution=2)
fit(spoiled, "stop", run_eagerly=True)
fit(x, "stop", validation=(spoiled, x[:, 0]))
fit(np.c_[x[:, :3], 0 * x[:, 0]], "stop", optimizer=keras.optimizers.Adam(epsilon=0.0))

model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
model.compile("sgd", lambda y, guess: ops.square(ops.where(ops.isnan(y), guess, y) - guess), metrics=["mae"])
with whynan.watch() as run:
    logs = model.evaluate(x, np.where(x[:, :1] > 1.5, np.nan, x[:, :1]), verbose=0, return_dict=True)
print(logs["mae"], [f.level for f in run.findings])
model.compile("sgd", "mse")
with whynan.watch("continue") as run:
    model.evaluate(x, np.where(x[:, :1] > 1.5, np.nan, x[:, :1]), verbose=0)
print(run.findings[0].cause)
"""


def test_keras_on_its_jax_back_end(tmp_path):
    outcome = execute([sys.executable, write_script(tmp_path, KERAS)], tmp_path, {"KERAS_BACKEND": "jax"})
    assert outcome.stdout.splitlines() == [
        "keras divide-by-zero 3 call 3",
        "keras divide-by-zero 3 call 5",
        "keras divide-by-zero 3 call 3",
        "keras divide-by-zero 3 call 3",
        "keras divide-by-zero 6 call 6",
        "keras optimizer-epsilon 0 fit 0",
        "nan ['note']",
        "bad-input",
    ], outcome.stderr
