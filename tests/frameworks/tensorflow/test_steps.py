"""TensorFlow 2: the same step must give the same answer eagerly, as a function and under XLA."""

import functools
import gc
import weakref

import numpy as np
import pytest

import whynan
from support.capsules import assert_holds
from support.tensorflow import assert_blames, assert_same_bits, batches, outcomes, stopped_by, verdict
from whynan.model.errors import InputError

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

MODES = {"eager": lambda step: step, "function": tf.function, "xla": functools.partial(tf.function, jit_compile=True)}
in_every_mode = pytest.mark.parametrize("compiled", MODES.values(), ids=MODES)
without_xla = pytest.mark.parametrize("compiled", [MODES["eager"], tf.function], ids=["eager", "function"])


def train(loss_of, features, compiled=tf.function, optimizer=None):
    tf.random.set_seed(0)
    kernel = tf.Variable(np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3), name="kernel")
    optimizer = optimizer or keras.optimizers.Adam(0.01)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x, kernel)
        optimizer.apply_gradients([(tape.gradient(loss, kernel), kernel)])
        return loss

    for batch in features:
        step(tf.convert_to_tensor(batch))
    return [kernel.numpy(), *(variable.numpy() for variable in optimizer.variables)]


def with_empty_row(*steps):
    features, _ = batches()
    features[list(steps), 5] = 0
    return features


def mean_length(x, kernel):
    return tf.reduce_mean(tf.sqrt(tf.reduce_sum(tf.square(x @ kernel), axis=1)))


def log_energy(x, kernel):
    energy = tf.square(x @ kernel)
    return tf.reduce_mean(tf.math.log(energy))


@in_every_mode
def test_a_backward_fault_is_blamed_on_the_forward_expression(compiled):
    finding = stopped_by(lambda: train(mean_length, with_empty_row(3), compiled))
    assert verdict(finding) == ("singular-gradient", "backward", 3)
    assert_blames(finding, "tf.sqrt(tf.reduce_sum(tf.square(x @ kernel), axis=1))")


@in_every_mode
def test_a_healthy_run_keeps_its_bits(compiled):
    def loss_of(x, kernel):
        return mean_length(x if compiled is MODES["xla"] else x + tf.random.normal(x.shape), kernel)

    with whynan.watch() as run:
        watched = train(loss_of, batches()[0], compiled)
    assert (run.steps, run.findings) == (6, [])
    assert_same_bits(watched, train(loss_of, batches()[0], compiled))


@in_every_mode
@pytest.mark.parametrize("loss_of", [mean_length, log_energy], ids=["gradient", "loss"])
def test_skip_is_as_if_the_batches_had_never_come(compiled, loss_of):
    with whynan.watch("skip") as run:
        skipped = train(loss_of, with_empty_row(0, 3), compiled)
    assert (run.steps, [finding.count for finding in run.findings]) == (4, [2])
    assert_same_bits(skipped, train(loss_of, batches()[0][[1, 2, 4, 5]], compiled))


@without_xla
def test_continue_reports_one_origin(compiled):
    with whynan.watch("continue") as run:
        kernel = train(mean_length, with_empty_row(3), compiled)[0]
    assert [finding.cause for finding in run.findings] == ["singular-gradient"]
    assert np.isnan(kernel).any()


@without_xla
def test_an_epsilon_of_zero_is_found_after_the_last_step(compiled):
    features = batches(1)[0] * [1, 0, 1, 1]
    optimizer = keras.optimizers.Adam(epsilon=0.0)
    finding = stopped_by(lambda: train(mean_length, features.astype(np.float32), compiled, optimizer))
    assert verdict(finding) == ("optimizer-epsilon", "update", 0)


@without_xla
def test_a_policy_that_cannot_be_honoured_is_refused(compiled):
    with pytest.raises(InputError, match="rollback is not available for tensorflow"), whynan.watch("rollback"):
        train(mean_length, batches()[0], compiled)


@without_xla
def test_the_programs_own_check_keeps_its_error_and_gets_a_finding(compiled):
    def loss_of(x, kernel):
        return tf.reduce_mean(tf.debugging.check_numerics(tf.exp(x @ kernel) * 2, "rates"))

    features, _ = batches()
    features[2] *= 1e3
    with pytest.raises(tf.errors.InvalidArgumentError, match="rates") as caught, whynan.watch() as run:
        train(loss_of, features, compiled)
    assert "_whynan" not in str(caught.value)
    assert verdict(run.findings[0]) == ("overflow", "forward", 2)


def test_autograph_control_flow_is_unrolled():
    def loss_of(x, kernel):
        total = 0.0
        for row in tf.range(8):
            if row > 2:
                total += tf.reduce_sum(tf.abs(x[row : row + 1] @ kernel) ** 0.5)
        return total

    finding = stopped_by(lambda: train(loss_of, with_empty_row(1)))
    assert verdict(finding) == ("singular-gradient", "backward", 1)
    assert_blames(finding, "tf.abs(x[row : row + 1] @ kernel) ** 0.5")


def test_a_function_called_under_an_eager_tape():
    @tf.function
    def loss_of(x, kernel):
        energy = tf.square(x @ kernel)
        return tf.reduce_mean(tf.where(energy > 0, tf.math.log(energy), 0.0))

    finding = stopped_by(lambda: train(loss_of, with_empty_row(2), MODES["eager"]))
    assert verdict(finding) == ("masked-branch", "backward", 2)


@pytest.mark.parametrize("source", [tf.constant, tf.data.Dataset.from_tensor_slices], ids=["tensor", "dataset"])
def test_steps_inside_one_call_are_counted(source):
    kernel, optimizer = tf.Variable(tf.ones([4, 3])), keras.optimizers.SGD(0.001)

    @tf.function
    def epoch(features):
        for x in features:
            with tf.GradientTape() as tape:
                loss = log_energy(x, kernel)
            optimizer.apply_gradients([(tape.gradient(loss, kernel), kernel)])

    finding = stopped_by(lambda: [epoch(source(features)) for features in (batches()[0], with_empty_row(4))])
    assert verdict(finding) == ("log-of-zero", "forward", 10)


@pytest.mark.parametrize("source", [tf.constant, tf.data.Dataset.from_tensor_slices], ids=["tensor", "dataset"])
def test_a_loop_whose_loss_is_nan_while_its_weights_stay_finite(source):
    kernel = tf.Variable(tf.ones([4, 3]))

    @tf.function
    def epoch(data):
        total = rare = 0.0
        for x in data:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.boolean_mask(x @ kernel, x[:, 0] != 0))
            kernel.assign_sub(0.001 * tape.gradient(loss, kernel))
            total += loss
            rare += tf.reduce_mean(tf.boolean_mask(x, x > 50))
        return total / 6, rare

    features, _ = batches()
    with whynan.watch() as run:
        assert np.isnan(epoch(source(features))[1])
    assert run.findings == []
    features[4] = 0
    with whynan.watch() as run:
        epoch(source(features))
    (finding,) = run.findings
    if source is tf.constant:
        assert outcomes(run) == [("warning", "empty-reduction", "forward", 4)]
        assert_blames(finding, "tf.reduce_mean(tf.boolean_mask(x @ kernel, x[:, 0] != 0))")
    else:
        assert (finding.level, finding.cause) == ("warning", "unknown")
        assert "not read again while the run goes on" in finding.notes[0]


def test_batches_taken_inside_a_loop_give_a_coarse_finding_that_says_why():
    kernel = tf.Variable(tf.ones([4, 3]))

    @tf.function
    def epoch(iterator):
        for _ in tf.range(6):
            x = next(iterator)
            with tf.GradientTape() as tape:
                loss = log_energy(x, kernel)
            kernel.assign_sub(0.001 * tape.gradient(loss, kernel))

    finding = stopped_by(lambda: epoch(iter(tf.data.Dataset.from_tensor_slices(with_empty_row(4)))))
    assert finding.cause == "unknown"
    assert "`IteratorGetNext`" in finding.notes[0]
    assert_same_bits([kernel], [tf.ones([4, 3])])


def test_a_nan_in_the_batch_is_followed_into_the_map_that_made_it():
    def to_unit_length(row):
        return row / tf.norm(row)

    def program():
        rows = tf.data.Dataset.from_tensor_slices(with_empty_row(2).reshape(-1, 4))
        train(mean_length, rows.map(to_unit_length).batch(8))

    finding = stopped_by(program)
    assert verdict(finding) == ("divide-by-zero", "input", 2)
    assert_blames(finding, "row / tf.norm(row)")


def test_the_record_that_a_map_spoiled_is_found_by_the_maps_argument():
    def program():
        boxes = np.random.default_rng(0).uniform(1, 2, (40, 4)).astype("float32")
        boxes[29, 1] = 0
        train(mean_length, tf.data.Dataset.from_tensor_slices(boxes).map(lambda b: b / b[1]).shuffle(40).batch(8))

    assert [(record.index, record.source) for record in stopped_by(program).records] == [(29, "boxes")]


def test_a_function_traced_before_the_block_is_still_watched():
    kernel = tf.Variable(tf.ones([4, 3]))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = log_energy(x, kernel)
        kernel.assign_sub(0.001 * tape.gradient(loss, kernel))
        return loss

    step(batches()[0][0])
    finding = stopped_by(lambda: step(with_empty_row(0)[0]))
    assert finding.cause == "log-of-zero"
    assert "tf.math.log(energy)" in finding.location.source


def test_gradients_that_the_program_drops_are_a_note():
    kernel = tf.Variable(tf.ones([4, 3]))
    with whynan.watch() as run:
        for x in with_empty_row(1, 2):
            with tf.GradientTape() as tape:
                loss = mean_length(x, kernel)
            gradient = tape.gradient(loss, kernel)
            if np.isfinite(gradient).all():
                kernel.assign_sub(0.01 * gradient)
    assert (run.steps, outcomes(run)) == (4, [("note", "singular-gradient", "backward", 1)])


def test_a_saved_model_can_be_written_while_watched(tmp_path):
    with whynan.watch():
        module = tf.Module()
        module.kernel = tf.Variable([1.0, 2.0])
        tf.saved_model.save(module, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).kernel.numpy().tolist() == [1.0, 2.0]


def test_a_long_evaluation_does_not_hold_its_batches():
    with whynan.watch():
        first = tf.constant(np.ones(3))
        reference = weakref.ref(first)
        tf.square(first)
        del first
        for _ in range(4100):
            tf.square(tf.constant(1.0))
        gc.collect()
        assert reference() is None


def test_a_nan_in_the_batch_is_followed_to_the_preparation_before_training():
    def program():
        rows = tf.constant(with_empty_row(4))
        unit = rows / tf.norm(rows, axis=-1, keepdims=True)
        train(mean_length, unit.numpy())

    finding = stopped_by(program)
    assert (finding.cause, finding.phase) == ("divide-by-zero", "input")
    assert_blames(finding, "rows / tf.norm(rows, axis=-1, keepdims=True)")


def test_a_batch_that_the_program_skips_still_spoils_the_moving_average():
    def program():
        layers = keras.layers
        model, optimizer = keras.Sequential([layers.BatchNormalization(), layers.Dense(1)]), keras.optimizers.SGD()
        for x in with_empty_row(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(tf.math.log(tf.abs(x)), training=True))
            if tf.math.is_finite(loss):
                optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        model(batches()[0][0])

    assert verdict(stopped_by(program)) == ("log-of-zero", "forward", 2)


def test_an_expression_with_a_comparison_is_underlined_despite_autograph():
    def loss_of(x, kernel):
        return 2 * tf.reduce_mean((x @ kernel)[x[:, 0] == 0])

    with whynan.watch() as run:
        train(loss_of, batches(1)[0])
    assert_blames(run.findings[0], "tf.reduce_mean((x @ kernel)[x[:, 0] == 0])")


@without_xla
def test_a_capsule_holds_the_batch_and_the_weights(compiled, tmp_path):
    features = with_empty_row(3)
    before = train(mean_length, features[:3], compiled)[0]
    with pytest.raises(whynan.NonFiniteError), whynan.watch(capsule=tmp_path / "step"):
        train(mean_length, features, compiled)
    assert_holds(tmp_path / "step", "singular-gradient", features[3], before)


@pytest.mark.parametrize("compiled", [MODES["function"], MODES["xla"]], ids=["function", "xla"])
def test_an_epsilon_that_the_graph_optimizer_folds_away(compiled):
    def loss_of(x, kernel):
        p = tf.sigmoid(x @ kernel)
        return -tf.reduce_mean(tf.math.log(1 - p + 1e-8))

    features, _ = batches()
    features[2] *= 100
    assert np.isfinite(train(loss_of, features, MODES["eager"])[0]).all()
    finding = stopped_by(lambda: train(loss_of, features, compiled))
    assert verdict(finding) == ("log-of-zero", "forward", 2)
    assert_blames(finding, "tf.math.log(1 - p + 1e-8)")
    assert "1 + 1e-08 is exactly 1 in float32" in finding.notes[0]


@without_xla
def test_a_spike_names_its_sample_and_can_be_skipped(compiled):
    features, _ = batches(90)
    features[80, 3] *= 1e4
    with whynan.watch(on_spike="skip") as run:
        skipped = train(mean_length, features, compiled)
    assert [(alert.step, alert.samples, alert.skipped) for alert in run.alerts] == [(80, [3], True)]
    assert_same_bits(skipped, train(mean_length, np.delete(features, 80, axis=0), compiled))
