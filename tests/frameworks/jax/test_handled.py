"""A run is stopped only where that saves something. What the program throws away gets a note."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import whynan
from support.jax_training import BAD_STEP, STEPS, STYLES, batches, blame, passed, start
from whynan.model.state import WeightState

EAGER_AND_JIT = pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
WEIGHTS = np.full(4, 0.5, np.float32)


def squares(p, x):
    return jnp.mean((x @ p["w"] + p["b"]) ** 2)


def log_loss(w, x):
    return jnp.log(x @ w).mean()  # ORIGIN


def descend(w, x):
    loss, gradient = jax.value_and_grad(log_loss)(w, x)
    return w - 0.01 * gradient, loss


def left_alone(program, *causes):
    """Watch the program, which must run to its end with a note for each of `causes`."""
    with whynan.watch() as run:
        result = program()
    assert [(finding.level, finding.cause) for finding in run.findings] == [("note", cause) for cause in causes]
    return result


@pytest.mark.parametrize("style", ["jit", "donated", "eager", "split", "scan"])
def test_apply_if_finite_drops_a_bad_batch(style):
    optimizer, notes = optax.apply_if_finite(optax.sgd(0.1), 3), [] if style == "scan" else ["bad-input"]
    params = left_alone(lambda: STYLES[style](squares, batches(np.nan), optimizer), *notes)
    assert np.isfinite(params["w"]).all()


def test_apply_if_finite_that_gives_up_is_stopped():
    data = np.concatenate([batches()[:2], np.full((5, 8, 4), np.nan, np.float32)])
    with blame("bad-input", "input", 2, marked=False) as found:
        STYLES["jit"](squares, data, optax.apply_if_finite(optax.sgd(0.1), 2))
    assert found[0].weights is WeightState.RESTORED


@pytest.mark.parametrize("style", ["jit", "scan"])
@pytest.mark.parametrize(("steps", "expect"), [(10, functools.partial(passed, "note")), (40, blame)])
def test_a_guard_that_drops_every_step_is_stopped_after_max_failures(style, steps, expect):
    with expect("log-of-zero", "forward", 0):
        data = np.zeros((steps, 8, 4), np.float32)
        STYLES[style](lambda p, x: log_loss(p["w"], x), data, optax.apply_if_finite(optax.sgd(0.1), 1000))


def test_a_guard_that_drops_every_gradient_of_a_finite_loss_gets_a_finding():
    def loss(p, x):
        return jnp.sqrt(0 * x @ p["w"]).mean()  # ORIGIN

    with blame("singular-gradient") as found:
        STYLES["jit"](loss, np.tile(batches(), (7, 1, 1)), optax.apply_if_finite(optax.sgd(0.1), 1000))
    assert "thrown away 25 steps" in found[0].notes[-1]


def test_weights_that_stand_still_under_a_guard_while_gradients_accumulate():
    optimizer = optax.apply_if_finite(optax.MultiSteps(optax.sgd(0.1), 30), 5)
    with whynan.watch() as run:
        STYLES["jit"](squares, np.tile(batches(), (12, 1, 1)), optimizer)
    assert (run.findings, run.steps) == ([], 12 * STEPS)


GUARDS = {
    "where": lambda new, old, loss: jnp.where(jnp.isfinite(loss), new, old),
    "cond": lambda new, old, loss: jax.lax.cond(jnp.isnan(new).any(), lambda: old, lambda: new),
    "comparison": lambda new, old, loss: jnp.where(abs(loss) < 100, new, old),
}


@pytest.mark.parametrize("apart", [False, True], ids=["in the step", "after it"])
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_a_handwritten_guard(guard, apart):
    inner, keep = jax.jit(descend), jax.jit(guard)

    def guarded(w, x):
        new, loss = inner(w, x)
        return keep(new, w, loss), loss

    def train(
        w=WEIGHTS,
    ):
        step = guarded if apart else jax.jit(guarded)
        for x in batches(0.0):
            w, _ = step(w, x)
        return w

    is_like_a_sampler = guard is GUARDS["comparison"] and not apart  # which may reject any number of steps
    assert np.isfinite(left_alone(train, *([] if is_like_a_sampler else ["log-of-zero"]))).all()


@EAGER_AND_JIT
@pytest.mark.parametrize("steps", [STEPS, BAD_STEP + 1], ids=["in the middle", "last"])
def test_a_loop_that_tests_the_loss_and_keeps_the_old_weights(wrap, steps):
    def train(w=WEIGHTS):
        step = wrap(descend)
        for x in batches(0.0)[:steps]:
            new, loss = step(w, x)
            if math.isfinite(loss):
                w = new
        return w

    assert np.isfinite(left_alone(train, "log-of-zero")).all()


def test_a_loop_that_goes_back_to_a_checkpoint():
    def train():
        step, w = jax.jit(descend, donate_argnums=0), jnp.array(WEIGHTS)
        for x in batches(0.0):
            w, loss = step(w, x)
            if jnp.isinf(loss):
                w = jnp.array(WEIGHTS)
        return w

    assert np.isfinite(left_alone(train, "log-of-zero")).all()


@pytest.mark.parametrize("library", [math, jnp])
def test_a_test_that_only_logs_does_not_save_the_weights(library):
    step, w = jax.jit(descend), WEIGHTS
    with blame("log-of-zero", "forward", BAD_STEP):
        for x in batches(0.0):
            w, loss = step(w, x)
            if not library.isfinite(loss):
                print("oh")
    assert np.isfinite(w).all()


def test_a_loop_that_gives_up_and_is_left_with_the_weights_gets_its_finding():
    step, w = jax.jit(descend), jnp.array(WEIGHTS)
    with blame("log-of-zero", "forward", BAD_STEP):
        for x in batches(0.0):
            w, loss = step(w, x)
            if not math.isfinite(loss):
                break
    assert np.isfinite(w).all()


def test_a_sweep_that_abandons_its_last_trial():
    step = jax.jit(descend)

    def trial(data, w=WEIGHTS):
        for x in data:
            w, loss = step(w, x)
            if not math.isfinite(loss):
                return None
        return loss

    assert left_alone(lambda: [trial(batches()), trial(batches(0.0))], "log-of-zero")[1] is None


def test_an_evaluation_of_spoiled_weights_adds_no_finding():
    step, evaluate, w = jax.jit(descend), jax.jit(squares), WEIGHTS
    with blame("log-of-zero", "forward", BAD_STEP) as found:
        for x in batches(0.0):
            w, _ = step(w, x)
            float(evaluate({"w": w, "b": 0.0}, x))
    assert (len(found), np.isfinite(w).all()) == (1, True)


def test_weights_that_were_changed_after_the_step_are_not_called_intact():
    step, w = jax.jit(descend), WEIGHTS
    with blame("log-of-zero", "forward", BAD_STEP) as found:
        for x in batches(0.0):
            w = 0.99 * step(w, x)[0]
    assert (found[0].weights, np.isfinite(w).all()) == (WeightState.SPOILED, False)


def test_two_models_that_take_turns_with_one_step():
    step, models = jax.jit(descend), [jnp.array(WEIGHTS), jnp.array(WEIGHTS)]
    with blame("log-of-zero", "forward", 2 * BAD_STEP):
        for pair in zip(batches(0.0), batches(), strict=True):
            for number, x in enumerate(pair):
                models[number], _ = step(models[number], x)
    assert np.isfinite(models).all()


def barrier(w):
    return jnp.sum(5 * w - jnp.log(w))


def test_lbfgs_with_a_line_search():
    optimizer = optax.lbfgs()

    @jax.jit
    def search(w, state):
        value, gradient = optax.value_and_grad_from_state(barrier)(w, state=state)
        updates, state = optimizer.update(gradient, state, w, value=value, grad=gradient, value_fn=barrier)
        return optax.apply_updates(w, updates), state, value

    def fit(w=WEIGHTS):
        state = optimizer.init(w)
        for _ in range(8):
            w, state, _ = search(w, state)
        return w

    assert np.allclose(left_alone(fit), 0.2, atol=1e-3)


@EAGER_AND_JIT
def test_a_line_search_in_python(wrap):
    value, slope, tried = wrap(barrier), wrap(jax.grad(barrier)), []

    def fit(w=WEIGHTS):
        for _ in range(3):
            rate, gradient = 1.0, slope(w)
            while not value(w - rate * gradient) <= value(w):
                tried.append(float(w[0] - rate * gradient[0]))
                rate /= 2
            w = w - rate * gradient

    left_alone(fit)
    assert min(tried) < 0


def test_a_line_search_in_scipy():
    both, seen = jax.jit(jax.value_and_grad(barrier)), []

    def objective(w):
        seen.append(w.min())
        return [np.asarray(part, np.float64) for part in both(w)]

    with passed("note", "out-of-domain", marked=False):
        scipy.optimize.minimize(objective, np.full(4, 0.5), jac=True, method="TNC", options={"maxfun": 30})
    assert min(seen) < 0


def energy(q):
    return jnp.sum((q - 0.7) ** 2 + 0.1 * jnp.sqrt(q))


def leap(q, p):
    p = p - 0.2 * jax.grad(energy)(q)
    return q + 0.2 * p, p


def sample(trajectory):
    """Hamiltonian Monte Carlo. Returns whether each proposal was finite."""
    position, finite, rng = jnp.ones(2), [], np.random.default_rng(0)
    for _ in range(8):
        q, _ = trajectory(position, jnp.asarray(rng.normal(size=2), jnp.float32))
        if np.log(rng.uniform()) < energy(position) - energy(q):
            position = q
        finite.append(bool(jnp.isfinite(q).all()))
    return finite


def test_a_sampler_may_reject_a_compiled_trajectory():
    trajectory = jax.jit(lambda *start: jax.lax.scan(lambda c, _: (leap(*c), None), start, length=4)[0])
    assert not all(left_alone(lambda: sample(trajectory), "out-of-domain"))


def test_a_sampler_that_steps_on_from_a_nan_in_python_must_be_exempted():
    def trajectory(*state, step=jax.jit(leap)):  # noqa: B008
        for _ in range(5):
            state = step(*state)
        return state

    with blame("out-of-domain", marked=False):
        sample(trajectory)
    with whynan.watch() as run, whynan.ignore():
        assert not all(sample(trajectory))
    assert run.findings == []


predict = jax.jit(lambda p, x: x @ p["w"])  # ORIGIN


@pytest.mark.parametrize("library", [np, jnp])
def test_predictions_that_go_into_nanmean(library):
    def program():
        params = STYLES["jit"](squares, batches())
        rows = [predict(params, x) for x in np.tile(batches(np.nan), (5, 1, 1))]
        return library.nanmean(library.concatenate(rows))

    assert np.isfinite(left_alone(program, "bad-input"))


@EAGER_AND_JIT
def test_validation_that_skips_a_bad_batch(wrap):
    def program():
        params, validate, kept = STYLES["jit"](squares, batches()), wrap(squares), []
        for x in batches(np.nan)[: BAD_STEP + 1]:
            loss = validate(params, x)
            if not jnp.isnan(loss):
                kept.append(float(loss))
        return len(kept)

    assert left_alone(program, "bad-input") == BAD_STEP


def test_an_ignored_evaluation_gets_one_finding_and_the_run_goes_on():
    params, epochs = start(), 0
    with passed("note", "bad-input", "input", STEPS) as found:
        for epochs in range(1, 4):  # noqa: B007
            params = STYLES["jit"](squares, batches(), None, params)
            predict(params, batches(np.nan)[BAD_STEP])
    assert (epochs, [(finding.action, finding.count) for finding in found]) == (3, [("continue", 3)])


def test_a_loss_that_is_infinite_while_its_gradient_is_not_lets_the_run_go_on():
    def loss(p, x):
        return squares(p, x) - jnp.log(x).mean()  # ORIGIN

    with passed("warning", "log-of-zero", "forward", BAD_STEP):
        params = STYLES["jit"](loss, batches(0.0))
    assert np.array_equal(params["w"], STYLES["jit"](loss, batches(0.0))["w"])


@pytest.mark.parametrize(
    "guard", [lambda inner: inner, lambda inner: optax.apply_if_finite(inner, 9)], ids=["plain", "guarded"]
)
def test_an_overflow_in_the_optimizers_state(guard):
    with blame("overflow", "update", BAD_STEP, marked=False) as found:
        STYLES["jit"](lambda p, x: (x @ p["w"]).mean(), batches(1e25), guard(optax.adam(0.1)))
    assert "the optimizer's state" in found[0].title
    assert found[0].weights is WeightState.RESTORED


def test_a_nan_in_an_average_of_the_weights():
    @jax.jit
    def averaging(w, average, count, x):
        w, _ = descend(w, x)
        return w, average + (w - average) / count  # ORIGIN

    w, average = jnp.array(WEIGHTS), jnp.zeros(4)
    with blame("divide-by-zero", "update", 0) as found:
        for count, x in enumerate(batches()):
            w, average = averaging(w, average, count, x)
    assert "an average of the weights" in found[0].title


def test_a_guard_that_forgets_the_running_statistics():
    @jax.jit
    def normalizing(w, mean, x):
        def loss_fn(w):
            hidden = x * w  # ORIGIN
            return jnp.mean(hidden**2), 0.9 * mean + 0.1 * hidden.mean(0)

        (loss, new_mean), gradient = jax.value_and_grad(loss_fn, has_aux=True)(w)
        return jnp.where(jnp.isfinite(loss), w - 0.1 * gradient, w), new_mean, loss

    w, mean = WEIGHTS, jnp.zeros(4)
    with blame("bad-input", "input", BAD_STEP):
        for x in batches(np.nan):
            w, mean, _ = normalizing(w, mean, x)
    assert np.isfinite(mean).all()


@pytest.mark.parametrize("style", ["jit", "donated", "eager"])
def test_an_ignored_block_covers_its_last_step_and_no_other(style):
    def train(data):
        return STYLES[style](lambda p, x: log_loss(p["w"], x), data)

    ruinous = batches(0.0)[: BAD_STEP + 1]
    with whynan.watch() as run:
        with whynan.ignore():
            train(batches(0.0)), train(ruinous)
        train(batches())
    assert run.findings == []
    with blame("log-of-zero"):
        kept = train(ruinous)
        with whynan.ignore():
            train(batches())
    assert np.isfinite(kept["w"]).all()


def test_an_ignored_line_covers_its_last_step_and_no_other():
    def train(data):
        return STYLES["jit"](lambda p, x: log_loss(p["w"], x), data)

    ruinous = batches(0.0)[: BAD_STEP + 1]
    with whynan.watch() as run:
        train(ruinous)  # whynan: ignore
        train(batches())
    assert run.findings == []
    with passed("note", "log-of-zero"):
        train(ruinous)
        train(batches())  # whynan: ignore


def test_a_nan_that_is_set_up_after_a_gradient_is_no_part_of_it():
    def program():
        for _ in range(3):
            jax.grad(barrier)(WEIGHTS)
            gaps = jnp.asarray(np.array([1, np.nan], np.float32)) * 2
            jax.jit(jax.grad(lambda x: jnp.where(jnp.arange(2) < 1, x, 0).sum()))(gaps)

    left_alone(program)


def test_a_callback_is_not_called_again_in_a_run_that_goes_on():
    calls = []

    @jax.jit
    def guarded(w, x):
        jax.debug.callback(lambda: calls.append("debug"))
        new, loss = descend(w, jax.pure_callback(lambda x: calls.append("pure") or x, x, x))
        return jnp.where(jnp.isfinite(loss), 0.99 * w + 0.01 * new, w), loss

    data = np.random.default_rng(0).uniform(0.5, 1.5, (120, 8, 4)).astype(np.float32)
    data[3], data[100] = 0, 1e30
    w = WEIGHTS
    with whynan.watch() as run:
        for x in data:
            w, _ = jax.block_until_ready(guarded(w, x))
        jax.effects_barrier()
        assert (calls.count("pure"), calls.count("debug")) == (120, 120)
    assert ([finding.level for finding in run.findings], len(run.alerts)) == (["note"], 1)


def test_a_callback_is_called_again_for_a_step_that_stops_the_run():
    step, w = jax.jit(lambda w, x: descend(w, jax.pure_callback(np.abs, x, x))), WEIGHTS
    with blame("log-of-zero", "forward", BAD_STEP):
        for x in batches(0.0):
            w, _ = step(w, x)


def test_the_name_of_an_argument_changes_nothing():
    named, unnamed = jax.jit(lambda params, x: x @ params), jax.jit(lambda a, x: x @ a)
    for function in (named, unnamed):
        left_alone(lambda function=function: function(WEIGHTS, batches(np.nan)[BAD_STEP]))


def test_a_callback_in_the_test_of_a_loop_is_not_called_again_in_a_run_that_goes_on():
    calls = []

    def goes_on(count):
        return jax.pure_callback(lambda count: calls.append(1) or count, count, count) < 2

    @jax.jit
    def guarded(w, x):
        new, loss = descend(w, x * jax.lax.while_loop(goes_on, lambda count: count + 1, jnp.int32(0)))
        return jnp.where(jnp.isfinite(loss), new, w), loss

    w = WEIGHTS
    with whynan.watch() as run:
        for x in batches(0.0):
            w, _ = jax.block_until_ready(guarded(w, x))
        assert len(calls) == 3 * STEPS
    assert [finding.level for finding in run.findings] == ["note"]
