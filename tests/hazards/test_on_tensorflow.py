import pytest

from support.checking import check_script, marked

pytest.importorskip("tensorflow")

PROGRAM = """
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
features = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.1), keras.layers.Dense(3)])
optimizer = keras.optimizers.SGD()

def loss_of(_, logits):
    return -tf.reduce_mean({loss})  # HERE

def step(x):
    with tf.GradientTape() as tape:
        loss = loss_of(None, model(x, training=True))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

{loop}
"""
FIT = "model.compile(optimizer, loss_of, steps_per_execution={}); model.fit(features, features, 8, verbose=0)"
LOOPS = {
    "eager": "for x in np.split(features, 12): step(tf.constant(x))",
    "function": "step = tf.function(step)\nfor x in np.split(features, 12): step(x)",
    "fit": FIT.format(1),
    "fit in fours": FIT.format(4),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_log_of_a_softmax_is_foreseen_and_its_cure_is_silent(tmp_path, loop):
    report = check_script(tmp_path, PROGRAM.format(loss="tf.math.log(tf.nn.softmax(logits))", loop=loop))
    assert marked(report) == [("log-of-zero", True)] and report.hazards[0].fixes[0].verified
    report = check_script(tmp_path, PROGRAM.format(loss="tf.nn.log_softmax(logits)", loop=loop))
    assert report.hazards == [] and report.coverage.steps


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_blank_record_is_named(tmp_path, loop):
    code = PROGRAM.format(
        loss="tf.reduce_sum((logits - model.layers[-1].bias) ** 2, 1) ** 0.5", loop=f"features[90] = 0\n{loop}"
    )
    report = check_script(tmp_path, code.replace("8, verbose", "8, shuffle=False, verbose"))
    assert marked(report) == [("singular-gradient", True)] and report.hazards[0].records[0].index == 90


SESSION = """
import numpy as np, tensorflow.compat.v1 as tf
rng = np.random.default_rng(0)
with tf.Graph().as_default(), tf.Session() as session:
    x, rate = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32)
    table = tf.Variable(np.full((4, 1), -0.1, "float32"))
    chance = tf.sigmoid(x @ table)
    loss = -tf.reduce_mean(tf.log({argument}))  # HERE
    by_optimizer = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    by_hand = table.assign_sub(rate * tf.transpose(x) @ chance).op
    session.run(tf.global_variables_initializer())
    for step in range(5):
        feed = {{x: rng.random((8, 4)), rate: 0.01}}
        {run}
"""
RUNS = {
    "optimizer": "session.run(by_optimizer, feed)",
    "update by hand": "session.run([by_hand, loss], feed)",
    "loss in a run of its own": "session.run(by_hand, feed), session.run(loss, feed)",
    "no update": "session.run(loss, feed)",
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_a_sigmoid_that_starts_on_the_safe_side_is_taken_to_the_other(tmp_path, run):
    report = check_script(tmp_path, SESSION.format(argument="1 - chance", run=run))
    assert marked(report) == [("log-of-zero", True)] and "raised by" in report.hazards[0].witness.change


@pytest.mark.parametrize(
    ("argument", "causes"),
    [("1 - chance + 1e-8", ["log-of-zero"]), ("chance + 1e-40", ["log-of-zero"]), ("chance + 1e-8", [])],
    ids=["folded", "flushed", "kept"],
)
def test_an_epsilon_counts_only_if_the_back_end_keeps_it(tmp_path, argument, causes):
    report = check_script(tmp_path, SESSION.format(argument=argument, run=RUNS["optimizer"]))
    assert [hazard.cause for hazard in report.hazards] == causes and report.coverage.steps == 2
