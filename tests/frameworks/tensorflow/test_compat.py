"""What whynan assumes about TensorFlow's private API. The hooks themselves are used by every other test here."""

import inspect

import pytest

import whynan

tf = pytest.importorskip("tensorflow")
compat = pytest.importorskip("whynan.frameworks.tensorflow.compat")

FIRST_PARAMETERS = {
    "SESSION_RUN": ["self", "handle", "target_list", "fetch_list", "feed_dict", "options", "run_metadata"],
    "SESSION_CALLABLE": ["self", "fetches", "feed_list", "accept_options"],
    "FUNCTION_CALL": ["self", "args"],
    "DATASET_MAP": ["self", "map_func"],
    "DATASET_MAP_V1": ["self", "map_func"],
    "CHECKPOINT_SAVE": ["self", "file_prefix"],
    "OP_CREATED": ["self", "op"],
    "GRAPH_GRADIENTS": ["ys", "xs"],
    "GRAPH_OP_GRADIENT": ["scope", "op"],
}


@pytest.mark.parametrize(("hook", "names"), FIRST_PARAMETERS.items())
def test_a_hooked_function_takes_what_the_hook_expects(hook, names):
    parameters = inspect.signature(getattr(*getattr(compat, hook))).parameters
    assert list(parameters)[: len(names)] == names


def test_a_tape_describes_an_op_as_the_hook_expects():
    parameters = list(inspect.signature(compat.tape_op_gradient).parameters)
    assert parameters[:5] == ["op_name", "attr_tuple", "num_inputs", "inputs", "outputs"]


def test_leaving_the_block_removes_every_hook():
    from tensorflow.python.eager import context

    targets = [*(getattr(compat, hook) for hook in FIRST_PARAMETERS), (tf.GradientTape, "gradient")]
    before = [getattr(*target) for target in targets]
    with whynan.watch():
        assert all(getattr(*target) is not original for target, original in zip(targets, before, strict=True))
    assert [getattr(*target) for target in targets] == before
    assert context.context().op_callbacks == []


def test_a_value_that_was_read_survives_an_update_in_place():
    variable = tf.Variable([1.0, 2.0])
    value = compat.run_op("ReadVariableOp", {"dtype": 1}, [compat.own_handle(variable)], 1)[0]
    variable.assign_add([1.0, 1.0])
    assert compat.view(value).tolist() == [1.0, 2.0]
