"""What a watched TensorFlow program must not be able to notice."""

import contextlib
import gc
import signal
import threading
import weakref

import numpy as np
import pytest

import whynan
from support.tensorflow import assert_same_bits, batches

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

eager_and_compiled = pytest.mark.parametrize("compiled", [lambda step: step, tf.function], ids=["eager", "function"])


def new_model(**options):
    layers = keras.layers
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization(), layers.Dense(1)])
    model.compile("adam", "mse", **options)
    return model


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize("last", ["fit", "evaluate", "predict", "call"])
def test_a_model_is_freed_when_the_program_lets_it_go(last, run_eagerly):
    x, y = (array[0] for array in batches())
    with whynan.watch():
        model = new_model(run_eagerly=run_eagerly)
        model.fit(x, y, verbose=0)
        if last != "fit":
            model(x) if last == "call" else getattr(model, last)(*(x, y)[: 1 + (last == "evaluate")], verbose=0)
        parts = [model, model.optimizer, *model.layers, *model.weights, *(weight.value for weight in model.weights)]
        references = list(map(weakref.ref, parts))
        del model, parts
        keras.backend.clear_session()
        gc.collect()
        assert [reference() for reference in references if reference() is not None] == []


@eager_and_compiled
@pytest.mark.parametrize("value", [1.0, np.nan])
def test_gradients_with_no_update_do_not_hold_every_batch(compiled, value, monkeypatch):
    monkeypatch.setattr("whynan.frameworks.tensorflow.record.window._IDLE_ELEMENTS", 64)
    kernel, references = tf.Variable(tf.ones([4, 3])), []

    @compiled
    def gradient(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ kernel)
        return tape.gradient(loss, kernel)

    with whynan.watch():
        for index in range(120):
            x = tf.constant(np.full((8, 4), value if index == 3 else 1, np.float32))
            references.append(weakref.ref(x))
            gradient(x)
        assert sum(reference() is not None for reference in references) < 8


@eager_and_compiled
@pytest.mark.parametrize("value", [1.0, np.nan])
def test_an_evaluation_after_an_unused_gradient_does_not_hold_every_batch(compiled, value, monkeypatch):
    monkeypatch.setattr("whynan.frameworks.tensorflow.record.window._IDLE_ELEMENTS", 64)
    kernel, total, references = tf.Variable(1.0), tf.Variable(0.0, trainable=False), []
    evaluate = compiled(lambda x: total.assign_add(tf.reduce_max(x)))
    with whynan.watch():
        for factor in (1.0, value):
            with tf.GradientTape() as tape:
                loss = kernel * factor
            tape.gradient(loss, kernel)
        for _ in range(120):
            x = tf.constant(np.ones((8, 4), np.float32))
            references.append(weakref.ref(x))
            evaluate(x)
        assert sum(reference() is not None for reference in references) < 8


@eager_and_compiled
def test_an_accumulator_is_copied_once_however_many_batches_it_takes(compiled):
    from whynan.frameworks.tensorflow import adapter

    kernel, total = tf.Variable(tf.ones([4, 3])), tf.Variable(tf.zeros([4, 3]), trainable=False)

    @compiled
    def accumulate(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ kernel)
        total.assign_add(tape.gradient(loss, kernel))

    with whynan.watch():
        for x in batches(20)[0]:
            accumulate(x)
        assert len(adapter.active._recorder().window.writes) == 1


@eager_and_compiled
def test_storing_a_row_does_not_copy_the_buffer(compiled):
    from whynan.frameworks.tensorflow import adapter

    buffer = tf.Variable(tf.zeros([100, 4]), trainable=False)
    store = compiled(lambda index, row: buffer.scatter_nd_update([[index]], [row]).dtype.size)
    with whynan.watch():
        for index in range(5):
            store(tf.constant(index), tf.ones(4))
        assert adapter.active._recorder().window.writes == []
    assert buffer.numpy().sum() == 20


@eager_and_compiled
def test_a_diagnosis_runs_no_python_again_and_moves_no_random_state(compiled, capfd):
    def program():
        tf.random.set_seed(0)
        kernel, generator, calls = tf.Variable(tf.ones([4, 3])), tf.random.Generator.from_seed(0), []
        data = tf.data.Dataset.from_tensor_slices(features).shuffle(6, seed=0).map(lambda x: x / x[0, 0])

        @compiled
        def step(x):
            x = tf.numpy_function(lambda x: calls.append(1) or x, [x], tf.float32)
            tf.print("a step")
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(x @ kernel + tf.random.normal([3]) + generator.normal([3]))
            return tape.gradient(loss, kernel), tf.random.normal([2]), generator.normal([2])

        @tf.function
        def evaluation_loss():
            loss = 0.0
            for x in data:
                loss += tf.reduce_mean(x @ kernel)
            return loss

        results = [part for _ in range(2) for x in data for part in step(x)]
        evaluation_loss()
        with_nan = next(gradient for gradient in results if not np.isfinite(gradient).all())
        kernel.assign_sub(with_nan)
        return [*results, *data, len(calls), capfd.readouterr().err.count("a step\n")]

    features, _ = batches()
    features[2, 0, 0] = 0
    with whynan.watch("continue", max_failures=1) as run:
        watched = program()
    assert run.findings
    assert_same_bits(watched, program())


@pytest.mark.parametrize("on_nan", ["stop", "skip"])
def test_a_note_or_a_spike_reads_no_dataset_again(on_nan):
    def program():
        kernel, calls = tf.Variable(tf.ones([4, 3])), []

        def rows():
            calls.append("generator")
            yield from features

        data = tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec([8, 4]))
        data = data.map(
            lambda x: tf.ensure_shape(tf.py_function(lambda x: calls.append(1) or x, [x], "float32"), [8, 4])
        )

        @tf.function
        def total(data):
            calls.append("traced")
            result = 0.0
            for x in data:
                result += tf.reduce_mean(x @ kernel)
            return result

        @tf.function
        def step(factor):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(kernel) * tf.numpy_function(lambda x: calls.append(2) or x, [factor], "float32")
            kernel.assign_sub(1e-6 * tape.gradient(loss, kernel))

        for number in range(85):
            step(tf.constant(1e6 if number == 80 else 1.0 + number % 3 / 10))
        total(data)
        return calls

    features, _ = batches()
    features[2, 0, 0] = np.nan
    with whynan.watch(on_nan) as run:
        watched = program()
    assert ([finding.level for finding in run.findings], len(run.alerts)) == (["note"], 1)
    assert watched == program()


def test_a_trial_calls_no_gradient_that_the_program_registered(monkeypatch):
    from tensorflow.python.framework import ops

    kernel, calls = tf.Variable(tf.ones([4, 3])), []
    entry = ops._gradient_registry._registry["Softsign"]
    monkeypatch.setitem(entry, "type", lambda op, upstream: calls.append(1) or upstream)
    with whynan.watch() as run:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softsign(kernel)) + tf.reduce_sum(tf.math.log(tf.nn.softmax([0.0, 200.0])))
        kernel.assign_sub(0.01 * tape.gradient(loss, kernel))
    assert ([(finding.level, finding.cause) for finding in run.findings], calls) == ([("warning", "log-of-zero")], [1])


def test_an_exported_model_holds_nothing_of_whynan(tmp_path):
    x, y = (array[0] for array in batches())
    with whynan.watch():
        model = new_model()
        model.fit(x, y, verbose=0)
        model.export(str(tmp_path / "model"), verbose=False)
        model.save(tmp_path / "model.keras")
        loaded = tf.saved_model.load(str(tmp_path / "model"))
        served = loaded.serve(x)
    assert b"whynan/" not in (tmp_path / "model/saved_model.pb").read_bytes()
    np.testing.assert_allclose(served, keras.models.load_model(tmp_path / "model.keras")(x), atol=1e-6)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@eager_and_compiled
def test_an_exception_from_a_signal_handler_reaches_the_program(compiled):
    kernel, x = tf.Variable(tf.ones([4, 3])), tf.ones([8, 4])

    class TimeUp(Exception):
        pass

    def ring(number, frame):
        if "whynan" in frame.f_code.co_filename.split("/")[-5:-1] and not rung:
            rung.append(True)
            raise TimeUp

    @compiled
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ kernel)
        kernel.assign_sub(0.01 * tape.gradient(loss, kernel))

    with whynan.watch(), contextlib.ExitStack() as stack:
        step()
        stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, ring))
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        for _ in range(40):
            rung = []
            with pytest.raises(TimeUp):
                signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
                while not rung:
                    step()


def test_a_thread_that_has_ended_leaves_nothing_behind():
    references = []

    def work():
        x = tf.constant(np.ones(3))
        references.append(weakref.ref(x))
        with tf.GradientTape():
            tf.square(x)

    with whynan.watch():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        gc.collect()
        assert references[0]() is None
