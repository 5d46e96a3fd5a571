import math

import numpy as np
import pytest

from whynan import causes
from whynan.analysis import evidence, upstream
from whynan.analysis.birth import Birth
from whynan.causes import bad_weights
from whynan.model.trace import Op, Value


def birth(name, operands, result, dtype="float32"):
    inputs, output = [Value((1,), dtype) for _ in operands], Value((1,), dtype)
    arrays = {value: np.array([x], dtype) for value, x in zip([*inputs, output], [*operands, result], strict=True)}
    return Birth(Op(name, inputs, [output], "forward"), output, np.array([True]), arrays)


@pytest.mark.parametrize(
    ("name", "operands", "result", "cause", "words"),
    [
        ("acosh", [0.5], math.nan, "out-of-domain", "acosh needs a value of 1 or more"),
        ("log1p", [-1], -math.inf, "log-of-zero", "is exactly -1"),
        ("pow", [0, -2], math.inf, "divide-by-zero", "is exactly 0"),
        ("exp2", [200], math.inf, "overflow", "past about 128.0"),
        ("mul", [1e30, 1e30], math.inf, "overflow", "too large"),
    ],
)
def test_an_ops_row_is_enough_to_name_the_cause(name, operands, result, cause, words):
    with np.errstate(all="ignore"):
        reason = causes.reason_for(birth(name, operands, result))
    assert reason.cause == cause and words in reason.why


@pytest.mark.parametrize(("name", "operands"), [("mul", [2, 3]), ("div", [1, 4]), ("exp", [1.5])])
def test_operands_that_cannot_have_given_the_result_are_not_shown(name, operands):
    wrong = birth(name, operands, math.inf)
    reason = causes.reason_for(wrong)
    assert reason.cause == "unknown" and "not the real operands" in reason.why
    assert evidence.operands(wrong) == []


@pytest.mark.parametrize("name", causes.CAUSES)
def test_every_module_is_a_cause_with_a_page(name):
    assert isinstance(causes.named(name), causes.Cause)
    assert "## What to do" in causes.page(name)


def test_a_cause_of_a_later_release_has_the_default_flags():
    later = causes.named("cosmic-ray")
    assert later.may_be_in_samples and not (later.came_from_outside or later.spoils_weights)


def test_spoiled_optimizer_state_is_told_from_plain_facts():
    facts = {"parameter": "head.bias", "count": 2, "size": 10, "location": None, "step": 0, "framework": "torch"}
    finding = bad_weights.spoiled_optimizer_state(["exp_avg", "exp_avg_sq"], loaded_from="from last.pt", **facts)
    assert (finding.cause, finding.title) == ("bad-weights", "the optimizer's `exp_avg` of `head.bias` is not finite")
    assert "2 of the 10 values" in finding.why and "as they were loaded from last.pt." in finding.why
    assert finding.notes == ["1 more of the optimizer's tensors is not finite: `exp_avg_sq`."] and finding.fixes


@pytest.mark.parametrize(
    ("left", "right", "sentences"),
    [(4, 2.0, []), (2, 1e-9, ["Adding -1e-09 changed nothing in float32."])],
)
def test_only_a_term_that_was_lost_is_said_to_have_changed_nothing(left, right, sentences):
    difference = birth("sub", [left], 2)
    difference.op.inputs.append(right)
    angle = Value((1,), "float32")
    acos = Birth(Op("acos", [difference.value], [angle], "forward"), angle, np.array([True]), difference.arrays)
    assert upstream.follow(acos, 0)[0] == sentences
