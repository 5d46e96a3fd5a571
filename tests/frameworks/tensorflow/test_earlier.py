"""A `tf.function`'s variables are copied now and then, and their values before a failing step are computed again."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import whynan
from support.tensorflow import assert_same_bits, batches, stopped_by, verdict
from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.record import earlier
from whynan.runtime import journal

BAD_STEP = 9


@pytest.fixture(autouse=True)
def repeated(monkeypatch):
    """The calls that were made again. Only memory ends an interval here."""
    calls, call = [], compat.call_by_name
    monkeypatch.setattr(journal, "_SHARE", 1e-9)
    monkeypatch.setattr(compat, "call_by_name", lambda *args: calls.append(call(*args)))
    return calls


def build():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-2), "mse", jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    return model


def state_of(model):
    return [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]


def data(steps):
    features, targets = batches(BAD_STEP + 2)
    features[BAD_STEP, 0, 0] = np.nan
    return features[:steps], targets[:steps]


def train(model, steps, compiled=False, inside=lambda: None, between=lambda model, number: None):
    @tf.function(jit_compile=compiled)
    def step(x, y):
        inside()
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    for number, batch in enumerate(zip(*data(steps), strict=True)):
        between(model, number)
        step(*batch)


def assert_stop_leaves_the_last_sound_state(train, **options):
    plain, watched = build(), build()
    train(plain, BAD_STEP, **options)
    assert verdict(stopped_by(lambda: train(watched, None, **options))) == ("bad-input", "input", BAD_STEP)
    assert_same_bits(state_of(watched), state_of(plain))


def change_by_hand(model, number):
    if number in (4, 6):
        model.optimizer.learning_rate.assign(0.1 / number)
        model.weights[0].assign_sub(0.01 * model.weights[0])


def fit(model, steps):
    model.fit(tf.data.Dataset.from_tensor_slices(data(steps)), verbose=0, shuffle=False)


@pytest.mark.parametrize(
    ("program", "options"),
    [(train, {}), (train, {"compiled": True}), (train, {"between": change_by_hand}), (fit, {})],
    ids=["function", "xla", "eager writes between", "fit"],
)
def test_a_stop_leaves_the_last_sound_state(program, options, repeated):
    assert_stop_leaves_the_last_sound_state(program, **options)
    assert len(repeated) == BAD_STEP - 1  # the journal begins with the second step


def test_the_batches_take_no_more_room_than_the_state(repeated, monkeypatch):
    monkeypatch.setattr(journal, "_MIN_ROOM", 0)
    monkeypatch.setitem(globals(), "batches", lambda n, few=batches: [np.tile(part, (1, 10, 1)) for part in few(n)])
    assert_stop_leaves_the_last_sound_state(train)
    assert 0 < len(repeated) < 4


def test_a_step_with_an_effect_is_never_made_again(repeated):
    heard = []
    assert_stop_leaves_the_last_sound_state(train, inside=lambda: tf.py_function(lambda: heard.append(1), [], []))
    assert (len(heard), repeated) == (2 * BAD_STEP + 1, [])


def test_a_healthy_step_writes_its_variables_in_place(repeated):
    def note_address(model, _):
        addresses.append(compat.view(model.weights[0].value.read_value_no_copy()).ctypes.data)

    addresses = []
    with whynan.watch():
        train(build(), BAD_STEP, between=note_address)
    assert (len(set(addresses[1:])), repeated) == (1, [])


def test_a_step_that_tests_its_gradients_is_not_made_again_while_its_weights_move(repeated):
    model = build()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(1e-2)), "mse", jit_compile=False)
    with whynan.watch() as run:
        fit(model, BAD_STEP)
    assert (run.steps, repeated) == (BAD_STEP, [])


def test_an_eager_write_that_spoils_a_weight_after_such_steps_is_undone():
    def program():
        train(model, BAD_STEP)
        kept.append(state_of(model))
        with tf.GradientTape() as tape:
            loss = tf.sqrt(tf.reduce_sum(0 * model.weights[0]))
        model.weights[0].assign_sub(tape.gradient(loss, model.weights[0]))

    model, kept = build(), []
    assert stopped_by(program).cause == "singular-gradient"
    assert_same_bits(state_of(model), kept[-1])


def test_the_journal_goes_with_the_model():
    def calls():
        gc.collect()
        return sum(type(thing) is earlier._Call for thing in gc.get_objects())

    others = calls()
    with whynan.watch():
        train(model := build(), 4)
        assert calls() == others + 3
        del model
        gc.collect()
        assert calls() == others
