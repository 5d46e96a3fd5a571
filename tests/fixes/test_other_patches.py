import sys
import textwrap

import pytest

# In step 2 the first two samples are SPIKE times as large. `z` is the model's output, and `t` is 0 or 1.
DATA = """\
import numpy as np
rng = np.random.default_rng(0)
data = rng.normal(size=(4, 8, 4)).astype("float32")
data[2, :2] = data[2, 0] * {spike} * np.array([[1], [-1]])
t, start = rng.integers(2, size=(8, 3)).astype("float32"), rng.normal(size=(4, 3)).astype("float32")

def loss_of(w, x):
    z = x @ w
{body}

"""
PROGRAMS = {
    "jax": """\
import jax.numpy as jnp
from jax import jit, value_and_grad
DATA
@jit
def update(w, x):
    loss, gradient = value_and_grad(loss_of)(w, x)
    return w - 1e-4 * gradient, loss

w = jnp.asarray(start)
for x in data:
    w, loss = update(w, x)
final = float(loss)
""",
    "tensorflow": """\
import tensorflow as tf
DATA
w = tf.Variable(start)

@tf.function
def update(x):
    with tf.GradientTape() as tape:
        loss = loss_of(w, x)
    w.assign_sub(1e-4 * tape.gradient(loss, w))
    return loss

for x in data:
    loss = update(x)
final = float(loss)
""",
}
CASES = [
    ("jax", 0, "return jnp.linalg.norm(z, axis=1).mean()", "jnp.sqrt(jnp.sum(jnp.square(z), axis=1) + 1e-12)"),
    ("jax", 0, "return (z / jnp.linalg.norm(z, axis=1, keepdims=True)).mean()", "keepdims=True) + 1e-12)"),
    ("jax", 0, "m = x != 0\nreturn (z.sum(1) / m.sum(1)).mean()", "jnp.maximum(m.sum(1), 1)"),
    ("jax", 0, "return z.std(axis=1).mean()", "jnp.sqrt(jnp.var(z, axis=1) + 1e-12)"),
    ("jax", 1e3, "return jnp.log(1 + jnp.exp(z)).mean()", "import jax\n"),
    ("jax", 1e3, "return jnp.arccos(jnp.tanh(z)).mean()", "jnp.clip(jnp.tanh(z), -0.999999, 0.999999)"),
    ("jax", "np.nan", "return jnp.mean((z - x[:, :3]) ** 2)", "jnp.isfinite(x[:, :3]), x[:, :3], z)"),
    ("tensorflow", 0, "return tf.reduce_mean(z / tf.norm(z, axis=1, keepdims=True))", "1e-12"),
    (
        "tensorflow",
        1e3,
        "p = tf.sigmoid(z)\nreturn -tf.reduce_mean(t * tf.math.log(p) + (1 - t) * tf.math.log(1.0 - p))",
        "(1 - t) * tf.math.log_sigmoid(-z)",
    ),
    ("tensorflow", 0, "return tf.reduce_sum(t * tf.nn.softmax(tf.where(x[:, :3] != 0, z, -np.inf)))", "z, -1e9)"),
    ("tensorflow", 0, "return tf.reduce_mean(z[tf.reduce_all(x != 0) & (t >= 0)])", "divide_no_nan"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "spike", "body", "wanted"), CASES)
def test_the_patch_cures_the_program(mend, framework, spike, body, wanted):
    pytest.importorskip(framework)
    mended = mend(PROGRAMS[framework].replace("DATA", DATA.format(spike=spike, body=textwrap.indent(body, "    "))))
    assert wanted in (mended.after or ""), mended.finding.fixes


@pytest.mark.slow
def test_optax_gets_an_epsilon(mend):
    pytest.importorskip("optax")
    mended = mend("""
        import jax, optax
        import jax.numpy as jnp
        optimizer, w = optax.adam(0.1, eps=0.0), jnp.ones(3)

        @jax.jit
        def update(w, state):
            changes, state = optimizer.update(jax.grad(lambda w: w[0] ** 2)(w), state)
            return optax.apply_updates(w, changes), state

        final = float(update(*update(w, optimizer.init(w)))[0].sum())
    """)
    assert "optax.adam(0.1, eps=1e-8)" in mended.after


OWN_SETTINGS = """
import optax
calls = []

class Optimizers:
    @property
    def adam(self):
        calls.append("property")
        return optax.adam

optimizers = Optimizers()

def __getattr__(name):
    if name == "adam":
        calls.append("__getattr__")
        return optax.adam
    raise AttributeError(name)
"""


@pytest.mark.parametrize("maker", ["own_settings.adam", "own_settings.optimizers.adam"])
def test_building_a_patch_runs_none_of_the_users_code(mend, tmp_path, monkeypatch, maker):
    pytest.importorskip("optax")
    (tmp_path / "own_settings.py").write_text(OWN_SETTINGS)
    monkeypatch.syspath_prepend(tmp_path)
    mended = mend(f"""
        import jax, optax, own_settings
        import jax.numpy as jnp
        optimizer, w = {maker}(0.1, eps=0.0), jnp.ones(3)

        @jax.jit
        def update(w, state):
            changes, state = optimizer.update(jax.grad(lambda w: w[0] ** 2)(w), state)
            return optax.apply_updates(w, changes), state

        final = float(update(*update(w, optimizer.init(w)))[0].sum())
    """)
    assert len(sys.modules.pop("own_settings").calls) == 1
    assert mended.finding.fixes[0].title == "Set the optimizer's `eps` to 1e-8"


NUMPY = """\
import numpy as np
rng = np.random.default_rng(0)
data, w = rng.normal(size=(6, 8, 4)), rng.normal(size=(4, 3))
data[2, :2] = data[2, 0] * {spike} * np.array([[1], [-1]])
t, losses = np.eye(3)[rng.integers(3, size=8)], []

def sigmoid(z):
    return 1 / (1 + np.exp(-z))

for x in data:
    z = x @ w
{body}
    w -= 1e-6 * x.T @ (p - t)
    losses.append(loss)
final = float(np.sum(losses) + w.sum())
print(final)
"""


@pytest.mark.parametrize(
    ("spike", "body", "wanted"),
    [
        (1e4, "p = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)\nloss = ((p - t) ** 2).mean()", "logaddexp.reduce"),
        (1e4, "p = sigmoid(z)\nloss = -np.mean(t * np.log(p) + (1 - t) * np.log(1 - p))", "np.maximum("),
        (0, "p = z / np.linalg.norm(z, axis=1, keepdims=True)\nloss = (p * t).mean()", "np.maximum("),
    ],
)
def test_numpy(mend, spike, body, wanted):
    mended = mend(NUMPY.format(spike=spike, body=textwrap.indent(body, "    ")))
    assert wanted in (mended.after or ""), mended.finding.fixes


def test_data_that_a_handwritten_gradient_reads_again_gets_no_patch(mend):
    mended = mend("""
        import numpy as np

        def predict(rows, w):
            return rows @ w

        x, w = np.linspace(0, 1, 40).reshape(10, 4), np.zeros(4)
        x[7, 2] = np.nan
        for step in range(5):
            w -= 0.01 * x.T @ (predict(x, w) - 1)
        final = float(w.sum())
        print(final)
    """)
    (advice,) = mended.finding.fixes
    assert advice.title.startswith("Clean column") and advice.patch is None


FIRST_STEP = """
import tensorflow as tf
layer, optimizer = tf.keras.layers.Dense(3, use_bias=False), tf.keras.optimizers.Adam()
layer.build((None, 4))

@tf.function
def update(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sqrt(tf.abs(layer(x))))
    optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    return loss

for _ in range(2):
    final = float(update(tf.eye(5, 4)))
"""


def test_weights_that_were_initialized_within_the_first_step_are_differentiated(mend):
    pytest.importorskip("tensorflow")
    mended = mend(FIRST_STEP)
    assert mended.finding.step == 0
    assert "tf.maximum(tf.abs(layer(x)), 1e-12)" in mended.after


def test_a_failed_cholesky_gets_jitter(mend):
    pytest.importorskip("jax")
    body = "    gram = z.T @ z * (x[0, 0] != 0)\n    return jnp.linalg.cholesky(gram).sum()"
    mended = mend(PROGRAMS["jax"].replace("DATA", DATA.format(spike=0, body=body)))
    assert "1e-4 * jnp.eye(" in mended.after


def test_a_numpy_fault_that_goes_on_through_other_statements_gets_no_patch(mend):
    mended = mend("""
        import numpy as np
        x = np.array([0.0, 1.0, 5.0, 6.0, 90.0])
        means, weights = np.array([1.0, 5.0]), np.array([0.5, 0.5])
        for step in range(3):
            density = weights * np.exp(-0.5 * (x[:, None] - means) ** 2)
            shares = density / density.sum(axis=1, keepdims=True)
            final = -np.log(density.sum(axis=1)).mean()
            weights, means = shares.mean(axis=0), shares.T @ x / shares.sum(axis=0)
        print(final)
    """)
    assert (mended.finding.cause, mended.after) == ("divide-by-zero", None)


@pytest.mark.slow
def test_an_angle_and_a_length_of_one_point_are_cured_together(mend):
    pytest.importorskip("jax")
    body = "    return (jnp.cos(jnp.arctan2(z[:, 1], z[:, 0])) * jnp.linalg.norm(z, axis=1)).mean()"
    mended = mend(PROGRAMS["jax"].replace("DATA", DATA.format(spike=0, body=body)))
    assert "z = x @ w + 1e-6" in mended.after
