"""Each fault is planted in one batch. Set WHYNAN_EVERY_STYLE=1 to try every fault in every style."""

import contextlib
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import whynan
from support.capsules import assert_holds
from support.jax_training import BAD_STEP, STYLES, batches

FAULTS = {}


def fault(cause, phase, value, where=(2, slice(None))):
    def register(loss_fn):
        FAULTS[loss_fn.__name__] = loss_fn, cause, phase, batches(value, where)
        return loss_fn

    return register


@fault("bad-input", "input", np.nan, (2, 1))
def missing_feature(p, x):
    hidden = x @ p["w"]  # ORIGIN
    return jnp.mean((hidden + p["b"]) ** 2)


@fault("log-of-zero", "forward", 2000.0)
def log_of_softmax(p, x):
    probs = jax.nn.softmax(x @ p["w"] + p["b"])
    return -jnp.mean(jnp.log(probs))  # ORIGIN


@fault("out-of-domain", "forward", -1.0)
def fractional_power(p, x):
    root = (x @ p["w"]) ** 0.7  # ORIGIN
    return root.mean()


@fault("out-of-domain", "forward", -1.0)
def cholesky_of_indefinite(p, x):
    factor = jnp.linalg.cholesky(jnp.diag((x @ p["w"]).sum(1)))  # ORIGIN
    return factor.sum()


@fault("divide-by-zero", "forward", 0.0)
def normalized_rows(p, x):
    hidden = x @ p["w"]
    shares = hidden / hidden.sum(1, keepdims=True)  # ORIGIN
    return (shares**2).mean()


@fault("divide-by-zero", "forward", 0.0, slice(None))
def masked_mean(p, x):
    mask = x[:, 0] > 0
    return ((x @ p["w"]).sum(1) * mask).sum() / mask.sum()  # ORIGIN


@fault("overflow", "forward", 500.0)
def handwritten_softplus(p, x):
    big = jnp.exp(x @ p["w"])  # ORIGIN
    return jnp.log1p(big).mean()


@fault("overflow", "forward", 60000.0)
def half_precision_matmul(p, x):
    hidden = x.astype(jnp.float16) @ p["w"].astype(jnp.float16)  # ORIGIN
    return hidden.astype(jnp.float32).mean()


@fault("singular-gradient", "backward", 0.0)
def norm_of_zero(p, x):
    lengths = jnp.linalg.norm(x @ p["w"], axis=1)  # ORIGIN
    return lengths.mean()


@fault("singular-gradient", "backward", 0.0, slice(None))
def root_as_last_op(p, x):
    squares = jnp.mean((x @ p["w"]) ** 2)
    return jnp.sqrt(squares)  # ORIGIN


@fault("singular-gradient", "backward", 0.0)
def arccos_of_one(p, x):
    angle = jnp.arccos(jnp.exp(-x @ p["w"]))  # ORIGIN
    return angle.mean()


@fault("singular-gradient", "backward", 0.0)
def deviation_of_constants(p, x):
    spread = jnp.std(x @ p["w"], axis=1)  # ORIGIN
    return spread.mean()


@fault("singular-gradient", "backward", 0.0, slice(None))
def repeated_eigenvalues(p, x):
    hidden = x @ p["w"]
    vectors = jnp.linalg.eigh(hidden.T @ hidden + jnp.eye(3))[1]  # ORIGIN
    return vectors[0, 0] ** 2


@fault("masked-branch", "backward", 0.0)
def where_hides_log(p, x):
    rate = x @ p["w"]
    logs = jnp.log(rate)  # ORIGIN
    return jnp.where(rate > 0, logs, 0.0).mean()


@fault("masked-branch", "backward", -1.0)
def where_hides_root(p, x):
    hidden = x @ p["w"]
    roots = jnp.sqrt(hidden)  # ORIGIN
    return jnp.where(hidden > 0, roots, 0.0).mean()


@fault("masked-branch", "backward", 500.0)
def where_hides_overflow(p, x):
    hidden = x @ p["w"]
    small = jnp.log1p(jnp.exp(hidden))  # ORIGIN
    return jnp.where(hidden > 20, hidden, small).mean()


@fault("masked-branch", "backward", np.nan, (2, 3))
def nanmean_of_missing_labels(p, x):
    errors = ((x[:, :3] @ p["w"][:3]).sum(1) - x[:, 3]) ** 2  # ORIGIN
    return jnp.nanmean(errors)


@fault("fully-masked", "forward", 0.0)
def softmax_of_nothing(p, x):
    scores = x @ p["w"] + jnp.where((x[:, :3] > 0) & (jnp.arange(3) < 2), 0.0, -jnp.inf)
    weights = jax.nn.softmax(scores)  # ORIGIN
    return (weights**2).sum()


@fault("fully-masked", "forward", 0.0)
def cross_entropy_of_nothing(p, x):
    logits = jnp.where(x[:, :3] > 0, x @ p["w"], -jnp.inf)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.zeros(8, int)).mean()  # ORIGIN


@fault("fully-masked", "forward", 0.0)
def logsumexp_of_nothing(p, x):
    scores = jnp.where(x[:, :3] > 0, x @ p["w"], -jnp.inf)
    totals = jax.nn.logsumexp(scores, axis=1)  # ORIGIN
    return totals.mean()


@fault("inf-arithmetic", "forward", 0.0, (2, 1))
def entropy_of_masked_actions(p, x):
    logs = jax.nn.log_softmax(jnp.where(x[:, :3] > 0, x @ p["w"], -jnp.inf))
    terms = jnp.exp(logs) * logs  # ORIGIN
    return terms.sum()


@fault("singular-gradient", "backward", 0.0)
def under_vmap(p, x):
    def length(row):
        return jnp.sqrt(jnp.sum((row @ p["w"]) ** 2))  # ORIGIN

    return jax.vmap(length)(x).mean()


@fault("singular-gradient", "backward", 0.0)
def under_scan(p, x):
    def advance(total, row):
        length = jnp.sqrt(jnp.sum((row @ p["w"]) ** 2))  # ORIGIN
        return total + length, length

    return lax.scan(advance, 0.0, x)[1].mean()


@fault("log-of-zero", "forward", 0.0)
def under_cond(p, x):
    def logs(hidden):
        return jnp.log(hidden)  # ORIGIN

    return lax.cond(x.min() < 0.1, logs, lambda hidden: jnp.log(hidden + 1), x @ p["w"]).mean()


@fault("divide-by-zero", "forward", 0.0)
def under_while_loop(p, x):
    def scale(row):
        return lax.while_loop(lambda c: c[0] < 2 + row[0], lambda c: (c[0] + 1, c[1] / row[1]), (0, 1.0))[1]  # ORIGIN

    return (jax.vmap(scale)(x) * (x @ p["w"] + 1).sum(1)).mean()


@fault("singular-gradient", "backward", 0.0)
def under_checkpoint(p, x):
    @jax.checkpoint
    def block(w):
        return jnp.arccos(jnp.exp(-x @ w))  # ORIGIN

    return block(p["w"]).mean()


@fault("masked-branch", "backward", 0.0)
def masked_under_checkpoint(p, x):
    @jax.checkpoint
    def block(w):
        logs = jnp.log(x @ w)  # ORIGIN
        return jnp.where(x @ w > 0, logs, 0.0)

    return block(p["w"]).mean()


@jax.custom_jvp
def magnitude(x):
    return jnp.abs(x)


@magnitude.defjvp
def magnitude_jvp(primals, tangents):
    sign = primals[0] / jnp.abs(primals[0])  # ORIGIN
    return magnitude(primals[0]), sign * tangents[0]


@fault("divide-by-zero", "backward", 0.0)
def custom_jvp_rule(p, x):
    return magnitude(x @ p["w"]).mean()


@jax.custom_vjp
def product(x):
    return x.prod(1)


def product_backward(x, g):
    return (g[:, None] * x.prod(1, keepdims=True) / x,)  # ORIGIN


product.defvjp(lambda x: (product(x), x), product_backward)


@fault("divide-by-zero", "backward", 0.0)
def custom_vjp_rule(p, x):
    return product(x @ p["w"]).mean()  # ORIGIN


@fault("singular-gradient", "backward", 0.0)
def gradient_penalty(p, x):
    slopes = jax.vmap(jax.grad(lambda row: jnp.sum((row @ p["w"]) ** 2)))(x)
    lengths = jnp.sqrt(jnp.sum(slopes**2, axis=1))  # ORIGIN
    return jnp.mean((lengths - 1) ** 2)


FINITE_GRADIENTS = ("masked_mean", "half_precision_matmul", "cross_entropy_of_nothing", "logsumexp_of_nothing")
if os.environ.get("WHYNAN_EVERY_STYLE"):
    PAIRS = list(itertools.product(FAULTS, STYLES))
else:
    PAIRS = list(zip(FAULTS, itertools.cycle(STYLES)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "style"), PAIRS)
def test_names_the_cause_the_line_and_the_step(name, style):
    loss_fn, cause, phase, data = FAULTS[name]
    with contextlib.suppress(whynan.NonFiniteError), whynan.watch() as run:
        STYLES[style](loss_fn, data, optax.sgd(1e-3, momentum=0.5))
    finding = run.findings[0]
    assert finding.level == ("warning" if name in FINITE_GRADIENTS else "error")
    if name.startswith("custom") and style == "grad_of_jit":  # JAX gives the rule's equations the call's frames
        assert (finding.cause, finding.phase, finding.location.function) == ("singular-gradient", phase, name)
        return
    assert (finding.cause, finding.phase, finding.step) == (cause, phase, BAD_STEP)
    assert finding.location.source.endswith("# ORIGIN")


def test_a_schedule_that_divides_by_the_step_count_is_no_fault_of_epsilon():
    with pytest.raises(whynan.NonFiniteError) as raised, whynan.watch():
        STYLES["jit"](normalized_rows, batches(), optax.sgd(lambda count: 0.01 / jnp.sqrt(count)))
    assert (raised.value.finding.cause, raised.value.finding.phase) == ("divide-by-zero", "update")


def test_a_failed_cholesky_gives_the_eigenvalues():
    def loss_fn(p, x):
        return jnp.linalg.cholesky(jnp.array([[1.0, 3.0], [3.0, 1.0]]) + 0 * p["w"].sum()).sum()

    with pytest.raises(whynan.NonFiniteError) as raised, whynan.watch():
        STYLES["jit"](loss_fn, batches())
    assert raised.value.finding.why == "it must be positive definite, and its eigenvalues run from -2 to 4."


def test_a_sound_loss_on_other_data_does_not_excuse_an_evaluation():
    def sound_loss(p, x):
        return jnp.mean((x @ p["w"]) ** 2)

    evaluate = jax.jit(lambda p, x, held_out: (sound_loss(p, x), jnp.abs(held_out @ p["w"]).mean()))
    with whynan.watch() as run:
        evaluate(STYLES["jit"](sound_loss, batches()), batches()[0], batches(np.nan)[BAD_STEP])
    assert [(finding.level, finding.cause) for finding in run.findings] == [("note", "bad-input")]


@pytest.mark.parametrize("style", ["jit", "donated", "eager"])
def test_a_capsule_holds_the_batch_and_the_weights(style, tmp_path):
    data = batches(0.0)
    before = STYLES[style](normalized_rows, data[:BAD_STEP])
    with pytest.raises(whynan.NonFiniteError), whynan.watch(capsule=tmp_path / "step"):
        STYLES[style](normalized_rows, data)
    assert_holds(tmp_path / "step", "divide-by-zero", data[BAD_STEP], before["w"])
