"""A run is stopped only where that saves something, in each of TensorFlow's styles."""

import contextlib

import numpy as np
import pytest

import whynan
from support.tensorflow import assert_blames, assert_same_bits, batches, outcomes, passed, stopped_by, verdict
from whynan.model.state import WeightState
from whynan.runtime import pipeline

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
v1 = tf.compat.v1

eager_and_compiled = pytest.mark.parametrize("compiled", [lambda step: step, tf.function], ids=["eager", "function"])


@pytest.fixture
def diagnoses(monkeypatch):
    """One entry for each diagnosis that is made."""
    made, examine = [], pipeline.examine
    monkeypatch.setattr(pipeline, "examine", lambda *args, **options: made.append(1) or examine(*args, **options))
    return made


@contextlib.contextmanager
def left_alone():
    with whynan.watch() as run:
        yield run
    assert run.findings == []


def with_gaps(*steps, count=6):
    features, _ = batches(count)
    features[list(steps), 5, 1] = np.nan
    return features


def new_kernel():
    return tf.Variable(np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3), name="kernel")


def loss_and_gradient(x, kernel):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(x @ kernel))
    return loss, tape.gradient(loss, kernel)


def guard_by_cond(x, kernel):
    _, gradient = loss_and_gradient(x, kernel)
    if tf.reduce_all(tf.math.is_finite(gradient)):
        kernel.assign_sub(0.01 * gradient)


def guard_by_where(x, kernel):
    _, gradient = loss_and_gradient(x, kernel)
    kernel.assign_sub(0.01 * tf.where(tf.math.is_finite(gradient), gradient, 0.0))


def guard_before_the_gradient(x, kernel):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(x @ kernel))
    if not np.isnan(loss):
        kernel.assign_sub(0.01 * tape.gradient(loss, kernel))


def guard_between_two_functions():
    compute, apply = tf.function(loss_and_gradient), tf.function(lambda kernel, by: kernel.assign_sub(0.01 * by))

    def step(x, kernel):
        loss, gradient = compute(x, kernel)
        if np.isfinite(loss):
            apply(kernel, gradient)

    return step


GUARDS = {
    "cond, eager": lambda: guard_by_cond,
    "cond": lambda: tf.function(guard_by_cond),
    "cond, XLA": lambda: tf.function(guard_by_cond, jit_compile=True),
    "where, eager": lambda: guard_by_where,
    "where": lambda: tf.function(guard_by_where),
    "before the gradient": lambda: guard_before_the_gradient,
    "between two functions": guard_between_two_functions,
}
with_every_guard = pytest.mark.parametrize("make_step", GUARDS.values(), ids=GUARDS)


@with_every_guard
def test_batches_that_the_program_drops_are_one_note(make_step):
    step, kernel = make_step(), new_kernel()
    with whynan.watch() as run:
        for x in with_gaps(0, 2, 3, 9, count=10):
            step(x, kernel)
    assert (run.steps, outcomes(run), run.findings[0].count) == (6, [("note", "bad-input", "input", 0)], 4)


@with_every_guard
def test_a_program_that_drops_too_many_steps_in_a_row_is_stopped(make_step):
    step, kernel = make_step(), new_kernel()
    with pytest.raises(whynan.NonFiniteError), whynan.watch(max_failures=3) as run:
        for x in with_gaps(*range(2, 8), count=8):
            step(x, kernel)
    assert outcomes(run) == [("error", "bad-input", "input", 2)]
    assert "thrown away 3 steps in a row" in " ".join(run.findings[0].notes)


@eager_and_compiled
def test_a_nan_loss_with_finite_gradients_lets_the_run_go_on(compiled):
    kernel, features = new_kernel(), batches()[0]
    features[2] = 0

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ kernel)[x[:, 0] != 0])
        kernel.assign_sub(0.01 * tape.gradient(loss, kernel))

    with whynan.watch() as run:
        list(map(step, features))
    assert (run.steps, outcomes(run)) == (6, [("warning", "empty-reduction", "forward", 2)])


def test_a_mask_of_the_batch_does_not_make_a_step_without_effect_a_dropped_one(diagnoses):
    kernel = new_kernel()

    @tf.function
    def step(x, rate):
        _, gradient = loss_and_gradient(tf.where(tf.math.is_nan(x), 0.0, x), kernel)
        kernel.assign_sub(rate * gradient)

    with left_alone() as run:
        for number, x in enumerate(with_gaps(1)):
            step(x, tf.constant(0.01 * number))
    assert (run.steps, diagnoses) == (6, [])


def test_a_session_whose_program_tests_the_loss_first():
    with whynan.watch() as run, tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        loss = tf.reduce_mean(tf.square(x @ v1.get_variable("kernel", [4, 3])))
        train = v1.train.AdamOptimizer().minimize(loss)
        session.run(v1.global_variables_initializer())
        for batch in with_gaps(1, 5):
            if not np.isnan(session.run(loss, {x: batch})):
                session.run(train, {x: batch})
    assert (run.steps, outcomes(run)) == (4, [("note", "bad-input", "input", 1)])


def test_a_session_whose_program_ignores_a_nan_in_evaluation():
    def program():
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 4])
            loss = tf.reduce_mean(tf.square(x @ v1.get_variable("kernel", [4, 3])))
            session.run(v1.global_variables_initializer())
            for batch in with_gaps(1):
                seen.append(session.run(loss, {x: batch}))

    seen = []
    assert (passed(program), len(seen)) == ([("note", "bad-input", "input", 0)], 6)


@eager_and_compiled
def test_a_line_search_that_backs_off(compiled, diagnoses):
    point = tf.Variable([3.0, 0.2])

    @compiled
    def evaluate():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(point - tf.math.log(point))
        return loss, tape.gradient(loss, point)

    with left_alone():
        for _ in range(4):
            start, (best, slope) = point.numpy(), evaluate()
            for length in 64.0 / 2 ** np.arange(12):
                point.assign(start - length * slope)
                if evaluate()[0] < best:
                    break
    assert diagnoses == []


@eager_and_compiled
def test_a_sampler_whose_trajectories_diverge(compiled, diagnoses):
    @compiled
    def slope(position):
        with tf.GradientTape() as tape:
            tape.watch(position)
            loss = tf.reduce_sum(position**4)
        return tape.gradient(loss, position)

    with left_alone():
        position = tf.constant([2.0, 3.0])
        for _ in range(40):
            position -= slope(position)
    assert (np.isnan(position).all(), diagnoses) == (True, [])


@eager_and_compiled
def test_a_nan_in_evaluation_is_one_note_whatever_it_is_called(compiled):
    kernel, seen = new_kernel(), []
    evaluate = compiled(lambda x: tf.reduce_sum(tf.reduce_mean(tf.square(x @ kernel))))
    with whynan.watch() as run:
        for x in batches(3)[0]:
            guard_by_cond(x, kernel)
            seen += [float(evaluate(batch)) for batch in with_gaps(1, 4)]
    assert (len(seen), outcomes(run), run.findings[0].count) == (18, [("note", "bad-input", "input", 1)], 6)
    assert "the loss" not in run.findings[0].title


def test_a_sum_that_does_not_depend_on_the_weights_is_no_result():
    with left_alone():
        guard_by_cond(batches()[0][0], new_kernel())
        assert np.isnan(tf.reduce_mean(with_gaps(0)))


@eager_and_compiled
def test_a_nan_that_reaches_only_the_optimizers_state(compiled):
    kernel, optimizer, features = new_kernel(), keras.optimizers.RMSprop(), batches()[0]
    features[3] *= 1e21

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(x @ kernel)
        optimizer.apply([tape.gradient(loss, kernel)], [kernel])

    finding = stopped_by(lambda: list(map(step, features)))
    assert verdict(finding) == ("overflow", "update", 3)
    assert "the optimizer's state" in finding.title
    assert all(np.isfinite(variable).all() for variable in optimizer.variables)


@eager_and_compiled
def test_a_moving_average_is_protected_and_a_sum_of_metrics_is_not(compiled):
    kernel, average, total = new_kernel(), tf.Variable(tf.zeros(3), False), tf.Variable(tf.zeros(3), False)

    @compiled
    def step(x, rate):
        guard_by_cond(x, kernel)
        total.assign_add(tf.reduce_mean(x @ kernel, axis=0))
        if rate:
            average.assign_sub(rate * (average - tf.reduce_mean(x @ kernel, axis=0)))

    assert passed(lambda: [step(x, 0) for x in with_gaps(2)]) == [("note", "bad-input", "input", 2)]
    finding = stopped_by(lambda: [step(x, 0.1) for x in with_gaps(2)])
    assert (finding.cause, "running statistics" in finding.title) == ("bad-input", True)
    assert np.isfinite(average).all()


def test_an_average_of_the_weights_in_a_session():
    def program():
        with tf.Graph().as_default(), v1.Session() as session:
            kernel, decay = v1.get_variable("kernel", [4, 3]), v1.placeholder(tf.float32, [])
            train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(kernel**2))
            average = v1.train.ExponentialMovingAverage(tf.sqrt(decay)).apply([kernel])
            session.run(v1.global_variables_initializer())
            for value in (0.5, 0.0, -0.5, -1.0):
                session.run(train)
                session.run(average, {decay: value})

    finding = stopped_by(program)
    assert (finding.cause, finding.step) == ("out-of-domain", 3)
    assert_blames(finding, "tf.sqrt(decay)")


@eager_and_compiled
def test_the_state_says_that_another_optimizer_has_stepped(compiled):
    first, second = new_kernel(), new_kernel()
    step = compiled(lambda x, kernel: kernel.assign_sub(0.01 * loss_and_gradient(x, kernel)[1]))

    def program():
        for sound, spoiled in zip(batches()[0], with_gaps(0), strict=True):
            step(sound, first)
            step(spoiled, second)

    finding = stopped_by(program)
    assert (finding.weights, finding.state.endswith("other weights, stands")) == (WeightState.RESTORED, True)
    assert_same_bits([second], [new_kernel()])
    assert (first.numpy() != second.numpy()).all()


def test_gradients_that_are_summed_over_several_tapes_keep_their_origin():
    kernel, features = new_kernel(), batches()[0]
    features[3, 2] = 0

    def program():
        for group in features.reshape(2, 3, 8, 4):
            total = 0
            for x in group:
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.abs(x @ kernel) ** 0.5)
                total += tape.gradient(loss, kernel)
            kernel.assign_sub(0.01 * total)

    assert verdict(stopped_by(program)) == ("singular-gradient", "backward", 1)


@with_every_guard
def test_an_ignored_block_may_drop_every_step(make_step):
    step, kernel = make_step(), new_kernel()
    with left_alone(), whynan.ignore():
        for x in with_gaps(*range(6)):
            step(x, kernel)


def test_an_update_that_is_checked_late_still_counts_as_ignored():
    kernel, optimizer = new_kernel(), keras.optimizers.Adam(epsilon=0.0)
    with left_alone():
        with whynan.ignore():
            optimizer.apply([loss_and_gradient(tf.zeros([8, 4]), kernel)[1]], [kernel])
        assert np.isnan(kernel).all()


@pytest.mark.parametrize("compute", [loss_and_gradient, tf.function(loss_and_gradient)], ids=["eager", "function"])
def test_a_program_that_raises_on_its_loss_has_its_death_explained(compute):
    kernel = new_kernel()
    with pytest.raises(ValueError, match="NaN"), whynan.watch() as run:
        for x in with_gaps(2):
            loss, gradient = compute(x, kernel)
            if np.isnan(loss):
                raise ValueError("the loss is NaN")
            kernel.assign_sub(0.01 * gradient)
    assert [verdict(finding) for finding in run.findings] == [("bad-input", "input", 2)]


def trial(features):
    kernel = new_kernel()
    for x in features:
        with tf.GradientTape() as tape:
            error = tf.reduce_mean(tf.square(x @ kernel))
        if tf.math.is_nan(error):
            break
        kernel.assign_sub(0.01 * tape.gradient(error, kernel))


def test_a_run_that_leaves_its_loop_gets_a_note():
    assert passed(lambda: trial(with_gaps(2))) == [("note", "bad-input", "input", 2)]


@pytest.mark.parametrize(
    ("error", "level"), [(RuntimeError("giving up"), "error"), (SystemExit(1), "error"), (OSError("full"), "note")]
)
def test_a_death_after_a_dropped_step_is_told_by_the_kind_of_error(error, level):
    with pytest.raises(type(error)), whynan.watch() as run:
        trial(with_gaps(2))
        raise error
    assert outcomes(run) == [(level, "bad-input", "input", 2)]


def test_an_assert_on_a_tensor_is_explained_and_raw_data_with_gaps_is_not():
    def check(x, limit):
        scores = tf.sqrt(x)
        assert limit, scores

    with pytest.raises(AssertionError), whynan.watch() as run:
        check(tf.constant([-1.0, 4.0]), 0)
    assert [(finding.level, finding.cause) for finding in run.findings] == [("error", "out-of-domain")]
    with pytest.raises(AssertionError), whynan.watch() as run:
        raw = tf.constant(with_gaps(0))
        assert raw.shape.rank == 1
    assert run.findings == []


def step_with_zero_epsilon(kernel, bias):
    """Its gradients are finite, and its update is not once a whole column of the batch is 0."""

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ kernel + bias))
        for weight, gradient in zip((kernel, bias), tape.gradient(loss, [kernel, bias]), strict=True):
            weight.assign_sub(0.01 * gradient / tf.abs(gradient))

    return step


def with_empty_column(step):
    features, _ = batches()
    features[step, :, 1] = 0
    return features


@eager_and_compiled
def test_a_checkpoint_that_follows_the_bad_step_keeps_the_last_good_one(compiled, tmp_path):
    kernel = new_kernel()
    step = compiled(step_with_zero_epsilon(kernel, tf.Variable(tf.ones(3))))

    def program():
        for x in with_empty_column(3):
            step(x)
            np.save(tmp_path / "last.npy", kernel.numpy())

    finding = stopped_by(program)
    assert (finding.phase, finding.step, finding.weights) == ("update", 3, WeightState.RESTORED)
    assert np.isfinite(kernel).all()
    assert_same_bits([np.load(tmp_path / "last.npy")], [kernel])


def test_an_eager_update_that_is_skipped_half_way_is_undone_in_full():
    def train(features):
        weights = new_kernel(), tf.Variable(tf.ones(3))
        list(map(step_with_zero_epsilon(*weights), features))
        return weights

    with whynan.watch("skip") as run:
        skipped = train(with_empty_column(3))
    assert (run.steps, len(run.findings)) == (5, 1)
    assert_same_bits(skipped, train(np.delete(batches()[0], 3, axis=0)))


@pytest.mark.parametrize("saver", ["keras", "checkpoint"])
def test_statistics_that_a_dropped_step_spoiled_are_not_saved(saver, tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    checkpoint, path = tf.train.Checkpoint(mean=model.layers[0].moving_mean.value), str(tmp_path / "last.weights.h5")
    save, load = (model.save_weights, model.load_weights) if saver == "keras" else (checkpoint.write, checkpoint.read)

    def program():
        for x in with_gaps(2):
            with tf.GradientTape():
                model(x, training=True)
            save(path)

    assert "running statistics" in stopped_by(program).title
    kept = model.layers[0].moving_mean.numpy()
    load(path)
    assert np.isfinite(kept).all()
    assert_same_bits([model.layers[0].moving_mean.numpy()], [kept])


def test_a_checkpoint_of_a_session_keeps_the_last_good_one(tmp_path):
    def program():
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 4])
            train = v1.train.AdamOptimizer().minimize(tf.reduce_mean(x @ v1.get_variable("kernel", [4, 3])))
            saver = v1.train.Saver()
            session.run(v1.global_variables_initializer())
            for batch in with_gaps(2):
                session.run(train, {x: batch})
                saver.save(session, str(tmp_path / "last"))

    assert stopped_by(program).step == 2
    assert np.isfinite(tf.train.load_variable(str(tmp_path / "last"), "kernel")).all()


def test_an_overflow_that_an_eager_loss_scaler_recovers_from_is_nothing():
    kernel, scale = new_kernel(), 2.0**19
    with left_alone() as run:
        for x in batches(8)[0]:
            with tf.GradientTape() as tape:
                scores = tf.cast(x, tf.float16) @ tf.cast(kernel, tf.float16)
                scaled = tf.reduce_mean(tf.square(tf.cast(scores, tf.float32))) * scale
            gradient = tape.gradient(scaled, kernel) / scale
            if np.isfinite(gradient).all():
                kernel.assign_sub(0.01 * gradient)
            else:
                scale /= 2
    assert 0 < run.steps < 8
