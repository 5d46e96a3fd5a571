import numpy as np
import pytest

import whynan
from support.capsules import assert_holds
from support.tensorflow import assert_blames, assert_same_bits, batches, outcomes, passed, stopped_by, verdict

pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
Callback = pytest.importorskip("whynan.keras").Callback
pytestmark = pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="Keras is on another back end")


class Magnitude(keras.layers.Layer):
    def call(self, x):
        return keras.ops.log(keras.ops.abs(x))


def build(*layers, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def table(spoil=None, value=0.0):
    features, targets = batches()
    if spoil is not None:
        features[spoil, 2, 1] = value
    return features.reshape(-1, 4), targets.reshape(-1, 1)


def fit(model, x, y, **options):
    return model.fit(x, y, batch_size=8, shuffle=False, verbose=0, **options).history


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 4}], ids=str)
def test_fit_names_the_layer_and_the_line(options):
    finding = stopped_by(lambda: fit(build(Magnitude(name="magnitude"), **options), *table(spoil=5)))
    assert verdict(finding) == ("log-of-zero", "forward", 5)
    assert (finding.module, finding.framework) == ("net/magnitude", "keras")
    assert_blames(finding, "keras.ops.log(keras.ops.abs(x))")


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_nan_in_the_data_of_an_evaluation_is_a_note(method):
    x, y = table(spoil=1, value=np.nan)
    arguments = (x,) if method == "predict" else (x, y)
    assert passed(lambda: getattr(build(), method)(*arguments)) == [("note", "bad-input", "input", 0)]


def test_nan_in_the_data_stops_train_on_batch():
    assert stopped_by(lambda: build().train_on_batch(*table(spoil=1, value=np.nan))).cause == "bad-input"


def test_a_fault_in_a_recurrent_layers_loop():
    class Cell(keras.layers.Layer):
        state_size = 1

        def call(self, x, states):
            state = states[0] + 1 / x
            return state, [state]

    layers = keras.layers
    finding = stopped_by(lambda: fit(build(layers.Reshape((4, 1)), layers.RNN(Cell())), *table(spoil=2)))
    assert verdict(finding) == ("divide-by-zero", "forward", 2)


def test_skip_restores_statistics_seeds_metrics_and_the_optimizer():
    def train(x, y):
        model = build(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1))
        loss = fit(model, x, y)["loss"]
        return [*loss, *(variable.numpy() for variable in model.variables + model.optimizer.variables)]

    x, y = table(spoil=3, value=np.nan)
    with whynan.watch("skip"):
        skipped = train(x, y)
    assert_same_bits(skipped, train(np.delete(x, np.s_[24:32], 0), np.delete(y, np.s_[24:32], 0)))


def test_updates_that_the_loss_scaler_drops_are_no_symptom():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**19)
    with whynan.watch() as run:
        fit(build(keras.layers.Dense(4, dtype="mixed_float16"), optimizer=optimizer), *table())
    assert run.findings == []
    assert float(optimizer.dynamic_scale.numpy()) < 2.0**19


def test_a_weight_that_was_set_to_nan_is_blamed_where_it_was_set():
    def program():
        model = build()
        model.set_weights([np.full((4, 1), np.nan), np.zeros(1)])
        fit(model, *table())

    finding = stopped_by(program)
    assert finding.cause == "bad-weights"
    assert "set_weights" in finding.location.source
    assert "not all finite before this step" in finding.state


def test_the_callback_stops_a_model_that_has_trained_before_and_removes_its_hooks():
    model, callback, call = build(Magnitude()), Callback(), keras.Model.__call__
    fit(model, *table())
    with pytest.raises(whynan.NonFiniteError):
        fit(model, *table(spoil=2), callbacks=[callback])
    assert verdict(callback.findings[0]) == ("log-of-zero", "forward", 2)
    assert keras.Model.__call__ is call


def test_the_callback_notes_an_evaluation_without_raising_unless_the_table_exempts_it(tmp_path, monkeypatch):
    callback, call = Callback(), keras.Model.__call__
    build(Magnitude()).evaluate(*table(spoil=2), verbose=0, callbacks=[callback])
    assert [(finding.cause, finding.level) for finding in callback.findings] == [("log-of-zero", "note")]
    assert keras.Model.__call__ is call
    (tmp_path / "pyproject.toml").write_text('[tool.whynan]\nignore-causes = ["log-of-zero"]')
    monkeypatch.chdir(tmp_path)
    build(Magnitude()).evaluate(*table(spoil=2), verbose=0, callbacks=[callback])
    assert callback.findings == []


def test_the_callback_skips_and_watches_past_validation():
    callback, call = Callback("skip"), keras.Model.__call__
    history = fit(build(Magnitude()), *table(spoil=2), epochs=2, validation_split=0.25, callbacks=[callback])
    assert [finding.count for finding in callback.findings] == [2]
    assert np.isfinite(history["val_loss"]).all()
    assert keras.Model.__call__ is call


def test_a_loss_scaler_that_can_never_recover_is_reported():
    flat = keras.layers.Lambda(lambda x: keras.ops.sqrt(x - x))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    model = build(keras.layers.Dense(4), flat, optimizer=optimizer)
    assert passed(lambda: fit(model, *table(), epochs=2)) == [("note", "singular-gradient", "backward", 0)]
    assert verdict(stopped_by(lambda: fit(model, *table(), epochs=5))) == ("singular-gradient", "backward", 0)


def test_a_constraint_is_not_taken_for_the_optimizers_epsilon():
    class Simplex(keras.constraints.Constraint):
        def __call__(self, weights):
            kept = keras.ops.relu(weights - 5)
            return kept / keras.ops.sum(kept)

    finding = stopped_by(lambda: fit(build(keras.layers.Dense(2, kernel_constraint=Simplex())), *table()))
    assert verdict(finding) == ("divide-by-zero", "update", 0)


def test_a_capsule_holds_the_batch_and_the_weights(tmp_path):
    x, y = table(spoil=2)
    model = build(Magnitude())
    with pytest.raises(whynan.NonFiniteError), whynan.watch(capsule=tmp_path / "step"):
        fit(model, x, y)
    assert_holds(tmp_path / "step", "log-of-zero", x[16:24], model.get_weights()[0])


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_fit_traces_its_step_as_often_as_without_whynan(steps_per_execution):
    def train():
        shapes = []
        spy = keras.layers.Lambda(lambda x: shapes.append(x.shape.as_list()) or x, output_shape=(4,))
        model, (x, y) = build(spy, steps_per_execution=steps_per_execution), table()
        fit(model, x[:-3], y[:-3], epochs=2, validation_data=(x[:11], y[:11]))
        return shapes, model.get_weights()

    with whynan.watch() as run:
        shapes, weights = train()
    plain_shapes, plain_weights = train()
    assert (run.steps, shapes) == (12, plain_shapes)
    assert_same_bits(weights, plain_weights)


def test_predictions_that_go_into_nanmean_are_a_note():
    x, _ = table(spoil=[0, 5], value=np.nan)
    with whynan.watch() as run:
        mean = np.nanmean(build().predict(x[:43], batch_size=7, verbose=0))
    assert (np.isfinite(mean), outcomes(run)) == (True, [("note", "bad-input", "input", 0)])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_nan_in_validation_is_reported_once_and_fit_goes_on(run_eagerly):
    with whynan.watch() as run:
        fit(build(run_eagerly=run_eagerly), *table(), epochs=3, validation_data=table(spoil=1, value=np.nan))
    assert (run.steps, outcomes(run), run.findings[0].count) == (18, [("note", "bad-input", "input", 6)], 3)


def test_terminate_on_nan_comes_too_late_for_the_weights():
    model = build()
    finding = stopped_by(
        lambda: fit(model, *table(spoil=2, value=np.nan), callbacks=[keras.callbacks.TerminateOnNaN()])
    )
    assert verdict(finding) == ("bad-input", "input", 2)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_nan_loss_that_the_scaler_drops_is_reported_and_fit_goes_on():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    with whynan.watch() as run:
        fit(build(optimizer=optimizer), *table(spoil=2, value=np.nan))
    assert (run.steps, outcomes(run)) == (5, [("note", "bad-input", "input", 2)])


def test_a_loss_scaler_does_not_protect_the_batch_statistics():
    statistics = keras.layers.BatchNormalization()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    finding = stopped_by(lambda: fit(build(statistics, optimizer=optimizer), *table(spoil=2, value=np.nan)))
    assert (verdict(finding), "running statistics" in finding.title) == (("bad-input", "input", 2), True)
    assert np.isfinite(statistics.moving_mean.numpy()).all()


def test_gradient_accumulation_under_a_loss_scaler_is_no_symptom():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(gradient_accumulation_steps=70))
    with whynan.watch() as run:
        fit(build(optimizer=optimizer), *table(), epochs=12)
    assert run.findings == []


def test_a_stop_saves_what_a_run_can_resume_from(tmp_path):
    x, y = table(spoil=3, value=np.nan)
    with pytest.raises(whynan.NonFiniteError), whynan.watch(save_on_stop=tmp_path / "last.weights.h5"):
        fit(build(), x, y)
    sound, resumed = build(), build()
    fit(sound, x[:24], y[:24])
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(tmp_path / "last.weights.h5")
    assert_same_bits(*([v.numpy() for v in model.weights + model.optimizer.variables] for model in (resumed, sound)))


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_model_checkpoint_keeps_the_last_good_weights(run_eagerly, tmp_path):
    def spoil_after_two_steps(weights):
        return weights * keras.ops.sqrt(
            keras.ops.cast(1.5 - keras.ops.cast(optimizer.iterations, "float32"), "float32")
        )

    optimizer, path = keras.optimizers.SGD(), str(tmp_path / "last.weights.h5")
    model = build(optimizer=optimizer, run_eagerly=run_eagerly)
    kernel = model.layers[0].kernel
    kernel.constraint = spoil_after_two_steps
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=1)
    finding = stopped_by(lambda: fit(model, *table(), callbacks=[checkpoint]))
    kept = model.get_weights()
    model.load_weights(path)
    assert (finding.cause, finding.phase, "undone" in finding.state) == ("out-of-domain", "update", True)
    assert np.isfinite(kept[0]).all()
    assert_same_bits(model.get_weights(), kept)
