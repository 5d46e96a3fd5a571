import contextlib

import numpy as np
import pytest

import whynan
from support.tensorflow import assert_blames, assert_same_bits, batches, passed, stopped_by, verdict

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


@pytest.fixture(params=[True, False], ids=["resource", "reference"])
def resource(request):
    return request.param


@contextlib.contextmanager
def graph(resource=True):
    with tf.Graph().as_default(), v1.variable_scope("", use_resource=resource):
        v1.set_random_seed(0)
        yield


@pytest.fixture
def old_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def train(loss_of, features, resource=True, optimizer=None, state=None):
    """Returns the values of all variables, which are also put in `state` if the run is stopped."""
    with graph(resource):
        x = v1.placeholder(tf.float32, [None, 4])
        loss = loss_of(x, v1.get_variable("kernel", [4, 3]))
        step = (optimizer or v1.train.AdamOptimizer(0.1)).minimize(loss, v1.train.get_or_create_global_step())
        with v1.Session() as session:
            v1.global_variables_initializer().run()
            try:
                for batch in features:
                    step.run({x: batch})
            finally:
                values = session.run(v1.global_variables())
                if state is not None:
                    state += values
            return values


def cross_entropy(x, kernel):
    probabilities = tf.nn.softmax(x @ kernel)
    return -tf.reduce_sum(tf.one_hot([0] * 8, 3) * tf.math.log(probabilities))


def with_outlier():
    features, _ = batches()
    features[3] *= 1e4
    return features


def test_log_of_softmax_is_blamed_although_the_loss_is_not_fetched(resource):
    finding = stopped_by(lambda: train(cross_entropy, with_outlier(), resource))
    assert verdict(finding) == ("log-of-zero", "forward", 3)
    assert_blames(finding, "tf.math.log(probabilities)")


def test_a_stop_leaves_the_variables_as_they_were(resource):
    state = []
    stopped_by(lambda: train(cross_entropy, with_outlier(), resource, state=state))
    assert_same_bits(state, train(cross_entropy, with_outlier()[:3], resource))


def test_skip_is_as_if_the_batch_had_never_come(resource):
    with whynan.watch("skip") as run:
        skipped = train(cross_entropy, with_outlier(), resource)
    assert (run.steps, len(run.findings)) == (5, 1)
    assert_same_bits(skipped, train(cross_entropy, np.delete(with_outlier(), 3, axis=0), resource))


def test_continue_reports_one_origin_and_changes_nothing():
    with whynan.watch("continue") as run:
        values = train(cross_entropy, with_outlier())
    # Three updates, and the fetch of the spoiled variables.
    assert [(finding.cause, finding.count) for finding in run.findings] == [("log-of-zero", 4)]
    assert np.isnan(values[0]).any()


def test_a_healthy_run_with_dropout_keeps_its_bits_and_its_graph(resource):
    sizes = []

    def program():
        def loss_of(x, kernel):
            sizes.append(x.graph)
            return cross_entropy(tf.nn.dropout(x, 0.5), kernel)

        return train(loss_of, batches()[0], resource)

    with whynan.watch() as run:
        watched = program()
    assert (run.steps, run.findings) == (6, [])
    assert_same_bits(watched, program())
    assert sizes[0].as_graph_def() == sizes[1].as_graph_def()


def test_the_replay_uses_the_draw_of_the_real_run():
    def loss_of(x, kernel):
        rarely_zero = tf.cast(tf.random.uniform([], 0, 40, tf.int32), tf.float32)
        return tf.reduce_mean(x @ kernel) * tf.math.log(rarely_zero)

    finding = stopped_by(lambda: train(loss_of, batches(400)[0]))
    assert (finding.cause, finding.notes) == ("log-of-zero", [])


def test_a_gradient_in_an_old_style_loop_maps_to_its_forward_op(old_control_flow):
    def add_length(total, row):
        return total + tf.sqrt(tf.reduce_sum(row * row))

    features, _ = batches()
    features[2, 5] = 0
    finding = stopped_by(
        lambda: train(lambda x, kernel: tf.reduce_mean(tf.scan(add_length, x @ kernel, 0.0)), features)
    )
    assert verdict(finding) == ("singular-gradient", "backward", 2)
    assert_blames(finding, "tf.sqrt(tf.reduce_sum(row * row))")


def test_only_the_taken_branch_of_an_old_style_cond_is_replayed(old_control_flow):
    def loss_of(x, kernel):
        scores = x @ kernel
        return tf.reduce_mean(tf.cond(x[0, 0] < 99, lambda: scores, lambda: tf.sqrt(-tf.abs(scores))))

    features, _ = batches()
    features[4, 0, 0] = 100
    assert verdict(stopped_by(lambda: train(loss_of, features))) == ("out-of-domain", "forward", 4)


def test_a_check_that_raises_is_only_where_it_was_noticed():
    features, _ = batches()
    features[2, 1] = 0
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nan in summary"), whynan.watch() as run, graph():
        x = v1.data.make_one_shot_iterator(v1.data.Dataset.from_tensor_slices(features)).get_next()
        scores = (x / tf.norm(x, axis=1, keepdims=True)) @ v1.get_variable("kernel", [4, 3])
        fetches = [v1.train.AdamOptimizer().minimize(tf.reduce_mean(scores)), v1.summary.histogram("scores", scores)]
        with v1.train.MonitoredSession() as session:
            while True:
                session.run(fetches)
    assert verdict(run.findings[0]) == ("divide-by-zero", "forward", 2)
    assert "only where the value was noticed" in run.findings[0].notes[-1]


def test_an_accumulator_keeps_the_origin_of_its_nan():
    features, _ = batches()
    features[4, 2] = 0

    def program():
        with graph(), v1.Session() as session:
            x, kernel = v1.placeholder(tf.float32, [None, 4]), v1.get_variable("kernel", [4, 3])
            loss = tf.reduce_mean(tf.abs(x @ kernel) ** 0.5)
            total = tf.Variable(tf.zeros([4, 3]), trainable=False)
            add, apply = total.assign_add(tf.gradients(loss, kernel)[0]), kernel.assign_sub(0.01 * total)
            session.run(v1.global_variables_initializer())
            for batch in features:
                session.run(add, {x: batch})
            session.make_callable(apply)()

    finding = stopped_by(program)
    assert verdict(finding) == ("singular-gradient", "backward", 0)
    assert_blames(finding, "tf.abs(x @ kernel) ** 0.5")


@pytest.mark.parametrize(("fetch", "value", "cause"), [(0, 1.0, "empty-reduction"), (1, np.nan, "bad-input")])
def test_a_nan_metric_and_a_nan_prediction_are_notes(fetch, value, cause):
    def program():
        with graph(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 4])
            scores = x @ v1.get_variable("kernel", [4, 3])
            results = tf.reduce_mean(scores[scores > 99]), scores
            session.run(v1.global_variables_initializer())
            assert np.isnan(results[fetch].eval({x: np.full((2, 4), value)})).all()

    assert [outcome[:2] for outcome in passed(program)] == [("note", cause)]


def test_gradients_that_pass_through_python_keep_their_origin():
    features, _ = batches()
    features[3, 2] = 0

    def program():
        with graph(), v1.Session() as session:
            x, kernel = v1.placeholder(tf.float32, [None, 4]), v1.get_variable("kernel", [4, 3])
            (gradient,) = tf.gradients(tf.reduce_mean(tf.abs(x @ kernel) ** 0.5), kernel)
            change = v1.placeholder(tf.float32, [4, 3])
            apply = kernel.assign_sub(change)
            session.run(kernel.initializer)
            for batch in features:
                session.run(apply, {change: 0.01 * session.run(gradient, {x: batch})})

    assert verdict(stopped_by(program)) == ("singular-gradient", "backward", 3)


@pytest.mark.parametrize("datasets", [v1.data.Dataset, tf.data.Dataset], ids=["v1", "v2"])
@pytest.mark.parametrize("fed", [False, True])
def test_a_nan_in_the_batch_is_followed_into_a_map_unless_its_input_was_fed(datasets, fed):
    rows = batches()[0].reshape(-1, 4)
    rows[18] = 0

    def program():
        with graph():
            source, scale = v1.placeholder(tf.float32, [None, 4]) if fed else rows, tf.constant(2.0)

            def to_unit_length(row):
                return scale * row / tf.norm(row)

            pipeline = datasets.from_tensor_slices(source).map(tf.abs).shuffle(1).map(to_unit_length).batch(8)
            iterator = v1.data.make_initializable_iterator(pipeline)
            del pipeline
            loss = tf.reduce_mean(tf.square(iterator.get_next() @ v1.get_variable("kernel", [4, 3])))
            step = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
            with v1.Session() as session:
                session.run([v1.global_variables_initializer(), iterator.initializer], {source: rows} if fed else {})
                for _ in range(4):
                    session.run(step)

    finding = stopped_by(program)
    if fed:
        assert verdict(finding) == ("bad-input", "input", 2)
        assert finding.why.startswith("the batch of shape [8, 4]")
    else:
        assert verdict(finding) == ("divide-by-zero", "input", 2)
        assert_blames(finding, "scale * row / tf.norm(row)")


def test_a_model_that_is_read_in_groups_is_restored_too(monkeypatch):
    monkeypatch.setattr("whynan.frameworks.tensorflow.detect.sessions._GROUP_BYTES", 50)
    with whynan.watch("skip") as run:
        skipped = train(cross_entropy, with_outlier())
    assert (run.steps, len(run.findings)) == (5, 1)
    assert_same_bits(skipped, train(cross_entropy, np.delete(with_outlier(), 3, axis=0)))
