"""A healthy run is left alone: the same bits, no finding, no extra compilation, and no waiting."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import whynan
from support.jax_training import STEPS, STYLES, batches, start, update


def squared_error(p, x):
    return jnp.mean((jnp.tanh(x @ p["w"] + p["b"]) - x[:, :3]) ** 2)


def levels_and_causes(run):
    return [(finding.level, finding.cause) for finding in run.findings]


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("style", STYLES)
def test_results_keep_their_bits_and_updates_are_counted(style):
    plain = STYLES[style](squared_error, batches())
    with whynan.watch() as run:
        watched = STYLES[style](squared_error, batches())
    assert bits(watched) == bits(plain)
    assert (run.findings, run.steps) == ([], 1 if style == "while" else STEPS)


@pytest.fixture
def compiles():
    events = []

    def listen(event, seconds, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def descend(p, x):
    return update(squared_error, optax.sgd(0.1), p, optax.sgd(0.1).init(p), x)[0]


def test_a_step_that_ran_before_the_block_is_watched_and_never_compiled_again(compiles):
    step = jax.jit(descend)
    params = step(step(start(), batches()[0]), batches()[0])
    assert compiles
    compiles.clear()
    with whynan.watch() as run:
        for x in batches():
            params = step(params, x)
    step(params, batches()[0])
    assert (run.steps, compiles) == (STEPS, [])


def test_donation_holds_and_nothing_more_is_compiled_or_traced(compiles):
    step = jax.jit(lambda state, x: (descend(state[0], x), jax.random.split(state[1])[0]), donate_argnums=0)
    state, data = (start(), jax.random.key(0)), list(jnp.asarray(batches()))
    compiles.clear()
    with whynan.watch() as run:
        state = step(state, data[0])
        with jax.no_tracing(True), jax.transfer_guard("disallow_explicit"):
            for x in data[1:]:
                old, state = state, step(state, x)
                assert old[0]["w"].is_deleted()
    assert (len(compiles), state[0]["w"].committed, run.steps) == (1, False, STEPS)


def test_the_call_returns_before_the_step_has_finished():
    @jax.jit
    def step(w, x):
        def loss(w):
            return jax.lax.fori_loop(0, 30, lambda _, h: jnp.tanh(h @ w), x).mean()

        return w - 0.1 * jax.grad(loss)(w)

    w = x = jnp.eye(256)
    with whynan.watch() as run:
        running = [not (w := step(w, x)).is_ready() for _ in range(4)]
    assert any(running[1:])
    assert run.steps == 4


def test_old_weights_are_let_go_although_the_program_keeps_a_nan_from_every_step():
    @jax.jit
    def step(w, x):
        recall = (x > 9).sum(0) / (x > 9).sum(0)
        return w - 0.1 * jax.grad(lambda w: jnp.mean((x @ w) ** 2))(w), recall

    w, kept, weights = jnp.ones(4), [], []
    with whynan.watch() as run:
        for x in [*batches()] * 5:
            w, recall = step(w, x)
            kept.append(recall * w[0])
            weights.append(weakref.ref(w))
        gc.collect()
        assert sum(weak() is not None for weak in weights) <= 12
    assert np.isnan(kept).all()
    assert run.findings == []


def test_log_probabilities_may_be_trained_at_minus_infinity():
    params = start() | {"b": jnp.array([0.0, -jnp.inf, 0.0])}
    with whynan.watch() as run:
        trained = STYLES["jit"](
            lambda p, x: -jax.nn.log_softmax(x @ p["w"] + p["b"])[:, 0].mean(), batches(), None, params
        )
    assert (run.findings, trained["b"][1]) == ([], -np.inf)


def test_a_history_that_starts_as_nan_and_an_overflowing_perplexity_are_no_symptoms():
    @jax.jit
    def step(w, history, number, x):
        loss, gradient = jax.value_and_grad(lambda w: 100 + jnp.mean((x @ w) ** 2))(w)
        return w - 0.01 * gradient, history.at[number].set(loss), jnp.exp(loss)

    w, history = jnp.ones(4), jnp.full(STEPS + 1, jnp.nan)
    with whynan.watch() as run:
        for number, x in enumerate(batches()):
            w, history, perplexity = step(w, history, number, x)
    assert (run.findings, run.steps, perplexity) == ([], STEPS, np.inf)


@pytest.mark.parametrize("style", ["jit", "split"])
def test_an_optimizer_that_drops_bad_gradients_is_left_to_it(style):
    def length(p, x):
        return jnp.linalg.norm(x @ p["w"], axis=1).mean()

    with whynan.watch() as run:
        STYLES[style](length, batches(0.0), optax.apply_if_finite(optax.sgd(0.1), 5))
    assert (levels_and_causes(run), run.steps) == ([("note", "singular-gradient")], STEPS - 1)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_metrics_of_absent_classes_and_missing_labels_get_only_a_note(wrap):
    @wrap
    def evaluate(p, x, labels, targets):
        logits = jnp.where(jnp.arange(3) < 2, x @ p["w"], -jnp.inf)
        classes = jax.nn.one_hot(labels, 3)
        recall = ((logits.argmax(1) == labels) @ classes) / classes.sum(0)
        class_loss = (logits[:, 0] @ classes) / classes.sum(0)
        errors = logits[:, 0] - targets
        return logits, recall, recall[2], class_loss, errors, jnp.nanmean(errors**2)

    with whynan.watch() as run:
        params = STYLES["jit"](squared_error, batches())
        results = evaluate(params, batches()[0], np.arange(8) % 2, np.r_[np.ones(7), np.nan])
    assert [bool(np.isfinite(result).all()) for result in results] == [False] * 5 + [True]
    assert [finding.level for finding in run.findings] == ["note"]


def test_prints_inside_a_step_happen_once_although_it_is_replayed(capsys):
    def noisy(p, x):
        jax.debug.print("in the step")
        return jnp.log(x @ p["w"]).mean()

    with whynan.watch("continue") as run:
        STYLES["jit"](noisy, batches(0.0))
    jax.effects_barrier()
    assert [finding.cause for finding in run.findings] == ["log-of-zero"]
    assert capsys.readouterr().out.count("in the step") == STEPS


def test_a_loss_scale_that_the_program_lowers_by_itself():
    def scaled(w, scale, x):
        return jnp.mean((x @ w).astype(jnp.float16) ** 2) * scale.astype(jnp.float16)

    gradient, w, scale = jax.jit(jax.value_and_grad(scaled)), jnp.ones(4), 2.0**16
    with whynan.watch() as run:
        for x in batches():
            _, g = gradient(w, jnp.float32(scale), x)
            w, scale = (w - 0.01 * g / scale, scale) if jnp.isfinite(g).all() else (w, scale / 16)
    assert (run.findings, scale < 2**16, w[0] < 1) == ([], True, True)


def test_r_squared_of_a_constant_target_beside_a_sound_loss():
    @jax.jit
    def evaluate(p, x, y):
        error = jnp.mean(((x @ p["w"]).sum(1) - y) ** 2)
        return error, 1 - error / y.var()

    with whynan.watch() as run:
        _, r_squared = evaluate(STYLES["jit"](squared_error, batches()), batches()[0], np.ones(8))
    assert (levels_and_causes(run), r_squared) == ([("note", "divide-by-zero")], -np.inf)


def masked_loss(p, x, y):
    return jnp.mean(jnp.where(jnp.isnan(y), 0, (x @ p["w"]).sum(1) - jnp.nan_to_num(y)) ** 2)


FIGURES = {
    "error_against_missing_labels": lambda p, x, y: jnp.abs((x @ p["w"]).sum(1) - y).mean(),
    "correlation_with_a_constant": lambda p, x, y: jnp.corrcoef((x @ p["w"]).sum(1), jnp.ones(8))[0, 1],
}


@pytest.mark.parametrize("figure", FIGURES.values(), ids=FIGURES)
def test_a_metric_beside_a_sound_loss(figure):
    evaluate = jax.jit(lambda *args: (masked_loss(*args), figure(*args)))
    with whynan.watch() as run:
        _, metric = evaluate(STYLES["jit"](squared_error, batches()), batches()[0], np.r_[np.ones(7), np.nan])
    assert np.isnan(metric)
    assert [finding.level for finding in run.findings] == ["note"]


def test_a_figure_of_the_weights_alone():
    with whynan.watch() as run:
        smallest = jax.jit(lambda p: jnp.log(jax.nn.relu(-p["w"]).min()))(STYLES["jit"](squared_error, batches()))
    assert (run.findings, smallest) == ([], -np.inf)


def test_jax_debug_nans_still_raises_for_a_donating_function():
    function = jax.jit(jnp.log, donate_argnums=0)
    with pytest.raises((FloatingPointError, RuntimeError)) as plain, jax.debug_nans(True):
        function(jnp.ones(2)), function(-jnp.ones(2))
    with whynan.watch("continue"), pytest.raises(plain.type), jax.debug_nans(True):
        function(jnp.ones(2)), function(-jnp.ones(2))
