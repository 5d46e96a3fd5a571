"""A TensorFlow 1 convnet that learns well and then dies. Try `whynan run examples/tf1_convnet.py`.

On its own it ends with "ReluGrad input is not finite", pointing at the first ReLU. The fault is the hand-written
cross-entropy: once the model is sure enough, a wrong class gets probability 0, and 0 * log(0) is NaN.
"""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
tf.set_random_seed(0)
rng = np.random.default_rng(0)
glyphs = rng.random((10, 8, 8, 1)) > 0.5


def next_batch(size=32):
    classes = rng.integers(0, 10, size)
    return glyphs[classes] + rng.normal(0, 0.7, (size, 8, 8, 1)), np.eye(10)[classes]


@tf.custom_gradient
def relu(x):
    """Early releases of TensorFlow made this check in their own kernel."""

    def gradient(upstream):
        return tf.check_numerics(upstream, "ReluGrad input is not finite.") * tf.cast(x > 0, tf.float32)

    return tf.nn.relu(x), gradient


def weight(*shape):
    return tf.Variable(tf.truncated_normal(shape, stddev=0.1))


images = tf.placeholder(tf.float32, [None, 8, 8, 1], name="images")
labels = tf.placeholder(tf.float32, [None, 10], name="labels")

features = tf.nn.max_pool2d(relu(tf.nn.conv2d(images, weight(3, 3, 1, 16), 1, "SAME")), 2, 2, "SAME")
hidden = tf.nn.relu(tf.reshape(features, [-1, 256]) @ weight(256, 128))
logits = hidden @ weight(128, 10)
probabilities = tf.nn.softmax(logits)

cross_entropy = -tf.reduce_sum(labels * tf.log(probabilities))
train_step = tf.train.AdamOptimizer(0.01).minimize(cross_entropy)
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), tf.argmax(labels, 1)), tf.float32))

with tf.Session():
    tf.global_variables_initializer().run()
    for step in range(5000):
        feed = dict(zip((images, labels), next_batch(), strict=True))
        if step % 100 == 0:
            print(f"step {step}: accuracy {accuracy.eval(feed):.0%}")
        train_step.run(feed)
