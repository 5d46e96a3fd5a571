import numpy as np
import pytest

import whynan


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_born_in_a_py_func_comes_with_the_range_of_its_inputs():
    import tensorflow as tf

    with pytest.raises(whynan.NonFiniteError) as caught, whynan.watch():
        weight = tf.Variable([1.0, 1.0])

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight * tf.numpy_function(np.log, [x], tf.float32))
            weight.assign_sub(0.1 * tape.gradient(loss, weight))

        step(tf.constant([-2.0, 3.0]))
    assert (caught.value.finding.cause, caught.value.finding.phase) == ("bad-input", "input")
    assert "Its inputs run from -2 to 3." in caught.value.finding.why
