"""Keras keeps its back end for the life of a process, so PyTorch and JAX each get one of their own."""

import importlib.util
import json
import sys

import pytest

from support.programs import execute, write_script

pytestmark = pytest.mark.slow

PROGRAM = '''
    import gc
    import json
    import sys
    import weakref
    import keras
    import numpy as np
    import whynan
    from whynan.keras import Callback

    x = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
    spoiled = x.copy()
    spoiled[26, 1] = np.nan

    def train(x, *layers, optimizer="adam", weights=None, **options):
        keras.utils.set_random_seed(0)
        stateful = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1)]
        model = keras.Sequential([keras.Input((4,)), *(layers or stateful), keras.layers.Dense(1)])
        model.compile(optimizer, "mse")
        if weights is not None:
            model.weights[0].assign(weights)
        loss = model.fit(x, x[:, :1], batch_size=8, shuffle=False, verbose=0, **options).history["loss"]
        return [loss, *(variable.numpy().tobytes() for variable in model.variables + model.optimizer.variables)]

    def stop(*args, **options):
        try:
            with whynan.watch():
                train(*args, **options)
        except whynan.NonFiniteError as error:
            return [error.finding.cause, error.finding.phase, error.finding.step]

    def scaler(**options):
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), **options)

    def build(*layers, optimizer="adam"):
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
        model.compile(optimizer, "mse")
        return model

    def outcome(program):
        """The causes, the updates made, and whether the block raised."""
        try:
            with whynan.watch() as run:
                program()
        except whynan.NonFiniteError:
            return [[finding.cause for finding in run.findings], run.steps, True]
        return [[finding.cause for finding in run.findings], run.steps, False]

    def fit(model, features, **options):
        model.fit(features, x[:, :1], batch_size=8, shuffle=False, verbose=0, **options)

    def predict_into_nanmean():
        print(np.nanmean(build().predict(spoiled, batch_size=8, verbose=0)), file=sys.stderr)

    def skip_nan_evaluations():
        model = build()
        for batch in spoiled.reshape(6, 8, 4):
            loss = model.test_on_batch(batch, x[:8, :1])
            model.reset_metrics()
            if np.isnan(loss):
                continue

    def kept_finite(model, **options):
        causes = outcome(lambda: fit(model, spoiled, **options))
        return [*causes, all(np.isfinite(weight.numpy()).all() for weight in model.trainable_weights)]

    def is_freed():
        with whynan.watch():
            model = build(keras.layers.BatchNormalization())
            fit(model, x)
            model.predict(x, verbose=0)
            references = [weakref.ref(model), weakref.ref(model.optimizer)]
            del model
            keras.backend.clear_session()
            gc.collect()
            return not any(reference() for reference in references)

    def resumes():
        stopped, sound, resumed = (build(keras.layers.BatchNormalization()) for _ in range(3))
        sound.set_weights(stopped.get_weights())
        try:
            with whynan.watch():
                fit(stopped, spoiled)
        except whynan.NonFiniteError as error:
            resumed.optimizer.build(resumed.trainable_variables)
            resumed.load_weights(error.finding.saved_state)
        sound.fit(x[:24], x[:24, :1], batch_size=8, shuffle=False, verbose=0)
        states = [[v.numpy().tobytes() for v in one.weights + one.optimizer.variables] for one in (sound, resumed)]
        return states[0] == states[1]

    with whynan.watch():
        watched = train(x)
    half = keras.layers.Dense(4, dtype="mixed_float16")
    flat = keras.layers.Lambda(lambda x: keras.ops.sqrt(x - x))
    print(json.dumps({
        "same bits": watched == train(x),
        "skip": train(spoiled, callbacks=[Callback("skip")]) == train(np.delete(x, np.s_[24:32], 0)),
        "data": stop(spoiled),
        "late data": stop(np.concatenate([x, x, x, spoiled])),
        "weights": stop(x, keras.layers.Dense(1), weights=np.full((4, 1), np.nan)),
        "epsilon": stop(x * [1, 0, 1, 1], keras.layers.Dense(2), optimizer=keras.optimizers.Adam(epsilon=0.0)),
        "settling scale": stop(x, half, optimizer=scaler(initial_scale=2.0**19)),
        "collapsing scale": stop(x, keras.layers.Dense(4), flat, optimizer=scaler(), epochs=5),
        "nanmean": outcome(predict_into_nanmean),
        "tested evaluation": outcome(skip_nan_evaluations),
        "ignored prediction": outcome(lambda: build().predict(spoiled, verbose=0)),
        "validation": outcome(lambda: fit(build(), x, epochs=2, validation_data=(spoiled, x[:, :1]))),
        "TerminateOnNaN": kept_finite(build(), callbacks=[keras.callbacks.TerminateOnNaN()]),
        "statistics under a scaler": kept_finite(build(keras.layers.BatchNormalization(), optimizer=scaler())),
        "loss under a scaler": kept_finite(build(optimizer=scaler())),
        "freed": is_freed(),
        "resumes": resumes(),
    }))
'''

EXPECTED = {
    "same bits": True,
    "skip": True,
    "data": ["bad-input", "input", 3],
    "late data": ["bad-input", "input", 21],
    "weights": ["bad-weights", "input", 0],
    "epsilon": ["optimizer-epsilon", "update", 0],
    "settling scale": None,
    "collapsing scale": ["singular-gradient", "backward", 0],
    "nanmean": [["bad-input"], 0, False],
    "tested evaluation": [["bad-input"], 0, False],
    "ignored prediction": [["bad-input"], 0, False],
    "validation": [["bad-input"], 12, False],
    "TerminateOnNaN": [["bad-input"], 3, True, True],
    "statistics under a scaler": [["bad-input"], 3, True, True],
    "loss under a scaler": [["bad-input"], 5, False, True],
    "freed": True,
    "resumes": True,
}


@pytest.fixture(scope="module", params=["torch", "jax"])
def results(request, tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("keras", request.param))):
        pytest.skip(f"needs Keras and {request.param}")
    folder = tmp_path_factory.mktemp("keras")
    outcome = execute([sys.executable, write_script(folder, PROGRAM)], folder, {"KERAS_BACKEND": request.param})
    assert outcome.status == 0, outcome.stderr
    # JAX's check is read a step late, so TerminateOnNaN may have printed its own line before.
    return json.loads(outcome.stdout.splitlines()[-1]) | {"back end": request.param}


@pytest.mark.parametrize(("check", "expected"), EXPECTED.items())
def test_keras_behaves_as_on_tensorflow(results, check, expected):
    if (check, results["back end"]) == ("skip", "jax"):
        pytest.skip("on JAX the dropout seeds move on past a skipped batch")
    assert results[check] == expected
