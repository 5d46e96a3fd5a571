"""What a finding says around its line is measured, or it is left out."""

import pytest

from support.inprocess import watch_script

pytest.importorskip("tensorflow")

LABELS = """
    import tensorflow as tf
    weights, optimizer = tf.Variable(tf.ones((4, 3))), tf.keras.optimizers.SGD()

    @tf.function(jit_compile={compiled})
    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ weights))
        optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])
        return loss

    for labels in [0, 1], [2, 0], [1, {label}]:
        step(tf.ones((2, 4)), tf.constant(labels))
"""


@pytest.mark.parametrize("label", [3, -1])
def test_a_class_label_out_of_range(tmp_path, label):
    finding = watch_script(tmp_path, LABELS.format(compiled=True, label=label)).finding
    assert (finding.cause, finding.step) == ("out-of-domain", 2)
    assert finding.why == f"one label is {label}, and there are 3 classes, which count from 0."


def test_a_kernel_that_refuses_such_a_label_is_not_said_to_have_made_a_nan(tmp_path):
    watched = watch_script(tmp_path, LABELS.format(compiled=False, label=3))
    assert "Received a label value of 3" in str(watched.error)
    assert watched.findings == []


def test_weights_that_were_infinite_all_along_are_not_called_intact(tmp_path):
    code = """
        import tensorflow as tf
        raw, optimizer = tf.Variable([1.0, -float("inf")]), tf.keras.optimizers.SGD()
        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(1 / tf.nn.softplus(raw))
            optimizer.apply_gradients([(tape.gradient(loss, raw), raw)])
            return loss
        step()
    """
    finding = watch_script(tmp_path, code).finding
    assert finding.weights == "spoiled" and "were not all finite before this step" in finding.state
