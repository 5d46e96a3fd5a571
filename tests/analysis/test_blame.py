"""Blame on traces that are built by hand, with no framework."""

import math

import numpy as np
import pytest

from whynan.analysis.blame import find_guilty
from whynan.analysis.runs import survey
from whynan.diagnosis import diagnose
from whynan.model.finding import UNKNOWN, Finding, Location
from whynan.model.history import History
from whynan.model.trace import Op, ReplayError, Source, Symptom, Trace, Value

KERNELS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "log": np.log,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "sum": np.sum,
    "where": np.where,
    "gt": np.greater,
    "softmax": lambda x: np.exp(x - x.max()) / np.exp(x - x.max()).sum(),
    "relu": lambda x: np.where(x > 0, x, 0),  # like some real kernels, it turns NaN into 0
}


@pytest.fixture(autouse=True)
def _no_warnings():
    with np.errstate(all="ignore"):
        yield


class Contents:
    def __init__(self, array):
        self.array = array

    def is_finite(self):
        return bool(np.isfinite(self.array).all())

    def numpy(self):
        return self.array.copy()


class HandBuilt(Trace):
    """A step of NumPy ops in float32. Each op stands on a line of its own, counting from 1."""

    def __init__(self, step=0):
        super().__init__(framework="numpy", step=step, ops=[], symptoms=[])
        self.arrays, self.runs = {}, 0

    def given(self, numbers, role="data", **details):
        value = Value((len(numbers),), "float32", source=Source(role, **details))
        self.arrays[value] = np.array(numbers, "float32")
        return value

    def op(self, name, *inputs):
        result = np.asarray(KERNELS[name](*(self.arrays.get(x, x) for x in inputs)))
        value = Value(result.shape, result.dtype.name)
        self.ops.append(Op(name, list(inputs), [value], "forward", Location("train.py", len(self.ops) + 1)))
        self.arrays[value] = result
        return value

    def loss(self, terms):
        self.symptoms.append(Symptom("loss", self.op("sum", terms)))

    def run(self, visit, *, precise=False):
        self.runs, live = self.runs + 1, {}
        for value, array in self.arrays.items():
            if op := value.producer:
                array = np.asarray(KERNELS[op.name](*(live.get(x, x) for x in op.inputs)))
            elif precise:
                array = array.astype("float64")
            replacement = visit(value, Contents(array))
            live[value] = array if replacement is None else replacement.astype(array.dtype)


def blame(trace):
    """The guilty value, and the positions of its guilty elements."""
    found = find_guilty(trace, survey(trace), trace.symptoms)
    return found.value, None if found.born is None else np.flatnonzero(found.born).tolist()


def finding_of(trace):
    return diagnose(trace, Finding(UNKNOWN, "the loss is NaN", step=trace.step), History()).finding


def test_the_op_that_made_the_value_is_guilty_and_not_those_that_passed_it_on():
    step = HandBuilt()
    logs = step.op("log", step.given([1, 0, 2]))
    step.loss(step.op("mul", logs, step.given([1, 0, 0])))
    assert blame(step) == (logs, [1])


def test_an_earlier_nan_that_does_not_reach_the_loss_is_passed_over():
    step = HandBuilt()
    step.op("sqrt", step.given([-1, 4]))
    shares = step.op("div", step.given([1, 0]), step.given([2, 0]))
    step.loss(shares)
    assert blame(step) == (shares, [1])


def test_an_earlier_nan_that_a_selection_drops_is_passed_over():
    step = HandBuilt()
    x = step.given([-1, 4])
    selected = step.op("where", step.op("gt", x, 0.0), step.op("sqrt", x), 0.0)
    shares = step.op("div", selected, step.given([0, 2]))
    step.loss(shares)
    assert blame(step) == (shares, [0])


def test_an_earlier_infinity_that_arithmetic_absorbs_is_passed_over():
    """The decoy is an ancestor of the loss through non-finite values only, so no walk of the graph can clear it."""
    step = HandBuilt()
    decoy = step.op("exp", step.given([100, 1]))
    divisors = step.op("add", decoy, step.op("sqrt", step.given([1, -1])))
    step.loss(step.op("div", 1.0, divisors))
    value, born = blame(step)
    assert (value.producer.name, born) == ("sqrt", [1])


@pytest.mark.parametrize("role", ["constant", "data", "buffer"])
def test_a_masks_minus_infinity_is_no_birth(role):
    step = HandBuilt()
    masked = step.op("add", step.given([1, 2, 3]), step.given([0, 0, -math.inf], role))
    shares = step.op("div", masked, step.given([1, 0, 1]))
    step.loss(step.op("softmax", shares))
    assert blame(step) == (shares, [1])


def test_a_nan_that_is_made_from_a_masks_infinity_is_a_birth():
    step = HandBuilt()
    masked = step.op("add", step.given([1, 2]), step.given([0, -math.inf], "constant"))
    product = step.op("mul", masked, step.given([1, 0]))
    step.loss(product)
    assert blame(step) == (product, [1]) and finding_of(step).cause == "inf-arithmetic"


def test_a_masks_infinity_that_reaches_the_loss_has_no_birth_and_its_sum_is_blamed():
    step = HandBuilt()
    mask = step.given([0, -math.inf], "constant")
    step.loss(step.op("add", step.given([1, 2]), mask))
    finding = finding_of(step)
    assert blame(step) == (mask, None) and (finding.cause, finding.op) == ("inf-arithmetic", "sum")


def test_an_infinity_in_a_weight_is_never_deliberate():
    step = HandBuilt()
    weight = step.given([0, -math.inf], "weight")
    step.loss(step.op("add", step.given([1, 2]), weight))
    assert blame(step) == (weight, [1])


def test_of_two_births_that_each_spoil_the_loss_the_first_is_guilty():
    step = HandBuilt()
    roots = step.op("sqrt", step.given([-1, 4]))
    step.loss(step.op("add", roots, step.op("log", step.given([1, -1]))))
    assert blame(step) == (roots, [0])


def test_one_among_many_births_is_found_by_bisection():
    step = HandBuilt()
    total = step.given([1, 1])
    for number in range(64):
        term = step.op("sqrt", step.given([1, -1])) if number == 41 else step.op("exp", step.given([100, 1]))
        total = step.op("add", total, term)
    step.loss(step.op("div", 1.0, total))
    assert blame(step)[0].producer.name == "sqrt" and step.runs <= 10


def test_a_nan_that_a_kernel_loses_is_guilty_of_the_harm_that_its_number_does():
    step = HandBuilt()
    roots = step.op("sqrt", step.given([4, -1]))
    step.loss(step.op("log", step.op("relu", roots)))
    found, finding = find_guilty(step, survey(step), step.symptoms), finding_of(step)
    assert (found.value, found.lost_by.name) == (roots, "relu")
    assert finding.cause == "out-of-domain" and "relu on line 2 turned the NaN into a finite number" in finding.notes[0]


def test_a_lost_nan_is_innocent_if_the_step_fails_without_it():
    step = HandBuilt()
    kept = step.op("relu", step.op("sqrt", step.given([0, -1])))
    logs = step.op("log", kept)
    step.loss(logs)
    assert blame(step) == (logs, [0, 1])


def test_a_value_from_an_earlier_step_keeps_the_finding_of_its_birth():
    earlier = HandBuilt(step=3)
    earlier.loss(earlier.op("log", earlier.op("relu", earlier.given([1, -1]))))
    step = HandBuilt(step=7)
    average = step.given([0, -math.inf], "buffer", origin=finding_of(earlier))  # without the origin, it is a mask
    step.loss(step.op("mul", average, 0.0))
    finding = finding_of(step)
    assert blame(step) == (average, [1])
    assert (finding.cause, finding.step, finding.location.line) == ("log-of-zero", 3, 2)
    assert finding.title == "log(0) made the loss NaN"


def test_a_value_from_a_call_that_the_trace_leaves_out_has_no_known_cause():
    step = HandBuilt()
    step.loss(step.op("mul", step.given([1, math.nan], "output"), 2.0))
    finding = finding_of(step)
    assert not finding.is_explained and finding.title == "NaN from inside the model made the loss NaN"


def test_a_fault_that_does_not_come_back_is_not_given_a_cause():
    step = HandBuilt()
    step.loss(step.given([1, 2]))
    finding = finding_of(step)
    assert not finding.is_explained and "came out finite" in finding.notes[0]


class WithoutFloat64(HandBuilt):
    error = TypeError

    def run(self, visit, *, precise=False):
        if precise:
            raise self.error("this device has no float64")
        super().run(visit)

    def reference(self, op, operands):
        raise self.error("this device has no float64")


@pytest.mark.parametrize("error", [None, TypeError, NotImplementedError, ReplayError, MemoryError])
def test_a_device_without_float64_costs_only_the_value_in_float64(error):
    step = WithoutFloat64() if error else HandBuilt()
    step.error = error
    step.loss(step.op("log", step.op("softmax", step.given([0, 200]))))
    finding = finding_of(step)
    assert (finding.cause, finding.location.line) == ("log-of-zero", 2) and "underflowed" in finding.why
    assert ("In float64 it is 1.384e-87" in finding.why) == (error is None)


def test_an_op_that_cannot_be_checked_in_float64_keeps_its_line(monkeypatch):
    monkeypatch.setitem(KERNELS, "faulty", lambda x: x * math.nan)
    step = WithoutFloat64()
    step.loss(step.op("faulty", step.given([1, 2])))
    finding = finding_of(step)
    assert (finding.is_explained, finding.op, finding.location.line) == (False, "faulty", 1)
