"""A TensorFlow 1 classifier that dies in TensorBoard. Try `whynan run examples/tf1_summary_histogram.py`.

On its own it ends with "Nan in summary histogram" for a weight. The fault is one step earlier, in the
hand-written cross-entropy: a class gets probability 0, and 0 * log(0) is NaN.
"""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
tf.set_random_seed(0)
rng = np.random.default_rng(0)
centres = rng.normal(0, 3, (5, 20))


def layer(inputs, width, name):
    with tf.name_scope(name):
        weight = tf.Variable(tf.truncated_normal([inputs.shape[1], width], stddev=0.1), name="weight")
        tf.summary.histogram("weight", weight)
        return inputs @ weight


x = tf.placeholder(tf.float32, [None, 20], name="x")
y = tf.placeholder(tf.float32, [None, 5], name="y")
logits = layer(tf.nn.relu(layer(x, 32, "layer1")), 5, "layer2")
prediction = tf.nn.softmax(logits)

loss = tf.reduce_mean(-tf.reduce_sum(y * tf.log(prediction), axis=1))
train_step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
summaries = tf.summary.merge_all()

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(500):
        classes = rng.integers(0, 5, 64)
        feed = {x: centres[classes] + rng.normal(0, 3, (64, 20)), y: np.eye(5)[classes]}
        session.run(summaries)
        print(f"step {step}: loss {session.run([train_step, loss], feed)[1]:.4f}")
