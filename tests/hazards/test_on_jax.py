import pytest

from support.checking import check_script, marked

pytest.importorskip("jax")

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np
data = np.random.default_rng(0).normal(size=(6, 8, 4)).astype("float32")
weights = jnp.linspace(-1, 1, 12).reshape(4, 3)

def loss_of(weights, x):
    return {loss}  # HERE

def step(weights, x):
    loss, gradient = jax.value_and_grad(loss_of)(weights, x)
    return weights - 0.01 * gradient, loss

{loop}
"""
JITTED = "for x in data: weights, loss = jax.jit(step)(weights, x)"
LOOPS = {"jit": JITTED, "eager": JITTED.replace("jax.jit", ""), "scan": "jax.lax.scan(step, weights, data)"}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_log_of_a_softmax_is_foreseen(tmp_path, loop):
    report = check_script(tmp_path, PROGRAM.format(loss="-jnp.log(jax.nn.softmax(x @ weights)).mean()", loop=loop))
    assert marked(report) == [("log-of-zero", True)] and report.hazards[0].fixes[0].verified
    assert report.hazards[0].witness.condition.startswith("once a logit is 8")  # XLA flushes tiny numbers to 0


def test_a_stable_softmax_is_no_suspect(tmp_path):
    loss = "-(jax.nn.log_softmax(x @ weights) * jax.nn.softmax(x @ weights)).mean()"
    coverage = check_script(tmp_path, PROGRAM.format(loss=loss, loop=JITTED)).coverage
    assert (coverage.steps, coverage.suspects) == (2, 0)


def test_a_norm_of_a_blank_sample_is_foreseen(tmp_path):
    loss = "jnp.linalg.norm(x @ weights, axis=1).mean()"
    assert marked(check_script(tmp_path, PROGRAM.format(loss=loss, loop=JITTED))) == [("singular-gradient", True)]
