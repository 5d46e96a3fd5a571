"""What whynan assumes of JAX's private API."""

import contextlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from whynan.frameworks.jax import compat
from whynan.runtime.adapter import Adapter


def tap(adapter, calls, before_donation=lambda *_: None):
    listener = SimpleNamespace(before_donation=before_donation, before_read=lambda _: None)
    listener.on_call = lambda *call: calls.append(call[:3])
    compat.tap(adapter, listener)


@pytest.fixture
def heard():
    adapter, calls = Adapter(), []
    tap(adapter, calls)
    yield calls
    adapter.remove()


def test_first_and_later_runs_are_reported_with_flat_arguments(heard):
    function = jax.jit(lambda pair, mode, *, key: ({"sum": pair[0] + pair[1]}, key), static_argnums=1)
    one, two, key = jnp.ones(2), np.full(2, 2.0), jax.random.key(0)
    heard.clear()
    for _ in range(3):
        result = function((one, two), "static", key=key)
        program, inputs, outputs = heard.pop()
        assert [id(value) for value in inputs] == [id(one), id(two), id(key)]
        assert outputs[0] is result[0]["sum"] and outputs[1] is result[1]
        assert list(compat.argument_names(program)) == ["pair[0]", "pair[1]", "key"]
        assert (compat.defined_in(program), heard) == (__file__, [])


@pytest.mark.parametrize("ahead", [False, True], ids=["jit", "compiled"])
def test_every_donation_is_announced_while_its_arrays_exist_and_can_be_run_again(ahead):
    function, adapter, announced, runs = jax.jit(lambda y, x: x + y, donate_argnums=1), Adapter(), [], []

    def before_donation(_, run, inputs, donated):
        announced.append((list(donated), inputs[1].is_deleted()))
        runs.append(run)
        return {}

    tap(adapter, [], before_donation)
    arrays = [jnp.ones(2) for _ in range(3)]
    function = function.lower(1.0, arrays[0]).compile() if ahead else function
    for array in arrays:
        function(1.0, array)
    again = runs[0](2.0, np.ones(2, np.float32))
    adapter.remove()
    assert announced == [([False, True], False)] * 3
    assert all(array.is_deleted() for array in arrays)
    assert again[0].tolist() == [3, 3]


def test_no_tracing_forbids_only_real_tracing():
    function, adapter, one, two = jax.jit(lambda x: x + 1), Adapter(), jnp.ones(1), jnp.ones(2)
    function(one)
    tap(adapter, [])
    with jax.no_tracing(True), contextlib.ExitStack() as stack:
        stack.callback(adapter.remove)
        assert function(one) is not None
        with pytest.raises(RuntimeError, match="re-tracing"):
            function(two)


def test_arrays_and_keys_are_copied_on_their_device():
    array, key = jnp.arange(3.0), jax.random.key(7)
    copies = compat.copy_on_device([array, key])
    array.delete(), key.delete()
    assert (copies[0].tolist(), copies[1] == jax.random.key(7)) == ([0, 1, 2], True)


def test_a_scans_constants_and_carry_are_counted():
    def function(scale, rows):
        return jax.lax.scan(lambda carry, row: ((carry[0] + row * scale, carry[1] * row), row + 1), (0.0, 1.0), rows)

    assert compat.scan_counts(jax.make_jaxpr(function)(2.0, jnp.ones(3)).eqns[-1].params) == (1, 2)


def test_jax_debug_nans_still_works_and_does_not_unhook_us(heard):
    function, one = jax.jit(jnp.log), jnp.ones(())
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        function(one), function(one), function(-one)
    function(one)
    heard.clear()
    function(one)
    assert len(heard) == 1


@pytest.mark.parametrize("array", [lambda: jnp.zeros(2), lambda: jnp.asarray(0.0)], ids=["strong", "weak"])
def test_an_arrays_contents_can_be_replaced(array):
    array = array()
    weak = array.weak_type
    assert not np.asarray(array).any()
    compat.replace_contents(array, np.ones(array.shape))
    assert (np.asarray(array).all(), (array + 1).min(), array.weak_type) == (True, 2, weak)


def test_a_backward_equation_has_its_forward_line_and_a_transposed_name_stack():
    eqns = jax.make_jaxpr(jax.grad(lambda x: jnp.log(x)))(1.0).eqns
    assert [compat.derivatives(eqn.source_info) for eqn in eqns] == [("jvp",), ("transpose", "jvp")]
    assert all("<lambda>" in [code.co_name for code, _ in compat.frames(eqn.source_info)] for eqn in eqns)


def test_an_earlier_use_of_debug_nans_does_not_hide_the_hook():
    adapter, calls, one = Adapter(), [], jnp.ones(())
    with jax.debug_nans(False):
        function = jax.jit(lambda x: x + 1)
    tap(adapter, calls)
    function(one), function(one)
    adapter.remove()
    assert len(calls) == 2
