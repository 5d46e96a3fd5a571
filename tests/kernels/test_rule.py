"""The rule and the boundary search, on NumPy functions whose treatment of NaN is plain to see."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from whynan.kernels.backend import Backend, Kernel, KernelCode, Setting, real
from whynan.kernels.probe import boundary
from whynan.kernels.probe.examine import Examiner
from whynan.kernels.probe.experiment import Unsupported
from whynan.kernels.probe.plan import Job
from whynan.kernels.probe.results import Remark
from whynan.kernels.probe.rule import PLANTED


class NumPy(Backend):
    """In a backward pass, the call is the gradient itself."""

    compiling = ()

    def __init__(self, device=None):
        pass

    def hardware(self):
        return {}

    def program(self, kernel, setting):
        return KernelCode([], [f"y = {kernel.call}" if setting.direction == "forward" else f"grads = [{kernel.call}]"])

    def shape_program(self, kernel, dtype):
        return KernelCode([], ["y = x"])

    def numpy(self, tensor):
        return np.asarray(tensor, float)


def examine(call, direction="forward", length=5, documented=None):
    kernel = Kernel("op", call, {"x": real("length")}, documented)
    job = Job(kernel, Setting("float64", direction), {"length": length})
    return Examiner("numpy", NumPy(), PLANTED, lambda: True).examine(job)


@pytest.mark.parametrize(
    "call",
    ["np.maximum(x, 0)", "np.tanh(x)", "np.exp(x)", "x.max()", "x[:2]", "np.cumsum(x)", "np.ones_like(x)", "x ** 0"],
)
def test_an_op_that_keeps_every_nan_it_depends_on_is_no_fault(call):
    assert examine(call) is None


@pytest.mark.parametrize(
    ("call", "planted", "got"),
    [
        ("np.where(x > 0, x, 0)", "NaN", 0),
        ("np.where(np.isnan(x), -np.inf, x)", "NaN", -math.inf),
        ("np.where(x > 5, x, 5)", "NaN", 5),  # no ordinary value of x reaches the output
        ("np.where(np.isinf(x), 7, x)", "Inf", 7),
    ],
)
def test_a_lost_value_is_a_fault_whose_reproducer_prints_it(call, planted, got, capsys):
    fault = examine(call)
    assert (fault.planted, fault.got, fault.boundary) == (planted, got, "every size tried")
    exec(fault.reproducer, {})
    assert float(capsys.readouterr().out) == got


def test_a_nan_that_is_lost_only_in_some_positions_is_found():
    assert examine("np.array(max(x))").planted == "NaN"  # Python's max keeps a NaN that comes first


def test_an_op_that_refuses_nan_loses_nothing():
    assert examine("np.asarray_chkfinite(x)") is None


def test_an_op_that_cannot_run_at_all_is_unsupported():
    with pytest.raises(Unsupported, match="AttributeError"):
        examine("np.no_such_op(x)")


def test_a_documented_op_is_listed_apart():
    assert examine("np.nansum(x)", documented="ignores NaN") == Remark("numpy", "op", "ignores NaN")


def test_a_gradient_may_branch_on_a_nan_but_not_drop_one_that_it_computes_with():
    assert examine("grad * (x > 0)", "backward") is None
    assert examine("grad * np.where(x < 0, np.exp(x), 1)", "backward").operand == "x"
    assert examine("np.where(grad > 0, grad, 0)", "backward").operand == "grad"


@pytest.mark.parametrize(
    ("condition", "length", "expected"),
    [
        ("len(x) < 16", 3, "length <= 15 (16 is right)"),
        ("len(x) > 74", 83, "length >= 75 (74 is right)"),
        ("len(x) % 8", 3, "length not a multiple of 8"),
        ("len(x) % 4 == 0", 4, "length a multiple of 4"),
        ("30 < len(x) < 55", 37, "length 31 to 54"),
        ("len(x) == 3", 3, "length = 3"),
        ("not 9 < len(x) < 70", 3, "length <= 9 or >= 70"),
    ],
)
def test_the_boundary_is_searched_out(condition, length, expected):
    assert examine(f"np.nan_to_num(x) if {condition} else x", length=length).boundary == expected


@given(st.integers(2, 128), st.sampled_from([boundary.DENSE, boundary.SPARSE]))
def test_any_single_edge_is_found_exactly(edge, ladder):
    verdicts = boundary.search(lambda size: size >= edge, 128, ladder)
    assert boundary.describe({"width": verdicts}) == f"width >= {edge} ({edge - 1} is right)"


def test_a_search_with_no_time_claims_nothing():
    assert boundary.describe({"width": boundary.search(lambda size: None, 5, boundary.DENSE)}) == "not searched"
