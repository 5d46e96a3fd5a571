"""Faults outside the loss function: in the update, the data's preparation, the weights, or an evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import whynan
from support.jax_training import BAD_STEP, STEPS, STYLES, batches, blame, passed, start

EAGER_AND_JIT = pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])


def squares(p, x):
    return jnp.mean((x @ p["w"] + p["b"]) ** 2)


@pytest.mark.parametrize("style", ["jit", "split"])
def test_adam_with_no_epsilon_divides_by_zero(style):
    with blame("optimizer-epsilon", "update", 0, marked=False):
        STYLES[style](lambda p, x: (x @ p["w"])[:, 0].mean(), batches(), optax.adam(1e-3, eps=0.0))


@EAGER_AND_JIT
def test_a_handwritten_update_divides_by_a_zero_gradient(wrap):
    @wrap
    def step(w, x):
        gradient = jax.grad(lambda w: (x @ w).sum())(w)
        return w - 0.1 * gradient / jnp.linalg.norm(gradient)  # ORIGIN

    with blame("divide-by-zero", "update", BAD_STEP):
        w = np.ones(4)
        for x in batches(0.0, slice(None)):
            w = step(w, x)


@pytest.mark.parametrize("style", ["jit", "eager", "scan"])
def test_a_learning_rate_that_is_too_high_diverges(style):
    with blame("divergence", marked=False) as found:
        STYLES[style](squares, np.tile(batches(), (10, 1, 1)), optax.sgd(5.0))
    assert found[0].trend.loss[5] > 100 * found[0].trend.loss[0]


def test_data_prepared_long_before_is_traced_to_its_line():
    with blame("log-of-zero", "input", BAD_STEP):
        counts = jnp.asarray(batches(0.0, (2, 1)))
        logs = jnp.log(counts)  # ORIGIN
        STYLES["jit"](squares, (logs[number] * 2 for number in range(STEPS)))


def test_weights_that_were_set_up_badly_are_traced_to_their_line():
    jnp.sqrt(jnp.ones(3))  # JAX traces it here
    with blame("bad-weights", "input", 0) as found:
        bias = jnp.sqrt(jnp.arange(3.0) - 1)  # ORIGIN
        STYLES["jit"](squares, batches(), None, start() | {"b": bias})
    assert found[0].weights == "spoiled"


def test_a_mask_made_before_the_step_is_deliberate():
    with passed("warning", "inf-arithmetic", "forward", 0):
        mask = jnp.where(jnp.arange(3) < 2, 1.0, -jnp.inf)

        def loss(p, x):
            return ((x @ p["w"] + mask) * jnp.array([1, 1, 0])).mean()  # ORIGIN

        STYLES["jit"](loss, batches())


@EAGER_AND_JIT
@pytest.mark.parametrize("style", ["jit", "eager"])
def test_a_gap_in_the_validation_data(wrap, style):
    @wrap
    def validate(p, x):
        hidden = x @ p["w"]  # ORIGIN
        return jnp.mean(hidden**2)

    with passed("note", "bad-input", "input", STEPS):
        float(validate(STYLES[style](squares, batches()), batches(np.nan, (2, 1))[BAD_STEP]))


def test_an_overflow_in_the_models_output_at_inference():
    with passed("note", "overflow", "forward", STEPS):
        params = STYLES["jit"](squares, batches())
        weights = jnp.exp(1000 * batches()[0] @ params["w"])  # ORIGIN
        (weights / weights.sum(1, keepdims=True)).argmax(1)


def test_the_programs_own_assert_passes_through_with_a_finding():
    with pytest.raises(AssertionError), whynan.watch() as run:
        spread = jnp.sqrt(jnp.asarray(batches()) - 1)  # ORIGIN
        assert jnp.isfinite(spread).all()
    assert [(f.cause, f.location.source[-6:]) for f in run.findings] == [("out-of-domain", "ORIGIN")]


def test_gradients_that_accumulate_count_as_one_step():
    gradient = jax.jit(jax.grad(lambda w, x: jnp.linalg.norm(x @ w, axis=1).mean()))  # ORIGIN
    with blame("singular-gradient", "backward", 1):
        w = start()["w"]
        for group in batches(0.0).reshape(2, 3, 8, 4):
            w = w - 0.1 * sum(gradient(w, x) for x in group)


def test_an_update_in_numpy():
    gradient = jax.jit(jax.grad(lambda w, x: jnp.linalg.norm(x @ w, axis=1).mean()))  # ORIGIN
    with blame("singular-gradient", "backward", BAD_STEP):
        w = np.ones((4, 3))
        for x in batches(0.0):
            w -= 0.1 * np.asarray(gradient(w, x))


@pytest.mark.parametrize("bad_step", [0, BAD_STEP])
def test_an_iteration_with_no_gradient(bad_step):
    @jax.jit
    def move_centres(centres, x):
        members = jax.nn.one_hot(jnp.abs(x[:, :1] - centres).argmin(1), 2)
        return members.T @ x[:, 0] / members.sum(0)  # ORIGIN

    with blame("divide-by-zero", "forward", bad_step):
        centres = jnp.array([0.9, 1.1])
        for x in np.roll(batches(0.0, slice(None)), bad_step - BAD_STEP, axis=0):
            centres = move_centres(centres, x)


def test_a_result_with_no_steps_at_all():
    with passed("note", "empty-reduction", "forward", 0):
        x = jnp.asarray(batches())
        float(x[x > 9].mean() + 1)  # ORIGIN


def test_the_variance_of_one_value():
    def loss(p, x):
        return jnp.var(x[:1] @ p["w"], axis=0, ddof=1).sum()  # ORIGIN

    with blame("empty-reduction", "forward", 0):
        STYLES["jit"](loss, batches())


def test_a_fault_in_a_scan_names_the_iteration():
    def loss(p, x):
        return jax.lax.scan(lambda total, row: (total + jnp.sqrt(row @ p["w"]).sum(), None), 0.0, x)[0]  # ORIGIN

    with blame("singular-gradient", "backward", BAD_STEP) as found:
        STYLES["jit"](loss, batches(0.0, 5))
    assert "iteration 5 " in found[0].notes[0]


def test_epochs_of_batches_in_one_compiled_call_with_random_keys():
    @jax.jit
    def fit(w, key, data):
        def step(carry, x):
            w, key = carry
            key, noise = jax.random.split(key)
            shake = 0.01 * jax.random.normal(noise, w.shape)
            gradient = jax.grad(lambda w: jnp.sqrt(x @ (w + shake)).sum())(w)  # ORIGIN
            return (w - 1e-3 * gradient, key), None

        return jax.lax.scan(lambda carry, epoch: jax.lax.scan(step, carry, epoch), (w, key), data)[0][0]

    with blame("out-of-domain", "forward", STEPS + BAD_STEP):
        fit(jnp.ones(4), jax.random.key(0), np.stack([batches(), batches(-1.0)]))


def test_a_step_compiled_ahead_of_time_with_static_and_keyword_arguments():
    def step(w, rate, *, x):
        return w - rate * jax.grad(lambda w: jnp.log(x @ w).mean())(w)  # ORIGIN

    jitted = jax.jit(step, static_argnums=1, donate_argnums=0)
    with blame("log-of-zero", "forward", BAD_STEP):
        w, compiled = jnp.ones(4), jitted.lower(jnp.ones(4), 0.1, x=batches()[0]).compile()
        for x in batches(0.0):
            w = compiled(w, x=x)
    with blame("log-of-zero", "forward", BAD_STEP):
        w, buffer = jnp.ones(4), np.empty((8, 4))
        for buffer[:] in batches(0.0):
            w = jitted(w, 0.1, x=buffer)


def test_weights_in_a_closure_are_known_at_inference():
    with passed("note", "overflow", "forward", STEPS):
        params = STYLES["jit"](squares, batches())
        jax.jit(lambda x: jnp.sin(jnp.exp(1000 * x @ params["w"])))(batches()[0])  # ORIGIN


def test_a_loss_scaler_that_drops_every_update():
    def loss(p, x):
        hidden = x.astype(jnp.float16) @ p["w"].astype(jnp.float16)
        return jnp.sqrt(0 * hidden).astype(jnp.float32).mean()  # ORIGIN

    with blame("singular-gradient") as found:
        STYLES["jit"](loss, np.tile(batches(), (7, 1, 1)), optax.apply_if_finite(optax.sgd(0.1), 1000))
    assert "thrown away 25 steps" in found[0].notes[-1]


@pytest.mark.parametrize("seed", range(6))
def test_a_fault_that_hangs_on_the_rounding_of_fused_code_is_found(seed):
    def distance(w, a, b):
        u, v = a @ w, b @ w
        return jnp.sqrt((u * u).sum(-1) - 2 * (u * v).sum(-1) + (v * v).sum(-1)).mean()  # ORIGIN

    step = jax.jit(lambda w, a, b: w - 1e-6 * jax.grad(distance)(w, a, b))
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(7, 7)).astype(np.float32)
    with pytest.raises(whynan.NonFiniteError) as raised, whynan.watch():
        for number in range(300):
            a = rng.normal(size=(8, 7)).astype(np.float32)
            w = step(w, a, a + 0.02 * 0.97**number * rng.normal(size=a.shape).astype(np.float32))
    finding = raised.value.finding
    assert finding.cause in ("out-of-domain", "singular-gradient")
    assert finding.location.source.endswith("# ORIGIN")


def length_step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.linalg.norm(x @ w, axis=1).mean())(w)  # ORIGIN
    return w - 0.1 * gradient, loss


def exported(function, rows=8):
    shapes = jax.ShapeDtypeStruct((4, 3), np.float32), jax.ShapeDtypeStruct((rows, 4), np.float32)
    return jax.export.export(jax.jit(function))(*shapes)


@EAGER_AND_JIT
@pytest.mark.parametrize("rows", [8, *jax.export.symbolic_shape("rows")], ids=str)
def test_an_exported_step(rows, wrap):
    with blame("singular-gradient", "backward", BAD_STEP):
        w, call = start()["w"], wrap(exported(length_step, rows).call)
        for x in batches(0.0):
            w, _ = call(w, x)


def test_the_gradient_of_an_exported_loss():
    def loss(w, x):
        return jnp.log(x @ w).mean()  # ORIGIN

    with blame("log-of-zero", "forward", BAD_STEP):
        call = exported(loss).call
        STYLES["jit"](lambda p, x: call(p["w"], x), batches(0.0))


def test_a_step_that_was_exported_unwatched_is_stopped_at_its_call():
    w, call = start()["w"], exported(lambda w, x: length_step(w, 2 * x)).call
    with blame("unknown") as found:
        for x in batches(0.0):
            w, _ = call(w, x)  # ORIGIN
    assert found[0].step == BAD_STEP


def test_weights_that_are_a_python_number():
    slope, w = jax.jit(jax.grad(lambda w: jnp.sqrt(w))), 0.5  # ORIGIN
    with blame("out-of-domain"):
        for _ in range(STEPS):
            w = float(w - slope(w))
